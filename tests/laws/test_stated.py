"""A user's own law gets the example's leaves by name, and can reach the module."""

import pytest
import torch
from torch import nn

import compnets


class Scorer(nn.Module):
    def __init__(self, faulty):
        super().__init__()
        self.left = nn.Linear(4, 4)
        self.right = nn.Linear(4, 4) if faulty else self.left

    def forward(self, a, b):
        return {"score": (self.left(a) * self.right(b)).sum(-1)}


@compnets.law("f(a, b) = f(b, a)")
def symmetric(model, example):
    return model(), model(a=example["b"], b=example["a"])


@compnets.law("the two towers agree")
def towers(model, example):
    return model.module.left(example["a"]), model.module.right(example["a"])


@compnets.law("df/da (a, b) = df/db (b, a)")
def slopes(model, example):
    a, b = example["a"].requires_grad_(), example["b"]
    with torch.enable_grad():
        first, second = model.module(a, b), model.module(b, a)
        return tuple(torch.autograd.grad(each["score"].sum(), a)[0] for each in (first, second))


def subject(faulty):
    example = {"a": torch.randn(3, 4), "b": torch.randn(3, 4)}
    return compnets.Subject(lambda: Scorer(faulty), example=example, axes=dict.fromkeys("ab", "batch _"))


@pytest.mark.parametrize("law", [symmetric, towers, slopes], ids=lambda law: law.name)
def test_the_fault_is_caught_shrunk_and_replayed_and_the_twin_passes(law):
    (result,) = compnets.check(subject(faulty=True), [law], effort=0.1).results
    assert (result.outcome, result.counterexample.sizes) == ("falsified", {"batch": 1}), result
    assert compnets.replay(result.counterexample.file, subject(faulty=True), law=law).outcome == "falsified"
    compnets.check(subject(faulty=False), [law], effort=0.1).raise_for_failure()


def test_an_unknown_input_is_named():
    law = compnets.law("f = f")(lambda model, example: (model(c=example["a"]), model()))
    (result,) = compnets.check(subject(faulty=False), [law]).results
    assert result.outcome == "error" and "'c'" in result.message
