"""Explaining a gap that shows under equal seeds and vanishes when the random draws are frozen.

Usually the two sides simply drew different numbers, and freezing is the fair comparison. But a fault can lie
in the draws themselves, and freezing would erase it, so the draws are logged and compared first. There are
two such kinds:

- A checkpointed block draws new dropout masks for its backward pass.
- A leak needs the draws to differ from one another, as when keys are sampled and the queries are ranked by
  how much those disagree. It is real if both calls give the same numbers to the same positions. They do so
  until the model first moves its data by indices that differ between them, as a mixture of experts does.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile, zip_longest
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from compnets.engine.sandbox.dispatch import Interceptor, in_backward, operator_name, results_of
from compnets.engine.sandbox.frozen_draws import STEADY, is_fused, is_random
from compnets.engine.sandbox.places import Place, current_place
from compnets.engine.sandbox.rewriter import is_real_or_complex

REDRAWN = (
    "the backward pass draws new random numbers, in the place of those that the forward used. "
    "A checkpoint must restore the random state (preserve_rng_state=True)"
)

# These take whole numbers or flags, and move nothing from one position to another.
_IN_PLACE = frozenset({"embedding", "_to_copy", "copy", "clone", "masked_fill", "where"})


@dataclass(frozen=True)
class Drawn:
    place: Place
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # numbers are dealt out in the order of memory
    operator: str = field(compare=False)  # two kernels for one dropout should still agree


class DrawLog(Interceptor):
    """The draws of one call of the model."""

    def __init__(self, paths: Mapping[int, str]) -> None:
        super().__init__()
        self._paths = paths
        self._states: set[bytes] = set()
        self.forward: list[Drawn] = []
        self.redrawn: Place | None = None  # of a draw in backward that repeats none of the forward's

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A fused kernel's backward makes its forward's masks again, from a seed that it has kept.
        if not is_random(func) or is_fused(func):
            return func(*args, **(kwargs or {}))
        state = _generator_state()
        result = func(*args, **(kwargs or {}))
        if not in_backward():
            self._states.add(state)
            drawn, place = next(results_of(result)), current_place(self._paths)
            self.forward.append(Drawn(place, tuple(drawn.shape), drawn.stride(), operator_name(func)))
        elif state not in self._states:
            self.redrawn = self.redrawn or current_place(self._paths)
        return result


class RouteLog(DrawLog):
    """It also keeps whatever could decide where data goes, with the number of draws before it."""

    def __init__(self, paths: Mapping[int, str]) -> None:
        super().__init__(paths)
        self.routes: list[tuple[int, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, routes = operator_name(func), []
        is_lookup = name in ("index", "index_select") and isinstance(args[0], nn.Parameter)
        is_inert = (
            func.is_view or torch.Tag.pointwise in func.tags or name in _IN_PLACE or name.endswith("_like")
        )
        if not (is_lookup or is_inert or is_random(func)):
            operands = [each for each in tree_leaves(args) if isinstance(each, Tensor)]
            routes = [each.clone() for each in operands if not is_real_or_complex(each.dtype)]
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if name == "sort":  # it moves the values itself
            routes.append(result[1].clone())
        self.routes += [(len(self.forward), route) for route in routes]
        return result


def draws_in_step(logs: Sequence[RouteLog]) -> int:
    """How many draws, from the first on, give the same numbers to the same positions in every call."""
    first, count = logs[0], len(logs[0].forward)
    for log in logs[1:]:
        pairs = zip(first.forward, log.forward, strict=False)
        alike = takewhile(lambda pair: pair[0] == pair[1] and pair[0].operator in STEADY, pairs)
        count = min(count, len(list(alike)))
        for ours, theirs in zip_longest(first.routes, log.routes):
            if not (ours and theirs and ours[0] == theirs[0] and torch.equal(ours[1], theirs[1])):
                count = min(count, *(route[0] for route in (ours, theirs) if route))
                break
    return count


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
