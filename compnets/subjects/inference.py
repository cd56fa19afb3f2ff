"""Finding the axes of an example by running the model: what can be resized together, and what mixes.

A guess that the runs do not bear out is kept as a `doubt`. A law that depends on the names of the axes then
gives no verdict, and asks for them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations, islice, product, takewhile

import torch
from torch import Tensor, nn

from compnets._support.errors import CompnetsError
from compnets.subjects.axes import BATCH, NODE, SOURCE, TIME, UNNAMED, XYZ, Axes, unnamed
from compnets.subjects.conventions import COORDINATES, DECODERS, SPACE, conventional_axes, offset_axes
from compnets.subjects.domains import Drawing
from compnets.subjects.leaves import Tensors
from compnets.subjects.slots import Slots

Run = Callable[[Tensors], Tensors | None]  # the outputs, or None if the model raises
Dimension = tuple[str, int]  # a leaf, and one of its dimensions

MOST_SUBSETS = 300  # of equally long dimensions that are tried; all subsets of eight of them
AGREEMENT = 1e-4  # outputs closer than this share are the same up to rounding
_GRID_NAMES = {2: ("height", "width"), 3: ("depth", "height", "width")}


@dataclass(frozen=True)
class Inference:
    axes: dict[str, Axes]
    doubt: str | None = None
    unordered: bool = False  # the model treats the axis that was called time as a set


@dataclass(eq=False)
class _Group:
    """Dimensions that are resized together."""

    places: list[Dimension]
    name: str = UNNAMED
    output_places: list[Dimension] = field(default_factory=list)


@dataclass(frozen=True)
class _Mixing:
    forward: bool  # the first entry changes later outputs
    backward: bool  # the last entry changes earlier ones

    @property
    def none(self) -> bool:
        return not (self.forward or self.backward)


def infer_axes(
    example: Tensors, declared: Mapping[str, Axes], run: Run, module: nn.Module, slots: Sequence[Slots] = ()
) -> Inference:
    """`run` should use moved weights, so that a branch that starts at zero shows what it mixes."""
    has_encoder = bool(getattr(getattr(module, "config", None), "is_encoder_decoder", False))
    settled = dict(declared) or conventional_axes(example, has_encoder=has_encoder)
    settled |= offset_axes(example)
    for each in slots:
        own = settled.setdefault(each.host, Axes((BATCH, TIME)[-example[each.host].ndim :]))
        if own.names[:-1] not in ((), (BATCH,)) or own.names[-1] in (BATCH, UNNAMED):
            raise CompnetsError(f'{each.host} holds placeholders, so its axes must be like "batch time"')
        settled |= dict.fromkeys(each.marks, own) | {name: unnamed(example[name].ndim) for name in each.names}
    is_graph = any(axes.indexes for axes in settled.values())
    if is_graph or len(settled) == len(example):
        return Inference({name: settled.get(name, unnamed(value.ndim)) for name, value in example.items()})
    guess = _Guess(example, settled, lambda values: run(_refilled(values, slots)), module)
    return guess.infer(extend=not declared)


def _refilled(values: Tensors, slots: Sequence[Slots]) -> Tensors:
    """Resizing has cut through the placeholders, so each row gets one item anew."""
    for each in slots:
        values = each.cleared(values)
    free = {
        each.host: torch.atleast_2d(torch.ones_like(values[each.host], dtype=torch.bool)) for each in slots
    }
    for each in slots:
        drawing = Drawing({}, torch.Generator().manual_seed(0))
        values = replace(each, per_row=1).placed(values, free[each.host], drawing)
    return values


class _Guess:
    def __init__(self, example: Tensors, settled: dict[str, Axes], run: Run, module: nn.Module) -> None:
        self._example, self._settled, self._run = example, settled, run
        self._outputs = run(example) or {}
        self._resized: dict[tuple[object, ...], Tensors | None] = {}
        self._doubts: list[str] = []
        self._unordered = False
        self._layouts = {getattr(part, "batch_first", None) for part in module.modules()} - {None}

    def infer(self, *, extend: bool) -> Inference:
        """With `extend`, new axes are named. Without it, other leaves may only join the user's own."""
        groups = list(self._groups())
        if extend:
            self._name(groups)
        names = {place: group.name for group in groups for place in group.places}
        axes = {
            name: self._settled.get(name)
            or Axes(tuple(names.get((name, d), UNNAMED) for d in range(value.ndim)))
            for name, value in self._example.items()
        }
        return Inference(self._with_companions(axes), next(iter(self._doubts), None), self._unordered)

    # Which dimensions can be resized

    def _groups(self) -> Iterator[_Group]:
        named: dict[str, _Group] = {}
        by_size: dict[int, list[_Group]] = defaultdict(list)
        for leaf, value in self._example.items():
            for dim, size in enumerate(value.shape):
                axis = self._settled[leaf].names[dim] if leaf in self._settled else UNNAMED
                if axis in named:
                    named[axis].places.append((leaf, dim))
                elif axis != UNNAMED:
                    named[axis] = _Group([(leaf, dim)], axis)
                    by_size[size].append(named[axis])
                elif leaf not in self._settled and (size > 1 or dim == 0):
                    by_size[size].append(_Group([(leaf, dim)]))
        for size, units in by_size.items():
            yield from self._smallest_groups(units, size)

    def _smallest_groups(self, units: list[_Group], size: int) -> Iterator[_Group]:
        # A size of one broadcasts, so any subset would do. Such leading dimensions are one batch, or none.
        counts = [len(units)] if size == 1 else range(1, len(units) + 1)
        taken: set[_Group] = set()
        subsets = list(
            islice((each for count in counts for each in combinations(units, count)), MOST_SUBSETS)
        )
        # One that only grows or only shrinks may be part of a larger one, as what `gather` picks from is.
        for both_ways, subset in product((True, False)[len(units) == 1 :], subsets):
            names = [unit.name for unit in subset if unit.name != UNNAMED]
            if taken.isdisjoint(subset) and len(names) <= 1:
                group = _Group(
                    [place for unit in subset for place in unit.places], next(iter(names), UNNAMED)
                )
                if not (both_ways and self._goes_one_way(group, size)) and self._can_resize(group, size):
                    taken.update(subset)
                    yield group

    def _goes_one_way(self, group: _Group, size: int) -> bool:
        shorter = [each for each in (size // 2, size - 1) if each]
        shrinks = not shorter or any(self._at(group, each) for each in shorter)
        return not (shrinks and self._at(group, 2 * size))

    def _at(self, group: _Group, size: int) -> Tensors | None:
        if (key := (*group.places, size)) not in self._resized:
            self._resized[key] = self._run(_resized(self._example, group, size))
        return self._resized[key]

    def _can_resize(self, group: _Group, size: int) -> bool:
        for other in (2 * size, size // 2, size - 1):
            outputs = self._at(group, other) if other > 1 else None
            if outputs is None or outputs.keys() != self._outputs.keys():
                continue
            first_leaf = next(iter(self._example))
            is_unread = all(torch.equal(outputs[name], value) for name, value in self._outputs.items())
            if is_unread and group.name == UNNAMED and all(leaf != first_leaf for leaf, _ in group.places):
                return False
            group.output_places = [
                (name, dim)
                for name, value in outputs.items()
                for dim, sizes in enumerate(zip(self._outputs[name].shape, value.shape, strict=False))
                if sizes == (size, other)
            ]
            return True
        return False

    def _with_companions(self, axes: dict[str, Axes]) -> dict[str, Axes]:
        """An input that has the first one's sizes has its axes, if the model takes them resized together.

        The forward may never read it, as with labels, or may read only as much of it as it needs.
        """
        first = next(iter(self._example))
        for name, value in self._example.items():
            sizes = zip(value.shape, self._example[first].shape, strict=False)
            shared = len(list(takewhile(lambda pair: pair[0] == pair[1], sizes)))
            for dim, axis in enumerate(axes[first].names[:shared] if name not in self._settled else ()):
                if axis != UNNAMED and axes[name].names[dim] == UNNAMED and axis not in axes[name]:
                    places = [(leaf, d) for leaf in axes for d in axes[leaf].dims(axis)]
                    if self._can_resize(_Group([*places, (name, dim)], axis), value.shape[dim]):
                        axes[name] = Axes((*axes[name].names[:dim], axis, *axes[name].names[dim + 1 :]))
        return axes

    # What to call them

    def _name(self, groups: list[_Group]) -> None:
        leaves = list(self._example)
        groups = sorted(groups, key=lambda group: [(dim, leaves.index(leaf)) for leaf, dim in group.places])
        if groups and all(group.name != BATCH for group in groups):
            self._name_batch(groups)
        rest = [group for group in groups if group.name == UNNAMED]
        if any(group.name == TIME for group in groups):
            for group in rest[:1]:
                group.name = SOURCE if all(g.name != SOURCE for g in groups) else UNNAMED
        elif len(rest) == 1:
            self._name_sequence(rest[0])
        elif rest:
            self._name_several(rest)

    def _name_batch(self, groups: list[_Group]) -> None:
        first = groups[0]
        leaf, dim = first.places[0]
        second = next((group for group in groups if (leaf, 1) in group.places), None)
        if dim:
            self._doubts.append(
                f"the model does not let dimension 0 of {leaf} be resized, as a batch could be"
            )
            return
        first.name = BATCH
        mixing, beside = self._mixing(first), second and self._mixing(second)
        is_one_text = self._example[leaf].ndim == 1 and not self._example[leaf].is_floating_point()
        if is_one_text and len(groups) == 1 and not self._commutes_with_a_swap(first):  # packed into one row
            first.name = TIME
            return
        is_channels_first = second is None and self._example[leaf].ndim > 2
        if (mixing and mixing.none) or is_channels_first or (mixing is None and second is None):
            return
        if mixing is None and self._commutes_with_a_swap(first):  # a loss over rows in any order
            return
        if second and beside and beside.none and self._layouts == {False}:
            first.name, second.name = UNNAMED, BATCH
        elif not (beside and beside.forward and not beside.backward):
            how = "entries along it affect one another" if mixing else "no output has it"
            self._doubts.append(f"dimension 0 of {leaf} may not be the batch, since {how}")

    def _name_sequence(self, group: _Group) -> None:
        leaf, _ = group.places[0]
        value = self._example[leaf]
        if value.shape[-1] == SPACE and COORDINATES.search(leaf):
            group.name = NODE
            return
        group.name = TIME
        mixing = self._mixing(group)
        if value.is_floating_point() and mixing and mixing.forward and mixing.backward:
            self._unordered = self._commutes_with_a_swap(group)

    def _name_several(self, groups: list[_Group]) -> None:
        leaves = [{leaf for leaf, _ in group.places} for group in groups]
        decoders = [any(DECODERS.search(leaf) for leaf in each) for each in leaves]
        if len(groups) == 2 and decoders.count(True) == 1:
            for group, is_decoder in zip(groups, decoders, strict=True):
                group.name = TIME if is_decoder else SOURCE
            return
        leaf, _ = groups[0].places[0]
        ndim = self._example[leaf].ndim
        on_leaf = all((leaf, dim) in g.places for dim, g in zip(range(2, ndim), groups, strict=False))
        if len(groups) == ndim - 2 and len(groups) in _GRID_NAMES and on_leaf:
            for group, name in zip(groups, _GRID_NAMES[len(groups)], strict=True):
                group.name = name
            return
        for number, group in enumerate(groups, 1):
            group.name = f"axis{number}"
        self._doubts.append(
            f"{len(groups)} axes besides the batch can be resized, and nothing says which of them is "
            f"{TIME}, {NODE} or {XYZ}"
        )

    def _mixing(self, group: _Group) -> _Mixing | None:
        """None if no output has the axis, or the model refuses the changed inputs."""
        leaf, dim = group.places[0]
        size = max(self._example[leaf].shape[dim], 2)
        inputs = _resized(self._example, group, size)
        runs = [
            self._run(each)
            for each in (inputs, _changed(inputs, group, 0), _changed(inputs, group, size - 1))
        ]
        base, first_changed, last_changed = runs
        if not (base and first_changed and last_changed and group.output_places):
            return None

        def differs(other: Tensors, start: int) -> bool:
            return any(
                not _agree(base[name].narrow(dim, start, size - 1), other[name].narrow(dim, start, size - 1))
                for name, dim in group.output_places
                if base[name].shape == other[name].shape and base[name].shape[dim] == size
            )

        return _Mixing(differs(first_changed, 1), differs(last_changed, 0))

    def _commutes_with_a_swap(self, group: _Group) -> bool:
        """Swapping the first two entries swaps the outputs' too."""
        leaf, dim = group.places[0]
        size = max(self._example[leaf].shape[dim], 2)
        inputs = _changed(_resized(self._example, group, size), group, 0)  # so that the two differ
        order = torch.tensor([1, 0, *range(2, size)])
        base, swapped = self._run(inputs), self._run(_selected(inputs, group.places, order))
        if not (base and swapped):
            return False
        expected = _selected(base, group.output_places, order)
        return all(_agree(swapped[name], value) for name, value in expected.items())


def _selected(values: Tensors, places: list[Dimension], index: Tensor) -> Tensors:
    values = dict(values)
    for leaf, dim in places:
        values[leaf] = values[leaf].index_select(dim, index.to(values[leaf].device))
    return values


def _resized(example: Tensors, group: _Group, size: int) -> Tensors:
    leaf, dim = group.places[0]
    return _selected(example, group.places, torch.arange(size) % max(example[leaf].shape[dim], 1))


def _changed(inputs: Tensors, group: _Group, position: int) -> Tensors:
    """Other values at one position of the group's first leaf."""
    leaf, dim = group.places[0]
    value = inputs[leaf].clone()
    entry = value.select(dim, position)
    if value.is_floating_point() or value.is_complex():
        entry += torch.rand(entry.shape, generator=torch.Generator().manual_seed(0)).to(value)
    else:
        entry.copy_((entry == 0).to(value.dtype))
    return inputs | {leaf: value}


def _agree(first: Tensor, second: Tensor) -> bool:
    first, second = (each.detach().cpu().double().nan_to_num(0.0, 0.0, 0.0) for each in (first, second))
    return first.shape == second.shape and bool((first - second).norm() <= AGREEMENT * first.norm())
