"""A counterexample names a line that its reader can open."""

import linecache

import pytest
import torch
from torch import nn

import compnets


def place_of(model):
    subject = compnets.Subject(model, compnets.features(4, max_len=8))
    found = compnets.check(subject, "causal", effort=0.1).results[0].counterexample
    return found.submodule, found.source, linecache.getline(found.source or "", found.line or 0)


@pytest.mark.parametrize(
    ("model", "path", "call"),
    [
        (nn.Sequential(nn.Linear(4, 4), nn.Softmax(1)), "1", "F.softmax("),
        (nn.Softmax(1), "", "F.softmax("),
        (nn.Sequential(nn.Sequential(nn.Tanh(), nn.LogSoftmax(1))), "0.1", "F.log_"),
        (nn.Sequential(nn.Tanh(), nn.GRU(4, 4, batch_first=True, bidirectional=True)), "1", "_VF.gru("),
    ],
)
def test_without_code_of_the_users_it_is_the_line_in_torchs_layer(model, path, call):
    submodule, source, text = place_of(model)
    assert (submodule, source.startswith(torch.__path__[0]), call in text) == (path, True, True), text


class Calls(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.weigh = nn.Linear(4, 4), nn.Softmax(1)

    def forward(self, x):
        h = self.layer(x)
        return x * self.weigh(h)


def test_otherwise_it_is_the_users_line_that_calls_the_layer():
    submodule, source, text = place_of(nn.Sequential(nn.Tanh(), Calls()))
    assert (submodule, source, "self.weigh(h)" in text) == ("1.weigh", __file__, True)
