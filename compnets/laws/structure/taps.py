"""Listening to a model's channels while it runs, and replacing what one of them says."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, combinations, cycle, islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from compnets._support.errors import CompnetsError
from compnets._support.modules import find_modules
from compnets._support.tensors import is_finite
from compnets.engine.judge.judge import FINE_JITTER
from compnets.engine.law import (
    Clause,
    Inapplicable,
    Judgement,
    Mode,
    Profile,
    Tensors,
    Trial,
    Trials,
    Verdict,
    existence,
)
from compnets.engine.sandbox.calling import as_real
from compnets.engine.sandbox.places import definition_of
from compnets.engine.sandbox.sandbox import ModelRaised, Setting
from compnets.engine.sandbox.weights import Weights

Channels = Mapping[str, str] | Sequence[str]

CASES, LEAST_CASES = 6, 3  # in each mode and at each kind of weights; the third is the longest input
STRENGTHS = (0.3, 1.0)
MOST_LISTED = 4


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
    tensors = (leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor))
    return [as_real(each) for each in tensors if each.is_floating_point() or each.is_complex()]


@dataclass
class Heard:
    """One forward: its outputs, and each channel's inputs and outputs over all its calls."""

    outputs: list[Tensor] = field(default_factory=list)
    given: dict[Channel, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    made: dict[Channel, list[Tensor]] = field(default_factory=lambda: defaultdict(list))


class Taps:
    def __init__(self, profile: Profile) -> None:
        self.profile, self.sandbox = profile, profile.sandbox
        self.channels = find_channels(self.sandbox.module, profile.subject.channels)
        self.jitter = max(FINE_JITTER, torch.finfo(self.sandbox.dtype).eps)

    def clause(
        self,
        name: str,
        statement: str,
        judge: "Callable[[Taps, Trials, float], Verdict]",
        modes: tuple[Mode, ...],
    ) -> Clause:
        def find(trials: Trials) -> Verdict:
            try:
                verdict = judge(self, trials, self.profile.options.effort)
            except FloatingPointError as error:
                return Verdict("inconclusive", f"{error} at the model's own weights")
            paths = [each.path for each in self.channels]
            return replace(verdict, searched=trials.searched() | {"channels": paths})

        return existence(self.profile, name, statement, find, modes)

    def sample(self, trials: Trials, effort: float, *, perturbed: bool) -> Iterator[tuple[Trial, Heard]]:
        """Perturbed weights may leave the model's domain; its own may not."""
        count = max(LEAST_CASES, round(CASES * effort))
        for mode in trials.modes:
            for trial, strength in zip(islice(trials.varied(mode), count), cycle(STRENGTHS)):
                trial = replace(trial, weights=Weights(strength, trial.case.seed)) if perturbed else trial
                try:
                    heard = self.listen(trial)
                except Inapplicable:
                    continue
                except (ModelRaised, FloatingPointError):
                    if perturbed:
                        continue
                    raise
                trials.count(trial)
                yield trial, heard

    def fault(self, faults: Mapping[Channel, str], message: str, size: float, noise: float) -> Judgement:
        fields = {
            "channels": {each.path: fault for each, fault in faults.items()},
            "error": size,
            "noise": noise,
        }
        place = definition_of(self.sandbox.module, next(iter(faults)).path)
        return Judgement("violated", message=message, place=place, fields=fields)

    def pairs(self) -> list[tuple[Channel, Channel]]:
        """Of channels within one layer."""
        pairs = [(a, b) for a, b in combinations(self.channels, 2) if a.layer == b.layer]
        if alone := [each for each in self.channels if not any(each in pair for pair in pairs)]:
            raise CompnetsError(f"this law compares channels, and {alone[0]} has no other in its layer")
        return pairs

    def listen(
        self,
        trial: Trial,
        *,
        other: bool = False,
        jitter: bool = False,
        swap: tuple[Channel, Heard] | None = None,
    ) -> Heard:
        """With `swap`, that channel says what it said in another forward."""
        heard, case = Heard(), trial.case
        self.sandbox.load(
            Setting(trial.weights, trial.mode, jitter=self.jitter * jitter, jitter_seed=case.seed)
        )

        def before(channel: Channel, module: nn.Module, args: Any, kwargs: Any) -> None:
            heard.given[channel] += [tensor.detach().clone() for tensor in floats((args, kwargs))[:1]]

        def after(channel: Channel, module: nn.Module, args: Any, output: Any) -> Any:
            start = len(heard.made[channel])
            heard.made[channel] += [tensor.detach().clone() for tensor in floats(output)]
            if not swap or swap[0] != channel:
                return None
            spare = iter(swap[1].made[channel][start:])
            return tree_map_only(Tensor, lambda tensor: _replaced(tensor, spare), output)

        def tapped(values: Tensors) -> Tensors:
            with ExitStack() as hooks:  # within the run, since the reset before it removes hooks
                for each in self.channels:
                    taken = partial(before, each)
                    hooks.enter_context(each.module.register_forward_pre_hook(taken, with_kwargs=True))
                    hooks.enter_context(each.module.register_forward_hook(partial(after, each)))
                return self.sandbox.call(values)

        outputs = self.sandbox.run(tapped, self.sandbox.prepare(case.other if other else case.x), case.seed)
        heard.outputs = [y.detach() for y in outputs.values()]
        if not swap and not all(map(is_finite, chain(heard.outputs, *heard.made.values()))):
            raise FloatingPointError("the output or a channel is NaN or infinite")
        return heard


def listed(sentences: list[str]) -> str:
    more = f"; and {len(sentences) - MOST_LISTED} more" if len(sentences) > MOST_LISTED else ""
    return "; ".join(sentences[:MOST_LISTED]) + more


def flat(tensors: Sequence[Tensor]) -> Tensor:
    parts = [tensor.flatten().cpu().double().nan_to_num(neginf=0.0) for tensor in tensors]
    return torch.cat(parts) if parts else torch.zeros(0, dtype=torch.float64)


def _replaced(tensor: Tensor, spare: Iterator[Tensor]) -> Tensor:
    if not floats(tensor):
        return tensor
    other = next(spare, None)
    other = torch.view_as_complex(other) if other is not None and tensor.is_complex() else other
    return other.clone() if other is not None and other.shape == tensor.shape else torch.zeros_like(tensor)
