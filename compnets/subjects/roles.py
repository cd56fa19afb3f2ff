"""What each input is: data, a padding mask, lengths, positions, segments, or a fixed value.

A role narrows what a law claims, since a mask's padding is not compared and positions are not varied. So a
role comes from the user or from a convention in `conventions.py`, and the result prints each convention that
was used. Any other input is data. One that merely looks like a mask is data too, with a `Doubt`: if a verdict
turns on that, the user is asked.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from compnets._support.errors import CompnetsError, unknown
from compnets.subjects import conventions as named
from compnets.subjects.axes import BATCH, GRAPH, SOURCE, TIME, UNNAMED, XYZ, Axes, names_under
from compnets.subjects.domains import Constant, Domain, Leaf
from compnets.subjects.graphs import Edges, Indices, edge_axis, ends_of, is_undirected
from compnets.subjects.leaves import Tensors
from compnets.subjects.signature import Doubt, Signature
from compnets.subjects.slots import Marks, Slots
from compnets.subjects.structure import Band, Form, Lengths, Padding, Positions, Segments, Side, as_rows
from compnets.subjects.values import Range, Tries, ValueReader

Value = TypeVar("Value")

ROLES = ("data", "keep", "pad", "lengths", "positions", "segments", "fixed")
# A law may also say that an input is a mask, whose sense the example shows, or tells segments in some form.
MASK = "mask"
SEGMENT_FORMS: dict[str, Form] = {
    "segments": "ids",
    "restarts": "positions",
    "starts": "starts",
    "ends": "ends",
    "offsets": "offsets",
}
MASKING_LOGIT = -1e4  # the mildest value that people add to a score to mask it


@dataclass(frozen=True)
class Hints:
    """What a law says of the inputs, which outweighs every convention."""

    roles: tuple[tuple[str, str], ...] = ()
    axis: str = TIME  # it runs along this axis, which is then searched as far as time is
    reach: int = 0  # and so far beyond, since nothing nearer than this is compared
    space: str = XYZ  # this axis holds coordinates


def signature_of(
    example: Tensors,
    axes: Mapping[str, Axes],
    roles: Mapping[str, str],
    ranges: Mapping[str, Range],
    tries: Tries,
    space: str,
    slots: Sequence[Slots] = (),
) -> Signature:
    def with_placeholders(values: Tensors) -> Tensors:
        for each in slots:
            values = each.like(example, values)
        return values

    # A placeholder says nothing of the ordinary tokens' values.
    ordinary = dict(example)
    for each in slots:
        ordinary[each.host] = each.cleared(ordinary)[each.host]
    draft = Signature({name: Leaf(name, axes[name], value, Constant()) for name, value in ordinary.items()})
    values = ValueReader(example, _by_leaf(ranges, example, "ranges"), tries.after(with_placeholders), space)
    reader = _RoleReader(draft, _by_leaf(roles, example, "roles"), values.domain, tries.accepts)
    tied: dict[str, Domain] = {name: Constant() for each in slots for name in each.sizes}
    tied |= {name: Marks() for each in slots for name in each.marks}
    leaves = {
        name: replace(leaf, example=example[name], domain=tied.get(name) or reader.domain(leaf))
        for name, leaf in draft.leaves.items()
    }
    return Signature(
        leaves,
        space,
        conventions=tuple(reader.conventions),
        doubts=tuple(reader.doubts),
        undrawn=(*values.undrawn, *reader.undrawn),
        slots=tuple(slots),
    )


def require_roles(roles: object) -> None:
    if not isinstance(roles, Mapping):
        raise CompnetsError('roles is a dictionary from inputs to their roles: {"mask": "keep"}')
    for name, role in roles.items():
        if role not in ROLES:
            raise unknown(f"role of {name}:", str(role), ROLES)


def require_consistent(example: Tensors, axes: Mapping[str, Axes]) -> None:
    seen: dict[str, tuple[str, int]] = {}
    for name, each in axes.items():
        for axis, size in zip(each.names, example[name].shape, strict=True):
            first, expected = seen.setdefault(axis, (name, size))
            if axis != UNNAMED and size != expected:
                raise CompnetsError(
                    f"the axes do not fit the example: {axis} has size {expected} in {first} and {size} in "
                    f"{name}. Axes of one name are resized together, so give them different names"
                )
    for name, each in axes.items():
        if each.indexes in seen and example[name].numel():
            size = seen[str(each.indexes)][1]
            if not 0 <= int(example[name].min()) <= int(example[name].max()) < size:
                raise CompnetsError(
                    f"the axes do not fit the example: {name} holds values outside {each.indexes}, "
                    f"which has size {size}"
                )


def _by_leaf(declared: Mapping[str, Value], example: Tensors, what: str) -> dict[str, Value]:
    kind = f"input in {what}:"
    return {name: value for key, value in declared.items() for name in names_under(key, list(example), kind)}


class _RoleReader:
    def __init__(
        self,
        draft: Signature,
        roles: dict[str, str],
        as_data: Callable[[Leaf], Domain],
        accepts: Callable[[Tensors], bool],
    ) -> None:
        self._accepts = accepts
        self.undrawn: list[str] = []
        self._draft, self._roles, self._as_data = draft, roles, as_data
        self._leaves = list(draft.leaves.values())
        self.conventions: list[str] = []
        self.doubts: list[Doubt] = []

    def domain(self, leaf: Leaf) -> Domain:
        role = self._roles.get(leaf.name)
        if leaf.axes.indexes and role != "fixed":
            return Segments() if self._is_batch_vector(leaf) else self._indices(leaf)
        if role:
            return self._declared(leaf, role)
        if domain := self._conventional(leaf):
            self.conventions.append(f"{leaf.name} {_described(domain)}")
            return domain
        padding = _padding(leaf) if named.LOOKS_LIKE_A_MASK.search(leaf.name) else None
        if padding:
            self.doubts.append(Doubt(leaf.name, "data", padding.role))
        return self._as_data(leaf)

    def _declared(self, leaf: Leaf, role: str) -> Domain:
        found: Domain | None
        if role in ("data", "fixed"):
            return Constant() if role == "fixed" else self._as_data(leaf)
        if role in SEGMENT_FORMS:
            found = self._segments(leaf, SEGMENT_FORMS[role])
            wanted = "hold a whole number or a flag for each position of a named axis, or offsets into one"
        elif role == "positions":
            found = self._positions(leaf) if _is_along_an_axis(leaf) else None
            wanted = "hold a whole number for each position of a named axis"
        elif role == "lengths":
            found, wanted = self._lengths(leaf), "hold the number of real positions in each row"
        else:
            found = self._lengths(leaf) if role == MASK else None
            found = found or self._padding(leaf, None if role == MASK else role)
            wanted = "mark the real positions of each row with one of two values, or hold their number"
        if found is None:
            raise CompnetsError(f"{leaf.name} does not fit the role {role}: it must {wanted}")
        return found

    def _conventional(self, leaf: Leaf) -> Domain | None:
        name, value = named.last_name(leaf.name), leaf.example
        if named.SEGMENT_IDS.fullmatch(name) and _steps_are(leaf, (0, 1)):
            return self._segments(leaf, "ids")
        if named.OFFSETS.fullmatch(name):
            return self._segments(leaf, "offsets") or Constant()
        if named.POSITIONS.fullmatch(name) and _counts_up(leaf):
            return self._positions(leaf)
        if named.LENGTHS.fullmatch(name):
            return self._lengths(leaf)
        if not _is_two_valued(value):
            return None
        if len(leaf.axes.dims(leaf.along)) == 2 and leaf.along != UNNAMED:
            is_mask = name.endswith(MASK)
            band = _band(leaf) if is_mask or value.dtype == torch.bool else None
            return band or (Constant() if is_mask else None)
        if role := named.sense_of(name):
            return self._padding(leaf, role if value.min() >= 0 else None)
        # Nothing but the name says that flags which are false throughout have to do with padding.
        if named.PADDING_MASKS.fullmatch(name) and (
            value.any() or "pad" in name or value.is_floating_point()
        ):
            found = self._padding(leaf, None)
            return found if found and found.side != "any" else None
        return None

    def _padding(self, leaf: Leaf, role: str | None) -> Padding | None:
        found = _padding(leaf, role)
        if found and role is None and not _shows_its_sense(leaf):
            other = "pad" if found.role == "keep" else "keep"
            self.doubts.append(Doubt(leaf.name, found.role, other))
        return found

    def _lengths(self, leaf: Leaf) -> Lengths | None:
        if not (leaf.axes.names == (BATCH,) and _is_whole(leaf.example)):
            return None
        longest = int(leaf.example.max())
        sizes = {a: n for a, n in self._draft.example_sizes.items() if a not in (BATCH, XYZ) and n >= longest}
        if not sizes:
            return None
        # The tightest axis; among equals, the decoder's only for a name that says so.
        preferred = TIME if named.DECODERS.search(leaf.name) else SOURCE
        counts = min(sizes, key=lambda axis: (sizes[axis], axis != preferred))
        rising = torch.full_like(leaf.example, longest).index_fill(0, torch.tensor(0), max(longest - 1, 1))
        is_sorted = bool((leaf.example.diff() <= 0).all())
        # Packed sequences want the longest first. One row cannot show that the model takes another order.
        if len(rising) > 1 and (not is_sorted or self._accepts(self._draft.example | {leaf.name: rising})):
            return Lengths(counts=counts, longest_first=False)
        self.undrawn.append(f"rows whose {leaf.name} are not the longest first")
        return Lengths(counts=counts)

    def _positions(self, leaf: Leaf) -> Domain:
        """They tell segments if they start again, unless a mask says that this is only its padding."""
        rows = as_rows(leaf, leaf.example)
        masks = [each for each in self._leaves if named.sense_of(named.last_name(each.name))]
        is_padded = any(each.example.unique().numel() > 1 for each in masks)
        if bool((rows.diff() < 0).any()) and not is_padded:
            return Segments(int(rows.min()), "positions")
        return Positions(int(rows.min()))

    def _segments(self, leaf: Leaf, form: Form) -> Segments | None:
        value, sizes = leaf.example, self._draft.example_sizes
        if form != "offsets":
            is_usable = leaf.along != UNNAMED and (form in ("starts", "ends") or _is_whole(value))
            return Segments(int(value.min()), form) if is_usable else None
        if not (value.ndim == 1 and len(value) > 1 and _is_whole(value) and value[0] == 0):
            return None
        total, rows = int(value[-1]), sizes.get(BATCH, 1)
        axes = [axis for axis, size in sizes.items() if axis != BATCH and rows * size == total]
        return Segments(form=form, counts=axes[0]) if axes and bool((value.diff() > 0).all()) else None

    def _is_batch_vector(self, leaf: Leaf) -> bool:
        target = leaf.axes.indexes
        has_entries = any(target in other.axes for other in self._leaves)
        if not target or (has_entries and target != GRAPH and self._roles.get(leaf.name) != "segments"):
            return False
        is_sorted = _steps_are(leaf, (0, 1)) and int(leaf.example.min()) == 0
        if target == GRAPH and not is_sorted:
            raise CompnetsError(f"{leaf.name} must be sorted, with no empty graph, to be a batch vector")
        shares_axis = sum(other.axes == leaf.axes for other in self._leaves) > 1
        return is_sorted and not shares_axis

    def _indices(self, leaf: Leaf) -> Indices:
        target = leaf.axes.indexes
        vectors = [each for each in self._leaves if each.axes.names == (target,)]
        vectors = [
            each
            for each in vectors
            if self._is_batch_vector(each) or self._roles.get(each.name) == "segments"
        ]
        groups = vectors[0].name if vectors else None
        if not edge_axis(leaf):
            return Indices(groups)
        together = [e for e in self._leaves if (edge_axis(e), e.axes.indexes) == (edge_axis(leaf), target)]
        ends = ends_of(together, self._draft.example)
        loops = any(len(set(edge)) < len(ends) for edge in ends.T.tolist())
        return Edges(groups, tuple(each.name for each in together), len(ends), loops, is_undirected(ends))


def _described(domain: Domain) -> str:
    match domain:
        case Lengths():
            return "holds the rows' lengths"
        case Padding():
            return f"is a padding mask, with {domain.real:g} at real positions"
        case Segments():
            return "tells the segments"
        case Positions():
            return "counts the positions"
        case Band():
            return "keeps its band at every size"
    return "is kept as it is"


def _is_whole(value: Tensor) -> bool:
    return not (value.is_floating_point() or value.is_complex() or value.dtype == torch.bool)


def _is_along_an_axis(leaf: Leaf) -> bool:
    return leaf.along != UNNAMED and _is_whole(leaf.example) and bool(leaf.example.numel())


def _steps_are(leaf: Leaf, allowed: tuple[int, ...]) -> bool:
    if not _is_along_an_axis(leaf):
        return False
    return bool(torch.isin(as_rows(leaf, leaf.example).long().diff(), torch.tensor(allowed)).all())


def _counts_up(leaf: Leaf) -> bool:
    """By one, or else they stay at padding or start again. Irregular times are data."""
    if not _is_along_an_axis(leaf):
        return False
    rows = as_rows(leaf, leaf.example).long()
    return bool(((rows.diff() == 1) | (rows.diff() == 0) | (rows[:, 1:] <= rows.min() + 1)).all())


def _is_two_valued(value: Tensor) -> bool:
    """Zeros and ones, or zeros and a masking logit."""
    if value.is_complex() or not value.numel():
        return False
    others = value[value != 0].double().unique().tolist()
    return others in ([], [1.0]) or (len(others) == 1 and others[0] <= MASKING_LOGIT)


def _full_rows(leaf: Leaf) -> Tensor:
    rows = as_rows(leaf, leaf.example.double())
    return rows[(rows == rows[:, :1]).all(1)]


def _shows_its_sense(leaf: Leaf) -> bool:
    """A row without a border is all real, and what is added to scores is zero at real positions."""
    return bool(len(_full_rows(leaf)) or leaf.example.min() < 0)


def _padding(leaf: Leaf, role: str | None = None) -> Padding | None:
    value = leaf.example.double() if not leaf.example.is_complex() else leaf.example
    has_one_axis = len(set(leaf.axes.named) - {BATCH}) == len(leaf.axes.dims(leaf.along)) == 1
    if not (has_one_axis and _is_two_valued(value)):
        return None
    rows, full = as_rows(leaf, value), _full_rows(leaf)
    if value.min() < 0 or (leaf.example.is_floating_point() and not value.any() and role != "pad"):
        real, pad = 0.0, float(value.min()) or torch.finfo(leaf.example.dtype).min  # it is added to scores
    else:
        real = float(full[0, 0]) if len(full) else float("pad" not in leaf.name)
        real = real if role is None else float(role == "keep")
        pad = 1 - real
    if not (rows == real).any(1).all():
        return None
    steps = (rows == real).long().diff()
    sides: dict[Side, bool] = {
        "right": bool((steps <= 0).all()),
        "left": bool((steps >= 0).all()),
        "any": True,
    }
    return Padding(real, pad, next(side for side, fits in sides.items() if fits))


def _band(leaf: Leaf) -> Band | None:
    rows, columns = leaf.axes.dims(leaf.along)
    size = leaf.example.shape[rows]
    diagonals = [leaf.example.diagonal(offset, rows, columns).unique() for offset in range(1 - size, size)]
    if any(len(values) > 1 for values in diagonals):
        return None
    return Band(torch.cat(diagonals))
