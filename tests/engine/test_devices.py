"""What the engine must do on an accelerator, tried on stand-ins for one."""

import subprocess
import sys
from contextlib import nullcontext
from itertools import product
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import compnets
from compnets.engine.sandbox import sandbox
from compnets.engine.sandbox.dispatch import Interceptor, named_arguments, operator_name
from compnets.engine.sandbox.rewriter import Rewriter
from compnets.laws.shipping.simulated_device import SIMULATED, SimulatedDevice, WrongDevice
from compnets.targets.built_ins import BUILT_INS
from tests.acceptance.laws import verdicts

aten = torch.ops.aten


class Kernels(Interceptor):
    """Stands for CUDA's kernels, of which only the arguments matter here."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.given = named_arguments(func, args, kwargs or {})
        raise NotImplementedError


X = torch.zeros(1, 1, 2, 8)
FUSED = {
    "efficient": lambda: aten._scaled_dot_product_efficient_attention(X, X, X, None, False, 0.5),
    "flash": lambda: aten._scaled_dot_product_flash_attention(X, X, X, 0.5),
    "cudnn": lambda: aten._scaled_dot_product_cudnn_attention(X, X, X, None, False, 0.5),
    "rnn": lambda: aten._cudnn_rnn(X, [X], 4, None, X, None, 3, 8, 0, 2, True, 0.5, True, False, [], None),
}


@pytest.mark.parametrize("kernel", FUSED)
def test_dropout_inside_a_fused_kernel_is_frozen(kernel):
    with Kernels() as kernels, Rewriter(None, 0.5), pytest.raises(NotImplementedError):
        FUSED[kernel]()
    assert kernels.given.get("dropout_p", kernels.given.get("dropout", 0.0)) == 0.0


def test_a_frozen_draw_keeps_its_own_devices_generator(monkeypatch):
    kept = []
    monkeypatch.setattr(torch.random, "fork_rng", lambda devices, **_: kept.extend(devices) or nullcontext())
    with Rewriter(None, 0.5):
        torch.rand(2, device="meta")
    assert kept == [torch.device("meta")]


class Poisoned(BaseException):
    """After an index past a table, every call to CUDA fails."""


class Card(Interceptor):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        try:
            return func(*args, **(kwargs or {}))
        except (IndexError, RuntimeError) as error:
            if operator_name(func) in ("embedding", "index", "gather", "index_select"):
                raise Poisoned from error
            raise


class Positions(nn.Module):
    def __init__(self, look_up):
        super().__init__()
        self.tokens, self.places, self.look_up = nn.Embedding(5, 4), nn.Embedding(12, 4), look_up

    def forward(self, x):
        return self.tokens(x) + self.look_up(self.places, torch.arange(x.shape[1]))


@pytest.mark.parametrize(
    "look_up",
    [
        lambda table, at: table(at),
        lambda table, at: table.weight[at],
        lambda table, at: table.weight.gather(0, at[:, None].expand(-1, 4)),
    ],
    ids=["embedding", "index", "gather"],
)
@pytest.mark.parametrize(("vocab", "outcome"), [(5, "passed"), (6, "error")])
def test_no_kernel_is_given_an_index_past_its_table(look_up, vocab, outcome):
    subject = compnets.Subject(Positions(look_up), compnets.tokens(vocab))
    with Card():
        report = compnets.check(subject, "deterministic", effort=0.1)
    assert report.outcome == outcome, report


class Strict(SimulatedDevice):
    """CUDA also refuses the CPU's generator, and Apple's cards refuse float64."""

    def __init__(self, has_float64=True):
        super().__init__()
        self.has_float64 = has_float64

    def mark(self, value):
        """By storage, so that a copy or a view made out of this mode's sight is on the device too."""
        for tensor in tree_leaves(value):
            if isinstance(tensor, torch.Tensor):
                self._marked[tensor.untyped_storage()] = True

    def holds(self, tensor):
        return tensor.untyped_storage() in self._marked

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        made = [t for t in tree_leaves(result) if isinstance(t, torch.Tensor) and self.holds(t)]
        if made and (kwargs or {}).get("generator") is not None:
            raise WrongDevice(f"{func.__name__} draws on the device with the CPU's generator")
        if not self.has_float64 and any(tensor.dtype == torch.float64 for tensor in made):
            raise WrongDevice(f"{func.__name__} makes float64")
        return result


# A pair for each law. Tracers and compilers cannot see through the simulation.
SIMULABLE = [
    *("DroppedMask", "CrossProduct", "StarvedRouter", "SortedWord", "LaterSegments", "OwnInverse"),
    *("ConvolutionReadsPadding", "BiasOnVectors", "DropoutIgnoresMode", "AlmostClosedGate", "WindowTooWide"),
    *("PackedConvolution", "ScaledByLength", "EdgesByNumber", "BiasOnForces", "AbsolutePositions"),
    *("MergeWithoutTheScale", "UnsavedShuffle", "CheckpointRandomness", "AccumulatedMeans"),
]
FOUND_AT_ONCE = {("UnsavedShuffle", "cuda"), ("ConvolutionReadsPadding", "cuda"), ("BiasOnForces", "mps")}


@pytest.mark.parametrize(("name", "kind"), list(product(SIMULABLE, ("cuda", "mps"))))
def test_the_engine_keeps_to_the_device(name, kind, monkeypatch):
    if kind == "mps":
        monkeypatch.setattr(sandbox, "_WITHOUT_FLOAT64", (SIMULATED.type,))
    with Strict(has_float64=kind == "cuda"):
        fault, twin = verdicts(name, SIMULATED, effort=0.05)
    assert fault.outcome != "error" and twin.outcome in ("passed", "inconclusive"), f"{fault}\n{twin}"
    assert fault.outcome == "falsified" or (name, kind) not in FOUND_AT_ONCE  # others may need more effort


def test_device_agnostic_leaves_the_model_on_the_cpu():
    assert compnets.check(BUILT_INS["bag"], "device-agnostic", effort=0.1, device="meta")


def test_the_flag_asks_for_cuda_and_fails_without_it(cli, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    run = cli("check", "bag", "--gpu")
    assert (run.status, "a GPU was asked for" in run.err) == (2, True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(nn.Module, "to", lambda self, device: int(f"moved to {device}"))
    run = cli("check", "bag", "--law", "causal", "--gpu")
    assert (run.status, "moved to cuda" in run.text) == (2, True)


def test_a_complex128_counterexample_is_saved_and_replayed():
    class Phases(nn.Module):
        def __init__(self):
            super().__init__()
            self.phases = nn.Parameter(torch.ones(4, dtype=torch.complex128))

        def forward(self, x):
            return (x.flip(1) * self.phases).real

    subject = compnets.Subject(Phases, compnets.features(4, max_len=4))
    (result,) = compnets.check(subject, "causal").results
    assert compnets.replay(result.counterexample.file, subject).outcome == "falsified"


SWITCHED = """
import torch, compnets
from compnets._support.devices import turn_off_tf32
from compnets.targets.built_ins import BUILT_INS
torch.backends.fp32_precision = "tf32"
compnets.check(BUILT_INS["bag"], "streaming", effort=0.02).raise_for_failure()
turn_off_tf32()
kernels = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn
assert {each.fp32_precision for each in kernels} == {"ieee"}
"""


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="torch has it from 2.9")
def test_a_user_may_have_set_the_newer_precision_switch():
    """In a process of its own, since that cannot be undone."""
    subprocess.run([sys.executable, "-c", SWITCHED], cwd=Path(__file__).parents[2], check=True)
