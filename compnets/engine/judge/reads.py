"""What an output may read, stated as data. The search and the prover both work from this statement.

Input elements get whole numbers as labels: their position, their row, their segment. An output element with
the label p may read the labels from p - before to p + after, and every input that has no label.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import reduce

import torch
from torch import Tensor

from compnets._support.errors import CompnetsError
from compnets.engine.judge.cases import Case, Model
from compnets.engine.sandbox.sandbox import Inapplicable
from compnets.subjects.axes import Axes
from compnets.subjects.domains import Constant, Leaf, Padding
from compnets.subjects.leaves import Tensors
from compnets.subjects.signature import Signature

UNBOUNDED = 2**30


@dataclass(frozen=True)
class Labels:
    """Labels for every tensor that has these axes."""

    axes: tuple[str, ...]
    values: Tensor


Labelling = Callable[[Signature, Tensors], list[Labels]]


def undrawn_data(signature: Signature) -> list[Leaf]:
    """Inputs with a value at each position that a search keeps, since they may have rules of their own. A
    mask of missing readings is one, and it can be read too early like any other input."""
    kept = [leaf for leaf, _ in signature.of_kind(Constant)]
    return [leaf for leaf in kept if len(leaf.axes.dims(leaf.along)) == 1 and leaf.along in leaf.axes.named]


def by_position(axis: str) -> Labelling:
    return lambda signature, values: [Labels((axis,), torch.arange(signature.sizes(values)[axis]))]


@dataclass(frozen=True)
class Reads:
    labels: Labelling
    before: int = 0
    after: int = 0
    pooled: int | None = None  # the label of outputs without those axes; without one, they may read all
    # For an output that is not aligned with the inputs: the label of each of so many positions.
    last_reads: Mapping[str, Callable[[int], Tensor]] = field(default_factory=dict)

    def input_labels(self, signature: Signature, values: Tensors) -> dict[str, Tensor]:
        """For each input that holds data, labels that broadcast to it. The others give the structure."""
        free = [name for name, leaf in signature.leaves.items() if leaf.domain.free]
        return self._labelled(signature, values, [*free, *(leaf.name for leaf in undrawn_data(signature))])

    def allowed(
        self, signature: Signature, values: Tensors, name: str, axes: Axes, shape: torch.Size
    ) -> tuple[Tensor, Tensor] | None:
        """The lowest and highest label that each element of an output may read. None for all labels."""
        placed = []
        for labels in self.labels(signature, values):
            own = labels.values
            if name in self.last_reads:
                own = self.last_reads[name](shape[axes.dims(labels.axes[-1])[0]])
            placed += axes.spread(own, labels.axes)
        if not placed and self.pooled is None:
            return None
        placed = placed or [torch.tensor(self.pooled)]
        low, high = reduce(torch.minimum, placed) - self.before, reduce(torch.maximum, placed) + self.after
        if any(size not in (1, wanted) for size, wanted in zip(high.shape, shape, strict=False)):
            raise Inapplicable("the output was cropped")
        # Nobody uses an output at padding, and a row that is masked throughout attends to everything.
        for axis, real in signature.real_positions(values).items():
            for flags in signature.spread_rows(axes, real.cpu(), axis):
                if axis not in axes.strided and flags.shape[axes.dims(axis)[0]] in (
                    1,
                    shape[axes.dims(axis)[0]],
                ):
                    low, high = low.where(flags, -UNBOUNDED), high.where(flags, UNBOUNDED)
        return low, high

    def changed(self, signature: Signature, case: Case, kept: Callable[[Tensor], Tensor]) -> Tensors:
        """`case.x` where `kept` is true of the labels, and `case.other` elsewhere."""
        masks = {leaf.name: (leaf, mask) for leaf, mask in signature.of_kind(Padding)}
        labels = self.input_labels(signature, case.x) | self._labelled(signature, case.x, list(masks))
        changed = dict(case.x)
        for name, own in labels.items():
            mixed = torch.where(kept(own).to(case.x[name].device), case.x[name], case.other[name])
            if name not in masks or masks[name][1].is_valid(masks[name][0], mixed):
                changed[name] = mixed.contiguous()
        return changed

    def sides(self, model: Model, case: Case) -> tuple[Tensors, Tensors]:
        """Change the inputs on one side of a label. What may read only the other side must stay."""
        signature = model.signature
        values = torch.cat([each.values.flatten() for each in self.labels(signature, case.x)])
        lowest, highest = int(values.min()), int(values.max())
        if lowest == highest:
            raise Inapplicable("all inputs have one label")
        border = lowest + 1 + (case.cut - 1) % (highest - lowest)
        plain = model(case.x)
        ranges = {n: self.allowed(signature, case.x, n, model.outputs[n], y.shape) for n, y in plain.items()}
        left = {name: plain[name] for name, allowed in ranges.items() if allowed}
        right, compared = dict(left), False
        halves = [lambda label: label < border] + [lambda label: label >= border] * (self.before < UNBOUNDED)
        for kept in halves:
            changed = model(self.changed(signature, case, kept))
            for name, (low, high) in ((n, allowed) for n, allowed in ranges.items() if allowed):
                _require_same_shape(left[name], changed[name])
                # An output at padding has every label in its range, so one of the two ends is not kept.
                fixed = kept(low) & kept(high)
                right[name] = torch.where(fixed.to(left[name].device), changed[name], right[name])
                compared |= bool(fixed.any())
        if not compared:
            raise Inapplicable("every output may read the changed inputs")
        return left, right

    def _labelled(self, signature: Signature, values: Tensors, names: list[str]) -> dict[str, Tensor]:
        labelled = {}
        for labels in self.labels(signature, values):
            for name in names:
                placed = signature.axes[name].spread(labels.values, labels.axes)
                # An entry for a pair of positions belongs to the later one, if reading back is free.
                if len(placed) == 1 or (placed and self.before == UNBOUNDED):
                    labelled[name] = reduce(torch.maximum, placed)
        return labelled


def _require_same_shape(first: Tensor, second: Tensor) -> None:
    if first.shape != second.shape:
        raise CompnetsError(
            f"the output has the wrong shape: two inputs of one shape gave {list(first.shape)} and "
            f"{list(second.shape)}, so outputs cannot be matched with input positions"
        )
