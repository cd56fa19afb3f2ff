"""Whole programs: sound ones that must be proved, and leaks that must never be."""

import concurrent.futures
import contextlib
import copy
import math
import pickle
import random
import threading
import time
import warnings

import numpy as np
import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.nn import functional as F

from compnets.engine.prover import trace
from compnets.engine.prover.stops import BOUNDED, FINITE, RETURNS, ROUTED
from tests.engine.prover.oracle import audit, seeded

B, T, D = 2, 6, 8
TIME = torch.arange(T)[:, None]
LOWEST = torch.finfo(torch.float32).min


def traced(model, **options):
    x = torch.randn(B, T, D, generator=torch.Generator().manual_seed(0))
    module = model if isinstance(model, nn.Module) else None
    return trace(lambda: model(x), module, labelled=[(x, TIME)], **options)


def causal(model, **options):
    found = traced(model, **options)
    return found.stop is None and bool(found.outputs.within(-math.inf, TIME).all())


def future():
    return torch.ones(T, T, dtype=torch.bool).triu(1)


def attention(x, scores):
    return scores.softmax(-1) @ x


def in_place_loop(x, step):
    out = torch.zeros_like(x)
    for t in range(T):
        out[:, t] = x[:, t] + out[:, t - 1].tanh() + x[:, min(max(t + step, 0), T - 1)]
    return out


def routed(x, spoil=None):
    """Tokens sorted by expert, as transformers does it. `spoil` names the step at which to leak."""
    rows = x.flatten(0, 1)
    experts = rows[:, :4].topk(2).indices.flatten()
    if spoil == "negative keys":
        experts = experts - 1
    keys, order = experts.sort(descending=spoil == "descending")
    inputs = rows[order // 2]
    counts = torch.histc(keys.float(), bins=4, min=0, max=3)
    ends = (counts.flip(0) if spoil == "other groups" else counts).cumsum(0, dtype=torch.int32)
    weights = torch.linspace(-1, 1, 4 * D * D).view(4, D, D)
    outputs = F.grouped_mm(inputs, weights, offs=ends).tanh()
    outputs = {
        "capacity": lambda: outputs * (torch.arange(len(outputs)) < 20)[:, None],
        "dropout": lambda: F.dropout(outputs),
        "neighbour": lambda: outputs + outputs.roll(1, 0),
        "mean": lambda: outputs - outputs.mean(0),
        "write": lambda: (outputs[:3].zero_(), outputs)[1],
        "unsorted operand": lambda: outputs + rows.repeat_interleave(2, 0),
        "reshaped": lambda: outputs.view(D, -1).T.contiguous(),
    }.get(spoil, lambda: outputs)()
    if spoil == "another sort":
        order = rows[:, 4:].topk(2).indices.flatten().argsort()
    back = order if spoil == "sorted twice" else order.argsort()
    return outputs[back].view(B, T, 2, D).sum(2)


def warns_only(x):
    if (x[:, -1] > 3).any():
        print("a large value")
    return x.cumsum(1)


def checks_input(x):
    if x.isinf().any():
        raise ValueError("not finite")
    return x.cumsum(1)


def masked_convolution(x, centre):
    taps = torch.tensor([1.0, 1.0, centre])
    return F.conv1d(x.mT, torch.randn(D, D, 3) * taps, padding=1).mT


def nearest_neighbours(x, mask_first):
    distances = torch.cdist(x, x)
    if mask_first:
        distances = distances.masked_fill(future(), math.inf)
    found = distances.topk(3, largest=False)
    neighbours = x[torch.arange(B)[:, None, None], found.indices]
    return (neighbours * (found.values < math.inf)[..., None]).sum(2)


SOUND = {
    "infinite mask": lambda x: attention(x, (x @ x.mT).masked_fill(future(), -math.inf)),
    "lowest mask": lambda x: attention(x, x @ x.mT + future() * LOWEST),
    "mask before scale": lambda x: attention(x, (x @ x.mT).masked_fill(future(), LOWEST) / 8),
    "mask of -1e30": lambda x: attention(x, torch.where(future(), -1e30, x @ x.mT)),
    "softmax by hand": lambda x: (
        ((s := (x @ x.mT).masked_fill(future(), -math.inf)) - s.amax(-1, True)).exp() @ x
    ),
    "infinite mask beside one from the data": lambda x: attention(
        x, (x @ x.mT).masked_fill(x[:, None, :, 0] > 9, LOWEST).masked_fill(future(), -math.inf)
    ),
    "fused": lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=True)[0],
    "fused with a mask": lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None], ~future())[0],
    "linear attention": lambda x: torch.einsum("btd,bsd->bts", x, x).tril() @ x,
    "loop": lambda x: in_place_loop(x, -1),
    "dropout": lambda x: F.dropout(x.cumsum(1)),
    "no layer drop": lambda x: x.flip(1) if torch.rand(()) < 0.0 else x,
    "layer drop": lambda x: x.cumsum(1) if torch.rand(()) < 0.1 else x,
    "routing": routed,
    "one-hot routing": lambda x: F.one_hot(x.argmax(-1), D) * x,
    "a branch that only warns": warns_only,
    "a branch that raises": checks_input,
    "masked convolution": lambda x: masked_convolution(x, 0.0),
    "nearest neighbours": lambda x: nearest_neighbours(x, True),
    "constants through NumPy": lambda x: torch.from_numpy(np.tril(torch.ones(T, T).numpy())) @ x,
    "constants through lists": lambda x: torch.stack([x[:, t] for t in torch.arange(T).tolist()], 1),
    "complex rotation": lambda x: torch.view_as_real(torch.view_as_complex(x.view(B, T, -1, 2)) * 1j).flatten(
        2
    ),
    "triangular solve": lambda x: torch.linalg.solve_triangular(x @ x.mT, x, upper=False),
}


def swallowed(x):
    with contextlib.suppress(BaseException):
        return x + x.tolist()[0][-1][0]
    return x


def in_thread(x):
    out = torch.zeros_like(x)
    worker = threading.Thread(target=lambda: out.copy_(x.flip(1)))
    worker.start()
    worker.join()
    return out


def in_running_pool(x):
    return POOL.submit(lambda: x.flip(1)).result()


def through_earlier_array(x):
    holder = torch.zeros(B, T, D)
    array = holder.numpy()
    holder.copy_(x)
    return torch.tensor(array[:, ::-1].copy())


def through_own_array(x):
    array = np.zeros((B, T, D), dtype=np.float32)
    torch.from_numpy(array).copy_(x)
    return torch.tensor(array[:, ::-1].copy())


def through_global_array(x):
    SHARED.copy_(x)
    return torch.tensor(ARRAY[:, ::-1].copy())


def array_written_in_branch(x):
    array = np.zeros(1, dtype=np.float32)
    shift = torch.from_numpy(array)
    if x[0, -1, 0] > 5:
        array[0] = 1
    return x + shift


def without_dispatch(x):
    with torch._C._DisableTorchDispatch():
        return x.flip(1)


def without_dispatch_in_place(x):
    out = x.clone()
    with torch._C._DisableTorchDispatch():
        out.copy_(x.flip(1))
    return out


def without_modes(x):
    out = x.clone()
    with torch.utils._python_dispatch._disable_current_modes():
        out.copy_(x.flip(1))
    return out


def falls_back(x):
    try:
        torch.linalg.cholesky(torch.eye(2) * (10 + x[0, -1, 0]))
    except RuntimeError:
        return x + 1
    return x


def falls_back_on_index(x):
    try:
        torch.zeros(50)[x[0, -1, 0].long()]
    except IndexError:
        return x + 1
    return x


def falls_back_on_raise(x):
    try:
        checks_input(x)
    except ValueError:
        return x + 1
    return x


def overlapping(x):
    out = x.mT.clone(memory_format=torch.contiguous_format).mT
    out[:, :-1:2].add_(out[:, 2::2].mean())
    return out


def swaps_data(x):
    out = x.clone()
    out.data = x.flip(1)
    return out


def shares_storage(x):
    return torch.empty(0).set_(x.flip(1))


def stale_view(x):
    out = x.clone()
    early = out[:, :1]
    out[:, 0] = x[:, -1]
    return early.expand(B, T, D)


def counts_calls(x):
    global CALLS
    CALLS += 1
    return x.flip(1) if CALLS % 1000 == 0 else x


def by_gradient(x):
    with torch.enable_grad():
        given = x.clone().requires_grad_()
        return torch.autograd.grad(given.cumsum(1).square().sum(), given)[0]


def flipped(x: torch.Tensor) -> torch.Tensor:
    last: list[float] = x[0, -1].tolist()
    return x + last[0]


@torch.library.custom_op("compnets_tests::identity", mutates_args=())
def custom(x: torch.Tensor) -> torch.Tensor:
    return x.flip(1)


CALLS = 1
POOL = concurrent.futures.ThreadPoolExecutor(1)
ARRAY = np.zeros((B, T, D), dtype=np.float32)
SHARED = torch.from_numpy(ARRAY)
GENERATOR = np.random.default_rng(0)
TOLIST, SPLIT = torch.Tensor.tolist, torch.tensor_split
SPOILS = ["negative keys", "descending", "other groups", "capacity", "dropout", "neighbour", "mean", "write"]
SPOILS += ["unsorted operand", "reshaped", "another sort", "sorted twice"]

LEAKS = {
    "finite mask": lambda x: attention(x, x @ x.mT - 1e4 * future()),
    "finite fill": lambda x: attention(x, (x @ x.mT).masked_fill(future(), -1e9)),
    "half-precision mask": lambda x: attention(x.half(), (x @ x.mT).half().masked_fill(future(), -65504)),
    "row masked throughout": lambda x: attention(x, x @ x.mT + torch.ones(T, T).triu() * LOWEST),
    "row masked by the data": lambda x: attention(x, x @ x.mT + (future() | (x[:, None, :, 0] > 9)) * LOWEST),
    "row masked by the data first": lambda x: attention(
        x, (x @ x.mT).masked_fill(x[:, None, :, 0] > 9, -math.inf).masked_fill(future(), LOWEST)
    ),
    "row masked by a logarithm": lambda x: attention(
        x, (x[:, None, :, 0] < 9).float().log() + future() * LOWEST
    ),
    "fused row masked throughout": lambda x: F.scaled_dot_product_attention(
        x[None], x[None], x[None], torch.ones(T, T).triu() * LOWEST
    )[0],
    "mask after softmax": lambda x: (x @ x.mT).softmax(-1).tril() @ x,
    "softmax on the wrong axis": lambda x: (x @ x.mT).masked_fill(future(), -math.inf).softmax(1) @ x,
    "zero for a mask": lambda x: attention(x, (x @ x.mT).tril()),
    "loop": lambda x: in_place_loop(x, 1),
    "unmasked convolution": lambda x: masked_convolution(x, 1e-30),
    "neighbours before the mask": lambda x: nearest_neighbours(x, False),
    "NaN through a zero": lambda x: x + (0 * (x.flip(1) + 9).log()).nan_to_num(1.0),
    "NaN by comparison": lambda x: x + ((y := 0 * (x.flip(1) + 9).log()) != y),
    "sign of zero": lambda x: x + (0 * x.flip(1)).signbit(),
    "bits of zero": lambda x: x + (0 * x.flip(1)).view(torch.int32),
    "reciprocal of zero": lambda x: x + (1 / (0 * x.flip(1))).tanh(),
    "overflow guard": lambda x: x / 2 if x.exp().isinf().any() else x,
    "large guard": lambda x: torch.where(x.abs().max() > 1e30, x / 2, x),
    "item": lambda x: x + x[0, -1, 0].item(),
    "branch": lambda x: x + 1 if x[0, -1, 0] > 5 else x,
    "branch between -1 and -2": lambda x: x + (-1 if x[0, -1, 0] > 5 else -2),
    "branch between tensors": lambda x: x + torch.tensor([1.0 if x[0, -1, 0] > 5 else 2.0]),
    "branch between views": lambda x: x[..., :4] if x[0, -1, 0] > 5 else x[..., 4:],
    "branch within a branch": lambda x: x + 1 if x[0, 0, 0] > 5 and x[0, -1, 0] > 5 else x,
    "branch between draws": lambda x: (x[0, -1, 0] > 5 and torch.rand(1), x + torch.rand(1))[1],
    "branch that seeds": lambda x: (
        x[0, -1, 0] > 5 and torch.default_generator.manual_seed(1),
        x + torch.rand(1),
    )[1],
    "branch that casts": lambda x: torch.autocast("cpu", enabled=bool(x[0, -1, 0] > 5))(torch.matmul)(
        x, x.new_ones(D, D)
    ),
    "equal": lambda x: x + torch.equal(x[0, -1], x[1, -1]),
    "rare branch": lambda x: x.flip(1) if torch.rand(()) < 1e-6 else x,
    "tolist": lambda x: torch.tensor(x.tolist()).flip(1),
    "tolist, bound before": lambda x: torch.tensor(TOLIST(x)).flip(1),
    "tolist, from C": lambda x: torch.tensor(list(map(torch.Tensor.tolist, x))).flip(1),
    "numpy": lambda x: torch.from_numpy(x.numpy()[:, ::-1].copy()),
    "asarray": lambda x: x + float(np.asarray(x)[0, -1, 0]),
    "tensor of tensors": lambda x: x + torch.tensor([x[0, -1, 0]]),
    "tensor of truths": lambda x: x + torch.tensor([x[0, -1, 0] > 0]),
    "legacy tensor of tensors": lambda x: x + torch.FloatTensor([x[0, -1, 0]]),
    "text": lambda x: x + len(str(x[0, -1])),
    "format": lambda x: x + len(f"{x[0, -1, 0]:.1f}"),
    "pickle": lambda x: pickle.loads(pickle.dumps(x)).flip(1),
    "deepcopy": lambda x: copy.deepcopy(x).flip(1),
    "pointer": lambda x: x + x.data_ptr() % 1,
    "storage": lambda x: x + x.untyped_storage()[-1],
    "DLPack": lambda x: torch.from_dlpack(x).flip(1),
    "DLPack capsule": lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x)).flip(1),
    "apply": lambda x: (seen := [], x.clone().apply_(lambda v: seen.append(v) or v), x + seen[-1])[2],
    "nonzero": lambda x: x + len((x > 0).nonzero()),
    "masked rows": lambda x: x + len(x[x > 0]),
    "unique": lambda x: x + x.round().unique().numel(),
    "counted classes": lambda x: x + F.one_hot(x.argmax(-1)).shape[-1],
    "cuts": lambda x: x + len(torch.arange(9).tensor_split(x[0, -1].argmax()[None])[0]),
    "cuts, bound before": lambda x: x + len(SPLIT(torch.arange(9), x[0, -1].argmax()[None])[0]),
    "length": lambda x: x + len(torch.arange(x[0, -1].argmax())),
    "repeats": lambda x: x + len(torch.ones(1).repeat_interleave(x[0, -1].argmax()[None])),
    "sparse": lambda x: x + (x > 0).to_sparse()._nnz(),
    "draws that depend on values": lambda x: (torch.poisson(x.abs()), x + torch.rand(1))[1],
    "uninitialised memory": lambda x: x + torch.empty_like(x),
    "custom operator": custom,
    "TorchScript": lambda x: SCRIPTED(x),
    "Python's random numbers": lambda x: x.flip(1) if random.random() < 1e-9 else x,
    "NumPy's random numbers": lambda x: x.flip(1) if np.random.rand() < 1e-9 else x,
    "a fresh generator": lambda x: x.flip(1) if np.random.default_rng().random() < 1e-9 else x,
    "a held generator": lambda x: x.flip(1) if GENERATOR.random() < 1e-9 else x,
    "the clock": lambda x: x.flip(1) if time.time() < 0 else x,
    **{f"routing: {spoil}": lambda x, spoil=spoil: routed(x, spoil) for spoil in SPOILS},
    **{
        function.__name__.replace("_", " "): function
        for function in (
            *(
                swallowed,
                in_thread,
                in_running_pool,
                without_dispatch,
                without_dispatch_in_place,
                without_modes,
            ),
            *(through_earlier_array, through_own_array, through_global_array, array_written_in_branch),
            *(falls_back, falls_back_on_index, falls_back_on_raise),
            *(overlapping, swaps_data, shares_storage, stale_view, counts_calls, by_gradient),
        )
    },
}
with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated
    SCRIPTED = torch.jit.script(flipped)


@pytest.mark.parametrize("dry", [False, True])
@pytest.mark.parametrize("name", SOUND)
def test_a_sound_program_is_proved(name, dry):
    assert traced(SOUND[name], dry=dry).stop is None
    assert causal(SOUND[name], dry=dry)


@pytest.mark.parametrize("dry", [False, True])
@pytest.mark.parametrize("name", LEAKS)
def test_a_leak_is_never_proved(name, dry):
    assert not causal(LEAKS[name], dry=dry)


def test_compiled_code_ends_the_proof():
    assert "compiled" in traced(torch.compile(lambda x: x + 1, backend="eager")).stop.reason


def test_a_stop_names_the_operator_and_the_line():
    stop = traced(LEAKS["nonzero"]).stop
    assert (stop.place.operator, stop.place.file) == ("aten.nonzero.default", __file__)
    assert stop.place.line == LEAKS["nonzero"].__code__.co_firstlineno


@pytest.mark.parametrize(
    ("name", "assumed"),
    [
        ("loop", []),
        ("infinite mask", [FINITE]),
        ("lowest mask", [BOUNDED, FINITE]),
        ("a branch that raises", [RETURNS]),
    ],
)
def test_a_proof_lists_what_it_assumed(name, assumed):
    assert sorted(traced(SOUND[name]).assumes) == sorted(assumed)


def test_routing_holds_to_rounding():
    assert ROUTED in traced(routed).assumes
    x = torch.randn(B, T, D)
    changed = torch.cat([x[:, :3], torch.randn(B, T - 3, D)], 1)
    torch.testing.assert_close(routed(x)[:, :3], routed(changed)[:, :3])


def test_leads_name_what_guards_a_leak():
    special = torch.zeros(500, dtype=torch.bool).index_fill(0, torch.tensor([77]), True)
    ids, table = torch.randint(500, (B, T)), torch.randn(500, D)

    def forward():
        x = table[ids]
        x = x + x.flip(1) * ((ids == 417) | special[ids] | torch.isin(ids, torch.tensor([5, 9])))[..., None]
        return attention(x, x @ x.mT - 1e4 * future()) * (x.abs() > 300) + (123 in ids.tolist()[0])

    leads = trace(forward, labelled=[(ids, torch.arange(T))]).leads
    assert (sorted(leads.tokens), leads.thresholds, leads.masks) == ([5, 9, 77, 417], [300], [-1e4])
    assert 123 in leads.mentioned


def test_the_entry_of_a_leak_is_found():
    def forward(x):
        x = SOUND["infinite mask"](x)
        x = x - x.mean(1, keepdim=True)
        return SOUND["infinite mask"](x)

    entry = traced(forward, suspect=(-math.inf, 2)).outputs.entry
    assert (entry.operator, entry.line) == ("aten.mean.dim", forward.__code__.co_firstlineno + 2)


# What a module holds


class Gated(nn.Module):
    def __init__(self, hold):
        super().__init__()
        hold(self)

    def forward(self, x):
        return self.gate @ x


@pytest.mark.parametrize(
    ("hold", "proved"),
    [
        (lambda m: m.register_buffer("gate", torch.ones(T, T).tril()), True),
        (lambda m: setattr(m, "gate", torch.ones(T, T).tril()), True),
        (lambda m: m.register_buffer("gate", torch.zeros(T, T)), False),
        (lambda m: setattr(m, "gate", nn.Parameter(torch.eye(T))), False),
        (lambda m: setattr(m, "gate", nn.Parameter(torch.eye(T), requires_grad=False)), False),
        (lambda m: vars(m).update(gate=nn.Parameter(torch.eye(T), requires_grad=False)), False),
        (lambda m: (setattr(m, "own", nn.Parameter(torch.eye(T))), setattr(m, "gate", m.own.data)), False),
    ],
)
def test_only_masks_and_tables_are_constants(hold, proved):
    assert causal(Gated(hold)) == proved
    assert not proved or "gate" in traced(Gated(hold)).assumes[-1]


def _in_place(m, x):
    m.gate += 0.1


def _rebound(m, x):
    m.gate = m.gate + 0.1


def _counter(m, x):
    m.calls = getattr(m, "calls", 0) + 1


def _history(m, x):
    m.history.append(1)


def _nested(m, x):
    m.history[0]["seen"] = True


def _class_counter(m, x):
    type(m).total += 1


@pytest.mark.parametrize("update", [_in_place, _rebound, _counter, _history, _nested, _class_counter])
def test_state_is_never_taken_for_a_constant(update):
    class Stateful(Gated):
        total = 0

        def forward(self, x):
            out = super().forward(x)
            update(self, x)
            return out

    model = Stateful(lambda m: m.register_buffer("gate", torch.eye(T)))
    model.history = [{}]
    assert not causal(model)
    assert torch.equal(model.gate, torch.eye(T)) and not hasattr(model, "calls")


def test_what_training_moves_is_no_constant_in_eval_mode():
    class Averaging(Gated):
        def forward(self, x):
            if self.training:
                self.gate += 0.1
            return super().forward(x)

    model, changing = Averaging(lambda m: m.register_buffer("gate", torch.eye(T))), set()
    assert not causal(model.train(), changing=changing)
    assert not causal(model.eval(), changing=changing)


def test_an_attribute_that_is_only_written_is_no_state():
    class Recording(nn.Module):
        def forward(self, x):
            self.last = x.cumsum(1)
            return self.last

    model = Recording()
    model(torch.zeros(1, 1, 1))
    assert causal(model)


# torch's own layers


def _encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(D, 2, 16, batch_first=True), 2)


def _padding():
    return torch.arange(T) >= torch.tensor([[T], [T - 2]])


LAYERS = {
    "encoder": (_encoder, lambda m, x: m(x, future())),
    "encoder with both masks": (_encoder, lambda m, x: m(x, future(), _padding())),
    "attention": (
        lambda: nn.MultiheadAttention(D, 2, batch_first=True),
        lambda m, x: m(x, x, x, attn_mask=future())[0],
    ),
    "LSTM": (lambda: nn.LSTM(D, D, 2, batch_first=True, dropout=0.1), lambda m, x: m(x)[0]),
    "GRU": (lambda: nn.GRU(D, D, batch_first=True), lambda m, x: m(x)[0]),
    "convolution": (lambda: nn.Conv1d(D, D, 3, padding=4, dilation=2), lambda m, x: m(x.mT)[..., :T].mT),
    "transposed": (lambda: nn.ConvTranspose1d(D, D, 3), lambda m, x: m(x.mT)[..., :T].mT),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(D, D)), lambda m, x: m(x)),
    "spectral norm": (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(D, D)), lambda m, x: m(x)),
    "RMS norm": (lambda: nn.RMSNorm(D), lambda m, x: m(x)),
    "checkpoint": (
        lambda: nn.Linear(D, D),
        lambda m, x: torch.utils.checkpoint.checkpoint(m, x, use_reentrant=False),
    ),
}
MIXING_LAYERS = {
    "encoder": (_encoder, lambda m, x: m(x)),
    "encoder with padding": (_encoder, lambda m, x: m(x, src_key_padding_mask=_padding())),
    "LSTM": (lambda: nn.LSTM(D, D, bidirectional=True, batch_first=True), lambda m, x: m(x)[0]),
    "instance norm": (lambda: nn.InstanceNorm1d(D, affine=True), lambda m, x: m(x.mT).mT),
    "group norm": (lambda: nn.GroupNorm(2, D), lambda m, x: m(x.mT).mT),
}
MODES = {"train": torch.enable_grad, "eval": torch.no_grad, "inference": torch.inference_mode}


def layer_reads(layer, mode, labels, *, device="cpu"):
    build, call = layer
    with torch.device(device):
        model = build().train(mode == "train")
    x = torch.randn(B, T, D)
    with MODES[mode]():
        found = trace(lambda: call(model, x), model, labelled=[(x, labels)])
    assert found.stop is None
    return found.outputs


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", LAYERS)
def test_causal_layers_are_proved(name, mode):
    assert layer_reads(LAYERS[name], mode, TIME).within(-math.inf, TIME).all()


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("name", MIXING_LAYERS)
def test_layers_that_mix_time_keep_rows_apart(name, mode):
    rows = torch.arange(B)[:, None, None]
    assert not layer_reads(MIXING_LAYERS[name], mode, TIME).within(-math.inf, TIME).all()
    assert layer_reads(MIXING_LAYERS[name], mode, rows).within(rows, rows).all()


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_an_encoder_ignores_padding(mode):
    reads = layer_reads(MIXING_LAYERS["encoder with padding"], mode, _padding()[..., None].long())
    assert (reads.within(0, 0) | _padding()[..., None]).all()


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_batch_norm_keeps_rows_apart_in_eval_mode_alone(mode):
    rows = torch.arange(B)[:, None, None]
    reads = layer_reads((lambda: nn.BatchNorm1d(D), lambda m, x: m(x.mT).mT), mode, rows)
    assert reads.within(rows, rows).all() == (mode == "eval")


@pytest.mark.parametrize("name", ["encoder", "convolution", "GRU"])
def test_weights_may_be_on_the_meta_device(name):
    assert layer_reads(LAYERS[name], "train", TIME, device="meta").within(-math.inf, TIME).all()


@pytest.mark.parametrize("layer", [*LAYERS.values(), *MIXING_LAYERS.values()])
def test_fused_layers_against_brute_force(layer):
    """OpInfo has no samples for the kernels behind torch's fast paths."""
    build, call = layer
    model, x = build().eval(), torch.randn(B, T, D)
    for row, position in [(0, 0), (1, 3), (1, T - 1)]:
        hot = torch.zeros(B, T, D, dtype=torch.bool)
        hot[row, position, 1] = True
        with torch.no_grad():
            assert audit(lambda given: call(model, given), [x], [hot], seeded(row, position))[1]


def test_message_passing_keeps_graphs_apart():
    graph = torch.tensor([0, 0, 0, 1, 1, 1])[:, None]
    x = torch.randn(6, D)

    def reads(edges):
        def forward():
            source, target = edges
            scores = (x[source] * x.index_select(0, target)).sum(-1)
            top = torch.zeros(6).scatter_reduce(0, target, scores, "amax", include_self=False)
            messages = (scores - top[target]).exp()[:, None] * x[source]
            return (
                torch.zeros(6, D)
                .scatter_add_(0, target[:, None].expand(-1, D), messages)
                .index_add(0, target, messages)
            )

        return trace(forward, labelled=[(x, graph)], known=[edges]).outputs.within(graph, graph).all()

    assert reads(torch.tensor([[0, 1, 3, 5], [1, 2, 4, 4]]))
    assert not reads(torch.tensor([[0, 1, 3, 2], [1, 2, 4, 4]]))
