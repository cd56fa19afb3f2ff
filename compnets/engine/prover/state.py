"""What a model holds from before the call, and whether the call changes it.

A proof is about one call. It speaks for the next only if all that the call changes was taken to be
arbitrary. A tensor can be; a Python value cannot, so one that is both read and changed ends the proof.
"""

import collections
import functools
import itertools
import re
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, UntypedStorage, nn

from compnets._support.errors import is_users_file
from compnets.engine.prover.leads import MOST_VALUES, Leads, extend, few_values
from compnets.engine.prover.shadow import ACTIVATION_BOUND, UNKNOWN, Shadow
from compnets.engine.prover.stops import Place, Stop, here

_OUTSIDE = "tensors held outside the module"
_ABSENT = object()
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, itertools.count)
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
_NAMES_SHOWN = 4


class Holdings:
    """Decides which held tensors are constants. It is shared by the runs of one trace, and learns from them.

    Parameters are arbitrary, even when zero or frozen. So is a tensor that a call changes, and one with the
    same value throughout, which is a gate, a counter or a statistic that has not moved yet. The rest are
    masks and tables: constants, which the proof names among its assumptions.
    """

    def __init__(self, module: nn.Module, changing: set[str]) -> None:
        self.changing = changing  # names of the module's tensors that a call was seen to change
        self.learned: Stop | None = None  # the last run took for a constant what may not be one
        self._weights = {
            parameter.untyped_storage() for parameter in module.parameters() if is_plain(parameter)
        }
        self._names: dict[UntypedStorage, str] = {}
        for prefix, part in module.named_modules():
            for name, value in _attributes(part).items():
                if isinstance(value, Tensor) and is_plain(value):
                    self._names.setdefault(value.untyped_storage(), f"{prefix}.{name}".lstrip("."))
        self._constants: set[UntypedStorage] = set()
        self._originals: dict[UntypedStorage, UntypedStorage] = {}

    def holds(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._names or tensor.untyped_storage() in self._weights

    def owns_memory(self, tensor: Tensor) -> bool:
        """Memory that is shared with NumPy cannot be resized. Nor can weights that are mapped from a file."""
        storage = tensor.untyped_storage()
        return storage.resizable() or (self.holds(tensor) and self._names.get(storage) != _OUTSIDE)

    def shadow_of(self, tensor: Tensor) -> Shadow | None:
        """None for a constant."""
        storage = tensor.untyped_storage()
        if not self.holds(tensor):
            # It may be a global, or the result of code that the prover did not see. A second run tells.
            self._names[storage] = _OUTSIDE
            self.learned = Stop("a tensor appears that no operator was seen to make", here("its first use"))
        base = tensor._base if tensor._base is not None else tensor
        if isinstance(base, nn.Parameter) or base.requires_grad or tensor.is_meta:
            self._weights.add(storage)
        if storage in self._weights:
            return UNKNOWN
        values = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storage)
        extreme = values.is_floating_point() and not bool((values.abs() < ACTIVATION_BOUND).all())
        uniform = bool((values == values[:1]).all())
        if self._names[storage] in self.changing or (uniform and not extreme and len(values)):
            return Shadow(huge=extreme)
        self._constants.add(storage)
        return None

    def will_write(self, tensor: Tensor) -> None:
        if self.holds(tensor):
            storage = tensor.untyped_storage()
            if storage not in self._originals and not tensor.is_meta:
                self._originals[storage] = storage.clone()
            self.changes(tensor)

    def changes(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage in self._constants:
            self._constants.remove(storage)
            self.learned = Stop("the model keeps changing its tensors", Place(self._names[storage]))
        if self._names.get(storage, _OUTSIDE) == _OUTSIDE:
            self._weights.add(storage)
        else:
            self.changing.add(self._names[storage])

    def restore(self) -> None:
        while self._originals:
            storage, original = self._originals.popitem()
            if storage.nbytes() == original.nbytes():
                storage.copy_(original)

    def assumptions(self) -> list[str]:
        names = sorted({re.sub(r"\.\d+\.", ".*.", self._names[storage]) for storage in self._constants})
        if not names:
            return []
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        return [f"these are constants, not weights: {', '.join(names[:_NAMES_SHOWN])}{more}"]


def is_plain(tensor: Tensor) -> bool:
    wrapped = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return tensor.layout == torch.strided and not (
        wrapped or tensor.is_nested or tensor.is_quantized or nn.parameter.is_lazy(tensor)
    )


def _attributes(module: nn.Module) -> dict[str, Any]:
    own = dict(object.__getattribute__(module, "__dict__"))
    for registry in _REGISTRIES:
        own.update(own.pop(registry).items())
    return own


class Fingerprints:
    """Summaries of Python values that differ if anything within them has changed."""

    def __init__(self, modules: set[int]) -> None:
        self._modules = modules  # their attributes are compared one by one
        self._seen: dict[int, tuple[Any, Any]] = {}  # keeps each value alive, so that its id stays its own
        self.numbers: list[int | float] = []

    def of(self, value: Any) -> Any:
        if isinstance(value, _PLAIN):
            if isinstance(value, int | float) and not isinstance(value, bool):
                self.numbers.append(value)
            return repr(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = (value, id(value))  # what a cycle sees
            self._seen[id(value)] = (value, self._contents(value))
        return self._seen[id(value)][1]

    def _contents(self, value: Any) -> Any:
        if isinstance(value, Tensor | types.ModuleType) or id(value) in self._modules:
            return id(value)
        if isinstance(value, _SEQUENCES):
            return [self.of(item) for item in value]
        if isinstance(value, dict | types.MappingProxyType):
            return [(self.of(key), self.of(item)) for key, item in list(value.items())]
        if isinstance(value, functools.partial):
            return self.of(value.func), self.of(value.args), self.of(value.keywords)
        if isinstance(value, types.MethodType):
            return self.of(value.__func__), self.of(value.__self__)
        if isinstance(value, types.FunctionType):
            if not is_users_file(value.__code__.co_filename):
                return id(value)
            return [self.of(part) for part in (value.__closure__, value.__defaults__, vars(value))]
        if isinstance(value, types.CellType):
            return self.of(value.cell_contents) if value != types.CellType() else None
        if isinstance(value, types.GeneratorType | Iterator):
            return object()  # its position cannot be seen, so it is taken to have moved
        kind = value if isinstance(value, type) else type(value)
        if kind.__module__.startswith("numpy") and not isinstance(value, type):
            return self._of_numpy(value)
        users = is_users_file(getattr(sys.modules.get(kind.__module__), "__file__", None) or "<")
        if isinstance(value, type):
            return [self.of(item) for name, item in vars(value).items() if users and "__" not in name]
        if kind.__module__.split(".")[0] in ("logging", "threading", "concurrent", "weakref"):
            return id(value)
        slots = [getattr(value, name, None) for name in getattr(kind, "__slots__", ()) if "__" not in name]
        return id(value), self.of(getattr(value, "__dict__", None)), [self.of(slot) for slot in slots]

    def _of_numpy(self, value: Any) -> Any:
        if hasattr(value, "bit_generator"):
            return repr(value.bit_generator.state)
        if hasattr(value, "get_state"):
            return [self.of(part) for part in value.get_state()]
        return hash(value.tobytes()) if hasattr(value, "tobytes") else id(value)


class Snapshot:
    """The attributes of a module and its parts, and the globals of the user's code, before a call."""

    def __init__(self, module: nn.Module) -> None:
        self._parts = dict(module.named_modules())
        self._ids = {id(part) for part in self._parts.values()}
        self._before = Fingerprints(self._ids)
        self._values = {id(part): _attributes(part) for part in self._parts.values()}
        self._marks = {
            key: {name: self._before.of(value) for name, value in values.items()}
            for key, values in self._values.items()
        }
        self._registries = [
            (registry, dict(registry))
            for part in self._parts.values()
            for registry in (vars(part), *(vars(part)[name] for name in _REGISTRIES))
            if isinstance(registry, dict)
        ]
        self._classes = {type(part): self._before.of(type(part)) for part in self._parts.values()}
        self._globals: dict[tuple[int, str], tuple[dict[str, Any], Any]] = {}
        self._read: set[tuple[int, str]] = set()
        self._code_numbers: list[int | float] = []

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
        """Call when a function of the user's first runs, to watch the globals that it names."""
        self._code_numbers += _numbers_in(frame.f_code.co_consts)
        for name in frame.f_code.co_names:
            if (key := (id(frame.f_globals), name)) not in self._globals:
                self._globals[key] = (frame.f_globals, self._before.of(frame.f_globals.get(name)))

    def kept_state(self, holdings: Holdings) -> str | None:
        """The name of a Python value that the call both read and changed. Tensors are told to `holdings`."""
        after = Fingerprints(self._ids)
        for prefix, part in self._parts.items():
            old, new = self._values[id(part)], _attributes(part)
            for name in old.keys() | new.keys():
                was, now = old.get(name, _ABSENT), new.get(name, _ABSENT)
                if name in old and name in new and self._marks[id(part)][name] == after.of(now):
                    continue
                if _interchangeable(was, now):
                    holdings.changes(was)
                elif (id(part), name) in self._read or was is now:
                    return f"{prefix}.{name}".lstrip(".")
        for kind, mark in self._classes.items():
            if mark != after.of(kind):
                return f"an attribute of {kind.__name__}"
        for (_, name), (scope, mark) in self._globals.items():
            if mark != after.of(scope.get(name)):
                return name
        return None

    def restore(self) -> None:
        for registry, contents in self._registries:
            registry.clear()
            registry.update(contents)

    def mention(self, leads: Leads) -> None:
        """Numbers that Python may compare an input with, once it has escaped the prover."""
        held = [value for values in self._values.values() for value in values.values()]
        tensors = [value for value in held if type(value) is Tensor and is_plain(value)]
        small = [
            number for tensor in tensors if tensor.numel() <= MOST_VALUES for number in few_values(tensor)
        ]
        extend(leads.mentioned, [*self._code_numbers, *small, *self._before.numbers])


def _interchangeable(was: Any, now: Any) -> bool:
    if not (isinstance(was, Tensor) and isinstance(now, Tensor) and is_plain(was)):
        return False
    return was.shape == now.shape and was.dtype == now.dtype


def _numbers_in(constants: Any) -> list[int | float]:
    if isinstance(constants, tuple | frozenset):
        return [number for item in constants for number in _numbers_in(item)]
    return [constants] if type(constants) in (int, float) else []
