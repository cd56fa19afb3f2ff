"""Axes are inferred by running the model, and a guess never becomes a verdict."""

import ast
import re
from types import SimpleNamespace

import pytest
import torch
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import compnets
from compnets import Subject
from compnets.subjects.subject import LONGEST
from tests import example_zoo


def results(subject, laws=None):
    return {result.law: result for result in compnets.check(subject, laws, effort=0.02).results}


def axes_in(text):
    return ast.literal_eval(re.search(r"axes=(\{.*\})", text)[1])


def attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def translation():
    future = nn.Transformer.generate_square_subsequent_mask(4)
    return {"src": torch.randn(2, 5, 8), "tgt": torch.randn(2, 4, 8), "tgt_mask": future}


@pytest.mark.parametrize(
    ("model", "example", "axes", "laws"),
    [
        (lambda: nn.LSTM(4, 4), lambda: torch.randn(5, 3, 4), {"input": "time batch _"}, {"causal"}),
        (lambda: nn.Conv1d(4, 4, 1), lambda: torch.randn(4, 4, 4), {"input": "batch _ time"}, {"causal"}),
        (
            lambda: nn.Conv2d(3, 4, 3),
            lambda: torch.randn(2, 3, 9, 9),
            {"input": "batch _ height width"},
            set(),
        ),
        (
            lambda: nn.Transformer(8, 2, 1, 1, 16, batch_first=True),
            translation,
            {"src": "batch source _", "tgt": "batch time _", "tgt_mask": "time time"},
            {"causal"},
        ),
        (
            lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
            lambda: torch.randn(2, 5, 8),
            {"src": "batch time _"},
            set(),
        ),
    ],
    ids=["time-first", "equal-sizes", "image", "encoder-decoder", "a-set"],
)
def test_axes_are_inferred_and_choose_the_laws(model, example, axes, laws):
    found = results(Subject(model, example=example(), limits={LONGEST: 12}))
    assert set(found) == laws | {"batch-independent", "live", "deterministic"}
    assert {result.outcome for result in found.values()} == {"passed"}
    assert axes.items() <= axes_in(found["deterministic"].notes[0]).items()


def test_a_graph_network_gets_the_laws_of_graphs_and_not_causal():
    found = results(Subject(example_zoo.GraphPooling(faulty=False), example=example_zoo.graphs()))
    assert set(found) == {"live", "deterministic", "segment-independent", "permutation-equivariant"}
    assert {result.outcome for result in found.values()} == {"passed"}


def test_an_ambiguity_gives_a_line_to_paste_and_no_verdict():
    example = tuple(torch.randn(3, 2, 3, 5, 4))
    result = results(Subject(attention, example=example), ["causal"])["causal"]
    assert (result.outcome, "ambiguous" in result.message) == ("error", True)
    corrected = dict.fromkeys(axes_in(result.message), "batch _ time _")
    assert (
        results(Subject(attention, example=example, axes=corrected), ["causal"])["causal"].outcome == "passed"
    )


def test_integer_outputs_get_only_laws_that_apply():
    class Labels(nn.Linear):
        def forward(self, x):
            return super().forward(x).argmax(-1)

    found = results(Subject(Labels(4, 9), compnets.features(4)))
    assert "live" not in found and {result.outcome for result in found.values()} == {"passed"}


def distributions(length, seed=0):
    return torch.rand(2, length, 3, generator=torch.Generator().manual_seed(seed)).softmax(-1)


@pytest.mark.parametrize(
    "example",
    [[distributions(n) for n in (3, 9)], st.builds(distributions, st.integers(1, 9), st.integers(0, 99))],
    ids=["list", "strategy"],
)
@pytest.mark.parametrize("leaks", [False, True])
def test_inputs_with_rules_of_their_own_keep_them(example, leaks):
    def model(p):
        assert torch.allclose(p.sum(-1), p.new_ones(()), atol=1e-4) and (p > 0).all()
        return p.log().flip(1) if leaks else p.log().cumsum(1)

    result = results(Subject(model, example=example, axes={"p": "batch time _"}), ["causal"])["causal"]
    assert result.outcome == ("falsified" if leaks else "passed"), result


@pytest.mark.parametrize(("batch_first", "outcome"), [(True, "passed"), (False, "error")])
def test_the_rows_of_a_scalar_loss_are_the_batch_only_if_their_order_is_free(batch_first, outcome):
    class Loss(nn.GRU):
        def forward(self, x):
            return super().forward(x)[0].square().sum()

    def step(model, batches):
        for batch in batches:
            model(batch).backward()

    subject = Subject(Loss(4, 4, batch_first=batch_first), example=torch.randn(3, 5, 4), limits={"time": 8})
    result = results(subject, [compnets.Accumulation(step)])["accumulation"]
    assert (result.outcome, "ambiguous" in result.message) == (outcome, outcome == "error"), result


@pytest.mark.parametrize(
    ("scale", "outcome"),
    [(lambda t: t, "passed"), (lambda t: t[:1], "falsified"), (lambda t: t + (t == 0).any(), "falsified")],
    ids=["sound", "first-row", "any-zero"],
)
def test_one_timestep_in_the_example_does_not_make_all_rows_alike(scale, outcome):
    def model(x, timestep):
        return x * scale(timestep).cos()[:, None]

    example = {"x": torch.randn(2, 3), "timestep": torch.tensor([10, 10])}
    subject = Subject(model, example=example, axes={"x": "batch _", "timestep": "batch"})
    assert results(subject, ["batch-independent"])["batch-independent"].outcome == outcome


def test_the_tensors_inside_an_object_are_varied():
    example = {"data": SimpleNamespace(x=torch.randn(2, 3)), "t": torch.randn(2, 3)}
    subject = Subject(lambda data, t: data.x.flip(1) * t, example=example, axes={"t": "batch time"})
    assert results(subject, ["causal"])["causal"].outcome == "falsified"
