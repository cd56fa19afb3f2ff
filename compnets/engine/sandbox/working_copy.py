"""The one copy of a large model's weights that a check runs on.

Fresh memory costs such a model more than its short forwards do. So each setting is written into the same
tensors, one at a time, and not at all if they hold it already.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

SAMPLES = 16  # of each tensor, which show whether a forward has written to it


class WorkingCopy:
    def __init__(self, weights: dict[str, Tensor]) -> None:
        self._weights = weights  # the module's own parameters, whose `.data` the copies become
        self.tensors: dict[str, Tensor] = {}
        self._mark: tuple[list[int], list[Tensor]] = [], []

    def fill(self, values: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
        """Returns the values that are not its own."""
        others = {}
        for name, value in values:
            kept = self.tensors.get(name)
            if name not in self._weights:
                others[name] = value
            elif kept is not None and (kept.shape, kept.dtype) == (value.shape, value.dtype):
                kept.copy_(value)
            elif (
                kept is not None
            ):  # whatever holds the old one must let its memory go before the next is made
                kept.data = self._weights[name].data = value.clone()
            else:
                self.tensors[name] = value.clone()
        self._mark = self._marked()
        return others

    def is_as_filled(self) -> bool:
        (versions, samples), (before, then) = self._marked(), self._mark
        return versions == before and all(map(torch.equal, samples, then))

    def _marked(self) -> tuple[list[int], list[Tensor]]:
        # A write through `.data` leaves the version as it was.
        places = (
            torch.linspace(0, 1, SAMPLES, dtype=torch.float64) * (x.numel() - 1)
            for x in self.tensors.values()
        )
        samples = [
            x.take(at.long().to(x.device))
            for x, at in zip(self.tensors.values(), places, strict=True)
            if x.numel()
        ]
        return [weight._version for weight in self._weights.values()], samples
