"""Places in a model's code: a submodule, its class, and a file and line that its author can open."""

import contextlib
import inspect
import os
import traceback
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import nn

from compnets.engine.sandbox.dispatch import Interceptor
from compnets.subjects.modules import forward_of

# Nobody mends a fault in torch's layers or in our own files, so a place is the nearest line outside them.
_NOT_THE_MODELS = (f"{Path(torch.__file__).parent}{os.sep}", contextlib.__file__, "<")
_OURS = Path(__file__).parents[2]
_SANDBOX = str(Path(__file__).with_name("sandbox.py"))


@dataclass(frozen=True)
class Place:
    submodule: str = ""  # "" is the model's own forward
    source: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        code = f" ({Path(self.source).name}, line {self.line})" if self.source else ""
        return (self.submodule or "the model's own forward") + code


def module_paths(module: nn.Module) -> dict[int, str]:
    return {id(part): path for path, part in module.named_modules()}


def current_place(paths: Mapping[int, str]) -> Place:
    """Of the operation that is running now."""
    return _place_in(traceback.walk_stack(inspect.currentframe()), paths)


def raising_place(error: BaseException, paths: Mapping[int, str]) -> Place:
    return _place_in(reversed(list(traceback.walk_tb(error.__traceback__))), paths)


def definition_of(model: nn.Module, path: str) -> Place:
    """Of a submodule's forward; for one of torch's layers, of the nearest owner that is not."""
    names = path.split(".") if path else []
    for depth in range(len(names), -1, -1):
        forward = forward_of(model.get_submodule(".".join(names[:depth])))
        code = getattr(inspect.unwrap(forward), "__code__", None)
        if code and is_models_code(code.co_filename):
            return Place(path, code.co_filename, code.co_firstlineno)
    code = getattr(forward_of(model.get_submodule(path)), "__code__", None)
    return Place(path, code.co_filename, code.co_firstlineno) if code else Place(path)


class LastComputed(Interceptor):
    """The line of a layer's forward on which it last computed anything, as opposed to viewing it."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self._layer, self._code = layer, getattr(forward_of(layer), "__code__", None)
        self.line: int | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for frame, line in () if func.is_view else traceback.walk_stack(inspect.currentframe()):
            if frame.f_code is self._code and frame.f_locals.get("self") is self._layer:
                self.line = line
        return func(*args, **(kwargs or {}))


def _place_in(frames: Iterable[tuple[FrameType, int]], paths: Mapping[int, str]) -> Place:
    """`frames` run from the innermost outwards, and those beyond the sandbox are not the model's."""
    submodule, source, line = None, None, None
    for frame, number in frames:
        file = frame.f_code.co_filename
        if file == _SANDBOX or (source and submodule is not None):
            break
        if source is None and is_models_code(file):
            source, line = file, number
        if submodule is None and frame.f_code.co_varnames[:1] == ("self",):
            submodule = paths.get(id(frame.f_locals.get("self")))
    return Place(submodule or "", source, line)


def is_models_code(file: str) -> bool:
    is_harness = file.startswith(f"{_OURS}{os.sep}") and not file.startswith(str(_OURS / "models"))
    return not (is_harness or file.startswith(_NOT_THE_MODELS))
