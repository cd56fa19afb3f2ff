"""Recording the energy of a model's channels during someone's own training."""

from collections import Counter, defaultdict
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from compnets._support.errors import require_count
from compnets.laws.structure.taps import Channels, find_channels, floats


class ChannelMonitor:
    """While it is open, notes each channel's mean square output on every `every`-th forward in train mode.

    It keeps no graph and never waits for the device. With `training=False` it listens in eval mode instead.

    >>> import compnets, torch
    >>> model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Dropout(1.0))
    >>> with compnets.ChannelMonitor(model, ["0", "1"]) as monitor:
    ...     _ = model(torch.ones(2))
    >>> monitor.collapsed()
    ['1']
    """

    def __init__(
        self, model: nn.Module, channels: Channels, *, every: int = 1, training: bool = True
    ) -> None:
        require_count("every", every, 1, 10**9)
        self._channels, self._every, self._training = find_channels(model, channels), every, training
        self._calls: Counter[str] = Counter()
        self._heard: dict[str, list[Tensor]] = defaultdict(list)
        self._hooks = ExitStack()

    def __enter__(self) -> Self:
        for channel in self._channels:
            self._hooks.enter_context(channel.module.register_forward_hook(partial(self._note, channel.path)))
        return self

    def __exit__(self, *_: object) -> None:
        self._hooks.close()

    def energies(self) -> dict[str, list[float]]:
        """For each channel's module path, its energy at each recorded call."""
        return {each.path: [float(value) for value in self._heard[each.path]] for each in self._channels}

    def collapsed(self, tolerance: float = 1e-6) -> list[str]:
        """The channels whose last energy is at most `tolerance` times their highest, or is not a number."""
        histories = self.energies().items()
        return [path for path, values in histories if not (values and values[-1] > tolerance * max(values))]

    @torch.no_grad()
    def _note(self, path: str, module: nn.Module, args: Any, output: Any) -> None:
        if module.training == self._training:
            if self._calls[path] % self._every == 0 and (made := [t for t in floats(output) if t.numel()]):
                squares = [t.to(torch.promote_types(t.dtype, torch.float32)).square().sum() for t in made]
                self._heard[path].append(torch.stack(squares).sum() / sum(t.numel() for t in made))
            self._calls[path] += 1
