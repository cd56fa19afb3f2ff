"""A test-first verification harness for neural networks that claim structure."""

from importlib import import_module
from typing import TYPE_CHECKING

from compnets._errors import CheckFailure, CompnetsError

if TYPE_CHECKING:
    from compnets.cli._subjects import load, replay
    from compnets.laws import (
        BatchIndependent,
        Causal,
        ChannelMonitor,
        ChannelsAlive,
        ChannelsOrthogonal,
        ChannelsSeparate,
        Commutators,
        Deterministic,
        DeviceAgnostic,
        Equivariant,
        Functorial,
        Homomorphism,
        Live,
        PaddingInvariant,
        Passthrough,
        Relations,
        Streaming,
    )
    from compnets.laws._check import check
    from compnets.laws._engine.equation import law
    from compnets.laws._engine.inputs import features, tokens
    from compnets.laws._engine.subject import Subject
    from compnets.laws._parametrize import parametrize_with_laws

__version__ = "0.1.0"

__all__ = [
    "BatchIndependent",
    "Causal",
    "ChannelMonitor",
    "ChannelsAlive",
    "ChannelsOrthogonal",
    "ChannelsSeparate",
    "CheckFailure",
    "Commutators",
    "CompnetsError",
    "Deterministic",
    "DeviceAgnostic",
    "Equivariant",
    "Functorial",
    "Homomorphism",
    "Live",
    "PaddingInvariant",
    "Passthrough",
    "Relations",
    "Streaming",
    "Subject",
    "check",
    "features",
    "law",
    "load",
    "parametrize_with_laws",
    "replay",
    "tokens",
]

# Imported on first use: `compnets --help` and the pytest plugin must not wait for torch.
_HOMES = {
    "Subject": "compnets.laws._engine.subject",
    "check": "compnets.laws._check",
    "features": "compnets.laws._engine.inputs",
    "law": "compnets.laws._engine.equation",
    "load": "compnets.cli._subjects",
    "parametrize_with_laws": "compnets.laws._parametrize",
    "replay": "compnets.cli._subjects",
    "tokens": "compnets.laws._engine.inputs",
}
_PACKAGES = ("algebra", "laws", "models", "protocols", "tasks")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _PACKAGES:
            return import_module(f"compnets.{name}")
        if name not in __all__:
            raise AttributeError(f"module 'compnets' has no attribute {name!r}")
        return getattr(import_module(_HOMES.get(name, "compnets.laws")), name)

    def __dir__() -> list[str]:
        return __all__
