"""Exemptions take out a deliberate cut and nothing else, and what is only rough raises no alarm."""

import pytest
import torch
from torch import nn

import compnets
from compnets import Gradients
from tests.shipping_zoo import Apply, Swish


class Rounded(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.round())
    backward = staticmethod(lambda context, gradient: gradient)


class Frozen(nn.Linear):
    @torch.no_grad()
    def forward(self, x):
        return super().forward(x)


def result(law, *layers):
    subject = compnets.Subject(nn.Sequential(*layers), example=torch.randn(3, 4), axes={"0": "batch _"})
    return compnets.check(subject, [law]).results[0]


CUTS = {
    "function": (lambda: Apply(Rounded.apply), Gradients(ignore="2")),
    "detach": (lambda: Apply(lambda x: x + (x.round() - x).detach()), Gradients(allow_detach=True)),
    "detach by path": (lambda: Apply(lambda x: x + (x.round() - x).detach()), Gradients(ignore=["2"])),
}


@pytest.mark.parametrize("name", CUTS)
@pytest.mark.parametrize("wrong", [None, "1", "3"])
def test_an_exemption_leaves_the_layers_on_both_sides_checked(name, wrong):
    cut, law = CUTS[name]
    before, after = (Apply(lambda x, path=path: Swish.apply(x, 1 - (path == wrong) / 10)) for path in "13")
    layers = nn.Linear(4, 4), before, cut(), after, nn.Linear(4, 2)
    found = result(law, *layers)
    assert found.outcome == ("falsified" if wrong else "passed"), str(found)
    assert not wrong or found.counterexample.submodule == wrong
    assert wrong or result(Gradients(), *layers).counterexample.submodule == "2"


def test_a_part_without_gradients_is_named_and_can_be_exempted():
    layers = Frozen(4, 4), nn.Linear(4, 2)
    assert result(Gradients(), *layers).counterexample.submodule == "0"
    assert result(Gradients(ignore="0"), *layers).outcome == "passed"


class InFloat32(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return torch.from_numpy(x.detach().numpy().astype("float32") ** 3).to(x.dtype)

    backward = staticmethod(lambda context, gradient: 3 * context.saved_tensors[0] ** 2 * gradient)


def only_float32(x):
    assert x.dtype == torch.float32
    return x.tanh()


ROUGH = {
    "a kink at the initial weights": lambda x: (x - x.roll(1, 0)).abs() + (0 * x).relu(),
    "ties": lambda x: torch.cat([x, x], -1).sort(-1).values[..., ::2],
    "steps": lambda x: x * (4 * x).floor(),
    "a gather": lambda x: x.gather(-1, x.argsort(-1)),
    "noise": lambda x: x * torch.rand_like(x) + torch.randn_like(x),
    "a cast": lambda x: x.half().float().to(x.dtype).sin(),
    "a kernel in float32": InFloat32.apply,
    "no float64": only_float32,
    "complex numbers": lambda x: torch.fft.fft(x).abs(),
}


@pytest.mark.parametrize("name", ROUGH)
def test_what_is_only_rough_passes(name):
    found = result(Gradients(), nn.Linear(4, 4), Apply(ROUGH[name]), nn.Linear(4, 2))
    assert found.outcome == "passed", str(found)


def test_chaos_is_never_a_fault():
    def logistic_map(x):
        x = x.sigmoid()
        for _ in range(150):
            x = 4 * x * (1 - x)
        return x

    assert result(Gradients(modes=["eval"]), nn.Linear(4, 4), Apply(logistic_map)).outcome == "inconclusive"


def test_an_unknown_path_is_refused():
    found = result(Gradients(ignore="layer"), nn.Linear(4, 4))
    assert found.outcome == "error" and "unknown module path" in found.message
