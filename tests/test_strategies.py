"""The exported strategies draw what they say, within their bounds."""

import doctest

import networkx as nx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from compnets import CompnetsError, strategies
from compnets.models import LoopDecoder
from compnets.strategies import flows, graphs, groups, loop_words, words

few = settings(max_examples=20)


def test_the_examples_run():
    assert doctest.testmod(strategies).failed == 0


@few
@given(st.data(), st.booleans(), st.booleans())
def test_graphs_keep_their_bounds(data, connected, multi):
    graph = data.draw(graphs(min_nodes=3, max_nodes=9, max_edges=6, connected=connected, multi=multi))
    assert 3 <= len(graph) <= 9 and 1 <= graph.number_of_edges() <= 6
    assert nx.is_connected(graph) or not connected
    assert graph.is_multigraph() == multi and (multi or not nx.number_of_selfloops(graph))


@few
@given(st.data(), graphs(multi=True))
def test_a_cycle_flow_balances_at_each_node(data, graph):
    balance = np.zeros(len(graph))
    for (tail, head), amount in zip(graph.edges(), data.draw(flows(graph, "cycle")), strict=True):
        balance[tail] -= amount
        balance[head] += amount
    assert balance == pytest.approx(0, abs=1e-9)


@few
@given(st.data(), st.booleans())
def test_groups_and_their_words(data, abelian):
    group = data.draw(groups(max_order=24, abelian=abelian))
    table = group.multiply(np.arange(len(group))[:, None], np.arange(len(group)))
    assert len(group) <= 24 and (table == table.T).all() == abelian
    assert group.prefix_products([data.draw(words(group, min_len=3, max_len=3))]).shape == (1, 3)


@pytest.mark.parametrize("spec", ["torus", "<x1, x2 | >"])
@few
@given(st.data())
def test_a_decoder_reads_loop_words(spec, data):
    decoder = LoopDecoder(spec, cells=False)
    assert len(decoder.tokens(data.draw(loop_words(decoder.generators, min_len=4, max_len=4)))) == 4


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: graphs(min_nodes=5, max_nodes=4), "max_nodes"),
        (lambda: graphs(min_nodes=5, max_edges=3, connected=True), "max_edges"),
        (lambda: flows([(0, 1)]), "networkx graph"),
        (lambda: flows(nx.path_graph(2), "curl"), "kind of flow"),
        (lambda: groups(max_order=5, abelian=False), "max_order"),
        (lambda: words("S3", min_len=3, max_len=2), "max_len"),
        (lambda: loop_words(""), "generator"),
    ],
)
def test_impossible_bounds_are_refused_at_once(make, cause):
    with pytest.raises(CompnetsError, match=cause):
        make()
