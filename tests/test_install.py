"""Installed from a wheel and from a git URL, compnets works outside the checkout."""

import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.manual import ROOT, follow


def run(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True)


@pytest.mark.parametrize(("source", "steps"), [("wheel", 9), ("git", 1)])
def test_the_tutorial_runs_as_written(source, steps, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    if source == "wheel":
        assert run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT).returncode == 0
    package = next(Path().glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    venv.create("env")
    python, own = Path("env/bin/python").absolute(), Path(sysconfig.get_path("purelib", vars={"base": "env"}))
    installed = run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", package)
    assert installed.returncode == 0, installed.stderr
    # The dependencies are borrowed. Their folder's own .pth files, which name the checkout, are not read.
    (own / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    assert (own / "compnets/agda/library/Certificate.agda").is_file()

    def as_a_reader(command):
        program = ["env/bin/compnets"] if command[0] == "compnets" else [python, "-m", command[0]]
        done = run(*program, *command[1:])
        return done.returncode, done.stdout + done.stderr

    assert follow("docs/tutorial.md", as_a_reader, most=steps) == steps
    if source == "wheel":  # a protocol's workers find the package too
        done = run("env/bin/compnets", "falsify", "leakage", "cct-tiny-unmasked", "--out", "out")
        assert (done.returncode, "FALSIFIED" in done.stdout) == (1, True), done.stdout + done.stderr
    assert str(own) in run(python, "-c", "import compnets; print(compnets.__file__)").stdout
