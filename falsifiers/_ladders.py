"""A fair comparison in three runs. Validation data choose each task's rung, and then each arm's rate.

Only the last run sees the test set, and it alone has several seeds.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from compnets.protocols import Cell, Experiment, Findings, Interval, Plot, paired_interval
from falsifiers._classifiers import BATCH, HINTED, accuracy, build, fit, parameters, with_hints
from falsifiers._later import Later
from falsifiers._rows import Results, Row, audit_table, averaged, by_seed, one, select
from falsifiers._rungs import Rung, data_of, shortcuts

Runs = dict[str, Experiment | Later]
Arms = Mapping[str, Sequence[str]]  # the models of each task

WELL_PAST = 0.1  # of accuracy over the best shortcut, for a rung to count as learned
_CLIMBERS = ("v3", "transformer")
_SEARCH_SHARE = 0.25  # of the steps, for each rate that is tried
_SEARCH_SEED = 1000  # none of the tested seeds


@dataclass(frozen=True)
class Trial:
    rung: Rung
    model: str
    size: str
    rate: float
    split: str = "validation"
    share: float = 1.0  # of the rung's steps
    hints: float = 0.0

    def __call__(self, cell: Cell) -> dict[str, Any]:
        data = data_of(self.rung)
        if self.model == HINTED:
            data = with_hints(data, self.hints)
        # With positions, a model could read the circulation off without a cycle.
        model = build(
            self.model, data.vocab, data.classes, self.size, positions=self.rung.task != "circulation"
        )
        scored, epoch = getattr(data, self.split), max(len(data.training[0]) // BATCH, 1)
        steps = max(round(self.share * self.rung.epochs * epoch), 1)

        def after_one_epoch(done: int) -> float | None:
            return accuracy(model, scored, cell.device) if done == min(epoch, steps) else None

        history = fit(cell, model, data.training, steps, self.rate, after_one_epoch)
        return {
            "task": self.rung.task,
            "rung": str(self.rung),
            "model": self.model,
            "rate": self.rate,
            "accuracy": accuracy(model, scored, cell.device),
            "shortcut": max(shortcuts(self.rung, self.split).values()),
            "after_one_epoch": history.measured[0][1],
            "parameters": parameters(model),
            "steps": history.steps,
            "data": history.checksum,
            "shortcuts": shortcuts(self.rung, self.split),
        }


@dataclass(frozen=True)
class Ladders:
    """`rungs` has each task's, from the easiest to the hardest."""

    rungs: Sequence[Rung]
    size: str
    seeds: int
    rates: Sequence[float] = (0.005, 0.015, 0.045)

    def climb(self) -> Experiment:
        middle = self.rates[len(self.rates) // 2]
        trials = [Trial(rung, model, self.size, middle) for rung in self.rungs for model in _CLIMBERS]
        return _experiment("the ladders", trials, 1, _SEARCH_SEED)

    def compare(self, name: str, ladder: str, arms: Arms, planted: Mapping[str, float]) -> Runs:
        """The runs `name-rates` and `name`. `planted` is the effect that each task's hints are sized for."""

        def search(found: Mapping[str, Findings]) -> Experiment:
            trials = [
                Trial(rung, model, self.size, rate, share=_SEARCH_SHARE)
                for rung in self._chosen(found[ladder], arms)
                for model in arms[rung.task]
                for rate in self.rates
                if model != HINTED
            ]
            return _experiment("the rates", trials, 1, _SEARCH_SEED)

        def test(found: Mapping[str, Findings]) -> Experiment:
            trials = []
            for rung in self._chosen(found[ladder], arms):
                plain = one(found[ladder].rows, task=rung.task, rung=str(rung), model="transformer")
                # A hint gains nothing where the answer would have been right anyway.
                hints = min(planted.get(rung.task, 0) / max(1 - plain["accuracy"], 1e-9), 1)
                for model in arms[rung.task]:
                    twin = "transformer" if model == HINTED else model
                    tried = select(found[f"{name}-rates"].rows, task=rung.task, model=twin)
                    rate = max(tried, key=lambda row: row["accuracy"])["rate"]
                    trials.append(Trial(rung, model, self.size, rate, "test", hints=hints))
            return _experiment("the tests", trials, self.seeds, 0)

        return {f"{name}-rates": Later(search), name: Later(test)}

    def _chosen(self, ladder: Findings, arms: Arms) -> list[Rung]:
        """Each task's hardest learned rung. A task with none is left out, unless it is the first."""
        chosen: dict[str, Rung] = {}
        for rung in self.rungs:
            rows = select(ladder.rows, task=rung.task, rung=str(rung))
            learned = max(row["accuracy"] - row["shortcut"] for row in rows) >= WELL_PAST
            if rung.task in arms and (learned or not chosen):
                chosen[rung.task] = rung
        return list(chosen.values())


def _experiment(name: str, trials: Sequence[Trial], seeds: int, first_seed: int) -> Experiment:
    arms = {f"{t.rung.task}, {t.rung}, {t.model}, {t.rate:g}": t for t in trials}
    rungs = [asdict(rung) for rung in dict.fromkeys(trial.rung for trial in trials)]
    config = {"size": trials[0].size, "rungs": rungs, "scored_on": trials[0].split}
    return Experiment(
        name, arms, partial(_summary, trials[0].split), seeds=seeds, first_seed=first_seed, config=config
    )


def _summary(split: str, results: Results) -> Findings:
    cells = [{"seed": seed, **cell} for each in results.values() for seed, cell in each.items()]
    seeds = [{key: value for key, value in cell.items() if key != "shortcuts"} for cell in cells]
    rules = {(c["task"], c["rung"], rule): score for c in cells for rule, score in c["shortcuts"].items()}
    checks = {}
    for task, rung in dict.fromkeys((row["task"], row["rung"]) for row in seeds):
        rows = select(seeds, task=task, rung=rung)
        unhinted = [row for row in rows if row["model"] != HINTED]
        checks[f"a seed's arms take the same number of steps ({task}, {rung})"] = (rows, "steps")
        checks[f"a seed's arms see the same data in the same order ({task}, {rung})"] = (unhinted, "data")
    shown = [{key: value for key, value in row.items() if key != "data"} for row in seeds]
    rows = averaged(shown, ["task", "rung", "model", "rate"], "accuracy", rate=True)
    plots = [Plot("Test accuracy, with 95% intervals over seeds", "model", "accuracy", by="task")]
    return Findings(
        "passed",
        f"Every model was trained, and scored on the {split} set.",
        rows,
        tables={
            "shortcuts": [
                {"task": task, "rung": rung, "rule": rule, "accuracy": score}
                for (task, rung, rule), score in rules.items()
            ],
            "audit": audit_table(checks),
            "seeds": seeds,
        },
        plots=plots if split == "test" else [],
    )


def scores(task: str, model: str, runs: Sequence[Findings], column: str = "accuracy") -> list[float] | None:
    """By seed, from the last run that has them. None if no rung of the task was learned."""
    for run in reversed(runs):
        if run.config["scored_on"] == "test" and _rows_of(task, model, run):
            return by_seed(run, column, task=task, model=model)
    return None


def lead(task: str, model: str, over: str, *runs: Findings, column: str = "accuracy") -> Interval | None:
    first, second = scores(task, model, runs, column), scores(task, over, runs, column)
    if not (first and second):
        return None
    shared = min(len(first), len(second))  # of two runs, one may have been stopped at fewer seeds
    return paired_interval(first[:shared], second[:shared])


def over_shortcut(
    task: str, models: Sequence[str], *runs: Findings, column: str = "accuracy"
) -> Interval | None:
    """Of the better of the models. For a task that was not tested, of the best on any rung of its ladder."""
    leads = []
    for model in models:
        if (ours := scores(task, model, runs, column)) and (rule := scores(task, model, runs, "shortcut")):
            leads.append(paired_interval(ours, rule))
    if not leads:
        rows = [row for run in runs for model in _CLIMBERS for row in _rows_of(task, model, run)]
        leads = [paired_interval([row[column]], [row["shortcut"]]) for row in rows]
    return max(leads, default=None)


def _rows_of(task: str, model: str, run: Findings) -> list[Row]:
    return [row for row in run.rows if (row["task"], row["model"]) == (task, model)]
