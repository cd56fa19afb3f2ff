"""`nox` is the test command. All sessions share one environment, so torch installs once."""

import hashlib
import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import nox

nox.options.sessions = ["lint", "types", "docs", "functoriality", "tests", "properties"]
nox.options.default_venv_backend = "none"  # `_python` makes the shared environment

TORCH = "torch==2.13.0"
# Installing compnets loads its plugin into every pytest run, however old.
OLD_PYTEST = ("pytest==7.2.0", "pluggy==1.0.0", "pytest-xdist", "expecttest", "markdown-it-py")
LOWEST_TESTS = (
    *(f"tests/laws/test_{name}.py" for name in ("example_zoo", "shipping_zoo")),
    *(f"tests/protocols/test_{name}.py" for name in ("card", "compare", "own_training", "runner", "seeds")),
    *("tests/engine/concrete", "tests/engine/test_devices.py", "tests/cli/test_hodge_command.py"),
    *("tests/report", "tests/testing/test_settings.py", "tests/test_formats.py", "tests/test_strategies.py"),
    "tests/testing/test_gate.py::test_the_plugin_reports_across_xdist_workers",
    "--ignore=tests/engine/concrete/test_routing.py",  # its model needs a later torch's grouped_mm
    "--deselect=tests/test_formats.py::test_a_checkpoint_resumes",  # that torch draws other dropout masks
    # That torch's checkpoint sees through the simulated device, and raises on the sound twin.
    "--deselect=tests/engine/test_devices.py::test_the_engine_keeps_to_the_device[CheckpointRandomness",
)
PIP = ("-m", "pip", "install", "--no-compile")  # few of the modules are ever imported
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
        if (
            session.run_install(python, *PIP, TORCH, "-e", ".[hf,slurm]", *tools, external=True, silent=True)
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
    """Tests of the harness, of the manual and of the Agda proofs. After `--`: pytest's arguments."""
    libraries = nox.project.dependency_groups(nox.project.load_toml("pyproject.toml"), "libraries")
    if "--no-venv" not in sys.argv:  # only these tests need them, so no other session waits for them
        session.run_install(
            _python(session), *PIP, TORCH, "-e", ".[eval,onnx]", *libraries, external=True, silent=True
        )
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
    given = session.posargs
    # With --slurm the cards are on other machines, so nothing here can tell which torch suits them.
    run = _run_on_card if "--gpu" in given and "--slurm" not in given else _run
    run(session, "-m", "falsifiers", *given, *["--skip-properties"] * ("properties" in _passed))


@nox.session(venv_backend="venv")
def lowest(session: nox.Session) -> None:
    """Tests of each part under the lowest declared versions, in an environment of their own."""
    declared = nox.project.load_toml("pyproject.toml")["project"]["dependencies"]
    session.install(*(each.replace(">=", "==") for each in declared), *OLD_PYTEST, "-e", ".")
    session.run("python", *PYTEST, "-q", *LOWEST_TESTS, *session.posargs)
