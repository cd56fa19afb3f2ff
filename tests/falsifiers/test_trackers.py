"""The stand-in carrier and the fast SSM, each against a plain reference."""

from functools import reduce

import pytest
import torch

from falsifiers import _trackers
from falsifiers._trackers import FadingSsm, StandIn


@pytest.mark.parametrize("temperature", [0, 0.5, 2])
@torch.no_grad()
def test_the_stand_ins_state_is_the_product_of_its_updates(temperature):
    torch.manual_seed(0)
    model, x = StandIn(4, 36, temperature=temperature).double().eval(), torch.randint(4, (5, 21))
    scores = 8 * model.prototypes @ model.rotations @ model.prototypes.T
    updates = (scores / (temperature or 1e-12)).softmax(-1)
    beliefs = reduce(torch.matmul, updates[x].unbind(1))[:, 0]
    assert torch.equal(model(x)[:, -1].argmax(-1), beliefs.argmax(-1))
    if temperature:
        torch.testing.assert_close(model(x)[:, -1].exp(), beliefs)
        torch.testing.assert_close(model.final_state(x[:, 9:], model.final_state(x[:, :9])), beliefs)


@pytest.mark.parametrize(("bias", "skips"), [(1.0, True), (-6.0, False)], ids=["forgets", "remembers"])
@torch.no_grad()
def test_the_ssm_skips_only_what_it_has_forgotten(monkeypatch, bias, skips):
    monkeypatch.setattr(_trackers, "_FIRST_SPAN", 16)
    monkeypatch.setattr(_trackers, "_PIECE", 8)
    torch.manual_seed(0)
    model, x, read = FadingSsm(4, 36, width=8).double().eval(), torch.randint(4, (3, 600)), []
    for layer in model.layers:
        layer.step.bias.fill_(bias)
    expected = model(x)[:, -1:]
    model.embed.register_forward_hook(lambda _, args, __: read.append(args[0].shape[1]))
    state = model.final_state(x[:, 300:-1], model.final_state(x[:, :300]))
    torch.testing.assert_close(model.stream(x[:, -1:], state)[0], expected, rtol=0, atol=1e-12)
    assert (sum(read) < 600) == skips
