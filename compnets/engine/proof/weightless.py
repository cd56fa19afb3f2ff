"""A model whose weights are on the meta device. It can be proved, and it cannot be searched."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from compnets._support.errors import CompnetsError
from compnets._support.garbage import rarely_collecting
from compnets._support.randomness import seed_everything, seeded
from compnets.engine.probe.cost import Census
from compnets.engine.proof.trusted import concrete
from compnets.engine.proof.trusted.stops import PAST_THE_TABLE, RAISED
from compnets.engine.sandbox.calling import Caller
from compnets.engine.sandbox.options import Options
from compnets.engine.sandbox.sandbox import ModelRaised, Sandbox, Setting, Watcher
from compnets.engine.sandbox.snapshot import Snapshot
from compnets.engine.sandbox.watchdog import Watchdog
from compnets.subjects.axes import RETURN
from compnets.subjects.display import show_shapes
from compnets.subjects.leaves import Tensors
from compnets.subjects.subject import Subject, adapters_of

NEEDS_WEIGHTS = "no proof covers this, and without weights nothing can be searched"
NOT_SEARCHED = "NaN in the output, and whatever else was not proved: without weights no case was run"


class Unfollowed(CompnetsError):
    """The prover stopped, and there are no weights with which to run the model in its place."""


def is_weightless(model: Any) -> bool:
    return isinstance(model, nn.Module) and any(parameter.is_meta for parameter in model.parameters())


class Weightless(Sandbox):
    """Its forward gives zeros of the right shapes, which is all that a profile needs."""

    is_weightless = True

    def __init__(self, subject: Subject, module: nn.Module, options: Options) -> None:
        self.subject, self.module, self.caller = subject, module, Caller(subject, module, options.seed)
        self.options, self.watchdog, self.setting = options, Watchdog(options.timeout), Setting()
        self.sparse, self.trainable, self.movable = [], {}, {}
        self.pristine = Snapshot(module, adapters_of(subject))
        self.large, self.device = True, torch.device("cpu")
        self.dtype = next((p.dtype for p in module.parameters() if p.is_floating_point()), self.caller.dtype)

    def load(self, setting: Setting, overrides: Mapping[str, Tensor] | None = None) -> None:
        self.setting = Setting(mode=setting.mode, half=setting.half)

    def reset(self, seed: int) -> None:
        self.pristine.restore()
        self.module.train(self.setting.mode == "train")
        seed_everything(seed)

    def held(self) -> Mapping[str, Tensor]:
        return {name: tensor for name, tensor in self.pristine.tensors.items() if not tensor.is_meta}

    def left_traces(self) -> bool:
        return False

    def returned(self, values: Tensors) -> Any:
        """Under names from which `tensors_in` makes the outputs' own."""
        outputs = self.forward(values)
        return outputs.get(RETURN, {name.removeprefix(f"{RETURN}."): y for name, y in outputs.items()})

    @rarely_collecting()
    def forward(self, values: Tensors, seed: int = 0, watcher: Watcher | None = None) -> Tensors:
        def call(inputs: Tensors) -> Tensors:
            with watcher if isinstance(watcher, TorchFunctionMode) else nullcontext():
                return self.call(inputs)

        def traced(inputs: Tensors) -> concrete.Trace:
            history = concrete.History(held=self.held)
            return concrete.trace(
                lambda: call(inputs), self.module, labelled=[], known=[*inputs.values()], history=history
            )

        trace = self.run(traced, values, seed)
        if trace.stop and trace.stop.reason.startswith((RAISED, PAST_THE_TABLE)):
            raise ModelRaised(f"on {show_shapes(values)}, {trace.stop}")
        if trace.stop:
            raise Unfollowed(f"not proved in {self.setting.mode} mode: {trace.stop}")
        if isinstance(watcher, Census):
            watcher.operations = trace.operations
        return {name: torch.zeros(()).expand(reads.shape) for name, reads in trace.outputs.items()}


@contextmanager
def open_weightless(subject: Subject, options: Options) -> Iterator[Sandbox]:
    assert isinstance(subject.model, nn.Module)
    with seeded(options.seed), torch.inference_mode(False):
        sandbox = Weightless(subject, subject.model, options)
        try:
            with sandbox.watchdog.watching():
                yield sandbox
        finally:
            sandbox.pristine.restore()
