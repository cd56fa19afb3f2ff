"""A model is the same after it was compiled, exported, merged, checkpointed or ported."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from compnets._support.errors import CompnetsError
from compnets.engine.judge.comparison import Pair
from compnets.engine.law import (
    STRENGTHS,
    Clause,
    Equation,
    Inapplicable,
    Law,
    Mode,
    Modes,
    Profile,
    Remarks,
    Scope,
    SecondModel,
    Tensors,
    Tolerance,
)
from compnets.engine.probe.reading import AWAKE
from compnets.engine.sandbox.sandbox import Setting
from compnets.laws.shipping.counterparts import KERNEL_FLOOR
from compnets.laws.shipping.parallel.plan import Parallel
from compnets.laws.shipping.shared_gradients import SharedGradients
from compnets.laws.shipping.transformed import Transformed
from compnets.laws.shipping.transforms import READY, Transform, forget_compilations, transform_of

PARTS = ("eval", "train", "gradients")
EFFORT = {"eval": 0.5, "train": 0.2, "gradients": 0.2}
PROBE_LENGTH = 5  # enough for batch statistics and for dropout to show


class Equivalent(Law):
    """`transform(copy of the model)` returns a callable with the same outputs, at any weights.

    Outputs at padding are not compared. Gradients are, for the inputs and for each parameter that the second
    model keeps, copies or gets through a `Port`; the result lists any others. Two forms of one formula may
    round very differently, as when one cancels. They pass if they agree in float64 and their gap in float32
    is no more than their rounding was measured to make.

    >>> import compnets, torch
    >>> def without_bias(layer):
    ...     layer.bias = None
    ...     return layer
    >>> subject = compnets.Subject(torch.nn.Linear(4, 2), example=torch.randn(3, 4))
    >>> compnets.check(subject, [compnets.Equivalent(without_bias)]).outcome
    'falsified'

    Args:
        transform: A function, a `Port`, a `Parallel`, `file.py:name`, or one of "compile", "export", "trace",
            "onnx", "checkpoint", "merge", "attention", "half", "bfloat16" and "int8".
        tolerance: The share of the output by which the two may differ. Half precision and quantisation need
            one; other rounding is measured.
        modes: By default eval mode, and train mode unless the transform makes a model for inference.
        gradients: Whether to compare them.
    """

    name = "equivalent"
    _parts = PARTS
    _runs_compiled = True

    def __init__(
        self,
        transform: Callable[[Any], Any] | Parallel | str,
        *,
        tolerance: float = 0.0,
        modes: Modes = None,
        gradients: bool = True,
    ) -> None:
        if not isinstance(tolerance, int | float) or not 0 <= tolerance < 1:
            raise CompnetsError(f"tolerance is a share of the output, from 0 to below 1, not {tolerance!r}")
        self._transform = transform_of(transform)
        if isinstance(self._transform, Transform) and self._transform.is_lossy and not tolerance:
            raise CompnetsError(
                f"{transform} changes the outputs, so say by what share it may: "
                f'Equivalent("{transform}", tolerance=0.05), or equivalent={transform},tolerance=0.05'
            )
        self._tolerance, self._gradients = tolerance, bool(gradients)
        super().__init__(modes=modes)

    def _options(self) -> dict[str, Any] | None:
        options = {"tolerance": self._tolerance, "modes": self._chosen_modes, "gradients": self._gradients}
        if isinstance(self._transform, Parallel):
            if parallel := self._transform._options():
                return {"parallel": parallel, **options}
        elif self._transform in READY.values():  # torch.compile itself stands for "compile"
            return {"transform": self._transform.name, **options}
        return super()._options()

    @classmethod
    def _from_options(cls, options: dict[str, Any]) -> Law:
        options = dict(options)
        if "parallel" in options:
            options["transform"] = Parallel(**options.pop("parallel"))
        return cls(**options)

    def _clauses(self, profile: Profile) -> list[Clause]:
        if isinstance(self._transform, Parallel):
            # Importing torch's distributed tensors takes a second.
            from compnets.laws.shipping.parallel.clauses import clauses_of

            floor = max(self._tolerance, KERNEL_FLOOR)
            return clauses_of(profile, self._transform, self._modes, floor, gradients=self._gradients)
        transform, second = self._transform, Transformed(profile, self._transform, self._tolerance)
        forget_compilations(transform)
        modes = self._chosen_modes or _modes_of(profile, second)
        is_compiled = second.probe(modes[0]).is_compiled
        is_dear = transform.is_dear or profile.sandbox.large
        is_eager = not (is_compiled or transform.is_dear or transform.is_lossy)
        least = 2 if is_compiled else 1  # a size of 1 is compiled apart, for each axis
        if is_compiled:
            profile.leave_out("a batch or a length of 1, for which the model would be compiled again")
        scope = Scope(
            # A stated tolerance is meant for weights like the model's own.
            strengths=STRENGTHS[:1] if is_dear or self._tolerance else STRENGTHS,
            few_weights=True,
            least_batch=least if profile.batch_axis else 1,
            least_length=least if profile.main_axis else 1,
            second_calls=False,
        )
        tolerance = Tolerance(floor=max(self._tolerance, KERNEL_FLOOR), seeded=is_compiled, no_dropout=True)
        clauses: list[Clause] = [
            Equation(
                mode,
                f"f(x) = {transform.name}(f)(x)",
                second.sides,
                second=SecondModel(second.left, second.parts, is_eager),
                scope=replace(scope, modes=(mode,), effort=EFFORT[mode]),
                tolerance=tolerance,
            )
            for mode in modes
        ]
        if transform.is_lossy or not self._gradients:
            profile.leave_out("gradients")
        elif shared := SharedGradients(profile, second, modes[-1]):
            if len(modes) > 1:
                profile.leave_out('gradients in eval mode; modes="eval" compares those')
            gradients = Equation(
                "gradients",
                f"the gradients through f = the gradients through {transform.name}(f)",
                shared.sides,
                second=SecondModel(shared.left, second.parts, is_eager),
                scope=replace(scope, modes=modes[-1:], effort=EFFORT["gradients"]),
                remarks=Remarks(owner=shared.owner, explain=shared.explain, locatable=False),
                tolerance=tolerance,
            )
            clauses.append(gradients)
        return clauses


def in_parallel(
    plan: str,
    ranks: int | str = 2,
    split: str | None = None,
    step: str | None = None,
    tolerance: float = 0.0,
    modes: Modes = None,
    gradients: bool = True,
) -> Equivalent:
    """For the command line's `parallel=file.py:plan,ranks=2,split=batch`."""
    parallel = Parallel(plan, ranks, split, step)
    return Equivalent(parallel, tolerance=tolerance, modes=modes, gradients=gradients)


def _modes_of(profile: Profile, second: Transformed) -> tuple[Mode, ...]:
    if second.transform.is_for_inference:
        profile.leave_out("train mode, since the transform makes a model for inference")
        return ("eval",)
    second.probe("eval")
    if reason := _why_not_for_training(profile, second):
        profile.leave_out(f"train mode, since {reason}")
        return ("eval",)
    return ("eval", "train")


def _why_not_for_training(profile: Profile, second: Transformed) -> str | None:
    sandbox = profile.sandbox
    try:
        made = second.probe("train")
    except CompnetsError as error:
        return str(error)
    if min(map(_batch_norms, made.modules)) < _batch_norms(sandbox.module):
        return "the transform removes batch norms"
    if made.is_compiled:
        return None
    axis = profile.main_axis
    values = profile.resizer.sample({axis: profile.resizer.nearest(axis, PROBE_LENGTH)} if axis else {})
    with suppress(CompnetsError, Inapplicable):  # the search meets the same error, and reports it
        transformed = sandbox.run(second.ready(), sandbox.prepare(values))
        training = sandbox.forward(sandbox.prepare(values))
        sandbox.load(Setting(AWAKE))
        inference = sandbox.forward(sandbox.prepare(values))
        if _agree(transformed, inference) and not _agree(training, inference):
            return "the transform returns a model that computes as in eval mode"
    return None


def _batch_norms(module: nn.Module) -> int:
    return sum(isinstance(part, _BatchNorm) for part in module.modules())


def _agree(first: Tensors, second: Tensors) -> bool:
    pairs = [Pair(first[name].detach(), second[name].detach()) for name in first.keys() & second.keys()]
    return all(pair.same_shape and not pair.exceeds(KERNEL_FLOOR**0.5) for pair in pairs)
