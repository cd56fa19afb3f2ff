"""The extrapolation protocol: train on short inputs, and test on long ones."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from compnets._support.errors import CompnetsError, require_count
from compnets._support.outcome import Outcome
from compnets._support.randomness import derive, seeded
from compnets.protocols.runner.batches import Batch, Batches, as_batch, checksum
from compnets.protocols.runner.experiment import REHEARSAL_DEVICE, Cell, Experiment, Results
from compnets.protocols.training.supervised import Supervised, blaming
from compnets.protocols.verdicts.audit import remarks, replicates
from compnets.protocols.verdicts.findings import Findings, Plot
from compnets.protocols.verdicts.statistics import (
    Interval,
    at_least,
    at_most,
    mean_interval,
    more_seeds,
    seeds_to_settle,
)

_LONGEST = 2**24
_VERDICTS = {True: "holds", False: "fails", None: "inconclusive"}


@dataclass(frozen=True, kw_only=True)
class Extrapolation(Supervised):
    """Tests the claim that the metric stays as good as `threshold` at every test length.

    `data(count, length)` gives fresh `(inputs, targets)`. Without `test_lengths`, they are 2, 4, 8 and 16
    times the longest training length, and one more than each: a model can pass even lengths by counting.

    >>> def copies(count, length):
    ...     tokens = torch.randint(4, (count, length))
    ...     return tokens, tokens
    >>> study = Extrapolation(
    ...     model=lambda: torch.nn.Embedding(4, 4), data=copies, train_lengths=[8], threshold=0.9
    ... )
    >>> study.seeds, study.test_size  # `falsify(study, folder)` trains and tests each seed
    (5, 256)
    """

    data: Callable[[int, int], Batch]
    train_lengths: Sequence[int]
    threshold: float
    test_lengths: Sequence[int] = ()
    test_size: int = 256

    def __post_init__(self) -> None:
        super().__post_init__()
        if (
            isinstance(self.train_lengths, int)
            or isinstance(self.test_lengths, int)
            or not self.train_lengths
        ):
            raise CompnetsError("train_lengths and test_lengths are lists of lengths, such as range(1, 9)")
        for length in (*self.train_lengths, *self.test_lengths):
            require_count("a length", length, 1, _LONGEST)
        if self.test_lengths and max(self.test_lengths) <= max(self.train_lengths):
            raise CompnetsError(
                "no test length is longer than the training lengths, so nothing would be extrapolated"
            )
        if not (isinstance(self.threshold, int | float) and math.isfinite(self.threshold)):
            raise CompnetsError(f"threshold must be a number, not {self.threshold!r}")

    @property
    def _lengths(self) -> list[int]:
        longest = max(self.train_lengths)
        tests = self.test_lengths or [longest * factor + odd for factor in (2, 4, 8, 16) for odd in (0, 1)]
        return sorted({longest, *tests})

    def _experiment(self) -> Experiment:
        with blaming("the data"):
            batch = as_batch(self.data(self.batch_size, max(self.train_lengths)), "data")
            longest = as_batch(self.data(2, self._lengths[-1]), "data")
            self._require_longer_data(longest)
        study, model = self._rehearsed(batch)
        with blaming(f"at length {self._lengths[-1]}, the longest of test_lengths, the model"):
            study._predict(model, longest[0], REHEARSAL_DEVICE.get())
        config = self._config([batch, longest]) | {
            "train_lengths": list(self.train_lengths),
            "lengths": self._lengths,
            "threshold": self.threshold,
        }
        return Experiment(
            "extrapolation",
            {"model": study._run},
            self._summarise,
            seeds=self.seeds,
            first_seed=self.first_seed,
            config=config,
        )

    def _require_longer_data(self, longest: Batch) -> None:
        """Data that ignores its length, or has no label out there, would pass without testing anything."""
        lengths_by_sample: dict[int, int] = {}
        for length in self._lengths:
            with seeded(0):
                same = lengths_by_sample.setdefault(checksum(self.data(4, length)), length)
            if same != length:
                raise CompnetsError(f"data gives the same examples for the lengths {same} and {length}")
        labels = longest[1]
        by_position = isinstance(labels, torch.Tensor) and labels.shape[1:2] == (self._lengths[-1],)
        if by_position and bool((labels[:, max(self.train_lengths) :] == -100).all()):
            raise CompnetsError(
                "data gives no label past the training lengths, so nothing there would be scored"
            )

    def _run(self, cell: Cell) -> dict[str, Any]:
        def batch(step: int) -> Batch:
            return as_batch(
                self.data(self.batch_size, self.train_lengths[step % len(self.train_lengths)]), "data"
            )

        model = self._build(cell.seed)
        initial = checksum(list(model.state_dict().values()))
        history = self._train(cell, model, Batches(batch, self.batch_size, cell.seed), self.steps)
        cell.save_weights(model)
        scores, constants = [], []
        for length in self._lengths:
            with seeded(derive(cell.seed, "test", length)):
                x, y = as_batch(self.data(self.test_size, length), "data")
            output = self._predict(model, x, cell.device)
            score = self._score(output, y)
            # NaN past the training lengths is a failure to extrapolate. Within them it is a divergence.
            scores.append(score if math.isfinite(score) or length <= max(self.train_lengths) else None)
            constants.append(self._constant_score(output, y) if scores[-1] is not None else None)
        return {"scores": scores, "constants": constants, "initial_weights": initial, **history}

    def _meets(self, interval: Interval) -> bool | None:
        return (at_least if self._sign > 0 else at_most)(interval, self.threshold)

    def _summarise(self, results: Results) -> Findings:
        cells, lengths, trained = list(results["model"].values()), self._lengths, max(self.train_lengths)
        rows: list[dict[str, Any]] = []
        baselines = []
        for index, length in enumerate(lengths):
            scores = [cell["scores"][index] for cell in cells]
            if None in scores:
                rows.append(
                    {
                        "model": "model",
                        "length": length,
                        "score": None,
                        "low": None,
                        "high": None,
                        "verdict": "not finite",
                    }
                )
                continue
            interval = mean_interval(scores, len(lengths))
            rows.append(
                {
                    "model": "model",
                    "length": length,
                    **interval.columns("score"),
                    "verdict": _VERDICTS[self._meets(interval)],
                }
            )
            constant = mean_interval([cell["constants"][index] for cell in cells])
            baselines.append({"model": "constant guess", "length": length, **constant.columns("score")})
        finite = [
            index for index, row in enumerate(rows) if row["score"] is not None and lengths[index] >= trained
        ]
        slopes = [
            float(
                np.polyfit(np.log2([lengths[i] for i in finite]), [cell["scores"][i] for i in finite], 1)[0]
            )
            for cell in cells
            if len(finite) > 1
        ]
        trend = mean_interval(slopes).columns("per_doubling") if slopes else None
        failing = next((row["length"] for row in rows if row["verdict"] in ("fails", "not finite")), None)
        outcome, message = self._verdict(rows, baselines, failing, len(cells))
        needed = None
        if faults := [row for row in replicates({"model": cells}, "model") if row["ok"] is False]:
            outcome, message = "inconclusive", f"The seeds are not replicates. {' '.join(remarks(faults))}"
        elif outcome == "inconclusive":
            unclear = [index for index, row in enumerate(rows) if row["verdict"] == "inconclusive"]
            intervals = [mean_interval([cell["scores"][i] for cell in cells], len(lengths)) for i in unclear]
            counts = [seeds_to_settle(each, self.threshold, len(cells), len(lengths)) for each in intervals]
            needed = max(counts, default=None)
            message += f" {more_seeds(needed)}" if needed else ""
        if trend:
            message += (
                f" The score changes by {round(trend['per_doubling'] or 0, 12) + 0.0:+.3g} for "
                "each doubling of the length."
            )
        return Findings(
            outcome,
            message,
            rows,
            tables={
                "baselines": baselines,
                "seeds": [
                    {"seed": seed, "length": n, "score": s}
                    for seed, cell in results["model"].items()
                    for n, s in zip(lengths, cell["scores"], strict=True)
                ],
            },
            plots=[
                Plot(
                    "Score against length",
                    "length",
                    "score",
                    by="model",
                    tables=["rows", "baselines"],
                    log_x=True,
                    guides={"threshold": self.threshold},
                )
            ],
            extra={"first_failing_length": failing, "trend": trend, "seeds_needed": needed},
        )

    def _verdict(
        self,
        rows: list[dict[str, Any]],
        baselines: list[dict[str, Any]],
        failing: int | None,
        seeds: int,
    ) -> tuple[Outcome, str]:
        trained = max(self.train_lengths)
        if seeds < 2:
            return "inconclusive", "One seed cannot tell an effect from chance."
        if any(row["verdict"] != "holds" for row in rows if row["length"] == trained):
            return (
                "inconclusive",
                f"The model does not clearly meet the threshold at its training length, {trained}, so its "
                "extrapolation was not tested.",
            )
        if failing is not None:
            return (
                "falsified",
                f"The first failing length is {failing}; the model was trained up to {trained}.",
            )
        if unclear := [row["length"] for row in rows if row["verdict"] != "holds"]:
            return (
                "inconclusive",
                f"The interval straddles the threshold at length {unclear[0]}.",
            )
        if trivial := [
            row["length"] for row in baselines if self._sign * (row["score"] - self.threshold) >= 0
        ]:
            return (
                "inconclusive",
                f"A constant guess meets the threshold too at length {trivial[0]}, so "
                "meeting it shows nothing.",
            )
        return (
            "passed",
            f"The threshold holds at every length up to {rows[-1]['length']}; the model was "
            f"trained up to {trained}.",
        )
