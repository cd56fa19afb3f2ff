"""A model is the same after it was compiled, exported, merged, checkpointed or ported."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from compnets._support.errors import CompnetsError
from compnets._support.references import anchored, caller_globals, is_reference, reference_to
from compnets.engine.judge.clause import STRENGTHS, Clause
from compnets.engine.judge.comparison import Pair
from compnets.engine.law import Law, checked_modes
from compnets.engine.probe.profile import Profile
from compnets.engine.probe.reading import AWAKE
from compnets.engine.results.verdict import Verdict, Witness
from compnets.engine.sandbox.options import Options
from compnets.engine.sandbox.sandbox import Inapplicable, Mode, Setting
from compnets.laws.shipping.counterparts import KERNEL_FLOOR
from compnets.laws.shipping.transformed import SharedGradients, Transformed
from compnets.laws.shipping.transforms import READY, compiling, transform_of
from compnets.subjects.leaves import Tensors

PARTS = ("eval", "train", "gradients")
EFFORT = {"eval": 0.5, "train": 0.2, "gradients": 0.2}
PROBE_LENGTH = 5  # enough for batch statistics and for dropout to show


class Equivalent(Law):
    """`transform(copy of the model)` returns a callable with the same outputs, at any weights.

    Gradients are compared too, where both have them. Outputs at padding are not.

    >>> import compnets, torch
    >>> def without_bias(layer):
    ...     layer.bias = None
    ...     return layer
    >>> subject = compnets.Subject(torch.nn.Linear(4, 2), example=torch.randn(3, 4))
    >>> compnets.check(subject, [compnets.Equivalent(without_bias)]).outcome
    'falsified'

    Args:
        transform: A function, a `Port`, `file.py:name`, or one of "compile", "export", "trace", "onnx",
            "checkpoint", "merge", "attention", "half", "bfloat16" and "int8".
        tolerance: The share of the output by which the two may differ. Half precision and quantisation need
            one; other rounding is measured.
        modes: By default eval mode, and train mode unless the transform makes a model for inference.
        gradients: Whether to compare them.
    """

    name = "equivalent"

    def __init__(
        self,
        transform: Callable[[Any], Any] | str,
        *,
        tolerance: float = 0.0,
        modes: Iterable[Mode] | None = None,
        gradients: bool = True,
    ) -> None:
        if not isinstance(tolerance, int | float) or not 0 <= tolerance < 1:
            raise CompnetsError(f"tolerance is a share of the output, from 0 to below 1, not {tolerance!r}")
        self._given, self._transform = transform, transform_of(transform)
        if self._transform.is_lossy and not tolerance:
            raise CompnetsError(
                f"{transform} changes the outputs, so say by what share it may: "
                f'Equivalent("{transform}", tolerance=0.05), or equivalent={transform},tolerance=0.05'
            )
        self._tolerance, self._gradients = tolerance, bool(gradients)
        self._modes = None if modes is None else checked_modes(modes)
        self._namespace = caller_globals()

    def _options(self) -> dict[str, Any]:
        if isinstance(self._given, str):
            name = anchored(self._given) if is_reference(self._given) else self._given
        elif self._transform in READY.values():
            name = self._transform.name
        else:
            return {}
        return {
            "transform": name,
            "tolerance": self._tolerance,
            "modes": self._modes,
            "gradients": self._gradients,
        }

    def _reference(self) -> str | None:
        return self.name if self._options() else reference_to(self, self._namespace)

    def _search(self, profile: Profile, options: Options) -> Verdict:
        with compiling(self._transform):
            verdict = super()._search(profile, options)
        checked = verdict.parts or {(self._modes or PARTS)[0]: verdict.outcome}
        return replace(verdict, parts=dict.fromkeys(PARTS, "not checked") | dict(checked))

    def _replay(self, profile: Profile, options: Options, witness: Witness) -> Verdict:
        with compiling(self._transform):
            return super()._replay(profile, options, witness)

    def _clauses(self, profile: Profile) -> list[Clause]:
        transform, second = self._transform, Transformed(profile, self._transform, self._tolerance)
        modes = self._modes or _modes_of(profile, second)
        is_compiled = second.probe(modes[0]).is_compiled
        is_dear = transform.is_dear or profile.sandbox.large
        least = 2 if is_compiled else 1  # a size of 1 is compiled apart, for each axis
        common: dict[str, Any] = {
            # A stated tolerance is meant for weights like the model's own.
            "strengths": STRENGTHS[:1] if is_dear or self._tolerance else STRENGTHS,
            "few_weights": True,
            "least_batch": least if profile.batch_axis else 1,
            "least_length": least if profile.main_axis else 1,
            "second_calls": False,
            "floor": max(self._tolerance, KERNEL_FLOOR),
            "seeded": is_compiled,
            "no_dropout": True,
            "companions": second.parts,
        }
        equation = f"f(x) = {transform.name}(f)(x)"
        clauses = [
            Clause(
                mode, equation, second.sides, left=second.left, modes=(mode,), effort=EFFORT[mode], **common
            )
            for mode in modes
        ]
        if (
            self._gradients
            and not transform.is_lossy
            and (shared := SharedGradients(profile, second, modes[-1]))
        ):
            gradients = Clause(
                "gradients",
                f"the gradients through f = the gradients through {transform.name}(f)",
                shared.sides,
                left=shared.left,
                modes=modes[-1:],
                effort=EFFORT["gradients"],
                owner=shared.owner,
                explain=shared.explain,
                locatable=False,
                **common,
            )
            clauses.append(gradients)
        return clauses


def _modes_of(profile: Profile, second: Transformed) -> tuple[Mode, ...]:
    if second.transform.is_for_inference:
        return ("eval",)
    second.probe("eval")
    if reason := _why_not_for_training(profile, second):
        profile.notes.append(f"train mode was not checked, since {reason}")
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
