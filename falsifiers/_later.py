"""A study that is planned after earlier ones have finished, as when validation data choose its task."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from compnets.protocols import Experiment, Findings


@dataclass(frozen=True)
class Later:
    plan: Callable[[Mapping[str, Findings]], Experiment]  # from the findings so far, by name
