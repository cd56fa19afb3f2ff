"""The Hodge decomposition over random graphs: disconnected, weighted, with parallel edges and loops."""

from itertools import combinations

import networkx as nx
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from compnets import strategies
from compnets.algebra import Hodge

pytestmark = pytest.mark.cformer

FINEST = ("interior", "boundary", "curl", "harmonic")


@st.composite
def graphs(draw):
    graph = draw(strategies.graphs(max_nodes=14, max_edges=40, multi=True, weighted=True))
    edges = list(graph.edges())
    weights = np.array([weight for *_, weight in graph.edges(data="weight")])
    boundary = draw(st.lists(st.sampled_from([tail for tail, _ in edges]), min_size=1, max_size=3))
    return (
        edges,
        weights if draw(st.booleans()) else np.ones(len(edges)),
        boundary,
        draw(strategies.flows(graph)),
    )


@st.composite
def known_splits(draw):
    """A graph, the rises of a potential on it, and a sum over networkx's basis of its cycles."""
    graph = draw(strategies.graphs(multi=True, weighted=True))
    return graph, draw(strategies.flows(graph, "gradient")), draw(strategies.flows(graph, "cycle"))


def close(a, b):
    np.testing.assert_allclose(a, b, rtol=0, atol=1e-11)


def hodge_of(edges, weights, boundary):
    return Hodge(edges, weights=weights, triangles="all", boundary=boundary)


@given(graphs())
def test_the_parts_are_complete_idempotent_and_orthogonal(graph):
    edges, weights, boundary, _ = graph
    parts = {name: matrix.numpy() for name, matrix in hodge_of(edges, weights, boundary).projectors().items()}
    close(sum(parts[name] for name in FINEST), np.eye(len(edges)))
    close(parts["interior"] + parts["boundary"], parts["gradient"])
    for matrix in parts.values():
        close(matrix @ matrix, matrix)
    for a, b in combinations(FINEST, 2):
        close(parts[a].T @ (weights[:, None] * parts[b]), 0)


@given(graphs())
def test_the_gradient_is_the_least_squares_fit_of_a_potential(graph):
    edges, weights, _, flow = graph
    hodge = Hodge(edges, weights=weights)
    rises = np.array([[(node == v) - (node == u) for node in hodge.nodes] for u, v in edges], float)
    root = np.sqrt(weights)
    close(
        hodge.split(flow)["gradient"],
        rises @ np.linalg.lstsq(root[:, None] * rises, root * flow, rcond=1e-9)[0],
    )
    close(hodge.split(flow)["gradient"], rises @ hodge.potential(flow))


@given(graphs())
def test_the_ranks_are_the_betti_numbers(graph):
    edges, weights, boundary, _ = graph
    hodge, oracle = hodge_of(edges, weights, boundary), nx.MultiGraph(edges)
    pieces = nx.number_connected_components(oracle)
    ranks = {name: round(float(matrix.trace())) for name, matrix in hodge.projectors().items()}
    assert hodge.betti == (pieces, ranks["cycle"]) == (pieces, len(edges) - len(oracle) + pieces)
    simple = nx.Graph([edge for edge in edges if edge[0] != edge[1]])
    rounds = [
        [((u, v) in ((a, b), (b, c), (c, a))) - ((v, u) in ((a, b), (b, c), (c, a))) for u, v in simple.edges]
        for a, b, c in (clique for clique in nx.enumerate_all_cliques(simple) if len(clique) == 3)
    ]
    assert ranks["curl"] == (np.linalg.matrix_rank(rounds) if rounds else 0)


@given(graphs(), st.integers(0, 2**32))
def test_orientation_and_names_change_nothing(graph, seed):
    edges, weights, boundary, flow = graph
    rng = np.random.default_rng(seed)
    signs, names = rng.choice([-1, 1], len(edges)), [f"node {n}" for n in rng.permutation(14)]
    turned = [(names[u], names[v])[::sign] for (u, v), sign in zip(edges, signs, strict=True)]
    again = hodge_of(turned, weights, [names[node] for node in boundary]).split(signs * flow)
    for name, part in hodge_of(edges, weights, boundary).split(flow).items():
        close(again[name], signs * part)


def recovers_both_parts(make, case):
    graph, gradient, circulation = case
    weights = np.array([weight for *_, weight in graph.edges(data="weight")])
    # Under weights, it is weight times flow that balances at each node.
    parts = make(list(graph.edges()), weights=weights).split(gradient + circulation / weights)
    np.testing.assert_allclose(parts["gradient"], gradient, atol=1e-9)
    np.testing.assert_allclose(parts["cycle"], circulation / weights, atol=1e-9)


@given(known_splits())
def test_it_recovers_a_gradient_and_networkxs_cycles(case):
    recovers_both_parts(Hodge, case)


@pytest.mark.parametrize(
    "twin",
    [
        lambda edges, weights: Hodge(edges),
        lambda edges, weights: Hodge([e[::-1] for e in edges[:1]] + edges[1:], weights=weights),
    ],
    ids=["ignores the weights", "turns an edge"],
)
def test_a_broken_split_does_not(refuted, twin):
    refuted(recovers_both_parts, st.just(twin), known_splits())


def test_every_form_of_a_graph_gives_the_same_split():
    graph = nx.convert_node_labels_to_integers(nx.grid_2d_graph(3, 4))
    forms = [Hodge(form) for form in (graph, nx.to_scipy_sparse_array(graph), list(graph.edges))]
    shares = [hodge.energy([u * u - 3 * v for u, v in hodge.edges])["cycle"] for hodge in forms]
    close(shares, shares[0])
    assert shares[0] > 0.01


def test_torch_differentiates_through_it():
    hodge = hodge_of([(0, 1), (1, 2), (2, 0), (2, 3), (3, 4), (4, 0), (0, 1)], np.arange(1.0, 8), [1, 3])
    flow = torch.randn(2, 7, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda f: (*hodge.split(f).values(), hodge.potential(f)), flow)
