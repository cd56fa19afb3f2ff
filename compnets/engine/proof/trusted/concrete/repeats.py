"""A model's layers repeat. A rule sees only numbers, shapes and shadows, so equal calls get equal results."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from compnets.engine.proof.trusted.concrete.call import Call
from compnets.engine.proof.trusted.concrete.shadow import Shadow

MOST_KEPT = 2**26  # numbers, about 400 MB: two layers' attention scores at 1,024 positions
MOST_CALLS = 4096  # far more than a layer has; the steps of a loop over positions all differ


class Repeats:
    """For one run of the forward, which therefore already has the assumptions of a repeated call."""

    def __init__(self) -> None:
        self._results: dict[object, list[Shadow]] = {}
        self._kept = 0

    def results(self, call: Call, compute: Callable[[Call], list[Shadow]]) -> list[Shadow]:
        key = _all_that_a_rule_sees(call)
        if key in self._results:
            return list(self._results[key])
        results = compute(call)
        size = sum(field.numel() for shadow in results for field in shadow.fields)
        if self._kept + size <= MOST_KEPT and len(self._results) < MOST_CALLS:
            self._results[key], self._kept = list(results), self._kept + size
        return results


def _all_that_a_rule_sees(call: Call) -> object:
    places: dict[int, int] = {}  # tells x * x from x * y

    def described(value: Any) -> object:
        if isinstance(value, list | tuple):
            return tuple(map(described, value))
        if not isinstance(value, Tensor):
            return repr(value)  # 1, 1.0 and True are equal, and so are 0.0 and -0.0
        shadow, place = call.shadows.get(id(value)), places.setdefault(id(value), len(places))
        return place, value.shape, value.stride(), value.dtype, value.device, shadow and shadow.digest

    return call.operator, described([*call.arguments.values(), call.outputs])
