"""What a transform makes of a copy of the model, and which gradients the two have in common."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from compnets._support.errors import USER_FAULTS, CompnetsError, describe
from compnets.engine.judge.cases import Via
from compnets.engine.judge.comparison import Pair
from compnets.engine.judge.gradient import (
    GRADIENTS,
    INPUT,
    differentiating,
    flattened,
    gradients_of,
    linear_loss,
    owner_at,
    real_inputs,
)
from compnets.engine.law import (
    Case,
    Inapplicable,
    Judgement,
    Mode,
    Model,
    Profile,
    Tensors,
    Trial,
)
from compnets.engine.probe.reading import AWAKE
from compnets.engine.sandbox.eager import is_compiled
from compnets.engine.sandbox.places import definition_of
from compnets.engine.sandbox.sandbox import Setting
from compnets.engine.sandbox.snapshot import Snapshot
from compnets.laws.shipping.counterparts import Counterpart, Counterparts, copy_of
from compnets.laws.shipping.exporting import OnLeaves, usual_input
from compnets.laws.shipping.ports import Port
from compnets.laws.shipping.transforms import Transform, within_compiler_limit

COPY = "the copy of "  # before a parameter's name
NOTICEABLE = 0.01  # of the worst gap; a parameter whose gradient is further off than this is wrong too


@dataclass
class Made(Counterpart):
    weights: Tensors | None = None  # the copy's parameters, if the transform left every tensor as it was
    is_whole: bool = False  # and the result is a module that holds just those
    is_compiled: bool = False


class Transformed(Counterparts):
    def __init__(self, profile: Profile, transform: Transform, tolerance: float) -> None:
        super().__init__(profile, f"the result of the transform {transform.name}", self._apply)
        self.transform, self._tolerance = transform, tolerance

    def current(self) -> Made:
        made = super().current()
        assert isinstance(made, Made)
        return made

    def probe(self, mode: Mode) -> Made:
        """At weights where no branch is zero, so that merging one shows."""
        self._sandbox.load(Setting(AWAKE, mode))
        return self.current()

    def _apply(self) -> Made:
        sandbox, name = self._sandbox, self.transform.name
        given = copy_of(sandbox)
        parameters: Tensors = dict(given.named_parameters())
        before = _contents(given)
        paths = {part: path for path, part in given.named_modules()}
        try:
            result = self.transform.apply(given, self._profile)
        except USER_FAULTS as error:
            raise CompnetsError(f"the transform {name} raised: {describe(error)}") from error
        if not callable(result):
            raise CompnetsError(f"the transform {name} must return a model, not {type(result).__name__}")
        module = result if isinstance(result, nn.Module) else given
        if module is not given and sandbox.setting.mode == "eval":
            with suppress(NotImplementedError):  # an exported program has its mode built in
                module.eval()
        compiled = is_compiled(result, given)
        # A transform may unwrap the model, as PEFT's merge does. The parts keep the paths that they had.
        parts = dict(module.named_modules(prefix=paths.get(module, "")))
        if isinstance(self.transform.function, Port):
            parts = self.transform.function.counterparts(module)
        is_untouched = _are_same(before, _contents(given))
        held = {id(each) for each in Snapshot(module).tensors.values()} if module is result else None
        return Made(
            partial(self._call, result, self._dtype_of(module), compiled),
            list({id(each): each for each in (given, module)}.values()),
            {} if compiled else parts,  # hooks would make it compile again
            parameters if is_untouched else None,
            is_untouched and held == set(before),
            compiled,
        )

    def _dtype_of(self, module: nn.Module) -> torch.dtype | None:
        """That of its inputs, if the transform has cast the whole model."""
        own, cast = (
            {p.dtype for p in m.parameters() if p.is_floating_point()} for m in (self._sandbox.module, module)
        )
        if len(cast) != 1 or cast <= own:
            return None
        (dtype,) = cast
        if torch.finfo(dtype).eps > torch.finfo(self._sandbox.dtype).eps and not self._tolerance:
            raise CompnetsError(
                f"the transform {self.transform.name} casts the model to {dtype}, which changes its outputs. "
                "Say by what share it may, as in Equivalent(transform, tolerance=0.05)"
            )
        return dtype

    def _call(self, result: Any, dtype: torch.dtype | None, compiled: bool, values: Tensors) -> Tensors:
        if isinstance(result, OnLeaves):
            return result(values)
        if dtype:
            values = {name: x.to(dtype) if x.is_floating_point() else x for name, x in values.items()}
        caller = self._sandbox.caller
        with within_compiler_limit(compiled):
            return caller.outputs(caller.returned(result, values))


class SharedGradients:
    """Those of the inputs, and of the parameters if the transform has left them alone. False if none."""

    def __init__(self, profile: Profile, second: Transformed, mode: Mode) -> None:
        self._profile, self._sandbox, self._second = profile, profile.sandbox, second
        made = second.probe(mode)
        self._names = [name for name, p in (made.weights or {}).items() if p.requires_grad]
        try:
            values = self._sandbox.prepare(usual_input(profile))
            found = self._sandbox.run(partial(self._raw, second.ready(), made.weights or {}), values)
        except (CompnetsError, Inapplicable) as error:
            profile.notes.append(f"gradients were not checked, since {error}")
            found = {}
        reached = [name for name, gradient in found.items() if gradient is not None]
        self._inputs = [name for name in reached if name not in self._names]
        # In a model that is otherwise the same, a parameter that has lost its gradient is a fault.
        if not (made.is_whole and reached):
            self._names = [name for name in self._names if name in reached]
        if self and (left_out := len(self._sandbox.trainable) - len(self._names)):
            profile.notes.append(
                f"{left_out} parameters have no counterpart, so their gradients were left out"
            )

    def __bool__(self) -> bool:
        return bool(self._names or self._inputs)

    def left(self, model: Model, case: Case) -> Tensors:
        return model(case.x, partial(self._row, self._sandbox.call, {}))

    def sides(self, model: Model, case: Case) -> tuple[Tensors, Tensors]:
        forward, weights = self._second.ready(), self._second.current().weights
        if self._names and weights is None:
            raise Inapplicable("at these weights the transform changes the parameters")
        return self.left(model, case), model(case.x, partial(self._row, forward, weights or {}))

    def owner(self, position: tuple[int, ...]) -> str:
        return f"the gradient of {owner_at(position, self._parameters)}"

    def explain(self, trial: Trial, judgement: Judgement) -> Judgement:
        """Backward starts at the last parameter, so the last that is wrong is nearest the fault."""
        if judgement.place or not (judgement.comparison and judgement.position):
            return judgement
        pair, parameters = judgement.comparison.pairs[GRADIENTS], self._parameters
        count = sum(each.numel() * (1 + each.is_complex()) for each in parameters.values())
        wrong = (pair.gap[0, :count].abs() > NOTICEABLE * pair.error).nonzero()
        if not len(wrong):
            return judgement
        path = owner_at((0, int(wrong[-1])), parameters).rpartition(".")[0]
        return replace(judgement, place=definition_of(self._sandbox.module, path))

    @property
    def _parameters(self) -> Tensors:
        return {name: self._sandbox.trainable[name] for name in self._names}

    def _row(self, forward: Via, copies: Tensors, values: Tensors) -> Tensors:
        found = self._raw(forward, copies, values)
        sources = self._parameters | {name: values[name.removeprefix(INPUT)] for name in self._inputs}
        return flattened({name: found[name] for name in sources}, sources)

    def _raw(self, forward: Via, copies: Tensors, values: Tensors) -> dict[str, Tensor | None]:
        with differentiating():
            inputs = {INPUT + name: x for name, x in real_inputs(self._profile.signature, values).items()}
            outputs = forward({name: x.clone() for name, x in values.items()})
            loss = linear_loss(self._second.at_real_positions(self._profile, values, outputs))
            twins = {COPY + name: copies[name] for name in self._names if name in copies}
            found = gradients_of(loss, self._parameters | inputs | twins)
        # A lambda or a hook in the copy may still use the original's parameter, so both can have a share.
        for name in self._names:
            shares = [g.to_dense() for g in (found[name], found.pop(COPY + name, None)) if g is not None]
            found[name] = torch.stack(shares).sum(0) if shares else None
        return found


def _contents(module: nn.Module) -> dict[int, Tensor]:
    return {id(tensor): tensor.detach().clone() for tensor in Snapshot(module).tensors.values()}


def _are_same(before: dict[int, Tensor], after: dict[int, Tensor]) -> bool:
    return before.keys() == after.keys() and all(
        value.dtype == after[key].dtype and Pair(value, after[key]).identical for key, value in before.items()
    )
