"""Cached decoding, under each convention for a cache that transformers' models follow."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import compnets
from compnets.engine.sandbox.options import Options
from compnets.laws.check import applicable_laws


class RunningSum(nn.Linear):
    """Its cache holds how many positions it has seen, and their sum."""

    def __init__(self, *, whole_text, faulty):
        super().__init__(3, 3)
        self.whole_text, self.faulty = whole_text, faulty

    def forward(self, x, cache=None, use_cache=False):
        seen, total = cache or (0, 0)
        new = x[:, seen:] if self.whole_text else x
        sums = super().forward(new).cumsum(1) + total
        carried = sums[:, :1] if self.faulty else sums[:, -1:]
        return SimpleNamespace(sums=sums, cache=(seen + new.shape[1], carried) if use_cache else None)


def result_of(model):
    subject = compnets.Subject(model, compnets.features(3, max_len=16), output=lambda y: y.sums)
    return compnets.check(subject, ["streaming"], effort=0.1).results[0]


@pytest.mark.parametrize("whole_text", [False, True])
@pytest.mark.parametrize(("faulty", "outcome"), [(False, "passed"), (True, "falsified")])
def test_a_model_may_take_the_new_positions_or_the_whole_text(whole_text, faulty, outcome):
    assert result_of(RunningSum(whole_text=whole_text, faulty=faulty)).outcome == outcome


def test_a_model_that_cannot_cache_is_given_its_own_reason():
    class Refusing(nn.Linear):
        def forward(self, x, cache=None, use_cache=False):
            if use_cache:
                raise ValueError("no layer of attention")
            return SimpleNamespace(sums=torch.tanh(super().forward(x)))

    result = result_of(Refusing(3, 3))
    assert result.outcome == "error"
    assert "asked to cache" in result.message and "no layer of attention" in result.message


class Decoder(nn.Module):
    """OpenNMT/OpenNMT-py 2532: the padding mask is applied to the prompt, and not in later steps."""

    def __init__(self, faulty, wrap=lambda y, cache: {"logits": y, "past_key_values": cache}):
        super().__init__()
        self.faulty, self.wrap = faulty, wrap
        self.embed, self.qkv = nn.Embedding(9, 4), nn.Linear(4, 12)

    def forward(self, input_ids, attention_mask, past_key_values=None):
        q, k, v = self.qkv(self.embed(input_ids)).chunk(3, -1)
        if past_key_values is not None:
            k, v = (torch.cat(pair, 1) for pair in zip(past_key_values, (k, v), strict=True))
        behind = torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None] - torch.arange(k.shape[1])
        keep = behind >= 0
        if past_key_values is None or not self.faulty:
            keep = keep & attention_mask.bool()[:, None]
        weights = (q @ k.mT).masked_fill(~keep, -1e9).softmax(-1)  # a padded position attends to all there is
        return self.wrap(weights @ v, (k, v))


def decoding(model, laws="streaming", **options):
    mask = (torch.arange(6) >= torch.tensor([[0], [2]])).long()
    example = {"input_ids": torch.arange(12).view(2, 6) % 9, "attention_mask": mask}
    subject = compnets.Subject(model, example=example, limits={"time": 12}, **options)
    return compnets.check(subject, laws, effort=0.05).results


WRAPS = {
    "dictionary": (lambda y, cache: {"logits": y, "past_key_values": cache}, None),
    "under another name": (lambda y, cache: {"present": cache, "logits": y}, None),
    "tuple": (lambda y, cache: (y, cache), None),
    "amid a tuple": (lambda y, cache: (y, cache, y.tanh()), None),
    "picked": (lambda y, cache: (y, None, cache), lambda returned: returned[0]),
}


@pytest.mark.parametrize(("faulty", "outcome"), [(False, "passed"), (True, "falsified")])
@pytest.mark.parametrize("name", WRAPS)
def test_a_cache_is_found_without_use_cache_and_the_rows_are_padded(name, faulty, outcome):
    wrap, output = WRAPS[name]
    (found,) = decoding(Decoder(faulty, wrap), output=output)
    assert found.outcome == outcome, str(found)
    assert any("padding on the right" in each for each in found.not_checked)


@pytest.mark.parametrize(
    ("wrap", "output", "streams"),
    [(*WRAPS["dictionary"], True), (*WRAPS["picked"], True), (lambda y, _: y, None, False)],
)
def test_a_forward_that_returns_its_cache_gets_the_law_unasked(wrap, output, streams):
    subject = compnets.Subject(
        Decoder(False, wrap),
        example={"input_ids": torch.ones(2, 6).long(), "attention_mask": torch.ones(2, 6).long()},
        limits={"time": 12},
        output=output,
    )
    assert ("streaming" in applicable_laws(subject, Options())) == streams


class Running(nn.Embedding):
    def forward(self, ids, mask=None, total=None):
        steps = super().forward(ids) * (1 if mask is None else mask[..., None])
        return steps.cumsum(1) + (0 if total is None else total)


def carried(y):
    return y, y[:, -1:]


def running(stream, *, masked=True, model=None, **options):
    example = {"ids": torch.arange(12).view(2, 6)}
    if masked:
        example["mask"] = torch.arange(6) >= torch.tensor([[0], [2]])
    subject = compnets.Subject(model or Running(12, 2), example=example, stream=stream, limits={"time": 12})
    return compnets.check(subject, [compnets.Streaming(**options)], effort=0.05).results[0]


@pytest.mark.parametrize(
    ("stream", "masked"),
    [
        (lambda model, x, state, **options: carried(model(x, total=state)), False),
        (lambda model, x, state: carried(model(**x, total=state)), True),
        (lambda model, a, b, h: carried(model(a, b, h)), True),
        (lambda model, mask, ids, h: carried(model(ids, mask, h)), True),
        (lambda model, state, **inputs: carried(model(**inputs, total=state)), True),
    ],
    ids=["one input", "the dictionary", "in order", "by name", "keywords"],
)
def test_an_adapter_may_name_its_arguments_as_it_likes(stream, masked):
    found = running(stream, masked=masked)
    assert found.outcome == "passed", str(found)


def test_a_stream_that_forgets_the_mask_is_falsified():
    assert running(lambda model, ids, mask, state: carried(model(ids, None, state))).outcome == "falsified"


def test_a_stream_may_refuse_a_piece_that_is_all_padding():
    def stream(model, ids, mask, state):
        assert mask.any(1).all()
        return carried(model(ids, mask, state))

    found = running(stream)
    assert found.outcome == "passed" and any("all padding" in each for each in found.not_checked), str(found)


def test_an_output_along_time_that_the_stream_lacks_is_no_pass():
    class Two(Running):
        def forward(self, ids, total=None):
            sums = super().forward(ids, None, total)
            return {"ahead": sums.flip(1), "sums": sums, "last": sums[:, -1]}

    found = running(lambda model, x, state: carried(model(x, state)["sums"]), masked=False, model=Two(12, 2))
    assert found.outcome == "inconclusive" and "return.ahead" in found.message, str(found)
    assert any("return.last" in each for each in found.not_checked)


def test_what_is_turned_off_is_listed():
    found = running(
        lambda model, x, h: carried(model(x, total=h)), masked=False, state=False, gradients=False
    )
    assert {"the final state", "gradients"} <= set(found.not_checked)
