"""Killing, resuming and otherwise mistreating a run."""

import errno
import importlib
import io
import json
import os
import pty
import shutil
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file

from compnets import CompnetsError
from compnets._support.devices import visible_cards
from compnets._support.files import write_atomically
from compnets.protocols import Cell, Experiment, Findings, falsify, train
from compnets.protocols.runner import local, run
from tests import studies

ROOT = Path(__file__).parents[2]


def run_apart(arguments="", stderr=subprocess.PIPE, **variables):
    code = (
        "from tests.studies import *; from compnets.protocols import falsify; "
        f"falsify(experiment({arguments}), 'out', jobs=1, checkpoint_seconds=0)"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | variables
    # Returning at all shows that no worker outlives the run: a worker would hold these pipes open.
    return subprocess.run(
        [sys.executable, "-c", code], env=environment, stdout=subprocess.PIPE, stderr=stderr, timeout=300
    )


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    return folder, falsify(studies.experiment(), folder, jobs=2)


def test_a_cell_records_how_it_was_made(uninterrupted):
    folder, findings = uninterrupted
    cell = json.loads((folder / "cells/wide/seed-1/cell.json").read_text())
    assert (cell["format"], cell["status"], cell["config"]["wide"]) == (1, "finished", 8)
    assert cell["environment"]["torch"] == torch.__version__ and cell["environment"]["device"].startswith(
        "cpu"
    )
    assert load_file(folder / "cells/wide/seed-1/weights.safetensors")["0.weight"].shape == (8, 3)
    assert Findings.read(folder).rows == findings.rows and len({row["loss"] for row in findings.rows}) == 4


def test_a_run_killed_again_and_again_gives_the_same_rows(uninterrupted, tmp_path):
    log = tmp_path / "steps"
    for point in ("narrow 0 7", "wide 0 19"):
        assert run_apart(STUDY_KILL_AT=point, STUDY_LOG=str(log)).returncode == -9
        assert not Path("out/result.json").exists()
    finished = run_apart(STUDY_LOG=str(log))
    assert (finished.returncode, finished.stdout, finished.stderr) == (0, b"", b"")  # quiet in a pipe
    assert Findings.read("out").rows == uninterrupted[1].rows
    steps = log.read_text().splitlines()
    assert len(steps) == len(set(steps)) == 80  # no step ran twice
    assert not list(Path("out").rglob("checkpoint*"))


def test_a_terminal_shows_progress():
    reader, terminal = pty.openpty()
    shown = bytearray()

    def watch():  # all along, or a slow run would fill the terminal's buffer and wait
        with suppress(OSError), os.fdopen(reader, "rb", buffering=0) as screen:
            while piece := screen.read(2**16):
                shown.extend(piece)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    status = run_apart(stderr=terminal, TERM="xterm").returncode
    os.close(terminal)
    watcher.join()
    assert status == 0 and b"/4 cells" in shown


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"seeds": 1}, "seeds was 2 and is now 1"), ({"config": {"wide": 9}}, "wide was 8 and is now 9")],
)
def test_another_configuration_is_refused(uninterrupted, change, cause):
    before = (uninterrupted[0] / "result.json").read_bytes()
    with pytest.raises(CompnetsError, match=cause):
        falsify(replace(studies.experiment(), **change), uninterrupted[0])
    assert (uninterrupted[0] / "result.json").read_bytes() == before


def test_a_folder_in_use_or_with_a_strangers_result_is_refused():
    Path("out").mkdir()
    with FileLock("out/.lock"), pytest.raises(CompnetsError, match="in use by another run"):
        falsify(studies.experiment(), "out")
    Path("out/result.json").write_text("{}")
    with pytest.raises(CompnetsError, match="unknown configuration"):
        falsify(studies.experiment(), "out")


def test_failed_cells_are_named_and_spare_the_others(uninterrupted):
    def explodes(cell):
        model = torch.nn.Linear(1, 1)
        train(
            cell,
            model,
            lambda step: torch.ones(1),
            lambda model, x: model(x).exp().sum() * torch.inf,
            steps=3,
            optimizer=torch.optim.SGD(model.parameters(), 1),
        )

    arms = {
        "dies": studies.segfault,
        "raises": lambda cell: 1 / 0,
        "explodes": explodes,
        "nan": lambda cell: {"loss": float("nan")},
    }
    findings = falsify(replace(studies.experiment(**arms), seeds=1), "out")
    status = {cell["arm"]: (cell["status"], cell["error"]) for cell in findings.cells}
    assert findings.outcome == "error"
    assert findings.rows == [row for row in uninterrupted[1].rows if row["seed"] == 0]
    assert status["dies"][0] == "crashed" and "signal 9" in status["dies"][1]
    assert status["raises"][0] == "crashed" and "ZeroDivisionError" in status["raises"][1]
    assert status["explodes"] == ("diverged", "the loss is inf at step 1") and status["nan"][0] == "diverged"
    assert "Traceback" in Path("out/cells/raises/seed-0/log.txt").read_text()


def test_a_divergence_alone_is_not_a_pass():
    study = Experiment(
        "study", {"arm": lambda cell: {"loss": float("nan") if cell.seed else 1.0}}, studies.listing, seeds=2
    )
    assert falsify(study, "out", jobs=1).outcome == "inconclusive"


def test_what_a_module_sets_on_import_gives_no_cell_another_precision(monkeypatch):
    Path("fast.py").write_text("import torch\ntorch.set_float32_matmul_precision('high')\n")
    Path("faster.py").write_text(Path("fast.py").read_text())
    monkeypatch.syspath_prepend(Path.cwd())

    class Imported:
        def __reduce__(self):
            return importlib.import_module, ("fast",)

    def early(module, cell):
        return {"precision": torch.get_float32_matmul_precision()}

    def late(cell):
        return early(importlib.import_module("faster"), cell)

    arms = {"early": partial(early, Imported()), "late": late}
    findings = falsify(Experiment("study", arms, studies.listing, seeds=2), "out", jobs=1)
    assert [row["precision"] for row in findings.rows] == ["highest", "highest", "high", "high"]
    assert "late turned TF32 on" in findings.message


@pytest.fixture
def small_disk(tmp_path):
    (tmp_path / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=300k", "tmpfs", tmp_path / "disk"]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root on Linux")
    yield tmp_path / "disk"
    subprocess.run(["umount", "--lazy", tmp_path / "disk"], check=True)


def test_a_full_disk_loses_no_finished_cell(small_disk):
    study = studies.experiment(wide=20_000)
    findings = falsify(study, small_disk, jobs=1)
    assert findings.outcome == "error" and "No space left" in findings.message
    kept = {path: path.read_bytes() for path in small_disk.glob("cells/narrow/*/cell.json")}
    assert len(kept) == 2 and not list(small_disk.rglob("*.tmp"))
    subprocess.run(["mount", "-o", "remount,size=20m", small_disk], check=True)
    assert falsify(study, small_disk).outcome == "passed"
    assert kept == {path: path.read_bytes() for path in kept}


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_atomically(tmp_path / "file", b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(CompnetsError, match="No space left"):
        write_atomically(tmp_path / "file", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_gpu_never_falls_back(cli, capsys):
    from falsifiers.__main__ import main

    refused = cli("falsify", "held-out-pair", "--gpu", "--out", "out")
    assert (refused.status, "CUDA" in refused.err, Path("out").exists()) == (2, True, False)
    assert (main(["--gpu"]), "CUDA" in capsys.readouterr().err) == (2, True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_workers_are_spread_over_the_visible_cards(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3, 5")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(run, "require_cuda", lambda: None)
    cards, popen = [], subprocess.Popen
    monkeypatch.setattr(
        local.subprocess,
        "Popen",
        lambda *a, **k: cards.append(k["env"]["CUDA_VISIBLE_DEVICES"]) or popen(*a, **k),
    )
    findings = falsify(replace(studies.experiment(), seeds=1), "out", gpu=True)
    assert sorted(cards) == visible_cards() == ["3", "5"]
    assert findings.outcome == "error" and "CUDA" in findings.message  # the workers do not fall back either


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cells_run_on_a_gpu():
    findings = falsify(studies.experiment(), "out", gpu=True)
    assert findings and not any(cell["device"].startswith("cpu") for cell in findings.cells)


PEAKS = """
import pathlib, resource, torch
from compnets.protocols import Cell, train

def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

def run(width, folder, steps):
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(8)))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    cell = Cell("arm", 0, torch.device("cpu"), folder and pathlib.Path(folder), 0.0)
    train(cell, model, lambda _: torch.ones(width), lambda f, x: f(x).sum(), steps=steps, optimizer=optimizer)
    return peak()

print(run(1, None, 1), run(1024, None, 2), run(1024, ".", 1), run(1024, ".", 2))
"""


def test_writing_and_resuming_a_checkpoint_take_little_more_memory_than_training():
    # With a fixed threshold, glibc hands freed tensors back at once.
    environment = os.environ | {"PYTHONPATH": str(ROOT), "MALLOC_MMAP_THRESHOLD_": "65536"}
    printed = subprocess.check_output([sys.executable, "-c", PEAKS], env=environment)
    idle, training, _, with_checkpoints = map(int, printed.split())
    assert with_checkpoints - idle <= 1.25 * (training - idle), printed


def test_a_later_phase_resumes_without_repeating_an_earlier_one(tmp_path):
    def two_phases(folder, stop_at=None):
        cell = Cell("arm", 0, torch.device("cpu"), folder, 0.0)
        seen = io.StringIO()  # a list would be restored
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 1)
        for phase in ("first", "second"):

            def batch(step, phase=phase):
                if (phase, step) == stop_at:
                    raise KeyboardInterrupt
                print(phase, step, file=seen)
                return torch.randn(4, 2)

            train(
                cell,
                model,
                batch,
                lambda model, x: model(x).square().mean(),
                steps=4,
                optimizer=torch.optim.Adam(model.parameters()),
                phase=phase,
            )
        return model.weight.tolist(), seen.getvalue()

    with pytest.raises(KeyboardInterrupt):
        two_phases(tmp_path / "a", stop_at=("second", 2))
    assert two_phases(tmp_path / "a") == (two_phases(tmp_path / "b")[0], "second 2\nsecond 3\n")


def test_runs_that_share_a_worker_give_the_same_rows_and_leave_none_behind(uninterrupted):
    whose = Experiment("whose", {"arm": lambda cell: {"process": os.getpid()}}, studies.listing, seeds=1)
    with local.sharing_workers():
        (first,) = falsify(whose, "first", jobs=1).rows
        assert falsify(studies.experiment(), "between", jobs=1).rows == uninterrupted[1].rows
        assert falsify(whose, "second", jobs=1).rows == [first]
    with pytest.raises(ProcessLookupError):
        os.kill(first["process"], 0)
