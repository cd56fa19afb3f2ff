"""Sending an experiment's arms to its own workers."""

import io
import sys
from collections.abc import Mapping
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from compnets._support import imports
from compnets._support.errors import CompnetsError, describe
from compnets.protocols.runner.sources import users_modules


def dumps(arms: Mapping[str, Any]) -> tuple[bytes, list[object]]:
    """The pickle, and the functions, classes and modules that are in it."""
    # By value, so that a worker sees the user's globals as they are here, and never imports their script.
    names = {module.__name__ for module in users_modules(arms.values())}
    added = [
        sys.modules[name]
        for name in names - cloudpickle.list_registry_pickle_by_value()
        if name in sys.modules
    ]
    content = io.BytesIO()
    pickler = _Pickler(content, names)
    try:
        for module in added:
            cloudpickle.register_pickle_by_value(module)
        pickler.dump(arms)
    except Exception as error:
        raise CompnetsError(
            f"the experiment cannot be sent to a worker ({describe(error)}). "
            "Open files and make locks or iterators inside the function that uses them"
        ) from error
    finally:
        for module in added:
            cloudpickle.unregister_pickle_by_value(module)
    return content.getvalue(), pickler.sent


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Where two checkouts share a module's name, the name alone could give a worker the other's code."""

    def __init__(self, file: io.BytesIO, by_value: set[str]) -> None:
        super().__init__(file)
        self._by_value = by_value
        self.sent: list[object] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType | ModuleType):
            self.sent.append(value)
        if isinstance(value, ModuleType) and imports.is_contested(value.__name__):
            return imports.import_at, imports.location(value)
        if isinstance(value, type | FunctionType) and imports.is_contested(name := value.__module__ or ""):
            module, attribute = imports.module_of(value), value.__name__
            if name not in self._by_value and getattr(module, attribute, None) is value:
                return getattr, (module, attribute)
        return super().reducer_override(value)
