"""What is proved of the built-in models, for every input and every weight, beside twins that are not."""

import pytest
import torch

import compnets
from compnets.models import CCT, CFormer, SmallGPT

VOCAB = 12


def cct(causal):
    model = CCT(SmallGPT(VOCAB, width=16, layers=1, positions=8), causal=causal)
    model.activate(CCT.components)
    return model


def one_window(model, tokens, state=None):
    assert tokens.shape[1] <= model.window
    return model(tokens) if state is None else model.run(tokens, state).logits


def first_window(causal):
    return compnets.Subject(cct(causal), compnets.tokens(VOCAB), call=one_window)


def later_window(causal):
    """What earlier windows leave is an input here, so the proof is for any text before."""
    model, tokens = cct(causal), torch.randint(VOCAB, (2, 5))
    state = {name.replace(".", "/"): x.detach() for name, x in model.run(tokens).state.items()}
    return compnets.Subject(
        model,
        example={"tokens": tokens, "state": state},
        axes={"tokens": "batch time", "state": "batch ..."},
        call=lambda model, tokens, state: one_window(
            model, tokens, {k.replace("/", "."): x for k, x in state.items()}
        ),
    )


def cformer(version, **adapters):
    return compnets.Subject(
        CFormer(VOCAB, 3, version=version, size="tiny"), compnets.tokens(VOCAB, 13), **adapters
    )


def evidence(subject, law):
    return compnets.check(subject, law, effort=0.1).results[0].evidence


@pytest.mark.cct
@pytest.mark.parametrize(("causal", "expected"), [(True, "proved"), (False, "counterexample")])
@pytest.mark.parametrize("window", [first_window, later_window])
def test_causal_cct_is_proved_causal_with_every_component_on(window, causal, expected):
    assert evidence(window(causal), "causal") == expected


@pytest.mark.cct
def test_its_loop_over_windows_is_proved_at_listed_lengths():
    """Python needs the number of windows, which no proof for every length can give it."""
    assert evidence(compnets.Subject(cct(True), compnets.tokens(VOCAB, max_len=19)), "causal") == "bounded"


@pytest.mark.cformer
@pytest.mark.parametrize("version", ["v1", "v1.5", "v3"])
def test_cformer_is_proved_batch_independent(version):
    without_a_mask = cformer(version, call=lambda model, tokens: model(tokens))
    assert evidence(without_a_mask, "batch-independent") == "proved"


@pytest.mark.cformer
def test_with_its_mask_cformer_is_proved_at_listed_sizes():
    assert evidence(cformer("v3", roles={"mask": "keep"}), "batch-independent") == "bounded"


@pytest.mark.cformer
def test_cformer_centred_over_its_batch_is_not():
    centred = cformer("v3", output=lambda logits: logits - torch.mean(logits, 0))
    assert evidence(centred, "batch-independent") == "counterexample"
