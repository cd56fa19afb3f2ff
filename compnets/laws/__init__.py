"""Laws: what must hold of a model for every input."""

from compnets.laws.accumulation import Accumulation
from compnets.laws.batch_independent import BatchIndependent
from compnets.laws.causal import Causal
from compnets.laws.channels_alive import ChannelsAlive
from compnets.laws.channels_orthogonal import ChannelsOrthogonal
from compnets.laws.channels_separate import ChannelsSeparate
from compnets.laws.deterministic import Deterministic
from compnets.laws.device_agnostic import DeviceAgnostic
from compnets.laws.equivalent import Equivalent
from compnets.laws.equivariant import Equivariant
from compnets.laws.functorial import Functorial
from compnets.laws.gradients import Gradients
from compnets.laws.live import Live
from compnets.laws.local import Local
from compnets.laws.monitor import ChannelMonitor
from compnets.laws.padding_invariant import PaddingInvariant
from compnets.laws.parts.ports import Port
from compnets.laws.passthrough import Passthrough
from compnets.laws.permutation_equivariant import PermutationEquivariant
from compnets.laws.prefix_stable import PrefixStable
from compnets.laws.rotation_equivariant import RotationEquivariant
from compnets.laws.round_trip import RoundTrip
from compnets.laws.segment_independent import SegmentIndependent
from compnets.laws.streaming import Streaming
from compnets.laws.tracking import Commutators, Homomorphism, Relations
from compnets.laws.translation_invariant import TranslationInvariant

__all__ = [
    "Accumulation",
    "BatchIndependent",
    "Causal",
    "ChannelMonitor",
    "ChannelsAlive",
    "ChannelsOrthogonal",
    "ChannelsSeparate",
    "Commutators",
    "Deterministic",
    "DeviceAgnostic",
    "Equivalent",
    "Equivariant",
    "Functorial",
    "Gradients",
    "Homomorphism",
    "Live",
    "Local",
    "PaddingInvariant",
    "Passthrough",
    "PermutationEquivariant",
    "Port",
    "PrefixStable",
    "Relations",
    "RotationEquivariant",
    "RoundTrip",
    "SegmentIndependent",
    "Streaming",
    "TranslationInvariant",
]
