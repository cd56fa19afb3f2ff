"""One case, run on the single model and on the ranks."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from compnets._support.errors import CompnetsError
from compnets.engine.judge.cases import Via
from compnets.engine.judge.gradient import GRADIENTS, MASKED_LOGIT
from compnets.engine.law import Case, Inapplicable, Mode, Profile, Tensors
from compnets.engine.probe.reading import AWAKE
from compnets.engine.sandbox.sandbox import Setting
from compnets.engine.sandbox.snapshot import Snapshot
from compnets.laws.real_positions import at_real_positions
from compnets.laws.shipping.counterparts import copy_of
from compnets.laws.shipping.parallel.holdings import Holdings, row_of
from compnets.laws.shipping.parallel.plan import Parallel, Share
from compnets.laws.shipping.parallel.ranks import Ranks, RanksFailed
from compnets.laws.shipping.parallel.work import Job, Order, Runner, Stepped, Task, portable, without_dropout
from compnets.subjects.display import show_shapes
from compnets.subjects.leaves import tensors_in

UPDATE = "update"  # the weights after the step, less those before it
AFTER = "after the step, "  # before the name of an output
STEP_SIZE = 0.01  # the law's own step moves the weights by this share of their norm
MOST_KEPT = 2**26  # numbers. The ranks' steps are kept, since several clauses judge them


@dataclass
class Single:
    """What the single model did, and the order under which a rank does the same."""

    found: Tensors  # its outputs and, after a step, its gradients and its update
    order: Order
    before: Tensor | None = None  # its weights
    is_seen: Tensor | None = None  # of its gradients


class Runs:
    def __init__(self, profile: Profile, parallel: Parallel) -> None:
        self.profile, self.parallel, self._sandbox = profile, parallel, profile.sandbox
        self.axes = [axis for axis in dict.fromkeys(parallel.split) if axis]
        self._layouts = profile.outputs | profile.train_outputs
        self.outputs = self._outputs_to_compare()
        sandbox = self._sandbox
        on_cards = sandbox.device.type == "cuda" and torch.cuda.device_count() >= parallel.ranks
        if sandbox.device.type != "cpu" and not on_cards:
            profile.leave_out(
                f"the ranks on {sandbox.device.type}: for want of a card each, they ran on the CPU"
            )
        sandbox.load(Setting())
        sandbox.reset(seed=0)
        movable = {name: value.cpu() for name, value in sandbox.movable.items()}
        model, caller = copy_of(sandbox).cpu(), portable(sandbox.caller)
        job = Job(
            parallel, model, caller, movable, sandbox.units, list(sandbox.trainable), profile.batch_axis
        )
        self._ranks = Ranks(job, parallel.ranks, on_cards=on_cards, timeout=profile.options.timeout)
        self._steps_state = Snapshot(parallel.step, ())
        profile.at_the_end.callback(self._steps_state.restore)
        profile.at_the_end.callback(self._ranks.close)
        self._kept: dict[object, list[Stepped]] = {}
        self._room = MOST_KEPT
        self._draws: dict[tuple[Task, Mode], bool] = {}
        profile.searched |= {"ranks": parallel.ranks, "backend": "nccl" if on_cards else "gloo"}

    def holdings(self, mode: Mode) -> list[Holdings]:
        return self._ranks.ask([Order("holdings", AWAKE, mode)] * self.parallel.ranks, "in the plan")

    def single(self, task: Task, model: Callable[[Tensors, Via], Tensors], case: Case) -> Single:
        """On a copy, since a step may keep its optimiser with the model, and a large model is not reset."""
        sandbox, setting = self._sandbox, self._sandbox.setting
        sandbox.reset(case.seed)
        module = copy_of(sandbox) if task == "step" else sandbox.module
        parameters = dict(module.named_parameters())
        runner = Runner(module, {name: parameters[name] for name in sandbox.trainable}, sandbox.caller)
        single = Single({}, Order(task, setting.weights, setting.mode, case.seed))

        def run(values: Tensors) -> Tensors:
            # Watching each operator is slow, so it stops once the model is seen to draw nothing.
            rewriter, kind = without_dropout(), (task, setting.mode)
            with rewriter if self._draws.get(kind, True) else nullcontext():
                if task == "step":
                    found = self._step(runner, values, single)
                else:
                    found = self._compared(values, runner.outputs(values))
            self._draws.setdefault(kind, bool(rewriter.frozen))
            single.order = replace(single.order, freezes=self._draws[kind])
            return found

        single.found = model(case.x, run)
        return single

    def on_ranks(self, order: Order, values: Tensors) -> list[Any]:
        signature, parallel = self.profile.signature, self.parallel
        values, sizes = {name: x.cpu() for name, x in values.items()}, signature.sizes(values)
        if any(sizes[axis] < parallel._parts_of(axis) for axis in self.axes):
            raise Inapplicable("a rank would get nothing")
        content = tuple(x.contiguous().flatten().view(torch.uint8).numpy().tobytes() for x in values.values())
        weights = id(order.weights) if order.weights.saved else order.weights
        key = (order.task, order.mode, order.seed, order.freezes, weights, content, tuple(sizes.values()))
        if key in self._kept:
            return self._kept[key]
        orders = []
        for rank in range(parallel.ranks):
            part = values
            for axis, share in parallel._shares(rank, sizes).items():
                part = signature.span(part, axis, share.start, share.stop)
            shares = {name: self.shares(rank, sizes, name) for name in self.outputs}
            orders.append(replace(order, values=part, shares=shares))
        try:
            answers = self._ranks.ask(orders, f"on {show_shapes(values)} in {order.mode} mode")
        except RanksFailed as error:
            if "Expected more than 1 value" not in str(error):
                raise
            self.profile.leave_out("shards so small that a norm layer has a single value for its statistics")
            raise Inapplicable("a shard is too small") from error
        if order.task == "step" and self._room > 0:
            self._kept[key] = answers
            self._room -= sum(x.numel() for each in answers for x in tensors_in(each, "").values())
        return answers

    def shares(self, rank: int, sizes: dict[str, int], output: str) -> dict[int, Share]:
        """The rank's part of the input, by the dimensions of an output."""
        axes = self._layouts[output]
        shares = self.parallel._shares(rank, sizes)
        return {axes.dims(axis)[0]: share for axis, share in shares.items() if axis in axes}

    def places(self, rank: int) -> list[tuple[int, int]]:
        return list(zip(self.parallel._coordinates(rank), self.parallel.mesh.values(), strict=True))

    def at_real(self, values: Tensors, outputs: Tensors) -> Tensors:
        return at_real_positions(self.profile.signature, self._layouts, values, outputs)

    def _outputs_to_compare(self) -> list[str]:
        """An output without the axis that is dealt out, such as a mean loss, is each rank's own affair."""
        profile = self.profile
        for axis in self.axes:
            profile.require_axis(axis)
        dealt = [name for name, axes in self._layouts.items() if all(axis in axes for axis in self.axes)]
        if not dealt and profile.batch_axis not in self.axes:  # the plan can only be meant to pool them
            return list(self._layouts)
        if not dealt and not self.parallel.step:
            raise CompnetsError(
                f"no output has the axis {' and '.join(self.axes)}, so the law cannot supply a loss that is "
                "right for each rank's part. Give your own with Parallel(..., step=...)"
            )
        for name in self._layouts:
            if name not in dealt:
                profile.leave_out(f"{name}, which each rank computes from its own part of the input")
        return dealt

    def _step(self, runner: Runner, values: Tensors, single: Single) -> Tensors:
        single.before = before = row_of(runner.parameters)
        if self.parallel.step:
            self._steps_state.restore()
            stepped = runner.users_step(values, self.parallel.step)
        else:
            stepped = runner.own_step(values, self._directions(values, single), _rate(before, single))
        single.is_seen = stepped.is_seen
        after = {AFTER + name: y for name, y in self._compared(values, stepped.outputs).items()}
        rows = {GRADIENTS: stepped.gradients, UPDATE: stepped.weights - before}
        return self._compared(values, stepped.first) | rows | after

    def _compared(self, values: Tensors, outputs: Tensors) -> Tensors:
        return self.at_real(values, {name: y for name, y in outputs.items() if name in self.outputs})

    def _directions(self, values: Tensors, single: Single) -> Callable[[Tensors], Tensors]:
        def directions(outputs: Tensors) -> Tensors:
            # Random, since regular weights cancel over equal rows and leave a gradient of mere rounding.
            found, generator = {}, torch.Generator().manual_seed(single.order.seed)
            for name, output in self._compared(values, outputs).items():
                y = output.detach().cpu().double()
                weights = torch.randn(y.shape, generator=generator, dtype=torch.float32)
                found[name] = weights.masked_fill(y.abs() > MASKED_LOGIT, 0)
            single.order = replace(single.order, directions=self.at_real(values, found))
            return single.order.directions

        return directions


def _rate(weights: Tensor, single: Single) -> Callable[[Tensor], float]:
    """Clipping by the norm of the whole gradient is one factor, so every rank is given the single model's."""

    def rate(gradients: Tensor) -> float:
        found = (STEP_SIZE * weights.double().norm() / gradients.double().norm()).nan_to_num(0.0, 0.0)
        single.order = replace(single.order, rate=float(found))
        return single.order.rate

    return rate
