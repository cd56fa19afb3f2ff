"""Whether a call leaves something behind that a later one reads.

A proof is about one call. It speaks for the next only if all that the call changes was taken to be
arbitrary. A tensor can be; a Python value cannot, so one that is both read and changed ends the proof.
"""

import sys
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from compnets._support.errors import is_users_code
from compnets.engine.proof.trusted.fingerprints import Fingerprints
from compnets.engine.proof.trusted.holdings import REGISTRIES, Holdings, attributes, is_plain
from compnets.engine.proof.trusted.stops import LIBRARIES

_ABSENT = object()
_GLOBAL_HOOKS = (torch_modules._global_forward_pre_hooks, torch_modules._global_forward_hooks)
# Their caches and flags are no state of a model's.
_TRUSTED = frozenset({"torch", "numpy", "compnets", *sys.stdlib_module_names})
_USUAL_SWITCHES = frozenset({"training", "inplace", "sparse", "scale_grad_by_freq", "transposed"})

Summary = Callable[[Fingerprints, Any], Any]


class State:
    """The attributes of a module and its parts, and the globals of the user's code, before a call."""

    def __init__(self, module: nn.Module, adapters: Sequence[Any]) -> None:
        self._parts = dict(module.named_modules())
        self._ids = {id(part) for part in self._parts.values()}
        self._before = Fingerprints(self._ids)
        self._values = {id(part): attributes(part) for part in self._parts.values()}
        self._marks = {
            key: {name: self._before.of(value) for name, value in values.items()}
            for key, values in self._values.items()
        }
        self._registries = [
            (registry, dict(registry))
            for part in self._parts.values()
            for registry in (vars(part), *(vars(part)[name] for name in REGISTRIES))
            if isinstance(registry, dict)
        ]
        held = (value for values in self._values.values() for value in values.values())
        self._memory = [(each, each.data) for each in held if isinstance(each, Tensor) and is_plain(each)]
        self._classes = {type(part): self._before.of(type(part)) for part in self._parts.values()}
        self._globals: dict[tuple[int, str], tuple[dict[str, Any], Summary, Any]] = {}
        self._read: set[tuple[int, str]] = set()
        self._code_constants: list[Any] = []
        self._uses_libraries = False
        self.device_branches: set[str] = set()  # the functions that may have one
        self._adapters = [*adapters, *_GLOBAL_HOOKS]
        self._adapters_mark = self._before.of(self._adapters)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Note which attributes are read while they still have the value from before the call."""
        plain = object.__getattribute__

        def read(part: nn.Module, name: str) -> Any:
            values = self._values.get(id(part))
            if values is not None:
                # What is not in `__dict__` is a buffer, a class's default, or missing.
                now = plain(part, "__dict__").get(name, _ABSENT)
                if now is _ABSENT or now is values.get(name):
                    self._read.add((id(part), name))
            return plain(part, name)

        with mock.patch.object(nn.Module, "__getattribute__", read):
            yield

    def enter(self, frame: types.FrameType) -> None:
        """Call when a function first runs, to watch the globals that it names."""
        code = frame.f_code
        summary: Summary = Fingerprints.shallow
        if is_users_code(code.co_filename):
            summary = Fingerprints.of
            self._code_constants += _flattened(code.co_consts)
        elif str(frame.f_globals.get("__name__")).split(".")[0] in _TRUSTED:
            return
        else:
            self._uses_libraries = True
        if _asks_for_the_device(code):
            self.device_branches.add(
                f"{code.co_name} ({Path(code.co_filename).name}, line {code.co_firstlineno})"
            )
        named = [frame.f_globals.get(name) for name in code.co_names]
        imported = [vars(each) for each in named if isinstance(each, types.ModuleType)]
        scopes = [
            frame.f_globals,
            *(each for each in imported if is_users_code(each.get("__file__") or "<frozen")),
        ]
        for scope in scopes:
            for name in code.co_names:
                if (key := (id(scope), name)) not in self._globals:
                    self._globals[key] = (scope, summary, summary(self._before, scope.get(name)))

    def kept_state(self, holdings: Holdings) -> str | None:
        """The name of a Python value that one call changes and one reads. Tensors are told to `holdings`."""
        after, history = Fingerprints(self._ids), holdings.history
        paths = {id(part): prefix for prefix, part in self._parts.items()}
        history.read |= {f"{paths[key]}.{name}".lstrip(".") for key, name in self._read}
        for _, data in self._moved():
            holdings.changes(data)
        for prefix, part in self._parts.items():
            old, new = self._values[id(part)], attributes(part)
            for name in sorted(old.keys() | new.keys()):
                was, now = old.get(name, _ABSENT), new.get(name, _ABSENT)
                if name in old and name in new and self._marks[id(part)][name] == after.of(now):
                    continue
                if was is now or name in self._code_constants:  # by its name, it can be read from `vars`
                    history.read.add(f"{prefix}.{name}".lstrip("."))
                if was is not now and _interchangeable(was, now):
                    holdings.changes(was)
                else:
                    history.written.add(f"{prefix}.{name}".lstrip("."))
        if kept := min(history.read & history.written, default=holdings.contradicted):
            return kept
        for kind, mark in self._classes.items():
            if mark != after.of(kind):
                return f"an attribute of {kind.__name__}"
        for (_, name), (scope, summary, mark) in self._globals.items():
            if mark != summary(after, scope.get(name)):
                return name
        return None if self._adapters_mark == after.of(self._adapters) else "an adapter or a global hook"

    def _moved(self) -> list[tuple[Tensor, Tensor]]:
        """`tensor.data = ...` changes a tensor through no operator."""
        return [(now, was) for now, was in self._memory if now.untyped_storage() is not was.untyped_storage()]

    def restore(self) -> None:
        for tensor, data in self._moved():
            tensor.data = data
        for registry, contents in self._registries:
            registry.clear()
            registry.update(contents)

    def assumptions(self) -> list[str]:
        """A switch that is off may be turned on later, and nothing is proved of the code behind it."""
        switches = [(name, self._values[key].get(name)) for key, name in self._read]
        off = sorted(
            {
                name
                for name, value in switches
                if value is False and name not in _USUAL_SWITCHES and name[0] != "_"
            }
        )
        settings = f"the modules' Python attributes keep their values, such as {', '.join(off[:3])}"
        return [LIBRARIES] * self._uses_libraries + [settings] * bool(off)

    def numbers(self) -> list[Any]:
        """Those that Python may compare an input with, once it has escaped the prover, and small tensors."""
        held = [value for values in self._values.values() for value in values.values()]
        tensors = [value for value in held if type(value) is Tensor and is_plain(value)]
        in_code = [each for each in self._code_constants if not isinstance(each, str)]
        return [*in_code, *tensors, *self._before.numbers]


def _asks_for_the_device(code: types.CodeType) -> bool:
    names, texts = set(code.co_names), set(_flattened(code.co_consts))
    return (
        not names.isdisjoint(("is_cuda", "is_cpu"))
        or {"cuda", "is_available"} <= names
        or (
            "device" in names | set(code.co_varnames)
            and not texts.isdisjoint(("cuda", "cpu"))
            and "type" in names
            and "mps" not in texts
        )
    )


def _interchangeable(was: Any, now: Any) -> bool:
    if not (isinstance(was, Tensor) and isinstance(now, Tensor) and is_plain(was)):
        return False
    return was.shape == now.shape and was.dtype == now.dtype


def _flattened(constants: Any) -> list[Any]:
    if isinstance(constants, tuple | frozenset):
        return [each for item in constants for each in _flattened(item)]
    return [constants] if type(constants) in (int, float, str) else []
