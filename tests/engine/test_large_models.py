"""A large model is spared copies and long forwards. Its verdicts must not suffer."""

import pytest
import torch
from torch import nn

import compnets
from compnets import Subject, features
from compnets.engine.probe.profile import Profile
from compnets.engine.sandbox import sandbox
from compnets.engine.sandbox.options import Options
from compnets.engine.search import plan
from compnets.subjects.roles import Hints
from tests.engine.test_engine import Apply


@pytest.fixture(autouse=True)
def _every_model_is_large_and_dear(monkeypatch):
    monkeypatch.setattr(sandbox, "LARGE", 0)
    monkeypatch.setattr(plan, "PROVED_CORE", 0)
    monkeypatch.setattr(plan, "PROVED_BUDGET", 0)


def causal(function):
    return compnets.check(Subject(Apply(function), features(4)), "causal").results[0]


def test_a_proved_model_is_not_run_at_its_longest_again():
    result = causal(lambda y: y.cumsum(1))
    assert result.proof and max(result.searched["lengths"]) < 100


def test_nan_at_long_lengths_still_rules_out_a_pass():
    result = causal(lambda y: y.cumsum(1) + (400.0 - torch.arange(y.shape[1])).sqrt()[:, None].mul(y))
    assert result.outcome == "inconclusive" and "NaN" in result.message


def test_a_model_that_refuses_one_row_is_probed_with_two():
    def needs_two(y):
        assert len(y) > 1
        return y.cumsum(1)

    subject = Subject(Apply(needs_two), example=torch.randn(3, 5, 4), axes={0: "batch time _"})
    with sandbox.open_sandbox(subject, Options()) as opened:
        assert Profile(opened, Hints()).resizer.base["batch"] == 2


def test_weights_that_a_forward_wrote_are_put_back_by_the_next_setting():
    model = nn.Linear(4, 4)
    before = model.weight.detach().clone()
    with sandbox.open_sandbox(Subject(model, features(4)), Options()) as opened:
        for mode in ("eval", "train", "eval"):
            opened.load(sandbox.Setting(mode=mode))
            assert torch.equal(model.weight, before)
            model.weight.data.zero_()
    assert torch.equal(model.weight, before)


class Rounds(nn.Module):
    """One token at a time is off by `share`, as with another kernel, or with a fault."""

    def __init__(self, share):
        super().__init__()
        self.share = share

    def forward(self, x):
        return x * (1 + self.share * (x.shape[1] == 1))


class Drifting(nn.Sequential):
    def stream(self, x, state=None):
        return self(x), None


def test_rounding_that_has_crept_past_the_floor_is_not_blamed_for_a_later_fault():
    model = Drifting(nn.Linear(4, 4), *(Rounds(1e-6) for _ in range(30)), Rounds(0.5))
    (result,) = compnets.check(Subject(model, features(4)), "streaming").results
    assert result.counterexample.submodule == "31", result
