"""A second implementation: whose gradients are compared, and whose rounding is excused."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import compnets
from compnets import Equivalent, Port


def result(model, transform, example=None, **options):
    example = torch.randn(2, 5, 6, generator=torch.Generator().manual_seed(0)) if example is None else example
    subject = compnets.Subject(model, example=example, axes={"0": "batch time _"}, limits={"time": 12})
    return compnets.check(subject, [Equivalent(transform, **options)], effort=0.05).results[0]


def doubled(tensor, faulty):
    """The same value, with twice the gradient."""
    return 2 * tensor - tensor.detach() if faulty else tensor


class Norm(nn.RMSNorm):
    def __init__(self, faulty=False):
        super().__init__(6, 1e-6)
        self.faulty = faulty

    def forward(self, x):
        return F.rms_norm(x, (6,), doubled(self.weight, self.faulty), 1e-6)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(6, 3, bias=False), nn.Linear(6, 3, bias=False)
        self.log_scale = nn.Parameter(torch.zeros(3))

    def forward(self, x):
        return self.gate(x).sigmoid() * self.up(x) * self.log_scale.exp()


class FusedGated(nn.Module):
    def __init__(self, faulty):
        super().__init__()
        self.both, self.scale = nn.Parameter(torch.empty(6, 6)), nn.Parameter(torch.empty(3))
        self.faulty = faulty

    def forward(self, x):
        gate, up = x @ self.both[:, :3], x @ doubled(self.both[:, 3:], self.faulty)
        return gate.sigmoid() * up * self.scale


def fused(state):
    return {
        "both": torch.cat([state["gate.weight"], state["up.weight"]]).T,
        "scale": state["log_scale"].exp(),
    }


class Holder(nn.Module):
    def __init__(self, faulty):
        super().__init__()
        self.inner = Norm(faulty)

    def forward(self, x):
        return self.inner(x)


def rebuilt(faulty):
    def transform(model):
        other = Holder(faulty)
        other.inner.load_state_dict(model.state_dict())
        return other

    return transform


def by_numpy(state):
    return {name: torch.from_numpy(value.numpy()) for name, value in state.items()}


PORTS = {
    "the root's": (Norm, lambda faulty: Port(lambda: Norm(faulty)), "weight"),
    "renamed": (Norm, lambda faulty: Port(lambda: Holder(faulty), {"weight": "inner.weight"}), "weight"),
    "converted": (Gated, lambda faulty: Port(lambda: FusedGated(faulty), convert=fused), "up.weight"),
    "converted without gradients": (
        Norm,
        lambda faulty: Port(lambda: Norm(faulty), convert=by_numpy),
        "weight",
    ),
    "copied by a plain transform": (Norm, rebuilt, "weight"),
}


@pytest.mark.parametrize("faulty", [True, False])
@pytest.mark.parametrize("name", PORTS)
def test_the_gradient_of_each_parameter_is_compared(name, faulty):
    model, transform, wrong = PORTS[name]
    found = result(model, transform(faulty), modes="train")
    assert found.parts["gradients"] == ("falsified" if faulty else "passed"), str(found)
    assert (f"the gradient of {wrong}" in found.message) == faulty
    assert not any("gradients of" in each for each in found.not_checked)


def test_a_port_that_has_lost_a_gradient_is_falsified():
    class Detached(Norm):
        def forward(self, x):
            return F.rms_norm(x, (6,), self.weight.detach(), 1e-6)

    assert result(Norm, Port(Detached), modes="train").parts["gradients"] == "falsified"


def test_what_cannot_be_paired_is_listed():
    def frozen():
        other = FusedGated(False)
        other.scale.requires_grad_(False)
        return other

    found = result(Gated, Port(frozen, convert=fused), modes="train")
    assert found.outcome == "passed" and any("gradients of log_scale" in each for each in found.not_checked)


def test_a_weight_that_was_folded_into_another_accuses_nobody():
    def folded(model):
        other = copy.deepcopy(model)
        other[1].bias.data += other[1].weight @ other[0].bias
        other[0].bias.data.zero_()
        return other

    found = result(lambda: nn.Sequential(nn.Linear(6, 4), nn.Linear(4, 2)), folded, modes="train")
    assert found.outcome == "passed" and any("1.weight" in each for each in found.not_checked), str(found)


class Spread(nn.Linear):
    def __init__(self, variance):
        super().__init__(6, 6)
        self.variance = variance

    def forward(self, x):
        return self.variance(super().forward(x) + 300)


def centred(h):
    return (h - h.mean(-1, keepdim=True)).square().mean(-1)


def cancelling(h):
    return h.square().mean(-1) - h.mean(-1).square()


@pytest.mark.parametrize(
    ("first", "second", "outcome"),
    [
        (centred, cancelling, "passed"),
        (cancelling, centred, "passed"),
        (lambda h: (h * 1e-12).log1p() * 1e12, lambda h: (1 + h * 1e-10).log() * 1e10, "passed"),
        (centred, lambda h: 1.001 * cancelling(h), "falsified"),
        (cancelling, lambda h: 1.01 * centred(h), "falsified"),
        (centred, lambda h: centred(h) * (1.01 if h.dtype == torch.float32 else 1), "falsified"),
        (centred, lambda h: centred(h).bfloat16().to(h.dtype), "falsified"),
    ],
    ids=["second", "first", "absorbed", "wrong second", "wrong beside", "float32 alone", "half inside"],
)
def test_cancellation_is_rounding_and_hides_nothing(first, second, outcome):
    found = result(lambda: Spread(first), Port(lambda: Spread(second)), modes="eval")
    assert found.outcome == outcome, str(found)
