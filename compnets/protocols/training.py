"""The one training loop."""

import math
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from compnets._support.files import file_name
from compnets._support.randomness import derive, seed_everything
from compnets.protocols.checkpoints import load_state, save_state
from compnets.protocols.experiment import Cell, Diverged

_CURVE_POINTS = 100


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
    `schedule(step)` multiplies the learning rates. Training ends early once `stop(steps done)` is true.
    `measure(steps done)` runs in eval mode after each step; the JSON values that it returns, other than
    None, are kept in the history, and so outlive a kill.
    """
    rates = [group["lr"] for group in optimizer.param_groups]
    checkpoint = checkpoint_of(cell, phase)
    resumes = checkpoint and checkpoint.exists()
    history = _restore(load_state(checkpoint), model, optimizer) if checkpoint and resumes else History()
    # bfloat16 has float32's range, so it needs no loss scaling. Cards that only emulate it stay in float32.
    autocast = (
        mixed_precision
        and cell.device.type == "cuda"
        and torch.cuda.is_bf16_supported(including_emulation=False)
    )
    saved = reported = time.monotonic()
    pause = cell._checkpoint_seconds
    while history.steps < steps and not history.stopped_early:
        step = history.steps
        seed_everything(derive(cell.seed, phase, "data", step))
        data = batch(step)
        history.checksum = checksum(data, history.checksum)
        seed_everything(derive(cell.seed, phase, "forward", step))
        model.train()
        with torch.autocast(cell.device.type, torch.bfloat16, enabled=autocast):
            value = loss(model, to_device(data, cell.device))
        if not math.isfinite(number := value.item()):
            raise Diverged(f"the loss is {number} at step {step + 1}")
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
        if last or history.steps % math.ceil(steps / _CURVE_POINTS) == 0:
            history.losses.append([history.steps, number])
        if last or history.steps.bit_count() == 1:
            history.data[str(history.steps)] = history.checksum
        now = time.monotonic()
        if checkpoint and (now - saved >= pause or (last and checkpoint.exists())):
            save_state(checkpoint, _state(model, optimizer, history))
            saved = time.monotonic()
            # A checkpoint of gigabytes must not take most of the run's time.
            pause = max(cell._checkpoint_seconds, 10 * (saved - now) if saved - now > 1 else 0)
        if cell._folder and now - reported >= 1:
            with suppress(OSError):
                (cell._folder / "progress").write_text(f"{history.steps / steps:.3f}")
            reported = now
    optimizer.zero_grad()
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate
    seed_everything(derive(cell.seed, phase, "after"))
    model.eval()
    return history


def checkpoint_of(cell: Cell, phase: str) -> Path | None:
    return cell._folder and cell._folder / f"checkpoint-{file_name(phase)}.safetensors"


def cosine(steps: int, warm_up: float = 0.05) -> Callable[[int], float]:
    """A schedule that rises over the share `warm_up` of the steps, under a cosine that falls to zero."""
    return lambda step: (
        min(1.0, (step + 1) / max(warm_up * steps, 1)) * (1 + math.cos(math.pi * step / steps)) / 2
    )


def to_device(data: Any, device: torch.device) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), data)


def checksum(data: Any, start: int = 0) -> int:
    for leaf in tree_leaves(data):
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided:
            flat = leaf.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
            start = zlib.crc32(flat.view(torch.uint8).numpy().data, start)
    return start


def _state(model: nn.Module, optimizer: torch.optim.Optimizer, history: History) -> dict[str, Any]:
    state = model.state_dict()
    buffers = {name: buffer for name, buffer in model.named_buffers() if name not in state}
    return {
        "model": state,
        "buffers": buffers,
        "optimizer": optimizer.state_dict(),
        "history": asdict(history),
    }


def _restore(state: dict[str, Any], model: nn.Module, optimizer: torch.optim.Optimizer) -> History:
    model.load_state_dict(state["model"])
    for name, buffer in model.named_buffers():
        if name in state["buffers"] and state["buffers"][name].shape == buffer.shape:  # else it is a cache
            buffer.copy_(state["buffers"][name])
    optimizer.load_state_dict(state["optimizer"])
    return History(**state["history"])
