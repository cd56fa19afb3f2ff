"""Whole layers: attention, norms, convolutions, pooling and recurrences."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import torch

from compnets.engine.proof.trusted.stops import RANDOM, Unsupported
from compnets.engine.proof.trusted.symbolic import graph, terms
from compnets.engine.proof.trusted.symbolic.graph import Index, Mix, Node, Summand, known
from compnets.engine.proof.trusted.symbolic.path import Fractional, assume, plain
from compnets.engine.proof.trusted.symbolic.rules import mixing, moves, pointwise, sources
from compnets.engine.proof.trusted.symbolic.rules.moves import broadcast_to, wrapped
from compnets.engine.proof.trusted.symbolic.terms import Expr


def joint(function: Hashable, shape: Sequence[Expr], dtype: torch.dtype, *operands: Node | None) -> Node:
    """An unknown function of operands that broadcast to the shape."""
    nodes = [broadcast_to(each, shape) for each in operands if each is not None]
    present = tuple(each is not None for each in operands)
    return Mix(
        (function, present),
        shape,
        dtype,
        lambda at: [(each, at) for each in nodes],
        wild=graph.may_be_extreme(*nodes),
    )


def scaled_dot_product_attention(
    query: Node,
    key: Node,
    value: Node,
    attn_mask: Node | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Node:
    """As its documentation spells it out, so that it equals any call that differs only in its mask's form."""
    query, key, value = mixing.in_product_type(query, key, value)
    if enable_gqa:
        key, value = (
            moves.repeat_interleave(each, query.shape[-3] // each.shape[-3], -3) for each in (key, value)
        )
    scale = Fractional("the usual scale", (query.shape[-1],)) if scale is None else scale
    scores = pointwise.elementwise(
        "mul", torch.mul, [mixing.matmul(query, moves.transpose(key, -2, -1)), scale], {}
    )
    if is_causal:
        is_seen = known(scores.shape, torch.bool, lambda at: terms.at_most(at[-1], at[-2]))
        scores = pointwise.where(is_seen, scores, -torch.inf)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        scores = pointwise.where(attn_mask, scores, -torch.inf)
    elif attn_mask is not None:
        scores = mixing.plus(scores, attn_mask)
    return mixing.matmul(sources.dropout(mixing.softmax(scores, -1), dropout_p, train=True), value)


def _normalised(
    kind: str,
    x: Node,
    normalized_shape: Sequence[Expr],
    weight: Node | None = None,
    *rest: Any,
    **options: Any,
) -> Node:
    statistics = mixing.reduced(kind, x, list(range(x.ndim - len(normalized_shape), x.ndim)))
    given = (*rest, *options.values())
    function = (kind, *[repr(each) for each in given if not isinstance(each, Node)])
    return joint(
        function, x.shape, x.dtype, x, statistics, weight, *[each for each in given if isinstance(each, Node)]
    )


def _by_channel(x: Node, *settings: Node | None) -> list[Node | None]:
    return [each and moves.reshaped(each, (each.shape[0], *[1] * (x.ndim - 2))) for each in settings]


def _channel_norm(
    kind: str,
    x: Node,
    weight: Node | None,
    bias: Node | None,
    mean: Node | None,
    variance: Node | None,
    own_statistics: bool,
    momentum: float,
    eps: float,
    cudnn: bool,
) -> Node:
    """The tracer knows that the running statistics are written."""
    dims = [dim for dim in range(x.ndim) if dim > 1 or (dim == 0 and kind == "batch")]
    statistics = [mixing.reduced(kind, x, dims)] if own_statistics else _by_channel(x, mean, variance)
    return joint((kind, eps), x.shape, x.dtype, x, *_by_channel(x, weight, bias), *statistics)


def group_norm(
    x: Node,
    num_groups: int,
    weight: Node | None = None,
    bias: Node | None = None,
    eps: float = 1e-5,
    cudnn: bool = True,
) -> Node:
    grouped = moves.unflatten(x, 1, (num_groups, -1))
    statistics = broadcast_to(mixing.reduced("group", grouped, list(range(2, grouped.ndim))), grouped.shape)
    return joint(
        ("group", eps),
        x.shape,
        x.dtype,
        x,
        moves.reshaped(statistics, x.shape),
        *_by_channel(x, weight, bias),
    )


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
    x, weight = mixing.in_product_type(x, weight)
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
    return mixing.plus(result, *_by_channel(result, bias))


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
    x, weight = mixing.in_product_type(x, weight)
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
    return mixing.plus(result, *_by_channel(result, bias))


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
        return mixing.along((name, repr(settings)), x, dims, sizes)
    if not all(type(each) in (int, float) and each == int(each) for each in settings[-1]):
        raise Unsupported("it resizes by a fraction")
    factors = [int(each) for each in settings[-1]]
    if "nearest" not in name or any(each & (each - 1) for each in factors):  # 1 / 3 is rounded in the kernel
        return mixing.along(
            (name, repr(settings)), x, dims, [x.shape[d] * n for d, n in zip(dims, factors, strict=True)]
        )
    for dim, factor in zip(dims, factors, strict=True):
        x = moves.repeat_interleave(x, factor, dim)
    return x


def _recurrent(
    kind: str,
    x: Node,
    hx: Any,
    params: Sequence[Node],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Node, ...]:
    if not isinstance(has_biases, bool):
        raise Unsupported("a packed sequence has no rule")
    if dropout and train:
        assume(RANDOM)
    states = list(hx) if isinstance(hx, list | tuple) else [hx]
    (steps,) = mixing.in_product_type(moves.transpose(x, 0, 1) if batch_first else x)  # [time, batch, width]
    length, rows, width = steps.shape
    start = [moves.reshaped(mixing.along("state", each, [0, 2], [1, 1]), (rows,)) for each in states]
    weights = [mixing.whole(each) for each in params]

    def result(name: Hashable, shape: Sequence[Expr], is_causal: bool) -> Node:
        return Mix(
            (kind, name, num_layers, bidirectional),
            shape,
            steps.dtype,
            reads=lambda at: [*[(each, (at[1],)) for each in start], *[(each, ()) for each in weights]],
            numbers=lambda at: (at[0], at[2]),
            over=(length, width),
            summand=lambda at, j: Summand(
                not is_causal or terms.at_most(j[0], at[0]), [(steps, (j[0], at[1], j[1]))], j
            ),
        )

    outputs = result("outputs", (length, rows, states[0].shape[2] * (1 + bidirectional)), not bidirectional)
    finals = [result(place, state.shape, is_causal=False) for place, state in enumerate(states)]
    return moves.transpose(outputs, 0, 1) if batch_first else outputs, *finals


def _cell(kind: str, x: Node, hx: Any, *params: Node | None) -> Any:
    states = list(hx) if isinstance(hx, list | tuple) else [hx]
    rows = [mixing.along("row", each, [1], [state.shape[1]]) for each in (x, *states) for state in states[:1]]
    weights = [each and mixing.whole(each) for each in params]
    results = [joint((kind, place), rows[0].shape, x.dtype, *rows, *weights) for place in range(len(states))]
    return tuple(results) if kind == "lstm" else results[0]


def _by_table(name: str, dtype: torch.dtype, x: Node, table: Any, **options: Any) -> Node:
    """A function of each element, and of a whole table."""
    whole = mixing.whole(pointwise.as_node(table))
    return joint((name, repr(options)), x.shape, torch.int32 if options.get("out_int32") else dtype, x, whole)


def prelu(x: Node, weight: Node) -> Node:
    return joint(
        "prelu",
        x.shape,
        x.dtype,
        x,
        *_by_channel(x, weight) if x.ndim > 1 and weight.ndim else [mixing.whole(weight)],
    )


def cosine_similarity(x1: Node, x2: Node, dim: int = 1, eps: float = 1e-8) -> Node:
    pairs = joint("pair", moves.broadcast_shapes(x1.shape, x2.shape), x1.dtype, x1, x2)
    return moves.select(mixing.reduced(("cosine", eps), pairs, [wrapped(dim, pairs.ndim)]), dim, 0)


def bilinear(x1: Node, x2: Node, weight: Node, bias: Node | None = None) -> Node:
    return mixing.plus(mixing.einsum("...i,...j,oij->...o", [x1, x2, weight]), bias)


def glu(x: Node, dim: int = -1) -> Node:
    one, other = moves.chunk(x, 2, dim)
    return joint("glu", one.shape, x.dtype, one, other)


def cross_entropy_loss(
    x: Node,
    target: Node,
    weight: Node | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Node:
    dim = min(1, x.ndim - 1)
    scores = [
        moves.select(mixing.along("classes", each, [dim], [1]), dim, 0) if each.ndim == x.ndim else each
        for each in (x, target)
    ]
    losses = joint(
        ("loss", ignore_index, label_smoothing),
        scores[0].shape,
        x.dtype,
        *scores,
        weight and mixing.whole(weight),
    )
    return joint(reduction, (), x.dtype, mixing.whole(losses), mixing.whole(target)) if reduction else losses


def _distance(name: str, x: Node, target: Node, reduction: int = 1, *settings: float) -> Node:
    losses = joint((name, settings), moves.broadcast_shapes(x.shape, target.shape), x.dtype, x, target)
    return joint(reduction, (), x.dtype, mixing.whole(losses)) if reduction else losses


def _fourier(name: str, x: Node, n: Expr = None, dim: int = -1, norm: str | None = None) -> Node:
    x, dim = pointwise.as_float(x), wrapped(dim, x.ndim)
    length = n if n is not None else 2 * (x.shape[dim] - 1) if name == "irfft" else x.shape[dim]
    dtype = x.dtype.to_real() if name == "irfft" else x.dtype.to_complex()
    result = mixing.along((name, norm), x, [dim], [length // 2 + 1 if name == "rfft" else length], dtype)
    return joint(name, result.shape, dtype, result, pointwise.as_node(length))


def view_as_complex(x: Node) -> Node:
    parts = [moves.select(x, -1, each) for each in (0, 1)]
    return joint("complex", parts[0].shape, x.dtype.to_complex(), *parts)


def view_as_real(x: Node) -> Node:
    return Mix("part", (*x.shape, 2), x.dtype.to_real(), lambda at: [(x, at[:-1])], lambda at: at[-1:])


_RANKS = (1, 2, 3)
_KINDS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_RESAMPLINGS = {"upsample_linear1d": 1, "upsample_bilinear2d": 2, "upsample_bicubic2d": 2}
_RESAMPLINGS |= {
    f"{kind}{rank}d": rank for kind in ("upsample_nearest", "adaptive_avg_pool") for rank in _RANKS
}
RULES: dict[str, Any] = {
    **{each.__name__: each for each in (prelu, cosine_similarity, bilinear)},
    **{f"{kind}_loss": partial(_distance, kind) for kind in ("mse", "l1", "smooth_l1", "huber")},
    "bucketize": partial(_by_table, "bucketize", torch.int64),
    "isin": partial(_by_table, "isin", torch.bool),
    **{
        each.__name__: each
        for each in (
            scaled_dot_product_attention,
            group_norm,
            glu,
            cross_entropy_loss,
            view_as_complex,
            view_as_real,
        )
    },
    **{f"{kind}_norm": partial(_normalised, kind) for kind in ("layer", "rms")},
    **{f"{kind}_norm": partial(_channel_norm, kind) for kind in ("batch", "instance")},
    **{f"conv{rank}d": partial(_convolution, rank) for rank in _RANKS},
    **{f"conv_transpose{rank}d": partial(_transposed, rank) for rank in _RANKS},
    **{f"avg_pool{rank}d": partial(_average, rank) for rank in _RANKS},
    **{f"max_pool{rank}d": partial(_maximum, rank) for rank in _RANKS},
    **{name: partial(_resampled, name, rank) for name, rank in _RESAMPLINGS.items()},
    **{kind: partial(_recurrent, kind) for kind in _KINDS},
    **{f"{kind}_cell": partial(_cell, kind) for kind in _KINDS},
    **{f"fft_{name}": partial(_fourier, name) for name in ("fft", "ifft", "rfft", "irfft")},
}
