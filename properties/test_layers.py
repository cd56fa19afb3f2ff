"""The papers' parts as layers in someone else's network: a small host with an embedding and a head."""

from functools import partial

import networkx as nx
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import compnets
from compnets import CompnetsError, strategies
from compnets.algebra import Group, Hodge
from compnets.models import CFormerLayer, GTFull, HodgeSplit, StateTracker, TransportAttention

WIDTH, VOCAB = 8, 5
HOUSE = [(0, 1), (1, 2), (2, 3), (3, 0), (2, 4), (4, 3)]
LAYERS = {
    "GTFull": (partial(GTFull, WIDTH), pytest.mark.cct),
    "StateTracker": (partial(StateTracker, WIDTH, states=6, moves=3, size=4), pytest.mark.tracker),
    "hard StateTracker": (
        partial(StateTracker, WIDTH, states=6, moves=3, size=4, hard=True),
        pytest.mark.tracker,
    ),
    "causal attention": (partial(TransportAttention, WIDTH, 2, causal=True), pytest.mark.loops),
    "attention": (partial(TransportAttention, WIDTH, 2), pytest.mark.loops),
    "CFormerLayer": (partial(CFormerLayer, WIDTH, HOUSE, boundary=[0, 1, 4]), pytest.mark.cformer),
    "HodgeSplit": (partial(HodgeSplit, HOUSE, "harmonic", triangles="all"), pytest.mark.cformer),
}
CAUSAL = ["GTFull", "StateTracker", "hard StateTracker", "causal attention"]

few = settings(max_examples=10)
seeds = st.integers(0, 2**32)


def layers(*names):
    return pytest.mark.parametrize("name", [pytest.param(n, marks=LAYERS[n][1]) for n in names or LAYERS])


class Host(nn.Module):
    """It has no position codes, so equal tokens give equal states, and the layer must break those ties."""

    def __init__(self, make):
        super().__init__()
        self.embed, self.layer, self.head = nn.Embedding(VOCAB, WIDTH), make(), nn.Linear(WIDTH, VOCAB)

    def forward(self, input_ids, attention_mask=None):
        return self.head(self.layer(self.embed(input_ids), mask=attention_mask))


def awake(name, seed):
    torch.manual_seed(seed)
    layer = LAYERS[name][0]().double()
    for parameter in layer.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return layer


def outcome(make, law, **lengths):
    subject = compnets.Subject(partial(Host, make), compnets.tokens(VOCAB, **lengths or {"max_len": 14}))
    (result,) = compnets.check(subject, [law], effort=0.1).results
    return result.outcome


@layers()
@pytest.mark.parametrize("law", ["batch-independent", "device-agnostic"])
def test_a_host_keeps_its_rows_apart_on_any_device(name, law):
    lengths = {"min_len": len(HOUSE), "max_len": len(HOUSE)} if name == "HodgeSplit" else {}
    assert outcome(LAYERS[name][0], law, **lengths) == "passed"


@layers(*CAUSAL)
def test_a_causal_layer_keeps_its_host_causal(name):
    assert outcome(LAYERS[name][0], "causal") == "passed"


@pytest.mark.cct
@pytest.mark.parametrize("make", [partial(GTFull, WIDTH, causal=False), LAYERS["attention"][0]])
def test_the_others_are_caught(make, tmp_path, monkeypatch):
    monkeypatch.setenv("COMPNETS_HOME", str(tmp_path))
    assert outcome(make, "causal") == "falsified"


@layers(*CAUSAL, "attention", "CFormerLayer")
def test_a_host_ignores_its_padding(name):
    assert outcome(LAYERS[name][0], "padding-invariant") == "passed"


def ignores_padding_anywhere(layer, seed):
    """Rows repeat a few states, so there are ties, and the padding holds NaN."""
    torch.manual_seed(seed)
    hidden, mask = torch.randn(3, WIDTH).double()[torch.randint(3, (2, 20))], torch.rand(2, 20) < 0.7
    mask[1] = False
    padded = hidden.masked_fill(~mask[..., None], torch.nan).requires_grad_()
    output = layer(padded, mask=mask)[mask]
    assert_close(output, layer(hidden[:1, mask[0]])[0])
    gradients = torch.autograd.grad(output.sum(), [padded, *layer.parameters()], allow_unused=True)
    assert all(each is None or each.isfinite().all() for each in gradients)


@layers(*CAUSAL, "attention")
@few
@given(seed=seeds)
def test_padding_may_be_anywhere_and_hold_anything(name, seed):
    ignores_padding_anywhere(awake(name, seed), seed)


@pytest.mark.cformer
def test_a_layer_whose_positions_choose_their_nodes_needs_its_padding_last(refuted):
    refuted(ignores_padding_anywhere, st.just(awake("CFormerLayer", 0)), seeds)


@layers(*(name for name in LAYERS if name != "hard StateTracker"))
def test_the_gradients_are_the_numerical_ones_and_reach_every_parameter(name):
    layer, hidden = awake(name, 0), torch.randn(2, len(HOUSE), WIDTH).double().requires_grad_()
    masked = partial(layer, mask=torch.arange(len(HOUSE)) < torch.tensor([[6], [5]]))
    assert torch.autograd.gradcheck(masked, hidden, fast_mode=True)
    masked(hidden).square().sum().backward()
    assert all(parameter.grad.any() for parameter in layer.parameters())


@layers()
def test_a_layer_runs_in_half_precision_and_from_its_state_dict(name):
    layer, hidden = awake(name, 0).float(), torch.randn(2, len(HOUSE), WIDTH)
    twin = LAYERS[name][0]()
    twin.load_state_dict(layer.state_dict())
    assert torch.equal(twin(hidden), layer(hidden))
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(hidden).isfinite().all()
    output = layer.bfloat16()(hidden.bfloat16())
    assert output.dtype == torch.bfloat16 and output.isfinite().all()


@layers()
def test_a_wrong_shape_is_named(name):
    with pytest.raises(CompnetsError, match=r"\[batch, "):
        LAYERS[name][0]()(torch.randn(len(HOUSE), WIDTH))
    with pytest.raises(CompnetsError, match="the mask must be"):
        LAYERS[name][0]()(torch.randn(2, len(HOUSE), WIDTH), mask=torch.ones(2, 3))


@pytest.mark.cct
@few
@given(seed=seeds)
def test_gt_full_starts_as_the_identity_and_is_ccts_own_component(seed):
    torch.manual_seed(seed)
    model = compnets.models.CCT(compnets.models.SmallGPT(12, width=16, layers=1)).double()
    layer, component, hidden = GTFull(16).double(), model.layers[0].geometry, torch.randn(2, 11, 16).double()
    assert torch.equal(layer(hidden), hidden)
    nn.init.normal_(component.readout.weight)
    layer.load_state_dict(component.state_dict())
    heard = []
    component.register_forward_hook(lambda _, args, output: heard.extend([args[0], output]))
    model(torch.randint(12, (2, 11)))
    assert_close(layer(heard[0]), heard[1])


@pytest.mark.tracker
@few
@given(seed=seeds, cut=st.integers(1, 11), hard=st.booleans())
def test_the_tracker_streams_and_its_moves_stay_orthogonal(seed, cut, hard):
    layer, hidden = awake("StateTracker", seed), torch.randn(2, 12, WIDTH).double()
    layer.hard = hard
    first, state = layer.stream(hidden[:, :cut])
    assert_close(torch.cat([first, layer.stream(hidden[:, cut:], state)[0]], dim=1), layer(hidden))
    assert_close(
        layer.rotations() @ layer.rotations().mT, torch.eye(4).double().expand(3, 4, 4), atol=1e-5, rtol=0
    )


@pytest.mark.tracker
def test_a_host_learns_a_group_from_short_words_and_only_the_hard_tracker_keeps_it():
    def words(length):
        tokens = torch.randint(2, (32, length))
        return tokens, torch.from_numpy(Group("S3").prefix_products(tokens.numpy())).long()

    torch.manual_seed(0)
    host = nn.Sequential(nn.Embedding(2, 32), StateTracker(32, states=12), nn.Linear(32, 6))
    optimizer = torch.optim.AdamW(host.parameters(), 0.02)
    for tokens, labels in (words(8) for _ in range(200)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(host(tokens).mT, labels).backward()
        optimizer.step()
    (tokens, labels), right = words(500), {}
    for host[1].hard in (False, True):
        right[host[1].hard] = float((host(tokens).argmax(-1) == labels).double().mean())
    assert right[True] == 1 and right[False] < 0.9


@st.composite
def masked_graphs(draw):
    graph = draw(strategies.graphs(max_nodes=12, max_edges=30, multi=False, weighted=True))
    edges = list(graph.edges())
    weights = np.array([weight for *_, weight in graph.edges(data="weight")], np.float32).astype(float)
    torch.manual_seed(draw(seeds))
    mask = torch.rand(3, len(edges)) < torch.tensor([[1.1], [0.8], [0.5]])
    return edges, weights, [edges[0][0], edges[-1][1]], torch.randn(3, len(edges), 2).double(), mask


def splits_each_row_as_scipy_splits_its_graph(case, masked=True):
    edges, weights, boundary, flow, mask = case
    layer = HodgeSplit(edges, weights=weights, triangles="all", boundary=boundary)
    parts = layer.split(flow, mask if masked else None)
    assert_close(layer(flow, mask if masked else None), parts["cycle"])
    for row, kept in enumerate(mask.numpy()):
        if own := [edge for edge, keep in zip(edges, kept, strict=True) if keep]:
            ends = [node for node in boundary if any(node in edge for edge in own)]
            plain = Hodge(own, weights=weights[kept], triangles="all", boundary=ends)
            for name, part in plain.split(flow[row, kept].T).items():
                assert_close(parts[name][row, kept].T, part, atol=1e-9, rtol=0)
    assert not any(part[~mask].any() for part in parts.values())


@pytest.mark.cformer
@settings(max_examples=30)
@given(masked_graphs())
def test_the_hodge_layer_splits_each_row_as_scipy_splits_that_rows_graph(case):
    splits_each_row_as_scipy_splits_its_graph(case)


@pytest.mark.cformer
def test_without_the_mask_it_does_not(refuted):
    refuted(splits_each_row_as_scipy_splits_its_graph, masked_graphs(), st.just(False))


@pytest.mark.cformer
@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_the_hodge_layer_converges_on_a_long_ring_at_any_scale(scale):
    flow = torch.randn(1, 300, 1, generator=torch.Generator().manual_seed(0)).double()
    ring = HodgeSplit([(node, (node + 1) % 300) for node in range(300)])
    assert_close(ring(scale * flow) / scale, flow.mean().expand_as(flow), atol=1e-9, rtol=0)


@pytest.mark.cformer
def test_nan_in_a_flow_stays_in_its_row_and_the_second_derivative_is_right():
    layer, flow = HodgeSplit(HOUSE, "gradient", weights=range(1, 7)), torch.randn(2, 6, 2).double()
    assert torch.autograd.gradgradcheck(lambda x: layer(x).square(), flow.clone().requires_grad_())
    flow[0, 2, 0] = torch.nan
    assert layer(flow).isnan().any(1).tolist() == [[True, False], [False, False]]


@pytest.mark.cformer
@pytest.mark.parametrize(
    ("split", "law"), [("paper", "channels-alive"), ("orthogonal", "channels-orthogonal")]
)
def test_the_channels_of_any_tile_keep_their_laws(split, law):
    host = partial(Host, partial(CFormerLayer, WIDTH, nx.petersen_graph(), boundary=range(5), split=split))
    channels = [f"layer.{name}" for name in ("gradient", "cycle", "boundary")]
    subject = compnets.Subject(host, compnets.tokens(VOCAB, max_len=24), channels=channels)
    assert compnets.check(subject, [law, "channels-separate"], effort=0.1)


def turns_with_its_tile(split, seed):
    """A wheel, whose rim is the boundary, is turned by one spoke."""
    torch.manual_seed(seed)
    layer = CFormerLayer(WIDTH, nx.wheel_graph(6), boundary=range(1, 6), split=split).double()
    hidden, order = (
        torch.randn(2, 18, WIDTH).double(),
        torch.arange(18).view(3, 6)[:, [0, 2, 3, 4, 5, 1]].flatten(),
    )
    assert_close(layer(hidden[:, order]), layer(hidden)[:, order], atol=1e-5, rtol=0)


@pytest.mark.cformer
@few
@given(seed=seeds)
def test_the_orthogonal_split_keeps_a_tiles_symmetry(seed):
    turns_with_its_tile("orthogonal", seed)


@pytest.mark.cformer
def test_the_papers_split_does_not(refuted):
    refuted(turns_with_its_tile, st.just("paper"), seeds)


@pytest.mark.cformer
def test_a_position_reads_its_own_tile_and_the_two_beside_it():
    layer, hidden = CFormerLayer(WIDTH), torch.randn(1, 4 * 13, WIDTH)
    reads = torch.autograd.functional.jacobian(lambda x: layer(x)[0].view(4, -1).square().sum(1), hidden)
    tiles = torch.arange(4)
    assert torch.equal(reads.view(4, 4, -1).any(-1), (tiles[:, None] - tiles).abs() <= 1)


@pytest.mark.cformer
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: CFormerLayer(WIDTH, HOUSE), "give boundary="),
        (lambda: CFormerLayer(WIDTH, HOUSE, boundary=[9]), "no node 9"),
        (lambda: CFormerLayer(WIDTH, nx.path_graph(4), boundary=[0]), "no cycle"),
        (lambda: HodgeSplit(HOUSE, "curl"), "triangles="),
        (lambda: TransportAttention(6, 2), "multiple of 2"),
        (lambda: TransportAttention(8, 2, 2)(torch.randn(1, 3, 8)), "give positions"),
    ],
)
def test_bad_options_are_named(make, cause):
    with pytest.raises(CompnetsError, match=cause):
        make()
