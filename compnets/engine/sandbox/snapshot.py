"""Putting a module back as it was: attributes, containers, mode and the storage of its tensors."""

from collections import deque
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

# Every module has a dozen hook tables, which a forward does not write to.
_HOOK_TABLES = frozenset(vars(nn.Module())) - {"_parameters", "_buffers", "_modules"}
_DEPTH = 3  # of containers inside an attribute: enough for a cache's list of layers with a tensor each
_CONTAINERS = (dict, list, set, deque)


class Snapshot:
    """Remembers which objects a module holds. It does not copy the contents of tensors."""

    def __init__(self, module: nn.Module) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._contents: list[tuple[Any, Any]] = []
        self._generators: list[tuple[torch.Generator, Tensor]] = []
        self._seen: set[int] = set()
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            self._visit(name, tensor, 0)
        for name, part in module.named_modules():
            self._contents.append((vars(part), dict(vars(part))))
            for key, value in vars(part).items():
                if key not in _HOOK_TABLES:
                    self._visit(f"{name}.{key}".lstrip("."), value, _DEPTH)
        self._empty = [container for container, contents in self._contents if not contents]
        self._refills = [
            (
                container.clear,
                container.update if isinstance(container, dict | set) else container.extend,
                contents,
            )
            for container, contents in self._contents
            if contents
        ]
        self.data = {name: tensor.data for name, tensor in self.tensors.items()}

    def restore(self, data: Mapping[str, Tensor] | None = None) -> None:
        for container in filter(None, self._empty):
            container.clear()
        for clear, fill, contents in self._refills:
            clear()
            fill(contents)
        for generator, state in self._generators:
            generator.set_state(state)
        data = data or self.data
        for name, tensor in self.tensors.items():
            tensor.data = data[name]

    def outdated(self) -> bool:
        def items(container: Any) -> list[int]:
            return [id(item) for item in (container.values() if isinstance(container, dict) else container)]

        return any(items(container) != items(contents) for container, contents in self._contents)

    def _visit(self, name: str, value: Any, depth: int) -> None:
        if id(value) in self._seen or isinstance(value, nn.Module):
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            if value.is_leaf and value.layout == torch.strided and not value.is_quantized:
                self.tensors[name] = value
        elif isinstance(value, torch.Generator):
            self._generators.append((value, value.get_state()))
        elif depth:
            for key, item in self._enter(value):
                self._visit(f"{name}.{key}", item, depth - 1)

    def _enter(self, value: Any) -> Iterator[tuple[object, Any]]:
        if _is_plain_object(value):
            value = vars(value)
        if type(value).__module__ in ("builtins", "collections") and isinstance(value, _CONTAINERS):
            self._contents.append((value, dict(value) if isinstance(value, dict) else list(value)))
            yield from value.items() if isinstance(value, dict) else enumerate(value)
        elif isinstance(value, tuple):
            yield from enumerate(value)


def _is_plain_object(value: object) -> bool:
    """A cache or a configuration, as opposed to code, a logger or a thread, which others share."""
    shared = type(value).__module__.split(".")[0] in ("logging", "threading", "queue", "io", "_io", "enum")
    return hasattr(value, "__dict__") and not (shared or callable(value) or isinstance(value, ModuleType))
