"""Each symbolic rule against the real kernel, on torch's own OpInfo samples and at drawn sizes."""

import itertools
import math

import pytest
import torch
from torch.nn import functional as F
from torch.utils._pytree import tree_flatten, tree_unflatten

from compnets.engine.proof.trusted.symbolic.rules import RULES, pointwise
from tests.engine.concrete.oracle import marks, seeded
from tests.engine.concrete.test_rules import op_infos
from tests.engine.symbolic.oracle import Unsound, audit
from tests.engine.symbolic.wrong_rules import WRONG_RULES

LARGEST_SAMPLE = 400
FEW_VALUES = torch.tensor([0.5, -1.5, 0.75])  # so that different elements often have one recipe
MASKS = (0.0, 0.0, 1.0, -math.inf, torch.finfo(torch.float32).min)
LAYERS = ("norm", "attention", "interpolate", "cross_entropy", "__getitem__", "fft", "normalize")


def drawn(shape, rng):
    return FEW_VALUES[
        torch.tensor([rng.randrange(3) for _ in range(math.prod(shape))], dtype=torch.long)
    ].view(shape)


def variations(inputs, rng):
    """Inputs, the same with some elements changed, and both with some elements masked."""
    floats = [n for n, x in enumerate(inputs) if x.is_floating_point()]
    first = [drawn(x.shape, rng).to(x.dtype) if n in floats else x for n, x in enumerate(inputs)]
    hidden = {n: (marks(inputs[n], rng), rng.choice(MASKS)) for n in floats[:2] if rng.random() < 0.7}
    for masks in ({}, hidden):
        target = rng.choice(floats or [None])
        yield first, masks
        yield [x + 3 * marks(x, rng) if n == target else x for n, x in enumerate(first)], masks


def audit_operator(info, samples, dtypes=(torch.float32, torch.int64, torch.bool)):
    predicted = 0
    for dtype in (dtype for dtype in dtypes if dtype in info.supported_dtypes("cpu")):
        torch.manual_seed(0)
        rng, offered = seeded(info.name, dtype), itertools.islice(info.sample_inputs("cpu", dtype), 200)
        usable = [each for each in offered if _tensors(each) and all(map(_is_small, _tensors(each)))]
        for sample in rng.sample(
            usable, min(samples if dtype == torch.float32 else samples // 3, len(usable))
        ):
            leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
            operator = rng.choice(
                [each for each in (info.op, info.method_variant, info.inplace_variant) if each]
            )

            def function(*tensors, leaves=leaves, structure=structure, operator=operator):
                given = iter(tensors)
                first, args, kwargs = tree_unflatten(
                    [next(given) if torch.is_tensor(x) else x for x in leaves], structure
                )
                return operator(first, *args, **kwargs)

            try:
                predicted += audit(function, variations(_tensors(sample), rng), rng)
            except TypeError:  # the method takes other arguments than the function
                continue
            except Unsound as error:
                raise Unsound(f"{info.full_name}, {dtype}: {error}, on {sample.summary()}") from None
    return predicted


def _tensors(sample):
    return [
        each for each in tree_flatten((sample.input, sample.args, sample.kwargs))[0] if torch.is_tensor(each)
    ]


def _is_small(x):
    return x.layout == torch.strided and x.numel() <= LARGEST_SAMPLE and not x.is_complex()


def with_a_rule():
    def names_one(name):
        name = pointwise.SPELLINGS.get(name.strip("_"), name.strip("_"))
        return name in RULES or name in pointwise.NAMES or any(layer in name for layer in LAYERS)

    return [info for info in op_infos() if names_one(info.name.split(".")[-1]) or info.name == "__getitem__"]


@pytest.mark.parametrize("part", range(4))
def test_every_rule_holds_on_a_few_samples(part):
    predicted = [audit_operator(info, 4) for info in with_a_rule()[part::4]]
    assert sum(count > 0 for count in predicted) > 0.7 * len(predicted)  # or the graphs said next to nothing


@pytest.mark.exhaustive
@pytest.mark.parametrize("part", range(8))
def test_every_rule_holds_on_many_samples(part):
    assert sum(audit_operator(info, 60) for info in with_a_rule()[part::8])


def recurrent(kind, **options):
    torch.manual_seed(0)
    layer = kind(2, 2, batch_first=True, **options)
    return lambda x: layer(x)


def written(x):
    y = x.clone()
    y[:, 1:].mul_(x[:, :-1])
    y[:, ::2, 0] = x[:, :1, 1]
    return y


def causal_scores(x):
    at = torch.arange(x.shape[1])
    scores = x @ x.mT + (at[:, None] < at) * torch.finfo(x.dtype).min
    return (scores - scores.amax(-1, keepdim=True)).softmax(-1) @ x


# Of [batch, time, 2]. These make a size into a number, or take one input at several sizes.
ACROSS_SIZES = {
    "mean": lambda x: x.mean(1),
    "scale": lambda x: x / x.shape[1] ** 0.5,
    "flip": lambda x: x.flip(1).cumsum(1),
    "roll": lambda x: x.roll(x.shape[1] // 2, 1),
    "positions": lambda x: x * torch.arange(x.shape[1])[:, None],
    "linspace": lambda x: x * torch.linspace(0, 1, x.shape[1])[:, None],
    "counted": lambda x: x * torch.ones(x.shape[1]).cumsum(0)[:, None],
    "flat": lambda x: x.flatten(0, 1).cumsum(0).view_as(x),
    "chunks": lambda x: F.pad(x, (0, 0, 0, -x.shape[1] % 3)).unflatten(1, (-1, 3)).sum(2),
    "fft": lambda x: torch.fft.irfft(torch.fft.rfft(x, dim=1), x.shape[1], dim=1),
    "variance": lambda x: x.var(1, correction=0),
    "norm": lambda x: F.instance_norm(F.pad(x, (0, 0, 1, 0)).mT),
    "pool": lambda x: F.avg_pool1d(x.mT, 2, 1, 1, count_include_pad=False),
    "resampled": lambda x: F.adaptive_avg_pool1d(x.mT, 2),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "scores": causal_scores,
    "written": written,
    "gru": recurrent(torch.nn.GRU),
    "lstm": recurrent(torch.nn.LSTM, bidirectional=True),
}


@pytest.mark.parametrize("name", ACROSS_SIZES)
def test_elements_with_one_recipe_are_equal_across_sizes(name):
    rng = seeded(name)
    x = drawn((4, 8, 2), rng)
    calls = [([x[: rng.randint(1, 4), : rng.randint(1, 8)]], {}) for _ in range(6)]
    assert audit(ACROSS_SIZES[name], [*calls, *calls[:1]], rng)


@pytest.mark.parametrize("name", WRONG_RULES)
def test_a_wrong_rule_is_caught(name, monkeypatch):
    monkeypatch.setitem(RULES, name, WRONG_RULES[name])
    with pytest.raises(Unsound):
        for info in op_infos():
            if info.name == name:
                audit_operator(info, 12)
