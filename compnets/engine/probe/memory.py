"""How much memory a forward needs at a size, estimated before it is run there.

The largest tensor of two short forwards gives a power law. That is exact for attention, which is quadratic
in the length, and for the cubic layers of models on pairs and triangles.
"""

import math
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

USUAL_BYTES = 2**30  # that a search may take unasked, or as much as the weights if that is more
LIVE_TENSORS = 3  # of the largest size at one time: scores, their softmax, and a copy in between
SHARE_AT_HAND = 0.25  # since float64 doubles a forward, and a backward doubles it again
_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Footprint:
    """Along one axis."""

    size: int = 1
    largest: float = 0.0  # bytes of one row's largest tensor at that size
    power: float = 1.0

    def bytes(self, size: int, rows: int = 1) -> float:
        return float(LIVE_TENSORS * rows * self.largest * (size / self.size) ** self.power)

    def longest(self, budget: float, rows: int = 1) -> float:
        if not (self.largest and self.power):
            return math.inf
        return float(self.size * (budget / self.bytes(self.size, rows)) ** (1 / self.power))


def fit_footprint(
    rows: int, short: tuple[int, list[int]], long: tuple[int, list[int]], far: int
) -> Footprint:
    """From the bytes of each operator's result in two forwards, for the one that is largest at `far`."""
    (few, before), (many, after) = short, long
    if len(before) != len(after):  # a Python loop, so the operators cannot be paired
        before, after = [max(before, default=0)], [max(after, default=0)]
    fits = [
        Footprint(many, second / rows, max(math.log(second / first) / math.log(many / few), 1))
        for first, second in set(zip(before, after, strict=True))
        if second > first > 0 and many > few
    ]
    return max(fits, key=lambda each: each.bytes(far), default=Footprint())


def bytes_at_hand(device: torch.device) -> float:
    """Of all that there is, since what happens to be free must not change a verdict."""
    if device.type == "cuda":
        return SHARE_AT_HAND * torch.cuda.get_device_properties(device).total_memory
    limits = [math.inf]
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for file in _LIMIT_FILES:
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return SHARE_AT_HAND * min(limits)
