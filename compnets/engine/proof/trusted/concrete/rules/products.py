"""Matrix products. A term with a known zero factor is left out, which is how a mask reaches the values."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from compnets.engine.proof.trusted.concrete.call import Call, Rule
from compnets.engine.proof.trusted.concrete.rules.pointwise import with_term
from compnets.engine.proof.trusted.concrete.rules.reductions import running
from compnets.engine.proof.trusted.concrete.shadow import Field, Shadow, union, with_rank
from compnets.engine.proof.trusted.stops import FINITE

# Terms looked at in one step, 64 MB of them, and in one product. Past that, zeros are ignored.
_TERMS_AT_ONCE = 2**24
_MOST_TERMS = 2**30


def transposed(shadow: Shadow) -> Shadow:
    return shadow.each(lambda field: field.mT)


def through(live: Tensor, right: Shadow) -> Shadow:
    """What `left @ right` reads of `right`, where `live` [..., rows, inner] is False at left's zeros."""

    def largest(field: Field) -> Field:  # [..., inner, columns]
        terms = math.prod(torch.broadcast_shapes(live[..., None].shape, field.unsqueeze(-3).shape))
        if terms > _MOST_TERMS:
            return field.amax(-2, keepdim=True)
        rows = max(1, live.shape[-2] * _TERMS_AT_ONCE // terms)
        parts = [
            torch.where(part[..., None], field.unsqueeze(-3), -math.inf).amax(-2)
            for part in live.split(rows, -2)
        ]
        return torch.cat(parts, -2)

    return right.mixed(largest)


def _half(call: Call, left: Shadow, right: Shadow, rank: int) -> tuple[Shadow, Tensor]:
    """What the product reads of `right`, and where `left` may be other than zero."""
    if not left.bounded or right.holds_huge or not left.zero.any():
        return right.along([-2]), torch.ones([1] * rank, dtype=torch.bool)
    if call.output.is_floating_point():
        call.assume(FINITE)
    live = with_rank(~left.zero, rank)
    return through(live, right), live


def product(call: Call, left: Shadow, right: Shadow, rank: int) -> Shadow:
    from_right, left_live = _half(call, left, right, rank)
    from_left, right_live = _half(call, transposed(right), transposed(left), rank)
    result = union(from_right, transposed(from_left))
    if left_live.all() and right_live.all():
        return result
    inner = max(left_live.shape[-1], right_live.shape[-1])
    left_terms, right_terms = (
        live.expand(*live.shape[:-1], inner).float() for live in (left_live, right_live)
    )
    return result.fixed(left_terms @ right_terms.mT == 0, 0)


def _matmul(call: Call) -> Shadow:
    *added, left, right = call.operands
    first, second = call.of(left), call.of(right)
    if left.ndim == 1:
        first = first.each(lambda field: field[None])
    if right.ndim == 1:
        second = second.each(lambda field: field[:, None])
    result = product(call, first, second, max(left.ndim, 2))
    result = result.each(lambda field: field.reshape(field.shape[: call.output.ndim]))
    if call.get("alpha", 1) != 1:
        result = result.labels()
    if not added or call["beta"] == 0:
        return result
    term = call.of(added[0])
    total = union(result, term)
    if call["beta"] != 1 or call.name == "_addmm_activation" or not call.output.is_floating_point():
        return total
    total = with_term(call, total, term, result)  # nn.MultiheadAttention adds its mask here
    return replace(total, huge=result.huge or term.huge or bool((term.extreme & ~total.known).any()))


def _distances(call: Call) -> Shadow:
    rows, columns = (call.of(call[name]).along([-1]) for name in ("x1", "x2"))
    return union(rows, transposed(columns))


def _triangular_solve(call: Call) -> Shadow | None:
    """Substitution: a row of the solution reads the rows before it, of the matrix's triangle and of B."""
    matrix, upper = call["self"], call["upper"]
    if not call["left"] or call["B"].ndim < matrix.ndim:
        return None
    everywhere = torch.ones(matrix.shape[-2:], dtype=torch.bool)
    unread = everywhere.tril(-1) if upper else everywhere.triu(1)
    rows = union(call.of(matrix).without(unread).along([-1]), call.of(call["B"]))
    call.assume(FINITE)  # a blocked kernel may multiply later rows by zero
    return running(rows, -2, reverse=upper)


RULES: dict[str, Rule] = {
    **dict.fromkeys(["mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addmv", "_addmm_activation"], _matmul),
    **dict.fromkeys(["_cdist_forward", "_euclidean_dist"], _distances),
    "linalg_solve_triangular": _triangular_solve,
}
