"""What CCT's components share during one window. Each maps (hidden, trace) to the new hidden state."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn


@dataclass
class Trace:
    wanted: Collection[str]  # the losses and diagnostics to compute
    before: dict[str, Tensor]  # the state that the last window left, by layer and name
    after: dict[str, Tensor] = field(default_factory=dict)
    hidden: list[Tensor] = field(default_factory=list)  # the embeddings, then each finished layer
    signals: dict[str, Tensor] = field(default_factory=dict)  # [B, T, ...], for the concordance gate
    terms: dict[str, list[Tensor]] = field(default_factory=dict)

    def note(self, name: str, values: Tensor) -> None:
        """Keep each row's mean, so that no figure couples the rows of a batch."""
        self.terms.setdefault(name, []).append(values.flatten(1).mean(1))


def normed(hidden: Tensor) -> Tensor:
    """GPT-2's stream has a few entries in the thousands, so every side path reads it normalised."""
    return nn.functional.layer_norm(hidden, hidden.shape[-1:])


def zeroed(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def earlier(hidden: Tensor) -> Tensor:
    """[T, T]: whether the column's position comes strictly before the row's."""
    steps = torch.arange(hidden.shape[1], device=hidden.device)
    return steps[:, None] > steps


@contextmanager
def full_precision(hidden: Tensor) -> Iterator[None]:
    kind = hidden.device.type
    with torch.autocast(kind, enabled=False) if kind in ("cpu", "cuda") else nullcontext():
        yield
