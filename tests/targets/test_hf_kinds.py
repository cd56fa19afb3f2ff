"""Each kind of `hf:` target gets the laws that apply to it, with no flags, and no others."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import compnets

transformers = pytest.importorskip("transformers")

SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
ALWAYS = {"batch-independent", "deterministic"}
WHISPER = {
    **dict.fromkeys(["encoder_layers", "decoder_layers", "decoder_start_token_id", "eos_token_id"], 1),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2),
    **dict.fromkeys(["d_model", "encoder_ffn_dim", "decoder_ffn_dim", "num_mel_bins"], 8),
    **{"vocab_size": 20, "max_source_positions": 6, "max_target_positions": 16},
    **{"pad_token_id": 0, "bos_token_id": 1, "begin_suppress_tokens": None},
}
WAV2VEC2 = {
    **SMALL,
    **{"conv_dim": [4, 4], "conv_stride": [5, 4], "conv_kernel": [10, 4]},
    **{"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2},
}
KINDS = {
    "T5ForConditionalGeneration": (
        {"vocab_size": 20, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2},
        {"causal", "padding-invariant", "streaming"},
    ),
    "ResNetForImageClassification": ({"embedding_size": 4, "hidden_sizes": [8], "depths": [1]}, set()),
    "ViTForImageClassification": (SMALL | {"image_size": 8, "patch_size": 4}, set()),
    "WhisperForConditionalGeneration": (WHISPER, {"causal", "streaming"}),
    "Wav2Vec2ForCTC": (WAV2VEC2, set()),
}


def tiny(kind):
    model = getattr(transformers, kind)
    torch.manual_seed(0)
    return model(model.config_class(**KINDS[kind][0])).eval()


@pytest.mark.parametrize("kind", KINDS)
def test_it_gets_the_laws_of_its_kind(kind):
    tiny(kind).save_pretrained("model")
    assert set(compnets.load("hf:model").laws) == ALWAYS | KINDS[kind][1]


def test_t5s_decoder_is_causal_and_ignores_source_padding():
    subject = replace(translation(tiny("T5ForConditionalGeneration")), limits={"time": 5, "source": 6})
    compnets.check(subject, ["causal", "padding-invariant"], effort=0.02).raise_for_failure()


@pytest.mark.parametrize("kind", KINDS)
def test_it_passes_the_laws_of_its_kind(cli, kind):
    tiny(kind).save_pretrained("model")
    short = ["--max-len", 12] if "causal" in KINDS[kind][1] else []
    run = cli("check", "hf:model", *short, "--effort", 0.02, "--json", "r.json")
    assert run.status == 0, run.text
    results = json.loads(Path("r.json").read_text())["results"]
    assert {result["law"] for result in results} == ALWAYS | KINDS[kind][1]


def caught(subject, law):
    (result,) = compnets.check(subject, [law]).results
    assert result.outcome == "falsified", result
    assert compnets.replay(result.counterexample.file, subject).outcome == "falsified"
    return result.counterexample


def translation(model):
    ids = torch.randint(20, (2, 6))
    mask = (torch.arange(6) < torch.tensor([[6], [3]])).long()
    return compnets.Subject(
        model,
        example={"input_ids": ids, "attention_mask": mask, "decoder_input_ids": ids[:, :4]},
        axes={
            "input_ids": "batch source",
            "attention_mask": "batch source",
            "decoder_input_ids": "batch time",
            "return.logits": "batch time _",
        },
    )


def test_t5_with_a_decoder_that_reads_ahead():
    model = tiny("T5ForConditionalGeneration")
    model.decoder.block[0].layer[2].register_forward_hook(lambda _, __, y: y + y.mean(1, keepdim=True))
    found = caught(translation(model), "causal")
    assert (found.sizes, found.submodule) == ({"batch": 1, "source": 1, "time": 2}, "decoder.block.0.layer.2")


def test_t5_with_cross_attention_that_reads_padding():
    model = tiny("T5ForConditionalGeneration")
    model.decoder.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"encoder_attention_mask": None}), with_kwargs=True
    )
    found = caught(translation(model), "padding-invariant")
    assert found.sizes == {"batch": 1, "source": 2, "time": 1} and "EncDecAttention" in found.submodule


def test_a_resnet_whose_norm_keeps_no_statistics():
    model = tiny("ResNetForImageClassification")
    model.resnet.embedder.embedder.normalization = torch.nn.BatchNorm2d(4, track_running_stats=False)
    subject = compnets.Subject(model, example={"pixel_values": torch.randn(2, 3, 16, 16)})
    found = caught(subject, "batch-independent")
    assert (found.batch, found.submodule_class) == (2, "BatchNorm2d")


def test_no_kernel_comes_from_the_hub(monkeypatch):
    """transformers turns them on by itself wherever the package `kernels` is installed."""
    from transformers.integrations import hub_kernels

    tiny("ViTForImageClassification").save_pretrained("model")
    subject = compnets.load("hf:model")
    assert not subject.model.use_kernels
    asked = []
    monkeypatch.setattr(type(subject.model), "__init__", lambda *_: asked.append(hub_kernels.get_kernel))
    subject._rebuild()
    assert asked and asked[0] is not hub_kernels.get_kernel
