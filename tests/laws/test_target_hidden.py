"""Losses whose logits see their answer, beside sound ones of each kind."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import compnets
from compnets import Subject
from compnets.engine.sandbox.options import Options
from compnets.laws.check import applicable_laws

VOCAB = 20
TEXT = torch.randint(2, VOCAB, (2, 9), generator=torch.Generator().manual_seed(0))
LOSSES = {
    "flat": lambda logits, labels: F.cross_entropy(logits.flatten(0, 1), labels.flatten()),
    "module": lambda logits, labels: nn.NLLLoss()(logits.log_softmax(-1).mT, labels),
    "gathered": lambda logits, labels: -logits.log_softmax(-1).gather(-1, labels[..., None]).mean(),
    "soft": lambda logits, labels: F.cross_entropy(logits.mT, F.one_hot(labels, VOCAB).mT.to(logits)),
}
# Of the logits and of the tokens.
SLICES = {
    "next": (slice(-1), slice(1, None)),
    "same": (slice(None), slice(None)),
    "previous": (slice(1, None), slice(-1)),
}


class Tiny(nn.Embedding):
    def __init__(self, loss="flat", against="same", reads_ahead_from=None):
        super().__init__(VOCAB, VOCAB)
        self.loss, self.slices, self.reads_ahead_from = LOSSES[loss], SLICES[against], reads_ahead_from

    def forward(self, ids, labels=None):
        logits = super().forward(ids).cumsum(1)
        if self.reads_ahead_from is not None:
            logits = (
                logits + logits.roll(-1, 1) * (torch.arange(ids.shape[1]) >= self.reads_ahead_from)[:, None]
            )
        labels = ids if labels is None else labels
        return self.loss(logits[:, self.slices[0]], labels[:, self.slices[1]])


def verdict(model, example, *, is_default=True, longest=10, **options):
    subject = Subject(model, example=example, limits={"*": longest}, **options)
    assert ("target-hidden" in applicable_laws(subject, Options())) == is_default
    (result,) = compnets.check(subject, [compnets.TargetHidden(modes="train")], effort=0.02).results
    if result.outcome == "falsified":
        assert compnets.replay(result.counterexample.file, subject).outcome == "falsified"
    return result


@pytest.mark.parametrize("against", SLICES)
@pytest.mark.parametrize("has_labels", [False, True])
def test_the_forward_shifts(against, has_labels):
    result = verdict(Tiny(against=against), (TEXT, TEXT)[: 1 + has_labels])
    assert result.outcome == ("passed" if against == "next" else "falsified"), result


@pytest.mark.parametrize(
    ("against", "loss"),
    [*((each, "flat") for each in SLICES), *(("same", each) for each in LOSSES if each != "flat")],
)
def test_the_loader_shifts(against, loss):
    result = verdict(Tiny(loss), tuple(TEXT[:, each] for each in SLICES[against]))
    assert result.outcome == ("passed" if against == "next" else "falsified"), result
    assert against == "next" or result.counterexample.source == __file__


def test_a_model_that_reads_ahead_only_far_in():
    result = verdict(Tiny(against="next", reads_ahead_from=30), TEXT, longest=64)
    assert result.outcome == "falsified" and "reads ahead" in result.message


@pytest.mark.parametrize(("shift", "outcome"), [(1, "passed"), (0, "falsified")])
def test_one_row_without_a_batch_axis(shift, outcome):
    def step(model, ids, labels):
        return F.cross_entropy(model(ids).cumsum(0), labels)

    example = (TEXT[0, :8], TEXT[0, shift : 8 + shift])
    assert verdict(nn.Embedding(VOCAB, VOCAB), example, call=step).outcome == outcome


def test_a_loss_in_the_call():
    def step(model, ids):
        return F.cross_entropy(model(ids).cumsum(1).mT, ids)

    assert verdict(nn.Embedding(VOCAB, VOCAB), TEXT, call=step).outcome == "falsified"


def test_nothing_to_test_is_no_pass():
    assert verdict(Tiny(), (TEXT, TEXT.flip(0)), is_default=False).outcome == "inconclusive"
    assert "found no cross-entropy" in verdict(nn.Embedding(VOCAB, 3), TEXT, is_default=False).message


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


SIZES = {"vocab_size": VOCAB, "hidden_size": 8, "intermediate_size": 8}
SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize(("labels", "outcome"), [(TEXT, "passed"), (TEXT.roll(1, 1), "falsified")])
def test_llama(transformers, labels, outcome):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, use_cache=False))
    labels = labels.masked_fill(torch.arange(9) < 3, -100)  # the prompt
    assert verdict(model, {"input_ids": TEXT, "labels": labels}).outcome == outcome


@pytest.mark.parametrize("is_corrupted", [False, True])
def test_bert_is_not_accused(transformers, is_corrupted):
    model = transformers.BertForMaskedLM(transformers.BertConfig(**SIZES))
    example = {"input_ids": TEXT, "labels": TEXT}
    if is_corrupted:
        places = torch.arange(9)
        example = {
            "input_ids": TEXT.masked_fill(places == 2, 1),
            "labels": TEXT.masked_fill(places % 2 == 1, -100),
        }
    assert verdict(model, example, is_default=False).outcome == "inconclusive"


@pytest.mark.parametrize(("shift", "outcome"), [(None, "passed"), (0, "falsified")])
def test_bart_is_judged_on_its_decoders_input(transformers, shift, outcome):
    counts = {
        f"{side}_{name}": 1 for side in ("encoder", "decoder") for name in ("layers", "attention_heads")
    }
    config = transformers.BartConfig(
        vocab_size=VOCAB, d_model=8, encoder_ffn_dim=8, decoder_ffn_dim=8, **counts
    )
    example = {"input_ids": TEXT, "labels": TEXT}  # the encoder sees every target
    if shift is not None:
        example["decoder_input_ids"] = TEXT.roll(shift, 1)
    assert verdict(transformers.BartForConditionalGeneration(config), example).outcome == outcome
