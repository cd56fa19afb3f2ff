"""Saying where: the first submodule whose output breaks the equation that the whole model broke.

The failing case runs once more with every submodule's input and output recorded. Each is then put in the
place of the model's output, in the order of the forward.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from compnets._support.errors import USER_FAULTS, CompnetsError
from compnets.engine.bench import Setting
from compnets.engine.clause import Clause, Example, Model, Sides, Trial
from compnets.engine.comparison import Comparison
from compnets.engine.judge import FLOAT64_FLOOR, Finding
from compnets.engine.sides import compare
from compnets.engine.survey import Survey

_MOST_NUMBERS = 200_000_000


@dataclass(frozen=True)
class Blame:
    submodule: str  # "" for the model's own forward
    before: str | None = None  # with one, the fault shows in the input that `submodule` gives to it


@dataclass
class _Tape:
    """One call of the model: what passed each point, and the order of the passes."""

    x: Tensor
    seen: dict[Blame, list[Tensor]]
    order: list[tuple[Blame, int]]


@dataclass(frozen=True)
class _Layout:
    sides: Sides
    calls: int  # in one forward
    arrange: Callable[[Tensor, int], Tensor]  # to [batch, time, ...], given the batch size


def blame(survey: Survey, clause: Clause, trial: Trial, finding: Finding) -> Blame | None:
    """None for a law that says nothing of inner values, and whenever the second run does not bear it out."""
    if clause.inner is None:
        return None
    with suppress(*USER_FAULTS), _Recorder(survey.bench.module) as recorder:
        layouts = dict(_layouts(survey, clause, trial, recorder))
        examples = []

        def recording(model: Model, example: Example) -> tuple[Tensor, Tensor]:
            examples.append(example)
            return clause.sides(lambda x, via=None, /: recorder.run(x, lambda: model(x, via)), example)

        recorder.tapes.clear()
        if compare(survey.bench, replace(clause, sides=recording), trial, finding.arithmetic).identical:
            return None
        tapes = recorder.tapes
        for point, call in tapes[0].order:
            layout = layouts.get(point)
            usable = layout and call < layout.calls and all(point in tape.seen for tape in tapes)
            if layout and usable and _breaks(point, call, layout, tapes, examples[0], clause.exact):
                return point
        return Blame("") if layouts else None
    return None


def _breaks(
    point: Blame, call: int, layout: _Layout, tapes: list[_Tape], example: Example, exact: bool
) -> bool:
    def recorded(tape: _Tape) -> Tensor:
        pieces = [layout.arrange(t, len(tape.x)) for t in tape.seen[point][call :: layout.calls]]
        streamed = (
            len(pieces) > 1 and pieces[0].ndim > 1 and sum(p.shape[1] for p in pieces) == tape.x.shape[1]
        )
        return torch.cat(pieces, dim=1) if streamed else pieces[-1]

    try:
        outputs = iter([recorded(tape) for tape in tapes])
        sides = Comparison(*layout.sides(lambda x, via=None, /: next(outputs), example), [])
    except (RuntimeError, IndexError, CompnetsError):  # a shape that this law cannot read
        return False
    floor = max(torch.finfo(sides.left.dtype).eps ** (3 / 4), FLOAT64_FLOOR)
    return sides.same_shape and sides.left.numel() > 0 and sides.exceeds(0.0 if exact else floor)


def _layouts(
    survey: Survey, clause: Clause, trial: Trial, recorder: "_Recorder"
) -> Iterator[tuple[Blame, _Layout]]:
    """Two forwards of different sizes show which axes of each value are the batch and the time."""
    bench, lengths = survey.bench, (survey.length_from(7), survey.length_from(survey.length_from(7) + 6))
    bench.load(Setting(trial.weights, trial.mode))
    outputs = []
    for batch, length in zip((2, 3), lengths, strict=True):
        x = bench.prepare(bench.subject.inputs.draw(batch, length, seed=0)[0])
        outputs.append(recorder.run(x, partial(bench.forward, x)).shape[1:2])
    first, second = recorder.tapes[-2:]
    for point, values in first.seen.items():
        others = second.seen.get(point, [])
        if len(others) != len(values) or values[0].ndim != others[0].ndim:
            continue
        axes = list(zip(values[0].shape, others[0].shape, strict=True))
        rows = axes.index((2, 3)) if (2, 3) in axes else None
        times = [
            (lengths, clause.inner),
            *([((*outputs[0], *outputs[1]), clause.sides)] if len(set(outputs)) > 1 else []),
        ]
        time, sides = next(
            ((axes.index(t), s) for t, s in times if axes.count(t) == 1), (None, clause.pooled)
        )
        if axes[:1] == [(2 * lengths[0], 3 * lengths[1])] and clause.inner:
            yield point, _Layout(clause.inner, len(values), lambda t, batch: t.unflatten(0, (batch, -1)))
        elif sides and (rows is not None or time is not None):
            yield point, _Layout(sides, len(values), partial(_arranged, rows, time))


def _arranged(rows: int | None, time: int | None, value: Tensor, batch: int) -> Tensor:
    if rows is None:  # such as position codes, which all rows share
        assert time is not None
        return _arranged(0, time + 1, value.expand(batch, *value.shape), batch)
    return value.movedim(rows, 0) if time is None else value.movedim((rows, time), (0, 1))


class _Recorder(ExitStack):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.tapes: list[_Tape] = []
        self._running: list[str] = []
        self._room = _MOST_NUMBERS
        for path, module in model.named_modules():
            if path and not isinstance(module, torch.jit.ScriptModule):
                self.enter_context(
                    module.register_forward_pre_hook(partial(self._before, path), with_kwargs=True)
                )
                self.enter_context(module.register_forward_hook(partial(self._after, path)))

    def run(self, x: Tensor, forward: Callable[[], Tensor]) -> Tensor:
        self.tapes.append(_Tape(x, defaultdict(list), []))
        self._running = [""]
        try:
            return forward()
        finally:
            self._running = []

    def _before(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._running:
            self._keep(Blame(self._running[-1], before=path), (args, kwargs))
            self._running.append(path)

    def _after(self, path: str, module: nn.Module, args: Any, output: Any) -> None:
        if self._running:
            self._keep(Blame(self._running.pop()), output)

    def _keep(self, point: Blame, values: Any) -> None:
        found = next(
            (t for t in tree_leaves(values) if isinstance(t, Tensor) and t.is_floating_point()), None
        )
        if found is not None and not found.is_nested:
            self._room -= found.numel()
            if self._room < 0:
                raise MemoryError
            tape = self.tapes[-1]
            tape.order.append((point, len(tape.seen[point])))
            tape.seen[point].append(found.detach().clone())
