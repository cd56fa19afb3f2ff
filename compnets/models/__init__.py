"""The built-in models: plain `nn.Module`s that know nothing of the checks that judge them."""

from compnets.models.catalogue import TRACKERS
from compnets.models.cct.backbone import SmallGPT
from compnets.models.cct.geometry import GTFull
from compnets.models.cct.model import CCT
from compnets.models.cformer.any_tile import CFormerLayer
from compnets.models.cformer.baseline import TransformerClassifier
from compnets.models.cformer.model import CFormer
from compnets.models.hodge_split import HodgeSplit
from compnets.models.loop_baselines import DECODERS
from compnets.models.loops import LoopDecoder
from compnets.models.state_tracker import StateTracker
from compnets.models.trackers import ProjectedTracker
from compnets.models.transport_attention import TransportAttention

__all__ = [
    "CCT",
    "DECODERS",
    "TRACKERS",
    "CFormer",
    "CFormerLayer",
    "GTFull",
    "HodgeSplit",
    "LoopDecoder",
    "ProjectedTracker",
    "SmallGPT",
    "StateTracker",
    "TransformerClassifier",
    "TransportAttention",
]
