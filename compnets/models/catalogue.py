"""The state trackers by name. Each is called as `factory(vocab, classes)`."""

from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType

from torch import nn

from compnets.models.baselines import Bag, CausalTransformer, Gru, HouseholderRnn, SelectiveSsm
from compnets.models.trackers import ProjectedTracker, ReadoutTracker

_BASELINES: dict[str, Callable[..., nn.Module]] = {
    "bag": Bag,
    "gru": Gru,
    "ssm": SelectiveSsm,
    "transformer": CausalTransformer,
    "householder": HouseholderRnn,
}

TRACKERS: Mapping[str, Callable[[int, int], nn.Module]] = MappingProxyType(
    {
        "projected": ProjectedTracker,
        "projected-soft": partial(ProjectedTracker, temperature=1.0),
        "projected-readout": ReadoutTracker,
        **_BASELINES,
        **{f"{name}-prototype": partial(model, prototype=True) for name, model in _BASELINES.items()},
    }
)
