"""Naming the submodules of a model. Laws and protocols all take these patterns."""

import difflib
from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

from compnets._support.errors import CompnetsError

_SUGGESTIONS = 4


def find_modules(model: nn.Module, path: str) -> dict[str, nn.Module]:
    """The submodules at a path such as `blocks.*.mlp`. One that has two names comes once.

    `*` matches within one name. Where that finds nothing it may span several, so `*.lora_B.default` finds
    adapters at any depth. `**` always stands for one name or more. A match inside another is left out.
    """
    if not isinstance(path, str):
        raise CompnetsError(f'a module path is text such as "blocks.*.mlp", not {type(path).__name__}')
    named = {name: part for name, part in model.named_modules(remove_duplicate=False) if name}
    names = [name for name in named if _fits(name.split("."), path.split("."))]
    names = names or [name for name in named if fnmatchcase(name, path)]
    if not names:
        raise unknown_path(path, list(named))
    found: dict[int, tuple[str, nn.Module]] = {}
    matched = set(names)
    for name in names:
        if matched.isdisjoint(_ancestors(name)):
            found.setdefault(id(named[name]), (name, named[name]))
    return dict(found.values())


def covers(pattern: str, tensor: str) -> bool:
    """Whether a pattern names this tensor, or a module that holds it."""
    return any(fnmatchcase(name, pattern) for name in (tensor, *_ancestors(tensor)))


def _fits(names: Sequence[str], pattern: Sequence[str]) -> bool:
    if not names or not pattern:
        return not names and not pattern
    if pattern[0] == "**":
        return _fits(names[1:], pattern[1:]) or _fits(names[1:], pattern)
    return fnmatchcase(names[0], pattern[0]) and _fits(names[1:], pattern[1:])


def _ancestors(name: str) -> list[str]:
    return [name[:place] for place, character in enumerate(name) if character == "."]


def unknown_path(path: str, names: list[str]) -> CompnetsError:
    if not names:
        return CompnetsError(f"unknown module path {path!r}: the model has no submodules")
    if "*" in path:  # answer a pattern with patterns, not with the same module of every layer
        starred = (".".join("*" if part.isdecimal() else part for part in name.split(".")) for name in names)
        names = list(dict.fromkeys(starred))

    def likeness(name: str) -> float:
        """Of the whole, and of as many last names as the path has, since people leave out the first ones."""
        tail = ".".join(name.split(".")[-path.count(".") - 1 :])
        return sum(
            difflib.SequenceMatcher(None, path.lower(), each.lower()).ratio() for each in (name, tail, tail)
        )

    best, *others = sorted(names, key=likeness, reverse=True)[:_SUGGESTIONS]
    rest = f" Also near: {', '.join(others)}." if others else ""
    return CompnetsError(f"unknown module path {path!r}. Did you mean {best!r}?{rest}")
