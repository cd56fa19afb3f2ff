"""Backward computes the derivative of the forward."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from torch import nn

from compnets._support.errors import CompnetsError
from compnets._support.modules import find_modules
from compnets._support.wording import some_of
from compnets.engine.law import (
    Clause,
    Equation,
    Judgement,
    Law,
    Modes,
    Predicate,
    Profile,
    Remarks,
    Scope,
    Trial,
)
from compnets.engine.sandbox.draw_log import REDRAWN
from compnets.engine.sandbox.places import Place, definition_of
from compnets.laws.training.derivatives import Cuts, Derivatives
from compnets.laws.training.finite_gradients import FiniteGradients
from compnets.laws.training.strides import Strides, layout_of
from compnets.subjects.domains import Constant, Real

# A wrong derivative shows on nearly any input, and a trial costs several forwards in float64.
FINITE_EFFORT, DERIVATIVE_EFFORT, STRIDES_EFFORT = 0.15, 0.1, 0.03
_IF_MEANT = "If that is meant, use Gradients"


class Gradients(Law):
    """The gradients of inputs and parameters are finite, and agree with the forward's own differences.

    Random draws are held fixed, and kinks, ties and routing raise no alarm. A `detach` or a straight-through
    estimator does, with its place, until it is exempted. The gradients must also stay the same when the
    inputs, or the gradient that comes in at the outputs, are sliced, transposed or expanded in memory.

    >>> import compnets, torch
    >>> subject = compnets.Subject(lambda x: x + (x.round() - x).detach(), example=torch.randn(3, 4))
    >>> laws = compnets.Gradients(), compnets.Gradients(allow_detach=True)
    >>> [result.outcome for result in compnets.check(subject, laws).results]
    ['falsified', 'passed']

    Args:
        ignore: Paths of submodules whose backward is meant to differ. What surrounds them is still checked.
        allow_detach: Take what `detach` and `.data` return as constants, wherever they are.
        modes: Those to check.
    """

    name = "gradients"

    def __init__(
        self, ignore: Sequence[str] | str = (), *, allow_detach: bool = False, modes: Modes = None
    ) -> None:
        super().__init__(modes=modes)
        self._ignore = [ignore] if isinstance(ignore, str) else list(ignore)
        self._allow_detach = bool(allow_detach)

    def _clauses(self, profile: Profile) -> list[Clause]:
        module = profile.sandbox.module
        if not (profile.sandbox.trainable or profile.signature.of_kind(Real)):
            raise CompnetsError("this law does not apply: the model has no parameter and no real input")
        ignored = {path: part for each in self._ignore for path, part in find_modules(module, each).items()}
        called = [inner for path, part in ignored.items() for inner in _called(path, part).values()]
        cuts = Cuts(tuple(called), (lambda place: True) if self._allow_detach else None)
        if ignored:
            profile.leave_out(f"the backward of {some_of(ignored)}, which `ignore` exempts")
        if self._allow_detach:
            profile.leave_out("what a detach cuts off, which `allow_detach` exempts")
        leaves = profile.signature.leaves.values()
        if fixed := [
            each.name
            for each in leaves
            if isinstance(each.domain, Constant) and each.example.is_floating_point()
        ]:
            profile.leave_out(f"the gradients of {some_of(fixed)}, whose values are fixed")
        finite, derivatives, strides = FiniteGradients(profile), Derivatives(profile), Strides(profile)
        # Ties and zeros are where a sound model has kinks.
        scope = Scope(modes=self._modes, generic=True, second_calls=False)
        return [
            Predicate(
                "finite",
                "finite outputs have finite gradients",
                finite.judge,
                scope=replace(scope, prepare=finite.prepare, effort=FINITE_EFFORT),
                remarks=Remarks(explain=finite.explain),
            ),
            Predicate(
                "derivative",
                "backward's slope in a direction v = (f(x + hv) - f(x - hv)) / 2h",
                partial(derivatives.judge, cuts=cuts),
                scope=replace(scope, effort=DERIVATIVE_EFFORT),
                remarks=Remarks(explain=_Blame(module, derivatives, cuts)),
            ),
            Equation(
                "strided gradient",
                "backward(a gradient that is not contiguous) = backward(a contiguous copy of it)",
                strides.incoming,
                scope=replace(scope, effort=STRIDES_EFFORT),
                remarks=Remarks(
                    detail=lambda case: f"the incoming gradient is {layout_of(case)}",
                    owner=strides.owner,
                    explain=strides.explain,
                    locatable=False,
                ),
                excused="incoming gradients that are not contiguous, since no output has a gradient",
            ),
            Equation(
                "strided inputs",
                "outputs and gradients on inputs that are not contiguous = those on contiguous copies",
                strides.inputs,
                scope=replace(scope, effort=STRIDES_EFFORT),
                remarks=Remarks(
                    detail=lambda case: f"the inputs are {layout_of(case)}",
                    locatable=False,
                ),
                excused="inputs that are not contiguous",
            ),
        ]


class _Blame:
    """Finds the fault by exempting everything else."""

    def __init__(self, module: nn.Module, derivatives: Derivatives, cuts: Cuts) -> None:
        self._module, self._derivatives, self._cuts = module, derivatives, cuts

    def __call__(self, trial: Trial, judgement: Judgement) -> Judgement:
        place, cause = self._cause(trial)
        return replace(judgement, message=f"{judgement.message}; {cause}", place=place)

    def _cause(self, trial: Trial) -> tuple[Place, str]:
        if place := self._derivatives.redrawn(trial):
            return place, REDRAWN
        if place := self._detach(trial):
            return place, f"a detach in {place} cuts the gradient. {_IF_MEANT}(allow_detach=True)"
        place = definition_of(self._module, self._submodule(trial))
        remedy = f". {_IF_MEANT}(ignore=[{place.submodule!r}])" if place.submodule else ""
        return place, f"the backward of {place} is wrong, or cuts the gradient{remedy}"

    def _fails(self, trial: Trial, cuts: Cuts) -> bool:
        try:
            return self._derivatives.judge(trial, cuts).status == "violated"
        except CompnetsError:
            return True  # so nothing is learned, and the blame goes no deeper

    def _detach(self, trial: Trial) -> Place | None:
        if self._cuts.is_held or self._fails(trial, replace(self._cuts, is_held=lambda place: True)):
            return None
        for suspect in list(self._derivatives.detaches):  # some do no harm, as on a maximum that cancels
            if self._fails(trial, replace(self._cuts, is_held=suspect.__ne__)):
                return suspect
        return None

    def _submodule(self, trial: Trial) -> str:
        path, exempt = "", self._cuts.modules

        def fails_without(modules: Iterable[nn.Module]) -> bool:
            return self._fails(trial, replace(self._cuts, modules=(*exempt, *modules)))

        while children := _children(path, self._module.get_submodule(path)):
            if fails_without(children.values()):  # so it is in this module's own code
                break
            siblings = {name: [children[other] for other in children if other != name] for name in children}
            culprit = next((name for name in children if fails_without(siblings[name])), None)
            if culprit is None:
                break
            path, exempt = culprit, (*exempt, *siblings[culprit])
        return path


def _children(path: str, module: nn.Module) -> dict[str, nn.Module]:
    named = ((f"{path}.{name}".lstrip("."), child) for name, child in module.named_children())
    return {inner: part for name, child in named for inner, part in _called(name, child).items()}


def _called(path: str, module: nn.Module) -> dict[str, nn.Module]:
    """The module, or the members of one that is only a container."""
    return _children(path, module) if isinstance(module, nn.ModuleList | nn.ModuleDict) else {path: module}
