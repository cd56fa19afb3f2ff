"""Sums of products: `matmul`, `linear` and `einsum`. A product with a sure zero does not count."""

from collections.abc import Hashable, Sequence
from functools import reduce
from typing import Any

import torch

from compnets.engine.proof.trusted.stops import Unsupported
from compnets.engine.proof.trusted.symbolic import graph, terms
from compnets.engine.proof.trusted.symbolic.graph import Index, Mix, Node, Summand
from compnets.engine.proof.trusted.symbolic.path import CURRENT
from compnets.engine.proof.trusted.symbolic.rules import moves, pointwise
from compnets.engine.proof.trusted.symbolic.rules.mixing import nonzero_factors
from compnets.engine.proof.trusted.symbolic.rules.moves import broadcast_shapes, broadcast_to, wrapped
from compnets.engine.proof.trusted.symbolic.rules.pointwise import cast, elementwise
from compnets.engine.proof.trusted.symbolic.terms import Expr


def in_product_type(*nodes: Node) -> list[Node]:
    """Under autocast, products and convolutions are computed in half precision."""
    path = CURRENT.get()
    if not path.autocast:
        return list(nodes)
    is_cast = lambda x: x.dtype.is_floating_point and x.dtype != torch.float64  # noqa: E731
    return [cast(x, path.autocast) if is_cast(x) else x for x in nodes]


def contracted(factors: Sequence[tuple[Node, Sequence[Hashable]]], kept: Sequence[Hashable]) -> Node:
    """The sum of products, as in einsum: each factor names its dimensions, and the result has `kept`."""
    nodes, sizes = in_product_type(*[x for x, _ in factors]), dict[Hashable, Expr]()
    for x, names in factors:
        for name, size in zip(names, x.shape, strict=True):
            (sizes[name],) = broadcast_shapes((sizes.get(name, 1),), (size,))
    nodes = [
        broadcast_to(x, [sizes[name] for name in names]) for x, (_, names) in zip(nodes, factors, strict=True)
    ]
    summed, is_nonzero = [name for name in sizes if name not in kept], nonzero_factors(*nodes)

    def summand(at: Index, places: Index) -> Summand:
        own = dict(zip([*kept, *summed], [*at, *places], strict=True))
        reads = [
            (x, tuple([own[name] for name in names])) for x, (_, names) in zip(nodes, factors, strict=True)
        ]
        return Summand(is_nonzero(reads), reads)

    dtype = reduce(torch.promote_types, [x.dtype for x in nodes])
    shape, over = [sizes[name] for name in kept], [sizes[name] for name in summed]
    return Mix("sum of products", shape, dtype, over=over, summand=summand, wild=graph.may_be_extreme(*nodes))


def matmul(x: Node, other: Node | None = None, *, mat2: Node | None = None) -> Node:
    y = other or mat2
    assert y is not None
    moves.require(terms.equal(x.shape[-1], y.shape[max(y.ndim - 2, 0)]), "the matrices do not fit")
    left, right = (
        [*range(x.ndim - 2, 0, -1), "row", "inner"][-x.ndim :],
        [*range(y.ndim - 2, 0, -1), "inner", "column"],
    )
    right = right if y.ndim > 1 else ["inner"]
    kept = [*range(max(x.ndim, y.ndim) - 2, 0, -1), *["row"] * (x.ndim > 1), *["column"] * (y.ndim > 1)]
    return contracted([(x, left), (y, right)], kept)


def plus(result: Node, bias: Node | None) -> Node:
    return result if bias is None else elementwise("add", torch.add, [result, cast(bias, result.dtype)], {})


def linear(x: Node, weight: Node, bias: Node | None = None) -> Node:
    return plus(matmul(x, moves.transpose(weight, 0, -1)), bias)


def _added_product(x: Node, *factors: Node, beta: Any = 1, alpha: Any = 1, **named: Node) -> Node:
    product = matmul(*factors, *[named[key] for key in sorted(named)])
    if not product.dtype.is_floating_point and (alpha, beta) != (1, 1):
        raise Unsupported("it scales whole numbers")
    product = product if alpha == 1 else elementwise("mul", torch.mul, [product, alpha], {})
    if not pointwise.is_operand(beta) and beta == 0:
        return product
    return plus(product, x if beta == 1 else elementwise("mul", torch.mul, [x, beta], {}))


def einsum(equation: str, operands: Sequence[Node]) -> Node:
    given, arrow, wanted = equation.replace(" ", "").partition("->")

    def names(text: str, ndim: int) -> list[Hashable]:
        before, _, after = text.partition("...")
        return [*before, *range(ndim - len(before) - len(after), 0, -1), *after]

    factors = [(x, names(text, x.ndim)) for x, text in zip(operands, given.split(","), strict=True)]
    if not arrow:
        wanted = "..." + "".join(sorted(name for name in set(given) - set(",.") if given.count(name) == 1))
    unnamed = max(sum(type(name) is int for name in each) for _, each in factors) * ("..." in wanted)
    return contracted(factors, names(wanted, len(wanted.replace("...", "")) + unnamed))


def tensordot(x: Node, other: Node, dims: Sequence[int], other_dims: Sequence[int]) -> Node:
    shared = {
        wrapped(theirs, other.ndim): wrapped(own, x.ndim)
        for own, theirs in zip(dims, other_dims, strict=True)
    }
    left, right = list(range(x.ndim)), [shared.get(dim, x.ndim + dim) for dim in range(other.ndim)]
    return contracted(
        [(x, left), (other, right)], [name for name in (*left, *right) if name not in shared.values()]
    )


RULES: dict[str, Any] = {
    **{each.__name__: each for each in (linear, einsum, tensordot)},
    **dict.fromkeys(["matmul", "mm", "bmm", "mv", "dot"], matmul),
    **dict.fromkeys(["addmm", "baddbmm"], _added_product),
}
