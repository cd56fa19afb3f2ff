"""The built-in laws by name."""

from compnets.engine.law import Law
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
from compnets.laws.padding_invariant import PaddingInvariant
from compnets.laws.passthrough import Passthrough
from compnets.laws.permutation_equivariant import PermutationEquivariant
from compnets.laws.prefix_stable import PrefixStable
from compnets.laws.rotation_equivariant import RotationEquivariant
from compnets.laws.round_trip import RoundTrip
from compnets.laws.segment_independent import SegmentIndependent
from compnets.laws.streaming import Streaming
from compnets.laws.tracking import Commutators, Homomorphism, Relations
from compnets.laws.translation_invariant import TranslationInvariant

_KINDS: tuple[type[Law], ...] = (
    *(Causal, PrefixStable, Local, BatchIndependent, SegmentIndependent, PaddingInvariant),
    *(PermutationEquivariant, RotationEquivariant, TranslationInvariant, Equivariant),
    *(Deterministic, DeviceAgnostic, Streaming, Functorial, Passthrough, Live),
    *(Equivalent, RoundTrip, Gradients, Accumulation),
    *(ChannelsAlive, ChannelsOrthogonal, ChannelsSeparate, Homomorphism, Relations, Commutators),
)
LAWS = {kind.name: kind for kind in _KINDS}
