"""A checkpoint from transformers is loaded whole, or refused."""

import json
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from compnets import CompnetsError
from compnets._support import hub
from compnets.models import CCT

transformers = pytest.importorskip("transformers")


def saved_gpt2(change=lambda state: state, **options):
    config = transformers.GPT2Config(
        vocab_size=256, n_positions=16, n_embd=16, n_layer=2, n_head=2, **options
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    model.save_pretrained("saved")
    state = change(load_file("saved/model.safetensors"))
    save_file(state, "saved/model.safetensors", {"format": "pt"})
    return model


@pytest.mark.parametrize(
    "rename",
    [
        lambda key: f"_orig_mod.{key}",
        lambda key: f"module._orig_mod.{key}",
        lambda key: f"_orig_mod.module.{key}",
        lambda key: key.replace("h.1.", "h.1._orig_mod."),
        lambda key: key.removeprefix("transformer."),
    ],
)
def test_a_wrappers_names_are_loaded_correctly(rename):
    model, x = saved_gpt2(lambda state: {rename(k): v for k, v in state.items()}), torch.arange(9)[None]
    assert torch.equal(hub.model("saved", head=True)(x).logits, model(x).logits)
    assert torch.equal(hub.model("saved", head=False).wte.weight, model.transformer.wte.weight)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda state: {f"student.{k}": v for k, v in state.items()}, "the model has no student."),
        (lambda state: {k: v for k, v in state.items() if "ln_f" not in k}, "it lacks transformer.ln_f.bias"),
        (
            lambda state: state | {"transformer.ln_f.bias": torch.ones(3)},
            "another shape for transformer.ln_f",
        ),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_on_every_route(cli, change, cause):
    saved_gpt2(change)
    for command in ("check hf:saved", "check cct:saved", "perplexity hf:saved --context 8"):
        run = cli(*command.split())
        assert (run.status, cause in run.text) == (2, True), run.text
    with pytest.raises(CompnetsError, match=cause):
        CCT.pretrained("saved")


def test_a_head_that_is_scored_must_be_there():
    saved_gpt2(
        lambda state: {k: v for k, v in state.items() if "lm_head" not in k}, tie_word_embeddings=False
    )
    assert hub.model("saved", head=False)
    with pytest.raises(CompnetsError, match=r"it lacks lm_head\.weight"):
        hub.model("saved", head=True)


def test_layers_that_the_configuration_leaves_out_are_named():
    model = saved_gpt2()
    model.config.n_layer = 1
    model.config.save_pretrained("saved")
    with pytest.warns(UserWarning, match=r"leaves out: transformer\.h\.1"):
        hub.model("saved", head=True)


def test_a_missing_pooler_and_a_spare_head_refuse_nothing(recwarn):
    config = transformers.BertConfig(
        vocab_size=40, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16
    )
    model, x = transformers.BertForMaskedLM(config).eval(), torch.arange(9)[None]
    model.save_pretrained("saved")
    assert torch.equal(hub.model("saved", head=False)(x)[0], model.bert(x)[0])
    assert not [each for each in recwarn if "leaves out" in str(each.message)]


def test_the_hub_is_never_asked_to_convert_pickles(monkeypatch):
    """A repository with a configuration and no safetensors, with every look-up answered here."""
    config, asked, inside = saved_gpt2().config, [], transformers.modeling_utils
    monkeypatch.setattr(inside, "cached_file", lambda *args, **kwargs: None)
    monkeypatch.setattr(inside, "has_file", lambda *args, **kwargs: False)
    monkeypatch.setattr(inside, "is_offline_mode", lambda: False)
    monkeypatch.setattr(inside, "auto_conversion", lambda *args, **kwargs: asked.append(args) or (None,) * 3)
    monkeypatch.setattr(hub, "_settings", lambda place: {})
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)

    def from_pretrained(name, **options):
        return transformers.GPT2LMHeadModel.from_pretrained(
            name, config=config, local_files_only=True, **options
        )

    with pytest.raises(OSError, match="safetensors"):
        from_pretrained("someone/pickles", use_safetensors=True)
    assert len(asked) == 1  # left to itself, it does ask
    with pytest.raises(CompnetsError, match="only safetensors"):
        hub.pretrained(SimpleNamespace(from_pretrained=from_pretrained), "someone/pickles")
    assert len(asked) == 1


@pytest.mark.parametrize(
    ("kind", "options", "longest"),
    [
        ("gpt2", {"n_positions": 24}, 24),
        ("opt", {"max_position_embeddings": 24}, 24),
        ("mpt", {"max_seq_len": 24}, 24),
        ("gemma3", {"text_config": {"max_position_embeddings": 24}}, 24),
        ("mamba", {}, None),
    ],
)
def test_the_context_length_under_any_name(kind, options, longest):
    assert hub.longest_context(transformers.AutoConfig.for_model(kind, **options)) == longest


@pytest.fixture
def fetched(monkeypatch):
    """The kernels that transformers would download and run. None is."""
    kernels, asked = transformers.integrations.hub_kernels, []

    def get_kernel(name, **options):
        asked.append(name)
        raise FileNotFoundError(name)

    monkeypatch.setattr(kernels, "get_kernel", get_kernel)
    monkeypatch.setattr(kernels, "is_kernels_available", lambda *a, **k: True, raising=False)
    monkeypatch.setattr(transformers.modeling_utils, "is_kernels_available", lambda *a, **k: True)
    monkeypatch.setattr(transformers.utils, "is_kernels_available", lambda *a, **k: True)
    return asked


def configured(**settings):
    saved_gpt2()
    file = Path("saved/config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


@pytest.mark.parametrize(
    "settings",
    [
        {"attn_implementation": "someone/kernel"},
        {"attn_implementation": "paged|someone/kernel@main:run"},
        {"attn_implementation": {"": "someone/kernel"}},
        {"_attn_implementation_internal": "someone/kernel"},
        {"text_config": {"attn_implementation": "someone/kernel"}},
        {"experts_implementation": "sonicmoe"},
    ],
)
def test_a_configuration_cannot_name_a_kernel_on_the_hub(cli, fetched, settings):
    configured(**settings)
    for command in ("check hf:saved", "check hf:saved --no-weights", "perplexity cct:saved --context 8"):
        run = cli(*command.split())
        assert (run.status, "not one of transformers' own" in run.text, fetched) == (2, True, []), run.text
    with pytest.raises(CompnetsError, match="not one of transformers' own"):
        hub.model("saved", head=True)


@pytest.mark.parametrize(("named", "used"), [("eager", "eager"), ("flash_attention_2", "sdpa")])
def test_flash_attention_does_not_fall_back_on_the_hub(fetched, named, used):
    configured(attn_implementation=named)
    built = transformers.AutoModel.from_config(hub.configuration("saved"))
    assert (
        built.config._attn_implementation == hub.model("saved", head=True).config._attn_implementation == used
    )
    assert not fetched


def test_a_model_cannot_fetch_a_kernel_as_it_is_built(fetched):
    class Fetching(transformers.GPT2LMHeadModel):
        def __init__(self, config):
            super().__init__(config)
            with suppress(Exception):  # as RWKV does on a card
                transformers.integrations.hub_kernels.get_kernel("someone/kernel")

    saved_gpt2()
    assert hub.pretrained(Fetching, "saved") and not fetched
    configured(quantization_config={"quant_method": "fp8"})
    with pytest.raises(CompnetsError, match="quantized"):
        hub.model("saved", head=True)


def test_a_transformers_that_runs_remote_code_unasked_is_refused(monkeypatch):
    saved_gpt2()
    monkeypatch.setattr(hub.library(), "__version__", "5.2.0")
    with pytest.raises(CompnetsError, match="pip install"):
        hub.configuration("saved")
