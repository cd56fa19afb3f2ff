"""The ready transforms, and what a transform may do wrong that is no fault of the model."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn

import compnets
from compnets import Equivalent


def small(dropout=0.1):
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Dropout(dropout), nn.Linear(16, 4))


def result(law, model=small, **options):
    subject = compnets.Subject(model, example=torch.randn(3, 5, 8), axes={"0": "batch time _"})
    return compnets.check(subject, [law], **{"effort": 0.2} | options).results[0]


def tiny_llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=30, max_position_embeddings=64, **sizes)
    return transformers.LlamaForCausalLM(config)


@pytest.mark.parametrize(
    ("law", "parts"),
    [
        (Equivalent(copy.deepcopy), ["passed", "passed", "passed"]),
        ("equivalent=checkpoint", ["passed", "passed", "passed"]),
        ("equivalent=trace", ["passed", "not checked", "passed"]),
        (Equivalent(lambda model: model.eval()), ["passed", "not checked", "passed"]),
        (Equivalent(lambda model: model.double()), ["passed", "passed", "passed"]),
        ("equivalent=half,tolerance=0.02", ["passed", "not checked", "not checked"]),
        ("equivalent=int8,tolerance=0.5", ["passed", "not checked", "not checked"]),
        ("equivalent=bfloat16,tolerance=0.0001", ["falsified", "not checked", "not checked"]),
        ("equivalent=onnx", ["passed", "not checked", "not checked"]),
        ("equivalent=compile", ["passed", "passed", "passed"]),
    ],
)
def test_what_each_transform_checks(law, parts):
    found = result(law)
    assert list(found.parts.values()) == parts, str(found)


@pytest.mark.parametrize("transform", ["compile", lambda model: torch.compile(model, backend="eager")])
def test_what_differs_only_when_compiled_is_caught_in_train_mode(transform):
    class Differs(nn.Dropout):
        def forward(self, x):
            return super().forward(x) * (2 if self.training and torch.compiler.is_compiling() else 1)

    found = result(Equivalent(transform), lambda: nn.Sequential(nn.Linear(8, 4), Differs(0.1)))
    assert (found.outcome, found.parts["eval"]) == ("falsified", "passed"), str(found)


def test_a_transform_is_applied_a_few_times_and_tried_on_many_inputs():
    def counted(model):
        with Path("applied").open("a") as file:  # it runs in another process
            file.write("x")
        return model

    found = result(Equivalent(counted), effort=1)
    applied = len(Path("applied").read_text())
    assert applied <= 10 < 3 * applied < found.searched["cases"]


def test_the_transform_cannot_harm_the_model():
    model = small()
    before = copy.deepcopy(model.state_dict())
    assert result(
        Equivalent(lambda m: m.apply(lambda part: part.requires_grad_(False)).half(), tolerance=0.1), model
    )
    torch.testing.assert_close(model.state_dict(), before)
    assert all(parameter.requires_grad for parameter in model.parameters())


def broken(model):
    raise ValueError("no kernel")


def only_one_shape(model):
    return lambda x: model(x.view(3, 5, 8))


@pytest.mark.parametrize(
    ("law", "says"),
    [
        (Equivalent(broken), "the transform broken raised: ValueError: no kernel"),
        (Equivalent(only_one_shape), "the result of the transform only_one_shape raised on"),
        (Equivalent(lambda model: None), "must return a model"),
        (Equivalent(lambda model: model.half()), "tolerance="),
        (Equivalent("merge"), "no merge_and_unload"),
        (Equivalent(compnets.Port(lambda: nn.Linear(8, 4))), "gives no weight to weight, bias"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_transform_that_fails_is_an_error_that_names_it(law, says):
    found = result(law)
    assert found.outcome == "error" and says in found.message, str(found)


@pytest.mark.parametrize(
    ("law", "says"),
    [
        ("equivalent=exprot", "Did you mean 'export'"),
        ("equivalent=half", "tolerance="),
        ("equivalent=half,tol=1", "tolerance"),
    ],
)
def test_a_law_that_is_written_wrongly_is_refused(cli, law, says):
    run = cli("check", "cct-tiny", "--law", law)
    assert run.status == 2 and says in run.text


def test_a_length_that_export_fixes_is_no_pass():
    class Branches(nn.Module):
        def forward(self, x):
            return x.sin() if x.shape[1] > 40 else x.cos()

    found = result("equivalent=export", Branches)
    assert found.outcome == "error" and "export" in found.message


def test_a_transform_in_a_file_is_replayed_by_the_command(cli, tmp_path):
    (tmp_path / "ship.py").write_text(
        "import torch\nnet = torch.nn.Linear(4, 4)\nslip = lambda m: lambda x: m(x) + 1e-3\n"
    )
    run = cli("check", "ship.py:net", "--features", 4, "--law", "equivalent=ship.py:slip")
    assert run.status == 1
    assert cli("replay", run.out.split()[-1]).status == 1


@pytest.mark.parametrize("law", ["equivalent=attention", "equivalent=checkpoint", "round-trip", "gradients"])
def test_a_model_of_transformers_passes(cli, tmp_path, law):
    tiny_llama().save_pretrained(tmp_path / "llama")
    run = cli("check", "hf:llama", "--law", law, "--max-len", 20, "--effort", 0.1)
    assert run.status == 0, run.text


@pytest.mark.parametrize("spoiled", [False, True])
def test_the_merge_of_peft(spoiled):
    import peft

    def with_lora():
        config = peft.LoraConfig(r=2, lora_alpha=8, lora_dropout=0.1, target_modules=["q_proj", "v_proj"])
        return peft.get_peft_model(tiny_llama(), config)

    def unscaled(model):
        model.base_model.model.model.layers[0].self_attn.v_proj.scaling["default"] = 1.0
        return model.merge_and_unload()

    subject = compnets.Subject(
        with_lora, example={"input_ids": torch.randint(30, (2, 7))}, output=lambda y: y.logits
    )
    (found,) = compnets.check(subject, [Equivalent(unscaled if spoiled else "merge")], effort=0.2).results
    assert found.outcome == ("falsified" if spoiled else "passed"), str(found)
    assert not spoiled or found.counterexample.submodule.endswith("v_proj"), str(found)
