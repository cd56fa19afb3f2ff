"""What a transform makes of a copy of the model."""

from contextlib import nullcontext, suppress
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from compnets._support.errors import USER_FAULTS, CompnetsError, describe
from compnets.engine.judge.comparison import Pair
from compnets.engine.law import Mode, Profile, Tensors
from compnets.engine.probe.reading import AWAKE
from compnets.engine.sandbox.eager import is_compiled
from compnets.engine.sandbox.sandbox import Setting
from compnets.engine.sandbox.snapshot import Snapshot
from compnets.laws.shipping.counterparts import Counterpart, Counterparts, copy_of
from compnets.laws.shipping.exporting import OnLeaves
from compnets.laws.shipping.pairing import Pairing, originals, through_port
from compnets.laws.shipping.ports import Port
from compnets.laws.shipping.transforms import Transform, within_compiler_limit


@dataclass
class Made(Counterpart):
    _: KW_ONLY
    pairing: Pairing
    is_whole: bool  # it is a module that holds the model's weights and no others
    is_compiled: bool


class Transformed(Counterparts):
    def __init__(self, profile: Profile, transform: Transform, tolerance: float) -> None:
        super().__init__(profile, f"the result of the transform {transform.name}", self._apply)
        self.transform, self._tolerance = transform, tolerance
        self._originals: dict[str, str] | None = None  # found at the first weights, which are the probe's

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
        pairing, is_whole = self._copies_in(module)
        if not pairing.theirs and _are_same(before, _contents(given)):
            held = {id(each) for each in Snapshot(module).tensors.values()} if module is result else None
            pairing, is_whole = Pairing.of(sandbox.trainable), held == set(before)
            for key, stand_in in pairing.stand_ins.items():
                pairing.add(parameters[key], stand_in)
        return Made(
            partial(self._call, result, self._dtype_of(module), compiled),
            list({id(each): each for each in (given, module)}.values()),
            {} if compiled else parts,  # hooks would make it compile again
            pairing=pairing,
            is_whole=is_whole and module is result,
            is_compiled=compiled,
        )

    def _copies_in(self, module: nn.Module) -> tuple[Pairing, bool]:
        """The parameters that were made from the model's, and whether that is all that the module holds."""
        sandbox, port = self._sandbox, self.transform.function
        if isinstance(port, Port):
            pairing = through_port(port, sandbox.module, sandbox.trainable, module)
            if pairing.theirs:
                return pairing, True
        pairing = Pairing.of(sandbox.trainable)
        if isinstance(module, torch.jit.ScriptModule):
            return pairing, False
        theirs = Snapshot(module).tensors
        if self._originals is None:
            self._originals = originals(Snapshot(sandbox.module).tensors, theirs)
        for name, original in self._originals.items():
            if name in theirs and original in pairing.stand_ins:
                pairing.add(theirs[name], pairing.stand_ins[original])
        return pairing, bool(self._originals)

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
        with within_compiler_limit(self._profile) if compiled else nullcontext():
            return caller.outputs(caller.returned(result, values))


def _contents(module: nn.Module) -> dict[int, Tensor]:
    return {id(tensor): tensor.detach().clone() for tensor in Snapshot(module).tensors.values()}


def _are_same(before: dict[int, Tensor], after: dict[int, Tensor]) -> bool:
    return before.keys() == after.keys() and all(
        value.dtype == after[key].dtype and Pair(value, after[key]).identical for key, value in before.items()
    )
