"""Questions for z3. Only its `unsat` ever supports a proof: `unknown` and a timeout count as `possible`."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import count
from typing import Any

from compnets.engine.proof.trusted.symbolic import terms
from compnets.engine.proof.trusted.symbolic.terms import Expr, Term

EFFORT = 400_000  # in z3's own count of steps, which unlike a clock is the same on every machine
PATIENCE = 10_000  # milliseconds, for a theory that does not count its steps
HEAVIEST = 50_000  # a formula beyond this, written out, is not asked

_OPERATORS = {"floor": "div", "if": "ite", "not": "not", "and": "and"}


def impossible(*facts: Expr) -> bool:
    """Whether the solver has shown that these cannot all hold, for any sizes, indices and unknowns."""
    whole = terms.both(*facts)
    return whole is False or (whole is not True and _answer(whole) == "unsat")


class Example:
    """Sizes, indices and unknowns at which some facts hold."""

    def __init__(self, model: Any) -> None:
        self._model, self._symbols = model, {each.name(): each for each in model.decls()}
        self._known: dict[Term, Expr] = {}

    def __getitem__(self, term: Expr) -> int:
        """The value of a term without binders. What the facts leave free is the least that it can be."""
        return int(terms.substitute(term, self._value, self._known))

    def _value(self, atom: Term) -> Expr:
        import z3

        if atom.op == "if":
            return None
        symbol = self._symbols.get(_name(atom).strip("|"))
        if symbol is None:
            return True if atom.op == "holds" else int(atom.op == "size")
        arguments = map(z3.IntVal, atom.args) if atom.op in ("apply", "holds") else ()
        value = self._model.eval(symbol(*arguments), model_completion=True)
        return z3.is_true(value) if atom.op == "holds" else value.as_long()


def smallest_example(
    facts: Iterable[Expr], sizes: Sequence[Term], guess: Mapping[Term, int] | None = None
) -> Example | None:
    """With each size in turn as small as the solver can make it. None if it finds none at all.

    `guess` is tried first. It must be the smallest that there could be.
    """
    whole = terms.both(*facts)
    if guess and (found := _example(terms.both(whole, *map(terms.equal, guess, guess.values())))):
        return found
    best = _example(whole)
    if best is None:
        return None
    for size in sizes:
        low = 0  # the largest bound that is known to be too small
        for attempt in count():
            if low + 1 >= best[size]:
                break
            # The solver's own choice is often at a threshold. Other examples are mostly tiny, so the bound
            # then grows from below before it is halved.
            bound = min(2 * low + 1, (low + best[size]) // 2) if attempt else best[size] - 1
            if found := _example(terms.both(whole, terms.at_most(size, bound))):
                best = found
            else:
                low = bound
        whole = terms.both(whole, terms.equal(size, best[size]))
    return best


def _example(whole: Expr) -> Example | None:
    solver = None if whole is False else _asked(whole)
    return Example(solver.model()) if solver is not None and str(solver.check()) == "sat" else None


@cache
def _answer(whole: Term) -> str:
    solver = _asked(whole)
    return "unknown" if solver is None else str(solver.check())


def _asked(whole: Expr) -> Any:
    import z3

    if type(whole) is Term and whole.weight > HEAVIEST:
        return None
    free = whole.free if type(whole) is Term else ()
    lines = sorted(_declarations(whole)) + [f"(declare-const {_name(each)} Int)" for each in free]
    facts = [*(f"(>= {_name(each)} 1)" for each in terms.sizes_in(whole)), *map(_range, free), _text(whole)]
    solver = z3.SimpleSolver()
    solver.set("rlimit", EFFORT, "timeout", PATIENCE)
    solver.from_string(" ".join([*lines, *(f"(assert {fact})" for fact in sorted(facts))]))
    return solver


def _name(atom: Term) -> str:
    if atom.op in ("index", "total"):
        return f"|{atom.op} {atom.serial}|"
    return f"|{atom.op} {len(atom.args)} {atom.label.encode().hex()}|"  # a user's name may hold anything


def _range(variable: Term) -> str:
    name = _name(variable)
    return f"(and (<= 0 {name}) (< {name} {_text(variable.args[0])}))" if variable.args else "true"


def _arguments(term: Term) -> Sequence[Expr]:
    """To the solver, a total is some function of its free indices."""
    return sorted(term.free, key=lambda each: each.serial) if term.op == "total" else term.args


@cache
def _declarations(term: Expr) -> frozenset[str]:
    if type(term) is not Term:
        return frozenset()
    inner = frozenset().union(*map(_declarations, term.args))
    if term.op not in ("size", "apply", "holds", "total"):
        return inner
    kind = "Bool" if term.op == "holds" else "Int"
    return inner | {f"(declare-fun {_name(term)} ({'Int ' * len(_arguments(term))}) {kind})"}


def _text(value: Expr) -> str:
    if type(value) is Term:
        return _text_of(value)
    if type(value) is bool:
        return str(value).lower()
    return str(value) if value >= 0 else f"(- {-value})"


@cache
def _text_of(term: Term) -> str:
    if term.op in ("size", "index"):
        return _name(term)
    if term.op == "exists":
        variable, body = term.args
        return f"(exists (({_name(variable)} Int)) (and {_range(variable)} {_text(body)}))"
    if term.op == "sum":
        products = [[_text(factor), *map(_text, each)] for each, factor in terms.polynomial(term).items()]
        return "(+ 0 " + " ".join(f"(* 1 {' '.join(each)})" for each in products) + ")"
    args = " ".join(map(_text, _arguments(term)))
    if term.op in ("nonpositive", "zero"):
        return f"({'=' if term.op == 'zero' else '<='} {args} 0)"
    return f"({_OPERATORS.get(term.op) or _name(term)} {args})" if args else _name(term)
