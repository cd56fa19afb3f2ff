"""Making a failing case small, by editing its tensors.

Shrinking the seed or the length of a draw would redraw every value, and lose the rare token or the
tie that made it fail.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from compnets._support.errors import CompnetsError
from compnets.engine.judge.cases import Case, Trial
from compnets.engine.judge.clause import Clause
from compnets.engine.judge.judge import Judge
from compnets.engine.judge.judgement import Judgement
from compnets.engine.probe.profile import Profile
from compnets.engine.sandbox.weights import Weights
from compnets.engine.search.plan import Plan
from compnets.engine.search.shapes import SMALL_BATCH, Shapes
from compnets.subjects.domains import Leaf, Real, Tokens
from compnets.subjects.graphs import Edges, edge_axis
from compnets.subjects.structure import Padding

# In estimated seconds, as the search is. Size matters more than plain values, so it gets more.
LEAST_ALLOWANCE, TRIALS_ALLOWED = 0.5, 8
SIZE_SHARE, FRESH_SHARE, VALUES_SHARE = 3.0, 0.5, 0.5
MOST_SPANS = 8  # of one size that are all tried


class Shrinker:
    def __init__(self, profile: Profile, clause: Clause, shapes: Shapes, judge: Judge, plan: Plan) -> None:
        self._profile, self._signature = profile, profile.signature
        self._clause, self._shapes, self._judge, self._plan = clause, shapes, judge, plan
        self._steps: list[Trial] = []
        self._budget = 0.0

    def __call__(self, trial: Trial, judgement: Judgement) -> tuple[Trial, Judgement]:
        shapes, self._steps = self._shapes, [trial]
        shapes.extend(shapes.measure(trial.case)[1])
        allowance = max(LEAST_ALLOWANCE, TRIALS_ALLOWED * shapes.seconds(*shapes.measure(trial.case)))
        self._budget = SIZE_SHARE * allowance
        self._shrink_size()
        self._budget = FRESH_SHARE * allowance
        setting: dict[str, Any] = {"half": trial.half, "gates": trial.weights.gates}
        fresh = self._plan.smaller_than(*shapes.measure(self._case), trial.mode)
        if any(
            self._accept(replace(shapes.trial(replace(draw, **setting)), warm_up=trial.warm_up))
            for draw in fresh
        ):
            self._budget += FRESH_SHARE * allowance
            self._shrink_size()
        self._budget = VALUES_SHARE * allowance
        self._simplify_setting()
        if not (shapes.is_given or self._clause.scope.generic):
            self._simplify_values()
        for step in reversed(self._steps[1:]):
            if (confirmed := self._judge(step)).status == "violated":
                return step, confirmed
        return trial, judgement

    @property
    def _case(self) -> Case:
        return self._steps[-1].case

    def _accept(self, trial: Trial) -> bool:
        if self._budget <= 0 or not self._is_usable(trial.case):
            return False
        seconds = self._shapes.seconds(*self._shapes.measure(trial.case))
        self._budget -= seconds
        try:
            violated = self._judge(trial, hasty=True).status == "violated"
        except CompnetsError:
            return False
        if violated:
            self._steps.append(trial)
            self._budget -= seconds
        return violated

    def _accept_case(self, case: Case) -> bool:
        return self._accept(replace(self._steps[-1], case=case))

    def _is_usable(self, case: Case) -> bool:
        shapes, signature = self._shapes, self._signature
        batch, length = shapes.measure(case)
        if batch < self._clause.scope.least_batch or case.cut not in shapes.cuts_of_example(length):
            return False
        masks_hold = self._masks_hold(case) or not self._masks_hold(self._steps[0].case)
        if shapes.is_given:
            return masks_hold
        counts = (shapes.axis, shapes.batch_axis, *signature.edge_axes)
        others = [(axis, size) for axis, size in signature.sizes(case.x).items() if axis not in counts]
        fits = batch in shapes.batches and all(size in self._profile.sizes[axis] for axis, size in others)
        return fits and masks_hold

    def _masks_hold(self, case: Case) -> bool:
        """A case that a proof suggested may be padded on another side than the example is."""
        masks = self._signature.of_kind(Padding)
        return all(mask.is_valid(leaf, x[leaf.name]) for leaf, mask in masks for x in (case.x, case.other))

    # Size

    def _shrink_size(self) -> None:
        while any(map(self._accept_case, self._smaller())):
            pass

    def _smaller(self) -> Iterator[Case]:
        shapes, signature = self._shapes, self._signature
        sizes = signature.sizes(self._case.x)
        if shapes.batch_axis and not signature.loose_offsets:
            yield from self._deletions(shapes.batch_axis, 0, sizes[shapes.batch_axis])
        if shapes.is_given:  # a row of an example is an example, but a part of a row may break its rules
            return
        if shapes.axis:
            yield from self._shorter(shapes.axis, sizes[shapes.axis])
        for axis, size in sizes.items():
            if axis not in (shapes.axis, shapes.batch_axis) and len(self._profile.sizes[axis]) > 1:
                if size > self._profile.sizes[axis][0]:
                    yield self._keeping(axis, torch.arange(self._profile.sizes[axis][0]))
                yield from self._deletions(axis, 0, size)
        batch, length = shapes.measure(self._case)
        if shapes.axis and shapes.batch_axis and shapes.batch_axis not in signature.group_axes:
            for size in range(1, min(batch, length, SMALL_BATCH + 1)):  # for faults that need them equal
                rows = self._keeping(shapes.batch_axis, torch.arange(size))
                yield self._keeping(shapes.axis, torch.arange(size), min(rows.cut, size - 1), rows)

    def _shorter(self, axis: str, length: int) -> Iterator[Case]:
        cut = self._case.cut
        for shorter in self._shorter_lengths(length):
            # Keep the start, with the same cut or a new one; or keep what lies round the cut.
            for new_cut in dict.fromkeys((min(cut, shorter - 1), shorter - 1, 1, shorter // 2)):
                yield self._keeping(axis, torch.arange(shorter), new_cut)
            start = min(max(cut - shorter + 1, 0), length - shorter)
            if start:
                yield self._keeping(axis, torch.arange(start, start + shorter), cut - start)
        yield from self._deletions(axis, cut, length)
        yield from self._deletions(axis, 0, min(cut, length))

    def _shorter_lengths(self, length: int) -> list[int]:
        """The shortest, just past each power of two, then a bisection towards the present length."""
        lengths = self._shapes.lengths
        index = lengths.index(length) if length in lengths else len(lengths)
        near = {lengths[index - (index >> shift)] for shift in range(index.bit_length())}
        past_blocks = {n for n in lengths[:index] if (n - 1).bit_count() == 1}
        return sorted(n for n in near | past_blocks if n < length)

    def _deletions(self, axis: str, first: int, last: int) -> Iterator[Case]:
        case = self._case
        positions = torch.arange(self._signature.sizes(case.x)[axis])
        for start, stop in _spans(first, last):
            kept = positions[(positions < start) | (positions >= stop)]
            if len(kept) or axis in self._signature.edge_axes:
                before_cut = axis == self._shapes.axis and stop <= case.cut
                yield self._keeping(axis, kept, case.cut - (stop - start) * before_cut)

    def _keeping(self, axis: str, index: Tensor, cut: int | None = None, case: Case | None = None) -> Case:
        signature, case = self._signature, case or self._case
        if any(edges.undirected and edge_axis(leaf) == axis for leaf, edges in signature.of_kind(Edges)):
            pairs = [tuple(edge) for edge in signature.ends(case.x, axis)[:, index].T.tolist()]
            index = index[torch.tensor([edge[::-1] in pairs for edge in pairs], dtype=torch.bool)]
        x, other = (signature.rederive(signature.take(each, axis, index)) for each in (case.x, case.other))
        kept = replace(case, x=x, other=other, cut=max(case.cut if cut is None else cut, 1))
        longest_cut = max(self._shapes.measure(kept)[1] - 1, 1)  # deleting a graph deletes its nodes
        return replace(kept, cut=min(kept.cut, longest_cut))

    # Setting and values

    def _simplify_setting(self) -> None:
        if self._clause.scope.cut and self._case.cut > 1:
            self._accept_case(replace(self._case, cut=1))
        if self._steps[-1].warm_up:
            self._accept(replace(self._steps[-1], warm_up=0))
        if self._steps[-1].half:
            self._accept(replace(self._steps[-1], half=""))
        if self._steps[-1].weights.strength:
            self._accept(replace(self._steps[-1], weights=Weights()))
        if self._steps[-1].mode != self._clause.scope.modes[0]:
            self._accept(replace(self._steps[-1], mode=self._clause.scope.modes[0]))

    def _simplify_values(self) -> None:
        for leaf in self._signature.leaves.values():
            is_signed = isinstance(leaf.domain, Real) and leaf.domain.within is None
            if is_signed or (isinstance(leaf.domain, Tokens) and not leaf.domain.first):
                self._simplify(leaf)
            else:
                self._try_values(leaf.name, other=self._case.x[leaf.name])

    def _simplify(self, leaf: Leaf) -> None:
        """Make `x` zero and `other` equal to `x` wherever the failure allows, then make the rest small."""
        name, dims = leaf.name, leaf.axes.dims(self._shapes.axis)
        zeros = torch.zeros_like(self._case.x[name])
        spans = list(_spans(0, zeros.shape[dims[0]])) if dims else []
        if not self._try_values(name, x=zeros, other=zeros + 1):
            for span in spans:
                self._try_values(name, x=_overwritten(self._case.x[name], zeros, dims[0], *span))
        if not self._try_values(name, other=self._case.x[name]):
            for span in spans:
                self._try_values(
                    name, other=_overwritten(self._case.other[name], self._case.x[name], dims[0], *span)
                )
        x, other = self._case.x[name], self._case.other[name]
        if x.is_floating_point():
            self._try_values(
                name, x=x.round() + 0.0, other=other.round() + 0.0
            )  # adding zero clears its sign
        elif not x.is_complex():
            self._try_values(name, other=torch.where(other == x, x, (x == 0).to(x.dtype)))
            self._try_values(name, x=x.clamp(max=1))

    def _try_values(self, name: str, x: Tensor | None = None, other: Tensor | None = None) -> bool:
        case = self._case
        x, other = case.x[name] if x is None else x, case.other[name] if other is None else other
        if _same(x, case.x[name]) and _same(other, case.other[name]):
            return True
        return self._accept_case(replace(case, x=case.x | {name: x}, other=case.other | {name: other}))


def _same(first: Tensor, second: Tensor) -> bool:
    return bool(((first == second) | (first.isnan() & second.isnan())).all())


def _spans(start: int, stop: int) -> Iterator[tuple[int, int]]:
    """The whole range, its halves, quarters and so on: all of a size while they are few, then the ends."""
    size = stop - start
    while size > 0:
        starts = list(range(start, stop, size))
        for first in reversed(starts) if len(starts) <= MOST_SPANS else (stop - size, start):
            yield first, min(first + size, stop)
        size = 0 if size == 1 else (size + 1) // 2


def _overwritten(old: Tensor, source: Tensor, dim: int, start: int, stop: int) -> Tensor:
    return old.slice_scatter(source.narrow(dim, start, stop - start), dim, start, stop)
