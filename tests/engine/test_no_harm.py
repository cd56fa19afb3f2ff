"""After any check, the model's next forward, backward and optimiser step are an unchecked twin's."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import compnets
from compnets.laws import check as checking
from compnets.laws.catalogue import LAWS

WIDTH = 4
WITH_ARGUMENTS = {
    "reads": compnets.Reads(lambda q, k: k <= q),
    "local": compnets.Local(1),
    "independent": compnets.Independent(of=["layer"]),
    "equivalent": compnets.Equivalent("checkpoint"),
    "equivariant": compnets.Equivariant(lambda x, g: x, elements=[1]),
    "homomorphism": compnets.Homomorphism("Z2"),
    "relations": compnets.Relations("Z2"),
    "commutators": compnets.Commutators("Z2"),
    "translation-invariant": compnets.TranslationInvariant("x"),
    "accumulation": compnets.Accumulation(
        lambda model, batches: [model(x).sum().backward() for x in batches]
    ),
    "passthrough": compnets.Passthrough(["layer"]),
}


class Fragile(nn.Module):
    """It keeps state wherever it can, and steps its optimiser during backward."""

    def __init__(self, fails_with=None):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.norm = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)
        self.deep, self.array = {"a": [SimpleNamespace(b={"calls": 0})]}, np.zeros(1)
        self.fails_with, self.heard = fails_with, []
        self.optimisers = {weight: torch.optim.Adam([weight]) for weight in self.parameters()}
        for weight in self.optimisers:
            weight.register_post_accumulate_grad_hook(lambda weight: self.optimisers[weight].step())

    def forward(self, x):
        counts = self.deep["a"][0].b
        counts["calls"] += 1
        self.array += 1
        if counts["calls"] == 1:
            self.layer.register_forward_hook(lambda *call: self.heard.append(call[2].shape))
        if self.fails_with and x.shape[1] > 7:
            raise self.fails_with
        return self.norm(self.layer(x).mT).mT * (counts["calls"] + len(self.heard) + float(self.array[0]))


def next_step(model):
    torch.manual_seed(1)
    y = model(torch.randn(2, 5, WIDTH))
    y.square().sum().backward()
    moments = [state["exp_avg"] for each in model.optimisers.values() for state in each.state.values()]
    return [y, *(weight.grad for weight in model.parameters()), *model.state_dict().values(), *moments]


def assert_unharmed(model):
    torch.testing.assert_close(next_step(model), next_step(Fragile()), rtol=0, atol=0)


@pytest.fixture(params=["in a worker", "in this process"])
def _either_way(request, monkeypatch):
    if request.param == "in this process":  # as on a machine with a GPU
        monkeypatch.setattr(checking, "can_fork", lambda: False)


def checked(model, law):
    subject = compnets.Subject(model, compnets.features(WIDTH, max_len=9), channels=["layer", "norm"])
    return compnets.check(subject, [law], effort=0.02)


@pytest.mark.parametrize("name", LAWS)
def test_no_law_harms_the_model_even_without_a_worker(name, monkeypatch):
    monkeypatch.setattr(checking, "can_fork", lambda: False)
    checked(model := Fragile(), WITH_ARGUMENTS.get(name, name))
    assert_unharmed(model)


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize("law", ["causal", "live", "gradients"])
def test_nor_does_one_that_ends_in_an_error_or_an_interrupt(law):
    model = Fragile(ValueError("too long"))
    assert checked(model, law).outcome == "error"
    assert_unharmed(model)
    with pytest.raises(KeyboardInterrupt):
        checked(model := Fragile(KeyboardInterrupt()), law)
    assert_unharmed(model)


@pytest.mark.usefixtures("_either_way")
def test_a_llama_still_returns_as_many_hidden_states():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model, ids = (
        transformers.LlamaModel(transformers.LlamaConfig(vocab_size=9, **sizes)),
        torch.tensor([[1, 2, 3]]),
    )
    example = {"input_ids": ids, "output_hidden_states": True, "use_cache": False}
    assert compnets.check(compnets.Subject(model, example=example, limits={"time": 8}), "causal", effort=0.1)
    assert len(model(ids, output_hidden_states=True).hidden_states) == 2
