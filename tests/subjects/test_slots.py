"""Inputs whose entries fill placeholders, on small models of our own and on those of transformers."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

import compnets
from compnets import Subject
from compnets.engine.sandbox.options import Options
from compnets.engine.session import Session
from compnets.subjects.roles import Hints

IMAGE = 19
SLOTS = {"features": ("ids", IMAGE)}


class Fused(nn.Module):
    """Each entry of `features` fills `places` placeholders."""

    def __init__(self, fault=None, places=1):
        super().__init__()
        self.fault, self.places = fault, places
        self.embed, self.project = nn.Embedding(IMAGE, 4), nn.Linear(3, 4)

    def forward(self, ids, features, attention_mask):
        is_image, seen = ids == IMAGE, self.project(features).repeat_interleave(self.places, 0)
        count = (
            is_image.cumsum(1) if self.fault == "counts by row" else is_image.flatten().cumsum(0).view_as(ids)
        )
        if self.fault == "last first":
            ends = is_image.sum(1).cumsum(0)[:, None]
            count = ends - is_image.cumsum(1) + 1
        seen = seen[(count - 1).clamp(0, len(seen) - 1)]
        h = torch.where(is_image[..., None], seen, self.embed(ids.masked_fill(is_image, 0)))
        h = (h * attention_mask[..., None]).cumsum(1).tanh()
        return {"logits": h / ids.shape[1] if self.fault == "counts padding" else h, "images": features * 2}


def example(places=1):
    torch.manual_seed(0)
    ids = torch.randint(IMAGE, (2, 10))
    ids[0, 1:5] = ids[1, 3:7] = IMAGE
    return {"ids": ids, "features": torch.randn(8 // places, 3), "attention_mask": torch.ones_like(ids)}


def fused(fault=None, places=1, **options):
    return Subject(
        Fused(fault, places), example=example(places), limits={"time": 14}, **{"slots": SLOTS} | options
    )


def checked(subject, law):
    (result,) = compnets.check(subject, [law], effort=0.05).results
    if result.counterexample:  # the file knows the slots
        assert compnets.replay(result.counterexample.file, replace(subject, slots={})).outcome == "falsified"
    return result


@pytest.mark.parametrize(
    ("fault", "law", "places"),
    [
        ("counts by row", "batch-independent", 1),
        ("last first", "causal", 1),
        ("last first", "causal", 4),
        ("counts padding", "padding-invariant", 4),
    ],
)
def test_a_fault_is_told_from_its_twin(fault, law, places):
    faulty, sound = checked(fused(fault, places), law), checked(fused(None, places), law)
    assert (faulty.outcome, sound.outcome, sound.evidence) == ("falsified", "passed", "searched"), (
        faulty,
        sound,
    )


@pytest.mark.parametrize("places", [1, 4])
def test_entries_follow_their_placeholders(places):
    with Session(fused(None, places), Options()) as session:
        signature = session.profile(Hints()).signature

    def by_place(values):
        flags = values["ids"] == IMAGE
        laid_out = torch.zeros(*flags.shape, 3)
        laid_out[flags] = values["features"].repeat_interleave(places, 0)
        assert not (flags & (values["attention_mask"] == 0)).any()
        return laid_out

    for seed in range(10):
        x, other = signature.draw({"batch": 4, "time": 20}, seed, padded=True)
        rows = torch.tensor([3, 0, 0])
        assert torch.equal(by_place(signature.take(x, "batch", rows)), by_place(x)[rows])
        assert torch.equal(by_place(x) != by_place(other), by_place(x) != 0)


def test_a_call_without_images_may_fill_its_padding_otherwise():
    def model(ids, features, attention_mask):
        return ids.float().where(attention_mask == 1, len(features))

    subject = Subject(model, example=example(), slots=SLOTS, limits={"time": 14}, axes={"ids": "batch time"})
    result = checked(subject, "batch-independent")
    assert result.outcome == "passed" and "outputs at padded positions" in result.not_checked, result


def test_without_slots_there_is_no_verdict():
    for fault in (None, "counts by row"):
        result = checked(fused(fault, slots={}, axes={"ids": "batch time"}), "batch-independent")
        assert result.outcome == "error" and 'slots={"features": ("ids", 19)}' in result.message


def test_a_model_that_needs_an_image_in_each_row():
    def one_each(ids, features):
        return torch.where((ids == IMAGE)[..., None], features.view(len(ids), 1, 3), ids[..., None]).cumsum(1)

    given = {name: value for name, value in example(4).items() if name in ("ids", "features")}
    result = checked(Subject(one_each, example=given, slots=SLOTS, limits={"time": 14}), "batch-independent")
    assert result.outcome == "passed" and any("unequal shares" in each for each in result.not_checked), result


@pytest.mark.parametrize(
    ("slots", "message"),
    [
        ({"features": ("ids", 500)}, "must hold the placeholder 500"),
        ({"feature": ("ids", IMAGE)}, "Did you mean 'features'"),
        ({"ids": ("features", 1)}, "cannot fill features"),
    ],
)
def test_slots_that_do_not_fit(slots, message):
    assert message in checked(fused(slots=slots), "causal").message
    with pytest.raises(compnets.CompnetsError, match="no such pair"):
        fused(slots={"features": "ids"})


def test_slots_by_flag_and_in_pyproject(cli):
    Path("model.py").write_text(
        f"from {__name__} import fused\nsubject = fused('counts by row', slots={{}})\n"
    )
    assert (
        cli("check", "model.py:subject", "--slot", "features=ids,19", "--law", "batch-independent").status
        == 1
    )
    assert "such as features=input_ids,999" in cli("check", "model.py:subject", "--slot", "features=19").text
    Path("pyproject.toml").write_text(
        '[tool.compnets]\ntargets = ["model.py:subject"]\nlaws = ["batch-independent"]\n'
        'slots = { features = ["ids", 19] }\n'
    )
    assert cli("check").status == 1


TEXT = {"vocab_size": 20, "hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 1}
TEXT |= {"num_attention_heads": 1, "num_key_value_heads": 1, "bos_token_id": 0, "eos_token_id": 1}


def llava():
    transformers = pytest.importorskip("transformers")
    vision = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**vision, image_size=4, patch_size=2),
        text_config=transformers.LlamaConfig(**TEXT),
        image_token_index=IMAGE,
        vision_feature_layer=-1,
    )
    return transformers.LlavaForConditionalGeneration(config)


def qwen():
    transformers = pytest.importorskip("transformers")
    config = transformers.Qwen2VLConfig(
        vision_config={"depth": 1, "embed_dim": 4, "hidden_size": 12, "num_heads": 1, "patch_size": 1},
        text_config=TEXT | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 2, 2]}},
        image_token_id=IMAGE,
        video_token_id=18,
    )
    return transformers.Qwen2VLForConditionalGeneration(config)


def swapping_images(model):
    """Each image gets the features of the one before it."""
    own = model.model.get_image_features

    def rolled(*args, **kwargs):
        found = own(*args, **kwargs)
        found.pooler_output = [*found.pooler_output[1:], found.pooler_output[0]]
        return found

    model.model.get_image_features = rolled


@pytest.mark.parametrize("make", [llava, qwen])
def test_hf_knows_the_slots(make):
    make().save_pretrained("model")
    subject = replace(compnets.load("hf:model"), limits={"time": 12, "batch": 4})
    assert subject.slots == {"pixel_values": ("input_ids", IMAGE)}
    report = compnets.check(subject, compnets.Causal(modes="eval"), effort=0.02)
    assert report.outcome == "passed", report
    swapping_images(subject.model)
    assert compnets.check(subject, "causal", effort=0.02).outcome == "falsified"


def test_a_processors_batch_needs_no_declaration():
    """The two images differ in size."""
    transformers, model = pytest.importorskip("transformers"), qwen()
    ids = torch.tensor([[3, IMAGE, IMAGE, 4, 5, 6], [3, 4, IMAGE, 5, 6, 0]])
    batch = transformers.BatchFeature(
        {
            "input_ids": ids,
            "attention_mask": (ids > 0).long(),
            "mm_token_type_ids": (ids == IMAGE).long(),
            "pixel_values": torch.randn(12, 6),
            "image_grid_thw": torch.tensor([[1, 2, 4], [1, 2, 2]]),
        }
    )
    subject = Subject(model, example=batch, limits={"time": 8, "batch": 4})
    assert checked(subject, "batch-independent").outcome == "passed"
    swapping_images(model)
    assert checked(subject, "batch-independent").outcome == "falsified"
