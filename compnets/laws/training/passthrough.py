"""An added branch starts by changing nothing."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from compnets._support.components import Bypass, Component, bypassed, find
from compnets._support.errors import CompnetsError
from compnets.engine.judge.judge import Judge
from compnets.engine.law import (
    STRENGTHS,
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
    Tolerance,
    Trials,
)
from compnets.engine.sandbox.sandbox import Sandbox
from compnets.laws.training.stale_copies import stale_copy

EFFORT = 0.5
WAKING_CASES = 3  # in each mode, at moved weights, in which a bypass must change something
_ZEROED = "the branch was replaced by zeros. If it is a layer in the stream, its bypass is identity"


class Passthrough(Law):
    """At the initial weights, the model equals itself without its `branches`, or `reference(module, ...)`.

    `branches` maps module paths to "zero", for one that is added to a stream, or "identity", for one in the
    stream; a bare path means "zero". With `any_weights`, the two must agree at perturbed weights too, and
    `name` may say what that means. `tolerance` is a share of the output.

    >>> import compnets, torch
    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    >>> subject = compnets.Subject(model, compnets.features(4))
    >>> compnets.check(subject, [compnets.Passthrough({"1": "identity"})]).outcome
    'falsified'
    """

    name = "passthrough"

    def __init__(
        self,
        branches: Mapping[str, Bypass] | Sequence[str] = (),
        *,
        reference: Callable[..., Any] | None = None,
        any_weights: bool = False,
        tolerance: float = 0.0,
        name: str = "passthrough",
        modes: Modes = None,
    ) -> None:
        super().__init__(modes=modes)
        listed = [branches] if isinstance(branches, str) else branches
        paths: Mapping[str, Bypass] = listed if isinstance(listed, Mapping) else dict.fromkeys(listed, "zero")
        if bool(paths) == bool(reference):
            raise CompnetsError(
                "passthrough needs the added branch: give --branch PATH, "
                "or Passthrough with either branches or a reference"
            )
        if not 0 <= tolerance < 1:
            raise CompnetsError(f"tolerance is a share of the output, from 0 to below 1, not {tolerance!r}")
        self._branches = [Component(path, bypass) for path, bypass in paths.items()]
        self._other, self._any_weights, self._tolerance = reference, any_weights, tolerance
        self.name = name

    def _clauses(self, profile: Profile) -> list[Clause]:
        sandbox = profile.sandbox
        for branch in self._branches:
            find(sandbox.module, branch)
        if (
            self._other
            and self._any_weights
            and (name := stale_copy(profile, partial(self._without, sandbox, [])))
        ):
            raise CompnetsError(
                f"the reference holds its own copy of {name}, which stays put when the model's weights "
                "move, so any_weights would compare different weights. Compute the reference from the module "
                "that it is given, or use Equivalent(transform), which is given a copy at each set of weights"
            )
        return [replace(self._clause(sandbox, self._branches), vacuous=partial(self._vacuous, profile))]

    def _clause(self, sandbox: Sandbox, branches: list[Component]) -> Equation:
        return Equation(
            self.name,
            "f(x) = the reference on x" if self._other else "f(x) = f(x) without the added branches",
            partial(self._sides, sandbox, branches),
            scope=Scope(modes=self._modes, strengths=STRENGTHS if self._any_weights else (), effort=EFFORT),
            remarks=Remarks(hint=_ZEROED if any(each.bypass == "zero" for each in branches) else ""),
            tolerance=Tolerance(floor=self._tolerance),
        )

    def _vacuous(self, profile: Profile) -> str | None:
        if self._any_weights:
            return None
        for branches in [[each] for each in self._branches] or [[]]:
            if not self._can_differ(profile, branches):
                what = f"bypassing {branches[0].path}" if branches else "taking the reference instead"
                return f"{what} changes nothing at other weights either, so nothing was tested"
        return None

    def _can_differ(self, profile: Profile, branches: list[Component]) -> bool:
        clause = replace(self._clause(profile.sandbox, branches), tolerance=Tolerance())
        judge, trials = Judge(profile, clause), Trials(profile, clause)
        moved = (t for mode in self._modes for t in islice(trials.varied(mode, STRENGTHS[0]), WAKING_CASES))
        return any(judge(trial, hasty=True).status != "held" for trial in moved)

    def _sides(
        self, sandbox: Sandbox, branches: list[Component], model: Model, case: Case
    ) -> tuple[Tensors, Tensors]:
        return model(case.x), model(case.x, partial(self._without, sandbox, branches))

    def _without(self, sandbox: Sandbox, branches: list[Component], values: Tensors) -> Tensors:
        if not self._other:
            with bypassed(sandbox.module, branches):
                return sandbox.call(values)
        caller = sandbox.caller
        args, kwargs = caller.form.arguments(values)
        return caller.outputs(caller.adapted(self._other(sandbox.module, *args, **kwargs)))
