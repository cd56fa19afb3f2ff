"""The built-in models: plain `nn.Module`s that know nothing of the checks that judge them."""

from compnets.models.catalogue import TRACKERS
from compnets.models.cct.backbone import SmallGPT
from compnets.models.cct.model import CCT
from compnets.models.cformer.baseline import TransformerClassifier
from compnets.models.cformer.model import CFormer
from compnets.models.loop_baselines import DECODERS
from compnets.models.loops import LoopDecoder
from compnets.models.trackers import ProjectedTracker
from compnets.models.transport_attention import TransportAttention

__all__ = [
    "CCT",
    "DECODERS",
    "TRACKERS",
    "CFormer",
    "LoopDecoder",
    "ProjectedTracker",
    "SmallGPT",
    "TransformerClassifier",
    "TransportAttention",
]
