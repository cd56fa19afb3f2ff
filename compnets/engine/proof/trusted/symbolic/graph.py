"""A forward pass as a graph whose sizes are unknown. A node says, for any index, where its element is from.

There are three kinds of node, and every rule is written with them:

- A `Source` is an input, a weight or a random draw.
- A `Choice` only moves elements or fixes them: under each of some conditions, its element is one element of
  another node, or a known number. Masks are choices, so their values are formulas of the index.
- A `Mix` computes. Its element is one fixed function of the elements that it lists, and of nothing else.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from compnets.engine.proof.trusted.stops import ACTIVATION_BOUND, Unsupported, here
from compnets.engine.proof.trusted.symbolic import terms
from compnets.engine.proof.trusted.symbolic.terms import Expr, Term

Index = tuple[Expr, ...]
Shape = tuple[Expr, ...]
HALF_MASK = torch.finfo(torch.float16).min  # the most that float16 can do, which is taken for such a mask


@dataclass(frozen=True)
class Unknown:
    may_be_mask: bool  # it may hold a mask's huge value by design, so it is no ordinary activation


ORDINARY, WILD = Unknown(False), Unknown(True)


class Alternative(NamedTuple):
    """Under `when`, the element is `node`'s at `at`. Without a node, `at` is the number itself."""

    when: Expr
    node: Node | None
    at: Any


Read = tuple["Node", Index]
# Conditions that exclude each other and cover everything, each with a float, a formula or an `Unknown`.
Values = list[tuple[Expr, Any]]


class Node:
    is_known = False  # somewhere its value is known, or may be a mask's
    note: Any = None  # what a rule knows of all its values, for the rules of expert routing
    candidates: Callable[[Index, Expr], Expr] | None = None  # what a rule knows for `may_be`

    def __init__(self, shape: Sequence[Expr], dtype: torch.dtype) -> None:
        self.shape, self.dtype, self.ndim = tuple(shape), dtype, len(shape)

    def values(self, at: Index) -> Values:
        return [(True, WILD if self.is_known else ORDINARY)]

    def may_be(self, at: Index, number: Expr) -> Expr:
        """A condition without which the element is not that number. It narrows what an index can reach."""
        return self.candidates(at, number) if self.candidates else True

    def anywhere(self) -> Index:
        return tuple([terms.index(f"i{dim}", size) for dim, size in enumerate(self.shape)])

    def may_hold(self, test: Callable[[Any], bool]) -> bool:
        return self.is_known and any(test(value) for _, value in self.values(self.anywhere()))

    def where(self, at: Index, test: Callable[[Any], bool]) -> Expr:
        """The condition under which the element's value passes the test."""
        if not self.is_known:
            return test(ORDINARY)
        return terms.either(*[when for when, value in self.values(at) if test(value)])

    def formula(self, at: Index) -> Expr:
        """The value if it is a whole number or a truth, or None unless it is known in every case."""
        values = [(when, int(v) if type(v) is float and v.is_integer() else v) for when, v in self.values(at)]
        if any(type(value) in (Unknown, float) for _, value in values):
            return None
        result = values[-1][1]
        for when, value in values[-2::-1]:
            result = terms.choose(when, value, result)
        return result


class Source(Node):
    def __init__(
        self, kind: str, name: Hashable, shape: Sequence[Expr], dtype: torch.dtype, wild: bool = False
    ) -> None:
        """`kind` is "input", "weight", "constant", "draw" or "memory", which nobody has written yet."""
        super().__init__(shape, dtype)
        self.kind, self.name, self.is_known = kind, name, wild


class Choice(Node):
    def __init__(
        self,
        shape: Sequence[Expr],
        dtype: torch.dtype,
        cases: Callable[[Index], list[Alternative]],
        plain: Node | None = None,
        is_known: bool = True,
    ) -> None:
        """`plain` is the same tensor without the cases, for when the solver could not read them."""
        super().__init__(shape, dtype)
        self._cases, self.plain, self.is_known = cases, plain, is_known
        self._cases_at: dict[Index, list[Alternative]] = {}
        self._values_at: dict[Index, Values] = {}

    def cases(self, at: Index) -> list[Alternative]:
        if at not in self._cases_at:
            self._cases_at[at] = [case for case in self._cases(at) if case.when is not False]
        return self._cases_at[at]

    def may_be(self, at: Index, number: Expr) -> Expr:
        def allows(case: Alternative) -> Expr:
            if case.node:
                return case.node.may_be(case.at, number)
            return type(case.at) is float or terms.equal(terms.as_number(case.at), number)

        return terms.either(*[terms.both(case.when, allows(case)) for case in self.cases(at)])

    def values(self, at: Index) -> Values:
        if not self.is_known:
            return [(True, ORDINARY)]
        if at not in self._values_at:
            found = [
                (terms.both(case.when, when), value)
                for case in self.cases(at)
                for when, value in (case.node.values(case.at) if case.node else [(True, case.at)])
            ]
            self._values_at[at] = merged(found)
        return self._values_at[at]


class Summand(NamedTuple):
    """One summand of a `Mix`: whether it counts, and what it is made from."""

    counts: Expr
    reads: Sequence[Read]
    numbers: Sequence[Expr] = ()


class Mix(Node):
    """`function(the reads, the numbers, the summands that count)`.

    There is a summand for each index below the sizes `over`. The function must treat them alike, in whatever
    place they stand. One that does not, such as a sort, lists the place among the summand's numbers.
    """

    def __init__(
        self,
        function: Hashable,
        shape: Sequence[Expr],
        dtype: torch.dtype,
        reads: Callable[[Index], Sequence[Read]] = lambda at: (),
        numbers: Callable[[Index], Sequence[Expr]] = lambda at: (),
        over: Sequence[Expr] = (),
        summand: Callable[[Index, Index], Summand] | None = None,
        wild: bool = False,
    ) -> None:
        super().__init__(shape, dtype)
        _require_fixed(function)
        self.function, self.reads, self.numbers = (function, dtype), reads, numbers
        self.over, self.summand = tuple(over), summand
        self.place = here("a mix") if any(type(size) is Term for size in over) else None
        self.is_known = wild and (dtype.is_floating_point or dtype.is_complex)


class Rearranged(Choice):
    """Each element is one of the source's. With `back`, it is a view, and a write reaches the source."""

    def __init__(
        self,
        source: Node,
        shape: Sequence[Expr],
        to: Callable[[Index], Index],
        back: Callable[[Index], tuple[Expr, Index]] | None = None,
        shares: str = "never",
    ) -> None:
        """`shares` says whether it has the source's memory: "always", "never", or "maybe", by its strides."""
        cases = lambda at: [Alternative(True, source, tuple(to(at)))]  # noqa: E731
        super().__init__(shape, source.dtype, cases, is_known=source.is_known)
        self.source, self.to, self.back, self.shares = source, to, back, shares
        self.note = source.note if isinstance(source.note, Below) else None


@dataclass(frozen=True)
class Below:
    """A note: every value is from 0 to below this."""

    bound: int


def known(
    shape: Sequence[Expr], dtype: torch.dtype, value: Callable[[Index], Any], plain: Node | None = None
) -> Choice:
    return Choice(shape, dtype, lambda at: [Alternative(True, None, value(at))], plain)


def spelt(settings: Any) -> str:
    """Settings as a part of a mix's function."""
    _require_fixed(settings)
    return repr(settings)


def _require_fixed(settings: Any) -> None:
    """Two runs are taken to have the same function, so no size and no tensor may hide in it."""
    if type(settings) in (tuple, list, dict):
        for each in settings.values() if type(settings) is dict else settings:
            _require_fixed(each)
    elif isinstance(settings, Term | Node | torch.SymFloat):
        raise Unsupported("a size or a tensor stands where its rule takes a fixed number")


def merged(values: Values) -> Values:
    by_value: dict[Any, tuple[list[Expr], Any]] = {}
    for when, value in values:
        if when is not False:
            by_value.setdefault((type(value), value), ([], value))[0].append(when)
    if len(by_value) < 2:  # with none, the index is outside the tensor
        return [(True, value) for _, value in by_value.values()] or [(True, ORDINARY)]
    return [(terms.either(*whens), value) for whens, value in by_value.values()]


def is_zero(value: Any) -> bool:
    return type(value) not in (Term, Unknown) and value == 0


def is_mask(value: Any) -> bool:
    """So far below any activation that softmax gives it no weight."""
    return type(value) is float and (value < -1e8 * ACTIVATION_BOUND or value == HALF_MASK)


def is_extreme(value: Any) -> bool:
    return value is WILD or (type(value) is float and (is_mask(value) or not abs(value) < ACTIVATION_BOUND))


def is_minus_infinity(value: Any) -> bool:
    return type(value) is float and value == -math.inf


def may_be_extreme(*nodes: Node | None) -> bool:
    return any(node is not None and node.may_hold(is_extreme) for node in nodes)
