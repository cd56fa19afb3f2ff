"""What a proof saw on its way, for the search to try where it fails. Nothing here can make a proof wrong."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from compnets.engine.proof.trusted.concrete.call import Call
from compnets.engine.proof.trusted.concrete.shadow import Shadow
from compnets.engine.proof.trusted.stops import ACTIVATION_BOUND, Place, here

_COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge", "isin", "bucketize", "searchsorted"})
_LIMITS = frozenset({"clamp", "clamp_min", "clamp_max", "maximum", "minimum", "hardtanh", "threshold"})
_SHIFTS = frozenset({"add", "sub", "rsub", "remainder", "fmod", "bitwise_xor", "bitwise_and"})
_LOOKUPS = frozenset({"index", "index_select", "embedding", "gather", "take"})
_SOFTMAXES = {
    "_softmax": "self",
    "_safe_softmax": "self",
    "_scaled_dot_product_flash_attention_for_cpu": "attn_mask",
}
# A constant with more values than this is a table, not a list of special cases.
MOST_VALUES = 32
# Below this a constant added to scores is a mask, and not a bias: its weight is under 1e-8.
_WEAKEST_MASK = -20.0


@dataclass
class Leads:
    """Each is in the order met, without repeats."""

    tokens: list[int] = field(default_factory=list)  # whole numbers that inputs were compared with
    thresholds: list[float] = field(default_factory=list)  # numbers that activations were compared with
    masks: list[float] = field(default_factory=list)  # finite values that masks gave to scores
    mentioned: list[int | float] = field(default_factory=list)  # numbers in the code, buffers and settings
    tests_for_nan: bool = False

    def notice(self, call: Call, *, values_are_real: bool) -> None:
        if call.name in _SOFTMAXES and (scores := call[_SOFTMAXES[call.name]]) is not None:
            self._notice_mask(call.of(scores))
        is_nan_test = call.name in ("isnan", "nan_to_num", "nansum") or (
            call.name in ("eq", "ne") and call["other"] is call.first
        )
        if (is_nan_test or call.name == "isinf") and call.of(call.first).labelled:
            extend(self.thresholds, [math.inf])
            self.tests_for_nan |= is_nan_test
        if call.name not in _COMPARISONS | _LIMITS | _SHIFTS | _LOOKUPS:
            return
        dependent = [tensor for tensor in call.operands if call.of(tensor).labelled]
        if not dependent or any(tensor.is_complex() for tensor in call.operands):
            return
        fixed = [t for t in call.operands if not call.of(t).labelled]
        fixed = [t for t in fixed if values_are_real or call.of(t).known.all()]
        if call.name in _LOOKUPS:
            if fixed and fixed[0] is call.first:
                extend(self.tokens, rare_entries(fixed[0]))
            return
        numbers = [call.get(name) for name in ("other", "min", "max", "threshold", "test_element")]
        numbers = [number for number in numbers if isinstance(number, int | float)]
        if not dependent[0].is_floating_point():
            numbers += [value for tensor in fixed for value in few_values(tensor)]
            extend(self.tokens, [int(number) for number in numbers if math.isfinite(number)])
        elif call.name in _SHIFTS:
            extend(self.tokens, _as_ids(numbers))
            for tensor in fixed:
                shadow = call.of(tensor)
                self._notice_mask(
                    shadow.between(-shadow.most, -shadow.least) if call.name == "sub" else shadow
                )
        else:
            numbers += [value for tensor in fixed for value in few_values(tensor)]
            extend(
                self.thresholds, [float(number) for number in numbers if number or call.name in ("eq", "ne")]
            )
            extend(self.tokens, _as_ids(numbers))

    def mention(self, values: Iterable[Any]) -> None:
        listed = (few_values(each) if isinstance(each, Tensor) else [each] for each in values)
        extend(self.mentioned, [number for each in listed for number in each])

    def _notice_mask(self, shadow: Shadow) -> None:
        if shadow.bounded:
            lowest = float(shadow.least.where(shadow.least > -ACTIVATION_BOUND, 0).min())
            if lowest < _WEAKEST_MASK:
                extend(self.masks, [lowest])


def extend(found: list[Any], values: Iterable[Any]) -> None:
    found[:] = dict.fromkeys([*found, *values])


def _as_ids(numbers: list[Any]) -> list[int]:
    """An id may be compared as a float."""
    return [int(each) for each in numbers if each > MOST_VALUES and float(each).is_integer()]


def few_values(tensor: Tensor) -> list[Any]:
    if tensor.is_meta or tensor.is_complex() or tensor.numel() > MOST_VALUES:
        return []
    return list(dict.fromkeys(tensor.flatten().tolist()))


def rare_entries(table: Tensor) -> list[int]:
    """The few places at which a table of one number a token differs from the rest."""
    if table.ndim == 0 or table.numel() != len(table) or len(table) <= MOST_VALUES:
        return []
    flat = table.flatten().double()
    rare = (flat != flat.median()).nonzero().flatten()
    return rare.tolist() if len(rare) <= MOST_VALUES else []


@dataclass(frozen=True)
class _Step:
    share: float
    entry: Place | None


class Trail:
    """Finds where a forbidden dependency enters, for an output that may read only `low` to `high`.

    Some share of the input lies within that range. The dependency is taken to enter where an unbroken chain
    of tensors begins that have a smaller share within it. Masked scores are such a chain, but it ends.
    """

    def __init__(self, low: float, high: float) -> None:
        self._low, self._high = low, high
        self._expected = 1.0
        self._steps: dict[int, _Step] = {}  # by history

    def start(self, inputs: Iterable[Shadow]) -> None:
        self._expected = min(map(self._share, inputs), default=1.0)

    def _share(self, shadow: Shadow) -> float:
        return float(((shadow.low >= self._low) & (shadow.high <= self._high)).to(torch.float64).mean())

    def step(self, operator: str, sources: Iterable[int], history: int, shadow: Shadow) -> None:
        share = self._share(shadow)
        if share >= self._expected and share > 0:
            return
        earlier = [self._steps[source] for source in sources if source in self._steps]
        entry = min(earlier, key=lambda step: step.share).entry if earlier else here(operator)
        self._steps[history] = _Step(share, entry)

    def entry(self, history: int) -> Place | None:
        step = self._steps.get(history)
        return step.entry if step else None
