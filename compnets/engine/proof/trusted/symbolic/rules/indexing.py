"""Indexing by tensors, and expert routing.

An index whose value is a formula only moves elements. Any other may reach every entry of its dimension.

Routing sorts the tokens by expert, transforms them in groups and puts them back. The sort's permutation is an
unknown function, and undoing it cancels in `terms.apply`. So a token is followed through its expert without
knowing where it stood. Notes on the nodes say that the groups are those of the sorted keys.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from compnets.engine.proof.trusted.stops import FINITE, PAST_THE_TABLE, ROUTED, Unsupported
from compnets.engine.proof.trusted.symbolic import graph, terms
from compnets.engine.proof.trusted.symbolic.graph import (
    Alternative,
    Below,
    Choice,
    Index,
    Mix,
    Node,
    Rearranged,
    Summand,
    known,
)
from compnets.engine.proof.trusted.symbolic.path import CURRENT, assume, decide, plain
from compnets.engine.proof.trusted.symbolic.rules import mixing, moves, pointwise, products, sources
from compnets.engine.proof.trusted.symbolic.rules.moves import broadcast_shapes, broadcast_to, put, wrapped
from compnets.engine.proof.trusted.symbolic.terms import Expr, Term

_SORTED: Any = torch.return_types.sort
_TOP: Any = torch.return_types.topk


@dataclass(frozen=True)
class Routed:
    """A note: the tensor is a sort's keys, the count of each key, or the ends of the groups."""

    role: str
    keys: Node  # sorted
    experts: int  # every key is below this


@dataclass(frozen=True)
class Permutation:
    """A note: the tensor is a sort's order, or its inverse."""

    name: str
    inverse: str


def gathered(
    x: Node, shape: Sequence[Expr], indices: dict[int, Node], rest: Callable[[Index], Index]
) -> Node:
    """`indices` have the result's shape, and each picks along one dimension. `rest` gives the others."""
    dims = list(indices)

    def summand(at: Index, places: Index) -> Summand:
        # A negative index counts from the end. One that a formula gives is followed by the cases below.
        reached = [
            (index.is_known and index.formula(at) is not None)
            or terms.either(index.may_be(at, place), index.may_be(at, place - x.shape[dim]))
            for (dim, index), place in zip(indices.items(), places, strict=True)
        ]
        return Summand(terms.both(*reached), [(x, mixing.placed(rest(at), dims, places))], places)

    anywhere = Mix(
        "gather",
        shape,
        x.dtype,
        reads=lambda at: [(index, at) for index in indices.values()],
        over=[x.shape[dim] for dim in dims],
        summand=summand,
        wild=graph.may_be_extreme(x),
    )

    def cases(at: Index) -> list[Alternative]:
        places = [index.formula(at) for index in indices.values()]
        if any(place is None for place in places):
            return [Alternative(True, anywhere, at)]
        places = [_from_the_start(place, x.shape[dim]) for dim, place in zip(dims, places, strict=True)]
        return [Alternative(True, x, mixing.placed(rest(at), dims, tuple(places)))]

    result = (
        Choice(shape, x.dtype, cases, anywhere, x.is_known)
        if all(each.is_known for each in indices.values())
        else anywhere
    )
    result.note = x.note if isinstance(x.note, Below) else None
    return result


def _from_the_start(place: Expr, size: Expr) -> Expr:
    """A negative index counts from the end. A sort gives none, and stays bare so that undoing it cancels."""
    inner = (
        place.args[0]
        if type(place) is Term and place.op == "floor" and terms.less(0, place.args[1]) is True
        else place
    )
    is_sorted = (
        type(inner) is Term and inner.op == "apply" and inner.label.startswith((terms.ORDER, terms.PLACE))
    )
    return place if is_sorted else terms.choose(terms.less(place, 0), place + size, place)


def gather(x: Node, dim: int, index: Node, *, sparse_grad: bool = False) -> Node:
    return gathered(x, index.shape, {wrapped(dim, x.ndim): index}, lambda at: at)


def take_along_dim(x: Node, indices: Node, dim: int) -> Node:
    dim = wrapped(dim, x.ndim)
    shape = broadcast_shapes(put(x.shape, dim, 1), put(indices.shape, dim, 1))
    return gather(
        broadcast_to(x, put(shape, dim, x.shape[dim])),
        dim,
        broadcast_to(indices, put(shape, dim, indices.shape[dim])),
    )


def index_select(x: Node, dim: int, index: Node) -> Node:
    return _by_tensors(x, {wrapped(dim, x.ndim): moves.flatten(index)})


def embedding(weight: Node, indices: Node, *settings: Any, **options: Any) -> Node:
    """A token's row is a function of its id, so the id's formula need not be carried further."""
    shape, anywhere = (*indices.shape, weight.shape[1]), indices.anywhere()
    position = indices.formula(anywhere) if indices.is_known else None
    if position is not None and terms.rises_with(position, [each for each in anywhere if type(each) is Term]):
        last = indices.formula(tuple(size - 1 for size in indices.shape))
        if terms.is_about_sizes(last) and decide(terms.less(0, terms.product(indices.shape))):
            moves.require(terms.less(last, weight.shape[0]), PAST_THE_TABLE)  # the usual limit of the length
    ids = Rearranged(indices, shape, lambda at: at[:-1])
    lookup = gathered(weight, shape, {0: ids}, lambda at: (0, at[-1]))
    is_weight = isinstance(weight, graph.Source) and weight.kind == "weight"
    return lookup.plain if is_weight and isinstance(lookup, Choice) and lookup.plain else lookup


def one_hot(tensor: Node, num_classes: Expr = -1) -> Node:
    if num_classes == -1:
        raise Unsupported("a shape depends on values")
    flags = pointwise.elementwise(
        "eq", torch.eq, [moves.unsqueeze(tensor, -1), sources.arange(num_classes)], {}
    )
    return pointwise.cast(flags, torch.int64)


def _by_tensors(x: Node, indices: dict[int, Node]) -> Node:
    """The indices are broadcast together. They take the place of their dimensions if those are adjacent."""
    if any(index.dtype not in (torch.int64, torch.int32) for index in indices.values()):
        raise Unsupported("a shape depends on values")
    dims, common = sorted(indices), broadcast_shapes(*[index.shape for index in indices.values()])
    start = dims[0] if dims[-1] - dims[0] + 1 == len(dims) else 0
    others = [dim for dim in range(x.ndim) if dim not in indices]
    shape = [x.shape[dim] for dim in others]
    shape[start:start] = common
    stop = start + len(common)
    spread: dict[int, Node] = {
        dim: Rearranged(broadcast_to(each, common), shape, lambda at: at[start:stop])
        for dim, each in indices.items()
    }
    return gathered(
        x, shape, spread, lambda at: mixing.placed((0,) * x.ndim, others, (*at[:start], *at[stop:]))
    )


def split_index(x: Node, index: Any) -> tuple[Node, dict[int, Node]]:
    """The view that the numbers and slices of an index give, and its tensors by the view's dimension."""
    parts = list(index) if type(index) is tuple else [index]
    parts = [sources.tensor(each) if isinstance(each, list) and each else each for each in parts]
    if not all(
        each is None or each is ... or isinstance(each, Node | slice) or type(each) in (int, Term)
        for each in parts
    ):
        raise Unsupported("an index has a form with no rule")
    if any(isinstance(each, Node) and each.dtype == torch.uint8 for each in parts):
        raise Unsupported("an index of bytes is a mask, which has no rule")
    widths = [
        each.ndim
        if isinstance(each, Node) and each.dtype == torch.bool
        else int(each is not None and each is not ...)
        for each in parts
    ]
    view, dim, indices = x, 0, {}
    for part, width in zip(parts, widths, strict=True):
        if isinstance(part, Node) and part.ndim == 0:
            # torch takes it as a number, and gives a view. Its value must be the same at every index.
            place = part.formula(()) if part.dtype != torch.bool else None
            if place is None or not terms.is_about_sizes(place):
                raise Unsupported("a value that is not constant reaches Python")
            part = place
        if part is ...:
            dim += x.ndim - sum(widths)
        elif part is None:
            view, dim = moves.unsqueeze(view, dim), dim + 1
        elif isinstance(part, Node):
            indices[dim], dim = part, dim + width
        elif isinstance(part, slice):
            view, dim = view if part == slice(None) else moves.sliced(view, dim, part), dim + 1
        else:
            view = moves.select(view, dim, part)
    return moves.alias(view, x), indices


def getitem(x: Node, index: Any) -> Node:
    view, indices = split_index(x, index)
    return _by_tensors(view, indices) if indices else view


def assigned(view: Node, indices: dict[int, Node], value: Any) -> Node:
    """The view after `view[indices] = value`."""
    new = pointwise.as_node(value, view.dtype)
    if not indices:
        while new.ndim > view.ndim:
            new = moves.select(new, 0, 0)
        return broadcast_to(new, view.shape)
    (dim, index), *others = indices.items()
    if not others and index.dtype == torch.bool and new.ndim == 0:
        return pointwise.where(
            moves.reshaped(index, (*index.shape, *[1] * (view.ndim - dim - index.ndim))), new, view
        )
    if others or index.ndim != 1 or index.dtype == torch.bool:
        raise Unsupported("an assignment has a form with no rule")
    return _by_list("copy", view, dim, index, broadcast_to(new, put(view.shape, dim, index.shape[0])))


def _scatter(
    kind: Any,
    x: Node,
    dim: int,
    index: Node,
    src: Any = None,
    *settings: Any,
    value: Any = None,
    **options: Any,
) -> Node:
    dim, new = wrapped(dim, x.ndim), pointwise.as_node(value if src is None else src, x.dtype)
    is_sum = kind == "add" and not (settings or options)

    def summand(at: Index, places: Index) -> Summand:
        own = put(at, dim, places[0])
        is_reached = terms.both(
            *[terms.less(i, size) for i, size in zip(put(at, dim), put(index.shape, dim), strict=True)]
        )
        reads, order = [(new, own if new.ndim else ())], () if is_sum else places
        target = index.formula(own)
        if target is None:
            return Summand(is_reached, [*reads, (index, own)], [at[dim], *order])
        return Summand(terms.both(is_reached, terms.equal(target, at[dim])), reads, order)

    function = ("scatter", kind, graph.spelt((settings, options)))
    return Mix(
        function,
        x.shape,
        x.dtype,
        lambda at: [(x, at)],
        over=[index.shape[dim]],
        summand=summand,
        wild=graph.may_be_extreme(x, new),
    )


def _by_list(kind: str, x: Node, dim: int, index: Node, source: Node) -> Node:
    """`index_copy` and `index_add`. A permutation gives each place one entry, and so only moves them."""
    dim = wrapped(dim, x.ndim)
    if isinstance(index.note, Permutation) and moves.same(index.shape[0], x.shape[dim]):
        inverse = index.note.inverse
        moved = Rearranged(source, x.shape, lambda at: put(at, dim, terms.apply(inverse, at[dim])))
        return moved if kind == "copy" else products.plus(x, moved)
    place = lambda at: (at[dim],)  # noqa: E731
    targets = Rearranged(index if index.ndim else moves.unsqueeze(index, 0), source.shape, place)
    is_negative = pointwise.elementwise("lt", torch.lt, [targets, 0], {})
    targets_from_zero = pointwise.where(
        is_negative, pointwise.elementwise("add", torch.add, [targets, x.shape[dim]], {}), targets
    )
    return _scatter(kind, x, dim, targets_from_zero, source)


def sort(x: Node, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Any:
    dim = wrapped(dim, x.ndim)
    if x.ndim != 1 or x.dtype != torch.int64 or descending or not isinstance(x.note, Below | Permutation):
        return _SORTED(_ranked(("sort", descending, stable), x, dim, x.shape[dim]))
    if isinstance(x.note, Permutation):
        return _SORTED([sources.arange(x.shape[0]), _permutation(x, x.note.inverse, x.note.name)])
    number = CURRENT.get().number("sort")
    name = f"{terms.ORDER}{number}"
    keys = Rearranged(x, x.shape, lambda at: (terms.apply(name, at[0]),))
    keys.note = Routed("keys", keys, x.note.bound)
    return _SORTED([keys, _permutation(x, name, f"{terms.PLACE}{number}")])


def _permutation(like: Node, name: str, inverse: str) -> Node:
    order = known(like.shape, torch.int64, lambda at: terms.apply(name, at[0]))
    order.note = Permutation(name, inverse)
    return order


def _ranked(function: Any, x: Node, dim: int, count: Expr) -> list[Node]:
    places = mixing.along((function, "places"), x, [dim], [count], torch.int64)
    places.note = Below(x.shape[dim]) if type(x.shape[dim]) is int else None
    return [mixing.along(function, x, [dim], [count]), places]


def topk(x: Node, k: Expr, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    moves.require(terms.at_most(k, x.shape[dim]), "k is out of range")
    dim = wrapped(dim, x.ndim)
    values, places = _ranked(("topk", largest, sorted), x, dim, k)
    last = -math.inf if largest else math.inf

    def is_last(value: Any) -> bool:
        return type(value) is float and value == last

    def is_filler(at: Index) -> Expr:
        """Whether the row has too few other entries to reach this rank."""
        variable = terms.fresh(x.shape[dim], *at)
        others = terms.as_number(terms.negate(x.where(put(at, dim, variable), is_last)))
        return terms.at_most(terms.total(variable, others, x.shape[dim]), at[dim])

    # Entries that a mask has made infinite come last, so a rank that others can fill is one of those.
    is_masked = (
        sorted
        and x.may_hold(is_last)
        and not x.may_hold(lambda value: graph.is_extreme(value) and not is_last(value))
    )
    if not (is_masked and terms.is_exact(is_filler(values.anywhere()))):
        places.candidates = lambda at, place: terms.within(place, x.shape[dim])
        return _TOP([values, places])
    assume(FINITE)
    places.candidates = lambda at, place: terms.both(
        terms.within(place, x.shape[dim]),
        terms.either(is_filler(at), terms.negate(x.where(put(at, dim, place), is_last))),
    )
    values.is_known = False

    def cases(at: Index) -> list[Alternative]:
        return [Alternative(is_filler(at), None, last), Alternative(terms.negate(is_filler(at)), values, at)]

    return _TOP([Choice(values.shape, x.dtype, cases), places])


def histc(x: Node, bins: int = 100, min: float = 0, max: float = 0) -> Node:
    counts = moves.reshaped(
        mixing.along(("histc", plain(min), plain(max)), moves.flatten(x), [0], [bins]), (bins,), "never"
    )
    # With a bin for each key, the bins of equal keys are the sort's groups.
    if (
        isinstance(x.note, Routed)
        and x.note.role == "keys"
        and min == 0 < max == bins - 1
        and x.note.experts <= bins
    ):
        counts.note = Routed("counts", x.note.keys, bins)
    return counts


def cumsum(x: Node, dim: int, *, dtype: torch.dtype | None = None) -> Node:
    ends = mixing.cumsum(x, dim, dtype=dtype)
    if isinstance(x.note, Routed) and x.note.role == "counts" and ends.dtype in (torch.int32, torch.int64):
        ends.note = Routed("ends", x.note.keys, x.note.experts)
    return ends


def grouped_mm(
    x: Node, mat2: Node, offs: Node | None = None, bias: None = None, out_dtype: torch.dtype | None = None
) -> Node:
    groups = offs.note if offs else None
    is_routed = (
        isinstance(groups, Routed) and groups.role == "ends" and (x.ndim, mat2.ndim, bias) == (2, 3, None)
    )
    if not (is_routed and isinstance(groups, Routed) and moves.same(groups.keys.shape[0], x.shape[0])):
        raise Unsupported("its groups are not those of a sort by expert")
    assume(ROUTED)
    return Mix(
        "expert",
        (x.shape[0], mat2.shape[2]),
        out_dtype or x.dtype,
        reads=lambda at: [(groups.keys, at[:1])],
        over=mat2.shape[:2],
        summand=lambda at, j: Summand(True, [(x, (at[0], j[1])), (mat2, (*j, at[1]))], j),
        wild=graph.may_be_extreme(x),
    )


RULES: dict[str, Any] = {
    **{each.__name__: each for each in (gather, take_along_dim, index_select, embedding, one_hot, getitem)},
    **{each.__name__: each for each in (sort, topk, histc, cumsum, grouped_mm)},
    **{
        "scatter": partial(_scatter, "copy"),
        "scatter_add": partial(_scatter, "add"),
        "scatter_reduce": partial(_scatter, "reduce"),
    },
    **{"index_copy": partial(_by_list, "copy"), "index_add": partial(_by_list, "add")},
    "argsort": lambda x, dim=-1, descending=False, stable=False: sort(x, dim, descending, stable=stable)[1],
}
