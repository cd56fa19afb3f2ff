"""A test-first verification harness for neural networks that claim structure."""

from typing import TYPE_CHECKING

from compnets._support.errors import CheckFailure, CompnetsError
from compnets._support.lazy import on_first_use

if TYPE_CHECKING:
    from compnets.engine.law import Law
    from compnets.engine.results.result import Counterexample, Report, Result
    from compnets.laws import (
        Accumulation,
        BatchIndependent,
        BlockMasks,
        Causal,
        ChannelMonitor,
        ChannelsAlive,
        ChannelsOrthogonal,
        ChannelsSeparate,
        Commutators,
        Deterministic,
        DeviceAgnostic,
        Equivalent,
        Equivariant,
        Functorial,
        Gradients,
        Homomorphism,
        Independent,
        Live,
        Local,
        PaddingInvariant,
        Parallel,
        Passthrough,
        PermutationEquivariant,
        Port,
        PrefixStable,
        Reads,
        Relations,
        RotationEquivariant,
        RoundTrip,
        SegmentIndependent,
        Streaming,
        TargetHidden,
        TranslationInvariant,
    )
    from compnets.laws.check import check
    from compnets.laws.reads.depends import depends
    from compnets.laws.stated import Example, law
    from compnets.subjects.inputs import features, tokens
    from compnets.subjects.subject import Subject
    from compnets.targets.replay import replay
    from compnets.targets.resolver import load
    from compnets.testing.parametrize import parametrize_with_laws

__version__ = "0.2.0"

__all__ = [
    "Accumulation",
    "BatchIndependent",
    "BlockMasks",
    "Causal",
    "ChannelMonitor",
    "ChannelsAlive",
    "ChannelsOrthogonal",
    "ChannelsSeparate",
    "CheckFailure",
    "Commutators",
    "CompnetsError",
    "Counterexample",
    "Deterministic",
    "DeviceAgnostic",
    "Equivalent",
    "Equivariant",
    "Example",
    "Functorial",
    "Gradients",
    "Homomorphism",
    "Independent",
    "Law",
    "Live",
    "Local",
    "PaddingInvariant",
    "Parallel",
    "Passthrough",
    "PermutationEquivariant",
    "Port",
    "PrefixStable",
    "Reads",
    "Relations",
    "Report",
    "Result",
    "RotationEquivariant",
    "RoundTrip",
    "SegmentIndependent",
    "Streaming",
    "Subject",
    "TargetHidden",
    "TranslationInvariant",
    "check",
    "depends",
    "features",
    "law",
    "load",
    "parametrize_with_laws",
    "replay",
    "tokens",
]

_HOMES = {
    **dict.fromkeys(__all__, "laws"),
    **{package: package for package in ("algebra", "laws", "models", "protocols", "tasks")},
    **dict.fromkeys(("features", "tokens"), "subjects.inputs"),
    "load": "targets.resolver",
    "replay": "targets.replay",
    "Subject": "subjects.subject",
    "check": "laws.check",
    "depends": "laws.reads.depends",
    **dict.fromkeys(("Counterexample", "Report", "Result"), "engine.results.result"),
    **dict.fromkeys(("Example", "law"), "laws.stated"),
    "Law": "engine.law",
    "parametrize_with_laws": "testing.parametrize",
}

if not TYPE_CHECKING:
    __getattr__ = on_first_use(__name__, _HOMES)

    def __dir__() -> list[str]:
        return __all__
