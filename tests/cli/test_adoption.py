"""Saying where, choosing laws, expected failures, written tests, adapters and checkpoints."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_model
from torch import nn

import compnets

MODEL = """
import torch
from torch import nn

class Mix(nn.Linear):
    def forward(self, h):
        return super().forward(h + {leak} * h.mean(1, keepdim=True))

def make():
    return nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), Mix(4, 4), nn.Linear(4, 3))
"""
FLAGS = ("--tokens", 9, "--max-len", 12, "--effort", 0.1)


class Wrapped(nn.Module):
    """Runs `inner` on [batch, channel, time], after `before` in its own forward."""

    def __init__(self, inner, before=lambda h: h):
        super().__init__()
        self.first, self.inner, self.before, self.last = nn.Linear(4, 4), inner, before, nn.Linear(4, 4)

    def forward(self, x):
        return self.last(self.inner(self.before(self.first(x)).mT).mT)


def result(model, law=None, **options):
    found = compnets.check(
        compnets.Subject(model, compnets.features(4, 24), **options), law, effort=0.1
    ).results
    return found[0] if law else [each.law for each in found]


@pytest.mark.parametrize(
    ("law", "inner", "before", "where"),
    [
        ("causal", nn.Conv1d(4, 4, 3, padding=1), lambda h: h, ("1.inner", None)),
        ("causal", nn.Conv1d(4, 4, 1), lambda h: h.roll(1, 1), ("1", "1.inner")),
        ("functorial", nn.Conv1d(4, 4, 1), lambda h: h.cumsum(1), ("1", "1.inner")),
        ("batch-independent", nn.Softmax(0), lambda h: h, ("1.inner", None)),
        ("deterministic", nn.Identity(), lambda h: h + torch.rand_like(h), ("1", "1.inner")),
    ],
)
def test_the_first_submodule_that_breaks_the_law_is_named(law, inner, before, where):
    model = nn.Sequential(Wrapped(nn.Conv1d(4, 4, 1)), Wrapped(inner, before), Wrapped(nn.Identity()))
    found = result(model, law).counterexample
    assert (found.submodule, found.before) == where
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in model.modules())


def test_the_laws_that_apply_are_chosen():
    class Pooled(nn.Linear):
        def forward(self, x, mask=None):
            return super().forward((x if mask is None else x - x * (1 - mask[..., None])).sum(1))

    assert result(nn.Linear(4, 4)) == ["causal", "batch-independent", "live", "deterministic"]
    assert "causal" in result(nn.Linear(4, 4), output=lambda y: y.mT)
    assert result(Pooled(4, 2).requires_grad_(False)) == [
        "batch-independent",
        "deterministic",
        "padding-invariant",
    ]


def test_dictionaries_masks_and_half_precision_take_small_adapters():
    class Keyed(nn.Linear):
        def forward(self, batch):
            return {
                "loss": None,
                "states": (super().forward((batch["x"] * batch["keep"][..., None]).cumsum(1)),),
            }

    adapters = {
        "masked": lambda model, x, mask: model({"x": x, "keep": mask}),
        "output": lambda y: y["states"][0],
    }
    for law in ("causal", "padding-invariant", compnets.PaddingInvariant("left")):
        assert result(Keyed(4, 4).bfloat16(), law, **adapters).outcome == "passed"


def test_a_branch_that_is_never_used_is_no_passthrough():
    model = nn.Linear(4, 4)
    model.spare = nn.Linear(4, 4)
    assert result(model, compnets.Passthrough("spare")).outcome == "inconclusive"


@pytest.mark.parametrize(("leak", "status"), [(1, 0), (0, 1), ("None", 2)])
def test_an_expected_failure_fails_once_it_passes(cli, leak, status):
    Path(f"model{leak}.py").write_text(MODEL.format(leak=leak))
    run = cli(
        "check", f"model{leak}.py:make", *FLAGS, "--law", "causal", "--expect-failure", "causal=it pools"
    )
    assert (run.status, "(it pools)" in run.text) == (status, True)
    assert cli("check", f"model{leak}.py:make", *FLAGS, "--expect-failure", "causal").status == 2


def test_expected_failures_under_pytest():
    def case(model):
        subject = compnets.Subject(model, compnets.features(4, 8))
        return compnets.parametrize_with_laws(subject, "causal", expected_failures={"causal": "why"}).args[1][
            0
        ]

    with pytest.raises(pytest.xfail.Exception, match="why"):
        case(nn.Softmax(1)).run()
    with pytest.raises(compnets.CheckFailure, match="remove the expectation"):
        case(nn.Linear(4, 4)).run()


@pytest.mark.parametrize(("leak", "plain"), [(1, True), (1e-6, False)])
def test_a_written_test_fails_until_the_model_is_repaired(cli, leak, plain):
    model = Path(f"written_{plain}.py")
    model.write_text(MODEL.format(leak=leak))
    assert (
        cli("check", f"{model}:make", *FLAGS, "--law", "causal", "--write-test", "tests/test_leak.py").status
        == 1
    )
    assert ("import compnets" not in Path("tests/test_leak.py").read_text()) == plain
    with pytest.raises(AssertionError):
        runpy.run_path("tests/test_leak.py")["test_causal"]()
    model.write_text(MODEL.format(leak=0) + "# repaired")
    sys.modules.pop(model.stem, None)
    runpy.run_path("tests/test_leak.py")["test_causal"]()
    assert "exists" in cli("check", f"{model}:make", *FLAGS, "--write-test", "tests/test_leak.py").text


def test_a_checkpoint_is_loaded_and_a_pickle_is_not(cli):
    Path("saved_model.py").write_text(MODEL.format(leak=0))
    model = runpy.run_path("saved_model.py")["make"]()
    nn.init.constant_(model[3].bias, float("nan"))
    save_model(model, "nan.safetensors")
    save_model(model[:2], "part.safetensors")
    torch.save(model.state_dict(), "model.pt")
    for file, cause in (
        ("nan.safetensors", "NaN"),
        ("part.safetensors", "it lacks 2."),
        ("model.pt", "pickles"),
    ):
        assert cli(
            "check", "saved_model.py:make", *FLAGS, "--law", "causal", "--weights", file, "--json", "r.json"
        ).status
        assert cause in json.loads(Path("r.json").read_text())["results"][0]["message"]
