"""The built-in laws by name. A law is built in once `compnets.laws` exports it."""

from compnets import laws
from compnets.engine.law import Law

_EXPORTED = [getattr(laws, name) for name in laws.__all__]
LAWS: dict[str, type[Law]] = {kind.name: kind for kind in _EXPORTED if issubclass(kind, Law)}
