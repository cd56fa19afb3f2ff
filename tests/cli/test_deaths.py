"""A model that ends, crashes or hangs its process is that target's error, and the others are checked."""

import builtins
import json
from pathlib import Path

import pytest

MODELS = """
import ctypes, os, torch

def failing(fail):
    def forward(x):
        if x.shape[1] > 5:
            fail()
        return x.cumsum(1)
    return forward

def hang():
    libc, lock = ctypes.CDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(lock)
    libc.pthread_mutex_lock(lock)

exits, segfaults, hangs = map(failing, (lambda: os._exit(0), lambda: ctypes.string_at(0), hang))
leaks = lambda x: x.flip(1)

def cubic(x):
    assert x.shape[1] < 400, "that would take gigabytes"
    return (x[:, :, None, None] * x[:, None, :, None] * x[:, None, None]).sum((2, 3))
"""


@pytest.mark.parametrize(
    ("name", "cause"),
    [("exits", "status 0"), ("segfaults", "SIGSEGV"), ("hangs", "did not return within 2 s")],
)
def test_a_death_is_an_error_with_its_cause(cli, name, cause):
    Path("m.py").write_text(MODELS)
    flags = ("--features", 2, "--law", "causal", "--timeout", 2, "--jobs", 2, "--json", "out.json")
    run = cli("check", f"m.py:{name}", "m.py:leaks", *flags)
    died, leaked = json.loads(Path("out.json").read_text())["results"]
    assert run.status and (died["outcome"], leaked["outcome"]) == ("error", "falsified")
    assert cause in died["message"]


def test_a_search_keeps_within_memory_and_says_so(cli):
    Path("m.py").write_text(MODELS)
    run = cli("check", "m.py:cubic", "--features", 16, "--law", "batch-independent", "--effort", 0.05)
    assert run.status == 0 and "too much memory" in run.text


def test_importing_is_left_as_it_was(cli):
    before = builtins.__import__
    Path("m.py").write_text(MODELS)
    assert cli("check", "m.py:leaks", "--features", 2, "--law", "causal").status == 1
    assert builtins.__import__ is before
