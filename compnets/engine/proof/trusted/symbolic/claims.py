"""Each law about reading, as a claim about two runs of the model.

The claim says how the inputs of the second run are tied to those of the first, and which outputs must then be
equal. For `causal`, the inputs agree up to an unknown position, and the outputs there must be equal. For
`batch-independent`, one row of a batch is some row of another batch, of another size. For
`padding-invariant`, the real positions are the same, and the amount of padding is not. So one comparison
proves them all.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from compnets.engine.proof.trusted.stops import Unsupported
from compnets.engine.proof.trusted.symbolic import terms
from compnets.engine.proof.trusted.symbolic.graph import Index
from compnets.engine.proof.trusted.symbolic.inputs import DATA, LENGTH, REAL, Unknowns
from compnets.engine.proof.trusted.symbolic.terms import Expr, Term
from compnets.engine.proof.trusted.symbolic.tracer import UNKNOWN_BRANCH
from compnets.subjects.axes import BATCH, Axes
from compnets.subjects.domains import IGNORED_LABEL, Leaf, Tokens
from compnets.subjects.structure import Positions

FIRST, SECOND = " in the first run", " in the second run"
TARGET, TARGET_ROW = terms.index("target"), terms.index("target row")  # the output that is compared
Place = Mapping[str, Sequence[Expr]]  # an element's indices, by axis. An axis may stand twice


def place_of(axes: Sequence[str], at: Index) -> Place:
    return {axis: [i for own, i in zip(axes, at, strict=True) if own == axis] for axis in axes}


def row_of(place: Place) -> Expr:
    return place.get(BATCH, [0])[0]


class Run:
    """Turns a trace's formulas, which speak of no run, into this run's."""

    def __init__(self, replace: Callable[[Term], Expr]) -> None:
        self._replace, self._done = replace, dict[Term, Expr]()

    def __call__(self, value: Expr) -> Expr:
        return terms.substitute(value, self._replace, self._done) if type(value) is Term else value

    def each(self, values: Sequence[Expr]) -> Index:
        return tuple([self(value) for value in values])


class TwoRunClaim:
    """By default the runs have the same sizes, and every input is the same in both."""

    resized: str | None = None  # the axis whose size differs between the runs
    shift: Expr = 0  # what is added to a position along it in the first run, to find it in the second
    weights: frozenset[str] = frozenset()  # that differ between the runs

    def __init__(self, inputs: Unknowns, axis: str | None) -> None:
        self.inputs, self.axis = inputs, axis
        self.first, self.second = Run(self._in_first), Run(self._in_second)

    def facts(self) -> list[Expr]:
        return [run(fact) for run in (self.first, self.second) for fact in self.inputs.facts]

    def agree(self, name: str, place: Place) -> Expr:
        """Whether the second run has the first one's element of an input, or of an unknown function."""
        return True

    def compared(self, name: str, axes: Axes, place: Place) -> Expr:
        """Whether this element of an output must be equal. None if the law says nothing of the output."""
        raise NotImplementedError

    def suspect(self, row: Expr, position: Expr) -> Expr:
        """Where the law itself allows a value to differ. None if that takes an index which is None."""
        return None

    def some_input_differs(self) -> Expr:
        return True

    def moved(self, axes: Sequence[str], at: Index, sign: int = 1) -> Index:
        return tuple(
            [i + sign * self.shift if axis == self.resized else i for axis, i in zip(axes, at, strict=True)]
        )

    def size(self, axis: str, run: Run | None = None) -> Expr:
        return (run or self.first)(self.inputs.sizes[axis])

    def at_real_positions(self, axes: Axes, place: Place) -> Expr:
        padded = [axis for axis in self.inputs.masks if axis in place and axis not in axes.strided]
        flags = [self.inputs.is_real(axis, row_of(place), i) for axis in padded for i in place[axis]]
        return terms.both(*self.first.each(flags), *self.second.each(flags if self.shift == 0 else ()))

    def _in_first(self, atom: Term) -> Expr:
        return self._own(atom, FIRST)

    def _in_second(self, atom: Term) -> Expr:
        own, axes = self._own(atom, SECOND), self.inputs.functions.get(atom.label)
        if axes is None or atom.op not in ("apply", "holds"):
            return own
        before = self.moved(axes, atom.args, -1)
        shared = self._in_first(_like(atom, atom.label, before))
        return terms.choose(self.agree(atom.label, place_of(axes, before)), shared, own)

    def _own(self, atom: Term, run: str) -> Expr:
        if atom.op == "size":
            return terms.size(atom.label + run) if atom.label == self.resized else None
        if atom.op not in ("apply", "holds") or atom.label.endswith((FIRST, SECOND)):
            return None
        is_of_a_run = atom.label.startswith((terms.ORDER, terms.PLACE, UNKNOWN_BRANCH))
        return (
            _like(atom, atom.label + run, atom.args)
            if is_of_a_run or atom.label in self.inputs.functions
            else None
        )

    def _is_data(self, name: str) -> bool:
        leaf = self.inputs.signature.leaves.get(name.removeprefix(DATA))
        return name.startswith(DATA) and leaf is not None and leaf.domain.free


def _like(atom: Term, name: str, args: Sequence[Expr]) -> Expr:
    return (terms.holds if atom.op == "holds" else terms.apply)(name, *args)


class PositionClaim(TwoRunClaim):
    """The inputs agree wherever the output at `TARGET` may read, and that output is then equal."""

    def __init__(
        self,
        inputs: Unknowns,
        axis: str,
        allowed: Callable[[Expr, Expr, Expr], Expr],
        held: Sequence[str],
        aligned: Mapping[str, Callable[[Expr, Expr], Expr]],
        across_sizes: bool,
    ) -> None:
        """`allowed` takes a row, the output's position and the input's. `aligned` takes the first two."""
        super().__init__(inputs, axis)
        self._allowed, self._held, self._aligned = allowed, held, aligned
        self.resized = axis if across_sizes else None

    def facts(self) -> list[Expr]:
        if not self.resized:
            return super().facts()
        facts = [terms.less(TARGET, self.size(self.resized, run)) for run in (self.first, self.second)]
        if f"{LENGTH}{self.axis}" in self.inputs.functions:  # a prefix has a row's length, or cuts it
            row = terms.index("row", self.size(BATCH))
            own, other = (run(terms.apply(f"{LENGTH}{self.axis}", row)) for run in (self.first, self.second))
            is_cut = terms.both(terms.less(TARGET, own), terms.less(TARGET, other))
            facts.append(terms.forall(row, terms.either(terms.equal(own, other), is_cut)))
        return [*super().facts(), *facts]

    def agree(self, name: str, place: Place) -> Expr:
        if self.resized and name == f"{LENGTH}{self.axis}":
            return False
        # A later position's mask is an input like any other. Positions and segments keep their values.
        is_varied = name == f"{REAL}{self.axis}" or (
            self._is_data(name) and name.removeprefix(DATA) not in self._held
        )
        positions = place.get(str(self.axis), ()) if is_varied else ()
        return terms.both(*[terms.negate(self.suspect(row_of(place), each)) for each in positions])

    def suspect(self, row: Expr, position: Expr) -> Expr:
        if position is None or (row is None and self._held and BATCH in self.inputs.sizes):
            return None
        return terms.negate(self.first(self._allowed(0 if row is None else row, TARGET, position)))

    def some_input_differs(self) -> Expr:
        row = terms.index("some row", self.size(BATCH)) if BATCH in self.inputs.sizes else 0
        return bool(self.resized) or self.suspect(
            row, terms.index("some position", self.size(str(self.axis)))
        )

    def compared(self, name: str, axes: Axes, place: Place) -> Expr:
        if self.axis not in place:
            return None
        own = [
            self._aligned[name](0, each) if name in self._aligned else each for each in place[str(self.axis)]
        ]
        is_target = terms.equal(own[0], TARGET)
        if own[1:]:  # an attention map: for a pair that is in neither's reach, nothing is proved
            reach = [
                terms.both(
                    terms.equal(each, TARGET), *[terms.negate(self.suspect(row_of(place), k)) for k in own]
                )
                for each in own
            ]
            is_covered = terms.either(
                *[terms.both(*[self.first(self._allowed(row_of(place), q, k)) for k in own]) for q in own]
            )
            is_target = terms.either(*reach, terms.negate(is_covered))
        return terms.both(is_target, self.at_real_positions(axes, place))


class SegmentClaim(PositionClaim):
    """As above, in one row alone: another row's segments are others, whatever their ids."""

    def __init__(self, inputs: Unknowns, leaf: Leaf) -> None:
        def allowed(row: Expr, own: Expr, other: Expr) -> Expr:
            is_together = terms.equal(
                inputs.segment(leaf, self._row, own), inputs.segment(leaf, self._row, other)
            )
            return terms.both(terms.equal(row, self._row), is_together)

        self._row = TARGET_ROW if BATCH in leaf.axes else 0
        has_rows = BATCH in leaf.axes
        super().__init__(
            inputs,
            leaf.along,
            lambda row, q, k: allowed(row if has_rows else 0, q, k),
            [leaf.name],
            {},
            False,
        )

    def facts(self) -> list[Expr]:
        is_a_row = terms.within(self._row, self.size(BATCH)) if type(self._row) is Term else True
        return [*super().facts(), is_a_row, terms.within(TARGET, self.size(str(self.axis)))]

    def agree(self, name: str, place: Place) -> Expr:
        # An input without rows serves them all, so it is changed only where the target's row may not read it.
        return super().agree(name, {BATCH: [self._row], **place}) if self._is_data(name) else True

    def compared(self, name: str, axes: Axes, place: Place) -> Expr:
        if type(self._row) is Term and BATCH not in place:
            return None
        found = super().compared(name, axes, place)
        return (
            found
            if found is None or type(self._row) is not Term
            else terms.both(found, terms.equal(row_of(place), self._row))
        )


class RowClaim(TwoRunClaim):
    """Row `TARGET` of the first batch is some row of a second batch, of any size and any other content."""

    def __init__(self, inputs: Unknowns, axis: str) -> None:
        super().__init__(inputs, axis)
        self.resized, self.shift = axis, terms.index("the row's move")

    def facts(self) -> list[Expr]:
        axis = str(self.axis)
        rows = [
            terms.within(TARGET, self.size(axis)),
            terms.within(TARGET + self.shift, self.size(axis, self.second)),
        ]
        return [*super().facts(), *rows]

    def agree(self, name: str, place: Place) -> Expr:
        return terms.both(*[terms.equal(each, TARGET) for each in place.get(str(self.axis), ())])

    def suspect(self, row: Expr, position: Expr) -> Expr:
        own = row if self.axis == BATCH else position
        return None if own is None else terms.negate(terms.equal(own, TARGET))

    def compared(self, name: str, axes: Axes, place: Place) -> Expr:
        return self.agree(name, place) if self.axis in place else None


class PaddingClaim(TwoRunClaim):
    """Both runs have the same real positions, with other padding, and another amount of it."""

    def __init__(self, inputs: Unknowns, axis: str, side: str, pad: int | None) -> None:
        if side == "any":
            raise Unsupported("padding with holes has no rule for unknown sizes")
        super().__init__(inputs, axis)
        self.resized, self._is_left, self._pad = axis, side == "left", pad
        if self._is_left:
            self.shift = self.size(axis, self.second) - self.size(axis)
        self._has_rows = BATCH in (inputs.masks[axis][0].axes if axis in inputs.masks else inputs.sizes)

    def length(self, row: Expr) -> Expr:
        return terms.apply("the real length" + FIRST, row if self._has_rows else 0)

    def facts(self) -> list[Expr]:
        row, axis = terms.index("row", self.size(BATCH)) if self._has_rows else 0, str(self.axis)
        fits = [terms.within(self.length(row) - 1, self.size(axis, run)) for run in (self.first, self.second)]
        return [*super().facts(), terms.forall(row, terms.both(*fits))]

    def agree(self, name: str, place: Place) -> Expr:
        return terms.both(*[self._is_real(row_of(place), each) for each in place.get(str(self.axis), ())])

    def suspect(self, row: Expr, position: Expr) -> Expr:
        if position is None or (row is None and self._has_rows):
            return None
        return terms.negate(self._is_real(row, position))

    def compared(self, name: str, axes: Axes, place: Place) -> Expr:
        if self.axis in axes.strided or (self._has_rows and self.axis in place and BATCH not in place):
            raise Unsupported("which of its outputs are real is not known at every size")
        return terms.both(self.agree(name, place), self.at_real_positions(axes, place))

    def _is_real(self, row: Expr, position: Expr) -> Expr:
        """Of a position of the first run. It is false outside that run, where the second may have padding."""
        start = self.size(str(self.axis)) - self.length(row) if self._is_left else 0
        return terms.within(position - start, self.length(row))

    def _in_first(self, atom: Term) -> Expr:
        fixed = self._fixed(atom, atom.args, super()._in_first)
        return super()._in_first(atom) if fixed is None else fixed

    def _in_second(self, atom: Term) -> Expr:
        axes = self.inputs.functions.get(atom.label) if atom.op in ("apply", "holds") else None
        fixed = self._fixed(atom, self.moved(axes, atom.args, -1), super()._in_second) if axes else None
        return super()._in_second(atom) if fixed is None else fixed

    def _fixed(self, atom: Term, at: Index, free: Callable[[Term], Expr]) -> Expr:
        """What the padding itself fixes: the mask, the lengths, the positions, and a padding token."""
        axes = self.inputs.functions.get(atom.label) if atom.op in ("apply", "holds") else None
        if axes is None:
            return None
        place = place_of(axes, at)
        if atom.label == f"{LENGTH}{self.axis}":
            return self.length(row_of(place))
        if self.axis not in place:
            return None
        is_real, leaf = (
            self.agree(atom.label, place),
            self.inputs.signature.leaves.get(atom.label.removeprefix(DATA)),
        )
        domain: Any = leaf and leaf.domain
        if atom.label == f"{REAL}{self.axis}":
            return is_real
        if isinstance(domain, Positions):
            start = self.size(str(self.axis)) - self.length(row_of(place)) if self._is_left else 0
            return domain.first + terms.larger(place[str(self.axis)][0] - start, 0)
        if getattr(domain, "ignorable", False):
            return terms.choose(is_real, terms.larger(free(atom), 0), IGNORED_LABEL)
        if isinstance(domain, Tokens) and self.axis not in self.inputs.masks and self._pad is not None:
            token = free(atom)
            return terms.choose(
                is_real, terms.choose(terms.equal(token, self._pad), self._pad + 1, token), self._pad
            )
        return None


class NameClaim(TwoRunClaim):
    """Some inputs and parameters differ throughout, and the outputs are equal all the same."""

    def __init__(self, inputs: Unknowns, names: Sequence[str], weights: Sequence[str]) -> None:
        super().__init__(inputs, None)
        if not all(inputs.signature.leaves[name].domain.free for name in names):
            raise Unsupported("an input that gives the structure is to differ")
        self._names, self.weights = names, frozenset(weights)

    def agree(self, name: str, place: Place) -> Expr:
        return name.removeprefix(DATA) not in self._names

    def compared(self, name: str, axes: Axes, place: Place) -> Expr:
        return self.at_real_positions(axes, place)
