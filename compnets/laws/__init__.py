"""Laws: what must hold of a model for every input."""

from compnets.laws.reads.batch_independent import BatchIndependent
from compnets.laws.reads.block_masks import BlockMasks
from compnets.laws.reads.causal import Causal
from compnets.laws.reads.independent import Independent
from compnets.laws.reads.local import Local
from compnets.laws.reads.padding_invariant import PaddingInvariant
from compnets.laws.reads.pattern import Reads
from compnets.laws.reads.prefix_stable import PrefixStable
from compnets.laws.reads.segment_independent import SegmentIndependent
from compnets.laws.reads.target_hidden import TargetHidden
from compnets.laws.shipping.deterministic import Deterministic
from compnets.laws.shipping.device_agnostic import DeviceAgnostic
from compnets.laws.shipping.equivalent import Equivalent
from compnets.laws.shipping.parallel.plan import Parallel
from compnets.laws.shipping.ports import Port
from compnets.laws.shipping.round_trip import RoundTrip
from compnets.laws.shipping.streaming import Streaming
from compnets.laws.structure.channels_alive import ChannelsAlive
from compnets.laws.structure.channels_orthogonal import ChannelsOrthogonal
from compnets.laws.structure.channels_separate import ChannelsSeparate
from compnets.laws.structure.functorial import Functorial
from compnets.laws.structure.monitor import ChannelMonitor
from compnets.laws.structure.tracking import Commutators, Homomorphism, Relations
from compnets.laws.symmetry.equivariant import Equivariant
from compnets.laws.symmetry.permutation_equivariant import PermutationEquivariant
from compnets.laws.symmetry.rotation_equivariant import RotationEquivariant
from compnets.laws.symmetry.translation_invariant import TranslationInvariant
from compnets.laws.training.accumulation import Accumulation
from compnets.laws.training.gradients import Gradients
from compnets.laws.training.live import Live
from compnets.laws.training.passthrough import Passthrough

__all__ = [
    "Accumulation",
    "BatchIndependent",
    "BlockMasks",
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
    "Independent",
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
    "RotationEquivariant",
    "RoundTrip",
    "SegmentIndependent",
    "Streaming",
    "TargetHidden",
    "TranslationInvariant",
]
