"""The built-in models: plain `nn.Module`s that know nothing of the checks that judge them."""

from compnets.models._catalogue import TRACKERS
from compnets.models._cct.backbone import SmallGPT
from compnets.models._cct.model import CCT
from compnets.models._cformer import CFormer, TransformerClassifier
from compnets.models._loop_baselines import DECODERS
from compnets.models._loops import LoopDecoder
from compnets.models._trackers import ProjectedTracker
from compnets.models._transport_attention import TransportAttention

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
