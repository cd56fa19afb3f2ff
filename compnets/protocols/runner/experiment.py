"""An experiment is arms times seeds. Each pair is a cell, which runs alone and returns plain data."""

import math
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from compnets._support.errors import CompnetsError, require_count
from compnets._support.tensor_files import save_tensors
from compnets.protocols.runner.batches import Batches
from compnets.protocols.runner.observer import Observer
from compnets.protocols.verdicts.findings import Findings

MOST_CELLS = 100_000

Results = Mapping[str, Mapping[int, Mapping[str, Any]]]  # arm, then seed, for the cells that finished

CPU = torch.device("cpu")
# Where a protocol tries the user's functions before any cell runs: on the kind of device that the cells get.
REHEARSAL_DEVICE: ContextVar[torch.device] = ContextVar("rehearsal device", default=CPU)


class Diverged(Exception):
    """Training or its result stopped being finite."""


@dataclass(frozen=True)
class Cell:
    """What an arm is given. The global random streams are already seeded, alike for every arm of a seed.

    >>> cell = Cell("full", 0, torch.device("cpu"))  # as for calling an arm by hand
    >>> cell.arm, cell.seed, cell.folder
    ('full', 0, None)
    """

    arm: str
    seed: int
    device: torch.device
    _folder: Path | None = None  # without one, nothing is kept
    _checkpoint_seconds: float = math.inf
    _observer: Observer | None = None  # while a user's `fit` runs
    _batches: Batches | None = None

    @property
    def folder(self) -> Path | None:
        """Where a loop of your own may keep files, such as the checkpoints that it resumes from."""
        return self._folder

    def save_weights(self, model: nn.Module) -> None:
        """Keep the model's state in the cell's folder, as `weights.safetensors`."""
        state = {name: value for name, value in model.state_dict().items() if isinstance(value, torch.Tensor)}
        if self._folder:
            save_tensors(
                self._folder / "weights.safetensors", state, {"format": "pt", "compnets_format": "1"}
            )


@dataclass(frozen=True)
class Experiment:
    """Each arm maps a `Cell` to a dictionary of JSON values. `summarise` turns all of those into findings.

    `config` holds whatever decides the results: a folder made with another one is refused.

    >>> def summarise(results):
    ...     return Findings("passed", rows=list(results["draw"].values()))
    >>> study = Experiment("draws", {"draw": lambda cell: {"x": torch.rand(()).item()}}, summarise, seeds=3)
    >>> list(study.arms), study.seeds
    (['draw'], 3)
    """

    name: str
    arms: Mapping[str, Callable[[Cell], Mapping[str, Any]]]
    summarise: Callable[[Results], Findings]
    _: KW_ONLY
    seeds: int = 5
    first_seed: int = 0
    config: Mapping[str, Any] = field(default_factory=dict)
    threads: int = 1  # fixed, since the number of threads changes how sums round

    def __post_init__(self) -> None:
        if not self.arms or not all(
            isinstance(name, str) and callable(arm) for name, arm in self.arms.items()
        ):
            raise CompnetsError("an experiment needs at least one arm: a name and a function of a cell")
        require_count("seeds", self.seeds, 1, max(MOST_CELLS // len(self.arms), 1))
        require_count("first_seed", self.first_seed, 0, 2**62)
        require_count("threads", self.threads, 1, 1024)

    def _cells(self) -> list[tuple[str, int]]:
        return [(arm, self.first_seed + index) for index in range(self.seeds) for arm in self.arms]

    def _experiment(self) -> "Experiment":
        return self
