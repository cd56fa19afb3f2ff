"""Random models against brute force. What is proved for every size must hold at each small size and mask."""

import math
import random
from itertools import product

import pytest
import torch
from torch.nn import functional as F

import compnets
from compnets.engine.proof.trusted.symbolic.rules import RULES
from compnets.engine.proof.unbounded import prove_unbounded
from compnets.engine.sandbox.options import Options
from compnets.engine.search.shapes import Shapes
from compnets.engine.session import Session
from tests.engine.symbolic.wrong_rules import WRONG_RULES

LOWEST = torch.finfo(torch.float32).min
LONGEST = 7


def attention(r):
    """Often causal and blind to padding, and otherwise nearly so."""
    ahead, window = r.choice([0, 0, 0, 0, 1, -1, 9]), r.choice([None, None, 2, 3])
    wraps, uses_mask, way = (
        r.choice([None] * 5 + [5]),
        r.random() < 0.8,
        r.choice(["fill", "add", "sdpa", "product"]),
    )

    def step(x, mask):
        at = torch.arange(x.shape[1])
        at = at % wraps if wraps else at
        keep = (
            torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril(ahead)
            if not wraps
            else at <= at[:, None]
        )
        keep = keep & (at[:, None] - at < window) if window else keep
        keep = keep & mask[:, None] if uses_mask else keep[None]
        if way == "sdpa":
            return x + F.scaled_dot_product_attention(x, x, x, keep)
        scores = x @ x.mT
        if way == "product":
            return x + (scores.tanh() * keep) @ x
        return (
            x
            + (scores.masked_fill(~keep, LOWEST) if way == "fill" else scores + ~keep * LOWEST).softmax(-1)
            @ x
        )

    return step


def shifted(r):
    before, after, mode = (
        r.choice([1, 2, 2]),
        r.choice([0, 0, 0, 1]),
        r.choice(["constant", "constant", "replicate"]),
    )
    return lambda x, mask: x + F.avg_pool1d(F.pad(x.mT, (before, after), mode), before + after + 1, 1).mT


def branching(r):
    threshold, dim, one, other = r.choice([1, 2, 4]), r.choice([0, 1, 1]), plain(r), r.choice(STEPS[:-1])(r)
    kind = r.choice(["size", "size", "even", "mask", "value"])

    def step(x, mask):
        tests = {
            "size": lambda: x.shape[dim] > threshold,
            "even": lambda: x.shape[dim] % 2 == 0,
            "mask": mask.all,
            "value": lambda: x.sum() > 0,
        }
        return (other if tests[kind]() else one)(x, mask)

    return step


def written(x, mask):
    y = x.clone()
    y[:, 1:] += x[:, :-1]
    return y


def through_a_view(x, mask):
    y = x.clone()
    y.transpose(0, 1)[0] = x[:, -1]
    return y


PLAIN = [
    *[lambda x, mask: x.tanh()] * 3,
    lambda x, mask: x.flatten(0, 1).softmax(-1).view_as(x),
    lambda x, mask: F.layer_norm(x, (2,)) + x,
    lambda x, mask: x * mask[..., None],
    lambda x, mask: x.cumsum(1),
    lambda x, mask: x.flip(1).flip(1),
    lambda x, mask: x + torch.arange(x.shape[1])[:, None],
    lambda x, mask: x + (mask.cumsum(1) - 1)[..., None],
    written,
]
DOUBTFUL = [
    lambda x, mask: x.flip(1),
    lambda x, mask: x.roll(1, 1),
    lambda x, mask: x.roll(1, 0),
    lambda x, mask: x / x.shape[1],
    lambda x, mask: x * x.shape[0],
    lambda x, mask: x + torch.arange(x.shape[0])[:, None, None],
    lambda x, mask: x + x.mean(1, keepdim=True),
    lambda x, mask: x + (x * mask[..., None]).sum(1, keepdim=True) / mask.sum(1)[:, None, None],
    lambda x, mask: x + x.masked_fill(~mask[..., None], -math.inf).amax(1, keepdim=True),
    lambda x, mask: x + mask.sum(1)[:, None, None],
    lambda x, mask: x * mask[:1, :, None],
    lambda x, mask: x.flatten(0, 1).cumsum(0).view_as(x),
    lambda x, mask: x.transpose(0, 1).reshape(x.shape),
    lambda x, mask: x + x[:, torch.arange(x.shape[1]) // 2 * 2],
    lambda x, mask: x + x[:, (torch.arange(x.shape[1]) + 1).clamp(max=x.shape[1] - 1) % 5],
    through_a_view,
]


def plain(r):
    return r.choice(PLAIN)


STEPS = [plain, plain, attention, attention, shifted, lambda r: r.choice(DOUBTFUL), branching]


def model(seed):
    r = random.Random(seed)
    steps = [r.choice(STEPS)(r) for _ in range(r.randint(1, 3))]

    def forward(x, attention_mask):
        for step in steps:
            x = step(x, attention_mask)
        return x

    return forward


def cases():
    """Each small shape, with masks that have holes and that pad either side."""
    generator = torch.Generator().manual_seed(0)
    for rows, length, share in product((1, 2, 3, 5), range(1, LONGEST + 1), (0, 0.4)):
        x, other = torch.randn(2, rows, length, 2, generator=generator, dtype=torch.float64).float()
        mask = torch.rand(rows, length, generator=generator) >= share
        mask[:, int(torch.randint(length, (), generator=generator))] = True
        yield x, other, mask


def differ(one, other):
    return bool(((one - other).abs() > 1e-3 * (1 + one.abs())).any())


def reads_ahead(f):
    for (x, other, mask), cut in product(cases(), range(1, LONGEST)):
        later = torch.arange(x.shape[1]) >= cut
        for changed_mask in (mask, mask | later):
            y, changed = f(x, mask), f(torch.where(later[:, None], other, x), changed_mask)
            if differ(y[mask & ~later], changed[mask & ~later]):
                return True
    return False


def reads_other_rows(f):
    return any(
        differ(f(x, mask)[row], f(x[row : row + 1], mask[row : row + 1])[0])
        for x, _, mask in cases()
        for row in (0, len(x) - 1)
    )


def reads_padding(f, side):
    for (x, other, mask), more in product(cases(), (0, 1, 3)):
        mask = mask.sort(1, descending=side == "right").values
        extra = (0, more) if side == "right" else (more, 0)
        longer = F.pad(torch.where(mask[..., None], x, other), (0, 0, *extra), value=0.5)
        if differ(f(x, mask)[mask], f(longer, F.pad(mask, extra))[F.pad(mask, extra)]):
            return True
    return False


LAWS = [
    (compnets.Causal(modes="eval"), reads_ahead),
    (compnets.BatchIndependent(), reads_other_rows),
    (compnets.PaddingInvariant("right", modes="eval"), lambda f: reads_padding(f, "right")),
    (compnets.PaddingInvariant("left", modes="eval"), lambda f: reads_padding(f, "left")),
]


def verdicts(forward):
    """For each law: whether the symbolic prover alone proves it, and whether brute force breaks it."""
    example = {"x": torch.randn(2, 4, 2), "attention_mask": torch.ones(2, 4, dtype=torch.bool)}
    axes = {"x": "batch time _", "attention_mask": "batch time", "return": "batch time _"}
    with Session(
        compnets.Subject(forward, example=example, axes=axes, limits={"time": 9}), Options()
    ) as session:
        for law, breaks in LAWS:
            profile = session.profile(law._hints())
            clause = law._clauses(profile)[0]
            yield (
                not prove_unbounded(profile, clause, Shapes(profile, clause.scope)).obstacle,
                breaks(forward),
            )


def audit(seeds):
    proved = sound = 0
    for seed in seeds:
        for (law, _), (is_proved, is_broken) in zip(LAWS, verdicts(model(seed)), strict=True):
            assert not (is_proved and is_broken), f"model {seed} is proved {law.name}, and is not"
            proved, sound = proved + is_proved, sound + (not is_broken)
    return proved / sound


@pytest.mark.parametrize("part", range(2))
def test_no_broken_model_is_proved_and_most_sound_ones_are(part):
    assert audit(range(part, 40, 2)) > 0.75


@pytest.mark.exhaustive
@pytest.mark.parametrize("part", range(8))
def test_many_more_models(part):
    assert audit(range(40 + part, 8000, 8)) > 0.75


BETRAYED = {
    "flip": lambda x, attention_mask: x.flip(1),
    "roll": lambda x, attention_mask: x.roll(1, 1),
    "tril": lambda x, attention_mask: (x @ x.mT).tril(1) @ x,
}


@pytest.mark.parametrize("name", WRONG_RULES)
def test_a_wrong_rule_gives_a_false_proof_which_the_other_prover_stops(name, monkeypatch):
    monkeypatch.setitem(RULES, name, WRONG_RULES[name])
    assert next(verdicts(BETRAYED[name])) == (True, True)
    example = {"x": torch.randn(2, 4, 2), "attention_mask": torch.ones(2, 4, dtype=torch.bool)}
    assert compnets.check(compnets.Subject(BETRAYED[name], example=example), "causal").outcome == "falsified"
