"""Hypothesis strategies for graphs, flows, groups and words, for properties of your own models.

>>> from hypothesis import given
>>> from compnets.algebra import Hodge
>>> @given(graphs().flatmap(lambda graph: st.tuples(st.just(graph), flows(graph, "gradient"))))
... def test_a_gradient_has_no_cycle(case):
...     graph, flow = case
...     assert abs(Hodge(graph).split(flow)["cycle"]).max() < 1e-9
>>> test_a_gradient_has_no_cycle()
"""

import string
from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any, Literal, get_args

import networkx as nx
import numpy as np
from hypothesis import strategies as st
from numpy.typing import NDArray

from compnets._support.errors import CompnetsError, require_count, unknown
from compnets.algebra.groups import LARGEST_ORDER, Group

__all__ = ["flows", "graphs", "groups", "loop_words", "words"]

FlowKind = Literal["any", "gradient", "cycle"]

_MOST_NODES, _MOST_EDGES, _LONGEST_WORD = 1000, 2000, 4096  # Hypothesis gives up on much larger examples
_WEIGHTS = st.floats(0.2, 5)  # a wider range would test the conditioning of a solver, not a law
_VALUES = st.integers(-1000, 1000).map(lambda hundredths: hundredths / 100)
_FACTORS = {  # by their orders, so that a group shrinks towards the smallest
    "Z2": 2, "Z3": 3, "Z4": 4, "Z5": 5, "S3": 6, "Z7": 7, "D4": 8, "Q8": 8,
    "D5": 10, "A4": 12, "S4": 24, "A5": 60, "S5": 120, "A6": 360, "S6": 720,
}  # fmt: skip

_group = cache(Group)


def graphs(
    *,
    min_nodes: int = 2,
    max_nodes: int = 12,
    max_edges: int = 30,
    connected: bool = False,
    multi: bool = False,
    weighted: bool = False,
) -> st.SearchStrategy[Any]:
    """networkx graphs on the nodes 0 to n - 1, with at least one edge. They shrink to few nodes and edges.

    `multi` gives a `MultiGraph`, which may have parallel edges and self-loops. `weighted` gives each edge a
    positive `weight`.

    >>> from hypothesis import find
    >>> find(graphs(connected=True), lambda graph: not nx.is_tree(graph)).number_of_edges() >= 3
    True
    """
    require_count("min_nodes", min_nodes, 2, _MOST_NODES)
    require_count("max_nodes", max_nodes, min_nodes, _MOST_NODES)
    require_count("max_edges", max_edges, min_nodes - 1 if connected else 1, _MOST_EDGES)

    @st.composite
    def drawn(draw: st.DrawFn) -> Any:
        count = draw(st.integers(min_nodes, min(max_nodes, max_edges + 1) if connected else max_nodes))
        graph = nx.empty_graph(count, nx.MultiGraph if multi else nx.Graph)
        if connected:  # a spanning tree: each node joins an earlier one
            graph.add_edges_from((draw(st.integers(0, node - 1)), node) for node in range(1, count))
        # The second end is drawn as a step from the first, so that no self-loop need be rejected.
        pairs = st.tuples(st.integers(0, count - 1), st.integers(0 if multi else 1, count - 1))
        spare = max_edges - graph.number_of_edges()
        for tail, step in draw(st.lists(pairs, min_size=0 if connected else 1, max_size=spare)):
            graph.add_edge(tail, (tail + step) % count)
        if weighted:
            for *_, attributes in graph.edges(data=True):
                attributes["weight"] = draw(_WEIGHTS)
        return graph

    return drawn()


def flows(graph: Any, kind: FlowKind = "any") -> st.SearchStrategy[NDArray[np.float64]]:
    """A number for each of a networkx graph's `edges()`, positive from the edge's first node to its second.

    A "gradient" is the rise of a potential. A "cycle" has as much flow into each node as out of it: it is a
    sum over networkx's cycle basis. Neither reads the edges' weights.

    >>> from hypothesis import find
    >>> flow = find(flows(nx.cycle_graph(3), "cycle"), lambda flow: flow.any())
    >>> len(set(abs(flow)))
    1
    """
    if kind not in get_args(FlowKind):
        raise unknown("kind of flow", kind, get_args(FlowKind))
    if not isinstance(graph, nx.Graph):
        raise CompnetsError(f"flows takes a networkx graph, not {type(graph).__name__}")
    edges = list(graph.edges())
    if kind == "gradient":
        rows = [[(node == head) - (node == tail) for tail, head in edges] for node in graph]
    else:
        rows = _cycle_basis(edges) if kind == "cycle" else np.eye(len(edges)).tolist()
    basis = np.array(rows, float).reshape(len(rows), len(edges))
    amounts = st.lists(_VALUES, min_size=len(basis), max_size=len(basis))
    return amounts.map(lambda drawn: np.array(drawn, float) @ basis)


def _cycle_basis(edges: Sequence[tuple[Hashable, Hashable]]) -> list[list[int]]:
    """A row of 1, -1 and 0 for each cycle. networkx needs a simple graph, so each edge is cut in three."""
    simple = nx.Graph()
    for index, (tail, head) in enumerate(edges):
        nx.add_path(simple, [("node", tail), ("start", index), ("end", index), ("node", head)])
    rows = []
    for cycle in nx.cycle_basis(simple):
        row = [0] * len(edges)
        for (first, index), (second, _) in nx.utils.pairwise(cycle, cyclic=True):
            if {first, second} == {"start", "end"}:
                row[index] = 1 if first == "start" else -1
        rows.append(row)
    return rows


def groups(*, max_order: int = 120, abelian: bool | None = None) -> st.SearchStrategy[Group]:
    """Named finite groups and products of two, with their standard generators. They shrink to small ones.

    >>> from hypothesis import find
    >>> find(groups(abelian=False), lambda group: True).name
    'S3'
    """
    require_count("max_order", max_order, 6 if abelian is False else 2, LARGEST_ORDER)
    orders: dict[tuple[str, ...], int] = {(name,): order for name, order in _FACTORS.items()}
    orders |= {
        (left, right): m * n for left, m in _FACTORS.items() for right, n in _FACTORS.items() if m <= n
    }
    names = [
        "x".join(factors)
        for factors in sorted(orders, key=orders.__getitem__)
        if orders[factors] <= max_order and abelian in (None, all(name[0] == "Z" for name in factors))
    ]
    return st.sampled_from(names).map(_group)


def words(group: Group | str, *, min_len: int = 1, max_len: int = 32) -> st.SearchStrategy[list[int]]:
    """Lists of a group's tokens, as `Group.prefix_products` and the trackers take them.

    >>> from hypothesis import find
    >>> find(words("S3"), lambda word: len(word) == 2)
    [0, 0]
    """
    _require_lengths(min_len, max_len)
    letters = (_group(group) if isinstance(group, str) else group).letters
    return st.lists(st.integers(0, len(letters) - 1), min_size=min_len, max_size=max_len)


def loop_words(generators: Sequence[str], *, min_len: int = 0, max_len: int = 32) -> st.SearchStrategy[str]:
    """Words in these generators and their inverses, as a loop decoder takes them: `abA`, or `x1 x2^-1`.

    >>> from hypothesis import find
    >>> find(loop_words("ab"), lambda word: len(word) == 2)
    'aa'
    """
    _require_lengths(min_len, max_len)
    if not generators:
        raise CompnetsError("a word needs at least one generator")
    if set(generators) <= set(string.ascii_lowercase):
        letters, between = [*generators, *map(str.upper, generators)], ""
    else:
        letters, between = [*generators, *(f"{name}^-1" for name in generators)], " "
    return st.lists(st.sampled_from(letters), min_size=min_len, max_size=max_len).map(between.join)


def _require_lengths(min_len: int, max_len: int) -> None:
    require_count("min_len", min_len, 0, _LONGEST_WORD)
    require_count("max_len", max_len, min_len, _LONGEST_WORD)
