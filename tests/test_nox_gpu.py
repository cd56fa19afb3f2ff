"""`nox -s falsifiers -- --gpu` takes a torch that works with the card. Scripts stand in for the machine."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("nox")
pytestmark = pytest.mark.skipif(os.name == "nt", reason="the stand-ins are shell scripts")

import nox_gpu  # noqa: E402

ROOT = Path(__file__).parents[1]


def program(name, script):
    Path("bin").mkdir(exist_ok=True)
    Path("bin", name).write_text(f"#!/bin/sh\n{script}\n")
    Path("bin", name).chmod(0o755)


@pytest.fixture(autouse=True)
def _machine(monkeypatch):
    monkeypatch.setenv("PATH", str(Path("bin").resolve()))
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(platform, "python_version_tuple", lambda: ("3", "12", "0"))


@pytest.mark.parametrize(
    ("cards", "version"),
    [
        ("H100, 580.65.06, 9.0", "2.13.0"),
        ("H100, 550.54.15, 9.0", "2.9.1"),
        ("Tesla V100, 580.65.06, 7.0", "2.9.1"),
        ("GTX 1080, 535.104, 6.1", "2.7.1"),
        ("A100, 580.65.06, 8.0\nGTX 1080, 580.65.06, 6.1", "2.7.1"),
    ],
)
def test_the_build_suits_the_driver_and_every_card(cards, version):
    program("nvidia-smi", f"echo '{cards}'")
    assert nox_gpu.choose([]) == nox_gpu.Choice(sys.executable, version, [])


@pytest.mark.parametrize(
    ("script", "cause"),
    [("echo 'A100, 470.57.02, 8.0'", "driver 470"), ("echo 'K80, 580.1, 3.7'", "K80"), ("exit 9", "no card")],
)
def test_a_machine_that_no_build_suits_is_told_the_cure(script, cause):
    program("nvidia-smi", script)
    with pytest.raises(LookupError, match=f"{cause}.*pytorch.org"):
        nox_gpu.choose([])


def test_the_users_own_torch_goes_first_if_it_computes_on_the_card():
    program("nvidia-smi", "echo 'H100, 580.65.06, 9.0'")
    program("works", f"echo a warning; echo '{json.dumps(['2.8.0+cu126', ['/own/packages']])}'")
    program("fails", "exit 1")
    assert nox_gpu.choose(["fails", "absent", "works"]) == ("works", "2.8.0+cu126", ["/own/packages"])


def test_the_probe_needs_a_kernel_to_run():
    Path("torch.py").write_text(
        "__version__ = '2.9.1'\ndef ones(*size, device): raise RuntimeError('no kernel image is available')"
    )
    program("mine", f'PYTHONPATH=. exec {sys.executable} "$@"')
    assert nox_gpu.working_torch("mine") is None
    Path("torch.py").write_text(
        "import numpy\n__version__ = '2.9.1'\nones = lambda *n, device: numpy.ones(n)"
    )
    assert nox_gpu.working_torch("mine")


def test_nothing_is_installed_for_a_machine_without_a_card():
    for name in ("noxfile.py", "nox_gpu.py", "pyproject.toml"):
        Path(name).write_bytes((ROOT / name).read_bytes())
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PIP_NO_INDEX": "1"}
    command = [sys.executable, "-m", "nox", "-s", "falsifiers", "--", "--gpu"]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert (done.returncode, "no card" in done.stderr, list(Path().glob(".nox/*/"))) == (1, True, [])
