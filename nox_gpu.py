"""The environment in which nox runs on a CUDA card: `.nox/gpu`, with a torch that works with that card.

The user's own torch is taken if it can compute on the card. It is only linked, so their environment does not
change. Otherwise the driver and the cards decide among the builds on PyPI. If none suits them, that is said
before anything is downloaded.
"""

import json
import os
import platform
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import nox


class Build(NamedTuple):
    version: str
    driver: int  # the oldest that runs its CUDA
    capabilities: tuple[float, float]  # of the oldest and the newest card that it has kernels for
    python: tuple[int, int]  # the newest
    machines: tuple[str, ...] = ("x86_64",)


# PyPI's builds for Linux, from PyTorch's support matrix. Those for Windows and macOS have no CUDA.
BUILDS = (
    Build("2.13.0", 580, (7.5, 12.9), (3, 14), ("x86_64", "aarch64")),  # CUDA 13.0
    Build("2.9.1", 525, (7.0, 12.9), (3, 14)),  # CUDA 12.8
    Build("2.7.1", 525, (5.0, 9.9), (3, 13)),  # CUDA 12.6
)
CURE = (
    "Install torch 2.6 or later for your card from https://pytorch.org/get-started, activate that "
    "environment, and run this again"
)
# `is_available` is true even for a card that the build has no kernels for, so this computes on it.
PROBE = """
import importlib.metadata, json, site, sys, torch
assert sys.version_info >= (3, 11) and tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 6)
ones = torch.ones(2, 2, device="cuda")
assert (ones @ ones).sum().item() == 8
folders = [folder for folder in (site.getusersitepackages(), *site.getsitepackages()) if folder in sys.path]
print(json.dumps([importlib.metadata.version("torch"), folders]))
"""


class Choice(NamedTuple):
    python: str
    torch: str  # its version
    linked: list[str]  # the user's folders of packages, if the torch is theirs


def python_for_card(session: nox.Session, packages: Sequence[str]) -> str:
    """The interpreter of an environment that has these packages, installed if need be."""
    try:
        choice = choose(["python", "python3", sys.executable])
    except LookupError as error:
        session.error(str(error))
    home = Path(".nox", "gpu").resolve()
    python = str(home / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))
    stamp, wanted = (
        home / "installed",
        json.dumps([choice, str(Path.cwd()), Path("pyproject.toml").read_text("utf-8")]),
    )
    if not (stamp.exists() and stamp.read_text() == wanted):
        session.run_install(choice.python, "-m", "venv", "--clear", str(home), external=True)
        links = "".join(f"import site; site.addsitedir({folder!r})\n" for folder in choice.linked)
        for folder in home.glob("[Ll]ib/**/site-packages"):
            (folder / "linked.pth").write_text(links)
        install = ("-m", "pip", "install", "--no-compile", f"torch=={choice.torch}", *packages)
        if session.run_install(python, *install, external=True, silent=True) is not None:
            stamp.write_text(wanted)
    if not working_torch(python):
        session.error(f"torch {choice.torch} cannot compute on the card. {CURE}")
    session.env["PYTHONDONTWRITEBYTECODE"] = None  # or each process would compile torch again
    return python


def choose(pythons: Sequence[str]) -> Choice:
    if own := next(filter(None, map(working_torch, pythons)), None):
        return own
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    query = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    listed = "" if visible == "" else _output(*query, *([f"--id={visible}"] if visible else []))
    try:
        rows = [line.rsplit(", ", 2) for line in listed.splitlines()]
        cards = [(name, int(driver.split(".")[0]), float(capability)) for name, driver, capability in rows]
    except ValueError:
        cards = []
    if not cards:
        raise LookupError(
            f"nvidia-smi shows no card, or a driver that is too old. If there is a card: {CURE}"
        )
    python = tuple(map(int, platform.python_version_tuple()[:2]))
    for build in BUILDS:
        oldest, newest = build.capabilities
        installs = (
            platform.system() == "Linux" and platform.machine() in build.machines and python <= build.python
        )
        if installs and all(driver >= build.driver and oldest <= each <= newest for _, driver, each in cards):
            return Choice(sys.executable, build.version, [])
    found = ", ".join(dict.fromkeys(f"{name} with driver {driver}" for name, driver, _ in cards))
    raise LookupError(f"No torch on PyPI works on this system's {found}. {CURE}")


def working_torch(python: str) -> Choice | None:
    lines = _output(python, "-c", PROBE).splitlines()
    return Choice(python, *json.loads(lines[-1])) if lines else None


def _output(*command: str) -> str:
    """Empty if the program is absent or fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""
