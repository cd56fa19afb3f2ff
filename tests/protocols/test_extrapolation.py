"""The extrapolation protocol, on a model with a planted horizon."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

from compnets import CompnetsError
from compnets.laws.shipping.simulated_device import SIMULATED, SimulatedDevice
from compnets.protocols import Extrapolation
from tests.protocol_tools import run_here


class Copier(nn.Module):
    def __init__(self, breaks=lambda length: False, factor=0.0):
        super().__init__()
        self.table, self.breaks, self.factor = nn.Embedding(4, 4), breaks, factor

    def forward(self, x):
        return self.table(x) * (self.factor if self.breaks(x.shape[1]) else 1)


def copy_task(count, length):
    x = torch.randint(4, (count, length))
    return x, x


STUDY = Extrapolation(
    model=Copier, data=copy_task, train_lengths=range(1, 5), threshold=0.9, steps=60, lr=0.3, seeds=3
)


def test_a_model_that_extrapolates_passes():
    findings = run_here(STUDY)
    assert (findings.outcome, findings.extra["first_failing_length"]) == ("passed", None)
    assert [row["length"] for row in findings.rows] == [4, 8, 9, 16, 17, 32, 33, 64, 65]


@pytest.mark.parametrize(
    ("model", "first"),
    [
        (partial(Copier, lambda n: n > 20), 32),
        (partial(Copier, lambda n: n > 4 and n % 2), 9),
        (partial(Copier, lambda n: n > 40, torch.nan), 64),
    ],
    ids=["horizon", "odd-lengths", "nan"],
)
def test_the_first_failing_length(model, first):
    findings = run_here(replace(STUDY, model=model))
    assert (findings.outcome, findings.extra["first_failing_length"]) == ("falsified", first)


def test_the_trend_is_the_change_for_each_doubling():
    findings = run_here(replace(STUDY, model=partial(Copier, lambda n: n > 4), test_lengths=[16]))
    assert findings.extra["trend"]["per_doubling"] == pytest.approx((0.25 - 1) / 2, abs=0.01)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"lr": 0.0}, "at its training length"),
        ({"seeds": 1}, "One seed"),
        ({"threshold": 0.1}, "constant guess"),
    ],
)
def test_what_shows_nothing_is_inconclusive(change, cause):
    findings = run_here(replace(STUDY, **change))
    assert (findings.outcome, cause in findings.message) == ("inconclusive", True)


def test_tensors_stay_on_the_cells_device():
    with SimulatedDevice():
        assert run_here(replace(STUDY, steps=2, seeds=1), SIMULATED).rows


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (lambda count, length: copy_task(count, min(length, 8)), "same examples for the lengths 8 and 9"),
        (
            lambda count, length: (x := copy_task(count, length)[0], x.where(torch.arange(length) < 4, -100)),
            "no label",
        ),
    ],
)
def test_data_that_does_not_grow_is_refused(data, cause):
    with pytest.raises(CompnetsError, match=cause):
        replace(STUDY, data=data)._experiment()


def test_lengths_that_extrapolate_nothing_are_refused():
    with pytest.raises(CompnetsError, match="nothing would be extrapolated"):
        replace(STUDY, test_lengths=[2, 4])
