"""CCT's training: seven phases, each of which starts from the best weights of the one before."""

import math
import os
import tomllib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from compnets._support.errors import CompnetsError, require_count, unknown
from compnets._support.text_files import read_text
from compnets.protocols.papers.language.scoring import losses_of, teacher_forced
from compnets.protocols.runner.experiment import Cell, Diverged
from compnets.protocols.training.loop import History, checkpoint_of, train


class Phase(NamedTuple):
    name: str
    steps: int
    warm_up: int
    activates: tuple[str, ...]


# The paper's Tables 3 and 4.
PHASES = (
    Phase("baseline", 20_000, 1000, ()),
    Phase("scorer", 10_000, 1000, ("scorer",)),
    Phase("geometry", 15_000, 1000, ("geometry",)),
    Phase("memory", 20_000, 1000, ("memory", "self-model", "dashboard", "concordance")),
    Phase("top-down", 30_000, 2000, ("top-down",)),
    Phase("extended", 100_000, 3000, ()),
    Phase("precision", 20_000, 1000, ("precision",)),
)
PAPER_STEPS = sum(phase.steps for phase in PHASES)
_LOSS_WEIGHTS = {
    "precision": 0.01,
    "top-down": 0.01,
    "self-model": 0.01,
    "sheaf": 0,
    "adjunction": 0,
    "curvature": 0,
}
_COMPONENTS = [name for phase in PHASES for name in phase.activates]


@dataclass(frozen=True, kw_only=True)
class PhasedTraining:
    """The paper's recipe by default. With fewer `steps`, every phase and warm-up shrinks in proportion.

    Each rate falls to `floor` times its own peak. `losses` changes the weights of the auxiliary losses.
    Components named in `without` are never activated.

    >>> recipe = PhasedTraining().updated({"steps": 2000, "without": ["memory"]})
    >>> recipe.steps, recipe.lr
    (2000, 1e-05)
    """

    steps: int = PAPER_STEPS
    batch_size: int = 4
    context: int = 256
    lr: float = 1e-5
    backbone_lr: float = 5e-7
    embedding_lr: float = 2e-7
    floor: float = 0.1
    weight_decay: float = 0.01
    clip: float = 0.5
    mixed_precision: bool = True
    validate_every: int = 2500
    validation_windows: int = 1000
    losses: Mapping[str, float] = field(default_factory=dict)
    without: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        least = {
            "steps": len(PHASES),
            "context": 2,
            "batch_size": 1,
            "validate_every": 1,
            "validation_windows": 1,
        }
        for name, count in least.items():
            require_count(name, getattr(self, name), count, 10**9)
        if not (isinstance(self.losses, Mapping) and isinstance(self.without, tuple | list)):
            raise CompnetsError("losses is a table of weights, and without is a list of components")
        if not isinstance(self.mixed_precision, bool):
            raise CompnetsError(f"mixed_precision is true or false, not {self.mixed_precision!r}")
        for kind, names, known in (
            ("loss", self.losses, _LOSS_WEIGHTS),
            ("component", self.without, _COMPONENTS),
        ):
            if strangers := [name for name in names if name not in known]:
                raise unknown(kind, str(strangers[0]), known)
        rates = ("lr", "backbone_lr", "embedding_lr", "floor", "weight_decay", "clip")
        for name, value in ({name: getattr(self, name) for name in rates} | dict(self.losses)).items():
            if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
                raise CompnetsError(f"{name} must be a number of at least 0, not {value!r}")

    def updated(self, settings: Mapping[str, Any] | str | os.PathLike[str]) -> Self:
        """With the settings of a mapping or a TOML file. An unknown key is an error."""
        if not isinstance(settings, Mapping):
            try:
                settings = tomllib.loads(read_text(path := Path(settings), 2**20))
            except (tomllib.TOMLDecodeError, RecursionError) as error:
                raise CompnetsError(f"{path} is not TOML: {error}") from error
        known = [each.name for each in fields(self)]
        if strangers := [key for key in settings if key not in known]:
            raise unknown("configuration key", strangers[0], known)
        return type(self)(**{**asdict(self), **settings})

    def fit(
        self,
        cell: Cell,
        model: Any,
        batch: Callable[[int], Tensor],
        validation: Tensor,
        measure: Callable[[], Mapping[str, float]] = dict,
    ) -> History:
        """Train a CCT on [B, T] batches of tokens, and leave it at the last phase's best weights.

        The history's `measured` has a row for each validation; `measure()` adds columns to it.
        """
        keeper, phases = _Keeper(model.to(cell.device)), self._phases()
        files = [checkpoint_of(cell, phase.name) for phase in phases]
        resumed = max((index for index, file in enumerate(files) if file and file.exists()), default=0)
        whole = History()
        for index, phase in list(enumerate(phases))[resumed:]:
            model.activate(n for each in phases[: index + 1] for n in each.activates if n not in self.without)
            tiers, rates = model.tiers(), {"components": self.lr, "backbone": self.backbone_lr}
            groups = [{"params": tiers[name], "lr": rates.get(name, self.embedding_lr)} for name in tiers]
            history = train(
                cell,
                keeper,
                batch,
                self._loss,
                steps=phase.steps,
                optimizer=torch.optim.AdamW(groups, weight_decay=self.weight_decay, fused=True),
                schedule=partial(self._rate, phase),
                clip=self.clip,
                mixed_precision=self.mixed_precision,
                measure=partial(
                    self._validate, keeper, phase, validation[: self.validation_windows], measure
                ),
                phase=phase.name,
            )
            whole = keeper.finish(history)
            if (file := files[index]) and file.exists():  # it holds all that the earlier ones did
                for older in filter(None, files[:index]):
                    with suppress(FileNotFoundError):
                        older.unlink()
        return whole

    def _phases(self) -> list[Phase]:
        spare = (
            self.steps - len(PHASES) if self.steps < 100 else self.steps
        )  # a short run still has all seven
        ends = [round(spare * end / PAPER_STEPS) for end in accumulate((p.steps for p in PHASES), initial=0)]
        return [
            phase._replace(
                steps=end - start + (spare < self.steps), warm_up=phase.warm_up * self.steps // PAPER_STEPS
            )
            for phase, start, end in zip(PHASES, ends, ends[1:], strict=False)
        ]

    def _rate(self, phase: Phase, step: int) -> float:
        if step < phase.warm_up:
            return (step + 1) / phase.warm_up
        progress = (step - phase.warm_up) / (phase.steps - phase.warm_up)
        return self.floor + (1 - self.floor) * (1 + math.cos(math.pi * progress)) / 2

    def _loss(self, keeper: Any, tokens: Tensor) -> Tensor:
        weights = {name: weight for name, weight in {**_LOSS_WEIGHTS, **self.losses}.items() if weight}
        logits, _, terms = keeper.model.run(tokens, terms=weights)
        # Scoring the last position too, and dropping its loss, saves a copy of the logits.
        loss = losses_of(logits, tokens.roll(-1, dims=1))[:, :-1].mean()
        return loss + sum(weights[name] * values.mean() for name, values in terms.items())

    def _validate(
        self,
        keeper: "_Keeper",
        phase: Phase,
        windows: Tensor,
        measure: Callable[[], Mapping[str, float]],
        done: int,
    ) -> dict[str, Any] | None:
        if done % self.validate_every and done < phase.steps:
            return None
        if not math.isfinite(loss := float(teacher_forced(keeper.model, windows).mean())):
            raise Diverged(f"the validation loss is {loss} in the phase {phase.name}")
        keeper.offer(loss)
        return {"phase": phase.name, "loss": loss, **measure()}


class _Keeper(nn.Module):
    """The model, its best weights in this phase and the earlier phases' history: one checkpoint holds all."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self._best: list[Tensor] = []
        self._loss, self._history = math.inf, History()

    def offer(self, loss: float) -> None:
        if loss < self._loss:
            self._best = []  # first, or there would be two copies for a moment
            self._loss, self._best = loss, [p.detach().to("cpu", copy=True) for p in self.model.parameters()]

    @torch.no_grad()
    def finish(self, phase: History) -> History:
        for parameter, best in zip(self.model.parameters(), self._best, strict=True):
            parameter.copy_(best)
        self._loss, self._best, self._history = math.inf, [], self._history.followed_by(phase)
        return self._history

    def get_extra_state(self) -> Any:
        return self._best, self._loss, asdict(self._history)

    def set_extra_state(self, state: Any) -> None:
        self._best, self._loss, self._history = state[0], state[1], History(**state[2])
