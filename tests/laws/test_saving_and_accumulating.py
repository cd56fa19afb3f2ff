"""`round-trip` and `accumulation` refuse what they cannot test."""

import pytest
import torch
from torch import nn

import compnets

MODEL = nn.Linear(4, 2)


def result(model, law):
    return compnets.check(compnets.Subject(model, example=torch.randn(3, 4)), [law], effort=0.2).results[0]


@pytest.mark.parametrize("model", [MODEL, lambda: MODEL])
def test_a_model_that_is_not_built_afresh_is_no_pass(model):
    found = result(model, "round-trip")
    assert found.outcome == "error" and "afresh" in found.message


def test_a_built_model_is_checked_with_a_factory_and_left_as_it_was():
    before = MODEL.weight.clone()
    assert result(MODEL, compnets.RoundTrip(lambda: nn.Linear(4, 2))).outcome == "passed"
    assert torch.equal(MODEL.weight, before) and MODEL.weight.grad is None


@pytest.mark.parametrize(
    ("step", "says"),
    [
        (lambda model, batches: None, "leaves no gradient"),
        (lambda model, batches: batches["x"], "step raised"),
    ],
)
def test_a_step_that_does_not_work_is_an_error(step, says):
    found = result(MODEL, compnets.Accumulation(step))
    assert found.outcome == "error" and says in found.message


def summed(model, batches):
    for batch in batches:
        model(batch).square().sum().backward()


def test_batch_statistics_cannot_be_accumulated_and_dropout_can():
    law = compnets.Accumulation(summed)
    assert result(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()), law).outcome == "falsified"
    assert result(nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5)), law).outcome == "passed"
