"""A model's inputs as named leaves: drawing them at any size, and cutting them along an axis."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeVar

import torch
from torch import Tensor

from compnets.subjects.axes import BATCH, XYZ, Axes
from compnets.subjects.conventions import OFFSETS, last_name
from compnets.subjects.domains import Constant, Domain, Drawing, Leaf, Style
from compnets.subjects.graphs import Edges, Indices, edge_axis, ends_of
from compnets.subjects.leaves import Tensors
from compnets.subjects.slots import Slots, with_entries_drawn
from compnets.subjects.structure import Lengths, Padding, Segments

Sizes = dict[str, int]
Kind = TypeVar("Kind", bound=Domain)


@dataclass(frozen=True)
class Doubt:
    """An input that was given one role, and may well have another."""

    name: str
    taken: str
    other: str


@dataclass(frozen=True, eq=False)
class Signature:
    leaves: Mapping[str, Leaf]
    space: str = XYZ  # the axis of coordinates
    given: tuple[Tensors, ...] = ()  # the user's examples, if no input may be made up
    conventions: tuple[str, ...] = ()  # a sentence for each role that was not declared
    doubts: tuple[Doubt, ...] = ()
    undrawn: tuple[str, ...] = ()  # a sentence for each set of values that a search never draws
    slots: tuple[Slots, ...] = ()

    @cached_property
    def axes(self) -> dict[str, Axes]:
        return {name: leaf.axes for name, leaf in self.leaves.items()}

    @cached_property
    def example(self) -> Tensors:
        return {name: leaf.example for name, leaf in self.leaves.items()}

    @cached_property
    def example_sizes(self) -> Sizes:
        return self.sizes(self.example)

    @cached_property
    def locked(self) -> set[str]:
        """The axes that are never resized."""
        fixed = {axis for leaf, _ in self.of_kind(Constant) for axis in leaf.axes.named}
        if self.offsets and self.example_sizes.get(BATCH) == 1:  # kernels that take them take one long row
            fixed.add(BATCH)
        return {XYZ, self.space, *fixed}

    @cached_property
    def offsets(self) -> list[tuple[Leaf, Segments]]:
        return [(leaf, each) for leaf, each in self.of_kind(Segments) if each.form == "offsets"]

    @cached_property
    def loose_offsets(self) -> list[str]:
        """Offsets that fit no axis. They tie the other inputs' sizes in ways that we cannot follow."""
        return [leaf.name for leaf, _ in self.of_kind(Constant) if OFFSETS.fullmatch(last_name(leaf.name))]

    @cached_property
    def edge_axes(self) -> dict[str, str]:
        """For each axis that lists edges, the axis of their nodes."""
        return {edge_axis(leaf): str(leaf.axes.indexes) for leaf, _ in self.of_kind(Edges)}

    @cached_property
    def group_axes(self) -> dict[str, Leaf]:
        """For each axis that counts graphs, its batch vector."""
        return {leaf.axes.indexes: leaf for leaf, _ in self.of_kind(Segments) if leaf.axes.indexes}

    def of_kind(self, kind: type[Kind]) -> list[tuple[Leaf, Kind]]:
        return [(leaf, leaf.domain) for leaf in self.leaves.values() if isinstance(leaf.domain, kind)]

    def segment_leaves(self) -> list[str]:
        """Batch vectors and packed documents, but not what may be the halves of a sentence pair."""
        found = sorted(self.of_kind(Segments), key=lambda pair: pair[1].form != "ids")
        return [leaf.name for leaf, _ in found if last_name(leaf.name) != "segment_ids"]

    def with_leaf(self, leaf: Leaf) -> "Signature":
        return replace(self, leaves={**self.leaves, leaf.name: leaf})

    def sizes(self, values: Mapping[str, Tensor]) -> Sizes:
        sizes: Sizes = {}
        for name, leaf in self.leaves.items():
            sizes |= {
                a: n for a, n in zip(leaf.axes.names, values[name].shape, strict=True) if a in leaf.axes.named
            }
        for name, leaf in self.leaves.items():
            if leaf.axes.indexes and leaf.axes.indexes not in sizes:
                sizes[leaf.axes.indexes] = int(values[name].max()) + 1 if values[name].numel() else 1
        return sizes

    # Drawing

    def draw(
        self,
        sizes: Mapping[str, int],
        seed: int,
        style: Style = "plain",
        start: int = 0,
        padded: bool = False,
    ) -> tuple[Tensors, Tensors]:
        """Two inputs of one structure. Axes that `sizes` leaves out have the example's size."""
        wanted = self.example_sizes | {axis: size for axis, size in sizes.items() if axis not in self.locked}
        for axis, vector in self.group_axes.items():  # no graph is empty
            wanted[axis] = min(wanted[axis], wanted[vector.along])
        drawing = Drawing(wanted, torch.Generator().manual_seed(seed), style, start, padded)
        drawing.segment_counts = {vector.along: wanted[axis] for axis, vector in self.group_axes.items()}
        for leaf in self._in_drawing_order:
            drawing.made[leaf.name] = leaf.domain.draw(leaf, drawing).to(leaf.example.dtype).contiguous()
        x = {name: drawing.made[name] for name in self.leaves}
        x = self._with_items(x, self.real_positions(x) if self.slots else {}, drawing)
        return x, self._varied(x, Drawing(wanted, drawing.generator, style, start, padded))

    def refilled(self, x: Tensors, other: Tensors, real: Tensors, seed: int) -> tuple[Tensors, Tensors]:
        """After a law has padded two inputs anew: with the same items in both, at `real` positions."""
        x = self._with_items(x, real, Drawing({}, torch.Generator().manual_seed(seed)))
        return x, self._like(x, other) | {name: x[name] for each in self.slots for name in each.data}

    def _with_items(self, values: Tensors, real: Tensors, drawing: Drawing) -> Tensors:
        free = {}
        for each in self.slots:
            values, shape = each.cleared(values), torch.atleast_2d(values[each.host]).shape
            free[each.host] = real.get(self.leaves[each.host].along, torch.tensor(True)).expand(shape).clone()
        for each in self.slots:
            values = with_entries_drawn(
                each, self.leaves, each.placed(values, free[each.host], drawing), drawing
            )
        return values

    def _like(self, x: Tensors, other: Tensors) -> Tensors:
        for each in self.slots:
            other = each.like(x, other)
        return other

    def with_other(self, x: Tensors, seed: int) -> tuple[Tensors, Tensors]:
        """One of the user's own examples, and a second input of its structure."""
        drawing = Drawing(self.sizes(x), torch.Generator().manual_seed(seed))
        if self.given:
            free = [name for name, leaf in self.leaves.items() if leaf.domain.free]
            return x, self._like(x, x | {name: self._resampled(name, x, drawing) for name in free})
        varied = self._varied(x, drawing)
        return x, x | {name: varied[name] for name, leaf in self.leaves.items() if leaf.domain.free}

    @cached_property
    def _in_drawing_order(self) -> list[Leaf]:
        """Graphs before their edges, and edges before the features on them; lengths before masks."""
        order = (Segments, Indices, Lengths, Domain)
        ranks = {
            leaf: [isinstance(leaf.domain, kind) for kind in order].index(True)
            for leaf in self.leaves.values()
        }
        return sorted(ranks, key=ranks.__getitem__)

    def _varied(self, x: Tensors, drawing: Drawing) -> Tensors:
        other = {n: leaf.domain.vary(leaf, x[n], drawing).to(x[n].dtype) for n, leaf in self.leaves.items()}
        masks = self.of_kind(Padding)
        axes = [mask.axis(leaf) for leaf, mask in masks]
        # Two leaves that tell of one padding would come to disagree, and other padding could cover an image.
        kept = [leaf.name for leaf, mask in masks if self.slots or axes.count(mask.axis(leaf)) > 1]
        for each in self.slots:
            other = with_entries_drawn(each, self.leaves, other | {n: x[n] for n in each.data}, drawing)
        return self._like(x, other | {name: x[name] for name in kept})

    def _resampled(self, name: str, x: Tensors, drawing: Drawing) -> Tensor:
        """Whole feature vectors from the given examples, so that each keeps the rules that it has."""
        axes = self.leaves[name].axes
        places = [
            dim for dim, axis in enumerate(axes.names) if axis in axes.named and axis not in (XYZ, self.space)
        ]
        front = list(range(len(places)))
        moved = x[name].movedim(places, front)
        features = moved.shape[len(places) :]
        candidates = [example[name].movedim(places, front) for example in self.given]
        pool = torch.cat([c.reshape(-1, *features) for c in candidates if c.shape[len(places) :] == features])
        picks = drawing.integers(0, len(pool), tuple(moved.shape[: len(places)]))
        return pool[picks].movedim(front, places).contiguous()

    # Padding

    def real_positions(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """For each padded axis, [rows, size] flags that are False at padding."""
        masks = self.of_kind(Padding)
        sizes = self.sizes(values) if masks else {}
        return {m.axis(leaf): m.is_real(leaf, values[leaf.name], sizes[m.axis(leaf)]) for leaf, m in masks}

    def unpadded(self, values: Tensors) -> Tensors:
        """With masks that call every position real."""
        sizes, rows = self.sizes(values), self.sizes(values).get(BATCH, 1)
        for leaf, mask in self.of_kind(Padding):
            full = torch.ones(rows, sizes[mask.axis(leaf)], dtype=torch.bool)
            values = values | {leaf.name: mask.encode(leaf, full, sizes)}
        return values

    def spread_rows(self, axes: Axes, values: Tensor, axis: str) -> list[Tensor]:
        """[rows, size] values along `axis`, shaped to broadcast on a tensor with `axes`."""
        if len(values) == 1:
            return axes.spread(values[0], [axis])
        return axes.spread(values, [BATCH, axis])

    # Cutting

    def take(self, values: Tensors, axis: str, index: Tensor) -> Tensors:
        """The entries `index` of an axis, in that order. What points into the axis follows its entries."""
        if axis in self.group_axes:
            vector = self.group_axes[axis]
            members = torch.isin(values[vector.name].cpu(), index).nonzero()[:, -1].unique()
            return self.take(values, vector.along, members)
        size = self.sizes(values)[axis]
        taken = self._select(values, axis, index)
        for leaf, lengths in self.of_kind(Lengths):
            if lengths.counts == axis:
                real = lengths.is_real(leaf, values[leaf.name], size)
                taken[leaf.name] = real[:, index.to(real.device)].sum(1).to(values[leaf.name].dtype)
        for each in self.slots:
            taken |= each.taken(values, partial(self.axes[each.host].select, axis=axis, index=index))
        for leaf, segments in self.offsets:
            if axis in (segments.counts, BATCH):
                ids = segments.ids(leaf, values[leaf.name], self.sizes(values)[segments.counts])
                kept = ids[index] if axis == BATCH else ids[:, index]
                taken[leaf.name] = segments.encode(leaf, kept, {}).to(values[leaf.name].device)
        return self._without_empty_graphs(self._follow(taken, axis, index, size))

    def span(self, values: Tensors, axis: str, start: int, stop: int) -> Tensors:
        return self.take(values, axis, torch.arange(start, stop))

    def rederive(self, values: Tensors) -> Tensors:
        """With position ids, offsets and attention masks made anew, after positions were deleted."""
        drawing = Drawing(self.sizes(values), torch.Generator(), made=dict(values))
        derived = [leaf for leaf in self.leaves.values() if leaf.domain.derived]
        made = {leaf.name: leaf.domain.draw(leaf, drawing) for leaf in derived}
        ids: Tensors = {}
        for leaf, segments in sorted(self.of_kind(Segments), key=lambda pair: pair[1].form != "ids"):
            axis = segments.axis(leaf)
            ids.setdefault(axis, segments.ids(leaf, values[leaf.name], drawing.sizes[axis]))
            if segments.form != "ids":
                made[leaf.name] = segments.encode(leaf, ids[axis], drawing.sizes)
        return values | {name: value.to(values[name]).contiguous() for name, value in made.items()}

    def ends(self, values: Tensors, axis: str) -> Tensor:
        """[width, edges] of the edge list along an axis."""
        return ends_of([leaf for leaf, _ in self.of_kind(Edges) if edge_axis(leaf) == axis], values)

    def _select(self, values: Tensors, axis: str, index: Tensor) -> Tensors:
        return {name: self.leaves[name].axes.select(value, axis, index) for name, value in values.items()}

    def _follow(self, values: Tensors, axis: str, index: Tensor, size: int) -> Tensors:
        """Renumber what points into the axis, and drop the edges that have lost an end."""
        new_place = torch.full((size,), -1)
        new_place[index] = torch.arange(len(index))
        pointers = [leaf.name for leaf, _ in self.of_kind(Indices) if leaf.axes.indexes == axis]
        values = values | {name: new_place[values[name].cpu().long()].to(values[name]) for name in pointers}
        for edges, nodes in self.edge_axes.items():
            if nodes == axis:
                whole = (self.ends(values, edges) >= 0).all(0)
                values = self._select(values, edges, whole.nonzero()[:, 0])
        return values | {name: values[name].clamp(min=0) for name in pointers}

    def _without_empty_graphs(self, values: Tensors) -> Tensors:
        for axis, vector in self.group_axes.items():
            present, renumbered = values[vector.name].unique(return_inverse=True)
            values = self._select(values, axis, present.long())
            values[vector.name] = renumbered.to(values[vector.name].dtype)
        return values
