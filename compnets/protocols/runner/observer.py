"""Watching a training loop that is not ours, so that an audit says only what was seen."""

import random
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from compnets.protocols.runner.batches import checksum, tensors

# Changes that no optimiser made are looked for in a sample of the weights, since that is done at every step.
_SAMPLED_TENSORS = 32
_SAMPLED_NUMBERS = 16


@dataclass
class TrainingCounts:
    """The counts so far. A checkpoint keeps them, so that a resumed cell reports all of its training."""

    updates: list[int]  # of each parameter, by an optimiser
    optimiser_steps: int = 0
    other_steps: int = 0  # of optimisers that hold none of the model's parameters, such as a copy's
    batches: int = 0  # calls of the model with gradients on
    checksum: int = 0  # of those calls' inputs, in order
    flagged: int = 0  # batches for which `flag` was true
    unread: int = 0  # batches of which `flag` could not tell
    steps_without_batch: int = 0
    changed_otherwise: bool = False
    saw_start: bool = False  # whether training began from the weights that the loop was given
    streams: list[int] | None = None  # where the global random streams stood when training began


class Observer:
    """Counts steps with torch's global optimiser hooks, and digests batches with a hook on the model.

    `flag(args, kwargs)` may mark batches that should not occur, or return None if it cannot tell.
    """

    def __init__(self, model: nn.Module, flag: Callable[[Any, Any], bool | None] | None = None) -> None:
        self._model, self._flag = model, flag
        self.seen = TrainingCounts([0] * len(list(model.parameters())))
        self._sample: list[Tensor] = []
        self._changed: Tensor | None = None  # it stays on the device until it is asked for
        self._depth = 0  # an optimiser may wrap another

    @contextmanager
    def watching(self) -> Iterator[None]:
        # Functions, not methods: a deep copy of the model would copy a method's object too.
        def before_forward(module: nn.Module, args: Any, kwargs: Any) -> None:
            if module is self._model and torch.is_grad_enabled():
                self._note_batch(args, kwargs)

        self._sample = self._take_sample()
        with ExitStack() as hooks:
            hook = torch.compiler.disable(before_forward)  # or each new count would compile the model again
            hooks.enter_context(self._model.register_forward_pre_hook(hook, with_kwargs=True, prepend=True))
            hooks.enter_context(register_optimizer_step_pre_hook(self._before_step))
            hooks.enter_context(register_optimizer_step_post_hook(self._after_step))
            yield
        self._compare_sample()

    def state(self) -> dict[str, Any]:
        self.seen.changed_otherwise |= self._changed is not None and bool(self._changed)
        return asdict(self.seen)

    def restore(self, state: dict[str, Any] | None) -> None:
        """Go on from a checkpoint. One that holds no counts leaves the earlier steps unseen."""
        if state is not None:
            self.seen, self._changed, self._sample = TrainingCounts(**state), None, self._take_sample()

    def report(self, *, restarted: bool) -> dict[str, Any]:
        """What a cell's result keeps. `restarted` says that an earlier attempt at the cell was cut short."""
        self.state()
        seen, streams = self.seen, _stream_digests()
        began = seen.streams or streams
        return {
            "streams": began,
            "drew": [a != b or not seen.streams for a, b in zip(began, streams, strict=True)],
            "steps": max(seen.updates, default=0),
            "optimiser_steps": seen.optimiser_steps,
            "other_steps": seen.other_steps,
            "batches": seen.batches,
            "checksum": seen.checksum,
            "flagged": seen.flagged,
            "unread": seen.unread,
            "saw_start": seen.saw_start,
            "saw_every_step": seen.optimiser_steps > 0 and not seen.changed_otherwise,
            "saw_every_batch": seen.batches > 0 and not (seen.steps_without_batch or seen.changed_otherwise),
            # Then the loop loaded a checkpoint of its own, and the counts are of the rest alone.
            "partial": restarted and seen.changed_otherwise,
        }

    def _note_start(self) -> None:
        """At the first batch, and again at the first step: a loop may try the model, then load weights."""
        self.seen.saw_start = not self.state()["changed_otherwise"]
        self.seen.streams = _stream_digests()

    def _note_batch(self, args: Any, kwargs: dict[str, Any]) -> None:
        if not (self.seen.batches or self.seen.optimiser_steps):
            self._compare_sample()
            self._note_start()
        self.seen.batches += 1
        self.seen.checksum = checksum((args, sorted(kwargs.items())), self.seen.checksum)
        if not tensors((args, kwargs)):  # such as an object that holds them
            self.seen.steps_without_batch += 1
        if self._flag:
            answer = self._flag(args, kwargs)
            self.seen.flagged += bool(answer)
            self.seen.unread += answer is None

    def _before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        self._depth += 1
        if self._depth == 1:
            self._compare_sample()

    def _after_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        self._depth -= 1
        if self._depth:
            return
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        places = [place for place, parameter in enumerate(self._model.parameters()) if id(parameter) in held]
        if not places:
            self.seen.other_steps += 1
            return
        if not self.seen.optimiser_steps:
            self._note_start()
        self.seen.updates += [0] * (places[-1] + 1 - len(self.seen.updates))
        for place in places:
            self.seen.updates[place] += 1
        self.seen.optimiser_steps += 1
        # Several optimisers may share one batch, but none may have more steps than there were batches.
        self.seen.steps_without_batch += self.seen.updates[places[0]] > self.seen.batches
        self._sample = self._take_sample()

    @torch.no_grad()
    def _take_sample(self) -> list[Tensor]:
        parameters = [p for p in self._model.parameters() if p.numel() and not nn.parameter.is_lazy(p)]
        chosen = parameters[:: len(parameters) // _SAMPLED_TENSORS + 1]
        numbers = [p.reshape(-1)[:: p.numel() // _SAMPLED_NUMBERS + 1].real.float() for p in chosen]
        return [torch.cat([each.to(numbers[0].device) for each in numbers])] if numbers else []

    def _compare_sample(self) -> None:
        for before, now in zip(self._sample, self._take_sample(), strict=False):
            if before.shape != now.shape:
                self.seen.changed_otherwise = True
                continue
            changed = (before.to(now.device) != now).any()
            self._changed = changed if self._changed is None else changed | self._changed.to(now.device)


def _stream_digests() -> list[int]:
    """Of torch's, NumPy's and Python's global streams. Reading them does not move them."""
    cards = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    numpy: Any = np.random.get_state()
    others = (numpy[1].tobytes() + repr(numpy[2:]).encode(), repr(random.getstate()).encode())
    return [checksum([torch.get_rng_state(), *cards]), *map(zlib.crc32, others)]
