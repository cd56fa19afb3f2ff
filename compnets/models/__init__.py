"""The built-in models: plain `nn.Module`s that know nothing of the checks that judge them."""

from compnets.models._catalogue import TRACKERS
from compnets.models._loops import TorusTransformer, TorusTransport
from compnets.models._trackers import ProjectedTracker

__all__ = ["TRACKERS", "ProjectedTracker", "TorusTransformer", "TorusTransport"]
