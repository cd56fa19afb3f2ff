"""Telling from an example what each input is: features, token ids, a mask, an edge list, positions."""

import re
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from compnets._support.errors import CompnetsError, unknown
from compnets.subjects.axes import BATCH, GRAPH, SOURCE, TIME, UNNAMED, XYZ, Axes
from compnets.subjects.domains import (
    IGNORED_LABEL,
    Band,
    Choice,
    Constant,
    Domain,
    Leaf,
    Lengths,
    Padding,
    Positions,
    Real,
    Segments,
    Side,
    Tokens,
)
from compnets.subjects.graphs import Edges, Indices, edge_axis, ends_of, is_undirected
from compnets.subjects.leaves import Tensors
from compnets.subjects.signature import DOCUMENTS_NAME, Signature

Accepts = Callable[[Tensors], bool]  # whether the model runs, and gives outputs of the example's shapes

LARGEST_TABLE = 2**21  # an id that is accepted beyond every real vocabulary looks nothing up
MASKING_LOGIT = -1e4  # the mildest value that people add to a score to mask it
SURELY_POSITIVE = 8  # so many normal draws are all positive only once in 256 times

_MASK_NAME = re.compile(r"mask|pad|keep|valid")
_LENGTHS_NAME = re.compile(r"(^|[_.])(lens?|lengths?|seqlens?)$")
_POSITIONS_NAME = re.compile(r"(^|[_.])pos")
_LABELS_NAME = re.compile(r"label|target|^y$")
_TIMESTEP_NAME = re.compile(r"(^|[_.])(t|times?|(time_?)?steps?)$")
_OFFSETS_NAME = re.compile(r"(^|[_.])(ptr|offsets|cu_seq)")
_SEGMENTS_NAME = re.compile(rf"{DOCUMENTS_NAME.pattern}|seg")


@dataclass(frozen=True)
class Hints:
    """What a law says of the inputs, which outweighs every guess."""

    mask: str | None = None
    segments: str | None = None
    axis: str | None = None  # it runs along this axis, which is then searched as far as time is
    reach: int = 0  # and so far beyond, since nothing nearer than this is compared
    space: str = XYZ  # this axis holds coordinates


def signature_of(example: Tensors, axes: Mapping[str, Axes], accepts: Accepts, hints: Hints) -> Signature:
    for name in filter(None, (hints.mask, hints.segments)):
        if name not in example:
            raise unknown("input", name, example)
    leaves = {name: Leaf(name, axes[name], value, Constant()) for name, value in example.items()}
    draft = Signature(leaves)
    reader = _Reader(draft, accepts, hints)
    return Signature(
        {name: replace(leaf, domain=reader.domain(leaf)) for name, leaf in leaves.items()}, hints.space
    )


def table_size(accepts_id: Callable[[int], bool], known: int) -> int | None:
    """The first id above `known` that the model refuses, if it refuses any."""
    low = known + 1
    while low < LARGEST_TABLE:
        high = 4 * low
        if not accepts_id(high):
            return low + bisect_left(range(low, high), True, key=lambda token: not accepts_id(token))
        low = high + 1
    return None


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


class _Reader:
    def __init__(self, draft: Signature, accepts: Accepts, hints: Hints) -> None:
        self._draft, self._accepts, self._hints = draft, accepts, hints
        self._leaves = list(draft.leaves.values())

    def domain(self, leaf: Leaf) -> Domain:
        if leaf.axes.indexes:
            return Segments() if self._is_batch_vector(leaf) else self._indices(leaf)
        if self._is_segments(leaf):
            return Segments(int(leaf.example.min()))
        if found := self._lengths(leaf) or self._mask(leaf):
            return found
        if leaf.name == self._hints.mask:
            raise CompnetsError(
                f"{leaf.name} is no padding mask: it must mark one run of real positions at the start or "
                "the end of each row, or hold their number"
            )
        if leaf.example.is_floating_point() or leaf.example.is_complex():
            return _real(leaf, is_coordinates=self._hints.space in leaf.axes)
        return self._integers(leaf)

    def _is_batch_vector(self, leaf: Leaf) -> bool:
        target = leaf.axes.indexes
        has_entries = any(target in other.axes for other in self._leaves)
        if not target or (has_entries and target != GRAPH and leaf.name != self._hints.segments):
            return False
        is_sorted = _rises_by_one(leaf) and int(leaf.example.min()) == 0
        if target == GRAPH and not is_sorted:
            raise CompnetsError(f"{leaf.name} must be sorted, with no empty graph, to be a batch vector")
        shares_axis = sum(other.axes == leaf.axes for other in self._leaves) > 1
        return is_sorted and not shares_axis

    def _indices(self, leaf: Leaf) -> Indices:
        target = leaf.axes.indexes
        vectors = [each for each in self._leaves if each.axes.names == (target,)]
        vectors = [each for each in vectors if self._is_batch_vector(each) or self._is_segments(each)]
        groups = vectors[0].name if vectors else None
        if not edge_axis(leaf):
            return Indices(groups)
        together = [e for e in self._leaves if (edge_axis(e), e.axes.indexes) == (edge_axis(leaf), target)]
        ends = ends_of(together, self._draft.example)
        loops = any(len(set(edge)) < len(ends) for edge in ends.T.tolist())
        return Edges(groups, tuple(each.name for each in together), len(ends), loops, is_undirected(ends))

    def _is_segments(self, leaf: Leaf) -> bool:
        if leaf.name == self._hints.segments:
            if leaf.along == UNNAMED or leaf.example.is_floating_point():
                raise CompnetsError(f"{leaf.name} must hold a whole number for each position of a named axis")
            return True
        return bool(_SEGMENTS_NAME.search(leaf.name)) and _rises_by_one(leaf)

    def _lengths(self, leaf: Leaf) -> Lengths | None:
        named = leaf.name == self._hints.mask or _LENGTHS_NAME.search(leaf.name)
        if not (named and leaf.axes.names == (BATCH,) and _is_whole(leaf.example)):
            return None
        longest = int(leaf.example.max())
        sizes = {a: n for a, n in self._draft.example_sizes.items() if a not in (BATCH, XYZ) and n >= longest}
        if not sizes:
            return None
        # The tightest axis; among equals, the decoder's only for a name that says so.
        preferred = TIME if re.search("tgt|target|dec", leaf.name) else SOURCE
        return Lengths(counts=min(sizes, key=lambda axis: (sizes[axis], axis != preferred)))

    def _mask(self, leaf: Leaf) -> Domain | None:
        value = leaf.example
        named = leaf.name == self._hints.mask or _MASK_NAME.search(leaf.name)
        if not (named or value.dtype == torch.bool) or not _is_two_valued(value):
            return None
        if len(leaf.axes.dims(leaf.along)) == 2 and leaf.along != UNNAMED:
            return _band(leaf) or (Constant() if named else None)
        if len(set(leaf.axes.named) - {BATCH}) == 1 and (padding := _padding(leaf)):
            return padding
        # A mask of some other kind may have rules that we cannot see.
        return Constant() if named else None

    def _integers(self, leaf: Leaf) -> Domain:
        value = leaf.example
        if _OFFSETS_NAME.search(leaf.name) or not value.numel():
            return Constant()
        if value.dtype == torch.bool:
            return Choice(torch.tensor([False, True]))
        if _POSITIONS_NAME.search(leaf.name) and leaf.along != UNNAMED and _counts_up(leaf):
            segments = [e.name for e in self._leaves if e.axes == leaf.axes and self._is_segments(e)]
            restarts = bool((value.diff(dim=leaf.axes.dims(leaf.along)[-1]) < 0).any())
            return Positions(int(value.min()), segments[0] if segments and restarts else None)
        ignorable = bool((value == IGNORED_LABEL).any())
        if not ignorable and _LABELS_NAME.search(leaf.name) and value.dtype == torch.long:
            ignorable = self._accepts_value(leaf, IGNORED_LABEL) and not self._accepts_value(leaf, -1)
        seen = value[value != IGNORED_LABEL]
        size = None
        if len(seen) and seen.min() >= 0:
            size = table_size(lambda token: self._accepts_value(leaf, token), int(seen.max()))
        if size and size > 1:
            return Tokens(size, ignorable)
        if not (leaf.axes.named and len(seen)):
            return Constant()
        return Choice(self._with_neighbours(leaf, seen), ignorable)

    def _with_neighbours(self, leaf: Leaf, seen: Tensor) -> Tensor:
        """One value would make all rows alike, and hide a fault that mixes them."""
        top = int(seen.max())
        extra = [top // 2] if top > 1 and int(seen.min()) == top else []
        if _TIMESTEP_NAME.search(leaf.name):
            extra += [0, 1]
        accepted = [value for value in extra if self._accepts_value(leaf, value)]
        return torch.cat([seen, seen.new_tensor(accepted)])

    def _accepts_value(self, leaf: Leaf, token: int) -> bool:
        limits = torch.iinfo(leaf.example.dtype)
        filled = torch.full_like(leaf.example, token) if limits.min <= token <= limits.max else None
        return filled is not None and self._accepts(self._draft.example | {leaf.name: filled})


def offsets_of(signature: Signature) -> list[str]:
    """Offsets such as `ptr` tie the other inputs' sizes in ways that no axis states."""
    return [leaf.name for leaf, _ in signature.of_kind(Constant) if _OFFSETS_NAME.search(leaf.name)]


def _is_whole(value: Tensor) -> bool:
    return not (value.is_floating_point() or value.is_complex() or value.dtype == torch.bool)


def _rises_by_one(leaf: Leaf) -> bool:
    if leaf.along == UNNAMED or not (_is_whole(leaf.example) and leaf.example.numel()):
        return False
    steps = leaf.example.diff(dim=leaf.axes.dims(leaf.along)[-1])
    return bool(((steps == 0) | (steps == 1)).all())


def _counts_up(leaf: Leaf) -> bool:
    """Position ids rise, or stay at padding, or start again. Part-of-speech tags do as they please."""
    dim = leaf.axes.dims(leaf.along)[-1]
    rows = leaf.example.long().movedim(dim, -1)
    return bool(((rows.diff() >= 0) | (rows[..., 1:] <= rows.min() + 1)).all())


def _is_two_valued(value: Tensor) -> bool:
    """Zeros and ones, or zeros and a masking logit."""
    if value.is_complex() or not value.numel():
        return False
    others = value[value != 0].double().unique().tolist()
    return others in ([], [1.0]) or (len(others) == 1 and others[0] <= MASKING_LOGIT)


def _padding(leaf: Leaf) -> Padding | None:
    value = leaf.example.double()
    size = value.shape[leaf.axes.dims(leaf.along)[-1]]
    rows = value.movedim(leaf.axes.dims(leaf.along)[-1], -1).reshape(-1, size)
    full = rows[(rows == rows[:, :1]).all(1)]
    if value.min() < 0 or (leaf.example.is_floating_point() and not value.any()):  # added to scores
        real, pad = 0.0, float(value.min()) or torch.finfo(leaf.example.dtype).min
    else:
        # A row without a border is all real. Failing that, the name tells.
        real = float(full[0, 0]) if len(full) else float("pad" not in leaf.name)
        pad = 1 - real
    steps = (rows == real).long().diff()
    sides: dict[Side, Tensor] = {"right": steps <= 0, "left": steps >= 0}
    fitting = [side for side, in_order in sides.items() if in_order.all()]
    if not (fitting and (rows == real).any(1).all()):
        return None
    return Padding(real, pad, fitting[0])


def _band(leaf: Leaf) -> Band | None:
    rows, columns = leaf.axes.dims(leaf.along)
    size = leaf.example.shape[rows]
    diagonals = [leaf.example.diagonal(offset, rows, columns).unique() for offset in range(1 - size, size)]
    if any(len(values) > 1 for values in diagonals):
        return None
    return Band(torch.cat(diagonals))


def _real(leaf: Leaf, *, is_coordinates: bool) -> Domain:
    value = leaf.example
    if value.is_complex() or not value.numel():
        return Real()
    if not value.isfinite().all():
        return Constant()
    seen = value.double().flatten()
    distinct = seen.unique().tolist()
    if distinct == [0.0, 1.0] and len(seen) >= SURELY_POSITIVE:  # an adjacency matrix, or one-hot codes
        return Choice(value.flatten())
    if len(distinct) == 1:
        is_setting = not leaf.axes.named and len(seen) == 1  # such as a temperature
        return Constant() if is_setting else Real()
    if distinct[0] >= 0 and len(seen) >= SURELY_POSITIVE and not is_coordinates:
        return Real(ceiling=distinct[-1])
    return Real(float(seen.mean()), float(seen.std()))
