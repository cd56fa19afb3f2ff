"""What makes a check trustworthy, one promise a test."""

import copy
import itertools
import os
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import compnets
from compnets import CheckFailure, CompnetsError, Subject, features, tokens
from tests import zoo

FOUR_LAWS = ["functorial", "causal", "batch-independent", "live"]
SHORT = features(4, max_len=9)


class Apply(nn.Module):
    """A linear layer, then `function(output)`."""

    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(4, 4), function

    def forward(self, x):
        return self.function(self.layer(x))


def result_of(model, law="causal", inputs=None, **adapters):
    model = model if isinstance(model, nn.Module) else Apply(model)
    return compnets.check(Subject(model, inputs or features(4), **adapters), [law], effort=0.02).results[0]


@pytest.mark.parametrize("law", FOUR_LAWS)
@pytest.mark.parametrize(
    "function",
    [
        lambda h: h * torch.nan,
        lambda h: h + torch.inf,
        lambda h: h * 0,
        lambda h: torch.ones_like(h),
        lambda h: h.softmax(-1).sum(-1, keepdim=True),
        lambda h: h[..., :0],
    ],
    ids=["nan", "inf", "zero", "ones", "one-up-to-rounding", "empty"],
)
def test_an_output_that_says_nothing_is_never_a_pass(function, law):
    assert result_of(function, law, SHORT).outcome in ("inconclusive", "falsified" if law == "live" else None)


def test_nan_on_long_inputs_alone_is_not_a_pass():
    result = result_of(lambda h: h * (torch.nan if h.shape[1] > 400 else 1))
    assert (result.outcome, "NaN" in result.message) == ("inconclusive", True)


def test_no_check_is_not_a_pass():
    report = compnets.check(Subject(Apply(torch.tanh), features(4)), [])
    assert not report
    with pytest.raises(CheckFailure, match="no law was checked"):
        report.raise_for_failure()
    assert result_of(torch.tanh, inputs=features(4, max_len=1)).outcome == "inconclusive"
    assert result_of(nn.Tanh(), "live").outcome == "inconclusive"


def test_state_beyond_reach_is_neither_passed_nor_accused():
    calls = itertools.count()
    assert result_of(lambda h: h + next(calls), inputs=SHORT).outcome == "inconclusive"
    assert result_of(lambda h: h + os.urandom(1)[0], inputs=SHORT).outcome == "inconclusive"


@pytest.mark.parametrize(("offset", "outcome"), [(20, "inconclusive"), (1000, "falsified")])
def test_a_state_kept_in_half_precision_is_not_excused_as_rounding(offset, outcome):
    def stream(module, x, state):
        sums = module(x) + (0 if state is None else state.float())
        return sums - offset, sums[:, -1:].bfloat16() - offset

    result = result_of(
        lambda h: h.cumsum(1) + offset, "streaming", output=lambda y: y - offset, stream=stream
    )
    assert (result.outcome, "half precision" in result.message) == (outcome, outcome == "inconclusive")


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm, self.drop = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()
        self.history, self.generator = [], torch.Generator()

    def forward(self, x):
        self.history.append(len(x))
        self.latest = x
        noise = torch.rand((), generator=self.generator) + np.random.random() + random.random()
        return self.drop(self.norm(self.layer(x).mT).mT) + noise


@pytest.mark.parametrize("law", [*FOUR_LAWS, "device-agnostic"])
def test_the_callers_model_and_random_state_are_untouched(law):
    model = Stateful()
    model.drop.eval()
    pending = model.layer(torch.ones(4, requires_grad=True)).sum()
    gradient = model.layer.bias.grad = torch.ones(4)
    weights, storage = copy.deepcopy(model.state_dict()), model.layer.weight.data_ptr()

    def streams():
        states = torch.get_rng_state(), model.generator.get_state(), np.random.get_state()[1]
        return [state.tolist() for state in states], random.getstate(), torch.get_num_threads()

    before = streams()
    assert result_of(model, law, SHORT).outcome != "error"
    assert streams() == before
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert (model.training, model.drop.training, model.history) == (True, False, [])
    assert not hasattr(model, "latest")
    assert model.layer.weight.data_ptr() == storage
    assert model.layer.bias.grad is gradient and model.layer.weight.grad is None
    pending.backward()  # raises if a saved weight was written to


def test_a_lazy_model_is_checked_and_stays_lazy():
    model = nn.LazyLinear(3)
    assert result_of(model).outcome == "passed"
    assert isinstance(model, nn.LazyLinear)


def test_weights_reached_through_a_closure_are_perturbed_too():
    model = zoo.ZeroGate(faulty=True)
    result = result_of(model, inputs=zoo.TOKENS, call=lambda _, x: model(x))
    assert result.counterexample.weights == "perturbed"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("wrap", [torch.jit.script, nn.utils.weight_norm, nn.utils.spectral_norm])
def test_wrapped_modules(wrap):
    model = wrap(nn.Linear(4, 4))
    with torch.no_grad():
        assert [result_of(model, law, SHORT).outcome for law in FOUR_LAWS] == ["passed"] * 4
    assert model.training


def unfollowed(h):
    """No proof can follow it."""
    return h + 0 * float(h.detach()[0, 0, 0].sign())


def test_a_pass_says_what_was_searched():
    result = compnets.check(Subject(Apply(unfollowed), features(4)), ["causal"]).results[0]
    assert max(result.searched["lengths"]) >= 256 and {1, 3, 64} <= set(result.searched["batch_sizes"])
    assert "eval and train mode, initial and perturbed weights" in str(result)


def test_a_failure_says_all_that_is_needed():
    (result,) = compnets.check(zoo.PAIRS["TrainOnly"].subject(faulty=True), ["causal"]).results
    for part in (
        "f(x) = f(x') before cut",
        "batch 1, time 2, cut 1",
        "[[0, 1]]",
        "train mode, initial weights",
        "output index [0, 0,",
        "measured noise",
        "compnets.replay(",
    ):
        assert part in str(result)
    assert result.counterexample.error > 1000 * result.counterexample.noise


def test_a_seed_fixes_the_result_on_ci_and_off_it(monkeypatch):
    subject = Subject(lambda: zoo.ZeroGate(faulty=False), tokens(zoo.VOCAB, max_len=40))
    first = compnets.check(subject, ["causal"], seed=3, effort=0.2)
    monkeypatch.setenv("CI", "true")
    monkeypatch.setenv("COMPNETS_SEED", "3")
    assert compnets.check(subject, ["causal"], effort=0.2) == first
    assert (
        compnets.check(subject, ["causal"], seed=4, effort=0.2).results[0].searched
        != first.results[0].searched
    )


def one_position(x):
    """In NumPy, so that no proof aims at it."""
    y = x.numpy().copy()
    if y.shape[1] > 37:
        y[:, 36] += y[:, 37]
    return torch.from_numpy(y)


def test_a_failure_is_remembered_for_its_own_subject_only():
    def outcome(name, effort):
        subject = Subject(one_position, features(4), name=name)
        return compnets.check(subject, ["causal"], effort=effort).outcome

    assert outcome("mine", 0.01) == "passed"  # too little effort to reach the one faulty cut
    assert outcome("mine", 1) == "falsified"
    assert outcome("mine", 0.01) == "falsified"
    assert outcome("another", 0.01) == "passed"


def test_a_verdict_survives_an_unwritable_home(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("COMPNETS_HOME", str(tmp_path / "file"))
    result = result_of(zoo.following)
    assert (result.outcome, "was not saved" in str(result)) == ("falsified", True)


class Positions(nn.Module):
    def __init__(self, crop=False):
        super().__init__()
        self.table, self.crop = nn.Embedding(48, 4), crop

    def forward(self, x):
        x = x[:, -48:] if self.crop else x
        return x + self.table(torch.arange(x.shape[1]))


@pytest.mark.parametrize("crop", [False, True])
def test_the_models_own_limit_is_found(crop):
    result = result_of(Positions(crop))
    assert (result.outcome, max(result.searched["lengths"])) == ("passed", 48)


def test_a_crash_is_not_mistaken_for_a_limit():
    assert result_of(Positions(), inputs=features(4, max_len=64)).outcome == "error"
    assert "--max-len 20" in result_of(lambda h: h if h.shape[1] <= 20 else 1 / 0).message
    assert ", 9, 4]" in result_of(lambda h: 1 / 0 if h.shape[1] == 9 else h).message


def test_lengths_that_must_be_multiples_are_found():
    sound = result_of(lambda h: h.unflatten(1, (-1, 8)).cumsum(2).flatten(1, 2))
    assert (sound.outcome, {n % 8 for n in sound.searched["lengths"]}) == ("passed", {0})
    assert result_of(lambda h: h.unflatten(1, (-1, 8)).flip(2).flatten(1, 2)).counterexample.length == 8


def conv(kernel, stride, padding):
    weight = torch.randn(4, 4, kernel)
    return lambda h: F.conv1d(F.pad(h.mT, padding), weight.to(h), stride=stride).mT


@pytest.mark.parametrize(
    ("function", "outcome"),
    [
        (conv(4, 2, (2, 0)), "passed"),
        (conv(4, 4, (0, 0)), "passed"),
        (conv(7, 3, (6, 0)), "passed"),
        (conv(4, 2, (0, 0)), "falsified"),
        (conv(4, 2, (1, 1)), "falsified"),
        (conv(3, 1, (0, 0)), "inconclusive"),
        (lambda h: h[:, :-1], "passed"),
        (lambda h: h.repeat_interleave(3, 1), "passed"),
        (lambda h: F.interpolate(h.mT, scale_factor=2, mode="linear").mT, "falsified"),
        (lambda h: F.pad(h, (0, 0, 1, 0)), "passed"),
    ],
)
def test_outputs_are_lined_up_with_inputs(function, outcome):
    assert result_of(function).outcome == outcome


def test_a_time_map_settles_the_alignment():
    assert result_of(conv(3, 1, (0, 0)), time_map=lambda j: j + 2).outcome == "passed"
    assert result_of(conv(3, 1, (0, 0)), time_map=lambda j: j + 1).outcome == "falsified"


def test_unit_and_composition_are_reported_apart():
    (result,) = compnets.check(
        zoo.PAIRS["BasePoint"].subject(faulty=True), ["functorial"], effort=0.1
    ).results
    assert result.parts == {"unit": "falsified", "composition": "passed"}

    def refuses_empty(h):
        return h.reshape(len(h), -1, h[0, 0].numel())

    assert result_of(refuses_empty, "functorial").parts == {"unit": "not checked", "composition": "passed"}
    assert result_of(refuses_empty, compnets.Functorial(exact=True)).outcome != "passed"


def test_exact_refuses_one_rounding():
    def off_by_a_bit(h):
        return torch.nextafter(h, h + 1) if h.shape[1] > 3 else h

    model = nn.Sequential(nn.Embedding(5, 4))
    assert result_of(model, "functorial", tokens(5), output=off_by_a_bit).outcome == "passed"
    assert (
        result_of(model, compnets.Functorial(exact=True), tokens(5), output=off_by_a_bit).outcome
        == "falsified"
    )


def test_resampling_to_a_fixed_size_does_not_compose():
    assert result_of(lambda h: F.adaptive_avg_pool1d(h.mT, 64).mT, "functorial").outcome == "falsified"


def test_live_names_the_dead_and_can_exempt_them():
    model = zoo.ZeroFactors(faulty=True)
    assert result_of(model, "live", zoo.TOKENS).counterexample.dead == ["first.weight", "second.weight"]
    assert result_of(model, compnets.Live(ignore=["first.*", "second.*"]), zoo.TOKENS).outcome == "passed"


@compnets.law("f(reverse(x)) = reverse(f(x))", modes=["eval"])
def time_reversal(model, example):
    return model(example.x.flip(1)), model(example.x).flip(1)


def test_a_stated_law_is_searched_shrunk_and_replayed():
    assert result_of(lambda h: h - h.mean(1, keepdim=True), time_reversal).outcome == "passed"
    model = Apply(lambda h: h.cumsum(1))
    found = result_of(model, time_reversal).counterexample
    assert (found.part, found.length, found.batch) == ("time-reversal", 2, 1)
    assert compnets.replay(found.file, Subject(model, features(4))).outcome == "falsified"


@pytest.mark.parametrize(
    ("sides", "outcome"),
    [
        (lambda model, example: True, "error"),
        (lambda model, example: 1 / 0, "error"),
        (lambda model, example: (example.x, example.x), "inconclusive"),
        (lambda model, example: (model(example.x)[:0], model(example.x)[:0]), "inconclusive"),
    ],
)
def test_a_stated_law_that_checks_nothing_does_not_pass(sides, outcome):
    assert result_of(torch.tanh, compnets.law("nothing")(sides)).outcome == outcome


@pytest.mark.parametrize(
    "call",
    [
        lambda: tokens(1),
        lambda: tokens(5, max_len=10**9),
        lambda: features(4, max_len=3, min_len=5),
        lambda: Subject(nn.Tanh(), 5),
        lambda: compnets.check(nn.Tanh(), ["causal"]),
        lambda: compnets.check(Subject(nn.Tanh(), features(4)), ["causal"], seed=-1),
        lambda: compnets.check(Subject(nn.Tanh(), features(4)), ["homomorphism"]),
        lambda: compnets.parametrize_with_laws(Subject(nn.Tanh(), features(4)), []),
    ],
)
def test_bad_arguments_are_refused(call):
    with pytest.raises(CompnetsError):
        call()


def test_an_operator_that_takes_a_function_is_named_and_not_blamed_on_the_model():
    def branches(y):
        return torch.ops.higher_order.cond(y.sum() > 0, lambda y: (y.sin(),), lambda y: (y.cos(),), (y,))[0]

    (result,) = compnets.check(Subject(Apply(branches), SHORT), "causal").results
    assert result.outcome == "error" and "calls cond, an operator that takes a function" in result.message
