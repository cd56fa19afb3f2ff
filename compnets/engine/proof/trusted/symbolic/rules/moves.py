"""Functions that only move elements. Each says where an element of its result comes from.

A rule has the name and the signature of torch's function, with nodes for tensors and formulas for sizes.
Where torch would raise, a rule may say anything, since no law speaks of such a call. But it must not raise
where torch would not: that would take sizes out of the proof.
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import Any

from compnets.engine.proof.trusted.stops import Unsupported
from compnets.engine.proof.trusted.symbolic import terms
from compnets.engine.proof.trusted.symbolic.graph import Alternative, Choice, Index, Node, Rearranged, Shape
from compnets.engine.proof.trusted.symbolic.path import decide, plain
from compnets.engine.proof.trusted.symbolic.terms import Expr, Term


class Refused(RuntimeError):
    """torch raises at every size that goes this way."""


def same(one: Expr, other: Expr) -> bool:
    return decide(terms.equal(one, other))


def require(condition: Expr, what: str) -> None:
    if not decide(condition):
        raise Refused(what)


def listed(values: Sequence[Any]) -> list[Any]:
    """Sizes and dimensions may be given one by one, or as one list."""
    return list(values[0] if len(values) == 1 and isinstance(values[0], tuple | list) else values)


def wrapped(dim: int, ndim: int) -> int:
    return plain(dim) % max(ndim, 1)


def put(values: Sequence[Expr], dim: int, *new: Expr) -> tuple[Expr, ...]:
    """With `new` in the place of one entry."""
    return (*values[:dim], *new, *values[dim + 1 :])


def broadcast_shapes(*shapes: Shape) -> Shape:
    result: list[Expr] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if result[dim] == 1:
                result[dim] = size
            elif size != 1 and not same(size, result[dim]) and not same(size, 1):
                require(terms.equal(result[dim], 1), "the shapes do not broadcast")
                result[dim] = size
    return tuple(result)


def broadcast_to(x: Node, size: Sequence[Expr]) -> Node:
    if x.shape == tuple(size):
        return x
    offset = len(size) - x.ndim
    require(offset >= 0, "a tensor has too many dimensions to broadcast")
    is_kept = [own != 1 and same(own, new) for own, new in zip(x.shape, size[offset:], strict=True)]
    for own, kept in zip(x.shape, is_kept, strict=True):
        require(kept or terms.equal(own, 1), "the shapes do not broadcast")
    return Rearranged(
        x, size, lambda at: tuple([i * k for i, k in zip(at[offset:], is_kept, strict=True)]), shares="always"
    )


def expand(x: Node, *sizes: Any, size: Any = None) -> Node:
    wanted = listed(sizes) if size is None else list(size)
    own = (*[1] * (len(wanted) - x.ndim), *x.shape)
    return alias(
        broadcast_to(x, [old if new == -1 else new for old, new in zip(own, wanted, strict=True)]), x
    )


def alias(result: Node, x: Node, shares: str = "always") -> Node:
    """A view is a tensor of its own, even when it changes nothing."""
    if result is not x:
        return result
    view = Rearranged(x, x.shape, lambda at: at, lambda at: (True, at), shares)
    view.note = x.note
    return view


def reshaped(x: Node, shape: Sequence[Expr], shares: str = "maybe") -> Node:
    groups = _groups(x.shape, tuple(shape))

    def converted(at: Index, old: Shape, new: Shape, side: int) -> Index:
        result: list[Expr] = []
        for group in groups:
            (start, stop), (first, last) = group[side], group[1 - side]
            flat: Expr = 0
            for dim in range(start, stop):
                flat = flat * old[dim] + at[dim]
            for dim in range(first, last):
                stride = terms.product(new[dim + 1 : last]) if dim + 1 < last else 1
                result.append(flat // stride if stride != 0 else 0)
                flat = flat - result[-1] * stride
        return tuple(result)

    to = lambda at: converted(at, tuple(shape), x.shape, 1)  # noqa: E731
    return Rearranged(x, shape, to, lambda at: (True, converted(at, x.shape, tuple(shape), 0)), shares)


def _groups(old: Shape, new: Shape) -> list[tuple[tuple[int, int], tuple[int, int]]]:
    """Runs of dimensions with equal products, which a reshape keeps apart."""
    groups, start, first = [], 0, 0
    for stop in range(1, len(old)):
        ends = [
            last
            for last in range(first, len(new))
            if terms.product(new[first : last + 1]) == terms.product(old[start:stop])
        ]
        if ends and ends[0] + 1 < len(new):
            groups.append(((start, stop), (first, ends[0] + 1)))
            start, first = stop, ends[0] + 1
    return [*groups, ((start, len(old)), (first, len(new)))]


def _completed(count: Expr, sizes: list[Expr]) -> list[Expr]:
    """With the size that -1 stands for."""
    if not all(type(each) in (int, Term) for each in sizes):
        raise Unsupported("it reads a number's bits, or takes a size from a tensor")
    if any(type(each) is Term and not decide(terms.at_most(0, each)) for each in sizes):
        raise Unsupported("a size that is computed may be -1")
    if -1 in sizes:
        rest = terms.product(each for each in sizes if each != -1)
        require(terms.less(0, rest), "the size that -1 stands for is ambiguous")
        sizes = [count // rest if each == -1 else each for each in sizes]
    require(terms.equal(terms.product(sizes), count), "the shape does not fit the number of elements")
    return sizes


def reshape(x: Node, *sizes: Any, shape: Any = None) -> Node:
    return reshaped(x, _completed(terms.product(x.shape), listed(sizes) if shape is None else list(shape)))


def view(x: Node, *sizes: Any, size: Any = None) -> Node:
    return reshaped(
        x, _completed(terms.product(x.shape), listed(sizes) if size is None else list(size)), "always"
    )


def flatten(x: Node, start_dim: int = 0, end_dim: int = -1) -> Node:
    start, stop = wrapped(start_dim, x.ndim), wrapped(end_dim, x.ndim) + 1
    return reshaped(x, (*x.shape[:start], terms.product(x.shape[start:stop]), *x.shape[stop:]))


def unflatten(x: Node, dim: int, sizes: Sequence[Expr]) -> Node:
    dim = wrapped(dim, x.ndim)
    return reshaped(x, put(x.shape, dim, *_completed(x.shape[dim], list(sizes))), "always")


def unsqueeze(x: Node, dim: int) -> Node:
    dim = wrapped(dim, x.ndim + 1)
    shape = (*x.shape[:dim], 1, *x.shape[dim:])
    return Rearranged(
        x, shape, lambda at: put(at, dim), lambda at: (True, (*at[:dim], 0, *at[dim:])), "always"
    )


def squeeze(x: Node, *dims: Any, dim: Any = None) -> Node:
    named = listed(dims if dim is None else [dim]) or range(x.ndim)
    result = x
    for each in sorted({wrapped(each, x.ndim) for each in named}, reverse=True) if x.ndim else ():
        result = select(result, each, 0) if same(x.shape[each], 1) else result
    return alias(result, x)


def permute(x: Node, *order: Any, dims: Any = None) -> Node:
    new = [wrapped(each, x.ndim) for each in (listed(order) if dims is None else dims)]
    old = [new.index(dim) for dim in range(x.ndim)]
    back = lambda at: (True, tuple([at[dim] for dim in new]))  # noqa: E731
    return Rearranged(
        x, [x.shape[dim] for dim in new], lambda at: tuple([at[dim] for dim in old]), back, "always"
    )


def transpose(x: Node, dim0: int, dim1: int) -> Node:
    one, other = wrapped(dim0, x.ndim), wrapped(dim1, x.ndim)
    return permute(x, [{one: other, other: one}.get(dim, dim) for dim in range(x.ndim)])


def movedim(x: Node, source: Any, destination: Any) -> Node:
    pairs = zip(listed([destination]), listed([source]), strict=True)
    placed = {wrapped(new, x.ndim): wrapped(old, x.ndim) for new, old in pairs}
    rest = iter([dim for dim in range(x.ndim) if dim not in placed.values()])
    return permute(x, [placed[dim] if dim in placed else next(rest) for dim in range(x.ndim)])


def select(x: Node, dim: int, index: Expr) -> Node:
    dim = wrapped(dim, x.ndim)
    place = index + x.shape[dim] if decide(terms.less(index, 0)) else index
    require(terms.within(place, x.shape[dim]), "an index is out of range")
    back = lambda at: (terms.equal(at[dim], place), put(at, dim))  # noqa: E731
    return Rearranged(x, put(x.shape, dim), lambda at: (*at[:dim], place, *at[dim:]), back, "always")


def stretch(x: Node, dim: int, start: Expr, length: Expr, step: int = 1) -> Node:
    """`length` elements from `start`, all of which exist."""

    def back(at: Index) -> tuple[Expr, Index]:
        own = (at[dim] - start) // step
        return terms.both(terms.within(own, length), terms.equal(start + step * own, at[dim])), put(
            at, dim, own
        )

    return Rearranged(
        x, put(x.shape, dim, length), lambda at: put(at, dim, start + step * at[dim]), back, "always"
    )


def sliced(x: Node, dim: int, part: slice) -> Node:
    size, step = x.shape[dim], 1 if part.step is None else plain(part.step)

    def end(value: Expr, default: Expr) -> Expr:
        if value is None:
            return default
        if type(value) not in (int, Term):
            raise Unsupported("a slice ends at the value of a tensor")
        if decide(terms.less(value, 0)):
            return value + size if decide(terms.at_most(0, value + size)) else 0
        return value if decide(terms.at_most(value, size)) else size

    start, stop = end(part.start, 0), end(part.stop, size)
    length = (stop - start + step - 1) // step if decide(terms.at_most(start, stop)) else 0
    return stretch(x, dim, start, length, step)


def narrow(x: Node, dim: int, start: Expr, length: Expr) -> Node:
    dim = wrapped(dim, x.ndim)
    start = start + x.shape[dim] if decide(terms.less(start, 0)) else start
    require(terms.at_most(start + length, x.shape[dim]), "a slice ends past the tensor")
    return stretch(x, dim, start, length)


def split(x: Node, split_size: Any, dim: int = 0) -> tuple[Node, ...]:
    dim = wrapped(dim, x.ndim)
    size, sizes = x.shape[dim], split_size
    if not isinstance(sizes, list | tuple):
        count = 1 if decide(terms.at_most(size, split_size)) else plain(-(-size // split_size))
        sizes = [*[split_size] * (count - 1), size - (count - 1) * split_size]
    require(terms.equal(sum(sizes), size), "the parts do not add up")
    return tuple(
        stretch(x, dim, start, each) for start, each in zip(accumulate([0, *sizes]), sizes, strict=False)
    )


def chunk(x: Node, chunks: int, dim: int = 0) -> tuple[Node, ...]:
    size = x.shape[dim]
    if size == 0:
        raise Unsupported("an empty tensor is cut")
    each = -(-size // plain(chunks))
    count = next(count for count in range(1, chunks + 1) if decide(terms.at_most(size, count * each)))
    return split(x, [*[each] * (count - 1), size - (count - 1) * each], dim)


def tensor_split(x: Node, indices: Any, dim: int = 0) -> tuple[Node, ...]:
    if not isinstance(indices, list | tuple):
        raise Unsupported("it is given no list of places")
    return tuple(sliced(x, wrapped(dim, x.ndim), slice(*ends)) for ends in pairwise([None, *indices, None]))


def diagonal(x: Node, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Node:
    square, rows, columns = movedim(x, [dim1, dim2], [-2, -1]), max(-plain(offset), 0), max(offset, 0)
    ends = [square.shape[-2] - rows, square.shape[-1] - columns]
    length = ends[0] if decide(terms.at_most(*ends)) else ends[1]
    shape = (*square.shape[:-2], length if decide(terms.at_most(0, length)) else 0)
    return Rearranged(square, shape, lambda at: (*at[:-1], at[-1] + rows, at[-1] + columns), shares="always")


def _at_least(ndim: int, x: Node) -> Node:
    return x if x.ndim >= ndim else _at_least(ndim, unsqueeze(x, 0))


def meshgrid(*tensors: Any, indexing: str = "ij") -> tuple[Node, ...]:
    lines = [_at_least(1, each) for each in listed(tensors)]
    shape = [each.shape[0] for each in lines]
    grids = [
        Rearranged(each, shape, itemgetter(slice(dim, dim + 1)), shares="always")
        for dim, each in enumerate(lines)
    ]
    return tuple(transpose(each, 0, 1) if indexing == "xy" and len(shape) > 1 else each for each in grids)


def unbind(x: Node, dim: int = 0) -> tuple[Node, ...]:
    return tuple(select(x, dim, place) for place in range(plain(x.shape[dim])))


def joined(parts: Sequence[Node], dim: int) -> Node:
    """Of parts that have one type."""
    dim = wrapped(dim, parts[0].ndim)
    for part in parts[1:]:
        pairs = zip(put(part.shape, dim), put(parts[0].shape, dim), strict=True)
        require(terms.both(*[terms.equal(*pair) for pair in pairs]), "the shapes cannot be joined")
    starts = list(accumulate([0, *[part.shape[dim] for part in parts]]))

    def cases(at: Index) -> list[Alternative]:
        is_before = [False, *[terms.less(at[dim], start) for start in starts[1:-1]], True]
        return [
            Alternative(
                terms.both(terms.negate(is_before[n]), is_before[n + 1]),
                part,
                put(at, dim, at[dim] - starts[n]),
            )
            for n, part in enumerate(parts)
        ]

    shape = put(parts[0].shape, dim, starts[-1])
    return Choice(shape, parts[0].dtype, cases, is_known=any(part.is_known for part in parts))


def repeat(x: Node, *counts: Any, repeats: Any = None) -> Node:
    times = listed(counts) if repeats is None else list(repeats)
    own = (*[1] * (len(times) - x.ndim), *x.shape)
    offset = len(own) - x.ndim

    def to(at: Index) -> Index:
        return tuple([i if n == 1 else i % size for i, n, size in zip(at, times, own, strict=True)][offset:])

    return Rearranged(x, [count * size for count, size in zip(times, own, strict=True)], to)


def tile(x: Node, *counts: Any, dims: Any = None) -> Node:
    times = listed(counts) if dims is None else list(dims)
    return repeat(x, [*[1] * (x.ndim - len(times)), *times])


def repeat_interleave(x: Node, repeats: Expr, dim: int | None = None, *, output_size: Expr = None) -> Node:
    if isinstance(repeats, Node):
        raise Unsupported("a shape depends on values")
    source, along = (flatten(x), 0) if dim is None else (x, wrapped(dim, x.ndim))
    shape = put(source.shape, along, source.shape[along] * repeats)
    return Rearranged(source, shape, lambda at: put(at, along, at[along] // repeats))


def flip(x: Node, *listed_dims: Any, dims: Any = None) -> Node:
    turned = {wrapped(each, x.ndim) for each in listed(listed_dims if dims is None else [dims])}
    return Rearranged(
        x, x.shape, lambda at: tuple([x.shape[d] - 1 - i if d in turned else i for d, i in enumerate(at)])
    )


def roll(x: Node, shifts: Any, dims: Any = None) -> Node:
    if dims is None:
        return Rearranged(reshaped(roll(flatten(x), shifts, 0), x.shape), x.shape, lambda at: at)
    for shift, dim in zip(listed([shifts]), [wrapped(each, x.ndim) for each in listed([dims])], strict=True):
        size = x.shape[dim]
        # Two pieces spare the solver a remainder by an unknown size.
        if decide(terms.both(terms.at_most(-size, shift), terms.at_most(shift, size))):
            cut = size - shift if decide(terms.at_most(0, shift)) else -shift
        else:
            cut = -shift % size
        x = joined([stretch(x, dim, cut, size - cut), stretch(x, dim, 0, cut)], dim)
    return x


def unfold(x: Node, dimension: int, size: Expr, step: Expr) -> Node:
    dim = wrapped(dimension, x.ndim)
    require(terms.at_most(size, x.shape[dim]), "the window is longer than the tensor")
    shape = (*put(x.shape, dim, (x.shape[dim] - size) // step + 1), size)
    return Rearranged(x, shape, lambda at: put(at[:-1], dim, at[dim] * step + at[-1]), shares="always")


RULES: dict[str, Any] = {
    **{
        each.__name__: each
        for each in (expand, reshape, view, flatten, unflatten, unsqueeze, squeeze, permute)
    },
    **{
        each.__name__: each
        for each in (transpose, movedim, select, narrow, split, chunk, unbind, repeat, tile)
    },
    **{
        each.__name__: each
        for each in (repeat_interleave, flip, roll, unfold, tensor_split, diagonal, meshgrid)
    },
    **{f"atleast_{ndim}d": partial(_at_least, ndim) for ndim in (1, 2)},
    **dict.fromkeys(["swapaxes", "swapdims"], transpose),
    **dict.fromkeys(["t", "T"], lambda x: permute(x, list(range(x.ndim))[::-1])),
    **dict.fromkeys(["detach", "data"], lambda x: alias(x, x)),
    "mT": lambda x: transpose(x, -2, -1),
    "moveaxis": movedim,
    "ravel": flatten,
    "split_with_sizes": lambda x, split_sizes, dim=0: split(x, split_sizes, dim),
    "broadcast_to": expand,
    "expand_as": lambda x, other: expand(x, other.shape),
    "view_as": lambda x, other: view(x, other.shape),
    "reshape_as": lambda x, other: reshape(x, other.shape),
    "broadcast_tensors": lambda tensors: tuple(
        expand(x, broadcast_shapes(*[t.shape for t in tensors])) for x in tensors
    ),
    "contiguous": lambda x, memory_format=None: alias(x, x, "maybe"),
    "clone": lambda x, memory_format=None: alias(x, x, "never"),
}
