"""Cached decoding, under each convention for a cache that transformers' models follow."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import compnets


class RunningSum(nn.Linear):
    """Its cache holds how many positions it has seen, and their sum."""

    def __init__(self, *, whole_text, faulty):
        super().__init__(3, 3)
        self.whole_text, self.faulty = whole_text, faulty

    def forward(self, x, cache=None, use_cache=False):
        seen, total = cache or (0, 0)
        new = x[:, seen:] if self.whole_text else x
        sums = super().forward(new).cumsum(1) + total
        carried = sums[:, :1] if self.faulty else sums[:, -1:]
        return SimpleNamespace(sums=sums, cache=(seen + new.shape[1], carried) if use_cache else None)


def result_of(model):
    subject = compnets.Subject(model, compnets.features(3, max_len=16), output=lambda y: y.sums)
    return compnets.check(subject, ["streaming"], effort=0.1).results[0]


@pytest.mark.parametrize("whole_text", [False, True])
@pytest.mark.parametrize(("faulty", "outcome"), [(False, "passed"), (True, "falsified")])
def test_a_model_may_take_the_new_positions_or_the_whole_text(whole_text, faulty, outcome):
    assert result_of(RunningSum(whole_text=whole_text, faulty=faulty)).outcome == outcome


def test_a_model_that_cannot_cache_is_given_its_own_reason():
    class Refusing(nn.Linear):
        def forward(self, x, cache=None, use_cache=False):
            if use_cache:
                raise ValueError("no layer of attention")
            return SimpleNamespace(sums=torch.tanh(super().forward(x)))

    result = result_of(Refusing(3, 3))
    assert result.outcome == "error"
    assert "asked to cache" in result.message and "no layer of attention" in result.message
