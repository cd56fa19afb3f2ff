"""A second model that should equal the first. It is made once for each set of weights and each mode."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from compnets._support.errors import USER_FAULTS, CompnetsError, describe
from compnets.engine.judge.cases import Via
from compnets.engine.law import (
    Case,
    Inapplicable,
    Model,
    Profile,
    Tensors,
    Trial,
)
from compnets.engine.sandbox.sandbox import ModelRaised, Sandbox, Setting, default_dtype
from compnets.engine.sandbox.snapshot import Snapshot
from compnets.laws.real_positions import at_real_positions
from compnets.subjects.display import show_shapes

# Another kernel for one function, such as a fast exponential, differs by up to this share beyond rounding.
KERNEL_FLOOR = 1e-5


@dataclass
class Counterpart:
    call: Via
    modules: list[nn.Module]  # whose state is put back before each call
    parts: Mapping[str, nn.Module] = field(default_factory=dict)  # by the paths of the first model's

    def __post_init__(self) -> None:
        self._snapshots = [Snapshot(m) for m in self.modules if not isinstance(m, torch.jit.ScriptModule)]
        held = [data for each in self._snapshots for data in _buffers(each)]
        self._buffers = [(data, data.clone()) for data in held]

    def reset(self) -> None:
        for snapshot in self._snapshots:
            snapshot.restore()
        for data, value in self._buffers:
            data.copy_(value)


class Counterparts:
    def __init__(self, profile: Profile, title: str, make: Callable[[], Counterpart]) -> None:
        """`make` finds the sandbox's module in the setting under test. Messages call its result `title`."""
        self._profile, self._sandbox, self._title, self._make = profile, profile.sandbox, title, make
        self._made: list[tuple[Setting, Counterpart]] = []

    def current(self) -> Counterpart:
        """For the sandbox's present setting."""
        setting = self._sandbox.setting
        for earlier, counterpart in self._made:
            if earlier.same_as(setting):
                return counterpart
        self._sandbox.reset(seed=0)
        with default_dtype(setting.precision):  # so that a factory builds it as wide as the first now is
            self._made.append((setting, self._make()))
        return self._made[-1][1]

    def parts(self, trial: Trial) -> Mapping[str, nn.Module]:
        self._sandbox.load(Setting(trial.weights, trial.mode))
        return self.current().parts

    def sides(self, model: Model, case: Case) -> tuple[Tensors, Tensors]:
        second = self.ready()
        left, right = self.left(model, case), self.at_real_positions(model, case.x, model(case.x, second))
        if missing := [name for name in left if name not in right]:
            raise CompnetsError(f"{self._title} returns {', '.join(right)}, and not {missing[0]}")
        return left, right

    def left(self, model: Model, case: Case) -> Tensors:
        return self.at_real_positions(model, case.x, model(case.x))

    def ready(self) -> Via:
        """The current one's forward from its first state. What it raises is not laid to the first model."""
        counterpart = self.current()
        counterpart.reset()

        def call(values: Tensors) -> Tensors:
            try:
                return counterpart.call(values)
            except Inapplicable:
                raise
            except USER_FAULTS as error:
                case = f"{show_shapes(values)} in {self._sandbox.setting.mode} mode"
                raise ModelRaised(f"{self._title} raised on {case}: {describe(error)}") from error

        return call

    def at_real_positions(self, model: Model | Profile, values: Tensors, outputs: Tensors) -> Tensors:
        return at_real_positions(self._profile.signature, model.outputs, values, outputs)


def copy_of(sandbox: Sandbox) -> nn.Module:
    # `deepcopy` refuses a tensor that was computed from a weight, such as the one that weight_norm keeps.
    held = (value for part in sandbox.module.modules() for value in vars(part).values())
    computed = {id(t): t.detach().clone() for t in held if isinstance(t, Tensor) and not t.is_leaf}
    try:
        return copy.deepcopy(sandbox.module, computed)
    except USER_FAULTS as error:
        raise CompnetsError(f"the model cannot be copied for the transform: {describe(error)}") from error


def _buffers(snapshot: Snapshot) -> list[Tensor]:
    """What a forward may write to. An expanded tensor cannot be written."""
    return [
        snapshot.data[name]
        for name, tensor in snapshot.tensors.items()
        if not isinstance(tensor, nn.Parameter) and 0 not in tensor.stride()
    ]
