"""One way through the model's Python, and the sizes as the model sees them on it.

The model is given `Whole`s in the place of sizes. Arithmetic on them builds formulas. A comparison asks the
`Path`, which follows one answer and notes that the other is still to be explored. Anything that needs the
number itself, such as `range` or `len`, pins the size. That ends the path, unless only a few are left.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from compnets.engine.proof.trusted.stops import Place, Stop, Stopped, here
from compnets.engine.proof.trusted.symbolic import solver, terms
from compnets.engine.proof.trusted.symbolic.graph import Node
from compnets.engine.proof.trusted.symbolic.terms import Expr, Term
from compnets.engine.proof.trusted.watch import unwatched

FEW_VALUES = 8
MOST_BRANCHES = 40  # on one path; a loop that counts up to a size would never end


@dataclass(frozen=True)
class Branch:
    """A branch on a tensor, with the way that it went."""

    condition: Node
    taken: bool
    place: Place


@dataclass
class Path:
    device: torch.device
    script: Sequence[bool] = ()  # the answers to the first questions that have two
    facts: Sequence[Expr] = ()  # what is known of the inputs on every path
    answers: list[bool] = field(default_factory=list)
    guards: list[Expr] = field(default_factory=list)  # what those answers say
    places: list[Place] = field(default_factory=list)  # where each was asked
    branches: list[Branch] = field(default_factory=list)
    assumes: set[str] = field(default_factory=set)
    stop: Stop | None = None
    pinned: frozenset[Term] = frozenset()
    # A size was used in a way that is harmless if the call then raises, or if it then returns.
    printed: Stop | None = None
    hashed: Stop | None = None
    has_pieces: bool = False  # one piece of a split stood for them all
    windows: set[int] = field(default_factory=set)  # numbers that positions met, for a search to go past
    counts: dict[str, int] = field(default_factory=dict)
    _settled: dict[Term, bool] = field(default_factory=dict)

    @property
    def autocast(self) -> torch.dtype | None:
        kind = self.device.type
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None

    def decide(self, question: Expr) -> bool:
        if type(question) is not Term:
            return bool(question)
        if question not in self._settled:
            with unwatched():
                self._settled[question] = answer = self._answer(question)
            self._settled[terms.negate(question)] = not answer
        return self._settled[question]

    def _answer(self, question: Term) -> bool:
        if solver.impossible(*self.facts, *self.guards, question):
            return False
        if solver.impossible(*self.facts, *self.guards, terms.negate(question)):
            return True
        if len(self.answers) >= MOST_BRANCHES:
            self.end(f"Python branches more than {MOST_BRANCHES} times", "a comparison")
        answer = self.script[len(self.answers)] if len(self.answers) < len(self.script) else False
        self.answers.append(answer)
        self.guards.append(question if answer else terms.negate(question))
        self.places.append(here("a branch"))
        return answer

    def number(self, kind: str) -> int:
        """1 for the first of its kind on this path, 2 for the second, and so on."""
        self.counts[kind] = self.counts.get(kind, 0) + 1
        return self.counts[kind]

    def end(self, reason: str, what: str) -> NoReturn:
        """The path stays ended even if the model catches the exception."""
        self.stop = self.stop or Stop(reason, here(what))
        raise Stopped

    def number_of(self, value: Term) -> int:
        """A size that Python needs as a number. If it has only a few values, each is a way of its own."""
        if not solver.impossible(
            *self.facts, *self.guards, terms.negate(terms.within(value, FEW_VALUES + 1))
        ):
            self.pin(value)
        return next(number for number in range(FEW_VALUES + 1) if self.decide(terms.equal(value, number)))

    def pin(self, value: Expr) -> NoReturn:
        self.pinned = self.pinned or terms.sizes_in(value)
        self.end(_pinning(value), "a size that Python needs as a number")


CURRENT: ContextVar[Path] = ContextVar("path")


def decide(question: Expr) -> bool:
    return question if type(question) is bool else CURRENT.get().decide(question)


def assume(sentence: str) -> None:
    if path := CURRENT.get(None):  # once the trace is over, a rule only repeats what it has said
        path.assumes.add(sentence)


def plain(value: Expr) -> int:
    """For a rule that needs the number itself."""
    return CURRENT.get().number_of(value) if type(value) is Term else int(value)


def _pinning(value: Expr) -> str:
    return f"the code pins the size of {' and '.join(sorted(each.label for each in terms.sizes_in(value)))}"


def shown(value: Expr) -> Any:
    """As the model is to see it."""
    return Whole(value) if type(value) is Term else value


class _Symbolic:
    """torch's functions take it for one of their own symbolic numbers, and hand it to the tracer unread."""

    parts: tuple[Expr, ...]

    def _pin(self, *_: object) -> NoReturn:
        CURRENT.get().pin(terms.product(self.parts))

    def _stop(self) -> Stop:
        return Stop(_pinning(terms.product(self.parts)), here("a size that Python needs as a number"))

    def __hash__(self) -> int:
        # einops and others then do without their cache.
        CURRENT.get().hashed = self._stop()
        raise TypeError("unhashable type: a symbolic size")

    def __repr__(self) -> str:
        if path := CURRENT.get(None):
            path.printed = self._stop()
        return "size"

    def __format__(self, specification: str) -> str:
        return repr(self)

    def __divmod__(self, other: Any) -> Any:
        return operator.floordiv(self, other), operator.mod(self, other)

    def __deepcopy__(self, memo: object) -> Any:
        return self

    __str__ = __repr__
    __int__: Any = _pin
    __index__: Any = _pin
    __float__ = __complex__ = __round__ = __trunc__ = __reduce__ = _pin

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # libraries look for protocols so
            raise AttributeError(name)
        self._pin()


class Whole(_Symbolic, torch.SymInt):
    def __init__(self, term: Term) -> None:
        self.term, self.parts = term, (term,)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int  # so that `isinstance(size, int)` goes the way that it does in a real call

    def __bool__(self) -> bool:
        return decide(terms.as_truth(self.term))

    def __index__(self) -> int:
        with unwatched():
            return plain(self.term)

    __int__ = __index__

    def __neg__(self) -> Any:
        return shown(-self.term)

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __pos__(self) -> Any:
        return self

    __floor__ = __ceil__ = __pos__


class Fractional(_Symbolic, torch.SymFloat):
    """A float that is computed from sizes. `recipe` tells it from others that have the same `parts`."""

    def __init__(self, recipe: object, parts: tuple[Expr, ...], is_ratio: bool = False) -> None:
        self.recipe, self.parts, self.is_ratio = recipe, parts, is_ratio

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float

    def __floor__(self) -> Any:
        return shown(self.parts[0] // self.parts[1]) if self.is_ratio else self._pin()

    def __ceil__(self) -> Any:
        return shown(-(-self.parts[0] // self.parts[1])) if self.is_ratio else self._pin()

    def __neg__(self) -> Any:
        return operator.mul(self, -1)

    __bool__ = __abs__ = _Symbolic._pin


def _is_number(value: Any, kind: Any = int | float) -> bool:
    """Ours are too, by the class that they give."""
    return isinstance(value, kind)


def _arithmetic(name: str, reflected: bool) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if not _is_number(other):
            # A list times a size needs the number, and a tensor has its own rule.
            return self._pin() if isinstance(other, Sequence) else NotImplemented
        operands = (other, self) if reflected else (self, other)
        whole = [each.term if type(each) is Whole else each for each in operands if _is_number(each, int)]
        if len(whole) == 2 and name in _EXACT:
            return shown(getattr(operator, name)(*whole))
        if len(whole) == 2 and name == "pow" and type(whole[1]) is int and whole[1] >= 0:
            return shown(terms.product([whole[0]] * whole[1]))
        if len(whole) == 2 and name == "truediv":
            return Fractional(name, tuple(whole), is_ratio=True)
        if name not in (*_EXACT, "truediv", "pow") or (len(whole) == 2 and type(whole[1]) is Term):
            self._pin()
        recipes = [vars(each).get("recipe") if isinstance(each, _Symbolic) else each for each in operands]
        return Fractional((name, *recipes), tuple(p for each in operands for p in getattr(each, "parts", ())))

    return method


def _comparison(ask: Callable[[Expr, Expr], Expr]) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if not _is_number(other):
            return NotImplemented
        if type(other) is float and abs(other) == float("inf"):
            return ask(0, 1 if other > 0 else -1)
        if type(self) is not Whole or type(other) is Fractional:
            (other if type(self) is Whole else self)._pin()
        top, bottom = (other.term, 1) if type(other) is Whole else other.as_integer_ratio()
        return decide(ask(self.term * bottom, top))

    return method


_EXACT = ("add", "sub", "mul", "floordiv", "mod")
COMPARISONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "eq": terms.equal,
    "ne": lambda left, right: terms.negate(terms.equal(left, right)),
    "lt": terms.less,
    "le": terms.at_most,
    "gt": lambda left, right: terms.less(right, left),
    "ge": lambda left, right: terms.at_most(right, left),
}
for _name in (*_EXACT, "truediv", "pow", "lshift", "rshift", "and", "or", "xor"):
    setattr(_Symbolic, f"__{_name}__", _arithmetic(_name, reflected=False))
    setattr(_Symbolic, f"__r{_name}__", _arithmetic(_name, reflected=True))
for _name, _ask in COMPARISONS.items():
    setattr(_Symbolic, f"__{_name}__", _comparison(_ask))
