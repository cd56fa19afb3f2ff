"""`depends`: the picture of what each output may read."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import compnets
from compnets._support.files import read_versioned

LENGTH = 9
AXES = {"input": "batch _ time"}
FIXTURE = Path(__file__).parents[2] / "fixtures" / "v1" / "depends.json"
MODEL = """
import compnets, torch
conv = torch.nn.Conv1d(2, 2, 2, dilation=2)
subject = compnets.Subject(conv, example=torch.randn(1, 2, 5), axes={"input": "batch _ time"})
opaque = compnets.Subject(lambda x: torch.from_numpy(x.numpy().cumsum(1)), compnets.features(2, 12))
"""


def dilated(*dilations):
    layers = [[nn.ZeroPad1d((each, 0)), nn.Conv1d(2, 2, 2, dilation=each), nn.Tanh()] for each in dilations]
    return nn.Sequential(*(nn.Sequential(*layer) for layer in layers))


def by_autograd(model, x):
    jacobian = torch.autograd.functional.jacobian(model, x)  # batch, width and time, twice
    return jacobian.abs().sum((0, 1, 3, 4)).gt(0).int().tolist()


@pytest.mark.parametrize(
    "model",
    [dilated(3), dilated(1, 4), nn.Conv1d(2, 2, 2, stride=3), nn.ConvTranspose1d(2, 2, 2, stride=3)],
    ids=["gaps", "stacked", "strided", "upsampled"],
)
def test_it_is_the_pattern_of_the_jacobian(model):
    x = torch.randn(2, 2, LENGTH)
    assert compnets.depends(compnets.Subject(model, example=x, axes=AXES)).reads == by_autograd(model, x)


def test_a_submodule_is_drawn_and_left_without_a_hook():
    model, x = dilated(1, 4, 2), torch.randn(2, 2, LENGTH)
    found = compnets.depends(compnets.Subject(model, example=x, axes=AXES), submodule="1")
    assert found.reads == by_autograd(model[:2], x) != by_autograd(model, x)
    assert not model[1]._forward_hooks


def test_the_mode_and_the_length_are_those_asked_for():
    subject = compnets.Subject(nn.BatchNorm1d(2), example=torch.randn(2, 2, LENGTH), axes=AXES)
    assert compnets.depends(subject, length=2).reads == [[1, 0], [0, 1]]
    assert compnets.depends(subject, length=2, mode="train").reads == [[1, 1], [1, 1]]


def test_a_pooled_output_is_one_row_and_the_example_s_mask_is_kept():
    example = {"x": torch.randn(2, 3), "mask": torch.tensor([[1, 1, 0], [1, 1, 1]])}
    axes = dict.fromkeys(example, "batch time")
    found = compnets.depends(compnets.Subject(lambda x, mask: (x * mask).sum(1), example=example, axes=axes))
    assert found.reads == [[1, 1, 0]] and "mask" in found.assumes[-1]


def test_the_command_writes_a_picture_and_the_stored_format(cli):
    Path("drawn.py").write_text(MODEL)
    assert cli("depends", "drawn.py:subject", "--out", "a.png", "--json", "a.json").status == 0
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads(Path("a.json").read_text()) == read_versioned(FIXTURE, 1, ["reads"])


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["drawn.py:opaque"], 3, "reaches Python, at numpy (drawn.py, line 5)"),
        (["drawn.py:subject", "--length", 2], 2, "does not take a time of 2; it takes 3"),
        (["drawn.py:subject", "--length", 10**6], 2, "the length"),
        (["drawn.py:subject", "--axis", "tiem"], 2, "Did you mean 'time'?"),
        (["drawn.py:subject", "--submodule", "layers"], 2, "unknown module path"),
        (["drawn.py:subject", "--json", "a.png"], 2, "the same file"),
    ],
)
def test_nothing_is_drawn_without_a_bound(cli, arguments, status, message):
    Path("drawn.py").write_text(MODEL)
    ran = cli("depends", *arguments, "--out", "a.png")
    assert ran.status == status and message in ran.text, ran.text
    assert not Path("a.png").exists()
