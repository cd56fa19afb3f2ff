"""Proofs as `check` makes and reports them."""

import json
from functools import partial

import pytest
import torch
from torch import nn

import compnets
from compnets.laws.choice import as_law
from compnets.models import SmallGPT
from tests import example_zoo, zoo
from tests.engine.concrete.attempts import proofs

PAIRS = {name: pair for name, pair in (zoo.PAIRS | example_zoo.PAIRS).items() if as_law(pair.law)._provable}
# These read no forbidden value: a row's place, the amount of padding or a count of nodes changes the output.
BEYOND_READS = ("PositionByRow", "LeftPaddedPositions", "MeanOverAllNodes", "ScaledByLength")


@pytest.mark.parametrize("name", PAIRS)
def test_no_faulty_model_is_proved(name):
    subject, law = PAIRS[name].subject(faulty=True), PAIRS[name].law
    if name in BEYOND_READS:
        assert not any(proof and proof.every_size for proof in proofs(subject, law).values())
    else:
        assert not any(proofs(subject, law).values())


@pytest.mark.parametrize(
    "name",
    ["DroppedMask", "Image", "CrossAttentionMask", "PackedConvolution", "GraphPooling", "WindowTooWide"],
)
def test_each_law_proves_a_twin(name):
    report = compnets.check(
        PAIRS[name].subject(faulty=False), [PAIRS[name].law], effort=0.1, require_proof="bounded"
    )
    (result,) = json.loads(json.dumps(report.to_dict()))["results"]
    assert (result["outcome"], result["evidence"]) == (
        "passed",
        "bounded" if "Graph" in name else "proved",
    ), report
    assert result["proof"]["shapes"] and result["searched"]["cases"]


def test_a_proof_can_be_required():
    subject = compnets.Subject(lambda x: torch.from_numpy(x.numpy().cumsum(1)), compnets.features(2, 12))
    (result,) = compnets.check(subject, "causal", effort=0.1, require_proof=True).results
    assert (result.outcome, result.evidence, result.proof) == ("inconclusive", None, None)
    assert "reaches Python, at numpy (test_proof.py, line" in str(result)


@pytest.mark.parametrize(
    "forward",
    [
        lambda x: torch.zeros_like(x),
        lambda x: x * torch.nan,
        lambda x: x + 0 * x.flip(1).log(),
        lambda x: x.detach() - x,
    ],
    ids=["constant", "NaN", "NaN through a zero", "cancelled"],
)
def test_what_reads_nothing_forbidden_may_still_be_no_pass(forward):
    (result,) = compnets.check(compnets.Subject(forward, compnets.features(3, 12)), "causal").results
    assert (result.outcome, result.evidence) == ("inconclusive", None)


def test_a_token_that_makes_a_masked_value_infinite_is_no_pass():
    def forward(ids):
        return torch.ones(ids.shape[1], ids.shape[1]).tril() @ (1 / (ids - 20_202))[..., None]

    subject = compnets.Subject(forward, compnets.tokens(50_000, 12))
    assert compnets.check(subject, "causal", effort=0.1).outcome == "inconclusive"


def test_a_bounded_proof_goes_to_the_limit_that_the_model_names():
    model = partial(SmallGPT, 11, width=16, positions=700)
    subject = compnets.Subject(model, compnets.tokens(11), output=lambda y: y[: len(y)])
    assert {"batch": 1, "time": 700} in proofs(subject, "causal", effort=0.1)["causal"].shapes


@pytest.mark.parametrize(("padding", "outcome"), [((2, 0), "passed"), ((1, 1), "inconclusive")])
def test_a_model_without_weights_is_proved_or_gets_no_verdict(padding, outcome):
    model = nn.Sequential(nn.ZeroPad1d(padding), nn.Conv1d(2, 2, 3, device="meta"))
    subject = compnets.Subject(model, example=torch.randn(2, 2, 7), axes={"input": "batch _ time"})
    causal, live = compnets.check(subject, ["causal", "live"]).results
    assert (causal.outcome, live.outcome) == (outcome, "inconclusive")
    assert model[1].weight.is_meta


def test_an_architecture_is_proved_from_its_configuration(cli):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaConfig(**sizes, max_position_embeddings=600).save_pretrained("llama")
    transformers.BertConfig(**sizes).save_pretrained("bert")
    proved = cli("check", "hf:llama", "--no-weights", "--law", "causal")
    assert proved.status == 0 and "size and mask" in proved.out
    refused = cli("check", "hf:bert", "--no-weights", "--law", "causal")
    assert refused.status == 3 and "may read what it must not" in refused.text
    assert "takes hf:ID or hf:FOLDER" in cli("check", "model.py:net", "--no-weights").text
