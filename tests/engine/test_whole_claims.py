"""Faults that hide where a guess, or a proof at a few shapes, would not look. Each has a twin that passes."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import compnets
from compnets import Subject, features
from tests.zoo import following, preceding

WIDTH, BT, BTW = 4, "batch time", "batch time _"
CASES = {}


def case(law="causal", twin="proved"):
    return lambda make: CASES.setdefault(make.__name__, (make, law, twin))


def shift(faulty):
    return following if faulty else preceding


def plain(forward, **options):
    return Subject(forward, features(WIDTH), **options)


def beside(forward, roles=None, **others):
    example = {"x": torch.randn(2, 6, WIDTH), **others}
    return Subject(forward, example=example, axes={"x": BTW} | dict.fromkeys(others, BT), roles=roles or {})


def attend(x, keep):
    return F.scaled_dot_product_attention(x, x, x, keep)


class Holder(nn.Module):
    def __init__(self, forward, **attributes):
        super().__init__()
        self.run, self.layer = forward, nn.Linear(WIDTH, WIDTH)
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.run(self, self.layer(x))


# Roles and calls


@case()
def an_optional_mask_drops_the_causal_one(faulty):
    def forward(x, attention_mask=None):
        keep = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()
        if attention_mask is not None:
            keep = attention_mask[:, None].bool() & (keep | faulty)
        return attend(x, keep)

    return plain(forward)


@case()
def flags_that_are_all_false_in_the_example(faulty):
    return beside(
        lambda x, missing: x + shift(faulty)(x) * missing[..., None], missing=torch.zeros(2, 6).bool()
    )


@case()
def irregular_times_called_positions(faulty):
    times = torch.tensor([[0, 3, 4, 9, 11, 20]] * 2)
    return beside(lambda x, positions: x + shift(faulty)(positions[..., None].float()), positions=times)


@case("padding-invariant")
def an_inverted_mask(faulty):
    def forward(x, mask):
        return x + (x * (mask != faulty)[..., None]).sum(1, keepdim=True)

    return beside(forward, {"mask": "keep"}, mask=torch.ones(2, 6).bool())


@case("segment-independent")
def rows_that_reuse_segment_ids(faulty):
    def forward(x, doc_ids):
        rows = torch.arange(x.shape[0])[:, None].expand_as(doc_ids).flatten() * (not faulty)
        keep = (doc_ids.flatten()[:, None] == doc_ids.flatten()) & (rows[:, None] == rows)
        return attend(x.flatten(0, 1), keep).view_as(x)

    return beside(forward, doc_ids=torch.tensor([[0, 0, 0, 1, 1, 1]] * 2))


@case()
def an_output_whose_axes_were_not_given(faulty):
    axes = {"0": BTW, "return.first": BTW}
    return Subject(
        lambda x: {"first": x.tanh(), "second": shift(faulty)(x)}, example=torch.randn(2, 5, 3), axes=axes
    )


@case(twin="searched")
def an_output_inside_objects(faulty):
    return plain(lambda x: (x.tanh(), SimpleNamespace(inner=shift(faulty)(x).detach().numpy())))


@case()
def only_negative_values_leak_after_a_positive_example(faulty):
    return Subject(lambda x: x + shift(faulty)(x.clamp(max=0)), example=torch.rand(2, 5, 3), axes={"0": BTW})


# Sizes


@case()
def past_a_window_that_the_named_limit_hides(faulty):
    return plain(Holder(lambda m, x: x + shift(faulty)(x) if x.shape[1] > 3000 else x, max_len=1024))


@case()
def only_at_a_multiple_of_the_chunk(faulty):
    return plain(lambda x: x + shift(faulty)(x) if x.shape[1] % 611 == 0 else x)


@case("batch-independent")
def the_size_of_a_large_batch_reaches_a_value(faulty):
    return plain(lambda x: x * 2 if faulty and x.shape[0] > 700 else x + 1)


@case("padding-invariant")
def the_amount_of_padding_changes_the_positions(faulty):
    def forward(x, attention_mask):
        return x + torch.arange(x.shape[1])[:, None] / (4 if faulty and x.shape[1] > 1024 else 1)

    return beside(forward, attention_mask=torch.ones(2, 6).long())


@case("deterministic", twin="searched")
def a_long_call_leaves_its_scale_behind(faulty):
    def forward(m, x):
        if x.shape[1] > 2048 or not faulty:
            m.scale = 1 + (x.shape[1] > 2048)
        return x * m.scale

    return plain(Holder(forward, scale=1))


# What a proof might hold fixed


@case()
def a_float_gate(faulty):
    return plain(Holder(lambda m, x: x + m.gate * 0.5 * shift(faulty)(x), gate=0.0))


@case()
def a_frozen_gate(faulty):
    gate = nn.Parameter(torch.zeros(WIDTH), requires_grad=False)
    return plain(Holder(lambda m, x: x + m.gate.tanh() * shift(faulty)(x), gate=gate))


@case()
def a_branch_for_half_precision(faulty):
    return plain(Holder(lambda m, x: x + shift(faulty)(x) if x.dtype == torch.bfloat16 else x))


@case()
def positions_in_the_models_own_type(faulty):
    def forward(m, x):
        at = torch.arange(x.shape[1], dtype=x.dtype if faulty else torch.long)
        return attend(x, at <= at[:, None])

    return plain(Holder(forward))


@case()
def zero_stands_for_missing(faulty):
    return plain(lambda x: torch.where(x == 0, shift(faulty)(x), x))


@case()
def nan_stands_for_missing(faulty):
    return plain(lambda x: torch.where(x.isnan(), shift(faulty)(x.nan_to_num()), x))


@pytest.mark.parametrize("name", CASES)
def test_the_fault_is_found_and_replays_and_its_twin_passes(name):
    make, law, evidence = CASES[name]
    torch.manual_seed(0)
    faulty = make(True)
    (fault,), (twin,) = (
        compnets.check(faulty, law).results,
        compnets.check(make(False), law, effort=0.1).results,
    )
    assert (fault.evidence, twin.evidence) == ("counterexample", evidence), f"{fault}\n{twin}"
    assert compnets.replay(fault.counterexample.file, faulty).outcome == "falsified"


def test_a_mask_whose_sense_decides_the_verdict_is_asked_about():
    subject = plain(
        lambda x, mask=None: x if mask is None else x + (x * mask[..., None]).sum(1, keepdim=True)
    )
    (result,) = compnets.check(subject, "padding-invariant").results
    assert result.outcome == "error" and 'roles={"mask": "keep"}' in result.message


def test_a_branch_for_another_device_is_listed():
    (result,) = compnets.check(plain(lambda x: x.flip(1) if x.is_cuda else x.tanh()), "causal").results
    assert (result.evidence, result.proof.device) == ("proved", "cpu")
    assert any("another device's branch" in each for each in result.not_checked)


def test_a_counter_in_a_cache_ends_the_proof():
    from functools import lru_cache

    counter = lru_cache(lambda: [0])

    def forward(x):
        counter()[0] += 1
        return x.flip(1) if counter()[0] > math.inf else x.tanh()

    assert compnets.check(plain(forward), "causal", effort=0.1).results[0].evidence == "searched"


def test_a_model_that_goes_another_way_when_it_is_traced_is_not_proved():
    def forward(x):
        return x.tanh() if isinstance(x.shape[1], torch.SymInt) else x + following(x) * (x.shape[1] > 900)

    assert compnets.check(plain(forward), "causal", effort=0.1).results[0].evidence != "proved"
