"""Saying where a parallel model parts from the single one: the rank, and the submodule or the parameter."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from compnets._support.errors import USER_FAULTS
from compnets._support.wording import some_of
from compnets.engine.counterexample.locate import first_lasting
from compnets.engine.counterexample.recorder import Point, Recorder
from compnets.engine.judge.cases import VARIANT
from compnets.engine.judge.comparison import Pair
from compnets.engine.judge.gradient import GRADIENTS
from compnets.engine.judge.judge import MARGIN
from compnets.engine.law import Judgement, Tensors, Trial
from compnets.engine.sandbox.calling import as_real
from compnets.engine.sandbox.places import definition_of
from compnets.engine.sandbox.sandbox import Setting
from compnets.laws.shipping.parallel.holdings import Holdings, gathered
from compnets.laws.shipping.parallel.runs import UPDATE, Runs
from compnets.laws.shipping.parallel.windows import window_of
from compnets.laws.shipping.parallel.work import Order, without_dropout

CLOSE = 1e-3  # two tensors that are so near, as a share of their norm, are taken for the same in a message
_SAME_INPUT = (
    "Each rank got other data. If some share the work on one input, as in tensor parallelism, leave out "
    'split, or give them a dimension of their own, as in ranks=(2, 2), split="batch"'
)
_NOUNS = {GRADIENTS: "gradient", UPDATE: "update"}


@dataclass(frozen=True)
class _Parameter:
    """What one rank has of one of the model's parameters."""

    name: str
    index: Tensor
    single: Tensor
    own: Tensor

    @property
    def factor(self) -> float | None:
        """By which the rank's differs from the single model's, if that is all."""
        single, own = self.single.double(), self.own.double()
        factor = float(own @ single / (single @ single))
        return factor if _is_close(own, factor * single) else None


class Blame:
    def __init__(self, runs: Runs, holdings: list[Holdings], floor: float) -> None:
        self._runs, self._profile, self._holdings, self._floor = runs, runs.profile, holdings, floor

    def in_forward(self, trial: Trial, judgement: Judgement) -> Judgement:
        rank = int(str(judgement.output).partition(VARIANT)[2])
        message = f"the output of rank {rank} differs from the single model's"
        is_all_dealt = all(self._runs.parallel.split)
        if is_all_dealt and any(each.has_dtensors for each in self._holdings):
            message += f". {_SAME_INPUT}"
        judgement = replace(judgement, message=message)
        with suppress(*USER_FAULTS):
            sandbox = self._profile.sandbox
            sandbox.load(Setting(trial.weights, trial.mode))
            values, recorder = sandbox.prepare(trial.case.x), Recorder(dict(sandbox.module.named_modules()))
            sandbox.run(
                partial(recorder.run, sandbox.call), values, trial.case.seed, rewriter := without_dropout()
            )
            order = Order("inner", trial.weights, trial.mode, trial.case.seed, freezes=bool(rewriter.frozen))
            (tape,), tapes = recorder.tapes, self._runs.on_ranks(order, values)
            verdicts = {
                (point, call): self._differs(values, gathered(tape.seen[point][call]), tapes, point, call)
                for point, call in tape.order
            }
            if culprit := first_lasting(self._profile, verdicts, tape):
                return replace(judgement, place=culprit.place, fields={"before": culprit.before})
        return judgement

    def after_step(
        self, trial: Trial, judgement: Judgement, reference: str = "the single model's"
    ) -> Judgement:
        kind, _, rank = str(judgement.output).partition(VARIANT)
        if kind not in _NOUNS:
            message = (
                f"after the step, rank {rank} has the right weights and gives another output, so a buffer, a "
                "copy of a weight or a parameter of the plan's own has gone another way"
            )
            return replace(judgement, message=message)
        assert judgement.comparison
        pairs = [judgement.comparison.pairs[f"{kind}{VARIANT}{each}"] for each in range(len(self._holdings))]
        parameters = [{each.name: each for each in self._parameters(n, pair)} for n, pair in enumerate(pairs)]
        pair = pairs[int(rank)]
        least = min(max(MARGIN * judgement.noise, self._floor * pair.scale), pair.error / 2)
        # Backward starts at the last parameter, so the last that is wrong is nearest the fault.
        wrong = [each for each in parameters[int(rank)].values() if self._is_wrong(each, least)][::-1]
        if not wrong:
            return replace(judgement, message=f"the {_NOUNS[kind]} differs on rank {rank}")
        first, factor = wrong[0], wrong[0].factor
        how = f"is {factor:.4g} times" if factor else "differs from"
        sentences = [f"on rank {rank}, the {_NOUNS[kind]} of {first.name} {how} {reference}"]
        if factor == 0:
            sentences = [f"on rank {rank}, {first.name} gets no {_NOUNS[kind]}"]
        if wrong[1:]:
            is_alike = factor and all(each.factor and abs(each.factor / factor - 1) < CLOSE for each in wrong)
            others = some_of(each.name for each in wrong[:0:-1])
            sentences.append(f"so is that of {others}" if is_alike else f"it is wrong for {others} too")
        copies = [each[first.name] for each in parameters if first.name in each]
        if any(
            torch.equal(each.index, first.index) and not _is_close(each.own, first.own) for each in copies
        ):
            sentences.append("its replicas disagree, so they will drift apart")
        place = definition_of(self._profile.sandbox.module, first.name.rpartition(".")[0])
        return replace(judgement, message="; ".join(sentences), place=place)

    def _is_wrong(self, parameter: _Parameter, least: float) -> bool:
        gap = (parameter.own - parameter.single).abs()
        return bool((gap > least + self._floor * parameter.single.abs()).any())

    def _parameters(self, rank: int, pair: Pair) -> Iterator[_Parameter]:
        index, trainable = self._holdings[rank].index, self._profile.sandbox.initial
        ends = list(accumulate(as_real(each).numel() for each in trainable.values()))
        for name, start, stop in zip(trainable, [0, *ends], ends, strict=False):
            if (own := (start <= index) & (index < stop)).any():
                yield _Parameter(name, index[own], pair.left[own], pair.right[own])

    def _differs(
        self, values: Tensors, whole: Tensor, tapes: list[dict[Point, list[Tensor]]], point: Point, call: int
    ) -> bool | None:
        """None where a rank's value is no plain part of the whole, as a term of a sum is not."""
        runs, sizes = self._runs, self._profile.signature.sizes(values)
        found = [tape[point][call] for tape in tapes if call < len(tape.get(point, ()))]
        if len(found) < len(tapes):
            return None
        parts = []
        for rank, own in enumerate(found):
            shares = {
                dim: share
                for share in runs.parallel._shares(rank, sizes).values()
                for dim, fit in enumerate(zip(own.shape, whole.shape, strict=False))
                if fit == (share.stop - share.start, share.size)
            }
            window = window_of(own.shape, whole.shape, shares, runs.places(rank))
            if window is None:
                return None
            parts.append(whole[window.slices])
        # A quarter of the digits may be rounding.
        floor = max(torch.finfo(whole.dtype).eps ** (3 / 4), self._floor)
        if not any(Pair(part, own).exceeds(floor) for part, own in zip(parts, found, strict=True)):
            return False
        terms = found[: list(runs.parallel.mesh.values())[-1]]
        is_summed = all(each.shape == parts[0].shape for each in terms) and _is_close(
            torch.stack(terms).sum(0), parts[0]
        )
        return None if is_summed else True


def _is_close(first: Tensor, second: Tensor) -> bool:
    return bool((first - second).norm() <= CLOSE * second.norm())
