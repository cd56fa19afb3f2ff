"""Leaks that hide beside what a proof covers: past a long chunk, in another input, with gradients on."""

from functools import partial

import pytest
import torch
from torch import nn

import compnets
from tests.engine.concrete.attempts import proofs
from tests.zoo import following, preceding

LENGTH = 9


class Chunked(nn.Module):
    def __init__(self, shift, **settings):
        super().__init__()
        self.shift, self.scale = shift, nn.Parameter(torch.ones(()))
        vars(self).update(settings)
        self.register_buffer("gate", torch.tensor([0.0, 1.0]))


class ByAttribute(Chunked):
    def forward(self, x):
        return x + self.shift(x) if x.shape[1] > self.block_size else x


class ByLiteral(Chunked):
    def forward(self, x):
        return x + self.shift(x) if x.shape[1] > 600 else x


@pytest.mark.parametrize(
    "model", [partial(ByAttribute, block_size=1024), ByLiteral], ids=["named", "literal"]
)
def test_a_proof_goes_past_a_chunk_that_is_longer_than_any_search(model):
    leaky, sound = (compnets.Subject(model(shift), compnets.features(2)) for shift in (following, preceding))
    assert compnets.check(leaky, "causal", effort=0.1).outcome == "falsified"
    assert max(sizes["time"] for sizes in proofs(sound, "causal", effort=0.1)["causal"].shapes) > 600


class EvalWithGradients(Chunked):
    def forward(self, x):
        return x + self.shift(x) if torch.is_grad_enabled() and not self.training else x


class GateGivenOtherData(Chunked):
    def forward(self, x):
        mixed = x + self.gate[0] * self.shift(x)
        self.gate.data = self.gate + 0.1
        return mixed


class RareHigherOrderOperator(Chunked):
    def forward(self, x):
        if (x > 100).any():
            return torch.ops.higher_order.cond(x.sum() > 0, self.shift, self.shift, (x,))
        return x


@pytest.mark.parametrize("model", [EvalWithGradients, GateGivenOtherData, RareHigherOrderOperator])
def test_what_one_plain_call_does_not_show_is_not_proved(model):
    assert not proofs(compnets.Subject(model(following), compnets.features(2, 12)), "causal")["causal"]


FLAGS = torch.tensor([[1, 0, 1, 1, 0, 0, 1, 0, 1], [0, 1, 1, 0, 1, 1, 0, 1, 0]])
SECOND_INPUTS = {
    "observed_mask": FLAGS.bool(),
    "readings": torch.arange(18.0).view(2, LENGTH).masked_fill(FLAGS == 0, torch.nan),
    "pos_tags": torch.arange(18).view(2, LENGTH) * 5 % 7,
}


@pytest.mark.parametrize(("shift", "evidence"), [(following, "counterexample"), (preceding, "proved")])
@pytest.mark.parametrize("name", SECOND_INPUTS)
def test_an_input_that_looks_like_structure_can_be_read_too_early(name, shift, evidence):
    subject = compnets.Subject(
        lambda x, **second: x + shift(second[name].float().nan_to_num()[..., None]),
        example={"x": torch.randn(2, LENGTH, 2), name: SECOND_INPUTS[name]},
        axes={"x": "batch time _", name: "batch time"},
    )
    (result,) = compnets.check(subject, "causal", effort=0.1).results
    assert result.evidence == evidence, result
    if result.counterexample:
        assert compnets.replay(result.counterexample.file, subject).outcome == "falsified"


def test_an_input_for_pairs_of_positions_is_not_left_out():
    subject = compnets.Subject(
        lambda x, pairs: x + pairs.sum(2),
        example={"x": torch.randn(2, LENGTH), "pairs": torch.randn(2, LENGTH, LENGTH)},
        axes={"x": "batch time", "pairs": "batch time time"},
        limits={"time": LENGTH},
    )
    assert compnets.check(subject, compnets.Local(1), effort=0.1).outcome == "falsified"
