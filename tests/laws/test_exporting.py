"""Export of recurrent layers, also under a release of torch that unrolls them."""

import sys

import pytest
import torch
from torch import nn

import compnets


class Recurrent(nn.Module):
    def __init__(self, faulty):
        super().__init__()
        self.faulty, self.layer = faulty, nn.GRU(2, 2, batch_first=True)

    def forward(self, x):
        return self.layer(x)[0] * (2 if self.faulty and torch.compiler.is_compiling() else 1)


@pytest.mark.parametrize(("faulty", "outcome"), [(False, "passed"), (True, "falsified")])
def test_without_torchs_loop_each_length_is_exported_apart(monkeypatch, faulty, outcome):
    monkeypatch.setitem(sys.modules, "torch.export._patches", None)
    subject = compnets.Subject(Recurrent(faulty), compnets.features(2, max_len=6))
    law = compnets.Equivalent("export", gradients=False)
    (found,) = compnets.check(subject, [law], effort=0.02).results
    assert found.outcome == outcome, str(found)
    assert any("unrolls" in each for each in found.not_checked)


def test_onnx_takes_a_recurrent_layer():
    subject = compnets.Subject(Recurrent(False), compnets.features(2, max_len=6))
    compnets.check(subject, "equivalent=onnx", effort=0.02).raise_for_failure()
