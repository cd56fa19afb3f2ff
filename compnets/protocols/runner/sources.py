"""The user's own code behind an experiment, so that a folder is not resumed after that code changed.

Before any cell runs, the code is that of every function, class and module that is sent to the workers, and
of every file that an import statement in those files names, and so on. What a cell imports by other means is
seen in its worker, and kept in the cell's record.
"""

import ast
import hashlib
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import NamedTuple

from compnets._support.errors import is_users_file
from compnets._support.imports import module_of


class Code(NamedTuple):
    files: list[Path]
    digests: dict[str, str]  # by a name that stays when the project is moved

    def changed(self, held: Mapping[str, str], defining: Collection[str], since: float) -> str | None:
        """What differs from a folder's digests. For a file that it has none of, the date must do.

        `defining` are the digests in the folder's configuration, which are all that the first release kept.
        """
        edited = [name for name, digest in held.items() if self.digests.get(name) != digest]
        unknown = [file for file in self.files if _label(file) not in held and _digest(file) not in defining]
        newer = [_label(file) for file in unknown if file.stat().st_size and file.stat().st_mtime > since]
        return next(iter(edited + newer), None)


def code_of(sent: Iterable[object]) -> Code:
    """From the functions, classes and modules that were pickled."""
    digests, waiting, compiled = defaultdict(set), [], cache(_compiled)
    for value in sent:
        if isinstance(value, FunctionType):
            file = value.__globals__.get("__file__")
            # A notebook's function has no file, and a file may have been edited since it was imported.
            is_outdated = (
                value.__code__.co_filename == file
                and _users_path(file)
                and value.__code__ not in compiled(file)
            )
            if is_outdated or not (file and Path(file).is_file()):
                digests[f"the function {value.__qualname__}"].add(_function_digest(value))
        else:
            file = _file_of(value if isinstance(value, ModuleType) else module_of(value))
        waiting.append(file)
    files: set[Path] = set()
    while waiting:
        if (path := _users_path(waiting.pop())) and path not in files:
            files.add(path)
            digests[_label(path)].add(_digest(path))
            waiting += _imported_by(path)
    return Code(sorted(files), {name: " ".join(sorted(digests[name])) for name in sorted(digests)})


def loaded_besides(files: Collection[Path]) -> dict[str, list[str]]:
    """The place and the digest of the user's other modules that this process has imported."""
    paths = {name: _users_path(_file_of(module)) for name, module in list(sys.modules.items())}
    return {name: [str(path), _digest(path)] for name, path in paths.items() if path and path not in files}


def changed_among(loaded: Mapping[str, list[str]]) -> str | None:
    """Each is looked for by its name first, since the project may have been copied."""
    for name, (place, digest) in loaded.items():
        found = [
            path for path in map(_users_path, _files_for(name)) if path and path.name == Path(place).name
        ]
        path = found[-1] if found else _users_path(place)
        if path and _digest(path) != digest:  # one that is gone was generated, as by torch.compile
            return Path(place).name
    return None


def names_in(code: CodeType) -> list[str]:
    """The globals and attributes that a function names, also in the functions inside it."""
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in names_in(each))
    return list(dict.fromkeys((*code.co_names, *inner)))


def users_modules(values: Iterable[object]) -> list[ModuleType]:
    """The user's modules that define these functions and classes, or those that they hold."""
    modules = {module_of(found) for value in values for found in _reachable(value, 5)}
    own = [m for m in modules if m and (file := getattr(m, "__file__", None)) and is_users_file(file)]
    return sorted(own, key=lambda module: (module.__name__, str(module.__file__)))


def source_digests(values: Iterable[object]) -> dict[str, str]:
    """Of the files that define these values. They are part of a folder's configuration."""
    files = [Path(str(module.__file__)) for module in users_modules(values)]
    return {
        f"{file.name}{'' if sum(f.name == file.name for f in files) == 1 else index}": _digest(file)
        for index, file in enumerate(files)
        if file.is_file()
    }


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:16]


def _label(file: Path) -> str:
    return f"{file.parent.name}/{file.name}" if file.stem == "__init__" else file.name


def _file_of(module: object) -> object:
    return getattr(module, "__dict__", {}).get("__file__")  # a lazy module imports on getattr


def _users_path(file: object) -> Path | None:
    is_own = isinstance(file, str) and is_users_file(file) and Path(file).is_file()
    return Path(str(file)).resolve() if is_own else None


def _compiled(file: str) -> set[CodeType]:
    """The code of every function that the file defines now."""
    found: list[CodeType] = []
    with suppress(SyntaxError, ValueError):
        found.append(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True))
    for code in found:
        found += [each for each in code.co_consts if isinstance(each, CodeType)]
    return set(found)


def _imported_by(file: Path) -> Iterator[object]:
    """The files that its import statements name, wherever they stand. None of them is run."""
    with suppress(SyntaxError, ValueError):  # such as a compiled extension
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                names, level = [alias.name for alias in node.names], 0
            elif isinstance(node, ast.ImportFrom):
                names = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
                level = node.level
            else:
                continue
            folder = file.parents[min(max(level, 1), len(file.parents)) - 1]
            for name in names:
                yield from _files_for(name, folder)
                yield from () if level else _files_for(name)
            if level:
                yield str(folder / "__init__.py")


def _files_for(name: str, folder: Path | None = None) -> Iterator[object]:
    """The files that importing a dotted name would run, from this folder or else from the search path."""
    top, *rest = name.split(".")
    with suppress(ImportError, ValueError):
        spec = PathFinder.find_spec(top, [str(folder)]) if folder else find_spec(top)
        for part in rest:
            if spec is None:
                return
            yield spec.origin
            spec = PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
        yield spec and spec.origin


def _function_digest(function: FunctionType) -> str:
    """Of its instructions, and of the plain settings that it reads. Its line numbers do not count."""

    def parts(value: object) -> object:
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, parts(value.co_consts)
        if isinstance(value, tuple | list):
            return list(map(parts, value))
        if isinstance(value, frozenset):
            return sorted(map(repr, value))
        return value if isinstance(value, int | float | str | bytes) else None

    settings = [function.__globals__.get(name) for name in names_in(function.__code__)]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable has no value yet
            settings.append(cell.cell_contents)
    text = repr(parts([function.__code__, function.__defaults__, settings]))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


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
