"""Tensors that come from no other: factories, random draws, and constants that the model holds."""

import hashlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from compnets.engine.proof.trusted.stops import RANDOM, Unsupported
from compnets.engine.proof.trusted.symbolic import graph, terms
from compnets.engine.proof.trusted.symbolic.graph import (
    Alternative,
    Choice,
    Index,
    Mix,
    Node,
    Rearranged,
    Source,
    known,
)
from compnets.engine.proof.trusted.symbolic.path import CURRENT, assume, decide
from compnets.engine.proof.trusted.symbolic.rules import moves, pointwise
from compnets.engine.proof.trusted.symbolic.rules.pointwise import as_node, cast, elementwise, stand_in
from compnets.engine.proof.trusted.symbolic.terms import Expr, Term

MOST_RUNS = 16  # of equal values, in a constant that is written as a formula


def constant(tensor: Tensor) -> Node:
    """A mask or a range becomes a formula of its index. Any other table is only known to equal itself."""
    shape, dtype, small = tuple(tensor.shape), tensor.dtype, tensor.detach().cpu()
    for dim in range(small.ndim):
        first = small.narrow(dim, 0, min(small.shape[dim], 1))
        small = first if small.stride(dim) == 0 or torch.equal(small, first.expand_as(small)) else small
    dims = [dim for dim, size in enumerate(small.shape) if size > 1]
    line, place = small.flatten(), lambda at: sum(at[dim] for dim in dims)
    if len(dims) == 2 and torch.equal((plane := small.squeeze())[1:, 1:], plane[:-1, :-1]):  # it has bands
        line = torch.cat([plane[1:, 0].flip(0), plane[0]])
        place = lambda at: at[dims[1]] - at[dims[0]] + shape[dims[0]] - 1  # noqa: E731
    elif len(dims) > 1:
        line = line[:0]
    if len(line) and not dtype.is_complex and (cases := along_a_line(line)):
        return Choice(shape, dtype, lambda at: cases(place(at)))
    digest = hashlib.sha256(
        small.resolve_conj().contiguous().flatten().view(torch.uint8).numpy().data
    ).digest()
    is_wild = dtype.is_floating_point and not bool((small.double().abs() < -graph.HALF_MASK).all())
    table = Source("constant", (digest, small.shape, dtype), small.shape, dtype, is_wild)
    return moves.broadcast_to(table, shape)


def along_a_line(line: Tensor) -> Callable[[Expr], list[Alternative]] | None:
    """The cases for an entry of a short list of runs, or of a range. Places outside it take its ends."""
    values, counts = line.unique_consecutive(return_counts=True)
    if bool(values.isnan().any()):
        return None
    is_whole = line.dtype != torch.bool and bool(
        (line == line.double().round()).all() and line.isfinite().all()
    )
    if len(values) > 2 and is_whole and len(steps := line.double().diff().unique()) == 1:
        first, step = int(line[0]), int(steps)
        return lambda place: [Alternative(True, None, first + step * place)]
    numbers, ends = values.tolist(), counts.cumsum(0).tolist()
    is_like_a_mask = len(numbers) == 1 or any(each == 0 or graph.is_mask(each) for each in numbers)
    if len(numbers) > MOST_RUNS or (line.is_floating_point() and not is_like_a_mask):
        return None

    def cases(place: Expr) -> list[Alternative]:
        is_before = [False, *[terms.less(place, end) for end in ends[:-1]], True]
        return [
            Alternative(terms.both(terms.negate(is_before[n]), is_before[n + 1]), None, v)
            for n, v in enumerate(numbers)
        ]

    return cases


def full(size: Any, fill_value: Any, *, dtype: torch.dtype | None = None, **placement: Any) -> Node:
    if isinstance(fill_value, Node):
        raise Unsupported("a tensor gives the value to fill with")
    value = as_node(fill_value, dtype or torch.full((), stand_in(fill_value)).dtype)
    return Rearranged(value, _shape([size]), lambda at: ())


def _shape(sizes: Any) -> list[Expr]:
    shape = moves.listed(sizes)
    if not all(type(each) in (int, Term) for each in shape):
        raise Unsupported("a tensor gives a size")
    for each in shape:
        moves.require(terms.at_most(0, each), "a size is negative")
    return shape


def _draw(shape: Any, dtype: torch.dtype, kind: str, *settings: Any) -> Node:
    assume(RANDOM)
    draw = Source("draw", CURRENT.get().number("draw"), shape, dtype)
    numbers = [each for each in settings if type(each) is Term]
    function = (kind, *[None if type(each) is Term else repr(each) for each in settings])
    result = Mix(function, shape, dtype, lambda at: [(draw, at)], lambda at: numbers)
    result.note = pointwise.UNIFORM if kind == "rand" else None
    return result


_FILLERS: dict[str, Callable[[Any, torch.dtype], Node]] = {
    "zeros": lambda shape, dtype: full(shape, 0, dtype=dtype),
    "ones": lambda shape, dtype: full(shape, 1, dtype=dtype),
    "empty": lambda shape, dtype: Source("memory", None, shape, dtype, wild=True),
    "rand": lambda shape, dtype: _draw(shape, dtype, "rand"),
    "randn": lambda shape, dtype: _draw(shape, dtype, "randn"),
}


def _factories(kind: str) -> dict[str, Callable[..., Node]]:
    def made(*sizes: Any, size: Any = None, dtype: torch.dtype | None = None, **placement: Any) -> Node:
        return _FILLERS[kind](_shape(sizes if size is None else [size]), dtype or torch.get_default_dtype())

    def new(x: Node, *sizes: Any, dtype: torch.dtype | None = None, **options: Any) -> Node:
        return made(*sizes, dtype=dtype or x.dtype, **options)

    return {kind: made, f"new_{kind}": new, f"{kind}_like": lambda x, **options: new(x, x.shape, **options)}


def arange(*ends: Expr, dtype: torch.dtype | None = None, **options: Any) -> Node:
    given = dict(
        zip(
            ("end",) if len(ends) == 1 and "end" not in options else ("start", "end", "step"),
            ends,
            strict=False,
        )
    )
    given = (
        {"start": 0, "step": 1}
        | given
        | {key: options[key] for key in ("start", "end", "step") if key in options}
    )
    has_floats = float in map(type, given.values())
    start, end, step = (
        int(v) if type(v := given[key]) is float and v.is_integer() else v for key in ("start", "end", "step")
    )
    if not all(type(each) in (int, Term) for each in (start, end)) or type(step) is not int:
        raise Unsupported("a range of fractions has an unknown end")
    moves.require(terms.at_most(0, (end - start) * step), "a range runs the wrong way")
    whole = known([-((start - end) // step)], torch.int64, lambda at: start + step * at[0])
    return cast(whole, dtype or (torch.get_default_dtype() if has_floats else torch.int64))


def eye(n: Expr, m: Expr = None, *, dtype: torch.dtype | None = None, **placement: Any) -> Node:
    diagonal = known((n, n if m is None else m), torch.bool, lambda at: terms.equal(*at))
    return cast(diagonal, dtype or torch.get_default_dtype())


def tensor(data: Any, dtype: torch.dtype | None = None, device: Any = None, **placement: Any) -> Node:
    if isinstance(data, list | tuple):
        parts = pointwise.common_type([moves.unsqueeze(tensor(each, dtype), 0) for each in data])
        return moves.joined(parts, 0)
    return moves.alias(node := as_node(data, dtype or torch.as_tensor(stand_in(data)).dtype), node, "maybe")


def _triangle(x: Node, is_kept: Callable[[Expr], Expr]) -> Node:
    return pointwise.where(
        known(x.shape, torch.bool, lambda at: is_kept(at[-1] - at[-2])), x, as_node(0, x.dtype)
    )


def pad(x: Node, pad: Any, mode: str = "constant", value: Any = None) -> Node:
    for place in range(len(pad) // 2):
        before, after = pad[2 * place : 2 * place + 2]
        if before != 0 or after != 0:
            x = _padded(x, x.ndim - 1 - place, before, after, mode, as_node(value or 0, x.dtype))
    return moves.alias(x, x, "never")


def _padded(x: Node, dim: int, before: Expr, after: Expr, mode: str, filler: Node) -> Node:
    size = x.shape[dim]
    moves.require(terms.at_most(0, size + before + after), "padding removes more than there is")
    if mode != "constant" and not decide(terms.both(terms.at_most(0, before), terms.at_most(0, after))):
        raise Unsupported("padding that is not constant also crops")

    def cases(at: Index) -> list[Alternative]:
        own = at[dim] - before
        outside = {
            "replicate": (0, size - 1),
            "reflect": (-own, 2 * size - 2 - own),
            "circular": (own + size, own - size),
        }
        sides = [Alternative(True, x, moves.put(at, dim, each)) for each in outside.get(mode, ())] or [
            Alternative(True, filler, ())
        ] * 2
        is_early, is_late = terms.less(own, 0), terms.at_most(size, own)
        inside = Alternative(terms.within(own, size), x, moves.put(at, dim, own))
        return [sides[0]._replace(when=is_early), inside, sides[1]._replace(when=is_late)]

    return Choice(
        moves.put(x.shape, dim, size + before + after),
        x.dtype,
        cases,
        is_known=x.is_known or mode == "constant",
    )


def dropout(x: Node, p: float, train: bool) -> Node:
    if not (train and p):
        return x
    return elementwise("mul", torch.mul, [x, _draw(x.shape, x.dtype, "dropout", p)], {})


def feature_dropout(x: Node, p: float, train: bool) -> Node:
    if not (train and p):
        return x
    return elementwise(
        "mul", torch.mul, [x, _draw((*x.shape[:2], *[1] * (x.ndim - 2)), x.dtype, "dropout", p)], {}
    )


def bernoulli(x: Node, *, generator: Any = None) -> Node:
    draws = _draw(x.shape, x.dtype, "bernoulli")
    return Mix("bernoulli", x.shape, x.dtype, lambda at: [(x, at), (draws, at)])


def linspace(
    start: float, end: float, steps: Expr, *, dtype: torch.dtype | None = None, **placement: Any
) -> Node:
    ends = [as_node(each) for each in (start, end)]
    return Mix(
        "linspace",
        (steps,),
        dtype or torch.get_default_dtype(),
        lambda at: [(each, ()) for each in ends],
        lambda at: (*at, steps),
    )


def diag_embed(x: Node) -> Node:
    return pointwise.where(eye(x.shape[-1], dtype=torch.bool), moves.unsqueeze(x, -1), as_node(0, x.dtype))


def _redrawn(kind: str) -> Callable[..., Node]:
    """In place, as in `x.normal_(0, 1)`."""

    def rule(x: Node, *settings: Any, generator: Any = None, **named: Any) -> Node:
        if any(isinstance(each, Node) for each in (*settings, *named.values())) or not isinstance(x, Node):
            raise Unsupported("a tensor sets a draw")
        return _draw(x.shape, x.dtype, kind, *settings, *named, *named.values())

    return rule


def randint(*args: Any, size: Any = None, dtype: torch.dtype = torch.int64, **options: Any) -> Node:
    ends, shape = (args[:-1], args[-1]) if size is None else (args, size)
    return _draw(_shape([shape]), dtype, "randint", *ends, options.get("low"), options.get("high"))


def to(x: Node, *args: Any, copy: bool = False, **options: Any) -> Node:
    named = [each.dtype if isinstance(each, Node) else each for each in (*args, *options.values())]
    result = cast(x, next((each for each in named if isinstance(each, torch.dtype)), x.dtype))
    moves_on = any(
        torch.device(each).type != CURRENT.get().device.type
        for each in named
        if isinstance(each, str | torch.device)
    )
    if copy or moves_on or True in args[2:] or "memory_format" in options:
        return moves.alias(result, x, "maybe")
    return result


def type_as(x: Node, other: Any) -> Node:
    return cast(x, other.dtype)


_CASTS = {"float": torch.float32, "double": torch.float64, "half": torch.float16, "bfloat16": torch.bfloat16}
_CASTS |= {
    "long": torch.int64,
    "int": torch.int32,
    "short": torch.int16,
    "byte": torch.uint8,
    "bool": torch.bool,
}
RULES: dict[str, Any] = {
    **{name: rule for kind in _FILLERS for name, rule in _factories(kind).items()},
    **{each.__name__: each for each in (full, arange, eye, tensor, pad, dropout, randint, to)},
    **{each.__name__: each for each in (feature_dropout, bernoulli, linspace, diag_embed)},
    **{name: lambda x, dtype=dtype: cast(x, dtype) for name, dtype in _CASTS.items()},
    **{f"{kind}_": _redrawn(kind) for kind in ("uniform", "normal", "bernoulli", "exponential")},
    "native_dropout": lambda x, p, train: (
        dropout(x, p, train is not False),
        _draw(x.shape, torch.bool, "kept"),
    ),
    "as_tensor": tensor,
    "scalar_tensor": lambda value, dtype=None, **placement: tensor(value, dtype or torch.get_default_dtype()),
    "new_tensor": lambda x, data, dtype=None, **placement: tensor(data, dtype or x.dtype),
    "new_full": lambda x, size, fill_value, dtype=None, **placement: full(
        size, fill_value, dtype=dtype or x.dtype
    ),
    "full_like": lambda x, fill_value, dtype=None, **placement: full(
        x.shape, fill_value, dtype=dtype or x.dtype
    ),
    "fill": lambda x, value: moves.broadcast_to(as_node(value, x.dtype), x.shape),
    "zero": lambda x: full(x.shape, 0, dtype=x.dtype),
    "copy": lambda x, src, non_blocking=False: moves.broadcast_to(as_node(src, x.dtype), x.shape),
    "type_as": type_as,
    "type": lambda x, dtype: type_as(x, torch.empty(0).type(dtype)),
    "cpu": lambda x: to(x, "cpu"),
    "cuda": lambda x, *where, **options: to(x, "cuda"),
    "tril": lambda x, diagonal=0: _triangle(x, lambda ahead: terms.at_most(ahead, diagonal)),
    "triu": lambda x, diagonal=0: _triangle(x, lambda ahead: terms.at_most(diagonal, ahead)),
}
