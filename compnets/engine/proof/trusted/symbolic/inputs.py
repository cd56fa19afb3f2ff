"""A subject's inputs as unknowns: their sizes, their data, and their masks, lengths and segments."""

from collections.abc import Callable, Mapping

import torch

from compnets.engine.proof.trusted.stops import Unsupported
from compnets.engine.proof.trusted.symbolic import terms
from compnets.engine.proof.trusted.symbolic.graph import (
    HALF_MASK,
    Alternative,
    Choice,
    Index,
    Node,
    Source,
    known,
)
from compnets.engine.proof.trusted.symbolic.rules import sources
from compnets.engine.proof.trusted.symbolic.terms import Expr
from compnets.subjects.axes import BATCH, UNNAMED
from compnets.subjects.domains import Constant, Leaf
from compnets.subjects.signature import Signature
from compnets.subjects.structure import Band, Lengths, Padding, Positions, Segments, as_rows

# The unknown functions are named by one of these, and then by an input or an axis.
DATA, REAL, LENGTH, START, SEGMENT = "data ", "real ", "length ", "start ", "segment "


class Unknowns:
    def __init__(self, signature: Signature, pinned: Mapping[str, int]) -> None:
        """`pinned` axes keep a size. So do those that an input with a fixed value has."""
        self.signature = signature
        fixed = {
            axis: signature.example_sizes[axis] for axis in signature.locked & signature.example_sizes.keys()
        }
        self.fixed = fixed | dict(pinned)
        self.sizes = {axis: self.fixed.get(axis) or terms.size(axis) for axis in signature.example_sizes}
        self.functions: dict[str, tuple[str, ...]] = {}  # each unknown function, with its arguments' axes
        self.facts: list[Expr] = []  # what the conventions say of them
        self.assumes: list[str] = []  # and where that leaves out inputs that a model may take
        self.masks = {mask.axis(leaf): (leaf, mask) for leaf, mask in signature.of_kind(Padding)}
        self.masks |= {mask.axis(leaf): (leaf, mask) for leaf, mask in signature.of_kind(Lengths)}
        self.nodes = {
            name: self._node(leaf)
            for name, leaf in signature.leaves.items()
            if not isinstance(leaf.domain, Constant)
        }
        for axis in self.sizes:
            masks = [leaf.name for leaf, each in signature.of_kind(Padding) if each.axis(leaf) == axis]
            segments = [leaf.name for leaf, _ in signature.of_kind(Segments) if leaf.along == axis]
            for names, what in ((masks, "padding"), (segments, "segments")):
                self.assumes += [f"{' and '.join(names)} tell the same {what}"] if names[1:] else []

    def is_real(self, axis: str, row: Expr, position: Expr) -> Expr:
        if axis not in self.masks:
            return True
        leaf, mask = self.masks[axis]
        if isinstance(mask, Lengths):
            return terms.less(position, self._unknown(LENGTH + axis, {BATCH: row}))
        return self._unknown(REAL + axis, self._place(leaf, axis, row, position), terms.holds)

    def segment(self, leaf: Leaf, row: Expr, position: Expr) -> Expr:
        """A number that is equal within a segment of a row: its id, or else where it starts."""
        kind = SEGMENT if self._ids_along(leaf.along) else START
        return self._unknown(kind + leaf.along, self._place(leaf, leaf.along, row, position))

    def _ids_along(self, axis: str) -> Leaf | None:
        found = self.signature.of_kind(Segments)
        return next((leaf for leaf, each in found if each.form == "ids" and leaf.along == axis), None)

    def _place(self, leaf: Leaf, axis: str, row: Expr, position: Expr) -> dict[str, Expr]:
        return {BATCH: row, axis: position} if BATCH in leaf.axes else {axis: position}

    def _unknown(self, name: str, place: dict[str, Expr], kind: object = terms.apply) -> Expr:
        if self.functions.setdefault(name, tuple(place)) != tuple(place):
            raise Unsupported("inputs that describe one axis have different axes")
        return (terms.holds if kind is terms.holds else terms.apply)(name, *place.values())

    def _node(self, leaf: Leaf) -> Node:
        domain, dtype = leaf.domain, leaf.example.dtype
        shape = [
            self.sizes[axis] if axis != UNNAMED else size
            for axis, size in zip(leaf.axes.names, leaf.example.shape, strict=True)
        ]

        def row(at: Index) -> Expr:
            return at[leaf.axes.names.index(BATCH)] if BATCH in leaf.axes else 0

        def position(at: Index) -> Expr:
            return at[leaf.axes.dims(leaf.along)[-1]]

        if leaf.axes.indexes or (isinstance(domain, Segments) and domain.form == "offsets"):
            raise Unsupported(f"{leaf.name} points into another axis, which has no rule for unknown sizes")
        if isinstance(domain, Lengths):
            rows = terms.index("row", self.sizes[BATCH])
            length = lambda row: self._unknown(LENGTH + domain.counts, {BATCH: row})  # noqa: E731
            self.facts.append(terms.forall(rows, terms.within(length(rows) - 1, self.sizes[domain.counts])))
            self.assumes.append(f"no entry of {leaf.name} is 0")
            return known(shape, dtype, lambda at: length(at[0]))
        if isinstance(domain, Padding):
            real, pad = torch.tensor([domain.real, domain.pad], dtype=torch.float64).to(dtype).tolist()
            is_real = lambda at: self.is_real(leaf.along, row(at), position(at))  # noqa: E731
            is_real((0,) * len(shape))
            return Choice(
                shape,
                dtype,
                lambda at: [
                    Alternative(is_real(at), None, real),
                    Alternative(terms.negate(is_real(at)), None, pad),
                ],
            )
        if isinstance(domain, Segments):
            self._state_segments(leaf, domain)
            return _flags_or_numbers(shape, dtype, lambda at: self._told(leaf, domain, row(at), position(at)))
        if isinstance(domain, Positions) and leaf.along not in self.masks:
            self.assumes.append(f"{leaf.name} counts up by one from {domain.first} in every row")
            return known(shape, dtype, lambda at: domain.first + position(at))
        if isinstance(domain, Band):
            return _band(leaf, domain, shape)
        if dtype.is_floating_point or dtype.is_complex:
            is_wild = bool((leaf.example.abs() > -HALF_MASK).any())
            return Source("input", leaf.name, shape, dtype, is_wild)
        self.functions[DATA + leaf.name] = leaf.axes.names
        kind = terms.holds if dtype == torch.bool else terms.apply
        return known(shape, dtype, lambda at: kind(DATA + leaf.name, *at))

    def _told(self, leaf: Leaf, segments: Segments, row: Expr, position: Expr) -> Expr:
        """What an input that tells the segments holds at a position."""
        own = self.segment(leaf, row, position)
        if segments.form == "ids":
            return own
        if segments.form == "positions":
            start = self._unknown(START + leaf.along, self._place(leaf, leaf.along, row, position))
            return segments.first + position - start
        step, size = (-1 if segments.form == "starts" else 1), self.sizes[leaf.along]
        # The flag at the very edge divides nothing, so it may be either.
        edge = self._unknown(
            f"{DATA}the edge of {leaf.name}", {BATCH: row} if BATCH in leaf.axes else {}, terms.holds
        )
        is_border = terms.negate(terms.equal(own, self.segment(leaf, row, position + step)))
        return terms.choose(terms.within(position + step, size), is_border, edge)

    def _state_segments(self, leaf: Leaf, segments: Segments) -> None:
        size = self.sizes[leaf.along]
        row = terms.index("row", self.sizes[BATCH]) if BATCH in leaf.axes else 0
        early, late = terms.index("early", size), terms.index("late", size)
        start = lambda at: self._unknown(START + leaf.along, self._place(leaf, leaf.along, row, at))  # noqa: E731
        own = lambda at: self.segment(leaf, row, at)  # noqa: E731
        is_ordered, singles, pairs = terms.at_most(early, late), [], []
        if segments.form == "positions" or not self._ids_along(leaf.along):
            singles.append(terms.within(start(late), late + 1))
            singles.append(terms.equal(start(start(late)), start(late)))
            is_inside = terms.both(terms.at_most(start(late), early), is_ordered)
            pairs.append(terms.implies(is_inside, terms.equal(start(early), start(late))))
            pairs.append(
                terms.equal(terms.equal(own(early), own(late)), terms.equal(start(early), start(late)))
            )
        steps = as_rows(leaf, leaf.example).long().diff()
        if segments.form == "ids" and bool(((steps == 0) | (steps == 1)).all()):  # so they are drawn
            self.assumes.append(f"{leaf.name} counts the segments of a row in order, as in the example")
            singles.append(terms.within(own(late) - segments.first, late + 1))
            pairs.append(terms.implies(is_ordered, terms.within(own(late) - own(early), late - early + 1)))
        self.facts += [terms.forall(row, terms.forall(late, each)) for each in singles]
        self.facts += [terms.forall(row, terms.forall(late, terms.forall(early, each))) for each in pairs]
        self._told(leaf, segments, row, late)


def _flags_or_numbers(shape: list[Expr], dtype: torch.dtype, value: Callable[[Index], Expr]) -> Node:
    convert = terms.as_truth if dtype == torch.bool else terms.as_number
    return known(shape, dtype, lambda at: convert(value(at)))


def _band(leaf: Leaf, band: Band, shape: list[Expr]) -> Node:
    cases = sources.along_a_line(band.diagonals)
    if cases is None:
        raise Unsupported(f"{leaf.name} has too many bands")
    rows, columns = leaf.axes.dims(leaf.along)
    return Choice(
        shape, leaf.example.dtype, lambda at: cases(at[columns] - at[rows] + len(band.diagonals) // 2)
    )
