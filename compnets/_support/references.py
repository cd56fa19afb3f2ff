"""From `file.py:name` or `package.module:name` to the object, and back."""

import hashlib
import importlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from compnets._support.errors import USER_FAULTS, CompnetsError, describe, unknown
from compnets._support.files import protect
from compnets._support.imports import PRIVATE_PREFIX, importing_from, is_free

_DRIVE = re.compile(r"^(\\\\\?\\)?[A-Za-z]:[\\/]")


def resolve(reference: str) -> Any:
    where, _, name = reference.rpartition(":")
    if not where or not name or not is_reference(reference):
        raise CompnetsError(f"{reference!r} should be file.py:name or package.module:name")
    try:
        found: Any = _import_file(Path(where)) if _is_path(where) else _import_module(where)
    except CompnetsError:
        raise
    except USER_FAULTS as error:
        raise CompnetsError(f"importing {where} failed with {describe(error)}") from error
    for part in name.split("."):
        if not hasattr(found, part):
            raise unknown(f"name in {where}:", part, _own_names(found))
        found = getattr(found, part)
    return found


def is_reference(text: str) -> bool:
    """Whether text has the form `where:name`. The colon after a Windows drive does not count."""
    return ":" in _DRIVE.sub("", text)


def anchored(reference: str) -> str:
    """The same reference, valid from any working folder."""
    where, _, name = reference.rpartition(":")
    return f"{Path(where).expanduser().resolve()}:{name}" if _is_path(where) else reference


def caller_globals() -> Mapping[str, Any]:
    """The global names of the nearest caller outside this package."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in ("compnets", "dataclasses"):
        frame = frame.f_back
    return frame.f_globals


def reference_to(value: object, namespace: Mapping[str, Any]) -> str | None:
    """`file.py:name` for a value that has a global name in that file."""
    name = next((name for name, found in namespace.items() if found is value), None)
    file = namespace.get("__file__")
    return f"{Path(file).resolve()}:{name}" if name and file and file.endswith(".py") else None


def method(model: object, name: str) -> Any:
    """A model's optional method, or None. A submodule or a number that shares its name is not one."""
    found = getattr(model, name, None)
    return found if inspect.isroutine(found) or isinstance(found, partial) else None


def _is_path(where: str) -> bool:
    return where.endswith(".py") or "/" in where or "\\" in where


def _own_names(module: Any) -> list[str]:
    names = [name for name in dir(module) if not name.startswith("_")]
    return [name for name in names if not isinstance(getattr(module, name, None), ModuleType)][:40]


def _import_module(name: str) -> ModuleType:
    # A saved counterexample names what to call, so it must not be able to name `os:abort`.
    package = name.split(".")[0]
    if package in sys.stdlib_module_names:
        raise CompnetsError(f"{name} is part of Python's standard library; name your file as file.py:name")
    with importing_from([Path.cwd()], package) as project:
        module = importlib.import_module(name)
    # An installed package is the project's too, since a checkout of it may be loaded beside it.
    project.homes += [
        home for home in getattr(sys.modules[package], "__path__", ()) if home not in project.homes
    ]
    return module


def _import_file(typed: Path) -> ModuleType:
    path = typed.expanduser().resolve()
    if not path.is_file():
        raise CompnetsError(f"no such file: {typed}")
    if path.suffix != ".py":
        raise CompnetsError(f"{typed} is not a .py file")
    protect(path)
    root, parts = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").is_file() and root != root.parent:
        root, parts = root.parent, [root.name, *parts]
    # A checkout of a package displaces the installed one. A lone file called `tokenizers.py` does not.
    with importing_from([path.parent, root], parts[0] if root != path.parent else ""):
        # Import it under its real name where that is free, so that relative imports work.
        name = ".".join(parts)
        if all(part.isidentifier() for part in parts) and is_free(name, path):
            return importlib.import_module(name)
        return _import_privately(path)


def _import_privately(path: Path) -> ModuleType:
    name = PRIVATE_PREFIX + hashlib.sha256(bytes(path)).hexdigest()[:12]
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
