"""Keeping apart the modules of two folders, such as two checkouts that each have a `helper.py`.

Python keeps one module a name. So before a file imports a name, the search path is made that of the file's
own project, and a module that the name would no longer find is shelved until it is found again. Imports
also happen inside `forward`, long after loading, so this is a hook on them. It is in place only while a
second project is loaded or a check runs, and is removed afterwards.
"""

import builtins
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import wraps
from importlib.machinery import PathFinder
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from compnets._support.errors import is_users_file

Family = dict[str, ModuleType]  # a top-level module and its submodules, by name

PRIVATE_PREFIX = "_compnets_target_"  # of a file that cannot be imported under its own name
_NEVER_SHELVED = {*sys.stdlib_module_names, "__main__", "compnets", "torch"}


@dataclass
class Project:
    """The files under `homes`, and the folders that their imports search first."""

    homes: list[str]
    path: list[str]
    key: list[str] = field(default_factory=list)  # `path`, before the project's own files added to it
    is_the_callers: bool = False  # the user's program imported it, and compnets did not


@dataclass
class _State:
    projects: list[Project] = field(default_factory=list)
    active: Project | None = None
    added: list[str] = field(default_factory=list)  # what the active project put on sys.path
    shelf: dict[str, list[Family]] = field(default_factory=dict)
    hooked: bool = False
    busy: bool = False  # finders import too


_state = _State()
_WORKERS_HOOKS = ExitStack()  # never closed, since a worker is no process of the user's


@contextmanager
def importing_from(homes: Sequence[Path], package: str) -> Iterator[Project]:
    """Import `package` as a script in these folders would, with the working folder after them."""
    folders = list(dict.fromkeys(map(str, homes)))
    path = list(dict.fromkeys([*folders, str(Path.cwd())]))
    project = next((each for each in _state.projects if each.key == path), None)
    if project is None:
        project = Project(folders, list(path), key=path)
        _state.projects.append(project)
    importlib.invalidate_caches()
    _activate(project)
    _settle(package, even_installed=True)
    # The user's own program may have imported a name that the project has too.
    for name in [name for name in sys.modules if "." not in name]:
        _settle(name)
    before = list(sys.path)
    try:
        with checkouts_kept_apart():
            yield project
    finally:
        # Research code often puts its own `src` folder on the path, and that too must not outlive its turn.
        own = [entry for entry in sys.path if entry not in before and entry not in _state.added]
        own = [entry for entry in own if isinstance(entry, str) and is_users_file(entry + os.sep)]
        project.path[:0] = own
        project.homes += [os.path.abspath(entry) for entry in own]  # noqa: PTH100 (links stay as written)
        _state.added += own


def is_free(name: str, path: Path) -> bool:
    """Whether importing this dotted name gives this file."""
    _settle(name.partition(".")[0])
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return False
    return spec is not None and _same(spec.origin, str(path))


def projects() -> list[Project]:
    """What another process needs to keep the same modules apart. The active project comes last."""
    return sorted(_state.projects, key=lambda each: each is _state.active)


def adopt(others: Sequence[Project]) -> None:
    """Take over another process's `projects()`, and with them its last search path."""
    if len(others) > 1:
        _state.projects = list(others)
        _state.active, _state.added = others[-1], list(others[-1].path)
        _WORKERS_HOOKS.enter_context(checkouts_kept_apart())


def is_contested(name: str) -> bool:
    """Whether a module's name means different files in different projects."""
    return bool(_state.shelf.get(name.partition(".")[0]))


def location(module: ModuleType) -> tuple[str, str, list[str]]:
    """What `import_at` needs to find this very module, and its loaded submodules, in another process."""
    name, top = module.__name__, module.__name__.partition(".")[0]
    shelved = (family for family in _state.shelf.get(top, ()) if family.get(name) is module)
    family = next(shelved, None) or _loaded(top)
    return name, _witness(family)[1], [each for each in family if each.startswith(f"{name}.")]


def import_at(name: str, file: str, submodules: Sequence[str]) -> ModuleType:
    """Import a name as the project that holds `file` would."""
    _prepare(name, file)
    module = importlib.import_module(name)
    for each in submodules:
        with suppress(ImportError):  # one that the package made up as it ran
            importlib.import_module(each)
    return module


def module_of(value: object) -> ModuleType | None:
    """The module that defines a class or a function, even while it is shelved."""
    name = getattr(value, "__module__", None) or ""
    for family in _state.shelf.get(name.partition(".")[0], ()):
        names = vars(family[name]) if name in family else {}
        own = vars(value).values() if isinstance(value, type) else [value]
        if any(isinstance(each, FunctionType) and each.__globals__ is names for each in own):
            return family[name]
        if names.get(getattr(value, "__name__", "")) is value:
            return family[name]
    return sys.modules.get(name)


def _activate(project: Project) -> None:
    for folder in _state.added:
        if folder in sys.path:
            sys.path.remove(folder)
    sys.path[:0] = project.path
    _state.active, _state.added = project, list(project.path)


def _settle(name: str, *, even_installed: bool = False) -> None:
    """Make `sys.modules` hold under this top-level name what the search path now finds."""
    if name in _NEVER_SHELVED:
        return
    if name in sys.modules:
        file = _file_of(sys.modules[name])
        if file and not (even_installed or name in _state.shelf or is_users_file(file)):
            return
        if not (file or hasattr(sys.modules[name], "__path__")):
            return
        family = _loaded(name)
        if not _is_stale(family):
            return
        for each in family:
            del sys.modules[each]
        _state.shelf.setdefault(name, []).append(family)
    for family in _state.shelf.get(name, ()):
        member, file = _witness(family)
        if _same(_found_now(member), file):
            _state.shelf[name].remove(family)
            sys.modules.update(family)
            return


def _loaded(top: str) -> Family:
    return {name: module for name, module in list(sys.modules.items()) if name.partition(".")[0] == top}


def _is_stale(family: Family) -> bool:
    member, file = _witness(family)
    if not file or _same(found := _found_now(member), file):
        return False
    owner = _project_of(file)
    if found is None:  # it is another project's, or was never on the path
        return owner is not None and owner is not _state.active and not member.startswith(PRIVATE_PREFIX)
    if owner is None:  # the files beside it must get it back
        path = Path(file)
        folder = str(path.parents[member.count(".") + (path.stem == "__init__")])
        if is_users_file(file):
            _state.projects.append(Project([folder], [folder], is_the_callers=True))
    return True


def _witness(family: Family) -> tuple[str, str]:
    """A member and its file, which tell where the family came from. A namespace package has no file."""
    files = ((name, _file_of(family[name])) for name in sorted(family))
    return next(((name, file) for name, file in files if file), ("", ""))


def _file_of(module: object) -> str:
    file = getattr(module, "__dict__", {}).get("__file__")  # lazy modules import on getattr
    return file if isinstance(file, str) else ""


def _found_now(name: str) -> str | None:
    """The file that importing a dotted name afresh would run."""
    top, *rest = name.split(".")
    spec = next(filter(None, (finder.find_spec(top, None) for finder in sys.meta_path)), None)
    for part in rest:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    return spec.origin if spec else None


def _same(found: str | None, file: str) -> bool:
    return found is not None and (found == file or os.path.realpath(found) == os.path.realpath(file))


def _project_of(file: str) -> Project | None:
    """The project with the innermost home around a file. The active one wins a tie."""
    around = [
        (len(home), project is _state.active, index)
        for index, project in enumerate(_state.projects)
        for home in project.homes
        # An environment may lie inside a project's folder, and is no part of it.
        if file.startswith(home + os.sep) and is_users_file(file) == is_users_file(home + os.sep)
    ]
    return _state.projects[max(around)[2]] if around else None


def _prepare(name: str, file: object) -> None:
    """Get ready for an import that this file makes."""
    if _state.busy or not isinstance(file, str) or (project := _project_of(file)) is None:
        return
    _state.busy = True
    try:
        if project is not _state.active:
            _activate(project)
        _settle(name.partition(".")[0])
    finally:
        _state.busy = False


@contextmanager
def checkouts_kept_apart() -> Iterator[None]:
    """While this lasts, each project's files import their own neighbours, also inside a function."""
    if _state.hooked or len(_state.projects) < 2:
        yield
        return
    statement = builtins.__import__
    # `importlib.import_module` looks this up on each call, even where it was imported by name.
    bootstrap: Any = sys.modules["importlib._bootstrap"]
    function: Callable[..., ModuleType] = bootstrap._gcd_import

    @wraps(statement)
    def import_statement(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        package = (globals or {}).get("__package__") if level else name
        _prepare(package or "", sys._getframe(1).f_globals.get("__file__"))
        return statement(name, globals, locals, fromlist, level)

    @wraps(function)
    def import_function(name: str, package: str | None = None, level: int = 0) -> ModuleType:
        caller = sys._getframe(1)
        _prepare((package if level else name) or "", (caller.f_back or caller).f_globals.get("__file__"))
        return function(name, package, level)

    builtins.__import__, bootstrap._gcd_import, _state.hooked = import_statement, import_function, True
    try:
        yield
    finally:
        builtins.__import__, bootstrap._gcd_import, _state.hooked = statement, function, False
        _give_the_callers_modules_back()


def _give_the_callers_modules_back() -> None:
    """Without the hook, one module has each name. The user's program goes on, so it must be its own."""
    own = [folder for project in _state.projects if project.is_the_callers for folder in project.path]
    if own:
        _activate(Project(own, own))
        for name in list(_state.shelf):
            _settle(name)
