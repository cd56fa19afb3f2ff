"""What training changes outside the state dictionaries: a counter in an attribute, a teacher in a closure.

Before the first step we walk from the model, the optimiser and the loop's functions to every object that they
hold, name each by the path that leads to it, and note what it contains. A checkpoint stores the new contents
of those that have changed. A resumed run has built the same objects at the same paths, and fills them in
place, so two names for one object stay one object.

A change that cannot be written as plain data raises `Unkeepable`, and then no checkpoint is written: training
again is slow, but resuming without a piece of the state is wrong.
"""

import inspect
import io
import logging
import random
import sys
import zlib
from collections import OrderedDict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from compnets._support.errors import is_users_file
from compnets.protocols.runner.batches import checksum
from compnets.protocols.runner.experiment import Cell
from compnets.protocols.runner.observer import Observer
from compnets.protocols.runner.sources import names_in

_SCALARS = (type(None), bool, int, float, str)
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, torch.Size)}
_DICTIONARIES: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict)}
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
# Of other libraries' objects only these are followed, and those that the model itself holds. A progress bar
# or a tracker's client must not be set back.
_TRAINED = (nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, SimpleNamespace)
_NOT_STATE = (Cell, Observer, io.IOBase, logging.Logger)
_LONGEST = 10_000  # a longer collection is a data set, whose examples are not followed


class Unkeepable(Exception):
    """The path of state that a checkpoint cannot hold."""


@dataclass
class _Globals:
    """The global variables that one function names."""

    namespace: dict[str, Any]
    names: list[str]


class PlainState:
    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, others: Mapping[str, Any]) -> None:
        self._objects: dict[str, Any] = {}  # by path
        self._paths: dict[int, str] = {}  # by id
        self._before: dict[str, dict[Any, Any]] = {}
        self._stored = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
        self._optimizer = optimizer
        self._walk("model", model, in_model=True)
        for name, root in {"optimizer": optimizer, **others}.items():
            self._walk(name, root, in_model=False)

    def changes(self) -> dict[str, Any]:
        """By path, the new contents of what has changed, as tensors and JSON values."""
        found: dict[str, Any] = {}
        fresh: dict[int, Any] = {}
        for path, holder in self._objects.items():
            if isinstance(holder, _GENERATORS):
                found[path] = self._encoded(_position(holder), path, fresh)
            elif isinstance(holder, Iterator):  # how far it has got cannot be seen
                raise Unkeepable(path)
            elif path in self._before and (change := self._change(holder, self._before[path])) is not None:
                found[path] = self._encoded(change, path, fresh)
        return found

    def restore(self, changes: Mapping[str, Any], device: torch.device) -> None:
        """It raises KeyError if this run has no object at one of the paths."""
        fresh: dict[int, Any] = {}
        for path, change in changes.items():
            _fill(self._objects[path], self._decoded(change, device, fresh))

    def _walk(self, name: str, root: Any, *, in_model: bool) -> None:
        waiting = deque([(name, root, in_model)])
        while waiting:
            path, value, in_model = waiting.popleft()
            if type(value) in _SCALARS or id(value) in self._paths or isinstance(value, _NOT_STATE):
                continue
            while path in self._objects:  # a key may hold a dot
                path += "'"
            self._objects[path], self._paths[id(value)] = value, path
            if not (_is_followed(value) or (in_model and not isinstance(value, type | ModuleType))):
                continue
            contents = self._before[path] = self._contents(value)
            if len(contents) > _LONGEST or isinstance(value, set):  # a set has another order in each process
                continue
            in_model &= isinstance(value, nn.Module | dict | list | tuple)
            for place, (key, item) in enumerate(contents.items()):  # a hook's key differs between processes
                waiting.append((f"{path}.{key if isinstance(key, str) else place}", item, in_model))
            if isinstance(value, FunctionType) and _is_users(value.__module__):
                named = _Globals(value.__globals__, names_in(value.__code__))
                waiting.append((f"{path}.globals", named, False))

    def _contents(self, holder: Any) -> dict[Any, Any]:
        """What an object holds directly. An array's numbers stand there as a checksum."""
        match holder:
            case Tensor():
                is_plain = id(holder) not in self._stored and not (
                    holder.is_meta or nn.parameter.is_lazy(holder)
                )
                return {"requires_grad": holder.requires_grad, "numbers": is_plain and checksum(holder)}
            case np.ndarray():
                return {"numbers": holder.flags.writeable and zlib.crc32(holder.tobytes())}
            case dict():
                return dict(holder)
            case list() | tuple() | deque() | set():
                return dict(enumerate(holder))
            case _Globals():
                return {name: holder.namespace[name] for name in holder.names if name in holder.namespace}
            case FunctionType():
                cells = dict(zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True))
                return cells | {"defaults": holder.__defaults__} | vars(holder)
            case MethodType():
                return {"self": holder.__self__, "function": holder.__func__}
            case partial():
                return {"function": holder.func, "args": holder.args, "keywords": holder.keywords}
        attributes = _attributes(holder)
        if holder is self._optimizer:  # its state dictionary has these
            del attributes["state"], attributes["param_groups"]
        return attributes

    def _change(self, holder: Any, before: Mapping[Any, Any]) -> Any:
        """What `_fill` takes to make a new run's object like this one, or None if it is so already."""
        now = self._contents(holder)
        changed = {
            key: value for key, value in now.items() if key not in before or _differs(before[key], value)
        }
        if not changed and len(now) == len(before):
            return None
        match holder:
            case Tensor():
                return [holder.requires_grad, holder.detach() if "numbers" in changed else None]
            case np.ndarray():
                return holder.copy()
            case dict():
                return now
            case list() | deque() | set():
                return list(holder)
        return [changed, [name for name in before if name not in now]]

    def _encoded(self, value: Any, path: str, fresh: dict[int, Any]) -> Any:
        """`fresh` has the new objects so far, by id. It keeps them alive, so that no id is used twice."""
        if type(value) in _SCALARS:
            return value
        # What cannot change goes by value, since a phase that a resumed run skips may have made it.
        if id(value) in self._paths and type(value) not in (tuple, frozenset):
            return ["old", self._paths[id(value)]]
        if id(value) in fresh:
            if fresh[id(value)] is None:  # it holds itself
                raise Unkeepable(path)
            return ["again", id(value)]
        fresh[id(value)] = None
        if type(value) is Tensor and value.layout == torch.strided:
            parts = [
                "tensor",
                value.detach() if value.requires_grad else value,
                value.is_cpu,
                value.is_leaf and value.requires_grad,
            ]
        elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            numbers = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
            parts = ["array", numbers, value.dtype.str, value.shape, isinstance(value, np.generic)]
        elif isinstance(value, torch.dtype | torch.device):
            parts = [type(value).__name__, str(value)]
        elif type(value) in _COLLECTIONS.values():
            parts = [type(value).__name__, [self._encoded(item, path, fresh) for item in value]]
        elif type(value) in _DICTIONARIES.values():
            pairs = [
                [self._encoded(each, f"{path}.{key}", fresh) for each in (key, value[key])] for key in value
            ]
            parts = [type(value).__name__, pairs]
        elif id(type(value)) in self._paths and _is_record(value):
            parts = ["object", self._encoded([type(value), vars(value)], path, fresh)]
        else:
            raise Unkeepable(path)
        fresh[id(value)] = value
        return ["new", id(value), parts]

    def _decoded(self, encoded: Any, device: torch.device, fresh: dict[int, Any]) -> Any:
        decoded = partial(self._decoded, device=device, fresh=fresh)
        match encoded:
            case ["old", path]:
                return self._objects[path]
            case ["again", name]:
                return fresh[name]
            case ["new", name, ["tensor", tensor, is_cpu, requires_grad]]:
                fresh[name] = tensor.to("cpu" if is_cpu else device).requires_grad_(requires_grad)
            case ["new", name, ["array", numbers, dtype, shape, is_scalar]]:
                array = numbers.numpy().view(dtype).reshape(shape)
                fresh[name] = array[()] if is_scalar else array
            case ["new", name, ["dtype", text]]:
                fresh[name] = getattr(torch, text.removeprefix("torch."))
            case ["new", name, ["device", text]]:
                fresh[name] = torch.device(text)
            case ["new", name, ["object", parts]]:
                kind, attributes = decoded(parts)
                fresh[name] = object.__new__(kind)
                vars(fresh[name]).update(attributes)
            case ["new", name, [kind, pairs]] if kind in _DICTIONARIES:
                fresh[name] = _DICTIONARIES[kind]((decoded(key), decoded(item)) for key, item in pairs)
            case ["new", name, [kind, items]]:
                fresh[name] = _COLLECTIONS[kind](list(map(decoded, items)))
            case _:
                return encoded
        return fresh[name]


def _fill(holder: Any, change: Any) -> None:
    match holder:
        case torch.Generator():
            holder.set_state(change)
        case np.random.Generator():
            holder.bit_generator.state = change
        case np.random.RandomState():
            holder.set_state(change)
        case random.Random():
            holder.setstate(change)
        case Tensor():
            requires_grad, numbers = change
            if numbers is not None and numbers.shape == holder.shape:
                holder.data.copy_(numbers)
            elif numbers is not None:
                holder.data = numbers
            holder.requires_grad_(requires_grad)
        case np.ndarray():
            holder[...] = change
        case dict() | set():
            holder.clear()
            holder.update(change)
        case list() | deque():
            holder.clear()
            holder.extend(change)
        case _Globals():
            holder.namespace.update(change[0])
        case _:
            # Past the class's own `__setattr__`, which may be frozen or may register a submodule.
            base: Any = type if isinstance(holder, type) else object
            for name, value in change[0].items():
                base.__setattr__(holder, name, value)
            for name in change[1]:
                base.__delattr__(holder, name)


def _position(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _attributes(holder: Any) -> dict[str, Any]:
    """With slots, and with the class, which may have state of its own."""
    if isinstance(holder, type | ModuleType):
        named = {name: value for name, value in vars(holder).items() if not name.startswith("__")}
        return named | dict(zip("0123456789", getattr(holder, "__bases__", ()), strict=False))
    if isinstance(holder, CellType):
        try:
            return {"cell_contents": holder.cell_contents}
        except ValueError:  # the variable has no value yet
            return {}
    kinds = [kind for kind in type(holder).__mro__ if "__slots__" in vars(kind)]
    slots = [name for kind in kinds for name, slot in vars(kind).items() if inspect.ismemberdescriptor(slot)]
    filled = {name: getattr(holder, name) for name in slots if hasattr(holder, name)}
    return {**getattr(holder, "__dict__", {}), **filled, "__class__": type(holder)}


def _is_followed(value: Any) -> bool:
    if isinstance(value, type):
        return _is_users(value.__module__)
    if isinstance(value, ModuleType):
        return _is_users(value.__name__)
    plain = (Tensor, np.ndarray, dict, list, tuple, deque, set, FunctionType, MethodType, CellType, partial)
    module = type(value).__module__
    return isinstance(value, plain + _TRAINED) or module.startswith("compnets.") or _is_users(module)


def _is_record(value: Any) -> bool:
    """Whether an object is nothing but its class and its attributes."""
    kind: Any = type(value)
    is_plain = kind.__new__ is object.__new__ and not hasattr(value, "__slots__")
    return is_plain and _is_followed(value) and not isinstance(value, _TRAINED)


def _is_users(module: str | None) -> bool:
    """A worker gets the user's modules by value, so it may not have them under their names."""
    if module == "__main__" or module not in sys.modules:
        return True
    return is_users_file(getattr(sys.modules[module], "__file__", None) or "<built in>")


def _differs(before: Any, now: Any) -> bool:
    return before is not now and not (type(before) is type(now) and type(now) in _SCALARS and before == now)
