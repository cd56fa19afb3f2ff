"""Listening to a model's channels while it runs, and replacing what one of them says."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from compnets._support.errors import CompnetsError
from compnets._support.modules import find_modules
from compnets.engine.bench import MODES, Inapplicable, ModelRaised, Setting
from compnets.engine.comparison import is_finite
from compnets.engine.interceptors import FLOAT32_EPS
from compnets.engine.law import Search
from compnets.engine.survey import Survey
from compnets.engine.weights import Weights

Channels = Mapping[str, str] | Sequence[str]

_SHAPES = ((1, 1), (2, 2), (2, 7), (3, 19), (4, 64), (16, 9), (1, 2**20))


@dataclass(frozen=True)
class Channel:
    name: str
    path: str
    module: nn.Module
    layer: tuple[str, ...]  # what the path's wildcards stood for

    def __str__(self) -> str:
        return self.path if self.name in (self.path, "") else f"{self.name} ({self.path})"


def find_channels(model: nn.Module, channels: Channels) -> list[Channel]:
    if not channels:
        raise CompnetsError(
            "this law needs the model's channels: give --channel PATH for each, or Subject(..., "
            "channels=[...])"
        )
    paths = [channels] if isinstance(channels, str) else channels
    named = paths.items() if isinstance(paths, Mapping) else [("", path) for path in paths]
    found = []
    for name, pattern in named:
        for path, module in find_modules(model, pattern).items():
            if type(module).forward is nn.Module.forward and "forward" not in vars(module):
                raise CompnetsError(f"{path} has no forward of its own; for its items, write {path}.*")
            # A wildcard at the end lists the channels themselves, and no layers.
            pairs = list(zip(path.split("."), pattern.split("."), strict=True))
            layer = tuple(real for real, asked in (pairs if len(named) > 1 else pairs[:-1]) if real != asked)
            found.append(Channel(name, path, module, layer))
    return found


def floats(value: Any) -> list[Tensor]:
    leaves = (leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor))
    return [
        torch.view_as_real(t) if t.is_complex() else t
        for t in leaves
        if t.is_floating_point() or t.is_complex()
    ]


@dataclass
class Heard:
    """One forward: its output, and each channel's inputs and outputs over all its calls."""

    output: Tensor = field(default_factory=lambda: torch.zeros(0))
    given: dict[Channel, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    made: dict[Channel, list[Tensor]] = field(default_factory=lambda: defaultdict(list))


@dataclass(frozen=True)
class Probe:
    setting: Setting
    x: Tensor
    other: Tensor
    seed: int


class Taps:
    def __init__(self, survey: Survey, search: Search) -> None:
        self._survey, self._search, self.bench = survey, search, survey.bench
        self.channels = find_channels(self.bench.module, self.bench.subject.channels)
        self.jitter = max(4 * FLOAT32_EPS, torch.finfo(self.bench.dtype).eps)
        self.done: list[Probe] = []

    def probes(self, *, perturbed: bool) -> Iterator[tuple[Probe, Heard]]:
        """Small inputs first. Perturbed weights may leave the model's domain; its own may not."""
        survey, shapes = self._survey, _SHAPES * max(1, round(self._search.effort))
        for index, (batch, length) in enumerate(shapes):
            for mode in MODES:
                seed = self._search.seed * 1000 + 2 * index + (mode == "train")
                weights = Weights((0.3, 1.0)[index % 2], seed % 2**62) if perturbed else Weights()
                inputs = self.bench.subject.inputs.draw(batch, survey.length_from(length), seed % 2**62)
                probe = Probe(Setting(weights, mode), *inputs, seed % 2**62)
                try:
                    heard = self.listen(probe)
                except Inapplicable:
                    continue
                except (ModelRaised, FloatingPointError):
                    if perturbed:
                        continue
                    raise
                self.done.append(probe)
                yield probe, heard

    def listen(
        self,
        probe: Probe,
        *,
        other: bool = False,
        jitter: bool = False,
        swap: tuple[Channel, Heard] | None = None,
    ) -> Heard:
        """With `swap`, that channel says what it said in another forward."""
        heard, setting = Heard(), probe.setting
        self.bench.load(Setting(setting.weights, setting.mode, None, self.jitter * jitter, probe.seed))

        def before(channel: Channel, module: nn.Module, args: Any, kwargs: Any) -> None:
            heard.given[channel] += [tensor.detach().clone() for tensor in floats((args, kwargs))[:1]]

        def after(channel: Channel, module: nn.Module, args: Any, output: Any) -> Any:
            start = len(heard.made[channel])
            heard.made[channel] += [tensor.detach().clone() for tensor in floats(output)]
            if not swap or swap[0] != channel:
                return None
            spare = iter(swap[1].made[channel][start:])
            return tree_map_only(Tensor, lambda tensor: _replaced(tensor, spare), output)

        with ExitStack() as hooks:
            for each in self.channels:
                hooks.enter_context(
                    each.module.register_forward_pre_hook(partial(before, each), with_kwargs=True)
                )
                hooks.enter_context(each.module.register_forward_hook(partial(after, each)))
            x = self.bench.prepare(probe.other if other else probe.x)
            heard.output = self.bench.forward(x, probe.seed).detach()
        if not swap and not all(
            map(is_finite, (heard.output, *(t for ts in heard.made.values() for t in ts)))
        ):
            raise FloatingPointError("the output or a channel is NaN or infinite")
        return heard

    def searched(self) -> dict[str, Any]:
        return {
            "cases": len(self.done),
            "lengths": sorted({probe.x.shape[1] for probe in self.done}),
            "batch_sizes": sorted({len(probe.x) for probe in self.done}),
            "modes": sorted({probe.setting.mode for probe in self.done}),
            "weights": sorted({probe.setting.weights.kind for probe in self.done}),
            "channels": [channel.path for channel in self.channels],
        }


def flat(tensors: Sequence[Tensor]) -> Tensor:
    parts = [tensor.flatten().double().nan_to_num(neginf=0.0) for tensor in tensors]
    return torch.cat(parts) if parts else torch.zeros(0, dtype=torch.float64)


def _replaced(tensor: Tensor, spare: Iterator[Tensor]) -> Tensor:
    if not floats(tensor):
        return tensor
    other = next(spare, None)
    other = torch.view_as_complex(other) if other is not None and tensor.is_complex() else other
    return other.clone() if other is not None and other.shape == tensor.shape else torch.zeros_like(tensor)
