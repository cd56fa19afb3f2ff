"""What an output may read, stated as data. The search and both provers work from this one statement.

Input elements get whole numbers as labels: their position, their segment, or whether they are padding. An
output element has a label too, and a function says which labels it may read. It may always read an input
that has no label.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import and_

import torch
from torch import Tensor

from compnets._support.errors import USER_FAULTS, CompnetsError, describe
from compnets.engine.judge.cases import Case, Model
from compnets.engine.sandbox.sandbox import Inapplicable
from compnets.subjects.axes import BATCH, Axes
from compnets.subjects.leaves import Tensors
from compnets.subjects.signature import Signature
from compnets.subjects.structure import Padding, Segments, Side

PAIRS_AT_ONCE = 2**22  # of an output's and an input's label, so that a long pattern needs little memory
REAL, PADDING = 0, 1


@dataclass(frozen=True)
class Labels:
    """Labels for every tensor that has these axes."""

    axes: tuple[str, ...]
    values: Tensor


class Access(ABC):
    pooled: int | None = None  # the label of an output without the axes; without one, it may read all
    held: tuple[str, ...] = ()  # inputs that the statement itself uses, and that are therefore not changed

    @abstractmethod
    def labels(self, signature: Signature, values: Tensors) -> list[Labels]: ...

    def may_read(self, signature: Signature, values: Tensors, own: Labels, others: Tensor) -> Labels:
        """Flags of the shape of `own`, with a last dimension for `others`. By default, equal labels."""
        return Labels(own.axes, own.values[..., None] == others)

    def output_labels(self, labels: Labels, name: str, size: int) -> Labels:
        return labels

    def input_labels(self, signature: Signature, values: Tensors) -> dict[str, list[Tensor]]:
        """For each input that holds data, its labels. An entry for a pair of positions has two."""
        free = [name for name, leaf in signature.leaves.items() if leaf.domain.free and name not in self.held]
        return self._labelled(signature, values, free)

    def places(
        self, signature: Signature, values: Tensors, name: str, axes: Axes, shape: torch.Size
    ) -> list[Labels]:
        """The labels of an output. There are none if it may read everything."""
        found = [
            self.output_labels(labels, name, shape[axes.dims(labels.axes[-1])[0]])
            for labels in self.labels(signature, values)
            if all(axis in axes for axis in labels.axes)
        ]
        for labels in found:
            if [shape[axes.dims(axis)[0]] for axis in labels.axes] != list(labels.values.shape):
                raise Inapplicable("the output was cropped")
        if found or self.pooled is None:
            return found
        return [Labels((), torch.tensor(self.pooled))]

    def changed(self, signature: Signature, case: Case, kept: Tensor) -> Tensors:
        """`case.x` at the labels that are `kept`, and `case.other` elsewhere."""
        masks = {
            leaf.name: (leaf, mask) for leaf, mask in signature.of_kind(Padding) if leaf.name not in self.held
        }
        labels = self.input_labels(signature, case.x) | self._labelled(signature, case.x, list(masks))
        changed = dict(case.x)
        for name, own in labels.items():
            flags = reduce(and_, (kept[each] for each in own)).to(case.x[name].device)
            mixed = torch.where(flags, case.x[name], case.other[name])
            if name not in masks or masks[name][1].is_valid(masks[name][0], mixed):
                changed[name] = mixed.contiguous()
        return changed

    def sides(self, model: Model, case: Case) -> tuple[Tensors, Tensors]:
        """Change the inputs at some labels. An output that may read none of them must stay as it was."""
        signature, plain = model.signature, model(case.x)
        places = {n: self.places(signature, case.x, n, model.outputs[n], y.shape) for n, y in plain.items()}
        left = {name: y for name, y in plain.items() if places[name]}
        right, compared = dict(left), False
        for kept in self._choices(signature, case):
            moved = (~kept).nonzero()[:, 0]
            fixed = {
                name: self._unaffected(signature, case.x, places[name], model.outputs[name], moved)
                & is_real(signature, case.x, model.outputs[name], y.shape)
                for name, y in left.items()
            }
            if not (len(moved) and any(flags.any() for flags in fixed.values())):
                continue
            changed, compared = model(self.changed(signature, case, kept)), True
            for name, flags in fixed.items():
                _require_same_shape(left[name], changed[name])
                # What an earlier change has already moved stays moved.
                flags = flags.to(left[name].device) & (right[name] == left[name])
                right[name] = torch.where(flags, changed[name], right[name])
        if not compared:
            raise Inapplicable("every output may read the changed inputs")
        return left, right

    def _choices(self, signature: Signature, case: Case) -> Iterator[Tensor]:
        """Flags for the labels to keep: those before a border, those after it, and all that one may read."""
        labels = self.labels(signature, case.x)
        every = torch.arange(1 + max(int(each.values.max()) for each in labels if each.values.numel()))
        border = 1 + (case.cut - 1) % max(len(every) - 1, 1)
        own = min(border - 1 + case.seed % 2, len(every) - 1)
        flags = self.may_read(signature, case.x, Labels(labels[0].axes[-1:], torch.tensor([own])), every)
        window = flags.values.reshape(-1, len(every))[0]
        yield from (every < border, every >= border)
        if not torch.equal(window, every <= own):  # or it is a half at this cut or the next
            yield window

    def _unaffected(
        self, signature: Signature, values: Tensors, places: list[Labels], axes: Axes, moved: Tensor
    ) -> Tensor:
        flags = torch.tensor(True)
        for own in places:
            chunks = moved.split(max(PAIRS_AT_ONCE // max(own.values.numel(), 1), 1))
            reads = [self.may_read(signature, values, own, chunk) for chunk in chunks]
            affected = reduce(torch.logical_or, (each.values.any(-1) for each in reads))
            flags = reduce(and_, spread(axes, Labels(reads[0].axes, ~affected)), flags)
        return flags

    def _labelled(self, signature: Signature, values: Tensors, names: list[str]) -> dict[str, list[Tensor]]:
        labelled = {}
        for labels in self.labels(signature, values):
            for name in names:
                if placed := signature.axes[name].spread(labels.values, labels.axes):
                    labelled[name] = placed
            for slots in signature.slots:  # an entry has the label of its item's first place
                for placed_once in signature.axes[slots.host].spread(labels.values, labels.axes):
                    at_places = placed_once.expand(values[slots.host].shape).flatten()
                    for name in set(slots.data) & set(names):
                        own = at_places[slots.places_of(name, values)]
                        labelled[name] = [own.view(-1, *[1] * (values[name].ndim - 1))]
        return labelled


def spread(axes: Axes, labels: Labels) -> list[Tensor]:
    """Shaped to broadcast on an output. Rows that it does not have must all agree."""
    if labels.axes[:1] == (BATCH,) and len(labels.axes) > 1 and BATCH not in axes:
        labels = Labels(labels.axes[1:], labels.values.amin(0))
    return axes.spread(labels.values, labels.axes) if labels.axes else [labels.values]


def is_real(signature: Signature, values: Tensors, axes: Axes, shape: torch.Size) -> Tensor:
    """Nobody uses an output at padding, and a row that is masked throughout attends to everything."""
    flags = torch.tensor(True)
    for axis, real in signature.real_positions(values).items():
        if axis in axes and axis not in axes.strided and shape[axes.dims(axis)[0]] == real.shape[1]:
            flags = reduce(and_, signature.spread_rows(axes, real.cpu(), axis), flags)
    return flags


@dataclass(frozen=True)
class ByPosition(Access):
    """`pattern(q, k, ...)` says whether the output at position q may read the input at position k."""

    axis: str
    pattern: Callable[..., Tensor]
    held: tuple[str, ...] = ()  # the inputs of which the pattern takes a row each
    # For an output that is not aligned with the inputs: the position that stands for each of its own.
    aligned: Mapping[str, Callable[[Tensor], Tensor]] = field(default_factory=dict)

    def labels(self, signature: Signature, values: Tensors) -> list[Labels]:
        return [Labels((self.axis,), torch.arange(signature.sizes(values)[self.axis]))]

    def output_labels(self, labels: Labels, name: str, size: int) -> Labels:
        return Labels(labels.axes, self.aligned[name](torch.arange(size))) if name in self.aligned else labels

    def may_read(self, signature: Signature, values: Tensors, own: Labels, others: Tensor) -> Labels:
        q, k = own.values, others
        dims = {name: signature.axes[name].dims(BATCH) for name in self.held}
        if not any(dims.values()):
            return Labels(own.axes, self.flags(q, k, [values[name].cpu() for name in self.held]))
        rows = [
            [
                values[name].cpu().select(dim[0], row) if dim else values[name].cpu()
                for name, dim in dims.items()
            ]
            for row in range(signature.sizes(values)[BATCH])
        ]
        return Labels((BATCH, *own.axes), torch.stack([self.flags(q, k, each) for each in rows]))

    def flags(self, q: Tensor, k: Tensor, rows: Sequence[Tensor] = ()) -> Tensor:
        try:
            flags = torch.as_tensor(self.pattern(q[:, None], k[None], *rows))
        except USER_FAULTS as error:
            raise CompnetsError(
                f"the pattern raised {describe(error)}. It is given tensors, so write & | ~ for and, or, not"
            ) from error
        if flags.dtype != torch.bool:
            raise CompnetsError(f"the pattern must give true or false, not {flags.dtype}")
        return flags.expand(len(q), len(k))


@dataclass(frozen=True)
class ByRow(Access):
    """A row's output reads that row alone, and neither its place nor the number of rows."""

    axis: str

    def labels(self, signature: Signature, values: Tensors) -> list[Labels]:
        return [Labels((self.axis,), torch.arange(signature.sizes(values)[self.axis]))]


@dataclass(frozen=True)
class BySegment(Access):
    """An output reads its own segment alone. Each row has segments of its own, whatever their ids."""

    name: str  # of the input that tells them

    def labels(self, signature: Signature, values: Tensors) -> list[Labels]:
        """Positions, the edges between them, and what there is one of for each segment."""
        leaf, sizes = signature.leaves[self.name], signature.sizes(values)
        assert isinstance(leaf.domain, Segments)
        axis, groups = leaf.domain.axis(leaf), leaf.axes.indexes
        ids = leaf.domain.ids(leaf, values[self.name], sizes[axis])
        labels = [Labels((axis,), ids[0])]
        if BATCH in sizes and not groups and (len(ids) > 1 or BATCH in leaf.axes):
            counts = ids.amax(1) + 1
            labels = [Labels((BATCH, axis), ids + (counts.cumsum(0) - counts)[:, None])]
        elif len(ids) > 1:
            labels = [Labels((BATCH, axis), ids)]
        if groups:
            labels.append(Labels((groups,), torch.arange(sizes[groups])))
        for edges, nodes in signature.edge_axes.items():
            if nodes == axis and len(ids) == 1:
                labels.append(Labels((edges,), ids[0, signature.ends(values, edges)[0].cpu()]))
        return labels


@dataclass(frozen=True)
class ByPadding(Access):
    """No output reads what lies at the padding."""

    axis: str
    side: Side
    pooled = REAL

    def labels(self, signature: Signature, values: Tensors) -> list[Labels]:
        if self.axis not in signature.real_positions(values):  # only a token tells the padding
            return []
        padding = (~signature.real_positions(values)[self.axis]).long().cpu()
        return [Labels((BATCH, self.axis), padding) if len(padding) > 1 else Labels((self.axis,), padding[0])]


@dataclass(frozen=True)
class ByName(Access):
    """No output reads these inputs or parameters at all."""

    inputs: tuple[str, ...]
    parameters: tuple[str, ...]
    pooled = 0

    def labels(self, signature: Signature, values: Tensors) -> list[Labels]:
        return []

    def input_labels(self, signature: Signature, values: Tensors) -> dict[str, list[Tensor]]:
        return {name: [torch.tensor(1)] for name in self.inputs}


def _require_same_shape(first: Tensor, second: Tensor) -> None:
    if first.shape != second.shape:
        raise CompnetsError(
            f"the output has the wrong shape: two inputs of one shape gave {list(first.shape)} and "
            f"{list(second.shape)}, so outputs cannot be matched with input positions"
        )
