"""Random programs, with views, writes in place, masks and indices, against brute force."""

import math
import random

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from compnets.engine.proof.trusted.concrete.rules import RULES
from tests.engine.concrete.oracle import WRONG_RULES, Unsound, audit, marks

pytestmark = pytest.mark.filterwarnings("ignore:Use of .* on expanded tensors")

N = 4  # every value is a cube of this side, so that any step can follow any other
LOWEST = torch.finfo(torch.float32).min


class Choices(random.Random):
    """A generator in plain Python, since a draw from Python's own ends a proof."""

    def seed(self, seed):
        self.state = seed

    def random(self):
        for _ in range(2):
            self.state = (self.state * 6364136223846793005 + 1442695040888963407) % 2**64
        return (self.state >> 11) / 2**53


def axis(r):
    return r.randrange(3)


def pattern(r):
    shape = [r.choice([1, N, N]) for _ in range(3)]
    if r.random() < 0.5:
        return torch.ones(N, N, dtype=torch.bool).triu(r.choice([0, 1, 1, 2]))
    return torch.tensor([r.random() < 0.5 for _ in range(math.prod(shape))]).view(shape)


def places(r, count=N):
    return torch.tensor([r.randrange(N) for _ in range(count)])


def box(r):
    """Two slices of one shape."""
    spans = [(r.randint(1, N), 1) if r.random() < 0.7 else (2, 2) for _ in range(3)]
    starts = [[r.randrange(N - (size - 1) * step) for size, step in spans] for _ in range(2)]
    return [
        tuple(
            slice(at, at + (size - 1) * step + 1, step) for at, (size, step) in zip(start, spans, strict=True)
        )
        for start in starts
    ]


def hidden(r, a):
    value = r.choice([-math.inf, LOWEST, LOWEST, -1e4])
    if r.random() < 0.5:
        return a.masked_fill(pattern(r), value)
    return a + torch.zeros(N, N, N).masked_fill(pattern(r), value)


def chosen(r, a):
    """Indices that depend on values, some of them within known bounds."""
    index = hidden(r, a).topk(N, dim=r.choice([1, 2])).indices
    return r.choice([index, index, (N - 1) - index, index - N, index // 2])


def write(r, a, b):
    target, source = box(r)
    r.choice([torch.Tensor.copy_, torch.Tensor.add_, torch.Tensor.mul_])(a[target], b[source])
    return a


def window(r, a):
    flat = torch.cat([a.flatten(), a.flatten()[:9]])
    return flat.as_strided((N, N, N), [r.choice([0, 1, 2, 3, 4, 5, 8]) for _ in range(3)], r.randrange(0, 2))


def regrouped(r, a):
    shape = r.choice([(2, 8, 4), (16, 4), (4, 16), (8, 8), (2, 2, 16), (64,)])
    other = a.reshape(shape)
    other = r.choice([other.cumsum, other.flip, other.softmax])(r.randrange(len(shape)))
    return other.view(N, N, N) if other.is_contiguous() else other.reshape(N, N, N)


def attend(r, a, b):
    mask = r.choice([None, ~pattern(r), hidden(r, torch.zeros(N, N, N)), hidden(r, b)])
    mask = mask if mask is None else mask.expand(N, N, N)[None]
    query, key = a[None].contiguous(), b[None].contiguous()
    return F.scaled_dot_product_attention(query, key, key, mask, is_causal=r.random() < 0.4)[0]


def convolve(r, a):
    weight = torch.linspace(1, 2, N * 2 * 3).view(N, 2, 3) * r.choice(
        [1, pattern(r).expand(N, N, N)[0, 0, :3]]
    )
    left = r.randrange(3)
    return F.conv1d(F.pad(a, (left, 2 - left)), weight, groups=2)


STEPS = {
    "add": lambda r, a, b: a + b,
    "mul": lambda r, a, b: a * b.tanh(),
    "divide": lambda r, a, b: a / (1 + b.abs()),
    "mask": lambda r, a, b: a * pattern(r),
    "where": lambda r, a, b: torch.where(pattern(r), a, b),
    "choose": lambda r, a, b: torch.where(a > 0, r.choice([a, 0.0]), r.choice([b, 0.0])),
    "logic": lambda r, a, b: r.choice([torch.logical_and, torch.logical_or])(a > 0, pattern(r)).float(),
    "any": lambda r, a, b: r.choice([torch.any, torch.all])(a * pattern(r), axis(r), keepdim=True) * b,
    "softmax": lambda r, a, b: hidden(r, a).softmax(axis(r)),
    "two masks": lambda r, a, b: hidden(r, a.masked_fill(b > 0, LOWEST)).softmax(-1) @ b,
    "exp": lambda r, a, b: hidden(r, a.tanh()).exp(),
    "eager": lambda r, a, b: hidden(r, a @ b.mT).softmax(-1) @ b,
    "attend": attend,
    "matmul": lambda r, a, b: a @ b,
    "einsum": lambda r, a, b: torch.einsum(r.choice(["abc,cbd->abd", "abc,adc->dba", "abc,abd->acd"]), a, b),
    "sum": lambda r, a, b: r.choice([a.sum, a.amax, a.mean])(axis(r), keepdim=True).expand(N, N, N),
    "cumsum": lambda r, a, b: a.cumsum(axis(r)),
    "norm": lambda r, a, b: F.layer_norm(a, (N,) * r.randint(1, 2)),
    "tril": lambda r, a, b: a.tril(r.randint(-1, 1)),
    "permute": lambda r, a, b: a.permute(r.sample(range(3), 3)),
    "expand": lambda r, a, b: a.narrow(axis(r), r.randrange(N), 1).expand(N, N, N),
    "diagonal": lambda r, a, b: a.diagonal(0, *r.sample(range(3), 2)).unsqueeze(axis(r)) + b * pattern(r),
    "window": lambda r, a, b: window(r, a),
    "regroup": lambda r, a, b: regrouped(r, a),
    "complex": lambda r, a, b: torch.view_as_real(
        torch.view_as_complex(a.contiguous().view(N, N, 2, 2)) * 1j
    ).flatten(2),
    "roll": lambda r, a, b: a.roll(r.randrange(N), axis(r)),
    "cat": lambda r, a, b: torch.cat([a, b], dim := axis(r)).narrow(dim, r.randrange(N), N),
    "pad": lambda r, a, b: F.pad(a, (0, 0, 1, -1) if r.random() < 0.5 else (-2, 2)),
    "convolve": lambda r, a, b: convolve(r, a),
    "pool": lambda r, a, b: F.max_pool1d(a, 3, 1, 1),
    "gather": lambda r, a, b: a.gather(
        axis(r), chosen(r, b) % N if r.random() < 0.3 else hidden(r, b).argsort(-1, True)
    ),
    "index": lambda r, a, b: a[places(r)[:, None, None], chosen(r, b), r.choice([places(r), chosen(r, a)])],
    "select": lambda r, a, b: a.index_select(axis(r), places(r)),
    "top": lambda r, a, b: (hidden(r, a).topk(N).values > -1e30) * b,
    "compare": lambda r, a, b: (chosen(r, a) < r.randrange(N)) * b,
    "scatter": lambda r, a, b: a.scatter_add(axis(r), r.choice([places(r).expand(N, N, N), b.argsort(0)]), b),
    "write": write,
    "fill": lambda r, a, b: (a[box(r)[0]].fill_(r.choice([0, 1])), a)[1],
    "zeros": lambda r, a, b: torch.zeros_like(a),
    "clone": lambda r, a, b: a.clone(),
    "put": lambda r, a, b: a.index_put_((places(r, 2), places(r, 2)), b[0, :2].clone(), r.random() < 0.5),
    "index_add": lambda r, a, b: a.index_add_(axis(r), places(r), b.clone()),
    "out": lambda r, a, b: torch.add(b, b, out=a),
    "dropout": lambda r, a, b: F.dropout(a, 0.3),
    "branch": lambda r, a, b: a if b[0, r.randrange(N), 0] > 0 else r.choice([a, b]),
}

steps = st.tuples(st.sampled_from(sorted(STEPS)), st.integers(0, 2**16))
programs = st.lists(steps, min_size=1, max_size=7)


def run(program, *inputs):
    values = list(inputs)
    for name, seed in program:
        r = Choices(seed)
        first, second = values[-1 - min(r.randrange(3), len(values) - 1)], r.choice(values)
        values.append(STEPS[name](r, first, second))
    return values  # all of them, since a write may reach any


def audit_program(program, seed):
    """Returns how many elements were claimed to be free of the marked ones."""
    rng = random.Random(seed)
    generator = torch.Generator().manual_seed(seed)
    inputs = [torch.randn(N, N, N, generator=generator) for _ in range(2)]
    try:
        finite = all(value.isfinite().all() for value in run(program, *[each.clone() for each in inputs]))
    except RuntimeError:
        return 0  # such as a write to an expanded tensor
    if not finite:
        return 0
    hot = [marks(inputs[0], rng), marks(inputs[1], rng) & (rng.random() < 0.3)]

    def function(*tensors):
        values = run(program, *tensors)
        if not torch.utils._python_dispatch.is_in_torch_dispatch_mode() and any(
            v.isnan().any() for v in values
        ):
            raise ValueError("a proof assumes that no NaN arises")
        return values

    return audit(function, inputs, hot, rng, tries=5)[1]


@settings(max_examples=100)
@given(programs, st.integers(0, 2**16))
def test_no_program_reads_what_it_is_proved_not_to(program, seed):
    audit_program(program, seed)


@pytest.mark.exhaustive
@settings(max_examples=5000)
@given(programs, st.integers(0, 2**16))
def test_nor_does_any_of_many_more(program, seed):
    audit_program(program, seed)


@pytest.mark.parametrize("name", STEPS)
def test_each_step_is_followed_and_not_merely_refused(name):
    assert any(audit_program([(name, seed)], seed) > 2 * N**3 for seed in range(20))


@pytest.mark.parametrize("name", WRONG_RULES)
def test_a_wrong_rule_is_caught(name, monkeypatch):
    monkeypatch.setitem(RULES, name, WRONG_RULES[name])

    @settings(
        max_examples=1000,
        phases=[Phase.generate],
        database=None,
        derandomize=True,
        suppress_health_check=list(HealthCheck),
    )
    @given(programs, st.integers(0, 2**16))
    def search(program, seed):
        audit_program([*program, (name, seed)], seed)

    with pytest.raises(Unsound):
        search()
