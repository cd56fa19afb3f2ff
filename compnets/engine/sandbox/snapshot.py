"""Putting back whatever a forward pass can reach.

No list of attributes is kept, since one would always miss something. The snapshot walks from the module to
everything that it refers to, at any depth: containers, objects, arrays, hooks, what functions close over,
and the globals and class attributes that the user's code names. It remembers what each holds, and restores
those that have changed.

It resets the model between forwards. Where a check cannot run in a forked process, it is also what gives the
model back unharmed. It cannot rewind an iterator, or see inside a library's globals or an extension's object.
"""

import gc
import random
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import _lru_cache_wrapper, cache, partial
from operator import is_
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from compnets._support.errors import is_users_code

MOST_OBJECTS = 200_000  # beyond the module's own parts. The nearest come first
LARGEST_COPY = 2**22  # numbers; an array or a global tensor beyond this is a data set, and no state

_ATOMS = frozenset({bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, range})
# Other code changes these while a check runs, and must not be undone.
_SHARED = frozenset({"logging", "io", "_io", "enum", "weakref", "typing", "abc", "re", "_pytest", "tqdm"})
_THREADED = frozenset({"threading", "queue", "_queue", "concurrent", "multiprocessing", "asyncio"})
_ABSENT: Any = object()

Reached = Iterable[tuple[object, Any]]  # each under its key


class Snapshot:
    def __init__(self, module: object, also: Iterable[object] | None = None) -> None:
        """With `also`, the walk goes on through code: the module's, and these functions."""
        self.tensors: dict[str, Tensor] = {}  # that the module holds, by path
        self.meets_threads = False
        self._follows_code = also is not None
        self._empty: list[Any] = []
        self._kept: list[tuple[Callable[[], bool], Callable[[], object]]] = []  # is unchanged, put back
        self._seen: dict[object, Any] = {}  # keeps each value alive, so that its id stays its own
        self._code: list[Any] = list(also or ())
        if isinstance(module, nn.Module):
            tensors = (*module.named_parameters(), *module.named_buffers())
            self._walk([*tensors, *module.named_modules()], held=True)
        else:
            self._code.append(module)
        if self._follows_code:
            self._walk([("", each) for each in self._code], held=False)
        self.data = {name: tensor.data for name, tensor in self.tensors.items()}

    def restore(self, data: Mapping[str, Tensor] | None = None) -> None:
        """The held tensors get their storage back, or `data`. Their contents are the sandbox's to keep."""
        for container in filter(len, self._empty):
            _base_of(container).clear(container)
        for is_unchanged, put_back in self._kept:
            if not is_unchanged():
                put_back()
        data = data or self.data
        for name, tensor in self.tensors.items():
            tensor.data = data[name]

    def outdated(self) -> bool:
        return any(map(len, self._empty)) or not all(is_unchanged() for is_unchanged, _ in self._kept)

    def _walk(self, roots: list[tuple[str, Any]], *, held: bool) -> None:
        waiting, room = deque(roots), len(self._seen) + 20 * len(roots) + MOST_OBJECTS
        while waiting and len(self._seen) < room:
            name, value = waiting.popleft()
            if id(value) in self._seen:
                continue
            if held and isinstance(value, FunctionType | MethodType | partial | type | ModuleType):
                self._code.append(value)  # what lies behind code is not the module's own
                continue
            self._seen[id(value)] = value
            if isinstance(value, Tensor):
                self._keep_tensor(name, value, held=held)
            for key, item in self._enter(value):
                if type(item) not in _ATOMS:
                    waiting.append((name if key is None else f"{name}.{key}".lstrip("."), item))

    def _enter(self, value: Any) -> Iterator[tuple[object, Any]]:
        """Remember what a value holds, and yield what it refers to."""
        package = type(value).__module__.partition(".")[0]
        if package in _THREADED or package in _SHARED:
            self.meets_threads |= package in _THREADED
        elif isinstance(value, type):
            yield from self._of_class(value)
        elif isinstance(value, ModuleType):
            return  # a function names those of its globals that matter
        else:
            yield from self._contents(value)
            yield from self._attributes(value)

    def _contents(self, value: Any) -> Reached:
        match value:
            case dict():
                self._keep_container(value)
                return [(key if isinstance(key, str | int) else "_", item) for key, item in dict.items(value)]
            case list() | set() | deque():
                self._keep_container(value)
                return enumerate(value)
            case tuple() | frozenset():
                return enumerate(value)
            case Tensor():
                return [(None, value._backward_hooks), (None, value._post_accumulate_grad_hooks)]
            case FunctionType():
                return self._of_function(value)
            case MethodType():
                return enumerate((value.__func__, value.__self__))
            case partial():
                return enumerate((value.func, value.args, value.keywords))
            case staticmethod() | classmethod():
                return [(None, value.__func__)]
            case property():
                return [(None, value.fget)]
            case CellType():
                return self._keep_attribute(value, "cell_contents")
            case _lru_cache_wrapper():
                size = value.cache_info().currsize
                self._kept.append((lambda: value.cache_info().currsize <= size, value.cache_clear))
                return enumerate(each for each in gc.get_referents(value) if not isinstance(each, type))
        self._keep_state(value)
        return ()

    def _attributes(self, value: Any) -> Iterator[tuple[object, Any]]:
        kind: Any = type(value)
        if kind.__dictoffset__ or kind.__flags__ & _MANAGED_DICT:
            yield None, object.__getattribute__(value, "__dict__")
        for slot in _slots(kind):
            yield from self._keep_attribute(value, slot)
        if kind.__module__.partition(".")[0] not in ("builtins", "torch", "numpy", "collections"):
            yield None, kind

    def _of_function(self, function: FunctionType) -> Iterator[tuple[object, Any]]:
        yield from enumerate((function.__closure__, function.__defaults__, function.__kwdefaults__))
        if not is_users_code(function.__code__.co_filename):
            return
        names, scope = _names_in(function.__code__), function.__globals__
        imported = [each for name in names if isinstance(each := scope.get(name), ModuleType)]
        own = [vars(each) for each in imported if is_users_code(vars(each).get("__file__") or "<frozen")]
        for namespace in (scope, *own):
            for name in names:
                yield from self._keep_global(namespace, name)

    def _of_class(self, kind: type) -> Iterator[tuple[object, Any]]:
        for base in kind.__mro__:
            if base.__module__.partition(".")[0] in ("builtins", "torch", "abc", "typing"):
                continue
            if (base, "attributes") not in self._seen:
                self._seen[base, "attributes"] = base
                before = dict(vars(base))
                self._kept.append(
                    (partial(_holds, vars(base), list(before.values())), partial(_refill_class, base, before))
                )
                yield from before.items()

    def _keep_container(self, container: Any) -> None:
        if not len(container):  # most are: every module has a dozen tables of hooks
            self._empty.append(container)
        elif isinstance(container, dict):
            items = list(_base_of(container).items(container))
            check = partial(_holds, container, list(dict.values(container)))
            self._kept.append((check, partial(_refill, container, items)))
        else:
            items = list(container)
            self._kept.append((partial(_lists, container, items), partial(_refill, container, items)))

    def _keep_attribute(self, owner: Any, name: str) -> Reached:
        def now() -> Any:
            try:
                return object.__getattribute__(owner, name)
            except (AttributeError, ValueError):  # an empty slot or cell
                return _ABSENT

        before = now()
        unset, reset = (
            partial(object.__delattr__, owner, name),
            partial(object.__setattr__, owner, name, before),
        )
        self._kept.append((lambda: now() is before, unset if before is _ABSENT else reset))
        return [(name, before)]

    def _keep_global(self, scope: dict[str, Any], name: str) -> Reached:
        if name not in scope or (id(scope), name) in self._seen:
            return ()
        before = self._seen[id(scope), name] = scope[name]
        self._kept.append((lambda: scope.get(name) is before, partial(scope.__setitem__, name, before)))
        return [(name, before)]

    def _keep_tensor(self, name: str, tensor: Tensor, *, held: bool) -> None:
        if nn.parameter.is_lazy(tensor) or not tensor.is_leaf or tensor.is_quantized or tensor.is_nested:
            return
        flag, grad = tensor.requires_grad, tensor.grad

        def put_back() -> None:
            tensor.requires_grad_(flag).grad = grad

        self._kept.append((lambda: tensor.requires_grad == flag and tensor.grad is grad, put_back))
        if held and (tensor.layout == torch.strided or isinstance(tensor, nn.Parameter)):
            self.tensors[name] = tensor
        elif type(tensor) in (Tensor, nn.Parameter) and _is_small_and_dense(tensor):
            data, before = tensor.data, tensor.detach().clone()
            self._kept.append((lambda: torch.equal(data, before), partial(data.copy_, before)))

    def _keep_state(self, value: Any) -> None:
        """Of what holds numbers, and no other objects."""
        match value:
            case torch.Generator():
                state = value.get_state()
                self._kept.append(
                    (lambda: torch.equal(value.get_state(), state), partial(value.set_state, state))
                )
            case np.ndarray() if value.flags.writeable and value.size <= LARGEST_COPY:
                before = value.copy()
                self._kept.append(
                    (lambda: value.tobytes() == before.tobytes(), partial(np.copyto, value, before))
                )
            case bytearray():
                content = bytes(value)
                self._kept.append(
                    (lambda: value == content, partial(value.__setitem__, slice(None), content))
                )
            case np.random.Generator():
                self._keep_stream(
                    lambda: value.bit_generator.state, partial(setattr, value.bit_generator, "state")
                )
            case np.random.RandomState():
                self._keep_stream(value.get_state, value.set_state)
            case random.Random() if not isinstance(value, random.SystemRandom):
                self._keep_stream(value.getstate, value.setstate)

    def _keep_stream(self, get: Callable[[], Any], put: Callable[[Any], object]) -> None:
        state = get()
        self._kept.append((lambda: repr(get()) == repr(state), partial(put, state)))


_MANAGED_DICT = 1 << 4  # the flag of a class whose instances have a dictionary that Python keeps apart


def _is_small_and_dense(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_inference())
    return is_dense and tensor.numel() <= LARGEST_COPY and 0 not in tensor.stride()


def _holds(mapping: Any, values: list[Any]) -> bool:
    now = dict.values(mapping) if isinstance(mapping, dict) else mapping.values()
    return len(now) == len(values) and all(map(is_, now, values))


def _lists(container: Any, items: list[Any]) -> bool:
    return len(container) == len(items) and all(map(is_, container, items))


def _base_of(container: Any) -> Any:
    """Its methods work on a subclass too, which may have forbidden its own."""
    return next(base for base in (OrderedDict, dict, list, set, deque) if isinstance(container, base))


def _refill(container: Any, items: list[Any]) -> None:
    base = _base_of(container)
    base.clear(container)
    if isinstance(container, dict):
        for key, item in items:
            base.__setitem__(container, key, item)
    else:
        (base.update if base is set else base.extend)(container, items)


def _refill_class(kind: type, before: dict[str, Any]) -> None:
    # Python itself adds some names of this form to a class, on their first use.
    for name in [name for name in vars(kind).keys() | before.keys() if not name.endswith("__")]:
        if name not in before:
            type.__delattr__(kind, name)
        elif vars(kind).get(name, _ABSENT) is not before[name]:
            type.__setattr__(kind, name, before[name])


@cache
def _slots(kind: Any) -> list[str]:
    declared = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    return [
        name for base in declared for name, each in vars(base).items() if type(each) is MemberDescriptorType
    ]


@cache
def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = [name for each in code.co_consts if isinstance(each, CodeType) for name in _names_in(each)]
    return tuple(dict.fromkeys((*code.co_names, *inner)))
