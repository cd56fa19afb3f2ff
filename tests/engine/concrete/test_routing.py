"""Tokens that are sorted by expert and put back, and each way in which that can leak."""

import pytest
import torch
import torch.utils.checkpoint
from torch.nn import functional as F

from compnets.engine.proof.trusted.stops import ROUTED
from tests.engine.concrete.sequences import B, D, T, causal, traced


def routed(x, spoil=None):
    """Tokens sorted by expert, as transformers does it. `spoil` names the step at which to leak."""
    rows = x.flatten(0, 1)
    experts = rows[:, :4].topk(2).indices.flatten()
    if spoil == "negative keys":
        experts = experts - 1
    keys, order = experts.sort(descending=spoil == "descending")
    inputs = rows[order // 2]
    counts = torch.histc(keys.float(), bins=4, min=0, max=3)
    ends = (counts.flip(0) if spoil == "other groups" else counts).cumsum(0, dtype=torch.int32)
    weights = torch.linspace(-1, 1, 4 * D * D).view(4, D, D)
    outputs = F.grouped_mm(inputs, weights, offs=ends).tanh()
    outputs = {
        "capacity": lambda: outputs * (torch.arange(len(outputs)) < 20)[:, None],
        "dropout": lambda: F.dropout(outputs),
        "neighbour": lambda: outputs + outputs.roll(1, 0),
        "mean": lambda: outputs - outputs.mean(0),
        "write": lambda: (outputs[:3].zero_(), outputs)[1],
        "unsorted operand": lambda: outputs + rows.repeat_interleave(2, 0),
        "reshaped": lambda: outputs.view(D, -1).T.contiguous(),
    }.get(spoil, lambda: outputs)()
    if spoil == "another sort":
        order = rows[:, 4:].topk(2).indices.flatten().argsort()
    back = order if spoil == "sorted twice" else order.argsort()
    return outputs[back].view(B, T, 2, D).sum(2)


SPOILS = ["negative keys", "descending", "other groups", "capacity", "dropout", "neighbour", "mean", "write"]
SPOILS += ["unsorted operand", "reshaped", "another sort", "sorted twice"]


@pytest.mark.parametrize("dry", [False, True])
@pytest.mark.parametrize("spoil", [None, *SPOILS])
def test_only_routing_that_treats_rows_alike_is_proved(spoil, dry):
    assert causal(lambda x: routed(x, spoil), dry=dry) == (spoil is None)


def test_routing_holds_to_rounding():
    assert ROUTED in traced(routed).assumes
    x = torch.randn(B, T, D)
    changed = torch.cat([x[:, :3], torch.randn(B, T - 3, D)], 1)
    torch.testing.assert_close(routed(x)[:, :3], routed(changed)[:, :3])
