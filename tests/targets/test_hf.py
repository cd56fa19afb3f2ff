"""`hf:` targets."""

import json
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")


def save(kind):
    if kind == "gpt2":
        config = transformers.GPT2Config(
            vocab_size=40, n_positions=32, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
        )
        model = transformers.GPT2LMHeadModel(config)
    else:
        config = transformers.BertConfig(
            vocab_size=40, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16
        )
        model = transformers.BertForMaskedLM(config)
    model.save_pretrained(kind)
    return model


def first_result(cli, target, *flags):
    cli("check", target, "--law", "causal", *flags, "--json", "r.json")
    return json.loads(Path("r.json").read_text())["results"][0]


def test_a_causal_model_passes_up_to_its_own_limit(cli):
    save("gpt2")
    result = first_result(cli, "hf:gpt2", "--effort", 0.1)
    assert (result["outcome"], max(result["searched"]["lengths"])) == ("passed", 32)


def test_an_encoder_is_falsified_by_two_tokens(cli):
    save("bert")
    found = first_result(cli, "hf:bert")["counterexample"]
    assert found["length"] == 2
    assert cli("replay", found["file"]).status == 1


def test_pickled_weights_and_remote_code_are_refused(cli):
    model = save("gpt2")
    Path("gpt2/model.safetensors").unlink()
    torch.save(model.state_dict(), "gpt2/pytorch_model.bin")
    assert "only safetensors" in first_result(cli, "hf:gpt2")["message"]

    Path("remote").mkdir()
    Path("remote/config.json").write_text(
        json.dumps({"model_type": "mine", "auto_map": {"AutoConfig": "code.Config"}})
    )
    Path("remote/code.py").write_text("open('ran', 'w')")
    assert first_result(cli, "hf:remote")["outcome"] == "error"
    assert not Path("ran").exists()


def test_the_real_gpt2_and_bert(cli):
    assert first_result(cli, "hf:openai-community/gpt2")["outcome"] == "passed"
    found = first_result(cli, "hf:google-bert/bert-base-uncased")["counterexample"]
    assert found["length"] == 2
    assert cli("replay", found["file"]).status == 1


@pytest.mark.parametrize(("long_factor", "outcome"), [(4.0, "falsified"), (1.0, "passed")])
def test_long_rope_makes_outputs_depend_on_the_amount_of_padding(cli, long_factor, outcome):
    """Phi-3 changes its frequencies once the padded row is past a length that no default search reaches."""
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [long_factor] * 4}
    config = transformers.Phi3Config(
        **{"vocab_size": 40, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1},
        **{"num_attention_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
        original_max_position_embeddings=600,
        max_position_embeddings=2400,
        rope_parameters=rope,
    )
    transformers.Phi3ForCausalLM(config).save_pretrained("phi3")
    cli("check", "hf:phi3", "--law", "padding-invariant", "--effort", 0.1, "--json", "r.json")
    (result,) = json.loads(Path("r.json").read_text())["results"]
    assert result["outcome"] == outcome, result
