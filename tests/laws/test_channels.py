"""The laws on channels, and the monitor, on a model that is not ours."""

import pytest
import torch
from torch import nn

import compnets


class Branches(nn.Module):
    def __init__(self, fault=None):
        super().__init__()
        self.fault = fault
        self.first, self.second, self.head = nn.Linear(6, 6), nn.Linear(6, 6, bias=False), nn.Linear(6, 3)
        self.gate = nn.Parameter(torch.zeros(()) if fault == "gated" else torch.ones(()))

    def forward(self, x):
        if self.fault == "never called":
            return self.head(self.first(x))
        # The mean of a centred input is zero up to rounding, at any weights.
        given = (
            (x - x.mean(-1, keepdim=True)).mean(-1, keepdim=True).expand_as(x) if self.fault == "dead" else x
        )
        second = self.gate * self.second(given)
        return self.head(self.first(x) + (0 * second if self.fault == "unused" else second))


def verdict(model, law="channels-alive"):
    subject = compnets.Subject(model, compnets.features(6, 32), channels=["first", "second"])
    (result,) = compnets.check(subject, law).results
    return result.counterexample.channels if result.counterexample else result.outcome


@pytest.mark.parametrize("fault", ["dead", "unused", "never called"])
def test_a_bug_is_named_without_training(fault):
    assert verdict(lambda: Branches(fault)) == {"second": fault}


@pytest.mark.parametrize("fault", [None, "gated"])
def test_a_live_channel_passes_though_it_may_start_closed(fault):
    assert verdict(lambda: Branches(fault)) == "passed"


def test_a_channel_that_training_silences_has_collapsed_and_the_monitor_saw_it():
    torch.manual_seed(0)
    model = Branches()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with compnets.ChannelMonitor(model, ["first", "second"], every=10) as monitor:
        for _ in range(100):
            optimizer.zero_grad()
            ((model(x := torch.randn(8, 4, 6)) - x[..., :3]).square().mean()).backward()
            model.second.weight.grad = 2 * model.second.weight.detach()
            optimizer.step()
    assert verdict(model) == {"second": "collapsed"}
    assert monitor.collapsed() == ["second"] and len(monitor.energies()["first"]) == 10
    assert not model.second._forward_hooks


def test_shared_inputs_and_skew_outputs_are_found():
    assert verdict(Branches, "channels-separate") == dict.fromkeys(("first", "second"), "shared input")
    assert verdict(Branches, "channels-orthogonal") == dict.fromkeys(("first", "second"), "not orthogonal")


def test_a_wrong_path_is_an_error(cli):
    run = cli("check", "cformer-v1", "--law", "channels-alive", "--channel", "layers.*.cycel")
    assert (run.status, "Did you mean 'layers." in run.text) == (2, True)
