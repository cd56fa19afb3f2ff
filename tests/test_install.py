"""Installed from a wheel and from a git URL, compnets works outside the checkout."""

import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[1]
MODEL = """
import torch
def encoder():
    return torch.nn.Sequential(torch.nn.Embedding(256, 256), torch.nn.Softmax(1))
"""


def run(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_users_model_is_checked_and_falsified(source, monkeypatch):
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
    assert (own / "compnets/proofs/agda/Certificate.agda").is_file()
    Path("mine.py").write_text(MODEL)
    for command in (
        "check mine.py:encoder --tokens 256 --law causal",
        "falsify leakage mine.py:encoder --out out",
    ):
        done = run("env/bin/compnets", *command.split())
        assert (done.returncode, "FALSIFIED" in done.stdout) == (1, True), done.stdout + done.stderr
    assert str(own) in run(python, "-c", "import compnets; print(compnets.__file__)").stdout
