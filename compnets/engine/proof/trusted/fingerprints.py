"""Summaries of Python values that differ if anything within them has changed."""

import array
import collections
import functools
import gc
import itertools
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from compnets._support.errors import is_users_code

_PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, itertools.count)
_BUFFERS = (bytearray, array.array)
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
_CONTAINERS = frozenset({dict, collections.OrderedDict, *_SEQUENCES})
_SHARED = frozenset({"logging", "threading", "concurrent", "weakref"})  # other code changes these too


def _is_users_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None)
    return is_users_code(file) if file else name == "__main__" or name not in sys.modules


def _is_inert(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_inference() or not value._version
    return type(value) is object or isinstance(value, _PLAIN)


class Fingerprints:
    def __init__(self, modules: set[int]) -> None:
        self._modules = modules  # their attributes are compared one by one
        self._seen: dict[int, tuple[Any, Any]] = {}  # keeps each value alive, so that its id stays its own
        self.numbers: list[int | float] = []

    def of(self, value: Any) -> Any:
        if isinstance(value, _PLAIN + _BUFFERS):
            if isinstance(value, int | float) and not isinstance(value, bool):
                self.numbers.append(value)
            return repr(value)
        if type(value) in _CONTAINERS and not value:  # as a module's dozen tables of hooks are
            return ()
        if id(value) not in self._seen:
            self._seen[id(value)] = (value, id(value))  # what a cycle sees
            self._seen[id(value)] = (value, self._contents(value))
        return self._seen[id(value)][1]

    def shallow(self, value: Any) -> Any:
        """For what an installed library holds, which leads on to all its registries."""
        if isinstance(value, _PLAIN):
            return repr(value)
        return len(value) if type(value) in (dict, *_SEQUENCES) else None

    def _contents(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType) or id(value) in self._modules:
            return id(value)
        if isinstance(value, Tensor):
            return id(value), self.of(vars(value))
        if isinstance(value, _SEQUENCES):
            return [self.of(item) for item in value]
        if isinstance(value, dict | types.MappingProxyType):
            return [(self.of(key), self.of(item)) for key, item in list(value.items())]
        if isinstance(value, functools._lru_cache_wrapper):
            return self._of_cache(value)
        if isinstance(value, functools.partial):
            return self.of(value.func), self.of(value.args), self.of(value.keywords)
        if isinstance(value, types.MethodType):
            return self.of(value.__func__), self.of(value.__self__)
        if isinstance(value, staticmethod | classmethod | property):
            return self.of(value.fget if isinstance(value, property) else value.__func__)
        if isinstance(value, types.FunctionType):
            return self._of_function(value)
        if isinstance(value, types.CellType):
            return self.of(value.cell_contents) if value != types.CellType() else None
        if isinstance(value, types.GeneratorType | Iterator):
            return object()  # its position cannot be seen, so it is taken to have moved
        if isinstance(value, type):
            return [self._of_class(base) for base in value.__mro__[:-1]]
        return self._of_object(value)

    def _of_cache(self, cached: Any) -> Any:
        """A new entry is no state if it cannot change, as a mask cannot. A list that counts calls is."""
        parts = [each for each in gc.get_referents(cached) if each is not vars(cached) and not callable(each)]
        entries = [entry for each in parts for entry in (each.values() if type(each) is dict else [each])]
        changeable = [
            leaf
            for each in entries
            for leaf in (each if type(each) is tuple else [each])
            if not _is_inert(leaf)
        ]
        return self.of(cached.__wrapped__), [
            (self.of(each), getattr(each, "_version", 0)) for each in changeable
        ]

    def _of_function(self, function: types.FunctionType) -> Any:
        if not is_users_code(
            function.__code__.co_filename
        ):  # a library's decorator may wrap one of the user's
            return id(function), self.of(vars(function).get("__wrapped__"))
        parts = (function.__closure__, function.__defaults__, function.__kwdefaults__, vars(function))
        return [self.of(part) for part in parts]

    def _of_class(self, kind: type) -> Any:
        if kind.__module__.split(".")[0] in ("torch", "builtins"):
            return None
        summary = self.of if _is_users_module(kind.__module__) else self.shallow
        # Python itself adds some names of this form to a class, on their first use.
        return [summary(item) for name, item in vars(kind).items() if callable(item) or name[-2:] != "__"]

    def _of_object(self, value: Any) -> Any:
        kind = type(value)
        if kind.__module__.startswith("numpy"):
            return self._of_numpy(value)
        if kind.__module__.split(".")[0] in _SHARED:
            return id(value)
        slots = [getattr(value, name, None) for name in getattr(kind, "__slots__", ()) if "__" not in name]
        own = self.of(kind) if _is_users_module(kind.__module__) else None
        return id(value), own, self.of(getattr(value, "__dict__", None)), [self.of(slot) for slot in slots]

    def _of_numpy(self, value: Any) -> Any:
        if hasattr(value, "bit_generator"):
            return repr(value.bit_generator.state)
        if hasattr(value, "get_state"):
            return [self.of(part) for part in value.get_state()]
        return hash(value.tobytes()) if hasattr(value, "tobytes") else id(value)
