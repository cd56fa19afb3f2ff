"""What each version of C-Former keeps at any weights and on any input, and what it is caught breaking."""

from dataclasses import replace

import networkx as nx
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import compnets
from compnets.models import CFormer, TransformerClassifier
from compnets.strategies import flows

pytestmark = pytest.mark.cformer

VOCAB, PAD = 16, 0
few = settings(max_examples=10)


def tile():
    """The double ring, with its edges in the model's order and direction."""
    incidence = CFormer(2, 2, size="tiny").layers[0].incidence
    return list(zip(incidence.argmin(1).tolist(), incidence.argmax(1).tolist(), strict=True))


EDGES = tile()
TILE = nx.DiGraph(EDGES)
IN_MODEL_ORDER = [list(TILE.edges).index(edge) for edge in EDGES]


@st.composite
def models(draw, **fixed):
    """Any configuration that `fixed` allows, at its initial weights or far from them."""
    choices = {
        "version": st.sampled_from(["v3", "v1.5", "v1"]),
        "split": st.sampled_from(["paper", "orthogonal", "random"]),
        "positions": st.booleans(),
        "tile_mlp": st.booleans(),
    }
    options = {name: draw(choice) for name, choice in choices.items() if name not in fixed} | fixed
    torch.manual_seed(draw(st.integers(0, 2**32)))
    model, spread = CFormer(VOCAB, 3, size="tiny", pad=PAD, **options), draw(st.sampled_from([0.1, 0.0]))
    for weight in model.requires_grad_(False).parameters():
        weight += spread * torch.randn_like(weight)
    return model.double().eval()


@st.composite
def inputs(draw, whole_tiles=False, most_tiles=5):
    length = 6 * draw(st.integers(1, most_tiles)) - (0 if whole_tiles else draw(st.integers(0, 5)))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**32)))
    return torch.randint(1, VOCAB, (draw(st.integers(1, 3)), length), generator=generator)


def channels(model, x):
    """Each channel's [edges, B, tiles, features] flow in the last layer."""
    heard = {}
    hooks = [
        model.layers[-1]
        .get_submodule(name)
        .register_forward_hook(lambda _, __, out, n=name: heard.update({n: out}))
        for name in model.channels
    ]
    model(x)
    for hook in hooks:
        hook.remove()
    return heard


def same(first, second):
    """The frozen matrices are stored in float32."""
    assert_close(first, second, atol=1e-4, rtol=1e-4)


@few
@given(models(), inputs(), st.integers(1, 13))
def test_padding_and_other_rows_change_nothing(model, x, spare):
    same(model(torch.nn.functional.pad(x, (0, spare), value=PAD))[:1], model(x[:1]))


def splits_flows_as_networkx_does(model, gradient, cycle):
    layer = model.layers[0]
    gradient, cycle = (torch.from_numpy(flow[IN_MODEL_ORDER]).view(-1, 1, 1, 1) for flow in (gradient, cycle))
    same(layer.gradient(gradient + cycle), gradient)
    same(layer.cycle(gradient + cycle), cycle)


@few
@given(models(split="paper"), flows(TILE, "gradient"), flows(TILE, "cycle"))
def test_the_projectors_split_flows_as_networkx_does(model, gradient, cycle):
    splits_flows_as_networkx_does(model, gradient, cycle)


def test_projectors_in_a_random_basis_do_not(refuted):
    refuted(
        splits_flows_as_networkx_does, models(split="random"), flows(TILE, "gradient"), flows(TILE, "cycle")
    )


@few
@given(models(version="v3", split="paper"), st.integers(1, 6))
def test_a_chain_of_tiles_has_the_papers_number_of_cycles(model, tiles):
    """The links between tiles are read off the exchange's Jacobian."""
    exchange, present = model.layers[0].exchange, torch.ones(1, tiles, 1)
    hears = torch.autograd.functional.jacobian(
        lambda outer: exchange(outer.expand(6, 1, tiles, 32), present)[:, 0, :, 0], torch.ones(6, 1, tiles, 1)
    )[:, :, :, 0, :, 0]
    chain = nx.Graph([((u, t), (v, t)) for u, v in EDGES for t in range(tiles)])
    chain.add_edges_from(((7 + u, s), (7 + v, t)) for u, s, v, t in hears.nonzero().tolist())
    assert len(nx.cycle_basis(chain)) == 13 * tiles - 1


def cycle_channel_is_alive(model, x):
    heard = channels(model, x)
    assert heard["cycle"].square().sum() > 1e-10 * heard["gradient"].square().sum()


@few
@given(models(version="v3", split="paper"), inputs())
def test_v3s_cycle_channel_is_alive_and_has_no_divergence(model, x):
    cycle_channel_is_alive(model, x)
    divergence = model.layers[0].incidence.T @ channels(model, x)["cycle"].flatten(1)
    same(divergence, torch.zeros_like(divergence))


@few
@given(models(version="v1", split="paper"), inputs())
def test_v1s_is_dead_at_every_weight(model, x):
    with pytest.raises(AssertionError):
        cycle_channel_is_alive(model, x)


def ignores_orientation(model, x, edges):
    with model.turned(edges):
        turned = model(x)
    same(turned, model(x))


turnings = st.sets(st.integers(0, len(EDGES) - 1), min_size=1)


@few
@given(models(version="v3") | models(version="v1"), inputs(), turnings)
def test_the_way_that_edges_are_drawn_changes_nothing(model, x, edges):
    ignores_orientation(model, x, edges)


def test_it_changes_the_symmetric_product_of_v15(refuted):
    refuted(ignores_orientation, models(version="v1.5"), inputs(), turnings)


def ignores_the_symmetries_of_a_tile(model, x, turn, mirrored):
    moved = x.unflatten(1, (-1, 6)).roll(turn, dims=2)
    same(model((moved.flip(2) if mirrored else moved).flatten(1)), model(x))


symmetries = (inputs(whole_tiles=True), st.integers(0, 5), st.booleans())


@few
@given(models(version="v3", split="orthogonal", positions=False), *symmetries)
def test_the_orthogonal_variant_is_invariant_under_d6(model, x, turn, mirrored):
    ignores_the_symmetries_of_a_tile(model, x, turn, mirrored)


@few
@given(models(version="v1", split="paper", positions=False), inputs(whole_tiles=True, most_tiles=1))
def test_v1_cannot_tell_which_way_a_ring_winds(model, x):
    ignores_the_symmetries_of_a_tile(model, x, 0, mirrored=True)


def test_free_cycle_coefficients_break_that_symmetry(refuted):
    refuted(
        ignores_the_symmetries_of_a_tile, models(version="v3", split="paper", positions=False), *symmetries
    )


def has_only_its_channels(model, x):
    """With the channels and the links between tiles silenced, a layer's force ignores the nodes."""
    layer, state = model.layers[0], torch.randn(13, len(x), 1, 32).double()
    for name in model.channels:
        layer.get_submodule(name).matrix.zero_()
    same(layer(state, torch.ones(len(x), 1, 1)), layer(state.roll(1, dims=-1), torch.ones(len(x), 1, 1)))


@few
@given(models(tile_mlp=False), inputs())
def test_the_papers_layer_has_no_way_round_its_channels(model, x):
    has_only_its_channels(model, x)
    assert not any(isinstance(part, torch.nn.LayerNorm) for part in model.modules())


def test_the_default_layer_has_one(refuted):
    refuted(has_only_its_channels, models(tile_mlp=True), inputs())


@few
@given(st.data(), st.booleans(), inputs())
def test_v3_without_its_three_changes_is_v1(data, tile_mlp, x):
    options = {"split": "paper", "positions": True, "tile_mlp": tile_mlp}
    v3, v1 = (data.draw(models(version=version, **options)) for version in ("v3", "v1"))
    v1.load_state_dict(v3.state_dict(), strict=False)
    v3.tiling.forward = v3.tiling.single
    for layer in v3.layers:
        layer.inject, layer.project.forward = None, layer.project.shared
    same(v3(x), v1(x))


def short(name):
    subject = compnets.load(name)
    return replace(subject, inputs=replace(subject.inputs, max_len=14))


@compnets.parametrize_with_laws(short("cformer-orthogonal"), effort=0.1)
def test_the_orthogonal_variant_keeps_every_law(case):
    case.run()


@compnets.parametrize_with_laws(
    short("cformer-v3"), ["channels-alive", "channels-separate", "device-agnostic"], effort=0.1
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
    (result,) = compnets.check(short(name), law, effort=0.1).results
    assert result.outcome == "falsified"
    assert {path.split(".")[-1] for path in result.counterexample.channels} == channels
    assert "gradient (layers.0.gradient) and cycle (layers.0.cycle) are not orthogonal" not in result.message


@few
@given(st.integers(15_000, 2_500_000), st.integers(4, 30), st.integers(2, 10))
def test_the_baseline_has_the_parameters_that_it_is_asked_for(wanted, vocab, classes):
    with torch.device("meta"):
        model = TransformerClassifier(vocab, classes, parameters=wanted)
    assert np.isclose(sum(p.numel() for p in model.parameters()), wanted, rtol=0.01)
