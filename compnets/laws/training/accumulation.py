"""Gradients that are accumulated over the parts of a batch are those of the whole batch."""

import random
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from compnets._support.errors import USER_FAULTS, CompnetsError, describe
from compnets._support.references import resolve
from compnets._support.wording import some_of
from compnets.engine.judge.gradient import differentiating, flattened, owner_at
from compnets.engine.law import (
    Case,
    Clause,
    Equation,
    Law,
    Model,
    Modes,
    Profile,
    Remarks,
    Scope,
    Tensors,
)
from compnets.engine.probe.reading import AWAKE
from compnets.engine.sandbox.sandbox import ModelRaised, Setting
from compnets.laws.shipping.exporting import usual_input
from compnets.subjects.display import show_shapes

EFFORT = 0.3
MOST_PARTS = 4  # enough for a first, a middle and a last one
_HINT = (
    "divide each part's summed loss by the count of the whole batch. Layers that use batch statistics "
    "cannot be accumulated"
)

Step = Callable[[Any, list[Any]], object]


class Accumulation(Law):
    """`step(model, batches)` leaves the same gradients for one batch as for any split of it.

    Each batch has the form of the subject's example. The parts differ in size and, where the example has
    labels, in how many are ignored. If `step` goes on to call an optimiser, it is stopped there.

    >>> import compnets, torch
    >>> def step(model, batches):
    ...     for batch in batches:
    ...         (model(batch).square().mean() / len(batches)).backward()
    >>> subject = compnets.Subject(torch.nn.Linear(4, 2), example=torch.randn(3, 4))
    >>> compnets.check(subject, [compnets.Accumulation(step)]).results[0].counterexample.batch
    3
    """

    name = "accumulation"
    _usual_modes = ("train",)

    def __init__(self, step: Step | str, *, modes: Modes = None) -> None:
        super().__init__(modes=modes)
        self._step = resolve(step) if isinstance(step, str) else step
        if not callable(self._step):
            raise CompnetsError(f"accumulation needs a function step(model, batches), not {self._step!r}")

    def _clauses(self, profile: Profile) -> list[Clause]:
        if not profile.sandbox.trainable:
            raise CompnetsError("this law does not apply: the model has no parameter to train")
        profile.require_axis(profile.batch_axis or "batch")
        profile.sandbox.load(Setting(AWAKE, self._modes[-1]))
        profile.sandbox.run(
            partial(self._require_gradients, profile), profile.sandbox.prepare(usual_input(profile))
        )
        return [
            Equation(
                self.name,
                "the gradients after step(f, [batch]) = the gradients after step(f, parts of the batch)",
                partial(self._sides, profile),
                scope=Scope(modes=self._modes, least_batch=2, second_calls=False, effort=EFFORT),
                remarks=Remarks(
                    hint=_HINT,
                    detail=lambda case: f"split into parts of {_sizes(profile, case)}",
                    owner=lambda position: f"the gradient of {owner_at(position, profile.sandbox.trainable)}",
                    locatable=False,
                ),
            )
        ]

    def _require_gradients(self, profile: Profile, values: Tensors) -> None:
        (row,) = self._gradients(profile, [values], values).values()
        if not row.any():
            raise CompnetsError(
                "step leaves no gradient in the model that it is given; it must call backward"
            )
        if lacking := [name for name, each in profile.sandbox.trainable.items() if each.grad is None]:
            profile.leave_out(f"the gradients of {some_of(lacking)}, to which step gives none")

    def _sides(self, profile: Profile, model: Model, case: Case) -> tuple[Tensors, Tensors]:
        borders = pairwise([0, *accumulate(_sizes(profile, case))])
        parts = [profile.signature.span(case.x, str(profile.batch_axis), *border) for border in borders]
        whole = model(case.x, partial(self._gradients, profile, [case.x]))
        return whole, model(parts[0], partial(self._gradients, profile, parts))

    def _gradients(self, profile: Profile, batches: list[Tensors], _: Tensors) -> Tensors:
        sandbox = profile.sandbox
        given = [
            sandbox.caller.form.example({name: x.clone() for name, x in each.items()}) for each in batches
        ]
        sandbox.clear_gradients()
        try:
            with (
                differentiating(),
                suppress(_Stepped),
                register_optimizer_step_pre_hook(partial(_stop, profile)),
            ):
                self._step(sandbox.module, given)
        except USER_FAULTS as error:
            if str(error).startswith("Expected more than 1 "):  # the sandbox knows this one
                raise
            parts = f"{len(batches)} of {show_shapes(batches[0])}"
            raise ModelRaised(f"step raised on batches, {parts}: {describe(error)}") from error
        return flattened({name: each.grad for name, each in sandbox.trainable.items()}, sandbox.trainable)


class _Stepped(BaseException):
    """It must pass the user's own handlers."""


def _stop(profile: Profile, *_: object) -> None:
    profile.leave_out("the optimiser's step, and whatever step does after it")
    raise _Stepped


def _sizes(profile: Profile, case: Case) -> list[int]:
    """Of the parts. They are seldom equal, since equal ones hide a mean of means."""
    rng, rows = random.Random(case.seed), profile.signature.sizes(case.x)[str(profile.batch_axis)]
    count = rng.randint(2, max(min(rows - 1, MOST_PARTS), 2))
    borders = sorted(rng.sample(range(1, rows), count - 1))
    return [stop - start for start, stop in pairwise([0, *borders, rows])]
