"""Whether two runs of a model may differ, as a formula that the solver must show to be impossible.

`differs(a, at, b, at)` walks back through two graphs at once, which may come from different ways through the
model's Python. Choices are opened on both sides. Two mixes are equal if they are the same function, of equal
operands, with the same summands counting. At the inputs, the claim says what agrees.

Written out, that formula would double with each layer. So once a value has been mixed along an axis, the
solver is asked whether it still obeys the law itself, and if so the law stands in for the formula. That can
only widen it, so a poor guess loses a proof, and cannot make a false one. `agda/Dependency.agda` has both
steps.
"""

import sys
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from compnets.engine.proof.trusted.stops import Place, Unsupported
from compnets.engine.proof.trusted.symbolic import solver, terms
from compnets.engine.proof.trusted.symbolic.claims import Run, TwoRunClaim, place_of
from compnets.engine.proof.trusted.symbolic.graph import Alternative, Choice, Index, Mix, Node, Source
from compnets.engine.proof.trusted.symbolic.inputs import DATA
from compnets.engine.proof.trusted.symbolic.regions import Region
from compnets.engine.proof.trusted.symbolic.terms import Expr, Term
from compnets.subjects.axes import BATCH, Axes

LIGHT, HEAVY = 24, 3000  # formulas up to the first are kept as they are, and those past the second given up
STEPS_A_CALL, LEAST_STEPS = 100, 5000  # of the walk; beyond them it has lost its way
MOST_FAILURES = 24  # of the law to stand in for a formula; after so many, the solver is spared the rest
WIDEST_BAND = 2**13
FRAMES_A_CALL = 60  # of Python's stack


@dataclass(frozen=True)
class Doubt:
    """Facts under which a difference could not be ruled out."""

    facts: tuple[Expr, ...]
    place: Place | None = None  # of the first mix that broke the law


def doubts(
    claim: TwoRunClaim, one: Region, other: Region, outputs: Mapping[str, Axes], *, tight: bool = False
) -> list[Doubt]:
    """None at all if the claim holds whenever the first run goes one way, and the second the other."""
    facts = [*claim.facts(), *claim.first.each(one.path.guards), *claim.second.each(other.path.guards)]
    if solver.impossible(*facts):
        return []
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + FRAMES_A_CALL * len(one.calls))
    try:
        comparison = _Comparison(claim, facts, max(STEPS_A_CALL * len(one.calls), LEAST_STEPS), tight)
        return comparison.of_regions(one, other, outputs)
    finally:
        sys.setrecursionlimit(limit)


class _Comparison:
    def __init__(self, claim: TwoRunClaim, facts: list[Expr], steps: int, tight: bool) -> None:
        self._claim, self._facts, self._steps, self._tight = claim, terms.both(*facts), steps, tight
        self._summaries: dict[tuple[Node, Node], tuple[Index, Expr]] = {}
        self._walked: dict[tuple[Node, Index, Node, Index], Expr] = {}
        self._first_doubt: list[Doubt] = []
        self._failures = 0

    def of_regions(self, one: Region, other: Region, outputs: Mapping[str, Axes]) -> list[Doubt]:
        claim = self._claim
        # The runs part at a branch only if its condition differs.
        for own, theirs in zip(one.path.branches, other.path.branches, strict=False):
            if own.place != theirs.place or own.taken != theirs.taken:
                parts = own.place != theirs.place or self.differs(own.condition, (), theirs.condition, ())
                self._facts, self._first_doubt = terms.both(self._facts, parts), []
                break
        if solver.impossible(self._facts):
            return []
        for name, axes in outputs.items():
            a, b = one.outputs.get(name), other.outputs.get(name)
            if a is None and b is None:  # it is returned in the other mode
                continue
            if a is None or b is None or not a.ndim == b.ndim == len(axes.names):
                return [Doubt((self._facts,))]
            at = self._anywhere(a)
            if (is_compared := claim.compared(name, axes, place_of(axes.names, at))) is None:
                continue
            sizes = zip(axes.names, claim.first.each(a.shape), claim.second.each(b.shape), strict=True)
            fits = [self._fits(axis, axes, *pair) for axis, *pair in sizes]
            # As at a length of 1, where the two runs are one.
            is_trivial = one is other and solver.impossible(
                self._facts, is_compared, claim.some_input_differs()
            )
            gap = not is_trivial and terms.both(
                is_compared, self.differs(a, at, b, claim.moved(axes.names, at))
            )
            for fault in (terms.negate(terms.both(*fits)), gap):
                if not solver.impossible(self._facts, fault):
                    return [*self._first_doubt, Doubt((self._facts, fault))]
        return []

    def _fits(self, axis: str, axes: Axes, own: Expr, theirs: Expr) -> Expr:
        """An output's axis must be the input's at every size, or its positions would mean something else."""
        claim = self._claim
        if axis != claim.axis or axis in axes.strided:
            return axis != claim.resized and terms.equal(own, theirs)
        return terms.both(
            terms.equal(own, claim.size(axis)), terms.equal(theirs, claim.size(axis, claim.second))
        )

    def _anywhere(self, node: Node) -> Index:
        return tuple(
            [terms.index(f"i{dim}", size) for dim, size in enumerate(self._claim.first.each(node.shape))]
        )

    def differs(self, a: Node, at: Index, b: Node, other_at: Index) -> Expr:
        found = []
        theirs = self._opened(self._claim.second, b, other_at)
        for one in self._opened(self._claim.first, a, at):
            for other in theirs:
                if (when := terms.both(one.when, other.when)) is not False:
                    found.append(terms.both(when, self._ends_differ(one, other)))
        return terms.either(*found)

    def _opened(self, run: Run, node: Node, at: Index) -> list[Alternative]:
        """Through every choice, down to numbers, sources and mixes."""
        if not isinstance(node, Choice):
            return [Alternative(True, node, at)]
        self._steps -= 1
        if self._steps < 0:
            raise Unsupported("its formulas grow too large")
        cases = [
            Alternative(run(when), inner, run.each(own) if inner else run(own))
            for when, inner, own in node.cases(at)
        ]
        parts = [each for case in cases for each in (case.when, *(case.at if case.node else [case.at]))]
        if node.plain is not None and not all(map(terms.is_exact, parts)):
            return self._opened(run, node.plain, at)
        return [
            Alternative(terms.both(case.when, inner.when), inner.node, inner.at)
            for case in cases
            if case.when is not False
            for inner in (self._opened(run, case.node, case.at) if case.node else [case])
        ]

    def _ends_differ(self, one: Alternative, other: Alternative) -> Expr:
        a, b = one.node, other.node
        if a is None and b is None:
            numbers = [int(x) if type(x) is float and x.is_integer() else x for x in (one.at, other.at)]
            return (
                numbers[0] != numbers[1]
                if float in map(type, numbers)
                else terms.negate(terms.equal(*numbers))
            )
        if isinstance(a, Source) and isinstance(b, Source):
            return self._sources_differ(a, one.at, b, other.at)
        if not (isinstance(a, Mix) and isinstance(b, Mix) and a.function == b.function and a.ndim == b.ndim):
            return True
        is_there = _same_index(self._moved(a, one.at), other.at)
        # No one index stands for an element in both runs of a tensor that has flattened or sorted its axes.
        is_flat = not all(map(_is_one_axis, a.shape))
        if a.shape != b.shape or (is_flat and is_there is not True):
            key = (a, one.at, b, other.at)
            if key not in self._walked:
                self._walked[key] = self._mixes_differ(a, one.at, b, other.at)
            return self._walked[key]
        if is_there is False:
            return True
        if (a, b) not in self._summaries:
            at = self._anywhere(a)
            self._summaries[a, b] = at, self._summary(a, at, self._mixes_differ(a, at, b, self._moved(a, at)))
        return terms.either(terms.negate(is_there), _instance(*self._summaries[a, b], one.at))

    def _sources_differ(self, a: Source, at: Index, b: Source, other_at: Index) -> Expr:
        claim = self._claim
        if (
            (a.kind, a.name, a.ndim) != (b.kind, b.name, b.ndim)
            or a.kind == "memory"
            or a.name in claim.weights
        ):
            return True
        if (
            a.kind == "draw" and claim.resized
        ):  # inputs of two sizes get the same draws only if those are frozen
            return False
        if a.kind != "input":
            return terms.negate(_same_index(self._moved(a, at), other_at))
        axes = claim.inputs.signature.axes[str(a.name)].names
        return terms.negate(
            terms.both(
                _same_index(claim.moved(axes, at), other_at),
                claim.agree(f"{DATA}{a.name}", place_of(axes, at)),
            )
        )

    def _mixes_differ(self, a: Mix, at: Index, b: Mix, other_at: Index) -> Expr:
        first, second = self._claim.first, self._claim.second
        found = self._parts_differ(a.reads(at), a.numbers(at), b.reads(other_at), b.numbers(other_at))
        if not (a.summand and b.summand and len(a.over) == len(b.over)):
            return bool(a.summand or b.summand) or found
        places: list[Expr] = []
        inside, other_inside, other_places = [], [], []
        for size, other_size in zip(a.over, b.over, strict=True):
            own, theirs = first(size), second(other_size)
            # Where the runs have different sizes, a summand may lie outside the first and inside the second.
            places.append(terms.fresh(own if own == theirs else None, *at, *other_at, *places))
            other_places.append(places[-1] + (0 if own == theirs else self._shift(size)))
            inside.append(terms.within(places[-1], own))
            other_inside.append(terms.within(other_places[-1], theirs))
        one, other = a.summand(at, tuple(places)), b.summand(other_at, tuple(other_places))
        counts, other_counts = (
            terms.both(*inside, first(one.counts)),
            terms.both(*other_inside, second(other.counts)),
        )
        summands = terms.both(counts, other_counts)
        if summands is not False:
            summands = terms.both(
                summands, self._parts_differ(one.reads, one.numbers, other.reads, other.numbers)
            )
        summands = terms.either(summands, terms.negate(terms.equal(counts, other_counts)))
        if type(summands) is Term and summands.weight > HEAVY:
            return True
        for place in reversed(places):
            summands = terms.exists(place, summands)
        return terms.either(found, summands)

    def _parts_differ(self, reads: Any, numbers: Any, other_reads: Any, other_numbers: Any) -> Expr:
        first, second = self._claim.first, self._claim.second
        if len(reads) != len(other_reads) or len(numbers) != len(other_numbers):
            return True
        found = [terms.negate(_same_index(first.each(numbers), second.each(other_numbers)))]
        for (a, at), (b, other_at) in zip(reads, other_reads, strict=True):
            found.append(self.differs(a, first.each(at), b, second.each(other_at)))
        return terms.either(*found)

    def _shift(self, size: Expr) -> Expr:
        """Where an index into a dimension of this size is likely to be in the second run."""
        claim = self._claim
        resized = claim.inputs.sizes.get(str(claim.resized))
        if resized not in terms.sizes_in(size):
            return 0
        if _is_one_axis(size) and terms.sizes_in(size) == {resized}:
            return claim.shift
        inner = size // resized  # as when rows and positions are flattened together
        return 0 if resized in terms.sizes_in(inner) else claim.shift * inner

    def _moved(self, node: Node, at: Index) -> Index:
        return (
            tuple([i + self._shift(size) for i, size in zip(at, node.shape, strict=True)])
            if self._claim.resized
            else at
        )

    # Putting the law in the place of a formula

    def _summary(self, node: Mix, at: Index, formula: Expr) -> Expr:
        if type(formula) is not Term or (formula.weight <= LIGHT and not formula.height):
            return formula
        if self._failures > MOST_FAILURES or formula.weight > HEAVY:
            return True
        if solver.impossible(self._facts, formula):
            return False
        failed = None
        for row, position in self._roles(node, at, formula):
            for guess in self._guesses(row, position, formula):
                if solver.impossible(self._facts, formula, terms.negate(guess)):
                    return guess
                failed = Doubt((self._facts, formula, terms.negate(guess)), node.place)
        self._failures += bool(failed)
        if failed and formula.height and not self._first_doubt:
            self._first_doubt.append(failed)
        return formula

    def _roles(self, node: Node, at: Index, formula: Term) -> Iterator[tuple[Expr, Expr]]:
        """Which indices may be the row and the position, as the sizes tell."""
        sizes = self._claim.inputs.sizes
        rows, length = sizes.get(BATCH), sizes.get(str(self._claim.axis))
        length = None if length is rows else length
        used = [(i, size) for i, size in zip(at, node.shape, strict=True) if i in formula.free]
        row = next(
            (
                i // (size // rows)
                for i, size in zip(at, node.shape, strict=True)
                if type(rows) is Term and type(size) is Term and type(size // rows) is int
            ),
            None,
        )
        if type(rows) is int:
            row = next((i for i, size in zip(at, node.shape, strict=True) if size == rows), 0)
        along = [(i, size) for i, size in used if terms.sizes_in(size) == {length}]
        for i, size in used:
            if type(rows) is Term and type(length) is Term and size is rows * length:
                yield from ((i // length, i % length), (i % rows, i // rows))
        if len(along) == 1:
            yield row, _as_position(*along[0], length)
        elif not along:
            yield row, None

    def _guesses(self, row: Expr, position: Expr, formula: Term) -> Iterator[Expr]:
        claim = self._claim
        if (law := claim.suspect(row, position)) is None:
            return
        is_padded = (
            position is not None
            and claim.axis in claim.inputs.masks
            and (row is not None or BATCH not in claim.inputs.sizes)
        )
        padding = (
            terms.negate(
                claim.first(claim.inputs.is_real(str(claim.axis), 0 if row is None else row, position))
            )
            if is_padded
            else False
        )
        if not (self._tight and position is not None):
            yield from dict.fromkeys((law, terms.either(law, padding)))
            return

        def band(back: int, ahead: int) -> Expr:
            return terms.either(
                claim.suspect(row, position - back), claim.suspect(row, position + ahead), padding
            )

        def least(holds: Callable[[int], Expr]) -> int:
            spans = range(-WIDEST_BAND, WIDEST_BAND)
            return spans.start + bisect_left(
                spans,
                True,
                key=lambda span: solver.impossible(self._facts, formula, terms.negate(holds(span))),
            )

        # A layer that reads a few steps each way obeys the law with a margin, which later layers use up.
        if solver.impossible(self._facts, formula, terms.negate(band(WIDEST_BAND, WIDEST_BAND))):
            ahead = least(lambda span: band(WIDEST_BAND, span))
            yield band(max(least(lambda span: band(max(span, -ahead), ahead)), -ahead), ahead)
        yield terms.either(law, padding)


@cache
def _is_one_axis(size: Expr) -> bool:
    """A constant, or one axis with a constant added, or a stride's share of one."""
    monomials = [(each, factor) for each, factor in terms.polynomial(size).items() if each]
    return not monomials or (len(monomials) == 1 and len(monomials[0][0]) == monomials[0][1] == 1)


def _as_position(index: Expr, size: Expr, length: Expr) -> Expr:
    """Along the inputs, of an index into a tensor that was made shorter or longer by a whole factor."""
    long = 720720 * 2**20  # which any usual stride divides
    own = terms.substitute(size, {length: long}.get)
    if type(own) is not int or own < 1:
        return index
    return index * round(long / own) if own <= long else index // round(own / long)


def _same_index(one: Index, other: Index) -> Expr:
    return one == other or terms.both(*map(terms.equal, one, other))


@cache
def _instance(variables: Index, formula: Expr, at: Index) -> Expr:
    if variables == at or type(formula) is not Term:
        return formula
    return terms.substitute(
        formula, {old: new for old, new in zip(variables, at, strict=True) if type(old) is Term}.get
    )
