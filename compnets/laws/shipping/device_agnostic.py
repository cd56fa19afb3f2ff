"""A model makes its tensors on the device that it was moved to."""

from functools import partial

import torch

from compnets._support.errors import CompnetsError, describe
from compnets.engine.law import (
    Clause,
    Judgement,
    Law,
    Predicate,
    Profile,
    Scope,
    Tensors,
    Trial,
)
from compnets.engine.sandbox.places import module_paths, raising_place
from compnets.engine.sandbox.sandbox import ModelRaised, Sandbox, Setting
from compnets.laws.shipping.simulated_device import SIMULATED, SimulatedDevice, WrongDevice

EFFORT = 0.05  # the simulation is slow, and a misplaced tensor shows on the first case that reaches it
_HINT = "Pass device=x.device where it is made, or register it as a buffer"


class DeviceAgnostic(Law):
    """Moved to a simulated accelerator, the model never mixes it with the CPU. This needs no GPU.

    >>> import compnets, torch
    >>> subject = compnets.Subject(lambda x: x + torch.ones(4), compnets.features(4))
    >>> compnets.check(subject, [compnets.DeviceAgnostic()]).outcome
    'falsified'
    """

    name = "device-agnostic"
    _simulates_device = True

    def _clauses(self, profile: Profile) -> list[Clause]:
        if profile.sandbox.device.type != "cpu":
            raise CompnetsError("device-agnostic needs the model on the CPU")
        profile.leave_out(
            "the backward pass, and code that runs only on a device of one kind, as behind is_cuda"
        )
        equation = "f.to(device)(x.to(device)) runs, and its output is on that device"
        test = partial(_test, profile.sandbox)
        return [
            Predicate(
                self.name,
                equation,
                test,
                scope=Scope(modes=self._modes, strengths=(), second_calls=False, effort=EFFORT),
            )
        ]


def _test(sandbox: Sandbox, trial: Trial) -> Judgement:
    device = SimulatedDevice()

    def moved(values: Tensors) -> None:
        # The real `to`, so that a model which overrides it to move its own tensors is credited.
        with device, torch.no_grad():
            sandbox.module.to(SIMULATED)
        with device:
            there = {n: x if n in sandbox.caller.stay_on_cpu else x.to(SIMULATED) for n, x in values.items()}
            outputs = sandbox.call(there)
        if not all(device.holds(y) for y in outputs.values()):
            raise WrongDevice("the output is on the CPU")

    sandbox.load(Setting(mode=trial.mode), {})
    try:
        sandbox.run(moved, sandbox.prepare(trial.case.x), trial.case.seed)
    except ModelRaised as error:
        if not isinstance(cause := error.__cause__, WrongDevice):
            raise
        message = f"{describe(cause).removeprefix('WrongDevice: ')}. {_HINT}"
        return Judgement(
            "violated", message=message, place=raising_place(cause, module_paths(sandbox.module))
        )
    return Judgement("held")
