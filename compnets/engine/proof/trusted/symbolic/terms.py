"""Formulas over whole numbers: sizes, indices, and the unknown contents of masks.

A term is a Python `int` or `bool`, or else a `Term`. Equal terms are the same object, and the functions here
simplify as they build. That is most of the prover's speed: what a reshape does, the next one undoes without a
solver, and the eightieth layer asks the very question that the second did.

Whole numbers are kept as polynomials over atoms. Each simplification is an identity, given only that a size
is at least 1 and that an index lies below its bound.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache
from itertools import count
from typing import Any

Monomial = tuple["Term", ...]
Polynomial = dict[Monomial, int]
Expr = Any  # int, bool or Term

_interned: dict[tuple[Any, ...], Term] = {}
_serials = count()
BINDERS = ("exists", "total")
# A sort's permutation and its inverse are unknown functions whose names start so.
ORDER, PLACE = "order ", "place "


class Term:
    """`op` and `label` say what it is, and `args` are its parts.

    size: a named size. index: a variable below args[0], or any number if there is none. apply, holds: an
    unknown function and predicate. sum: a polynomial, whose label has the coefficient and degree of each
    monomial. floor: a quotient. if: a choice. total: the sum of args[1] for args[0] below args[2].
    nonpositive, zero, not, and, exists: truths.
    """

    __slots__ = ("args", "free", "height", "is_exact", "label", "op", "serial", "weight")
    op: str
    label: Any
    args: tuple[Expr, ...]
    serial: int
    free: frozenset[Term]  # its indices that no binder holds
    height: int  # of binders inside one another
    weight: int  # its size, written out
    is_exact: bool  # it has no `total`, of which the solver knows nothing

    def __add__(self, other: Expr) -> Expr:
        return _from_polynomial(_plus(polynomial(self), polynomial(other)))

    def __mul__(self, other: Expr) -> Expr:
        return _from_polynomial(_times(polynomial(self), polynomial(other)))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Expr:
        return self * -1

    def __sub__(self, other: Expr) -> Expr:
        return _from_polynomial(_plus(polynomial(self), polynomial(other), -1))

    def __rsub__(self, other: Expr) -> Expr:
        return -self + other

    def __floordiv__(self, other: Expr) -> Expr:
        return quotient(self, other)

    def __rfloordiv__(self, other: Expr) -> Expr:
        return quotient(other, self)

    def __mod__(self, other: Expr) -> Expr:
        return self - other * quotient(self, other)

    def __rmod__(self, other: Expr) -> Expr:
        return other - self * quotient(other, self)

    def __bool__(self) -> bool:
        raise TypeError("a formula has no truth value until a path decides it")

    def __repr__(self) -> str:
        if self.op == "sum":
            parts = [
                " * ".join(map(str, [factor] * (factor != 1 or not each) + [*each]))
                for each, factor in polynomial(self).items()
            ]
            return f"({' + '.join(parts)})"
        return (
            self.label
            if self.op in ("size", "index")
            else f"{self.label or self.op}({', '.join(map(str, self.args))})"
        )


def _make(op: str, label: Any, *args: Expr) -> Term:
    key = (op, label, args)
    term = _interned.get(key)
    if term is None:
        term = _interned[key] = Term()
        parts = [each for each in args if type(each) is Term]
        term.op, term.label, term.args, term.serial = op, label, args, next(_serials)
        term.free = frozenset().union(*[each.free for each in parts], [term] if op == "index" else [])
        term.height = max([each.height for each in parts], default=0) + (op in BINDERS)
        term.weight = 1 if op == "index" else 1 + sum([each.weight for each in parts])
        term.is_exact = op != "total" and all(each.is_exact for each in parts)
        if op in BINDERS:
            term.free -= {args[0]}
    return term


def size(name: str) -> Term:
    return _make("size", name)


def index(name: str, below: Expr = None) -> Expr:
    """Without a bound, any whole number."""
    if type(below) is int and below == 1:
        return 0
    return _make("index", name) if below is None else _make("index", name, below)


def fresh(below: Expr, *beside: Expr) -> Expr:
    """An index that occurs in none of these terms."""
    taken = [each.label for term in beside if type(term) is Term for each in term.free]
    return index(f"j{1 + max([int(name[1:]) for name in taken if name[0] == 'j'], default=0)}", below)


def apply(name: str, *args: Expr) -> Expr:
    inner = args[0] if len(args) == 1 else None
    if type(inner) is Term and inner.op == "apply":
        pair = sorted((name, inner.label))
        if pair[0].startswith(ORDER) and pair[1] == PLACE + pair[0].removeprefix(ORDER):
            return inner.args[0]
    return _make("apply", name, *args)


def holds(name: str, *args: Expr) -> Term:
    return _make("holds", name, *args)


# Polynomials


def polynomial(value: Expr) -> Polynomial:
    if type(value) is not Term:
        return {(): int(value)} if value else {}
    return _polynomial_of(value)


@cache
def _polynomial_of(term: Term) -> Polynomial:
    if term.op != "sum":
        return {(term,): 1}
    atoms = iter(term.args)
    return {tuple([next(atoms) for _ in range(degree)]): factor for factor, degree in term.label}


def _from_polynomial(terms: Polynomial) -> Expr:
    listed = sorted([each for each in terms.items() if each[1]], key=lambda each: _rank(each[0]))
    if not listed or not listed[-1][0]:
        return listed[0][1] if listed else 0
    if len(listed) == 1 and listed[0][1] == len(listed[0][0]) == 1:
        return listed[0][0][0]
    label = tuple([(factor, len(monomial)) for monomial, factor in listed])
    return _make("sum", label, *[atom for monomial, _ in listed for atom in monomial])


def _rank(monomial: Monomial) -> tuple[int, ...]:
    return len(monomial), *[atom.serial for atom in monomial]


def _plus(first: Polynomial, second: Polynomial, sign: int = 1) -> Polynomial:
    both = dict(first)
    for monomial, factor in second.items():
        both[monomial] = both.get(monomial, 0) + sign * factor
    return both


def _times(first: Polynomial, second: Polynomial) -> Polynomial:
    both: Polynomial = {}
    for left, one in first.items():
        for right, other in second.items():
            monomial = tuple(sorted(left + right, key=lambda atom: atom.serial))
            both[monomial] = both.get(monomial, 0) + one * other
    return both


def product(factors: Iterable[Expr]) -> Expr:
    result: Expr = 1
    for each in factors:
        result = result * each
    return result


@cache
def quotient(top: Expr, bottom: Expr) -> Expr:
    """As Python divides. Whatever multiple of the divisor is taken out first, the quotient stays the same."""
    if type(bottom) is not Term and bottom <= 0:
        return quotient(-top, -bottom) if bottom else apply("a quotient by zero", top)
    if not is_nonnegative(bottom):  # the solver rounds otherwise for a negative divisor
        return choose(
            at_most(0, bottom), _make("floor", None, top, bottom), _make("floor", None, -top, -bottom)
        )
    lead, lead_factor = list(polynomial(bottom).items())[-1]
    whole: Polynomial = {}
    for monomial, factor in polynomial(top).items():
        if factor % lead_factor == 0 and all(monomial.count(atom) >= lead.count(atom) for atom in lead):
            rest = list(monomial)
            for atom in lead:
                rest.remove(atom)
            whole[tuple(rest)] = factor // lead_factor
    times = _from_polynomial(whole)
    left = top - times * bottom
    if type(left) is not Term and type(bottom) is not Term:
        return times + left // bottom
    if (type(left) is int and left == 0) or (is_nonnegative(left) and is_nonnegative(bottom - 1 - left)):
        return times
    return times + _make("floor", None, left, bottom)


# Bounds


@cache
def most(value: Expr) -> Expr:
    """An upper bound in terms of sizes, or None."""
    bound: Expr = 0
    for monomial, factor in polynomial(value).items():
        ends = [_ends(atom) for atom in monomial]
        if None in ends:
            return None
        bound = bound + factor * product([end[factor > 0] for end in ends if end])
    return bound


@cache
def _ends(atom: Term) -> tuple[Expr, Expr] | None:
    """Of an atom that is never negative."""
    if atom.op == "size":
        return atom, atom
    high = None
    if atom.op == "index" and atom.args:
        high = most(atom.args[0] - 1)
    elif atom.op == "floor" and is_nonnegative(atom.args[0]) and is_nonnegative(atom.args[1]):
        top, bottom = most(atom.args[0]), atom.args[1]
        if top is atom.args[0] and most(bottom) is bottom:
            return atom, atom
        if top is not None and most(bottom) == bottom:
            high = top // bottom
    elif atom.op == "if" and all(type(each) is int and each >= 0 for each in atom.args[1:]):
        return min(atom.args[1:]), max(atom.args[1:])
    elif atom.op == "total" and is_nonnegative(atom.args[1]) and is_nonnegative(atom.args[2]):
        each, length = most(atom.args[1]), most(atom.args[2])
        high = None if each is None or length is None else each * length
    return None if high is None else (0, high)


@cache
def is_nonnegative(value: Expr) -> bool:
    """Surely so, by its form alone. Each size is written as 1 + s, with s at least 0."""
    if type(value) is not Term:
        return bool(value >= 0)
    if (highest := most(-value)) is None:
        return False
    shifted: Polynomial = {}
    for monomial, factor in polynomial(-highest).items():
        expanded: Polynomial = {(): factor}
        for atom in monomial:
            if _ends(atom) is None:
                return False
            expanded = _times(expanded, {(atom,): 1, (): int(atom.op == "size")})
        shifted = _plus(shifted, expanded)
    return all(factor >= 0 for factor in shifted.values())


# Truths


def at_most(left: Expr, right: Expr) -> Expr:
    return _nonpositive(left - right)


def less(left: Expr, right: Expr) -> Expr:
    return _nonpositive(left - right + 1)


@cache
def _nonpositive(value: Expr) -> Expr:
    if is_nonnegative(-value) or is_nonnegative(value - 1):
        return is_nonnegative(-value)
    if (cases := two_constants(value)) is not None:
        return choose(cases[0], cases[1] <= 0, cases[2] <= 0)
    if list(polynomial(value).values())[-1] < 0:  # one form for a comparison and its opposite
        return negate(_make("nonpositive", None, 1 - value))
    return _make("nonpositive", None, value)


def equal(left: Expr, right: Expr) -> Expr:
    if is_truth(left) and is_truth(right):
        return choose(left, right, negate(right)) if left is not right else True
    return left is right or _zero(as_number(left) - as_number(right))


@cache
def _zero(value: Expr) -> Expr:
    if type(value) is not Term:
        return bool(value == 0)
    if is_nonnegative(value - 1) or is_nonnegative(-value - 1):
        return False
    if (cases := two_constants(value)) is not None:
        return choose(cases[0], cases[1] == 0, cases[2] == 0)
    if list(polynomial(value).values())[-1] < 0:
        value = -value
    if not value.is_exact and (spelt_out := _about_totals(value)) is not None:
        return spelt_out
    if is_nonnegative(value) or is_nonnegative(-value):
        return _nonpositive(value if is_nonnegative(value) else -value)
    for atom in [atom for monomial in polynomial(value) for atom in monomial if atom.op == "if"][:1]:
        # Two runs hold one input where they agree, and that is an `if` against one of its own branches.
        sides = [substitute(value, {atom: each}.get) for each in atom.args[1:]]
        if any(type(each) is int for each in sides):
            return choose(atom.args[0], *map(_zero, sides))
    return _make("zero", None, value)


def two_constants(value: Term) -> tuple[Expr, int, int] | None:
    """A number that is one constant or another, as a flag that was cast is."""
    terms = dict(polynomial(value))
    constant = terms.pop((), 0)
    ((monomial, factor), *rest) = terms.items()
    if rest or len(monomial) > 1 or monomial[0].op != "if" or Term in map(type, monomial[0].args[1:]):
        return None
    condition, one, other = monomial[0].args
    return condition, factor * one + constant, factor * other + constant


def _about_totals(value: Term) -> Expr:
    """Models count a mask's ones to ask whether all are ones, and count borders to number segments."""
    totals = [
        (each[0], n) for each, n in polynomial(value).items() if len(each) == 1 and each[0].op == "total"
    ]
    if not all(abs(factor) == 1 and is_nonnegative(atom.args[1]) for atom, factor in totals):
        return None
    if len(totals) == 1:
        (atom, factor), (variable, body, length) = totals[0], totals[0][0].args
        wanted, top = atom - factor * value, most(body)
        full = None if top is None or not is_nonnegative(length) else top * length
        if wanted == 0 or wanted == full:
            return forall(variable, implies(less(variable, length), equal(body, 0 if wanted == 0 else top)))
    if len(totals) == 2 and value is sum(atom * factor for atom, factor in totals):
        (first, sign), (second, other_sign) = totals
        if first.args[:2] == second.args[:2] and sign != other_sign:
            variable, body, _ = first.args
            is_between = negate(equal(less(variable, first.args[2]), less(variable, second.args[2])))
            return forall(variable, implies(is_between, equal(body, 0)))
    return None


def is_exact(value: Any) -> bool:
    return type(value) is not Term or value.is_exact


def rises_with(value: Expr, variables: Iterable[Term]) -> bool:
    """Whether it is a sum in which each of these stands alone, and with a positive factor."""
    parts = polynomial(value).items()
    return all(
        (monomial == (variable,) and factor > 0) or not any(variable in atom.free for atom in monomial)
        for variable in variables
        for monomial, factor in parts
    )


def is_truth(value: Expr) -> bool:
    return type(value) is bool or (type(value) is Term and value.op in _TRUTHS)


_TRUTHS = frozenset({"nonpositive", "zero", "not", "and", "exists", "holds"})


def as_number(value: Expr) -> Expr:
    return choose(value, 1, 0) if is_truth(value) else value


def as_truth(value: Expr) -> Expr:
    return value if is_truth(value) else negate(_zero(value))


def negate(value: Expr) -> Expr:
    if type(value) is not Term:
        return not value
    return value.args[0] if value.op == "not" else _make("not", None, value)


def both(*values: Expr) -> Expr:
    parts: set[Term] = set()
    for each in values:
        if each is False:
            return False
        if each is not True:
            parts.update(each.args if each.op == "and" else (each,))
    for each in list(parts):
        if each.op == "not":
            inner = each.args[0]
            denied = inner.args if inner.op == "and" else (inner,)
            if parts.issuperset(denied):
                return False
            if inner.op == "and" and any(negate(part) in parts for part in denied):  # a and (a or b)
                parts.remove(each)
    if len(parts) < 2:
        return parts.pop() if parts else True
    return _make("and", None, *sorted(parts, key=lambda each: each.serial))


def either(*values: Expr) -> Expr:
    return negate(both(*map(negate, values)))


def implies(condition: Expr, consequence: Expr) -> Expr:
    return either(negate(condition), consequence)


def choose(condition: Expr, one: Expr, other: Expr) -> Expr:
    if type(condition) is not Term:
        return one if condition else other
    if type(one) is type(other) and one == other:
        return one
    if is_truth(one) and is_truth(other):
        return either(both(condition, one), both(negate(condition), other))
    if condition.op == "not":
        return choose(condition.args[0], other, one)
    return _make("if", None, condition, as_number(one), as_number(other))


def smaller(one: Expr, other: Expr) -> Expr:
    return choose(at_most(one, other), one, other)


def larger(one: Expr, other: Expr) -> Expr:
    return choose(at_most(one, other), other, one)


def within(value: Expr, bound: Expr) -> Expr:
    return both(at_most(0, value), less(value, bound))


# Binders


def exists(variable: Expr, body: Expr) -> Expr:
    if type(variable) is not Term or body is False:  # an index below 1 is 0
        return body
    if type(body) is not Term or variable not in body.free:
        return both(less(0, variable.args[0]) if variable.args else True, body)
    if body.op == "and" and (outside := [each for each in body.args if variable not in each.free]):
        return both(*outside, exists(variable, both(*[each for each in body.args if variable in each.free])))
    if body.op == "not" and body.args[0].op == "and":
        return either(*[exists(variable, negate(each)) for each in body.args[0].args])
    return _make("exists", None, *_renamed(variable, body))


def forall(variable: Expr, body: Expr) -> Expr:
    return negate(exists(variable, negate(body)))


def total(variable: Expr, body: Expr, length: Expr) -> Expr:
    """Over the first `length` values of the variable, which are all within its bound."""
    if type(body) is not Term or variable not in body.free:
        return body * length
    if (cases := two_constants(body)) is not None:  # the count of `variable < n` is known
        condition, one, other = cases
        if condition.op == "nonpositive":
            for sign, before, after in ((1, one, other), (-1, other, one)):
                rest = condition.args[0] - sign * variable
                if type(rest) is not Term or variable not in rest.free:
                    leading = larger(0, smaller(1 - rest if sign > 0 else rest, length))
                    return before * leading + after * (length - leading)
    return _make("total", None, *_renamed(variable, body, length), length)


def _renamed(variable: Term, body: Term, *beside: Expr) -> tuple[Term, Expr]:
    """A bound variable is named by its height, so that it captures nothing, and equal formulas are one."""
    free = [each for term in (body, *beside) if type(term) is Term for each in term.free - {variable}]
    height = max([body.height, *[int(each.label[1:]) + 1 for each in free if each.label[0] == "e"]])
    named = index(f"e{height}", *variable.args)
    return named, body if named is variable else substitute(body, {variable: named}.get)


def substitute(value: Expr, replace: Callable[[Term], Expr], done: dict[Term, Expr] | None = None) -> Expr:
    """`replace` gives what stands for an atom, or None. It sees a function with its new arguments."""
    if type(value) is not Term:
        return value
    done = {} if done is None else done
    if value not in done:
        made = replace(value) if value.op in ("size", "index", "if") else None
        if made is None and value.op in BINDERS:
            made = _substitute_inside(value, replace, done)
        elif made is None:
            args = [substitute(each, replace, done) for each in value.args]
            made = value if all(map(_is_same, args, value.args)) else _rebuilt(value, args)
            if value.op in ("apply", "holds") and type(made) is Term and made.label == value.label:
                made = made if (new := replace(made)) is None else new
        done[value] = made
    return done[value]


def _substitute_inside(binder: Term, replace: Callable[[Term], Expr], done: dict[Term, Expr]) -> Expr:
    """The variable gets a name that nothing else has, so that what is put in cannot be captured."""
    old, body, *length = binder.args
    variable = index(f"u{next(_serials)}", *[substitute(each, replace, done) for each in old.args])
    body = substitute(body, lambda atom: variable if atom is old else replace(atom))
    if length:
        return total(variable, body, substitute(length[0], replace, done))
    return exists(variable, body)


def _is_same(new: Expr, old: Expr) -> bool:
    return new is old or (type(new) is int and new == old)


def _rebuilt(term: Term, args: list[Expr]) -> Expr:
    if term.op == "sum":
        atoms = iter(args)
        return sum([factor * product([next(atoms) for _ in range(degree)]) for factor, degree in term.label])
    if term.op in ("index", "apply", "holds"):
        return {"index": index, "apply": apply, "holds": holds}[term.op](term.label, *args)
    builders: dict[str, Callable[..., Expr]] = {
        "floor": quotient,
        "if": choose,
        "nonpositive": _nonpositive,
        "zero": _zero,
        "not": negate,
        "and": both,
    }
    return builders[term.op](*args)


@cache
def sizes_in(value: Expr) -> frozenset[Term]:
    if type(value) is not Term:
        return frozenset()
    return frozenset([value]) if value.op == "size" else frozenset().union(*map(sizes_in, value.args))


@cache
def functions_in(value: Expr) -> frozenset[str]:
    if type(value) is not Term:
        return frozenset()
    return frozenset([value.label] * (value.op in ("apply", "holds"))).union(*map(functions_in, value.args))


@cache
def is_about_sizes(value: Expr) -> bool:
    """Whether sizes alone fix it."""
    return type(value) is not Term or (
        value.op not in ("index", "apply", "holds", *BINDERS) and all(map(is_about_sizes, value.args))
    )
