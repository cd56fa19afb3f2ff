"""Padding a case along one axis, and comparing outputs at the real positions."""

from dataclasses import replace

import torch
from torch import Tensor

from compnets._support.errors import CompnetsError
from compnets.engine.judge.reads import UNBOUNDED, Labels, Reads
from compnets.engine.law import (
    Case,
    Model,
    Profile,
    Tensors,
)
from compnets.engine.probe.masks import masked_call
from compnets.subjects.axes import BATCH, TIME, Axes
from compnets.subjects.domains import IGNORED_LABEL, Leaf, Lengths, Padding, Positions, Real, Side, Tokens
from compnets.subjects.graphs import Indices
from compnets.subjects.inputs import MASK
from compnets.subjects.signature import Signature

REAL, PADDING = 0, 1  # the labels of what an output may read


def padders(profile: Profile, side: Side | None, mask: str | None) -> list["Padder"]:
    """One for each axis that the model can be told is padded."""
    signature, sandbox = profile.signature, profile.sandbox
    if profile.subject.inputs and (call := masked_call(sandbox)):
        sandbox.caller.masked, mask = call, None
        signature = signature.with_leaf(Leaf(MASK, Axes((BATCH, TIME)), torch.ones(1, 1).bool(), Padding()))
    axes = [each.axis(leaf) for leaf, each in signature.of_kind(Padding) if mask in (None, leaf.name)]
    if not axes and profile.subject.pad is not None:
        axes = [leaf.along for leaf, _ in signature.of_kind(Tokens)][:1] or [TIME]
    if not axes:
        shorthand = "Its forward takes no mask or lengths, so give --pad TOKEN, or Subject(..., masked=...)"
        example = (
            'Put its mask or lengths in the example and use PaddingInvariant(mask="NAME"), or give pad=TOKEN'
        )
        remedy = shorthand if profile.subject.inputs else example
        raise CompnetsError(
            f"padding-invariant does not apply: it must tell the model what is padding. {remedy}"
        )
    return [Padder(profile, signature, axis, side) for axis in dict.fromkeys(axes)]


class Padder:
    """Row 0 has `cut` real positions, and the other rows have as many or fewer."""

    def __init__(self, profile: Profile, signature: Signature, axis: str, side: Side | None) -> None:
        profile.require_axis(axis)
        self._signature, self.axis, self._pad = signature, axis, profile.subject.pad
        self._lengths = profile.sizes[axis]
        self.masks = [(leaf, mask) for leaf, mask in signature.of_kind(Padding) if mask.axis(leaf) == axis]
        self.side: Side = side or next((mask.side for _, mask in self.masks), "right")
        self.other_side = "left" if self.side == "right" else "right"
        self._has_lengths = any(isinstance(mask, Lengths) for _, mask in self.masks)
        if self._has_lengths and self.side == "left":
            raise CompnetsError("lengths can only tell of padding on the right")
        if any(leaf.axes.indexes == axis for leaf, _ in signature.of_kind(Indices)):
            raise CompnetsError(
                f"padding-invariant does not apply: an input points into {axis}, and so into its padding"
            )
        # Which strided outputs are real is known only when all rows are equally long.
        self._ragged = not any(axis in axes.strided for axes in profile.outputs.values())
        self.reads = Reads(self._labels, before=UNBOUNDED, pooled=REAL) if self._ragged else None

    def detail(self, case: Case) -> str:
        return (
            f"the rows' real lengths are {self._real_lengths(case)[:12].tolist()}, padded on the {self.side}"
        )

    def padded(self, case: Case) -> Case:
        """`x` has zeros or the padding token at the padding, and `other` has anything there."""
        signature, lengths = self._signature, self._real_lengths(case)
        sizes = self._sizes(case)
        real = self._on_side(torch.arange(sizes[self.axis]) < lengths[:, None], -1)
        x, other = dict(case.x), dict(case.x)
        for leaf in signature.leaves.values():
            for flags in signature.spread_rows(leaf.axes, real, self.axis)[-1:]:
                if leaf.domain.free:
                    x[leaf.name], other[leaf.name] = self._filled(leaf, case, flags)
                elif isinstance(leaf.domain, Positions) and self.side == "left":
                    counted = (flags.cumsum(leaf.axes.dims(self.axis)[-1]) - 1).clamp(
                        min=0
                    ) + leaf.domain.first
                    x[leaf.name] = other[leaf.name] = counted.expand_as(x[leaf.name]).to(x[leaf.name].dtype)
        for leaf, mask in self.masks:
            x[leaf.name] = other[leaf.name] = mask.encode(leaf, lengths, sizes, self.side)
        return replace(case, x=x, other=other)

    def amount(self, model: Model, case: Case) -> tuple[Tensors, Tensors]:
        long, short = model(case.x), model(self._unpadded(case))
        return self._at_real(model, case, long, short), self._at_real(model, case, short, long)

    def content(self, model: Model, case: Case) -> tuple[Tensors, Tensors]:
        plain, filled = model(case.x), model(case.other)
        short = plain if self._ragged else model(self._unpadded(case))
        return self._at_real(model, case, plain, short), self._at_real(model, case, filled, short)

    def _labels(self, signature: Signature, values: Tensors) -> list[Labels]:
        padding = (~self._signature.real_positions(values)[self.axis]).long().cpu()
        return [Labels((BATCH, self.axis), padding) if len(padding) > 1 else Labels((self.axis,), padding[0])]

    def _sizes(self, case: Case) -> dict[str, int]:
        drawn = {name: leaf for name, leaf in self._signature.leaves.items() if name in case.x}
        return replace(self._signature, leaves=drawn).sizes(case.x)

    def _real_lengths(self, case: Case) -> Tensor:
        choices = range(case.cut, self._lengths[0] - 1, -self._lengths.step) or [case.cut]
        has_rows = self._ragged and all(BATCH in leaf.axes for leaf, _ in self.masks)
        # Steps of one and of two, so that both odd and even lengths occur.
        picks = [row * 3 // 2 % len(choices) * has_rows for row in range(self._sizes(case).get(BATCH, 1))]
        lengths = torch.tensor([choices[pick] for pick in picks])
        return lengths.sort(descending=True).values if self._has_lengths else lengths

    def _filled(self, leaf: Leaf, case: Case, real: Tensor) -> tuple[Tensor, Tensor]:
        dims = leaf.axes.dims(self.axis)
        x, other = (self._on_side(each[leaf.name], *dims) for each in (case.x, case.other))
        domain, filler = leaf.domain, x
        if getattr(domain, "ignorable", False):
            labels = x.clamp(min=0).where(real, IGNORED_LABEL)
            return labels, labels
        if isinstance(domain, Tokens) and self._pad is not None and self._pad < domain.size:
            x, filler = x.where(x != self._pad, (self._pad + 1) % domain.size), torch.full_like(x, self._pad)
        elif isinstance(domain, Tokens) or (isinstance(domain, Real) and domain.ceiling is None):
            filler = torch.zeros_like(x)
        return x.where(real, filler), x.where(real, other)

    def _on_side(self, value: Tensor, *dims: int) -> Tensor:
        """What was laid out for padding on the right, for the law's own side."""
        return value.flip(dims) if self.side == "left" else value

    def _window(self, size: int, count: int) -> Tensor:
        """The `count` positions that are furthest from the padding."""
        return torch.arange(size - count, size) if self.side == "left" else torch.arange(count)

    def _unpadded(self, case: Case) -> Tensors:
        return self._signature.take(case.x, self.axis, self._window(self._sizes(case)[self.axis], case.cut))

    def _at_real(self, model: Model, case: Case, outputs: Tensors, beside: Tensors) -> Tensors:
        """Zero at the padding, and no longer than `beside`: a model may drop columns that are all padding."""
        found = dict(outputs)
        for name, y in outputs.items():
            axes = model.outputs[name]
            for dim in axes.dims(self.axis)[:1]:
                count = min(y.shape[dim], beside[name].shape[dim])
                y = axes.select(y, self.axis, self._window(y.shape[dim], count))
                if self.axis not in axes.strided:
                    real = self._on_side(torch.arange(count) < self._real_lengths(case)[:, None], -1)
                    for flags in self._signature.spread_rows(axes, real, self.axis):
                        y = y.masked_fill(~flags.to(y.device), 0)
                found[name] = y
        return found
