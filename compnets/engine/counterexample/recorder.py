"""Recording what goes into and comes out of every submodule."""

from collections import defaultdict
from collections.abc import Mapping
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


class Recorder:
    def __init__(self, *parts: Mapping[str, nn.Module]) -> None:
        """Each of `parts` holds the submodules of one model, by path."""
        self.tapes: list[Tape] = []
        self._running: list[str] = []
        self._room = MOST_NUMBERS
        self._paths: dict[nn.Module, str] = {}
        for path, part in (item for named in parts for item in named.items()):
            plain = ".".join(name for name in path.split(".") if name not in _WRAPPERS)
            is_wrapper = any(name in _WRAPPERS for name in part._modules)
            if plain and not is_wrapper and not isinstance(part, torch.jit.ScriptModule):
                self._paths[part] = plain

    def run(self, forward: Via, inputs: Tensors) -> Tensors:
        """The hooks last for this one call, since the sandbox's reset before each would remove them."""
        self.tapes.append(Tape(inputs))
        self._running = [""]
        with ExitStack() as hooks:
            for part, path in self._paths.items():
                before = partial(self._before, path)
                hooks.enter_context(part.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(part.register_forward_hook(partial(self._after, path)))
            return forward(inputs)

    def watching(self, model: Model, forward: Via) -> Model:
        return _Watched(self, model, forward)

    def _before(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._keep(Point(self._running[-1], before=path), (args, kwargs))
        self._running.append(path)

    def _after(self, path: str, module: nn.Module, args: Any, output: Any) -> None:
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
    def __init__(self, recorder: Recorder, model: Model, forward: Via) -> None:
        self._recorder, self._model, self._forward = recorder, model, forward
        self.signature, self.outputs, self.elements = model.signature, model.outputs, model.elements

    def __call__(self, values: Tensors, via: Via | None = None) -> Tensors:
        return self._model(values, partial(self._recorder.run, via or self._forward))
