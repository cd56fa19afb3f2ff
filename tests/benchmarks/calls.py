"""Compiled models, and training scripts."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import torch

import compnets
from compnets.models import SmallGPT
from tests.benchmarks.clock import fastest, timed

SCRIPTS = Path(__file__).parents[1] / "fixtures" / "scripts"


def compiled_model():
    model = SmallGPT(50, width=64, positions=520)
    subjects = [compnets.Subject(each, compnets.tokens(50)) for each in (model, torch.compile(model))]
    eager, compiled = fastest(*(partial(compnets.check, each) for each in subjects))
    print(
        f"the default laws on a 2-layer GPT: {eager:.2f} s, and {compiled / eager:.2f} times that if compiled"
    )


def scripts():
    for name in ("loop.py", "trainer.py", "lit.py"):
        command = [sys.executable, "-m", "compnets", "check", f"script:{SCRIPTS / name}"]
        _, seconds = timed(partial(subprocess.run, command, capture_output=True, check=True))
        print(f"compnets check script:{name}, from command to verdict: {seconds:.1f} s")


BENCHMARKS = (compiled_model, scripts)
