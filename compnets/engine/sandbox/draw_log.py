"""Explaining a gap that shows under equal seeds and vanishes when the random draws are frozen.

Usually the two sides simply drew different numbers, and freezing is the fair comparison. But a fault can lie
in the draws themselves, as when a checkpointed block draws new dropout masks for its backward pass. Freezing
would erase that, so the draws are logged and compared first.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from compnets.engine.sandbox.dispatch import Interceptor, in_backward, operator_name, results_of
from compnets.engine.sandbox.frozen_draws import FREEZERS
from compnets.engine.sandbox.places import Place, current_place

REDRAWN = (
    "the backward pass draws new random numbers, in the place of those that the forward used. "
    "A checkpoint must restore the random state (preserve_rng_state=True)"
)


@dataclass(frozen=True)
class Drawn:
    place: Place
    shape: tuple[int, ...]


class DrawLog(Interceptor):
    """The draws of one call of the model."""

    def __init__(self, paths: Mapping[int, str]) -> None:
        super().__init__()
        self._paths = paths
        self._states: set[bytes] = set()
        self.forward: list[Drawn] = []
        self.redrawn: Place | None = None  # of a draw in backward that repeats none of the forward's

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator_name(func) not in FREEZERS:
            return func(*args, **(kwargs or {}))
        state = _generator_state()
        result = func(*args, **(kwargs or {}))
        if not in_backward():
            self._states.add(state)
            self.forward.append(Drawn(current_place(self._paths), tuple(next(results_of(result)).shape)))
        elif state not in self._states:
            self.redrawn = self.redrawn or current_place(self._paths)
        return result


def draws_differ_innocently(logs: Sequence[DrawLog]) -> bool:
    """Whether calls on one input draw in other places or shapes, and none repeats a draw more often."""
    if all(log.forward == logs[0].forward for log in logs):
        return not logs[0].forward  # fused kernels are not logged, and what they draw is their own
    by_place: dict[Place, list[list[tuple[int, ...]]]] = defaultdict(list)
    for log in logs:
        for place in {each.place for each in log.forward}:
            by_place[place].append([each.shape for each in log.forward if each.place == place])
    return not any(
        set(shapes) == set(first) and len(shapes) != len(first)
        for first, *others in by_place.values()
        for shapes in others
    )


def _generator_state() -> bytes:
    states = [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [])]
    return b"".join(state.numpy().tobytes() for state in states)
