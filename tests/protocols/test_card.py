"""What training must do on a card, tried on stand-ins for one. tests/acceptance tries a real one."""

import shutil
import signal
import threading
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from compnets import CompnetsError
from compnets.laws.shipping.simulated_device import SIMULATED, SimulatedDevice
from compnets.protocols import Cell, HeldOutPair, train
from compnets.protocols.runner import local, slurm
from compnets.protocols.runner.determinism import repeatably
from compnets.protocols.runner.experiment import REHEARSAL_DEVICE, Diverged
from compnets.protocols.training.precision import in_bfloat16
from falsifiers.__main__ import main as run_falsifiers
from tests.acceptance.training import FAINT, LOSSES, classifier, study_with
from tests.engine.test_devices import Card
from tests.protocol_tools import run_here

CPU = torch.device("cpu")


class CudaAutocast(TorchFunctionMode):
    """Under autocast, cuDNN runs recurrent layers in float16, and binary cross-entropy is refused."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, casting = getattr(func, "__name__", ""), torch.is_autocast_enabled("cpu")
        if casting and name == "binary_cross_entropy":
            raise RuntimeError("unsafe to autocast")
        if casting and name in ("gru", "lstm"):
            with torch.autocast("cpu", enabled=False):
                return tuple(each.half() for each in func(*args))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("layer", [nn.GRU, nn.LSTM])
def test_a_faint_gradient_survives_a_recurrent_layer(layer):
    model, x = layer(4, 4), torch.randn(8, 2, 4)

    def gradient(precision):
        with CudaAutocast(), precision:
            output = model(x)[0]
        return torch.autograd.grad(FAINT * output.float().mean(), model.weight_hh_l0)[0]

    assert not gradient(torch.autocast("cpu", torch.bfloat16)).any()
    assert torch.equal(gradient(in_bfloat16(CPU)), gradient(torch.enable_grad()))


def test_binary_cross_entropy_runs_in_mixed_precision():
    with CudaAutocast(), in_bfloat16(CPU):
        output = classifier()(torch.randn(3, 4))
        assert (output.dtype, nn.BCELoss()(output, torch.ones(3, 2)).dtype) == (torch.bfloat16, torch.float32)


@pytest.fixture
def _determinism_undone():
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("_determinism_undone")
@pytest.mark.parametrize("has_a_kernel", [True, False])
def test_attention_is_never_left_to_a_backward_that_varies(has_a_kernel):
    def attempt():
        if not has_a_kernel:
            torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
        strict = not torch.is_deterministic_algorithms_warn_only_enabled()
        fused = torch.backends.cuda.mem_efficient_sdp_enabled() or torch.backends.cuda.flash_sdp_enabled()
        return torch.are_deterministic_algorithms_enabled() and (strict or not fused)

    environment = {}
    with pytest.warns(UserWarning) if not has_a_kernel else torch.no_grad():
        assert repeatably(attempt, environment)
    assert environment == ({} if has_a_kernel else {"nondeterministic": "put_"})


@pytest.mark.usefixtures("_determinism_undone")
@pytest.mark.parametrize("name", ["cumsum CUDA kernel", "median CUDA with indices output", "put_"])
@pytest.mark.parametrize(
    "before", ["", "the model raised RuntimeError: ", "Traceback:\n  File x\nRuntimeError: "]
)
def test_an_operator_without_a_deterministic_kernel_is_named_in_full(name, before):
    def attempt():
        if not torch.is_deterministic_algorithms_warn_only_enabled():
            raise RuntimeError(f"{before}{name} does not have a deterministic implementation, but you set it")

    repeatably(attempt, environment := {})
    assert environment == {"nondeterministic": name}


@pytest.mark.parametrize(
    ("time", "minutes"),
    [("10:00:00", 600), ("600", 600), ("90:30", 91), ("2-12", 3600), ("1-00:30", 1470), ("1-01:01:00", 1501)],
)
def test_a_slurm_time_reaches_submitit_in_minutes(cli, monkeypatch, time, minutes):
    """submitit does sums with it when a job is preempted."""
    submitit, told = pytest.importorskip("submitit"), {}

    def refuse(executor, *tasks):
        told.update(executor.parameters)
        raise RuntimeError("this cluster is closed")

    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setattr(slurm, "_largest_array", lambda: 9)
    monkeypatch.setattr(submitit.SlurmExecutor, "map_array", refuse)
    command = "falsify", "held-out-pair", "--horizons", 9, "--out", "out", "--slurm-option", "use_srun=false"
    assert "is closed" in cli(*command, "--slurm-option", f"time={time}").text
    assert (told["time"], told["use_srun"]) == (minutes, False)
    assert "time must be" in cli(*command, "--slurm-option", "time=10h").text


@contextmanager
def rehearsing_on_the_card():
    token = REHEARSAL_DEVICE.set(SIMULATED)
    try:
        with SimulatedDevice():
            yield
    finally:
        REHEARSAL_DEVICE.reset(token)


class OnlyOnTheCard(nn.Linear):
    def forward(self, x):
        assert x.device == SIMULATED, "this kernel is for CUDA alone"
        return super().forward(x)


@pytest.mark.parametrize("loss", LOSSES)
def test_a_study_is_rehearsed_and_scored_on_its_own_device(loss):
    def model():
        return nn.Sequential(nn.Linear(4, 4), OnlyOnTheCard(4, 2), nn.Sigmoid())

    study = replace(study_with(loss), model=model, steps=2, test_size=8)
    with pytest.raises(CompnetsError, match="CUDA alone"):
        study._experiment()
    with rehearsing_on_the_card():
        assert run_here(study, SIMULATED).tables["arms"][0]["steps"] == 2


class CountingReads(SimulatedDevice):
    reads = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", "") in ("item", "tolist", "cpu", "__bool__", "__float__", "__int__"):
            self.reads += self.holds(args[0])
        return super().__torch_function__(func, types, args, kwargs)


def train_on_the_card(batch):
    model = nn.Linear(1, 1).to(SIMULATED)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    cell = Cell("arm", 0, SIMULATED)
    return train(cell, model, batch, lambda model, x: model(x).sum(), steps=100, optimizer=optimizer, clip=1)


def test_training_rarely_waits_for_the_card_and_misses_nothing():
    with CountingReads() as card:
        assert len(train_on_the_card(lambda step: torch.ones(1)).losses) == 100
        assert card.reads == 2
        with pytest.raises(Diverged, match="nan at step 8"):
            train_on_the_card(lambda step: torch.tensor([torch.nan if step == 7 else 1.0]))


@pytest.mark.parametrize("has_room", [True, False])
def test_workers_share_a_card_and_leave_it_if_it_is_full(monkeypatch, has_room):
    workers, everyone = set(), threading.Barrier(8, timeout=60)

    def run(worker, key):
        is_first = worker not in workers
        workers.add(worker)
        if is_first:
            everyone.wait()
        status = "crashed" if is_first and not has_room else "finished"
        return {"seed": key[1], "status": status, "error": "CUDA out of memory"}

    monkeypatch.setattr(local, "visible_cards", lambda: ["0"])
    monkeypatch.setattr(local.os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(local._Worker, "_run", run)
    job = SimpleNamespace(gpu=True, config={"threads": 1}, environment=dict)
    records = filter(None, local.run_locally(job, [("arm", seed) for seed in range(20)], None))
    assert sorted((each["seed"], each["status"]) for each in records) == [(n, "finished") for n in range(20)]
    assert len(workers) == 8


def test_a_time_limit_needs_no_alarm_signal(monkeypatch):
    """Windows has none."""
    monkeypatch.delattr(signal, "SIGALRM")
    flags = ["--scale", "smoke", "--skip-properties", "--out", "out", "--minutes", "0.005"]
    assert run_falsifiers(["baseline-competence", *flags]) == 130


def test_a_tracker_is_rehearsed_on_its_own_device_and_indexes_past_no_table():
    class Tracker(nn.Module):
        def __init__(self, vocab, classes):
            super().__init__()
            self.places, self.head = nn.Embedding(100, 4), OnlyOnTheCard(4, 36)

        def forward(self, x):
            return self.head(self.places(torch.arange(x.shape[1], device=x.device).expand_as(x)))

    with rehearsing_on_the_card(), Card():
        assert HeldOutPair({"mine": Tracker}, horizons=[100])._experiment()
        with pytest.raises(CompnetsError, match="cannot take the horizon 102"):
            HeldOutPair({"mine": Tracker}, horizons=[102])._experiment()
