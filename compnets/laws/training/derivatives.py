"""Judging a model's backward on one trial, in a random direction of its inputs and parameters."""

import random
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from compnets._support.tensors import typical
from compnets.engine.judge.gradient import (
    INPUT,
    MASKED_LOGIT,
    differentiable,
    differentiating,
    filled,
    gradients_of,
    linear_loss,
    real_inputs,
)
from compnets.engine.law import (
    Judgement,
    Profile,
    Tensors,
    Trial,
)
from compnets.engine.sandbox.draw_log import DrawLog
from compnets.engine.sandbox.places import Place, module_paths
from compnets.engine.sandbox.rewriter import Rewriter
from compnets.engine.sandbox.sandbox import ModelRaised, Setting
from compnets.engine.sandbox.weights import Weights, normal_like
from compnets.laws.training.differences import COARSE, FINE, Loss, Ruler, Slopes, slopes
from compnets.laws.training.gradient_cuts import HeldDetaches, StandIns
from compnets.subjects.domains import Real

NUDGE = (
    0.01  # of each tensor's size. Initial zeros and equal inputs lie on kinks, and points near them do not
)


@dataclass(frozen=True)
class Cuts:
    """Where backward is meant to differ from the derivative."""

    modules: tuple[nn.Module, ...] = ()
    is_held: Callable[[Place], bool] | None = None  # of a detach


@dataclass(frozen=True)
class _Way:
    precision: torch.dtype | None
    is_rewritten: bool  # the model's own casts to narrower floats are overridden, which is slow
    ruler: Ruler


_PLAIN = _Way(torch.float64, False, FINE)
_REWRITTEN = _Way(torch.float64, True, FINE)
_BLUNT = _Way(torch.float64, True, COARSE)  # for a kernel that works in float32 whatever it is given
_OWN = _Way(None, False, COARSE)


class Derivatives:
    def __init__(self, profile: Profile) -> None:
        self._profile, self._sandbox = profile, profile.sandbox
        self._ways = [_PLAIN, _REWRITTEN, _BLUNT] if self._sandbox.has_float64 else [_OWN]
        self.detaches: dict[Place, None] = {}  # those that the last trial with any held has met

    def judge(self, trial: Trial, cuts: Cuts) -> Judgement:
        found, way = self._first_clear(trial, cuts)
        # A kink that only looked steady is not there at a second point.
        if found.status == "violated" and self._slopes(trial, cuts, way, again=True).status != "violated":
            return Judgement("unresolved")
        if found.status != "violated":
            return Judgement(found.status)
        return Judgement(
            "violated",
            precision="float64" if way.precision else "",
            message=f"backward gives a slope of {found.backward:.6g} and the forward's differences "
            f"{found.forward:.6g}, beside noise of {found.noise:.2g}",
            fields={
                "left": found.backward,
                "right": found.forward,
                "error": abs(found.backward - found.forward),
                "noise": found.noise,
            },
        )

    def redrawn(self, trial: Trial) -> Place | None:
        """Where backward draws other random numbers than the forward did, if it does."""
        sandbox, log = self._sandbox, DrawLog(module_paths(self._sandbox.module))

        def backward(values: Tensors) -> None:
            with differentiating():
                inputs = real_inputs(self._profile.signature, values)
                outputs = sandbox.call({name: value.clone() for name, value in values.items()})
                gradients_of(linear_loss(outputs), sandbox.trainable | inputs)

        sandbox.load(Setting(trial.weights, trial.mode))
        sandbox.run(backward, sandbox.prepare(trial.case.x), trial.case.seed, log)
        return log.redrawn if log.forward else None

    def _first_clear(self, trial: Trial, cuts: Cuts) -> tuple[Slopes, _Way]:
        results: dict[_Way, Slopes] = {}
        for way in list(self._ways):
            try:
                found = results[way] = self._slopes(trial, cuts, way)
            except ModelRaised:
                if way is _OWN:
                    raise
                continue
            is_doubtful = found.status == "unresolved" or (found.status == "violated" and way is _PLAIN)
            if not is_doubtful:
                if way is _REWRITTEN and found.status == "held" and _PLAIN in self._ways:
                    self._ways.remove(_PLAIN)
                return found, way
        if results:
            return Slopes("unresolved"), _PLAIN
        found = self._slopes(trial, cuts, _OWN)
        self._ways = [_OWN]
        self._profile.leave_out("gradients that are only 1% off, since the model does not run in float64")
        return found, _OWN

    def _slopes(self, trial: Trial, cuts: Cuts, way: _Way, *, again: bool = False) -> Slopes:
        sandbox, seed = self._sandbox, trial.case.seed
        sandbox.load(Setting(trial.weights, trial.mode, way.precision))
        sandbox.reset(seed)
        values = sandbox.prepare(trial.case.x)
        point = {name: parameter.data for name, parameter in sandbox.trainable.items()}
        point |= {INPUT + leaf.name: values[leaf.name] for leaf, _ in self._profile.signature.of_kind(Real)}
        units = {
            name: sandbox.units.get(name) or typical(value.abs()) or 1.0 for name, value in point.items()
        }
        point = dict(Weights(NUDGE, seed + again, keep_signs=True).values(point, units))
        run = _Run(self._profile, values, seed, cuts, way)
        try:
            return slopes(run.evaluate, point, self._direction(point, units, seed), way.ruler)
        finally:
            self.detaches = run.detaches.places if run.detaches else self.detaches

    def _direction(self, point: Tensors, units: dict[str, float], seed: int) -> Tensors:
        """Through all tensors, or through a few, since a small gradient's fault is lost beside large ones."""
        rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        names = list(point) if rng.random() < 1 / 2 else rng.sample(list(point), 1 + len(point) // 4)
        direction = {name: units[name] * normal_like(point[name], generator) for name in names}
        by_id = {id(self._sandbox.trainable.get(name)): each for name, each in direction.items()}
        # torch documents that these options of an embedding change its gradient.
        for path, table in self._sandbox.module.named_modules():
            if isinstance(table, nn.Embedding | nn.EmbeddingBag) and id(table.weight) in by_id:
                if table.max_norm is not None or table.scale_grad_by_freq:
                    by_id[id(table.weight)].zero_()
                    name = f"{path}.weight".lstrip(".")
                    self._profile.leave_out(f"the gradient of {name}, which the embedding's options change")
                elif table.padding_idx is not None:
                    by_id[id(table.weight)][table.padding_idx] = 0
        return direction


class _Run:
    def __init__(self, profile: Profile, values: Tensors, seed: int, cuts: Cuts, way: _Way) -> None:
        self._profile, self._sandbox = profile, profile.sandbox
        self._values, self._seed, self._way = values, seed, way
        self.stand_ins = StandIns(cuts.modules)
        self.detaches = (
            HeldDetaches(module_paths(self._sandbox.module), cuts.is_held) if cuts.is_held else None
        )

    def evaluate(self, point: Tensors, with_gradients: bool) -> Loss:
        self.stand_ins.first_run.start(is_first=with_gradients)
        if self.detaches:
            self.detaches.first_run.start(is_first=with_gradients)
        watcher = Rewriter(self._way.precision) if self._way.is_rewritten else None
        return self._sandbox.run(
            partial(self._loss, point, with_gradients), self._values, self._seed, watcher
        )

    def _loss(self, point: Tensors, with_gradients: bool, values: Tensors) -> Loss:
        sources: Tensors = dict(self._sandbox.trainable)
        for name, parameter in sources.items():
            parameter.data = point[name].clone()
        # With gradients on in every run, since without them some layers take another kernel.
        with differentiating(), self.stand_ins.installed():
            for name in point.keys() - self._sandbox.trainable.keys():
                sources[name] = point[name].clone().requires_grad_()
                values[name.removeprefix(INPUT)] = sources[name].clone()
            with self.detaches or nullcontext():
                returned = self._sandbox.call(values)
            outputs = differentiable(returned)
            for name in [n for n, y in returned.items() if y.is_floating_point() and n not in outputs]:
                self._profile.leave_out(f"{name}, which has no gradient and so was taken for a metric")
            loss = linear_loss(outputs)
            gradients = filled(gradients_of(loss, sources), sources) if with_gradients else None
        wide = (y.detach().cpu().double() for y in outputs.values())
        sizes = (y.masked_fill(y.abs() > MASKED_LOGIT, 0).norm() for y in wide)
        return Loss(float(loss.detach()), sum(map(float, sizes)), gradients)
