"""Calls that no shadow can describe. Each ends the proof before its kernel runs."""

import torch
from torch import Tensor

from compnets.engine.proof.trusted.concrete.call import Call
from compnets.engine.proof.trusted.concrete.memory import same_view, share_elements
from compnets.engine.proof.trusted.concrete.rules import pointwise, rule_for, sources
from compnets.engine.proof.trusted.concrete.rules.indexing import is_mask
from compnets.engine.proof.trusted.stops import FINITE, Unsupported

# These tell NaN from a number, or -0 from 0, so they can see what a mask's zero was multiplied by.
_SEES_THROUGH_ZERO = frozenset(
    {"isnan", "nan_to_num", "nansum", "nanmedian", "fmax", "fmin", "signbit", "copysign", "atan2", "angle"}
)
_DIVISORS = {"div": "other", "addcdiv": "tensor2", "reciprocal": "self", "rsqrt": "self", "pow": "self"}
_CHECK_THEIR_RANGE = frozenset({"binary_cross_entropy", "bernoulli", "normal"})
# Beside arithmetic, these read an element only to write the same one.
_ELEMENT_BY_ELEMENT = frozenset({"copy", "where", "masked_fill"})


def is_random(call: Call) -> bool:
    """Attention and recurrent kernels carry the tag for their dropout, even when they are given none."""
    return (
        torch.Tag.nondeterministic_seeded in call.operator.tags
        and call.get("dropout_p", call.get("dropout")) != 0
    )


def refuse(call: Call, written: list[Tensor]) -> None:
    if is_random(call) and call.name not in sources.DRAWS and call.others().labelled:
        raise Unsupported("how many random numbers it draws may depend on the input")
    indices = call["indices"] if call.name == "index" else ()
    if any(is_mask(index) and not call.of(index).known.all() for index in indices):
        raise Unsupported("a shape depends on values")
    if FINITE in call.assumptions and _sees_through_zero(call):
        raise Unsupported("it tells NaN from a number or -0 from 0, which a mask does not hide")
    if any(_overwrites_operand(call, target) for target in written):
        raise Unsupported("it writes over its own operand, in an order that is not defined")


def may_raise(call: Call) -> bool:
    """At some values and not at others, as with an index out of range or a singular matrix."""
    has_integers = any(not (t.is_floating_point() or call.of(t).known.all()) for t in call.operands)
    return has_integers or rule_for(call.operator) is None or call.name in _CHECK_THEIR_RANGE


def _sees_through_zero(call: Call) -> bool:
    if not any(tensor.is_floating_point() or tensor.is_complex() for tensor in call.operands):
        return False
    if call.name in ("eq", "ne") and isinstance(call["other"], Tensor):
        return share_elements(call["self"], call["other"])
    if call.name == "pow" and isinstance(call["exponent"], int | float) and call["exponent"] >= 0:
        return False
    if call.name in _DIVISORS:
        divisor = call[_DIVISORS[call.name]]
        return isinstance(divisor, Tensor) and bool(call.of(divisor).zero.any())
    return call.name in _SEES_THROUGH_ZERO


def _overwrites_operand(call: Call, target: Tensor) -> bool:
    if target is call.get("running_mean") or target is call.get("running_var"):
        return False
    in_step = rule_for(call.operator) is pointwise.pointwise or call.name in _ELEMENT_BY_ELEMENT
    others = call.operands[1:] if call.first is target else call.operands
    return any(share_elements(each, target) for each in others if not (in_step and same_view(each, target)))
