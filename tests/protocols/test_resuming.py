"""A resumed loop ends as an uninterrupted one does, wherever its state is kept."""

import random
import shutil
import warnings
from collections import deque
from copy import deepcopy
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from compnets import CompnetsError
from compnets.protocols import Cell, train

STEPS, KILLED_AT = 8, 5
CALLS = 0


class Slotted:
    __slots__ = ("level",)


class Net(nn.Module):
    """Its output is scaled by `factor(self)`, which keeps state."""

    def __init__(self, factor, **attributes):
        super().__init__()
        self.linear, self.factor = nn.Linear(2, 1), factor
        vars(self).update(attributes)

    def forward(self, x):
        return self.linear(x) * self.factor(self)


def counter(net):
    net.calls += 1
    return 1 / net.calls


def late(net):
    net.mean = 0.9 * getattr(net, "mean", torch.ones(1)) + 0.1 * net.linear.bias.detach()
    return net.mean


def nested(net):
    net.box.state["recent"].append(net.linear.bias.item())
    return sum(net.box.state["recent"])


def shared(net):
    net.first.data.mul_(0.9)
    return net.second[0].clone()


def array(net):
    net.values *= 0.9
    return float(net.values[0])


def slotted(net):
    net.holder.level = getattr(net.holder, "level", 0) + 1
    return 1 / net.holder.level


def growing(net):
    net.register_buffer("seen", torch.ones(len(getattr(net, "seen", ())) + 1), persistent=False)
    return 1 / len(net.seen)


def unfreezing(net):
    net.linear.bias.requires_grad_(counter(net) > 0.4)
    return 1


def a_global(net):
    global CALLS
    CALLS += 1
    return 1 / CALLS


def a_class(net):
    type(net).total += 1
    return 1 / type(net).total


def an_object(net):
    net.noise = torch.distributions.Normal(getattr(net, "noise", SimpleNamespace(loc=1.0)).loc * 0.9, 1)
    return net.noise.loc


@dataclass(frozen=True)
class Record:
    level: float


def replaced(net):
    net.record = Record(0.9 * net.record.level)
    return net.record.level


def a_cycle(net):
    net.ring = [counter(net)]
    net.ring.append(net.ring)
    return net.ring[0]


def a_closure():
    calls = 0

    def factor(net):
        nonlocal calls
        calls += 1
        return 1 / calls

    return factor


KEPT = {
    "a counter": lambda: Net(counter, calls=0),
    "a tensor that is set later": lambda: Net(late),
    "nested": lambda: Net(nested, box=SimpleNamespace(state={"recent": deque([1.0], maxlen=3)})),
    "one tensor under two names": lambda: Net(shared, first=(t := torch.ones(1)), second=[t]),
    "an array": lambda: Net(array, values=np.ones(2)),
    "slots": lambda: Net(slotted, holder=Slotted()),
    "a growing buffer": lambda: Net(growing),
    "a frozen weight": lambda: Net(unfreezing, calls=0),
    "torch's generator": lambda: Net(lambda net: torch.rand((), generator=net.g), g=torch.Generator()),
    "NumPy's": lambda: Net(lambda net: net.g.random(), g=np.random.default_rng(0)),
    "NumPy's older": lambda: Net(lambda net: net.g.rand(), g=np.random.RandomState(0)),
    "Python's": lambda: Net(lambda net: net.g.random(), g=random.Random(0)),
    "an object that is replaced": lambda: Net(replaced, record=Record(1.0)),
    "a closure": lambda: Net(a_closure()),
    "a global": lambda: Net(a_global),
    "a class attribute": lambda: Net(a_class),
}
STARTED_AGAIN = {
    "an iterator": lambda: Net(lambda net: 1 / next(net.numbers), numbers=count(1)),
    "a cycle": lambda: Net(a_cycle, calls=0),
    "a new object": lambda: Net(an_object),
}


def trained(make, folder=None, killed_at=None):
    """The final weights, a teacher's that the loss keeps, the loop's own log, and the first step that ran."""
    global CALLS
    CALLS = Net.total = 0
    torch.manual_seed(0)
    model, log, ran = make(), [], bytearray()
    teacher = deepcopy(model.linear).requires_grad_(False)

    def batch(step):
        if step == killed_at:
            raise KeyboardInterrupt
        ran.append(step)
        return torch.randn(4, 2)

    def loss(model, x):
        teacher.weight.data.lerp_(model.linear.weight.data, 0.1)
        log.append((value := (model(x) - teacher(x) - 1).square().mean()).item())
        return value

    cell = Cell("arm", 0, torch.device("cpu"), folder, 0.0)
    train(cell, model, batch, loss, steps=STEPS, optimizer=torch.optim.Adam(model.parameters(), 0.1))
    return [each.tolist() for each in (*model.parameters(), teacher.weight)], log, ran[0]


@pytest.mark.parametrize("kind", KEPT | STARTED_AGAIN)
def test_a_resumed_loop_is_the_uninterrupted_one(tmp_path, kind):
    make = (KEPT | STARTED_AGAIN)[kind]
    with warnings.catch_warnings(record=True, action="always") as warned:
        for step in (KILLED_AT - 2, KILLED_AT):
            with pytest.raises(KeyboardInterrupt):
                trained(make, tmp_path, step)
        *resumed, first_step = trained(make, tmp_path)
    assert resumed == list(trained(make)[:2])
    assert (first_step, bool(warned)) == ((KILLED_AT, False) if kind in KEPT else (0, True))


def test_a_stored_checkpoint_with_plain_state_resumes(tmp_path):
    """It names the objects of `trained` and `nested` by their paths, so those must stay as they are."""
    shutil.copy(Path(__file__).parents[1] / "fixtures/v3/checkpoint-train.safetensors", tmp_path)
    _, log, first_step = trained(KEPT["nested"], tmp_path)
    assert (first_step, log) == (KILLED_AT, pytest.approx(trained(KEPT["nested"])[1], rel=1e-4))


def test_a_checkpoint_of_objects_that_this_run_lacks_is_dropped(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        trained(KEPT["nested"], tmp_path, KILLED_AT)
    with pytest.raises(CompnetsError, match="which this run lacks"):
        trained(KEPT["a counter"], tmp_path)
    assert trained(KEPT["a counter"], tmp_path) == trained(KEPT["a counter"])


def test_what_the_state_dictionary_has_is_not_stored_twice(tmp_path):
    class Keeping(Net):
        def get_extra_state(self):
            return self.best

    def keep(net):
        net.best = [torch.rand(10_000)]
        return 1

    with pytest.raises(KeyboardInterrupt):
        trained(lambda: Keeping(keep), tmp_path, 1)
    assert 40_000 < (tmp_path / "checkpoint-train.safetensors").stat().st_size < 50_000
