"""From runs of loop decoders to the figures and the checks of a claim."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean
from typing import Any

from compnets.protocols import Curves, Findings, Interval, Oracle, Room, paired_interval
from falsifiers._loop_arms import PLANTED, RIGHT, TRIVIAL
from falsifiers._loop_scores import CLAIMED_LENGTH
from falsifiers._rows import ratio, select

_STILL_IMPROVING = 0.05  # of the logarithm of the training loss, so 5% in the last quarter of training


def _latest(runs: Sequence[Findings], table: str, decoder: str, **wanted: object) -> list[Any]:
    """The decoder's rows in the last run that has it, so that a retrained decoder replaces the first."""
    run = next(run for run in reversed(runs) if any(row["decoder"] == decoder for row in run.tables[table]))
    return select(run.tables[table], decoder=decoder, **wanted)


def fits(decoder: str, column: str, *runs: Findings) -> list[float]:
    return [row[column] for row in _latest(runs, "fits", decoder)]


@dataclass(frozen=True)
class Scored:
    """One score of the decoders, on one kind of test word. Each method takes the runs last."""

    column: str = "chamfer"
    length: int = CLAIMED_LENGTH
    words: str = "all"

    def by_seed(self, decoder: str, *runs: Findings) -> list[float]:
        rows = _latest(runs, "seeds", decoder, length=self.length, words=self.words)
        return [row[self.column] for row in rows]

    def best(self, decoders: Sequence[str], *runs: Findings) -> str:
        sign = -1 if self._higher_is_better else 1
        return min(decoders, key=lambda name: sign * mean(self.by_seed(name, *runs)))

    def gap(self, above: Sequence[str], below: Sequence[str], *runs: Findings) -> Interval:
        """The least error `above`, over the least error `below`."""
        return ratio(*(self._of_best(side, *runs) for side in (above, below)))

    def lead(self, decoders: Sequence[str], *runs: Findings) -> Interval:
        """By how much the best of these has less error than the best output that ignores the word."""
        return paired_interval(self._of_best(TRIVIAL, *runs), self._of_best(decoders, *runs))

    def planted(self, *runs: Findings) -> Interval:
        return self.gap([PLANTED], [runs[0].config["reference"]], *runs)

    def oracle(self, *runs: Findings) -> Oracle:
        """Against every decoder that was trained, and the trivial outputs."""
        trained = dict.fromkeys(row["decoder"] for run in runs for row in run.tables["fits"])
        return Oracle(
            right=mean(self.by_seed(RIGHT, *runs)),
            others={name: mean(self.by_seed(name, *runs)) for name in (*trained, *TRIVIAL)},
            higher_is_better=self._higher_is_better,
        )

    def room(self, *runs: Findings) -> Room:
        return Room(trivial=mean(self._of_best(TRIVIAL, *runs)), ceiling=mean(self.by_seed(RIGHT, *runs)))

    def curves(self, above: Sequence[str], below: Sequence[str], *runs: Findings) -> Curves:
        """The paper says that its decoders' training losses converge, so those are the curves."""

        def of_best(side: Sequence[str]) -> list[list[list[float]]]:
            by_seed: dict[int, list[list[float]]] = {}
            for row in _latest(runs, "curves", self.best(side, *runs)) if side else ():
                by_seed.setdefault(row["seed"], []).append([row["epoch"], math.log(row["loss"])])
            return list(by_seed.values())

        return Curves(
            first=of_best(below), second=of_best(above), tolerance=_STILL_IMPROVING, higher_is_better=False
        )

    @property
    def _higher_is_better(self) -> bool:
        return self.column == "circle_accuracy"

    def _of_best(self, decoders: Sequence[str], *runs: Findings) -> list[float]:
        return self.by_seed(self.best(decoders, *runs), *runs)
