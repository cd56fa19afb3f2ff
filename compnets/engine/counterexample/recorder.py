"""Recording what goes into and comes out of every submodule."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from compnets.engine.judge.cases import Model, Via
from compnets.engine.sandbox.places import Place, current_place
from compnets.subjects.leaves import Tensors, tensors_in

MOST_NUMBERS = 200_000_000  # a few gigabytes; past it, the fault is not located
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


@dataclass(frozen=True)
class Point:
    """A submodule's output or, with `before`, what it gives to another."""

    submodule: str
    before: str | None = None

    def encloses(self, other: "Point") -> bool:
        """Whether this is the output of a submodule within which the other lies."""
        is_within = other.submodule.startswith(f"{self.submodule}.")
        return self.before is None and (
            is_within or (other.submodule == self.submodule and bool(other.before))
        )


@dataclass
class Tape:
    """One call of the model: what passed each point, from which line, and in which order."""

    inputs: Tensors
    seen: dict[Point, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    lines: dict[Point, list[Place]] = field(default_factory=lambda: defaultdict(list))
    order: list[tuple[Point, int]] = field(default_factory=list)


class Recorder(ExitStack):
    def __init__(self, model: nn.Module, companions: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.tapes: list[Tape] = []
        self._running: list[str] = []
        self._room = MOST_NUMBERS
        named = {id(part): (path, part) for path, part in (*companions.items(), *model.named_modules())}
        for path, part in named.values():
            plain = ".".join(name for name in path.split(".") if name not in _WRAPPERS)
            is_wrapper = any(name in _WRAPPERS for name in part._modules)
            if plain and not is_wrapper and not isinstance(part, torch.jit.ScriptModule):
                self.enter_context(
                    part.register_forward_pre_hook(partial(self._before, plain), with_kwargs=True)
                )
                self.enter_context(part.register_forward_hook(partial(self._after, plain)))

    def run(self, inputs: Tensors, forward: Callable[[], Tensors]) -> Tensors:
        self.tapes.append(Tape(inputs))
        self._running = [""]
        try:
            return forward()
        finally:
            self._running = []

    def watching(self, model: Model) -> Model:
        return _Watched(self, model)

    def _before(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._running:
            self._keep(Point(self._running[-1], before=path), (args, kwargs))
            self._running.append(path)

    def _after(self, path: str, module: nn.Module, args: Any, output: Any) -> None:
        if self._running:
            self._keep(Point(self._running.pop()), output)

    def _keep(self, point: Point, values: Any) -> None:
        found = next((t for t in tensors_in(values, "").values() if t.is_floating_point()), None)
        if found is None or found.is_nested:
            return
        self._room -= found.numel()
        if self._room < 0:
            raise MemoryError
        tape = self.tapes[-1]
        tape.order.append((point, len(tape.seen[point])))
        tape.seen[point].append(found.detach().clone())
        tape.lines[point].append(current_place({}))


class _Watched:
    def __init__(self, recorder: Recorder, model: Model) -> None:
        self._recorder, self._model = recorder, model
        self.signature, self.outputs, self.elements = model.signature, model.outputs, model.elements

    def __call__(self, values: Tensors, via: Via | None = None) -> Tensors:
        return self._recorder.run(values, partial(self._model, values, via))
