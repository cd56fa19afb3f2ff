"""Laws: what must hold of a model for every input."""

from compnets.laws._batch_independent import BatchIndependent
from compnets.laws._causal import Causal
from compnets.laws._device_agnostic import DeviceAgnostic
from compnets.laws._functorial import Functorial
from compnets.laws._live import Live
from compnets.laws._streaming import Streaming
from compnets.laws._tracking import Commutators, Homomorphism, Relations

__all__ = [
    "BatchIndependent",
    "Causal",
    "Commutators",
    "DeviceAgnostic",
    "Functorial",
    "Homomorphism",
    "Live",
    "Relations",
    "Streaming",
]
