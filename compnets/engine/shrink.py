"""Making a failing case small, by editing its tensors.

Shrinking the seed or the length of a draw would redraw every value, and lose the rare token or the
tie that made it fail.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from compnets._support.errors import CompnetsError
from compnets.engine.clause import Clause, Example, Trial
from compnets.engine.judge import Finding, Judge
from compnets.engine.plan import Plan
from compnets.engine.survey import Survey
from compnets.engine.weights import Weights


class Shrinker:
    def __init__(self, survey: Survey, clause: Clause, judge: Judge, plan: Plan) -> None:
        self._survey = survey
        self._clause = clause
        self._judge = judge
        self._plan = plan
        self._steps: list[Trial] = []
        self._budget = 0.0

    def __call__(self, trial: Trial, finding: Finding) -> tuple[Trial, Finding]:
        self._steps = [trial]
        # In estimated seconds, as the search is. Size matters more than plain values, so it gets more.
        allowance = max(0.5, 8 * self._survey.seconds(trial.example.batch, trial.example.length))
        self._budget = 3 * allowance
        self._shrink_size()
        self._budget = allowance / 2
        inputs = self._survey.bench.subject.inputs
        fresh = self._plan.smaller_than(self._example, trial.mode)
        if any(self._accept(replace(draw.trial(inputs), warm_up=trial.warm_up)) for draw in fresh):
            self._shrink_size()
        self._budget = allowance / 2
        self._simplify_setting()
        self._simplify_values()
        for step in reversed(self._steps[1:]):
            if (confirmed := self._judge(step)).status == "violated":
                return step, confirmed
        return trial, finding

    @property
    def _example(self) -> Example:
        return self._steps[-1].example

    def _accept(self, trial: Trial) -> bool:
        example = trial.example
        usable = example.batch >= self._clause.least_batch
        if (
            self._budget <= 0
            or not usable
            or example.cut not in self._clause.cuts(example.length, self._survey.lengths)
        ):
            return False
        self._budget -= self._survey.seconds(example.batch, example.length)
        try:
            violated = self._judge(trial, hasty=True).status == "violated"
        except CompnetsError:
            return False
        if violated:
            self._steps.append(trial)
            self._budget -= self._survey.seconds(example.batch, example.length)
        return violated

    def _accept_example(self, example: Example) -> bool:
        return self._accept(replace(self._steps[-1], example=example))

    def _shrink_size(self) -> None:
        while any(map(self._accept_example, self._smaller())):
            pass

    def _smaller(self) -> Iterator[Example]:
        x, other, cut = self._example.x, self._example.other, self._example.cut
        batch, length = x.shape[:2]
        for start, stop in _spans(0, batch):
            yield Example(_without(x, 0, start, stop), _without(other, 0, start, stop), cut)
        for shorter in self._shorter_lengths(length):
            # Keep the start, with the same cut or a new one; or keep what lies round the cut.
            for new_cut in dict.fromkeys((min(cut, shorter - 1), shorter - 1, 1, shorter // 2)):
                yield Example(x[:, :shorter], other[:, :shorter], max(new_cut, 1))
            start = min(max(cut - shorter + 1, 0), length - shorter)
            if start:
                yield Example(x[:, start : start + shorter], other[:, start : start + shorter], cut - start)
        for start, stop in (*_spans(cut, length), *_spans(0, cut)):
            new_cut = max(cut - (stop - start) if stop <= cut else cut, 1)
            yield Example(_without(x, 1, start, stop), _without(other, 1, start, stop), new_cut)
        if batch > 1:  # for faults that need the two axes equally long
            for size in range(1, min(batch, length, 9)):
                yield Example(x[:size, :size], other[:size, :size], max(min(cut, size - 1), 1))

    def _shorter_lengths(self, length: int) -> list[int]:
        """The shortest, just past each power of two, then a bisection towards the present length."""
        lengths = self._plan.lengths
        index = lengths.index(length) if length in lengths else len(lengths)
        near = {lengths[index - (index >> shift)] for shift in range(index.bit_length())}
        return sorted(near | {n for n in lengths[:index] if (n - 1).bit_count() == 1})

    def _simplify_setting(self) -> None:
        if self._clause.uses_cut and self._example.cut > 1:
            self._accept_example(replace(self._example, cut=1))
        if self._steps[-1].warm_up:
            self._accept(replace(self._steps[-1], warm_up=0))
        if self._steps[-1].weights.strength:
            self._accept(replace(self._steps[-1], weights=Weights()))
        if self._steps[-1].mode != self._clause.modes[0]:
            self._accept(replace(self._steps[-1], mode=self._clause.modes[0]))

    def _simplify_values(self) -> None:
        """Make `x` zero and `other` equal to `x` wherever the failure allows, then make the rest small."""
        x = self._example.x
        spans = list(_spans(0, x.shape[1]))
        if not self._accept_example(replace(self._example, x=torch.zeros_like(x), other=torch.ones_like(x))):
            for start, stop in spans:
                self._fill("x", start, stop, torch.zeros_like(x))
        for start, stop in spans:
            self._fill("other", start, stop, self._example.x)
        now = self._example
        if x.is_floating_point():
            self._accept_example(replace(now, x=now.x.round() + 0.0, other=now.other.round() + 0.0))
        else:
            self._fill("other", 0, now.length, torch.where(now.other == now.x, now.x, (now.x == 0).long()))
            self._fill("x", 0, now.length, now.x.clamp(max=1))

    def _fill(self, which: str, start: int, stop: int, source: Tensor) -> None:
        old: Tensor = getattr(self._example, which)
        new = torch.cat([old[:, :start], source[:, start:stop], old[:, stop:]], dim=1)
        if not torch.equal(new, old):
            self._accept_example(
                replace(self._example, x=new) if which == "x" else replace(self._example, other=new)
            )


def _spans(start: int, stop: int) -> Iterator[tuple[int, int]]:
    """The whole range, its halves, quarters and so on: all of each size up to eight, then both ends."""
    size = stop - start
    while size > 0:
        starts = list(range(start, stop, size))
        for first in reversed(starts) if len(starts) <= 8 else (stop - size, start):
            yield first, min(first + size, stop)
        size = 0 if size == 1 else (size + 1) // 2


def _without(tensor: Tensor, axis: int, start: int, stop: int) -> Tensor:
    return torch.cat(
        [tensor.narrow(axis, 0, start), tensor.narrow(axis, stop, tensor.shape[axis] - stop)], axis
    )
