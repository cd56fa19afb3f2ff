"""Operators that work element by element. This is where constants carry masks.

A result reads what its operands read, unless it is known: because all its operands are, because one of them
absorbs the rest, or because their bounds leave it one value.
"""

import itertools
import operator
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from compnets.engine.proof.trusted.concrete.call import Call, Rule, out_arguments
from compnets.engine.proof.trusted.concrete.shadow import (
    Shadow,
    constant,
    converted,
    either,
    select,
    union,
    with_rank,
    within_range,
)
from compnets.engine.proof.trusted.stops import ACTIVATION_BOUND, BOUNDED, FINITE, NONZERO

_ORDERS = frozenset({"lt", "le", "gt", "ge"})
_LOGIC = frozenset(
    f"{kind}_{name}" for kind in ("logical", "bitwise") for name in ("and", "or", "xor", "not")
)
_CLAMPS = frozenset({"clamp", "clamp_min", "clamp_max", "maximum", "minimum", "max", "min"})
# Correctly rounded, so the result does not depend on which loop of the kernel an element falls in.
_EXACT = {"add", "sub", "rsub", "mul", "neg", "abs", "relu", "eq", "ne"} | _ORDERS | _LOGIC | _CLAMPS
# Of the others, only the zeros and infinities that these make of zeros and masks are kept.
_EVALUATED = _EXACT | {
    "div",
    "floor_divide",
    "remainder",
    "exp",
    "exp2",
    "log",
    "pow",
    "sqrt",
    "tanh",
    "sigmoid",
}
_POLES = frozenset({"log", "log2", "log10", "reciprocal"})
# Whatever they are given, the result is of an ordinary size; `exp` is given masks only to make zeros.
_SQUASHING = frozenset({"sigmoid", "tanh", "erf", "sign", "exp"})


def pointwise(call: Call) -> Shadow:
    shadows = [call.of(value) for value in _inputs(call)]
    result = union(*shadows)
    if any(shadow.bounded for shadow in shadows) and not call.output.is_complex():
        result = _with_bounds(call, result)
        result = _ABSORBING.get(call.name, lambda _, same: same)(call, result)
        result = _with_known_results(call, result)
    if call.name in _POLES and (call.of(call.first).least == 0).logical_and(~result.known).any():
        return replace(result, huge=True)  # the logarithm of a mask of ones and zeros is an additive mask
    return replace(result, huge=result.huge and _stays_huge(call, result))


def _inputs(call: Call) -> list[Any]:
    """Its tensors, and the numbers that stand where a tensor could."""
    numbers = [call.get(name) for name in ("self", "other", "min", "max")]
    return [*call.operands, *(value for value in numbers if isinstance(value, int | float))]


def _stays_huge(call: Call, result: Shadow) -> bool:
    """Whether a mask's value can reach an element that is not known."""
    if call.name in _SQUASHING:
        return False
    for value in _inputs(call):
        shadow = call.of(value)
        reaching = shadow.extreme
        if call.name in ("maximum", "max", "clamp_min") or value is call.get("min"):
            reaching = shadow.least > ACTIVATION_BOUND  # a floor far below changes nothing
        elif call.name in ("minimum", "min", "clamp_max") or value is call.get("max"):
            reaching = shadow.most < -ACTIVATION_BOUND
        if shadow.huge or (reaching & ~result.known).any():
            return True
    return False


def _evaluated(call: Call, values: Callable[[Tensor], Tensor]) -> Tensor:
    """Run the real kernel, in the real types, on small stand-ins for the operands."""
    arguments = {}
    for name, value in call.arguments.items():
        if isinstance(value, Tensor):
            value = with_rank(values(value), value.ndim).to(value.dtype)
        if name not in out_arguments(call.operator):
            arguments[name] = value
    positional = [each.name for each in call.operator._schema.arguments if not each.kwarg_only]
    functional = getattr(torch.ops.aten, call.name)
    found: Tensor = functional(*[arguments.pop(name) for name in positional], **arguments)
    return found.to(call.output.dtype).double()


def _with_known_results(call: Call, result: Shadow) -> Shadow:
    shadows = [call.of(tensor) for tensor in call.operands]
    if call.name not in _EVALUATED or not all(shadow.bounded for shadow in shadows):
        return result
    known = reduce(operator.and_, [shadow.known for shadow in shadows])
    if not known.any():
        return result
    # 1 stands in for what is not known, since every operator takes it.
    values = _evaluated(call, lambda tensor: call.of(tensor).least.where(call.of(tensor).known, 1))
    rounds = any(tensor.is_floating_point() for tensor in (call.output, *call.operands))
    if rounds and not (call.name in _EXACT and call.get("alpha", 1) == 1):
        special = reduce(operator.or_, [shadow.zero | shadow.extreme for shadow in shadows])
        known = known & special & ((values == 0) | values.isinf() | _scaled_mask(call, values))
    exact = constant(values if call.output.is_floating_point() else values.long())
    result = result.fixed(known & exact.known, exact.least)
    return replace(result, huge=result.huge or bool((known & values.isnan()).any()))


def _scaled_mask(call: Call, values: Tensor) -> Tensor:
    """Division on the CPU is correctly rounded in full precision, which keeps a mask over a temperature."""
    plain = call.name == "div" and call.get("rounding_mode") is None and call.output.is_cpu
    return (values.abs() > ACTIVATION_BOUND) & (plain and call.output.itemsize >= torch.float32.itemsize)


# Bounds


def _with_bounds(call: Call, result: Shadow) -> Shadow:
    if call.name in _ORDERS:
        return _ordered(call, result)
    integers = not any(_is_float(value) for value in (call.output, *_inputs(call)))
    if integers and call.output.dtype != torch.bool and (corner := _integer_function(call)):
        # Operands are first cast to a common type, where a number may wrap round.
        common = torch.result_type(call["self"], call["other"])
        ends = [converted(call.of(call[name]), common) for name in ("self", "other")]
        pairs = itertools.product(*[(shadow.least, shadow.most) for shadow in ends])
        corners = [corner(left, right) for left, right in pairs]  # NaN, from 0 * inf, fails the range
        bounded = result.between(reduce(torch.minimum, corners), reduce(torch.maximum, corners))
        if common == call.output.dtype:
            return within_range(bounded, common)
    return result


def _is_float(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, Tensor) and value.is_floating_point())


def _integer_function(call: Call) -> Callable[[Tensor, Tensor], Tensor] | None:
    """The operator on real numbers, if its extremes over a box of operands are at the corners."""
    if call.get("alpha", 1) != 1:
        return None
    return getattr(torch, call.name) if call.name in ("add", "sub", "mul") else None


def _ordered(call: Call, result: Shadow) -> Shadow:
    """A comparison is known if it is the same at both extremes. Infinite bounds allow NaN, so settle none."""
    left, right = call["self"], call["other"]
    shadows = [call.of(tensor) for tensor in call.operands]
    same_type = isinstance(right, Tensor) and left.dtype == right.dtype
    if left is right or not (same_type or left.is_floating_point() or left.dtype == torch.int64):
        return result  # a cast to a narrow integer would not keep order
    if not all(shadow.bounded for shadow in shadows) or (left.ndim == 0 and not same_type and shadows[1:]):
        return result
    finite = reduce(operator.and_, [shadow.least.isfinite() & shadow.most.isfinite() for shadow in shadows])

    def extreme(low_side: Any) -> Tensor:
        def end(tensor: Tensor) -> Tensor:
            shadow = call.of(tensor)
            return (shadow.least if tensor is low_side else shadow.most).nan_to_num(0, 0, 0)

        return _evaluated(call, end)

    one, other = extreme(left), extreme(right)
    return result.fixed(finite & (one == other), one)


# Absorption


def _zero_absorbs(call: Call, result: Shadow, zero: Any, other: Any) -> Shadow:
    hidden = call.of(other)
    absorbed = call.of(zero).zero & ~hidden.known
    # A float that is zero throughout is a gate, which training may open. Only a mask varies.
    is_gate = _is_float(call.output) and _is_float(zero) and bool(call.of(zero).zero.all())
    if hidden.huge or is_gate or not absorbed.any():
        return result
    if _is_float(call.output) or _is_float(other):
        call.assume(FINITE)
    return result.fixed(absorbed, 0)


def _product(call: Call, result: Shadow) -> Shadow:
    result = _zero_absorbs(call, result, call["self"], call["other"])
    return _zero_absorbs(call, result, call["other"], call["self"])


def _quotient(call: Call, result: Shadow) -> Shadow:
    absorbed = _zero_absorbs(call, result, call["self"], call["other"])
    if absorbed is not result:
        call.assume(NONZERO)
    return absorbed


def _disjunction(call: Call, result: Shadow) -> Shadow:
    if call.output.dtype != torch.bool:
        return result
    for name in ("self", "other"):
        shadow = call.of(call[name])
        result = result.fixed(shadow.known & ~shadow.zero, 1)
    return result


def with_term(call: Call, result: Shadow, term: Shadow, rest: Shadow, sign: int = 1) -> Shadow:
    """An infinite term is the sum, and so is one that is too large for any activation to move."""
    candidates = term.known & term.extreme & ~rest.known
    if not candidates.any():
        return result
    value = (sign * term.least).to(call.output.dtype)
    infinite = candidates & term.least.isinf()
    unmoved = (value + ACTIVATION_BOUND == value) & (value - ACTIVATION_BOUND == value)
    large = candidates & value.isfinite() & unmoved & (value == sign * term.least) & (not rest.huge)
    if infinite.any():
        call.assume(FINITE)
    if large.any():
        call.assume(BOUNDED)
    return result.fixed(infinite | large, value)


def _sum(call: Call, result: Shadow) -> Shadow:
    dtype = call.output.dtype
    if not dtype.is_floating_point or call.get("alpha", 1) != 1:
        return result
    if torch.result_type(call["self"], call["other"]) != dtype:
        return result
    left, right = call.of(call["self"]), call.of(call["other"])
    result = with_term(call, result, left, right, -1 if call.name == "rsub" else 1)
    return with_term(call, result, right, left, -1 if call.name == "sub" else 1)


_ABSORBING: dict[str, Callable[[Call, Shadow], Shadow]] = {
    **dict.fromkeys(["mul", "logical_and", "bitwise_and"], _product),
    "div": _quotient,
    **dict.fromkeys(["logical_or", "bitwise_or"], _disjunction),
    **dict.fromkeys(["add", "sub", "rsub"], _sum),
}


# Choices and copies


def choice(condition: Shadow, first: Shadow, second: Shadow) -> Shadow:
    """One side where the condition is known, and either of them elsewhere."""
    taken = select(condition.zero, second, first)
    undecided = ~condition.known
    if not undecided.any():
        return taken
    open_choice = select(undecided, either(first, second).reading(condition), taken)
    huge = taken.huge or bool((undecided & (first.extreme | second.extreme) & ~open_choice.known).any())
    return replace(open_choice, huge=huge)


def _where(call: Call) -> Shadow:
    return choice(call.of(call["condition"]), call.copied(call["self"]), call.copied(call["other"]))


def _masked_fill(call: Call) -> Shadow:
    return choice(call.of(call["mask"]), call.copied(call["value"]), call.copied(call["self"]))


def _copy_of(name: str) -> Rule:
    return lambda call: call.copied(call[name])


def _copy(call: Call) -> Shadow:
    """`copy_` also takes a source with more axes than its target, if they have size 1."""
    rank = call.output.ndim
    return call.copied(call["src"]).each(
        lambda field: field.reshape(field.shape[max(0, field.ndim - rank) :])
    )


def _membership(call: Call) -> Shadow | None:
    if not isinstance(call.first, Tensor):
        return None
    return union(call.of(call.first), call.others(call.first))


def _loss(call: Call) -> Shadow | None:
    """Only with `reduction="none"` is a loss taken element by element."""
    return _unknown_function(call) if call["reduction"] == 0 else None


def _unknown_function(call: Call) -> Shadow:
    return union(*(call.of(tensor) for tensor in call.operands))


def _first_output(call: Call) -> list[Shadow]:
    """The second output is a workspace, whose shape depends on the device."""
    shadow = _unknown_function(call)
    return [shadow, shadow.whole()]


_UNTAGGED = "gelu hardswish hardsigmoid hardtanh leaky_relu elu celu softplus mish silu threshold softshrink"
_LOSSES = "huber_loss mse_loss smooth_l1_loss binary_cross_entropy binary_cross_entropy_with_logits"
RULES: dict[str, Rule] = {
    **dict.fromkeys([*_UNTAGGED.split(), "floor_divide", "rsub", *(_EXACT - {"max", "min"})], pointwise),
    **dict.fromkeys(["complex", "polar", "_prelu_kernel"], _unknown_function),
    **dict.fromkeys(_LOSSES.split(), _loss),
    **dict.fromkeys(["clone", "_to_copy", "lift_fresh_copy"], _copy_of("self")),
    "copy": _copy,
    "fill": _copy_of("value"),
    "zero": lambda call: call.copied(0),
    "isin": _membership,
    "bucketize": _membership,
    "log_sigmoid_forward": _first_output,
    "masked_fill": _masked_fill,
    "where": _where,
}
