"""The one training loop."""

import math
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from compnets._support.errors import CompnetsError
from compnets._support.files import file_name
from compnets._support.randomness import derive, seed_everything
from compnets.protocols.runner.batches import checksum, to_device
from compnets.protocols.runner.experiment import CPU, Cell, Diverged
from compnets.protocols.training.checkpoints import load_state, save_state
from compnets.protocols.training.plain_state import PlainState, Unkeepable
from compnets.protocols.training.precision import has_bfloat16, in_bfloat16

_CURVE_POINTS = 100
_LOSSES_AT_ONCE = 50  # so at most this many steps are wasted after a divergence


@dataclass
class History:
    """What happened in training. `data` has a running checksum of the batches at steps 1, 2, 4, ..."""

    steps: int = 0
    losses: list[list[float]] = field(default_factory=list)  # [step, loss], at most 100 of them
    data: dict[str, int] = field(default_factory=dict)
    checksum: int = 0
    stopped_early: bool = False
    measured: list[list[Any]] = field(default_factory=list)  # [step, what `measure` returned]

    def followed_by(self, later: "History") -> "History":
        def moved(rows: list[list[Any]]) -> list[list[Any]]:
            return [[self.steps + step, value] for step, value in rows]

        return History(
            self.steps + later.steps,
            self.losses + moved(later.losses),
            self.data | {str(self.steps + int(step)): value for step, value in later.data.items()},
            self.checksum ^ later.checksum,
            later.stopped_early,
            self.measured + moved(later.measured),
        )


def train(
    cell: Cell,
    model: nn.Module,
    batch: Callable[[int], Any],
    loss: Callable[[Any, Any], Tensor],
    *,
    steps: int,
    optimizer: torch.optim.Optimizer,
    schedule: Callable[[int], float] = lambda step: 1.0,
    clip: float | None = None,
    mixed_precision: bool = False,
    stop: Callable[[int], bool] | None = None,
    measure: Callable[[int], Any] | None = None,
    phase: str = "train",
) -> History:
    """Minimise `loss(model, batch(step))`, checkpointing as it goes and resuming where a killed run stopped.

    The random streams are seeded anew for each batch and each forward, from the cell's seed, the phase and
    the step. So every arm of a seed sees the same data, and a resumed run is the uninterrupted one.
    A checkpoint also holds what the model and these functions change in attributes, closures and globals.
    `schedule(step)` multiplies the learning rates. Training ends early once `stop(steps done)` is true.
    `measure(steps done)` runs in eval mode after each step; the JSON values that it returns, other than
    None, are kept in the history, and so outlive a kill.

    >>> model = nn.Linear(4, 1)
    >>> history = train(
    ...     Cell("arm", 0, torch.device("cpu")),
    ...     model,
    ...     lambda step: torch.randn(32, 4),
    ...     lambda model, x: (model(x) - x.sum(1, keepdim=True)).square().mean(),
    ...     steps=50,
    ...     optimizer=torch.optim.SGD(model.parameters(), 0.1),
    ... )
    >>> history.steps, history.losses[-1][1] < 1e-3
    (50, True)
    """
    rates = [group["lr"] for group in optimizer.param_groups]
    functions = {"batch": batch, "loss": loss, "schedule": schedule, "stop": stop, "measure": measure}
    checkpoints = _Checkpoints(cell, phase, model, optimizer, functions)
    history, losses = checkpoints.restore(), _Losses(cell.device, steps)
    mixed = mixed_precision and has_bfloat16(cell.device)
    reported = time.monotonic()
    with cell._batches.seeded_by_caller() if cell._batches else nullcontext(), losses.blamed_first(history):
        while history.steps < steps and not history.stopped_early:
            step = history.steps
            seed_everything(derive(cell.seed, phase, "data", step))
            data = batch(step)
            history.checksum = checksum(data, history.checksum)
            seed_everything(derive(cell.seed, phase, "forward", step))
            model.train()
            with in_bfloat16(cell.device) if mixed else nullcontext():
                value = loss(model, to_device(data, cell.device))
            losses.add(history, value)
            optimizer.zero_grad()
            if value.requires_grad:  # an arm may have bypassed all that it could train
                value.backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * schedule(step)
            optimizer.step()

            history.steps += 1
            if measure:
                with torch.no_grad():
                    model.eval()
                    if (figures := measure(history.steps)) is not None:
                        history.measured.append([history.steps, figures])
            history.stopped_early = bool(stop and stop(history.steps))
            last = history.steps == steps or history.stopped_early
            if last or history.steps.bit_count() == 1:
                history.data[str(history.steps)] = history.checksum
            if last:
                losses.finish(history)
            if checkpoints.is_due(last):
                losses.read(history)
                checkpoints.save(history)
            if cell._folder and time.monotonic() - reported >= 1:
                with suppress(OSError):
                    (cell._folder / "progress").write_text(f"{history.steps / steps:.3f}")
                reported = time.monotonic()
    optimizer.zero_grad()
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate
    seed_everything(derive(cell.seed, phase, "after"))
    model.eval()
    return history


def checkpoint_of(cell: Cell, phase: str) -> Path | None:
    return cell._folder and cell._folder / f"checkpoint-{file_name(phase)}.safetensors"


def cosine(steps: int, warm_up: float = 0.05) -> Callable[[int], float]:
    """A schedule that rises over the share `warm_up` of the steps, under a cosine that falls to zero.

    >>> [round(cosine(100)(step), 2) for step in (0, 4, 50, 99)]
    [0.2, 1.0, 0.5, 0.0]
    """
    return lambda step: (
        min(1.0, (step + 1) / max(warm_up * steps, 1)) * (1 + math.cos(math.pi * step / steps)) / 2
    )


class _Losses:
    """Reads losses several steps at a time, since each read from a card waits for all its queued work."""

    def __init__(self, device: torch.device, steps: int) -> None:
        self._at_once = 1 if device == CPU else _LOSSES_AT_ONCE
        self._every = math.ceil(steps / _CURVE_POINTS)
        self._unread: dict[int, Tensor] = {}
        self._latest = math.nan

    def add(self, history: History, loss: Tensor) -> None:
        self._unread[history.steps + 1] = loss.detach().reshape(()).clone()
        if len(self._unread) >= self._at_once:
            self.read(history)

    def read(self, history: History) -> None:
        unread, self._unread = self._unread, {}
        numbers = torch.stack(list(unread.values())).tolist() if unread else []
        for step, number in zip(unread, numbers, strict=True):
            if not math.isfinite(number):
                raise Diverged(f"the loss is {number} at step {step}")
            if step % self._every == 0:
                history.losses.append([step, number])
            self._latest = number

    def finish(self, history: History) -> None:
        self.read(history)
        if history.steps % self._every:
            history.losses.append([history.steps, self._latest])

    @contextmanager
    def blamed_first(self, history: History) -> Iterator[None]:
        """An error in the steps after a loss that was not finite is that divergence, not a crash."""
        try:
            yield
        except Exception:
            with suppress(RuntimeError):  # the card itself may have failed
                self.read(history)
            raise


class _Checkpoints:
    def __init__(
        self,
        cell: Cell,
        phase: str,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        functions: Mapping[str, Any],
    ) -> None:
        self._cell, self._model, self._optimizer = cell, model, optimizer
        self._file = checkpoint_of(cell, phase)
        self._plain = PlainState(model, optimizer, functions) if self._file else None
        self._due = time.monotonic() + cell._checkpoint_seconds

    def is_due(self, last: bool) -> bool:
        """After the last step too if there is one already, or a resumed cell would repeat the steps since."""
        return self._file is not None and (time.monotonic() >= self._due or (last and self._file.exists()))

    def save(self, history: History) -> None:
        assert self._file and self._plain
        started, weights = time.monotonic(), self._model.state_dict()
        try:
            changes = self._plain.changes()
        except Unkeepable as path:
            self._file = None  # an earlier checkpoint is whole, and stays
            warnings.warn(
                f"a checkpoint cannot hold {path}, so an interrupted cell will train these steps again",
                stacklevel=3,
            )
            return
        state = {
            "plain": changes,
            "model": weights,
            "buffers": {name: buffer for name, buffer in self._model.named_buffers() if name not in weights},
            "optimizer": self._optimizer.state_dict(),
            "history": asdict(history),
            "observed": self._cell._observer and self._cell._observer.state(),
        }
        save_state(self._file, state)
        # A checkpoint of gigabytes must not take more than a tenth of the run's time.
        took = time.monotonic() - started
        self._due = time.monotonic() + max(self._cell._checkpoint_seconds, 10 * took if took > 1 else 0)

    def restore(self) -> History:
        if not (self._file and self._plain and self._file.exists()):
            return History()
        state = load_state(self._file)
        try:  # first, since it may give a buffer another shape
            self._plain.restore(state.get("plain", {}), self._cell.device)
        except KeyError as path:
            for file in self._file.parent.glob("checkpoint-*.safetensors"):
                file.unlink()
            raise CompnetsError(
                f"the checkpoint holds {path}, which this run lacks. Run again to start the cell afresh"
            ) from None
        self._model.load_state_dict(state.pop("model"))
        for name, buffer in self._model.named_buffers():
            saved = state["buffers"].get(name)
            if saved is not None and saved.shape == buffer.shape:  # else it is a cache
                buffer.copy_(saved)
        self._optimizer.load_state_dict(state["optimizer"])
        if self._cell._observer:
            self._cell._observer.restore(state.get("observed"))
        return History(**state["history"])
