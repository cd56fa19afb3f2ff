"""`nox` is the test command. All sessions share one environment, so torch installs once."""

import hashlib
import os
import shutil
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import nox

nox.options.sessions = ["lint", "types", "docs", "functoriality", "tests", "properties"]
nox.options.default_venv_backend = "none"  # `_python` makes the shared environment

TORCH = "torch==2.13.0"
LIBRARIES = ("accelerate", "e3nn", "lightning", "onnxruntime", "onnxscript", "peft", "torch-geometric")
# Installing compnets loads its plugin into every pytest run, however old.
OLD_PYTEST = ("pytest==7.2.0", "pluggy==1.0.0", "pytest-xdist", "expecttest", "markdown-it-py")
LOWEST_TESTS = (
    *("-m", "not (exhaustive or libraries)"),  # the slow tests too, since the plugin's is among them
    *(f"tests/laws/test_{name}.py" for name in ("example_zoo", "shipping_zoo")),
    *(f"tests/protocols/test_{name}.py" for name in ("card", "compare", "own_training", "runner", "seeds")),
    *("tests/engine/concrete", "tests/engine/test_devices.py", "tests/cli/test_hodge_command.py"),
    *("tests/report", "tests/testing/test_settings.py", "tests/test_formats.py", "tests/test_strategies.py"),
    "tests/testing/test_gate.py::test_the_plugin_reports_across_xdist_workers",
    "--ignore=tests/engine/concrete/test_routing.py",  # its model needs a later torch's grouped_mm
    "--deselect=tests/test_formats.py::test_a_checkpoint_resumes",  # that torch draws other dropout masks
)
PYTEST = ("-m", "pytest", "-n", "auto", "--maxprocesses=4")

_passed: set[str] = set()


def _python(session: nox.Session) -> str:
    """The interpreter of the shared environment, installed if need be; with `--no-venv`, the current one."""
    if "--no-venv" in sys.argv:  # nox may be in the current environment, or apart from it as a tool
        return sys.executable if find_spec("torch") else shutil.which("python") or sys.executable
    home = Path(".nox", "shared").resolve()
    python = str(home / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))
    stamp = home / "installed"
    wanted = hashlib.sha256(
        f"{TORCH} {Path.cwd()}".encode() + Path("pyproject.toml").read_bytes()
    ).hexdigest()
    if not (Path(python).exists() and stamp.exists() and stamp.read_text() == wanted):
        if not (Path(python).exists() and stamp.exists()):
            session.run_install(sys.executable, "-m", "venv", "--clear", str(home), external=True)
        tools = nox.project.dependency_groups(nox.project.load_toml("pyproject.toml"), "dev")
        pip = (python, "-m", "pip", "install", "--no-compile")  # few of the modules are ever imported
        if (
            session.run_install(*pip, TORCH, "-e", ".[hf,slurm]", *tools, external=True, silent=True)
            is not None
        ):
            stamp.write_text(wanted)
    session.env["PATH"] = os.pathsep.join((str(Path(python).parent), os.environ["PATH"]))
    session.env["PYTHONDONTWRITEBYTECODE"] = None  # or each process would compile them again
    return python


def _run(session: nox.Session, *arguments: str) -> None:
    session.run(_python(session), *arguments, external=True)


def _run_on_card(session: nox.Session, *arguments: str) -> None:
    """The shared environment's torch may not work with the card's driver, so this has its own."""
    if "--no-venv" in sys.argv or {"-h", "--help"} & set(arguments):
        _run(session, *arguments)
        return
    sys.path.insert(0, str(Path(__file__).parent))  # nox does not put it there
    from nox_gpu import python_for_card

    python = python_for_card(session, ["-e", ".[hf]", "expecttest", "pytest>=8", "pytest-xdist", "sympy"])
    session.run(python, *arguments, external=True)


@nox.session
def lint(session: nox.Session) -> None:
    """Style, and the lines that imports may not cross."""
    _run(session, "-m", "ruff", "check")
    _run(session, "-m", "ruff", "format", "--check")
    _run(session, "-c", "from importlinter.cli import lint_imports_command as main; main()")


@nox.session
def types(session: nox.Session) -> None:
    """mypy on the source."""
    _run(session, "-m", "mypy")


@nox.session
def functoriality(session: nox.Session) -> None:
    """The CI gate: compiled decoders compose to the bit, at any weights. It fails if no check ran."""
    gate = ("properties/test_loops.py", "-m", "functoriality", "--compnets-require", "functorial")
    _run(session, "-m", "pytest", *gate, *session.posargs)
    if not session.posargs:
        _passed.add("functoriality")


@nox.session
def tests(session: nox.Session) -> None:
    """Tests of the harness itself, and the examples in its docstrings."""
    _run(session, *PYTEST, "-q", *(session.posargs or ["tests"]))


@nox.session
def properties(session: nox.Session) -> None:
    """What each built-in model and each piece of algebra must obey."""
    rest = ("-k", "not functoriality") if "functoriality" in _passed else ()  # the gate has just run those
    _run(session, *PYTEST, "properties", *rest, *session.posargs)
    if not session.posargs:
        _passed.add("properties")


@nox.session
def docs(session: nox.Session) -> None:
    """The manual as a site, in site/. A warning is an error."""
    _run(session, "-m", "mkdocs", "build", "--strict", *session.posargs)


@nox.session
def falsifiers(session: nox.Session) -> None:
    """The papers' experiments. After `--`: names, `--scale smoke|quick|large|paper`, `--gpu`."""
    _falsify(session, *session.posargs)


@nox.session
def smoke(session: nox.Session) -> None:
    """Every experiment at its smallest scale."""
    with tempfile.TemporaryDirectory() as folder:
        # One worker, since starting another takes longer than these cells do.
        _falsify(session, "--scale", "smoke", "--jobs", "1", "--out", folder, *session.posargs)


def _falsify(session: nox.Session, *arguments: str) -> None:
    # With --slurm the cards are on other machines, so nothing here can tell which torch suits them.
    run = _run_on_card if "--gpu" in arguments and "--slurm" not in arguments else _run
    run(session, "-m", "falsifiers", *arguments, *(["--skip-properties"] if "properties" in _passed else []))


@nox.session
def slurm(session: nox.Session) -> None:
    """The runner against a one-node Slurm that the tests start. It needs Slurm's and munge's programs."""
    _run(session, "-m", "pytest", "tests/protocols/test_slurm.py", "-m", "slurm", *session.posargs)


@nox.session
def agda(session: nox.Session) -> None:
    """The proofs, and their ties to the Python code."""
    if not shutil.which("agda"):
        session.error(
            "Agda is not installed. On Debian or Ubuntu: apt-get install agda-bin. Elsewhere: https://agda.readthedocs.io"
        )
    with session.chdir("agda"):
        strict = ("--no-libraries", "-i", ".", "-W", "error")
        session.run("agda", *strict, "Everything.agda", env={"LC_ALL": "C.UTF-8"}, external=True)
    _run(session, *PYTEST, "-q", "tests/agda/test_agda.py", "-m", "agda", *session.posargs)


@nox.session
def install(session: nox.Session) -> None:
    """A built wheel and a git URL, each used from outside the checkout."""
    _run(
        session, *PYTEST, "-q", "tests/test_install.py", "-m", "install and not exhaustive", *session.posargs
    )


@nox.session
def lm_eval(session: nox.Session) -> None:
    """The lm-eval adapter on a local task. It adds lm-eval to the environment."""
    session.run_install(
        _python(session), "-m", "pip", "install", "lm-eval>=0.4.10", external=True, silent=True
    )
    _run(session, "-m", "pytest", "-q", "tests/protocols/test_language.py", "-m", "lm_eval", *session.posargs)


@nox.session
def libraries(session: nox.Session) -> None:
    """Models and trainers of libraries that are heavy to install. It adds them to the environment."""
    session.run_install(_python(session), "-m", "pip", "install", *LIBRARIES, external=True, silent=True)
    _run(session, *PYTEST, "-q", "tests", "-m", "libraries", *session.posargs)


@nox.session(venv_backend="venv")
def lowest(session: nox.Session) -> None:
    """Tests of each part under the lowest declared versions, in an environment of their own."""
    declared = nox.project.load_toml("pyproject.toml")["project"]["dependencies"]
    session.install(*(each.replace(">=", "==") for each in declared), *OLD_PYTEST, "-e", ".")
    session.run("python", *PYTEST, "-q", *LOWEST_TESTS, *session.posargs)


@nox.session
def workflow(session: nox.Session) -> None:
    """The GitHub workflow's lint. It needs actionlint."""
    session.run("actionlint", external=True)


@nox.session
def acceptance(session: nox.Session) -> None:
    """Everything that must work on a CUDA card. After `--`: `--device cpu`, parts."""
    run = _run if {"cpu", "--device=cpu"} & set(session.posargs) else _run_on_card
    run(session, "-m", "tests.acceptance", *session.posargs)


@nox.session
def architectures(session: nox.Session) -> None:
    """The laws over tiny copies of transformers' causal language models. After `--`: their names."""
    _run(session, "-m", "tests.architectures", *session.posargs)


@nox.session
def slow(session: nox.Session) -> None:
    """The tests in tests/slow.txt, for which the gate has no time."""
    _run(session, *PYTEST, "-q", "tests", "-m", "slow", *session.posargs)


@nox.session
def exhaustive(session: nox.Session) -> None:
    """Every faulty model and twin on 20 search seeds, and GPT-2 and BERT from the hub."""
    _run(session, *PYTEST, "-q", "tests", "-m", "exhaustive", *session.posargs)


@nox.session
def benchmarks(session: nox.Session) -> None:
    """Speed and memory, each beside its baseline in one run."""
    _run(session, "-m", "tests.benchmarks", *session.posargs)
