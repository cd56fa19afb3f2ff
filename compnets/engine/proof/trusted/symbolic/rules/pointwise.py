"""Functions that work element by element. This is where masks get their values, and hide other values.

Where every operand is a known constant, torch's own kernel computes the result, in the real types. Whole
numbers that are formulas go through the table `_ON_FORMULAS`. A zero absorbs a product, and a mask's huge
value a sum. Anything else is an unknown function of its operands.
"""

import itertools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from functools import cache, reduce
from typing import Any

import torch

from compnets.engine.proof.trusted.stops import BOUNDED, EXACT, FINITE, HALF, NONZERO, Unsupported
from compnets.engine.proof.trusted.symbolic import graph, terms
from compnets.engine.proof.trusted.symbolic.graph import (
    WILD,
    Alternative,
    Choice,
    Index,
    Mix,
    Node,
    Source,
    Unknown,
    Values,
    known,
)
from compnets.engine.proof.trusted.symbolic.path import COMPARISONS, CURRENT, Fractional, assume
from compnets.engine.proof.trusted.symbolic.rules.moves import broadcast_shapes, broadcast_to
from compnets.engine.proof.trusted.symbolic.terms import Expr, Term

MOST_CASES = 36  # of the operands together
UNIFORM = "uniform"  # a note: every value is a draw from 0 to below 1

# Whatever they are given, the result is of an ordinary size. `exp` is given masks only to make zeros.
_SQUASHING = frozenset({"sigmoid", "tanh", "erf", "sign", "exp", "cos", "sin"})
_WHOLE_UP_TO = {torch.bfloat16: 2**8, torch.float16: 2**11, torch.float64: 2**53}
LARGE_FACTOR, LARGE_SHIFT = 2**24, 2**52
_SEEING_NAN = frozenset({"isnan", "isfinite", "nan_to_num"})


def is_operand(value: Any) -> bool:
    return isinstance(value, Node) or type(value) in (Term, Fractional)


def as_node(value: Any, dtype: torch.dtype | None = None) -> Node:
    """A Python number gets the type that it is combined in, as torch does with it."""
    if isinstance(value, Node):
        return value if dtype is None else cast(value, dtype)
    if type(value) is Fractional:
        return Mix(value.recipe, (), dtype or torch.float64, numbers=lambda at: value.parts)
    if type(value) is Term:
        return as_node(known((), torch.int64, lambda at: value), dtype)
    if isinstance(value, complex) or (dtype and dtype.is_complex):
        return Mix(repr(value), (), dtype or torch.complex128)
    dtype = dtype or {bool: torch.bool, int: torch.int64, float: torch.float64}[type(value)]
    number = torch.tensor(value, dtype=torch.float64 if type(value) is float else None).to(dtype).item()
    return Mix("nan", (), dtype, wild=True) if math.isnan(number) else known((), dtype, lambda at: number)


def stand_in(value: Any, number: Any = 1) -> Any:
    """One element of the same type and rank, so that torch promotes it as it does the real tensor."""
    if isinstance(value, Node):
        return torch.full((1,) * value.ndim, number, dtype=value.dtype, device="cpu")
    return {Term: number, Fractional: float(number)}.get(type(value), value)


def cast(x: Node, dtype: torch.dtype) -> Node:
    if x.dtype == dtype:
        return x
    result = elementwise("to", _caster(dtype), [x], {})
    if dtype in (torch.int32, torch.int64, torch.float32, torch.float64) and x.note != UNIFORM:
        result.note = x.note
    return result


def as_float(x: Node) -> Node:
    return x if x.dtype.is_floating_point or x.dtype.is_complex else cast(x, torch.get_default_dtype())


@cache
def _caster(dtype: torch.dtype) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda x: x.to(dtype)


def elementwise(name: str, kernel: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Node:
    if (
        name == "lt"
        and getattr(args[0], "note", None) == UNIFORM
        and type(args[1]) in (int, float)
        and args[1] <= 0
    ):
        return known(args[0].shape, torch.bool, lambda at: False)  # a layer that is dropped at a rate of zero
    call = _Call(name, kernel, list(args), kwargs)
    # A softmax's row that is masked throughout is written as zeros, though it is NaN.
    sees_empty_rows = (
        name in _SEEING_NAN and CURRENT.get().empty_rows and call.operands[0].may_hold(graph.is_zero)
    )
    if sees_empty_rows and (name != "nan_to_num" or (args[1] if args[1:] else kwargs.get("nan"))):
        raise Unsupported("it may meet the NaN of a softmax whose row is masked throughout")
    if not any(operand.is_known for operand in call.operands) or call.dtype.is_complex:
        return call.plain
    if all(case.node is call.ordinary for case in call.cases(call.plain.anywhere())):
        return call.ordinary
    return Choice(call.shape, call.dtype, call.cases, call.plain)


_results: dict[Hashable, Any] = {}  # of torch's kernels on single elements


class _Call:
    def __init__(
        self, name: str, kernel: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]
    ) -> None:
        self._name, self._kernel, self._keywords = name, kernel, tuple(kwargs)
        self._given, self._path = [*args, *kwargs.values()], CURRENT.get()
        self._places = [place for place, value in enumerate(self._given) if is_operand(value)]
        nodes = [as_node(self._given[place]) for place in self._places]
        self.shape = broadcast_shapes(*[node.shape for node in nodes])
        self.operands = [broadcast_to(node, self.shape) for node in nodes]
        settings = tuple([None if is_operand(each) else repr(each) for each in self._given])
        kinds = [
            (each.dtype, each.ndim > 0) if isinstance(each, Node) else type(each) for each in self._given
        ]
        self._key = (kernel, self._keywords, settings, *kinds, torch.get_default_dtype())
        self.dtype = self._run([1] * len(nodes))[1]
        function = (name, self._keywords, settings)
        reads = lambda at: [(operand, at) for operand in self.operands]  # noqa: E731
        self.ordinary = Mix(function, self.shape, self.dtype, reads)
        self._wild = Mix(function, self.shape, self.dtype, reads, wild=name not in _SQUASHING)
        is_wild = graph.may_be_extreme(*nodes) or (
            any(map(graph.is_extreme, self._given)) and name in _PASSING
        )
        self.plain = self._wild if is_wild else self.ordinary
        if name == "add" and self.dtype == torch.int64 and len(self.operands) == len(self._given) == 2:
            self.ordinary.candidates = self._shifted

    def _shifted(self, at: Index, number: Expr) -> Expr:
        """An index to which a row's start is added, to reach into a flattened tensor."""
        for one, other in (self.operands, self.operands[::-1]):
            if other.is_known and (shift := other.formula(at)) is not None:
                return one.may_be(at, number - terms.as_number(shift))
        return True

    def _run(self, numbers: Sequence[Any]) -> tuple[Any, torch.dtype]:
        key = (self._key, *map(repr, numbers))
        if key not in _results:
            given = list(self._given)
            for place, number in zip(self._places, numbers, strict=True):
                given[place] = stand_in(given[place], number)
            count = len(given) - len(self._keywords)
            result = self._kernel(*given[:count], **dict(zip(self._keywords, given[count:], strict=True)))
            _results[key] = result.flatten()[0].item(), result.dtype
        return _results[key]  # type: ignore[no-any-return]

    def cases(self, at: Index) -> list[Alternative]:
        options = [self._split(operand.values(at)) for operand in self.operands]
        if math.prod(map(len, options)) > MOST_CASES:
            return [Alternative(True, self.plain, at)]
        found: dict[Any, tuple[list[Expr], Alternative]] = {}
        for combination in itertools.product(*options):
            if (when := terms.both(*[each[0] for each in combination])) is not False:
                case = self._case(at, [each[1] for each in combination], [each[0] for each in combination])
                found.setdefault((case.node, type(case.at), case.at), ([], case))[0].append(when)
        if len(found) < 2:
            return [case for _, case in found.values()] or [Alternative(True, self.plain, at)]
        return [case._replace(when=terms.either(*whens)) for whens, case in found.values()]

    def _split(self, values: Values) -> Values:
        """Beside floats, a flag is two cases, each with a constant."""
        if not self.dtype.is_floating_point:
            return values
        split = []
        for when, value in values:
            flag = terms.two_constants(terms.as_number(value)) if type(value) is Term else None
            if flag is None:
                split.append((when, value))
            else:
                split += [
                    (terms.both(when, flag[0]), flag[1]),
                    (terms.both(when, terms.negate(flag[0])), flag[2]),
                ]
        return split

    def _case(self, at: Index, values: list[Any], whens: list[Expr]) -> Alternative:
        if not any(type(each) in (Unknown, Term) for each in values):
            try:
                number = self._run(values)[0]
            except RuntimeError:  # a division by zero, in a case that may never come
                return Alternative(True, self.plain, at)
            # float16's mask only outweighs a score. Taken away again, it gives the score back.
            is_undone = self._name in ("add", "sub", "rsub") and not graph.is_extreme(number)
            if is_undone and graph.HALF_MASK in values and HALF in self._path.assumes:
                return Alternative(True, Source("memory", None, self.shape, self.dtype), at)
            return (
                Alternative(True, self._wild, at) if math.isnan(number) else Alternative(True, None, number)
            )
        given = list(self._given)
        for place, value in zip(self._places, values, strict=True):
            given[place] = value
        if Unknown not in map(type, values) and (formula := self._on_formulas(given)) is not None:
            return Alternative(True, None, formula)
        if len(values) == len(given) == 2 and Unknown in map(type, values):
            side = int(type(values[0]) is Unknown)  # of the one that may be known
            if found := self._absorbed(at, side, values[side], values[1 - side], whens[side]):
                return found
        is_wild = any(map(graph.is_extreme, values)) or (
            self.plain is self._wild and any(map(graph.is_extreme, given))
        )
        return Alternative(True, self._wild if is_wild else self.ordinary, at)

    def _on_formulas(self, given: list[Any]) -> Expr:
        rule = _ON_FORMULAS.get((self._name, *self._keywords) if self._keywords else self._name)
        if self._keywords == ("rounding_mode",):
            rule, given = rule if given[-1] == "floor" else None, given[:-1]
        numbers = [int(each) if type(each) is float and each.is_integer() else each for each in given]
        if rule is None or not all(type(each) in (int, bool, Term, type(None)) for each in numbers):
            return None
        if self._name in _LOGIC:
            return (
                rule(*map(terms.as_truth, numbers)) if self.dtype == torch.bool else None
            )  # or else bit by bit
        common = torch.result_type(*map(stand_in, self._given)) if self._name in COMPARISONS else self.dtype
        if self._name == "to":
            return fitted(numbers[0], common)
        numbers = [each if each is None else terms.as_number(fitted(each, common)) for each in numbers]
        return fitted(rule(*numbers), self.dtype)

    def _absorbed(self, at: Index, side: int, value: Any, other: Unknown, when: Expr) -> Alternative | None:
        """One operand is known and the other is not. The result may be a constant, or that other one."""
        name, rest = self._name, self.operands[1 - side]
        keeps = Alternative(True, rest, at) if rest.dtype == self.dtype else None
        if self.dtype == torch.bool and name in ("and", "or", "mul") and terms.is_truth(value):
            return (
                None
                if type(value) is Term
                else keeps
                if value == (name != "or")
                else Alternative(True, None, value)
            )
        # What is the same throughout is a gate, which may open later. Only a mask varies.
        if when is True or type(value) in (Unknown, Term):
            return None
        if (name == "mul" and value == 1) or (value == 0 and (name == "add" or (name == "sub" and side))):
            return keeps
        if value == 0 and other is not WILD and (name == "mul" or (name == "div" and not side)):
            self._path.assumes.update([FINITE] * self.dtype.is_floating_point + [NONZERO] * (name == "div"))
            return Alternative(True, None, 0.0 if self.dtype.is_floating_point else 0)
        term = -value if name == "sub" and side else value
        if name in ("add", "sub") and graph.is_mask(term) and (other is not WILD or math.isinf(term)):
            self._path.assumes.add(assumption_behind(term))
            return Alternative(True, None, self._run([value if place == side else 0 for place in (0, 1)])[0])
        return None


def assumption_behind(mask: float) -> str:
    if math.isinf(mask):
        return FINITE
    return HALF if mask == graph.HALF_MASK else BOUNDED


def fitted(value: Expr, dtype: torch.dtype) -> Expr:
    """A whole number after it is stored in this type. Small integers wrap round, and half floats round."""
    if dtype == torch.bool:
        return terms.as_truth(value)
    value = terms.as_number(value)
    if dtype in (torch.bfloat16, torch.float16):
        return _rounded(value, dtype)
    # No size that fits in memory fills 64 bits, unless a large number multiplies it or is added to it.
    is_near_the_end = dtype.itemsize > torch.int32.itemsize and any(
        abs(factor) >= (LARGE_FACTOR if monomial else LARGE_SHIFT)
        for monomial, factor in terms.polynomial(value).items()
    )
    if is_near_the_end and dtype.is_floating_point:
        return _rounded(value, dtype)
    if is_near_the_end or dtype.itemsize < torch.int32.itemsize:
        if dtype.is_floating_point:
            raise Unsupported(f"whole numbers are kept in {dtype}")
        limits = torch.iinfo(dtype)
        return (value - limits.min) % (limits.max - limits.min + 1) + limits.min
    if dtype.itemsize == torch.int32.itemsize and terms.within(value + 2**24, 2**25) is not True:
        assume(EXACT)
    return value


def _rounded(value: Expr, dtype: torch.dtype) -> Expr:
    is_exact = terms.within(value + _WHOLE_UP_TO[dtype], 2 * _WHOLE_UP_TO[dtype] + 1)
    return terms.choose(is_exact, value, terms.apply(f"rounded to {dtype}", value))


def _clamp(value: Expr, low: Expr = None, high: Expr = None) -> Expr:
    value = value if low is None else terms.larger(value, low)
    return value if high is None else terms.smaller(value, high)


_LOGIC: dict[str, Callable[..., Expr]] = {
    "and": terms.both,
    "or": terms.either,
    "xor": lambda *pair: terms.negate(terms.equal(*pair)),
    "not": terms.negate,
}
_ON_FORMULAS: dict[Any, Callable[..., Expr]] = {
    **COMPARISONS,
    **_LOGIC,
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    **dict.fromkeys(["floor_divide", ("div", "rounding_mode")], terms.quotient),
    **dict.fromkeys(["clamp", "clamp_min", ("clamp", "min"), ("clamp", "min", "max")], _clamp),
    **dict.fromkeys(["clamp_max", ("clamp", "max"), "minimum"], terms.smaller),
    "maximum": terms.larger,
    "rsub": lambda left, right: right - left,
    "remainder": lambda top, bottom: top - bottom * terms.quotient(top, bottom),
    "abs": lambda value: terms.larger(value, -value),
    "to": lambda value: value,
}
_PASSING = frozenset(
    {"add", "sub", "rsub", "mul", "nan_to_num"}
)  # a huge number among their settings reaches the result


def where(condition: Node, input: Any, other: Any) -> Node:
    dtype = torch.result_type(stand_in(input), stand_in(other))
    nodes = [condition, as_node(input, dtype), as_node(other, dtype)]
    shape = broadcast_shapes(*[node.shape for node in nodes])
    flags, one, two = [broadcast_to(node, shape) for node in nodes]
    reads = lambda at: [(flags, at), (one, at), (two, at)]  # noqa: E731
    plain = Mix("where", shape, dtype, reads, wild=graph.may_be_extreme(one, two))

    def cases(at: Index) -> list[Alternative]:
        found = []
        for when, value in flags.values(at):
            if type(value) is Unknown:
                found.append(Alternative(when, plain, at))
            else:
                holds = terms.as_truth(value)
                found += [
                    Alternative(terms.both(when, holds), one, at),
                    Alternative(terms.both(when, terms.negate(holds)), two, at),
                ]
        return found

    return Choice(shape, dtype, cases, plain, one.is_known or two.is_known) if flags.is_known else plain


def masked_fill(x: Node, mask: Node, value: Any) -> Node:
    return where(mask, as_node(value, x.dtype), x)


def common_type(nodes: Sequence[Node]) -> list[Node]:
    dtype = reduce(torch.promote_types, [node.dtype for node in nodes])
    return [cast(node, dtype) for node in nodes]


# The one name under which each spelling is known to the tables above.
SPELLINGS = {
    **{f"{kind}_{name}": name for kind in ("logical", "bitwise") for name in _LOGIC},
    **{"invert": "not", "clip": "clamp"},
    **{"multiply": "mul", "subtract": "sub", "divide": "div", "true_divide": "div", "truediv": "div"},
    **{"less": "lt", "greater": "gt", "less_equal": "le", "greater_equal": "ge", "not_equal": "ne"},
    **{"mod": "remainder", "floordiv": "floor_divide", "negative": "neg", "absolute": "abs"},
}
_OTHERS = """
    div pow exp exp2 expm1 log log2 log10 log1p sqrt rsqrt square reciprocal sin cos tan sinh cosh tanh asin
    acos atan asinh atanh erf erfc erfinv sigmoid logit sign sgn floor ceil round trunc frac fmod lerp addcmul
    addcdiv relu relu6 gelu silu mish elu selu celu leaky_relu softplus softshrink hardshrink hardtanh
    hardswish hardsigmoid threshold log_sigmoid isnan isinf isfinite isneginf isposinf nan_to_num logaddexp
    hypot xlogy polar complex real imag conj positive atan2 lgamma digamma special_expit special_erf
    special_expm1 special_log1p
"""
NAMES = frozenset({*_OTHERS.split(), *(name for name in _ON_FORMULAS if isinstance(name, str))} - {"to"})
RULES: dict[str, Any] = {"where": where, "masked_fill": masked_fill}
