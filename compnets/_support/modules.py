"""Naming the submodules of a model."""

from fnmatch import fnmatchcase

from torch import nn

from compnets._support.errors import CompnetsError, unknown


def find_modules(model: nn.Module, path: str) -> dict[str, nn.Module]:
    """The submodules at a path in which `*` matches within one name. One that has two names comes once."""
    if not isinstance(path, str):
        raise CompnetsError(f'a module path is text such as "blocks.*.mlp", not {type(path).__name__}')
    pattern = path.split(".")
    named = {name: part for name, part in model.named_modules(remove_duplicate=False) if name}
    found: dict[int, tuple[str, nn.Module]] = {}
    for name, part in named.items():
        if len(names := name.split(".")) == len(pattern) and all(map(fnmatchcase, names, pattern)):
            found.setdefault(id(part), (name, part))
    if not found:
        raise unknown("module path", path, list(named)[:60])
    return dict(found.values())
