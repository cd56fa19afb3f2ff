"""A rank that fails is named with its call, and no rank outlives its check."""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
import torch.distributed.tensor  # once, and not in each forked check
from torch import nn

import compnets
from compnets.laws.shipping.parallel import ranks


@pytest.fixture(autouse=True)
def nothing_is_left(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield
    assert not any(map(is_running, pids()))
    assert not list(folder.glob("compnets-ranks-*"))


def pids():
    return [int(file.stem) for file in Path().glob("*.pid")]


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def result(in_forward, **options):
    def plan(model, mesh):
        Path(f"{os.getpid()}.pid").touch()
        model.register_forward_pre_hook(lambda *_: in_forward(dist.get_rank()) and None)
        return model

    subject = compnets.Subject(nn.Linear(4, 2), example=torch.randn(4, 4))
    law = compnets.Equivalent(compnets.Parallel(plan), modes="train")
    return compnets.check(subject, [law], effort=0.02, **options).results[0]


def one_rank_reduces(rank):
    if rank == 1:
        dist.all_reduce(torch.ones(3))


def other_calls(rank):
    return dist.broadcast(torch.ones(3), 1) if rank == 0 else dist.barrier()


def other_sizes(rank):
    dist.all_reduce(torch.ones(4 + 60 * rank))


def raises(rank):
    return 1 / rank and dist.barrier()


def exits(rank):
    return os._exit(0) if rank else dist.barrier()


def segfaults(rank):
    return ctypes.string_at(0) if rank else dist.barrier()


def sleeps(rank):
    time.sleep(600 * rank)


HERE = "(test_parallel_ranks.py, line"


@pytest.mark.parametrize(
    ("in_forward", "says"),
    [
        (one_rank_reduces, ["do not match", f"rank 1 waited in all_reduce {HERE}", "rank 0 had finished"]),
        (other_calls, ["do not match", "rank 0 waited in broadcast", "rank 1 waited in barrier"]),
        (other_sizes, [f"rank 0 was sent a tensor of another size than its own in all_reduce {HERE}"]),
        (raises, ["rank 0 raised: ZeroDivisionError", "in barrier"]),
        (exits, ["rank 1 ended its process with status 0"]),
        (segfaults, ["rank 1 crashed (SIGSEGV) at test_parallel_ranks.py"]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_failure_names_the_rank_and_the_call(in_forward, says):
    found = result(in_forward)
    assert found.outcome == "error" and all(each in found.message for each in says), str(found)


def test_a_slow_rank_is_no_deadlock_and_a_hang_ends_at_the_timeout():
    found = result(sleeps, timeout=ranks.DEADLOCK + 1.5)
    assert "did not finish within" in found.message and "rank 1 had not returned at test_" in found.message


@pytest.mark.parametrize("in_process", [False, True])
def test_the_ranks_start_once_and_listen_on_the_loopback_alone(in_process, monkeypatch):
    def look(rank):
        addresses = {each.laddr.ip for each in psutil.Process().net_connections()}
        assert addresses and addresses <= {"127.0.0.1", "::1"}

    if in_process:
        monkeypatch.setenv("COMPNETS_TRACEBACK", "1")
    found = result(look)
    assert (found.outcome, len(pids()), dist.is_initialized()) == ("passed", 2, False), str(found)


def test_ranks_that_cannot_be_forked_are_started_afresh(monkeypatch):
    monkeypatch.setattr(ranks, "can_fork", lambda: False)
    subject = compnets.Subject(nn.Linear(4, 2), example=torch.randn(4, 4), output=lambda y: y.tanh())
    law = compnets.Equivalent(compnets.Parallel(lambda model, mesh: model, split="batch"), modes="train")
    assert compnets.check(subject, [law], effort=0.02).results[0].parts["gradients"] == "falsified"


SCRIPT = """
import ctypes, os, pathlib, torch, compnets

def plan(model, mesh):
    pathlib.Path(f"{os.getpid()}.pid").touch()
    ctypes.PyDLL(None).sleep(600)  # with Python's lock held

subject = compnets.Subject(torch.nn.Linear(4, 2), example=torch.randn(4, 4))
compnets.check(subject, [compnets.Equivalent(compnets.Parallel(plan))])
"""


@pytest.mark.parametrize(
    ("number", "in_process"), [(signal.SIGINT, ""), (signal.SIGINT, "1"), (signal.SIGKILL, "")]
)
def test_the_ranks_end_with_the_users_process(number, in_process):
    environment = os.environ | {"COMPNETS_TRACEBACK": in_process, "PYTHONPATH": os.pathsep.join(sys.path)}
    # Nothing can remove a folder after SIGKILL.
    environment["TMPDIR"] = tempfile.gettempdir() if number == signal.SIGINT else str(Path.cwd())
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731 (a background job ignores it)
    with subprocess.Popen([sys.executable, "-c", SCRIPT], env=environment, preexec_fn=restore) as script:
        while len(pids()) < 2 and script.poll() is None:
            time.sleep(0.1)
        script.send_signal(number)
    assert len(pids()) == 2
    for _ in range(100):
        time.sleep(0.1 * any(map(is_running, pids())))
