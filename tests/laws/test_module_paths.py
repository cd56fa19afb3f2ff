"""Every law that takes module paths takes the same patterns."""

import pytest
import torch
from torch import nn

import compnets


class Adapted(nn.Linear):
    def __init__(self, start):
        super().__init__(4, 4)
        self.lora_B = nn.ModuleDict({"default": nn.Linear(4, 4, bias=False)})
        nn.init.constant_(self.lora_B["default"].weight, start)

    def forward(self, x):
        return super().forward(x) + self.lora_B["default"](x)


def result(law, start=0.0):
    model = nn.Sequential(nn.Sequential(Adapted(0.0), Adapted(start)))
    return compnets.check(compnets.Subject(model, example=torch.randn(3, 4)), [law], effort=0.05).results[0]


@pytest.mark.parametrize(("start", "outcome"), [(0.0, "passed"), (0.1, "falsified")])
def test_passthrough_takes_a_pattern(start, outcome):
    assert result(compnets.Passthrough(["*.lora_B.default"]), start).outcome == outcome


@pytest.mark.parametrize("kind", [compnets.Passthrough, compnets.Gradients])
def test_an_unknown_path_suggests_the_nearest(kind):
    found = result(kind(["0.1.lora_b.defualt"]))
    assert found.outcome == "error" and "0.1.lora_B.default" in found.message, found


def test_live_exempts_a_modules_tensors_and_notes_a_pattern_that_fits_none():
    assert result(compnets.Live(ignore=["*.lora_B.default"])).searched["tensors"] == 4
    found = result(compnets.Live(ignore=["0.1.lora_b.defualt"]))
    assert found.searched["tensors"] == 6 and "Did you mean '0.1.lora_B.default'" in str(found)
