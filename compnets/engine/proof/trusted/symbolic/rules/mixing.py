"""Sums, softmax and scans. A summand that is surely zero, or surely masked, does not count."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch

from compnets.engine.proof.trusted.stops import FINITE, Unsupported
from compnets.engine.proof.trusted.symbolic import graph, terms
from compnets.engine.proof.trusted.symbolic.graph import (
    Alternative,
    Choice,
    Index,
    Mix,
    Node,
    Read,
    Summand,
    known,
)
from compnets.engine.proof.trusted.symbolic.path import CURRENT, assume
from compnets.engine.proof.trusted.symbolic.rules import moves, pointwise
from compnets.engine.proof.trusted.symbolic.rules.moves import put, wrapped
from compnets.engine.proof.trusted.symbolic.rules.pointwise import cast, elementwise
from compnets.engine.proof.trusted.symbolic.terms import Expr, Term

_COUNTING = (
    torch.int64,
    torch.int32,
    torch.float32,
    torch.float64,
)  # types in which flags are summed exactly
_RESULTS: Any = torch.return_types
Counts = Callable[[Index], Expr]  # of an element of the operand


def dims_of(dim: Any, ndim: int) -> list[int]:
    named = moves.listed([dim]) if dim is not None else []
    return sorted({wrapped(each, ndim) for each in named} if named and ndim else range(ndim))


def placed(at: Index, dims: Sequence[int], values: Index) -> Index:
    own = dict(zip(dims, values, strict=True))
    return tuple([own.get(dim, each) for dim, each in enumerate(at)])


def reduced(
    function: Hashable,
    x: Node,
    dims: list[int],
    counts: Counts | None = None,
    dtype: torch.dtype | None = None,
) -> Mix:
    """A function of the elements along `dims`, in any order. Those dimensions are kept, with size 1."""

    def summand(at: Index, along: Index) -> Summand:
        own = placed(at, dims, along)
        return Summand(counts(own) if counts else True, [(x, own)])

    shape, over = placed(x.shape, dims, (1,) * len(dims)), [x.shape[dim] for dim in dims]
    return Mix(function, shape, dtype or x.dtype, over=over, summand=summand, wild=graph.may_be_extreme(x))


def along(
    function: Hashable,
    x: Node,
    dims: Sequence[int],
    sizes: Sequence[Expr] | None = None,
    dtype: torch.dtype | None = None,
) -> Mix:
    """Any function of the elements along `dims`, and of their places. `sizes` are the result's there."""
    over = [x.shape[dim] for dim in dims]
    sizes = over if sizes is None else sizes
    return Mix(
        function,
        placed(x.shape, dims, tuple(sizes)),
        dtype or x.dtype,
        numbers=lambda at: [*[at[dim] for dim in dims], *over, *sizes],
        over=over,
        summand=lambda at, places: Summand(True, [(x, placed(at, dims, places))], places),
        wild=graph.may_be_extreme(x),
    )


def whole(x: Node) -> Node:
    """One element that reads all of a tensor."""
    return moves.reshaped(along("whole", x, range(x.ndim), [1] * x.ndim), ())


def _finished(result: Node, dims: list[int], keepdim: bool) -> Node:
    for dim in () if keepdim else reversed(dims):
        result = moves.select(result, dim, 0)
    return moves.alias(result, result, "never")


def nonzero_factors(*factors: Node) -> Callable[[Sequence[Read]], Expr]:
    """Whether a product of these elements may be other than zero. What is zero throughout is a gate."""
    has_zeros = [
        each.may_hold(graph.is_zero) and each.where(each.anywhere(), graph.is_zero) is not True
        for each in factors
    ]
    if not any(has_zeros) or graph.may_be_extreme(*factors):
        return lambda reads: True
    if len(factors) > 1 and factors[0].dtype.is_floating_point:
        assume(FINITE)
    return lambda reads: terms.both(
        *[
            terms.negate(x.where(at, graph.is_zero))
            for (x, at), has in zip(reads, has_zeros, strict=True)
            if has
        ]
    )


def _summed(x: Node, dims: list[int], before: Callable[[Index], Expr] | None = None) -> Node:
    """With `before`, a running sum: it gives the length of the stretch that an element sums."""
    is_nonzero = nonzero_factors(x)

    def summand(at: Index, places: Index) -> Summand:
        own = placed(at, dims, places)
        value = x.formula(own) if x.is_known and not x.dtype.is_floating_point else None
        counts = (
            is_nonzero([(x, own)]) if value is None or not terms.is_exact(value) else terms.as_truth(value)
        )
        return Summand(terms.both(counts, terms.less(places[0], before(at)) if before else True), [(x, own)])

    def formula(at: Index, left: list[int]) -> Expr:
        if not left:
            return terms.as_number(x.formula(at))
        variable = terms.fresh(x.shape[left[0]], *at)
        length = before(at) if before else x.shape[left[0]]
        return terms.total(variable, formula(put(at, left[0], variable), left[1:]), length)

    shape = x.shape if before else placed(x.shape, dims, (1,) * len(dims))
    plain = Mix(
        "sum",
        shape,
        x.dtype,
        over=[x.shape[dim] for dim in dims],
        summand=summand,
        wild=graph.may_be_extreme(x),
    )
    if x.dtype not in _COUNTING or not x.is_known or x.formula(x.anywhere()) is None:
        return plain
    if x.dtype != torch.int64 and terms.within(x.formula(x.anywhere()), 2) is not True:  # they are no flags
        return plain
    return known(shape, x.dtype, lambda at: pointwise.fitted(formula(at, dims), x.dtype), plain)


def _to_sum(x: Node, dtype: torch.dtype | None) -> Node:
    is_whole = not (x.dtype.is_floating_point or x.dtype.is_complex)
    return cast(x, dtype or (torch.int64 if is_whole else x.dtype))


def sum_(x: Node, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Node:
    dims = dims_of(dim, x.ndim)
    return _finished(_summed(_to_sum(x, dtype), dims), dims, keepdim)


def mean(x: Node, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Node:
    count = terms.product(x.shape[each] for each in dims_of(dim, x.ndim))
    return elementwise("div", torch.div, [sum_(x, dim, keepdim, dtype=dtype), count], {})


def cumsum(x: Node, dim: int, *, dtype: torch.dtype | None = None) -> Node:
    dim = wrapped(dim, x.ndim)
    return _summed(_to_sum(x, dtype), [dim], lambda at: at[dim] + 1) if x.ndim else _to_sum(x, dtype)


def scanned(function: str, x: Node, dim: int, dtype: torch.dtype | None = None) -> Node:
    dim = wrapped(dim, x.ndim)
    summand = lambda at, j: Summand(terms.at_most(j[0], at[dim]), [(x, put(at, dim, j[0]))], j)  # noqa: E731
    return Mix(
        function,
        x.shape,
        dtype or x.dtype,
        over=[x.shape[dim]],
        summand=summand,
        wild=graph.may_be_extreme(x),
    )


def _quantified(is_all: bool, x: Node, dim: Any = None, keepdim: bool = False) -> Node:
    dims, flags = dims_of(dim, x.ndim), cast(x, torch.bool)
    result: Node = reduced(
        ("all", is_all), flags, dims, lambda at: terms.negate(flags.where(at, lambda value: value is is_all))
    )

    def formula(at: Index, left: list[int]) -> Expr:
        if not left:
            return flags.formula(at)
        variable = terms.fresh(x.shape[left[0]], *at)
        return (terms.forall if is_all else terms.exists)(
            variable, formula(put(at, left[0], variable), left[1:])
        )

    if flags.is_known and flags.formula(flags.anywhere()) is not None:
        result = known(result.shape, torch.bool, lambda at: formula(at, dims), result)
    return cast(_finished(result, dims, keepdim), torch.uint8 if x.dtype == torch.uint8 else torch.bool)


def _keeps_a_score(x: Node, dims: list[int], at: Index) -> Expr:
    """Whether the element's row holds a score of an ordinary size."""
    if len(dims) != 1:
        return False

    def is_ordinary(place: Expr) -> Expr:
        return x.where(
            put(at, dims[0], place), lambda value: not graph.is_extreme(value) and type(value) is not Term
        )

    variable = terms.fresh(x.shape[dims[0]], *at)
    # That one is usually the diagonal, and saying so spares the solver a search.
    twins = [dim for dim, size in enumerate(x.shape) if dim != dims[0] and size is x.shape[dims[0]]]
    return terms.either(
        terms.exists(variable, is_ordinary(variable)), *[is_ordinary(at[dim]) for dim in twins[-1:]]
    )


def masked_out(x: Node, dims: list[int]) -> Counts:
    """Where softmax surely gives nothing. A finite mask does so only in a row that keeps another score.

    A row that a finite mask hides throughout goes uniform, and reads every position.
    """
    masks = {value for _, value in x.values(x.anywhere()) if graph.is_mask(value)}
    for each in masks:
        assume(pointwise.assumption_behind(each))

    def is_out(at: Index) -> Expr:
        finite = x.where(at, lambda value: graph.is_mask(value) and not graph.is_minus_infinity(value))
        outweighed = False if finite is False else terms.both(finite, _keeps_a_score(x, dims, at))
        return terms.either(x.where(at, graph.is_minus_infinity), outweighed)

    return is_out if masks else lambda at: False


def softmax(x: Node, dim: int, dtype: torch.dtype | None = None) -> Node:
    """A row of -inf is NaN. Where that may spread is left to a real run, so the path keeps its condition."""
    if x.ndim and x.may_hold(graph.is_minus_infinity):
        dim, at = wrapped(dim, x.ndim), x.anywhere()
        is_hidden = x.where(at, graph.is_minus_infinity)
        is_empty = terms.both(terms.forall(at[dim], is_hidden), terms.negate(_keeps_a_score(x, [dim], at)))
        if is_empty is not False:
            CURRENT.get().empty_rows.add(is_empty)
    return safe_softmax(x, dim, dtype)


def safe_softmax(x: Node, dim: int, dtype: torch.dtype | None = None) -> Node:
    """A row of -inf is zeros."""
    x, dims = cast(x, dtype or x.dtype), dims_of(dim, x.ndim)
    is_out = masked_out(x, dims)
    normaliser = reduced("normaliser", x, dims, lambda at: terms.negate(is_out(at)))
    reads = lambda at: [(x, at), (normaliser, placed(at, dims, (0,) * len(dims)))]  # noqa: E731
    weights = Mix("softmax", x.shape, x.dtype, reads)
    if is_out(x.anywhere()) is False:
        return weights

    def cases(at: Index) -> list[Alternative]:
        return [Alternative(is_out(at), None, 0.0), Alternative(terms.negate(is_out(at)), weights, at)]

    return Choice(x.shape, x.dtype, cases, weights)


def _largest(function: str, x: Node, dim: Any = None, keepdim: bool = False) -> Node:
    """`amax` and `logsumexp`, to which what is masked adds nothing."""
    x = x if function == "amax" else pointwise.as_float(x)
    dims = dims_of(dim, x.ndim)
    is_out = masked_out(x, dims)
    result: Node = reduced(function, x, dims, lambda at: terms.negate(is_out(at)))
    if result.is_known and not x.may_hold(lambda value: graph.is_extreme(value) and not graph.is_mask(value)):
        # Beside masks alone, one ordinary score makes the largest one ordinary.
        wild, tame = result, reduced(function, x, dims, lambda at: terms.negate(is_out(at)))
        tame.is_known, keeps = False, partial(_keeps_a_score, x, dims)
        result = Choice(
            wild.shape,
            wild.dtype,
            lambda at: [Alternative(keeps(at), tame, at), Alternative(terms.negate(keeps(at)), wild, at)],
            wild,
        )
    if function == "amax" and x.is_known and not x.dtype.is_floating_point:
        variables = [each for dim in dims if type(each := x.anywhere()[dim]) is Term]
        value = x.formula(x.anywhere())
        is_rising = type(value) is not bool and value is not None and terms.rises_with(value, variables)
        if is_rising:  # such as the largest position
            result = known(
                result.shape,
                x.dtype,
                lambda at: x.formula(placed(at, dims, tuple(x.shape[d] - 1 for d in dims))),
            )
    return _finished(result, dims, keepdim)


def log_softmax(x: Node, dim: int, dtype: torch.dtype | None = None) -> Node:
    x = cast(x, dtype or x.dtype)
    return elementwise("sub", torch.sub, [x, _largest("logsumexp", x, dim, keepdim=True)], {})


def _symmetric(
    name: str, x: Node, dim: Any = None, *settings: Any, keepdim: bool = False, **options: Any
) -> Node:
    """A reduction to which every element counts, zeros too."""
    if any(pointwise.is_operand(each) for each in (*settings, *options.values())) or type(dim) is bool:
        raise Unsupported("a reduction is called in a form that has no rule")
    has_flag = len(settings) == 1 + (name in ("var", "std"))
    dims, dtype = (
        dims_of(dim, x.ndim),
        options.get("dtype") or (_to_sum(x, None) if name in ("prod", "nansum") else x).dtype,
    )
    result = reduced(
        (name, settings, graph.spelt(options)), x, dims, dtype=dtype.to_real() if "norm" in name else dtype
    )
    return _finished(result, dims, settings[-1] if has_flag else keepdim)


def _place_of(name: str, x: Node, dim: Any = None, keepdim: bool = False) -> Node:
    dims = dims_of(dim, x.ndim)
    result = along(name, x, dims, [1] * len(dims), torch.int64)
    if len(dims) == 1 and type(x.shape[dims[0]]) is int:
        result.note = graph.Below(x.shape[dims[0]])
    return _finished(result, dims, keepdim)


def _extreme(name: str, x: Node, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Any:
    """`max` and `min`, in their three meanings."""
    if isinstance(dim, Node) or other is not None:
        return elementwise(f"{name}imum", getattr(torch, f"{name}imum"), [x, other or dim], {})
    values = RULES[f"a{name}"](x, dim, keepdim)
    return (
        values if dim is None else getattr(_RESULTS, name)([values, _place_of(f"arg{name}", x, dim, keepdim)])
    )


def cdist(x: Node, other: Node, p: float = 2, mode: Any = None) -> Node:
    gaps = elementwise("sub", torch.sub, [moves.unsqueeze(x, -2), moves.unsqueeze(other, -3)], {})
    return _symmetric("norm", gaps, -1, ord=p)


def _median(x: Node, dim: Any = None, keepdim: bool = False) -> Any:
    values = _symmetric("median", x, dim, keepdim=keepdim)
    return values if dim is None else _RESULTS.median([values, _place_of("argmedian", x, dim, keepdim)])


def cat(tensors: Sequence[Node], dim: int = 0) -> Node:
    parts = pointwise.common_type(tensors)
    return moves.joined([part for part in parts if part.shape != (0,)] or parts, dim)  # torch skips those


def diff(x: Node, n: int = 1, dim: int = -1, prepend: Node | None = None, append: Node | None = None) -> Node:
    x, dim = cat([each for each in (prepend, x, append) if each] if n else [x], dim), wrapped(dim, x.ndim)
    for _ in range(n):
        pair = [moves.sliced(x, dim, slice(1, None)), moves.sliced(x, dim, slice(None, -1))]
        x = (
            elementwise("ne", torch.ne, pair, {})
            if x.dtype == torch.bool
            else elementwise("sub", torch.sub, pair, {})
        )
    return x


def _running(name: str, x: Node, dim: int) -> Any:
    return getattr(_RESULTS, name)([scanned(name, x, dim), scanned(f"{name} place", x, dim, torch.int64)])


RULES: dict[str, Any] = {
    **{each.__name__: each for each in (mean, cumsum, softmax, log_softmax, diff)},
    **dict.fromkeys(["cat", "concat", "concatenate"], cat),
    **{name: partial(_largest, name) for name in ("amax", "logsumexp")},
    **{name: partial(_symmetric, name) for name in ("amin", "prod", "var", "std", "nansum", "nanmean")},
    **{name: partial(_place_of, name) for name in ("argmax", "argmin")},
    **{name: partial(_extreme, name) for name in ("max", "min")},
    **{name: partial(_running, name) for name in ("cummax", "cummin")},
    "sum": sum_,
    "safe_softmax": safe_softmax,
    "count_nonzero": lambda x, dim=None: sum_(cast(x, torch.bool), dim),
    "median": _median,
    "cdist": cdist,
    "frobenius_norm": lambda x, dim, keepdim=False: _symmetric("norm", x, dim, keepdim=keepdim),
    "all": partial(_quantified, True),
    "any": partial(_quantified, False),
    "stack": lambda tensors, dim=0: cat([moves.unsqueeze(x, dim) for x in tensors], dim),
    "outer": lambda x, vec2: elementwise("mul", torch.mul, [moves.unsqueeze(x, 1), vec2], {}),
    "cumprod": lambda x, dim, dtype=None: scanned("cumprod", _to_sum(x, dtype), dim),
    "logcumsumexp": partial(scanned, "logcumsumexp"),
    "linalg_vector_norm": lambda x, ord=2, dim=None, keepdim=False, dtype=None: _symmetric(
        "norm", x, dim, keepdim=keepdim, ord=ord, dtype=dtype
    ),
    "var_mean": lambda x, dim=None, *settings, **options: (
        _symmetric("var", x, dim, *settings, **options),
        mean(x, dim, settings[1] if settings[1:] else options.get("keepdim", False)),
    ),
    "std_mean": lambda x, dim=None, *settings, **options: (
        _symmetric("std", x, dim, *settings, **options),
        mean(x, dim, settings[1] if settings[1:] else options.get("keepdim", False)),
    ),
}
