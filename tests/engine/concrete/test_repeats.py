"""What the prover remembers from layer to layer, against a prover that remembers nothing."""

import math

import pytest
import torch
from hypothesis import given, settings

from compnets.engine.proof.trusted.concrete import interpreter, memory, repeats, trace
from tests.engine.concrete.test_programs import N, programs, run

X, Y = torch.randn(2, N, N, N)
X, Y = X.clone(), Y.clone()
LABELS = torch.arange(N)[:, None]
PAST = torch.ones(N, N).tril()

# The calls of each differ in one thing that a rule sees.
NEARLY_EQUAL = {
    "a number": lambda: (X * 0, X * 1),
    "a number's type": lambda: (PAST.long() * X.sign().long() * 1, PAST.long() * X.sign().long() * 1.0),
    "an axis": lambda: (X.cumsum(1), X.cumsum(2)),
    "labels": lambda: (X.exp(), X.flip(1).exp()),
    "a mask": lambda: (PAST @ X, PAST.T.contiguous() @ X),
    "one entry of a mask": lambda: (PAST @ X, PAST.index_fill(1, torch.tensor(N - 1), 1) @ X),
    "a mask's value": lambda: tuple(
        X.mT.masked_fill(PAST == 0, value).softmax(-1) for value in (-math.inf, -10.0)
    ),
    "where a view starts": lambda: (X[:, :2].exp(), X[:, 1:3].exp()),
    "a view's strides": lambda: (X.permute(0, 2, 1).cumsum(1), X.permute(1, 0, 2).cumsum(1)),
}


def bounds(function):
    found = trace(function, labelled=[(X, LABELS)], arbitrary=[Y], known=[PAST])
    if found.stop:
        return found.stop.reason
    return found.assumes, [
        [each.low.tolist(), each.high.tolist(), each.constant.tolist()] for each in found.outputs
    ]


def plain_bounds(function):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(repeats, "MOST_CALLS", 0)
        patch.setattr(memory, "_derived", lambda shadow, layout, derive: derive(shadow))
        return bounds(function)


@pytest.mark.parametrize("name", NEARLY_EQUAL)
def test_nearly_equal_calls_are_told_apart(name):
    found = bounds(NEARLY_EQUAL[name])
    assert not isinstance(found, str) and found == plain_bounds(NEARLY_EQUAL[name])


def test_a_key_that_ignores_shadows_is_caught(monkeypatch):
    monkeypatch.setattr("compnets.engine.proof.trusted.concrete.shadow.Shadow.digest", None)
    assert bounds(NEARLY_EQUAL["a mask"]) != plain_bounds(NEARLY_EQUAL["a mask"])


@settings(max_examples=40)
@given(programs, programs)
def test_programs_that_repeat_get_the_same_bounds(first, second):
    def layers():
        return [each for program in (first, second, first) for each in run(program, X.clone(), Y.clone())]

    assert bounds(layers) == plain_bounds(layers)


def test_later_layers_apply_no_rule(monkeypatch):
    applied, results = [], interpreter.Interpreter._results
    monkeypatch.setattr(
        interpreter.Interpreter, "_results", lambda self, call: applied.append(1) or results(self, call)
    )

    def rules_for(depth):
        def layers(x=X):
            for _ in range(depth):
                x = x + (PAST @ x).tanh()
            return [x]

        applied.clear()
        bounds(layers)
        return len(applied)

    assert rules_for(10) == rules_for(3) > 0
