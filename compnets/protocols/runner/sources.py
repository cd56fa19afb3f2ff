"""The user's own code behind an experiment, so that a folder is not resumed after that code changed."""

import hashlib
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from types import FunctionType, MethodType, ModuleType

from compnets._support.errors import is_users_file
from compnets._support.imports import module_of


def users_modules(values: Iterable[object]) -> list[ModuleType]:
    """The user's modules that define these functions and classes, or those that they hold."""
    modules = {module_of(found) for value in values for found in _reachable(value, 5)}
    own = [m for m in modules if m and (file := getattr(m, "__file__", None)) and is_users_file(file)]
    return sorted(own, key=lambda module: (module.__name__, str(module.__file__)))


def source_digests(values: Iterable[object]) -> dict[str, str]:
    files = [Path(str(module.__file__)) for module in users_modules(values)]
    return {
        f"{file.name}{'' if sum(f.name == file.name for f in files) == 1 else index}": _digest(file)
        for index, file in enumerate(files)
        if file.is_file()
    }


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:16]


def _reachable(value: object, depth: int) -> Iterator[object]:
    yield value if isinstance(value, type | FunctionType) else type(value)
    held: Iterable[object] = ()
    if isinstance(value, partial):
        held = (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, MethodType):
        held = (value.__self__,)
    elif isinstance(value, FunctionType) and is_users_file(value.__code__.co_filename):
        named = (value.__globals__.get(name) for name in value.__code__.co_names)
        held = [each for each in named if isinstance(each, type | FunctionType)]
    elif isinstance(value, dict):
        held = list(value.values())[:100]
    elif isinstance(value, list | tuple):
        held = value[:100]
    elif hasattr(type(value), "__dataclass_fields__"):
        held = getattr(value, "__dict__", {}).values()
    for each in held if depth else ():
        yield from _reachable(each, depth - 1)
