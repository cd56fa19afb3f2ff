"""Layers that slide a window: convolutions, pooling and resampling."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

from compnets.engine.proof.trusted.stops import Unsupported
from compnets.engine.proof.trusted.symbolic import graph, terms
from compnets.engine.proof.trusted.symbolic.graph import Index, Mix, Node, Summand
from compnets.engine.proof.trusted.symbolic.path import plain
from compnets.engine.proof.trusted.symbolic.rules import mixing, moves, products, sources
from compnets.engine.proof.trusted.symbolic.rules.layers import by_channel
from compnets.engine.proof.trusted.symbolic.terms import Expr


def _each(value: Any, rank: int) -> list[int]:
    values = [plain(each) for each in moves.listed([value])]
    return values * rank if len(values) == 1 else values


def _windows(
    sizes: Sequence[Expr], kernel: Sequence[Expr], stride: list[int], padding: list[int], dilation: list[int]
) -> list[Expr]:
    """How many fit along each dimension."""
    spare = [n + 2 * p - d * (k - 1) - 1 for n, k, p, d in zip(sizes, kernel, padding, dilation, strict=True)]
    moves.require(
        terms.both(*[terms.at_most(0, each) for each in spare]), "the kernel is larger than the input"
    )
    return [each // step + 1 for each, step in zip(spare, stride, strict=True)]


def _convolution(
    rank: int,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Node:
    if x.ndim == rank + 1:
        return moves.select(
            _convolution(rank, moves.unsqueeze(x, 0), weight, bias, stride, padding, dilation, groups), 0, 0
        )
    x, weight = products.in_product_type(x, weight)
    steps, gaps = _each(stride, rank), _each(dilation, rank)
    if padding == "same":
        reach = [gap * (size - 1) for gap, size in zip(gaps, weight.shape[2:], strict=True)]
        x = sources.pad(x, [side for each in reversed(reach) for side in (each // 2, each - each // 2)])
    margins = _each(0 if isinstance(padding, str) else padding, rank)
    is_nonzero = mixing.nonzero_factors(x, weight)

    def summand(at: Index, taps: Index) -> Summand:
        places = [
            i * s - p + d * k for i, s, p, d, k in zip(at[2:], steps, margins, gaps, taps[1:], strict=True)
        ]
        channel = at[1] // (weight.shape[0] // groups) * weight.shape[1] + taps[0]
        reads = [(x, (at[0], channel, *places)), (weight, (at[1], *taps))]
        return Summand(terms.both(*map(terms.within, places, x.shape[2:]), is_nonzero(reads)), reads)

    shape = (x.shape[0], weight.shape[0], *_windows(x.shape[2:], weight.shape[2:], steps, margins, gaps))
    result = Mix(
        "sum of products",
        shape,
        x.dtype,
        over=weight.shape[1:],
        summand=summand,
        wild=graph.may_be_extreme(x),
    )
    return products.plus(result, *by_channel(result, bias))


def _transposed(
    rank: int,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Node:
    if x.ndim != rank + 2:
        raise Unsupported("it has no batch")
    x, weight = products.in_product_type(x, weight)
    steps, margins, extras, gaps = (_each(each, rank) for each in (stride, padding, output_padding, dilation))
    inputs = weight.shape[0] // groups

    def summand(at: Index, taps: Index) -> Summand:
        spread = [i + p - d * k for i, p, d, k in zip(at[2:], margins, gaps, taps[1:], strict=True)]
        places = [each // step for each, step in zip(spread, steps, strict=True)]
        is_hit = [
            terms.equal(place * step, each) for place, step, each in zip(places, steps, spread, strict=True)
        ]
        channel = at[1] // weight.shape[1] * inputs + taps[0]
        reads = [(x, (at[0], channel, *places)), (weight, (channel, at[1] % weight.shape[1], *taps[1:]))]
        return Summand(terms.both(*is_hit, *map(terms.within, places, x.shape[2:])), reads)

    settings = zip(x.shape[2:], weight.shape[2:], steps, margins, gaps, extras, strict=True)
    sizes = [(n - 1) * s - 2 * p + d * (k - 1) + extra + 1 for n, k, s, p, d, extra in settings]
    shape, over = (x.shape[0], weight.shape[1] * groups, *sizes), (inputs, *weight.shape[2:])
    result = Mix("sum of products", shape, x.dtype, over=over, summand=summand, wild=graph.may_be_extreme(x))
    return products.plus(result, *by_channel(result, bias))


def _pooled(
    function: Hashable,
    rank: int,
    x: Node,
    kernel: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
) -> Node:
    if ceil_mode:
        raise Unsupported("its last window has no rule")
    window, steps, margins, gaps = (
        _each(each, rank) for each in (kernel, stride or kernel, padding, dilation)
    )
    sizes = x.shape[-rank:]

    def summand(at: Index, taps: Index) -> Summand:
        places = [
            i * s - p + d * k for i, s, p, d, k in zip(at[-rank:], steps, margins, gaps, taps, strict=True)
        ]
        return Summand(terms.both(*map(terms.within, places, sizes)), [(x, (*at[:-rank], *places))])

    shape = (*x.shape[:-rank], *_windows(sizes, window, steps, margins, gaps))
    return Mix(
        (function, *window), shape, x.dtype, over=window, summand=summand, wild=graph.may_be_extreme(x)
    )


def _average(
    rank: int,
    x: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> Node:
    return _pooled(
        ("average", count_include_pad, divisor_override), rank, x, kernel_size, stride, padding, 1, ceil_mode
    )


def _maximum(
    rank: int,
    x: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Node:
    if return_indices:
        raise Unsupported("its indices have no rule")
    return _pooled("maximum", rank, x, kernel_size, stride, padding, dilation, ceil_mode)


def _resampled(name: str, rank: int, x: Node, output_size: Any, *settings: Any) -> Node:
    """To other sizes in the last dimensions. Only repeating each element is followed exactly."""
    dims = range(x.ndim - rank, x.ndim)
    if output_size is not None:
        sizes = moves.listed([output_size])
        sizes = [
            old if new is None else new
            for old, new in zip(x.shape[-rank:], sizes * (rank // len(sizes)), strict=True)
        ]
        return mixing.along((name, graph.spelt(settings)), x, dims, sizes)
    if not all(type(each) in (int, float) and each == int(each) for each in settings[-1]):
        raise Unsupported("it resizes by a fraction")
    factors = [int(each) for each in settings[-1]]
    if "nearest" not in name or any(each & (each - 1) for each in factors):  # 1 / 3 is rounded in the kernel
        return mixing.along(
            (name, graph.spelt(settings)),
            x,
            dims,
            [x.shape[d] * n for d, n in zip(dims, factors, strict=True)],
        )
    for dim, factor in zip(dims, factors, strict=True):
        x = moves.repeat_interleave(x, factor, dim)
    return x


_RANKS = (1, 2, 3)
_RESAMPLINGS = {"upsample_linear1d": 1, "upsample_bilinear2d": 2, "upsample_bicubic2d": 2}
_RESAMPLINGS |= {
    f"{kind}{rank}d": rank for kind in ("upsample_nearest", "adaptive_avg_pool") for rank in _RANKS
}
RULES: dict[str, Any] = {
    **{f"conv{rank}d": partial(_convolution, rank) for rank in _RANKS},
    **{f"conv_transpose{rank}d": partial(_transposed, rank) for rank in _RANKS},
    **{f"avg_pool{rank}d": partial(_average, rank) for rank in _RANKS},
    **{f"max_pool{rank}d": partial(_maximum, rank) for rank in _RANKS},
    **{name: partial(_resampled, name, rank) for name, rank in _RESAMPLINGS.items()},
}
