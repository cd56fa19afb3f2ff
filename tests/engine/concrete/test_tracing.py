"""Whole programs with masks, views and branches: those that must be proved, and leaks that must never be."""

import math

import numpy as np
import pytest
import torch
import torch.utils.checkpoint
from torch.nn import functional as F

from compnets.engine.proof.trusted.concrete import trace
from compnets.engine.proof.trusted.stops import BOUNDED, FINITE, RETURNS
from tests.engine.concrete.sequences import LOWEST, B, D, T, attention, causal, future, traced


def in_place_loop(x, step):
    out = torch.zeros_like(x)
    for t in range(T):
        out[:, t] = x[:, t] + out[:, t - 1].tanh() + x[:, min(max(t + step, 0), T - 1)]
    return out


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


def by_gradient(x):
    with torch.enable_grad():
        given = x.clone().requires_grad_()
        return torch.autograd.grad(given.cumsum(1).square().sum(), given)[0]


class Peeks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.flip(1)


def through_out(x):
    out = x.clone()
    torch.add(x[:, 1:], 1, out=out[:, :-1])
    return out


def through_alias(x):
    out = x.clone()
    out.detach().view(torch.int32).add_(x.flip(1).int())
    return out


def renormalised(x):
    table = torch.arange(1.0, D * D + 1).view(D, D)
    F.embedding(x.argmax(-1), table, max_norm=1.0)
    return x @ table


def running_statistics(x):
    mean = torch.zeros(D)
    F.batch_norm(x.mT, mean, torch.ones(D), training=True)
    return x + mean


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
    "strided view": lambda x: x.as_strided((B, T, D), (T * D, D - 1, 1), T - 1),
    "another row's future": lambda x: x.flatten(0, 1).roll(1, 0).view_as(x),
    "autograd function": Peeks.apply,
    "vmap": torch.vmap(lambda row: row.flip(0)),
    "tangent": lambda x: torch.func.jvp(torch.tanh, (x,), (x.flip(1),))[1],
    "foreach": lambda x: torch._foreach_add([x, x], [x.flip(1), x])[0],
    "a scale for the whole tensor": lambda x: torch.quantize_per_tensor_dynamic(
        x, torch.qint8, False
    ).dequantize(),
    **{f.__name__: f for f in (overlapping, swaps_data, shares_storage, stale_view, by_gradient)},
    **{f.__name__: f for f in (through_out, through_alias, renormalised, running_statistics)},
}


@pytest.mark.parametrize("dry", [False, True])
@pytest.mark.parametrize("name", SOUND)
def test_a_sound_program_is_proved(name, dry):
    assert traced(SOUND[name], dry=dry).stop is None
    assert causal(SOUND[name], dry=dry)


@pytest.mark.parametrize("dry", [False, True])
@pytest.mark.parametrize("name", LEAKS)
def test_a_leak_is_never_proved(name, dry):
    assert not causal(LEAKS[name], dry=dry)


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


def test_leads_name_what_guards_a_leak():
    special = torch.zeros(500, dtype=torch.bool).index_fill(0, torch.tensor([77]), True)
    ids, table = torch.randint(500, (B, T)), torch.randn(500, D)

    def forward():
        x = table[ids]
        x = x + x.flip(1) * ((ids == 417) | special[ids] | torch.isin(ids, torch.tensor([5, 9])))[..., None]
        return attention(x, x @ x.mT - 1e4 * future()) * (x.abs() > 300) + (123 in ids.tolist()[0])

    leads = trace(forward, labelled=[(ids, torch.arange(T))]).leads
    assert (sorted(leads.tokens), leads.thresholds, leads.masks) == ([5, 9, 77, 300, 417], [300], [-1e4])
    assert 123 in leads.mentioned


def test_the_entry_of_a_leak_is_found():
    def forward(x):
        x = SOUND["infinite mask"](x)
        x = x - x.mean(1, keepdim=True)
        return SOUND["infinite mask"](x)

    entry = traced(forward, suspect=(-math.inf, 2)).outputs.entry
    assert (entry.operator, entry.line) == ("aten.mean.dim", forward.__code__.co_firstlineno + 2)
