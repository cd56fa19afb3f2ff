"""An added branch starts by changing nothing."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from compnets._support.components import Bypass, Component, bypassed, find
from compnets._support.errors import CompnetsError
from compnets._support.references import caller_globals, reference_to
from compnets.engine.existence import Trials
from compnets.engine.judge.cases import Case, Model
from compnets.engine.judge.clause import STRENGTHS, Clause
from compnets.engine.judge.judge import Judge
from compnets.engine.law import Law, checked_modes
from compnets.engine.probe.profile import Profile
from compnets.engine.results.verdict import Verdict
from compnets.engine.sandbox.options import Options
from compnets.engine.sandbox.sandbox import MODES, Mode, Sandbox
from compnets.laws.training.stale_copies import stale_copy
from compnets.subjects.leaves import Tensors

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
        modes: Iterable[Mode] = MODES,
    ) -> None:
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
        self.name, self._modes, self._namespace = name, checked_modes(modes), caller_globals()

    def _options(self) -> dict[str, Any]:
        if self._other or any(callable(each.bypass) for each in self._branches):
            return {}
        return {
            "branches": {each.path: each.bypass for each in self._branches},
            "any_weights": self._any_weights,
            "tolerance": self._tolerance,
            "name": self.name,
            "modes": self._modes,
        }

    def _reference(self) -> str | None:
        return Passthrough.name if self._options() else reference_to(self, self._namespace)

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
        return [self._clause(sandbox, self._branches)]

    def _clause(self, sandbox: Sandbox, branches: list[Component]) -> Clause:
        return Clause(
            self.name,
            "f(x) = the reference on x" if self._other else "f(x) = f(x) without the added branches",
            partial(self._sides, sandbox, branches),
            modes=self._modes,
            floor=self._tolerance,
            hint=_ZEROED if any(each.bypass == "zero" for each in branches) else "",
            strengths=STRENGTHS if self._any_weights else (),
            effort=EFFORT,
        )

    def _search(self, profile: Profile, options: Options) -> Verdict:
        verdict = super()._search(profile, options)
        if verdict.outcome != "passed" or self._any_weights:
            return verdict
        for branches in [[each] for each in self._branches] or [[]]:
            if not self._can_differ(profile, options, branches):
                what = f"bypassing {branches[0].path}" if branches else "taking the reference instead"
                return Verdict(
                    "inconclusive", f"{what} changes nothing at other weights either, so nothing was tested"
                )
        return verdict

    def _can_differ(self, profile: Profile, options: Options, branches: list[Component]) -> bool:
        clause = replace(self._clause(profile.sandbox, branches), floor=0.0)
        judge, trials = Judge(profile, clause), Trials(profile, clause, options)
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
