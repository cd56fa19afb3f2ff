"""What each version of C-Former keeps, and what it is caught breaking."""

from dataclasses import replace

import pytest
import torch

import compnets
from compnets.models import CFormer, TransformerClassifier

pytestmark = pytest.mark.cformer


def short(name):
    subject = compnets.load(name)
    return replace(subject, inputs=replace(subject.inputs, max_len=48))


@compnets.parametrize_with_laws(short("cformer-orthogonal"), effort=0.1)
def test_the_orthogonal_variant_keeps_every_law(case):
    case.run()


@compnets.parametrize_with_laws(
    short("cformer-v3"),
    [
        "channels-alive",
        "channels-separate",
        "orientation-independent",
        "padding-invariant",
        "device-agnostic",
    ],
    effort=0.1,
)
def test_v3(case):
    case.run()


@pytest.mark.parametrize(
    ("name", "law", "channels"),
    [
        ("cformer-v1", "channels-alive", {"cycle"}),
        ("cformer-v1", "channels-separate", {"gradient", "cycle", "boundary"}),
        ("cformer-v1.5", "orientation-independent", set()),
        ("cformer-v3", "channels-orthogonal", {"gradient", "cycle", "boundary"}),
    ],
)
def test_the_papers_faults_are_named(name, law, channels):
    (result,) = compnets.check(short(name), law).results
    assert result.outcome == "falsified"
    assert {path.split(".")[-1] for path in result.counterexample.channels} == channels
    assert "gradient (layers.0.gradient) and cycle (layers.0.cycle) are not orthogonal" not in result.message


def test_free_cycle_coefficients_break_the_tiles_symmetry():
    free = replace(short("cformer-orthogonal"), model=lambda: CFormer(16, 10, size="tiny", positions=False))
    assert compnets.check(free, "equivariant").outcome == "falsified"


def test_v3_without_its_three_changes_is_v1():
    v3, v1 = (CFormer(16, 10, version=version, size="tiny") for version in ("v3", "v1"))
    v1.load_state_dict(v3.state_dict(), strict=False)
    v3.tiling.forward = v3.tiling.single
    for layer in v3.layers:
        layer.inject, layer.project.forward = None, layer.project.shared
    x = torch.randint(16, (3, 20))
    torch.testing.assert_close(v3(x), v1(x))


@pytest.mark.parametrize("size", ["tiny", "xs", "s"])
def test_the_baseline_is_matched(size):
    def count(model):
        return sum(p.numel() for p in model.parameters())

    wanted = count(CFormer(16, 10, size=size))
    assert count(TransformerClassifier(16, 10, parameters=wanted)) == pytest.approx(wanted, rel=0.01)
