"""A verdict depends on the subject, the law and the seed. No earlier run changes a sound model's."""

import copy
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from torch import nn

import compnets
from compnets import Passthrough, Subject, features


class Adapted(nn.Module):
    """Its adapter starts at zero."""

    def __init__(self):
        super().__init__()
        self.base, self.adapter = nn.Linear(4, 4), nn.Linear(4, 4, bias=False)
        nn.init.zeros_(self.adapter.weight)

    def forward(self, x):
        return self.base(x) + self.adapter(x)


class Centred(Adapted):
    """In train mode it subtracts the mean over time, and it negates a batch of one row."""

    def forward(self, x):
        y = super().forward(x) * (-1 if len(x) == 1 else 1)
        return y - y.mean(1, keepdim=True) if self.training else y


def rows(**conditions):
    @compnets.law("f(x) = the first half of f(x twice)", name="rows", **conditions)
    def doubled(model, example):
        return model(example.x), model(example.x.repeat(2, 1, 1))[: example.batch]

    return doubled


def first_step(**conditions):
    @compnets.law("f(x)[:, :1] = f(x[:, :1])", name="first-step", **conditions)
    def first(model, example):
        return model(example.x)[:, :1], model(example.x[:, :1])

    return first


# Each law fails under its wider conditions, and holds under the narrower ones of the same name.
WIDE_AND_NARROW = [
    (Adapted, Passthrough(["adapter"], any_weights=True), Passthrough(["adapter"])),
    (Centred, rows(), rows(min_batch=2)),
    (Centred, first_step(), first_step(modes=["eval"])),
]


def outcome(model, law, seed):
    subject = Subject(model, features(4, max_len=8), name="Net")
    return compnets.check(subject, [law], seed=seed, effort=0.05).outcome


@settings(
    max_examples=4, phases=[Phase.generate], suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(st.permutations(WIDE_AND_NARROW), st.lists(st.integers(0, 99), min_size=2, max_size=2))
def test_no_earlier_run_changes_a_sound_verdict(monkeypatch, order, seeds):
    with tempfile.TemporaryDirectory() as home:
        monkeypatch.setenv("COMPNETS_HOME", home)
        assert [outcome(model, wide, seeds[0]) for model, wide, _ in order] == ["falsified"] * 3
        assert [outcome(model, narrow, seeds[1]) for model, _, narrow in order] == ["passed"] * 3


def test_a_reference_with_weights_of_its_own_is_refused_at_moved_weights():
    model = nn.Linear(4, 4)
    twin = copy.deepcopy(model)
    own = Passthrough(reference=lambda _, x: twin(x), any_weights=True)
    (result,) = compnets.check(Subject(model, features(4)), [own], effort=0.05).results
    assert (result.outcome, "its own copy of weight" in result.message) == ("error", True)


@pytest.mark.parametrize(("scale", "expected"), [(1, "passed"), (2, "falsified")])
def test_a_reference_computed_from_the_module_follows_its_weights(scale, expected):
    def reference(module, x):
        return module.base(x) + scale * torch.nn.functional.linear(x, module.adapter.weight)

    assert outcome(Adapted, Passthrough(reference=reference, any_weights=True), 0) == expected
