"""The two sides of each clause: the part of the single model's result that a rank stands for, and the rank's.

Every rank is compared, so replicas that disagree with one another cannot all agree with the single model.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from compnets._support.errors import CompnetsError
from compnets.engine.judge.cases import VARIANT
from compnets.engine.judge.comparison import HUGE
from compnets.engine.judge.gradient import GRADIENTS
from compnets.engine.law import Case, Model, Tensors
from compnets.engine.sandbox.calling import as_real
from compnets.laws.shipping.counterparts import KERNEL_FLOOR
from compnets.laws.shipping.parallel.holdings import Holdings
from compnets.laws.shipping.parallel.runs import AFTER, UPDATE, Runs, Single
from compnets.laws.shipping.parallel.windows import window_of
from compnets.laws.shipping.parallel.work import Stepped, Task

LAST_PLACES = 2  # an update is the difference of two weights, so it is no finer than their last digits
UNSURE = "the update of weights whose gradient is little more than rounding, which an optimiser may amplify"

View = Callable[[Tensor], Tensor]  # from one of the single model's tensors to what a rank has of it
Compared = dict[str, tuple[View, Tensor]]  # each view beside the rank's tensor


class Sides:
    def __init__(self, runs: Runs, task: Task, compare: Callable[[Single, Case, int, Any], Compared]) -> None:
        self._runs, self._task, self._compare = runs, task, compare
        self._views: dict[str, View] = {}

    def __call__(self, model: Model, case: Case) -> tuple[Tensors, Tensors]:
        single = self._runs.single(self._task, model, case)
        # A call that draws nothing. By it the judge sees whether the single model drew what we cannot freeze.
        model(case.x, lambda values: {})
        self._views, right = {}, {}
        for rank, answer in enumerate(self._runs.on_ranks(single.order, case.x)):
            model.elements[str(rank)] = f"rank {rank}"
            for name, (view, found) in self._compare(single, case, rank, answer).items():
                key = f"{name}{VARIANT}{rank}"
                # NaN on a rank alone is a difference like any other.
                self._views[key], right[key] = view, found.nan_to_num(HUGE, HUGE, -torch.inf)
        return self._seen(single), right

    def left(self, model: Model, case: Case) -> Tensors:
        """To measure rounding, the judge runs the single model again on the case that it last compared."""
        return self._seen(self._runs.single(self._task, model, case))

    def _seen(self, single: Single) -> Tensors:
        return {key: view(single.found[key.partition(VARIANT)[0]]) for key, view in self._views.items()}


class Comparisons:
    def __init__(self, runs: Runs, holdings: list[Holdings], floor: float) -> None:
        self._runs, self._holdings, self._floor = runs, holdings, floor
        sizes = [as_real(each).numel() for each in runs.profile.sandbox.initial.values()]
        self._ends = torch.tensor(list(accumulate(sizes)))  # of the parameters, in the single model's row

    def outputs(self, single: Single, case: Case, rank: int, found: Tensors, when: str = "") -> Compared:
        runs, compared = self._runs, dict[str, tuple[View, Tensor]]()
        sizes = runs.profile.signature.sizes(case.x)
        names = [name for name in runs.outputs if when + name in single.found]
        ones = {name: torch.ones_like(single.found[when + name]) for name in names}
        real = runs.at_real(case.x, ones)
        for name in real:
            if name not in found:
                raise CompnetsError(f"rank {rank} returns {', '.join(found)}, and not {name}")
            y, shares = found[name], runs.shares(rank, sizes, name)
            if window := window_of(y.shape, real[name].shape, shares, runs.places(rank)):
                compared[when + name] = (
                    partial(_part, window.slices),
                    y.masked_fill(real[name][window.slices] == 0, 0),
                )
            else:
                compared[when + name] = partial(_part, ()), y
        return compared

    def outputs_in_step(self, single: Single, case: Case, rank: int, stepped: Stepped) -> Compared:
        return self.outputs(single, case, rank, stepped.first)

    def gradients(self, single: Single, case: Case, rank: int, stepped: Stepped) -> Compared:
        held = self._holdings[rank]
        is_seen = self._is_seen(single, rank, stepped)
        view, own = partial(_where, held.index, is_seen), _where(held.known, is_seen, stepped.gradients)
        return {GRADIENTS: (view, self._tolerated(held, view(single.found[GRADIENTS]), own))}

    def weights(self, single: Single, case: Case, rank: int, stepped: Stepped) -> Compared:
        """The next forward shows a stale copy, an unshared buffer, and a weight that could not be paired."""
        assert single.before is not None
        held = self._holdings[rank]
        before, ours = single.before[held.index], single.found[UPDATE][held.index]
        update = stepped.weights[held.known] - before
        is_sure = torch.ones_like(update, dtype=torch.bool)
        # Adam turns the sign of a gradient that is all rounding into a full step.
        if self._runs.parallel.step:
            gradient = single.found[GRADIENTS][held.index]
            is_rough = (stepped.gradients[held.known] - gradient).abs() > self._floor * gradient.abs()
            is_sure = ~(is_rough & self._is_seen(single, rank, stepped))
        finest = LAST_PLACES * torch.finfo(self._runs.profile.sandbox.dtype).eps * (before.abs() + ours.abs())
        update = torch.where((update - ours).abs() <= finest, ours, update)
        if not torch.equal(update[~is_sure], ours[~is_sure]):
            self._runs.profile.leave_out(UNSURE)
        update = self._tolerated(held, ours.where(is_sure, 0), update.where(is_sure, 0))
        compared = partial(_where, held.index, is_sure), update
        return {UPDATE: compared, **self.outputs(single, case, rank, stepped.outputs, AFTER)}

    def _tolerated(self, held: Holdings, single: Tensor, own: Tensor) -> Tensor:
        """A tolerance is a share of each parameter's norm, since most entries are far smaller than that."""
        if self._floor <= KERNEL_FLOOR:
            return own
        owners = torch.bucketize(held.index, self._ends, right=True)
        gaps, sizes = (owners.bincount(each.double().square()) for each in (own - single, single))
        # A gradient that is zero but for rounding is small only beside the others.
        sizes = sizes.maximum(owners.bincount() * single.double().square().mean())
        return single.where((gaps <= self._floor**2 * sizes)[owners], own)

    def _is_seen(self, single: Single, rank: int, stepped: Stepped) -> Tensor:
        assert single.is_seen is not None
        held = self._holdings[rank]
        return single.is_seen[held.index] & stepped.is_seen[held.known]


def replicas(runs: Runs, holdings: list[Holdings], model: Model, case: Case) -> tuple[Tensors, Tensors]:
    """With real random numbers. Each weight is compared with that of the first rank that holds it."""
    single = runs.single("step", model, case)
    answers = runs.on_ranks(replace(single.order, freezes=False), case.x)
    assert single.before is not None
    first = torch.zeros_like(single.before)
    updates = [
        each.weights[held.known] - single.before[held.index]
        for held, each in zip(holdings, answers, strict=True)
    ]
    for held, update in zip(holdings[::-1], updates[::-1], strict=True):
        first[held.index] = update
    left, right = {}, {}
    for rank, (held, update) in enumerate(zip(holdings, updates, strict=True)):
        model.elements[str(rank)] = f"rank {rank}"
        left[f"{UPDATE}{VARIANT}{rank}"], right[f"{UPDATE}{VARIANT}{rank}"] = first[held.index], update
    return left, right


def _part(slices: tuple[slice, ...], whole: Tensor) -> Tensor:
    return whole[slices]


def _where(index: Tensor, flags: Tensor, row: Tensor) -> Tensor:
    return row[index].where(flags, 0)
