"""Each law says what it left out, and keeps to the modes that it is given."""

import pytest
import torch
from torch import nn

import compnets
from compnets import Subject, features, tokens

SHORT = features(4, max_len=6)


def result(subject, law):
    return compnets.check(subject, [law], effort=0.02).results[0]


class Net(nn.Module):
    def __init__(self, function=lambda net, x: net.a(x) + net.b(x.tanh())):
        super().__init__()
        self.a, self.b, self.function = nn.Linear(4, 4), nn.Linear(4, 4), function

    def forward(self, x):
        return self.function(self, x)


def net(*function, **options):
    return Subject(lambda: Net(*function), SHORT, **options)


def stepping(model, batches):
    for batch in batches:
        model.a(batch).sum().backward()
    torch.optim.SGD(model.parameters()).step()


def masked(function):
    example = {"x": torch.randn(2, 5, 4), "mask": torch.arange(5) < torch.tensor([[5], [3]])}
    return Subject(
        function, example=example, axes={"x": "batch time _", "mask": "batch time"}, limits={"time": 8}
    )


def at_positions():
    table = nn.Embedding(8, 2)
    example = {"x": torch.randn(2, 4, 2), "position_ids": torch.arange(4).repeat(2, 1)}
    return Subject(lambda x, position_ids: x + 0 * table(position_ids), example=example, limits={"time": 6})


LEFT_OUT = {
    "train mode, since the transform makes": (net, "equivalent=trace"),
    "train mode, since the transform returns": (
        lambda: net(lambda net, x: net.a(x) * (1 + net.training)),
        compnets.Equivalent(lambda model: model.eval()),
    ),
    "gradients in eval mode": (net, "equivalent=checkpoint"),
    "the gradients of the input x": (net, compnets.Equivalent(lambda model: lambda x: model(x.detach()))),
    "the backward of a": (net, compnets.Gradients(ignore="a")),
    "what a detach cuts": (net, compnets.Gradients(allow_detach=True)),
    "return.1, which has no gradient": (
        lambda: net(lambda net, x: (net.a(x), net.b(x).detach())),
        "gradients",
    ),
    "inputs that are": (lambda: net(lambda net, x: net.a(x.view(-1, 4)).view(x.shape)), "gradients"),
    "the gradient of 0.weight": (
        lambda: Subject(nn.Sequential(nn.Embedding(5, 2, max_norm=9), nn.Linear(2, 2)), tokens(5, 6)),
        "gradients",
    ),
    "b.weight, b.bias, which": (net, compnets.Live(ignore="b")),
    "the optimiser's step": (net, compnets.Accumulation(stepping)),
    "the gradients of b.weight": (net, compnets.Accumulation(stepping)),
    "the backward pass": (net, "device-agnostic"),
    "weights that training has moved": (lambda: net(lambda net, x: net.a(x).detach()), "round-trip"),
    "outputs without the axis time: return.1": (
        lambda: net(lambda net, x: (net.a(x), x.sum(1))),
        "functorial",
    ),
    "padded inputs": (lambda: masked(lambda x, mask: x * mask[..., None]), "functorial"),
    "shifts that take": (at_positions, "translation-invariant=position_ids"),
    "b in eval mode": (
        lambda: net(lambda net, x: net.a(x) + (net.b(x.tanh()) if net.training else 0), channels=["a", "b"]),
        "channels-alive",
    ),
    "tokens from 1 on": (
        lambda: Subject(lambda x: torch.eye(2)[(x == 0).cumsum(1) % 2], tokens(5, 6)),
        compnets.Homomorphism("Z2"),
    ),
}


@pytest.mark.parametrize("says", LEFT_OUT)
def test_a_pass_lists_what_was_left_out(says):
    subject, law = LEFT_OUT[says]
    found = result(subject(), law)
    assert found.outcome == "passed" and any(says in each for each in found.not_checked), str(found)


def test_an_output_along_the_axis_that_cannot_be_joined_is_no_pass():
    found = result(net(lambda net, x: (net.a(x), x @ x.mT)), "functorial")
    assert found.outcome == "inconclusive" and "return.1" in found.message, str(found)


@pytest.mark.parametrize(("faulty", "outcome"), [(False, "passed"), (True, "falsified")])
def test_padded_sets_are_reordered_too(faulty, outcome):
    def pooled(x, mask):
        is_last = torch.arange(x.shape[1]) == mask.sum(1, keepdim=True) - 1
        slip = faulty * (is_last & ~mask.all(1, keepdim=True))
        at_padding = ~mask[..., None] * torch.arange(x.shape[1])[:, None]
        return x + at_padding + (x * (mask & (slip == 0))[..., None]).sum(1, keepdim=True)

    assert result(masked(pooled), compnets.PermutationEquivariant("time")).outcome == outcome


def test_channels_that_are_never_heard_together_are_not_called_orthogonal():
    subject = net(lambda net, x: net.a(x) if x.shape[1] % 2 else net.b(x), channels=["a", "b"])
    assert result(subject, "channels-orthogonal").outcome == "inconclusive"


def test_a_law_cannot_change_an_argument_that_is_no_tensor_unnoticed():
    @compnets.law("f(x, mask) = f(x)")
    def needs_no_mask(model, example):
        return model(), model(mask=None)

    found = result(masked(lambda x, mask: x if mask is None else x * mask[..., None]), needs_no_mask)
    assert found.outcome == "error" and "mask" in found.message and "model.module" in found.message


def test_the_numbers_on_the_sides_of_a_law_are_compared():
    law = compnets.law("counts agree")(lambda model, example: ((model(), 1), (model(), 2)))
    assert result(net(), law).outcome == "falsified"


def in_mode(mode, faulty, sound=lambda net, x: net.a(x) + net.b(x.tanh())):
    """It is faulty in one mode alone."""
    return lambda net, x: (faulty if net.training == (mode == "train") else sound)(net, x)


def mixing(net, x):
    return net.a(x).cumsum(1) + net.b(x.tanh())


def summing(model, batches):
    for batch in batches:
        model(batch).sum().backward()


def flip(x, dim):
    return x.flip(dim)


# The law, the fault, and what its subject needs besides.
IN_ONE_MODE = {
    "equivalent": (
        lambda modes: compnets.Equivalent(lambda m: lambda x: m(x.flip(1)).flip(1), modes=modes),
        mixing,
        {},
    ),
    "streaming": (compnets.Streaming, mixing, {"stream": lambda model, x, state: (model(x), None)}),
    "device-agnostic": (compnets.DeviceAgnostic, lambda net, x: net.a(x) + torch.ones(4), {}),
    "gradients": (compnets.Gradients, lambda net, x: net.a(x) + net.b(x).detach(), {}),
    "live": (compnets.Live, lambda net, x: net.a(x), {}),
    "accumulation": (
        lambda modes: compnets.Accumulation(summing, modes=modes),
        lambda net, x: net.a(x) / len(x),
        {},
    ),
    "passthrough": (
        lambda modes: compnets.Passthrough(
            reference=lambda m, x: m.a(x) + m.b(x.tanh()), any_weights=True, modes=modes
        ),
        mixing,
        {},
    ),
    "functorial": (compnets.Functorial, mixing, {}),
    "permutation": (lambda modes: compnets.PermutationEquivariant("time", modes=modes), mixing, {}),
    "equivariant": (lambda modes: compnets.Equivariant(flip, flip, elements=[1], modes=modes), mixing, {}),
    "channels-alive": (compnets.ChannelsAlive, lambda net, x: net.a(x), {"channels": ["a", "b"]}),
    "channels-separate": (
        compnets.ChannelsSeparate,
        lambda net, x: net.a(x) + net.b(x),
        {"channels": ["a", "b"]},
    ),
    "stated": (
        lambda modes: compnets.law("f(flip x) = flip f(x)", modes=modes)(
            lambda model, example: (model(example.x.flip(1)), model(example.x).flip(1))
        ),
        mixing,
        {},
    ),
}


@pytest.mark.parametrize(("mode", "other"), [("eval", "train"), ("train", "eval")])
@pytest.mark.parametrize("name", IN_ONE_MODE)
def test_a_law_keeps_to_its_modes(name, mode, other):
    law, fault, options = IN_ONE_MODE[name]
    subject = net(in_mode(mode, fault), **options)
    found, beside = (result(subject, law(modes=each)) for each in (mode, other))
    assert (found.outcome, beside.outcome) == ("falsified", "passed"), f"{found}\n{beside}"
    assert found.counterexample.mode == mode and f"{mode} mode" in str(found)
    assert beside.searched["modes"] == [other]


def test_channels_that_dropout_alone_keeps_apart_share_their_input():
    def dropped(net, x):
        return net.a(nn.functional.dropout(x, 0.5, net.training)) + net.b(x)

    assert result(net(dropped, channels=["a", "b"]), "channels-separate").counterexample.mode == "eval"
