"""What is proved of the built-in models, for every input and every weight, beside twins that are not."""

import pytest
import torch

import compnets
from compnets.models import CCT, CFormer, SmallGPT

VOCAB = 12


def cct(causal):
    model = CCT(SmallGPT(VOCAB, width=16, layers=1, positions=8), causal=causal)
    model.activate(CCT.components)
    return compnets.Subject(model, compnets.tokens(VOCAB, max_len=11))  # two windows


def cformer(version, **adapters):
    return compnets.Subject(
        CFormer(VOCAB, 3, version=version, size="tiny"), compnets.tokens(VOCAB, 13), **adapters
    )


def evidence(subject, law):
    return compnets.check(subject, law, effort=0.1).results[0].evidence


@pytest.mark.cct
@pytest.mark.parametrize(("causal", "expected"), [(True, "proved"), (False, "counterexample")])
def test_causal_cct_is_proved_causal_with_every_component_on(causal, expected):
    assert evidence(cct(causal), "causal") == expected


@pytest.mark.cformer
@pytest.mark.parametrize("version", ["v1", "v1.5", "v3"])
def test_cformer_is_proved_batch_independent(version):
    assert evidence(cformer(version), "batch-independent") == "proved"


@pytest.mark.cformer
def test_cformer_centred_over_its_batch_is_not():
    centred = cformer("v3", output=lambda logits: logits - torch.mean(logits, 0))
    assert evidence(centred, "batch-independent") == "counterexample"
