"""Padding a case along one axis, and comparing outputs at the real positions."""

from dataclasses import replace
from typing import get_args

import torch
from torch import Tensor

from compnets._support.errors import CompnetsError
from compnets.engine.law import Case, Model, Profile, Tensors
from compnets.subjects.axes import BATCH, TIME, names_under
from compnets.subjects.domains import IGNORED_LABEL, Leaf, Real, Tokens
from compnets.subjects.graphs import Indices
from compnets.subjects.structure import Lengths, Padding, Positions, Side

_MANNERS = {"right": "padded on the right", "left": "padded on the left", "any": "with holes"}


def padders(profile: Profile, side: Side | None, mask: str | None) -> list["Padder"]:
    """For each axis that the model can be told is padded, one for each way of padding it."""
    signature = profile.signature
    named = (
        names_under(mask, list(signature.leaves), "input:")
        if mask and not profile.subject.inputs
        else signature.leaves
    )
    axes = [each.axis(leaf) for leaf, each in signature.of_kind(Padding) if leaf.name in named]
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
    own = {mask.axis(leaf): mask.side for leaf, mask in reversed(signature.of_kind(Padding))}
    sides = {axis: side or own.get(axis, "right") for axis in axes}
    return [
        Padder(profile, axis, each)
        for axis, one in sides.items()
        for each in (get_args(Side) if one == "any" else [one])
    ]


class Padder:
    """Row 0 has `cut` real positions, and the other rows have as many or fewer."""

    def __init__(self, profile: Profile, axis: str, side: Side) -> None:
        profile.require_axis(axis)
        signature = profile.signature
        self._signature, self._pad, self._lengths = signature, profile.subject.pad, profile.sizes[axis]
        self.axis, self.side, self.manner = axis, side, _MANNERS[side]
        self.masks = [(leaf, mask) for leaf, mask in signature.of_kind(Padding) if mask.axis(leaf) == axis]
        self._has_lengths = any(isinstance(mask, Lengths) for _, mask in self.masks)
        if self._has_lengths and side != "right":
            raise CompnetsError("lengths can only tell of padding on the right")
        if any(leaf.axes.indexes == axis for leaf, _ in signature.of_kind(Indices)):
            raise CompnetsError(
                f"padding-invariant does not apply: an input points into {axis}, and so into its padding"
            )
        # Which strided outputs are real is known only when all rows are equally long.
        self.is_ragged = not any(axis in axes.strided for axes in profile.outputs.values())
        if side == "any" and not self.is_ragged:
            raise CompnetsError(f"holes in the padding need one output for each position along {axis}")

    def detail(self, case: Case) -> str:
        return f"the rows' real lengths are {self._real_lengths(case)[:12].tolist()}, {self.manner}"

    def padded(self, case: Case) -> Case:
        """`x` has zeros or the padding token at the padding, and `other` has anything there."""
        signature, real = self._signature, self._real(case)
        x, other = dict(case.x), dict(case.x)
        for leaf in signature.leaves.values():
            if not (placed := signature.spread_rows(leaf.axes, real, self.axis)):
                continue
            if leaf.domain.free:
                x[leaf.name], other[leaf.name] = self._filled(leaf, case, placed[-1])
            elif isinstance(leaf.domain, Positions) and self.side != "right":
                counted = (placed[-1].cumsum(leaf.axes.dims(self.axis)[-1]) - 1).clamp(
                    min=0
                ) + leaf.domain.first
                x[leaf.name] = other[leaf.name] = counted.expand_as(x[leaf.name]).to(x[leaf.name].dtype)
        for leaf, mask in self.masks:
            x[leaf.name] = other[leaf.name] = mask.encode(leaf, real, signature.sizes(case.x))
        x, other = signature.refilled(x, other, {self.axis: real}, case.seed)
        return replace(case, x=x, other=other)

    def amount(self, model: Model, case: Case) -> tuple[Tensors, Tensors]:
        long, short = model(case.x), model(self._unpadded(case))
        return self._at_real(model, case, long, short), self._at_real(model, case, short, long)

    def content(self, model: Model, case: Case) -> tuple[Tensors, Tensors]:
        plain, filled = model(case.x), model(case.other)
        short = plain if self.is_ragged else model(self._unpadded(case))
        return self._at_real(model, case, plain, short), self._at_real(model, case, filled, short)

    def _real_lengths(self, case: Case) -> Tensor:
        choices = range(case.cut, self._lengths[0] - 1, -self._lengths.step) or [case.cut]
        has_rows = self.is_ragged and all(BATCH in leaf.axes for leaf, _ in self.masks)
        # Steps of one and of two, so that both odd and even lengths occur.
        picks = [
            row * 3 // 2 % len(choices) * has_rows
            for row in range(self._signature.sizes(case.x).get(BATCH, 1))
        ]
        lengths = torch.tensor([choices[pick] for pick in picks])
        return lengths.sort(descending=True).values if self._has_lengths else lengths

    def _ranks(self, case: Case) -> Tensor:
        """For each position, how many others become real before it does as a row grows."""
        positions = torch.arange(self._signature.sizes(case.x)[self.axis])
        if self.side == "any":
            return torch.randperm(len(positions), generator=torch.Generator().manual_seed(case.seed))
        return positions.flip(0) if self.side == "left" else positions

    def _real(self, case: Case) -> Tensor:
        return self._ranks(case) < self._real_lengths(case)[:, None]

    def _filled(self, leaf: Leaf, case: Case, real: Tensor) -> tuple[Tensor, Tensor]:
        x, other = (
            leaf.axes.select(each[leaf.name], self.axis, self._ranks(case)) for each in (case.x, case.other)
        )
        domain, filler = leaf.domain, x
        if getattr(domain, "ignorable", False):
            labels = x.clamp(min=0).where(real, IGNORED_LABEL)
            return labels, labels
        if isinstance(domain, Tokens) and self._pad is not None and self._pad < domain.size:
            x, filler = x.where(x != self._pad, (self._pad + 1) % domain.size), torch.full_like(x, self._pad)
        elif (isinstance(domain, Tokens) and not domain.first) or (
            isinstance(domain, Real) and domain.within is None
        ):
            filler = torch.zeros_like(x)
        return x.where(real, filler), x.where(real, other)

    def _unpadded(self, case: Case) -> Tensors:
        return self._signature.take(case.x, self.axis, (self._ranks(case) < case.cut).nonzero()[:, 0])

    def _at_real(self, model: Model, case: Case, outputs: Tensors, beside: Tensors) -> Tensors:
        """Zero at the padding, and no longer than `beside`: a model may drop columns that are all padding."""
        found, ranks, real = dict(outputs), self._ranks(case), self._real(case)
        for name, y in outputs.items():
            axes = model.outputs[name]
            for dim in axes.dims(self.axis)[:1]:
                size, count = y.shape[dim], min(y.shape[dim], beside[name].shape[dim])
                kept = (ranks < count).nonzero()[:, 0]
                if size != len(ranks) or self.axis in axes.strided:
                    y = axes.select(
                        y, self.axis, torch.arange(count) + (size - count) * (self.side == "left")
                    )
                else:
                    y = axes.select(y, self.axis, kept)
                for flags in (
                    ()
                    if self.axis in axes.strided
                    else self._signature.spread_rows(axes, real[:, kept], self.axis)
                ):
                    y = y.masked_fill(~flags.to(y.device), 0)
                found[name] = y
        return found
