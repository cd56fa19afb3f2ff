"""Laws: what must hold of a model for every input."""

from compnets.laws._batch_independent import BatchIndependent
from compnets.laws._causal import Causal
from compnets.laws._channels import ChannelsOrthogonal, ChannelsSeparate
from compnets.laws._channels_alive import ChannelsAlive
from compnets.laws._deterministic import Deterministic
from compnets.laws._device_agnostic import DeviceAgnostic
from compnets.laws._equivariant import Equivariant
from compnets.laws._functorial import Functorial
from compnets.laws._live import Live
from compnets.laws._monitor import ChannelMonitor
from compnets.laws._padding_invariant import PaddingInvariant
from compnets.laws._passthrough import Passthrough
from compnets.laws._streaming import Streaming
from compnets.laws._tracking import Commutators, Homomorphism, Relations

__all__ = [
    "BatchIndependent",
    "Causal",
    "ChannelMonitor",
    "ChannelsAlive",
    "ChannelsOrthogonal",
    "ChannelsSeparate",
    "Commutators",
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
]
