"""Claims that one classifier leads another, with their checks and their conditions beside the paper's."""

from collections.abc import Sequence
from functools import partial
from statistics import mean
from typing import Any

from compnets.protocols import Claim, Condition, Curves, Findings, Interval, Room, paired_interval
from falsifiers._conditions import chosen, unless
from falsifiers._rows import by_seed, select

_STILL_IMPROVING = 0.01  # of validation accuracy, in the last quarter of training

MODEL = chosen(
    "model",
    "C-Former at 2.2M parameters (S) or 600K (XS), on a chain of tiles of 13 nodes. The edge list is not "
    "published, and our copy has no formulas.",
    "Our reading, at 2.28M or 611K: a centre and two rings of six, with no way between a tile's nodes but "
    "the three channels.",
)
DATA = chosen(
    "data",
    "Synthetic generators that match the Long Range Arena's tasks, with 20,000 training examples of ListOps. "
    "Our copy gives no lengths, but for CIFAR-10's 1,024 pixels.",
    "Generators of our own, at 1,024 tokens, with 20,000 training examples.",
)
START = chosen("start", "Trained from scratch. The cycles' coefficients start small.", "The same.")
METRIC = chosen("metric", "Accuracy.", "On inputs that occur in neither training nor validation.")
RIVAL = chosen(
    "baselines",
    "A standard transformer of 3.77M parameters, with the same data, hyperparameters and schedule, and v1.",
    "A pre-norm transformer with sinusoidal positions and mean pooling, and v1 at v3's width.",
)


def budget(epochs: int, batch: int, rate: float, seeds: int) -> Condition:
    return chosen(
        "budget",
        "One set of hyperparameters, which our copy does not state, and up to four seeds.",
        f"{epochs} epochs in batches of {batch}, with Muon at {rate:g} under a cosine, and {seeds} seeds.",
    )


def below_the_paper(run: Findings) -> list[Condition]:
    """The conditions of a run on shorter inputs than the Long Range Arena's."""
    config, sizes = run.config, {row["model"]: row["parameters"] for row in run.rows}
    rivals = ", and ".join(
        f"{name} with {size:,.0f} parameters" for name, size in sizes.items() if name != "v3"
    )
    return [
        unless(config["size"] == "tiny", MODEL, f"Our reading, with {sizes['v3']:,.0f} parameters."),
        unless(
            True, DATA, f"Our generator of {config['title']}, with {config['task']['examples']:,} examples."
        ),
        START,
        budget(config["epochs"], config["batch"], config["rate"], config["seeds"]),
        METRIC,
        unless(
            True, RIVAL, f"{rivals[0].upper()}{rivals[1:]}, with the same data, hyperparameters and schedule."
        ),
    ]


def lead(first: str, second: str, run: Findings, column: str = "accuracy") -> Interval:
    return paired_interval(by_seed(run, column, model=first), by_seed(run, column, model=second))


def _of_the_better(models: Sequence[str], over: str, run: Findings, column: str = "accuracy") -> Interval:
    better = max(models, key=lambda model: mean(by_seed(run, column, model=model)))
    return paired_interval(by_seed(run, column, model=better), by_seed(run, over, model=better))


def _curves(first: str, second: str, run: Findings) -> Curves:
    def of(model: str) -> list[list[list[float]]]:
        rows = select(run.tables["curves"], model=model)
        seeds = by_seed(run, "seed", model=model)
        return [[[row["step"], row["accuracy"]] for row in select(rows, seed=seed)] for seed in seeds]

    return Curves(first=of(first), second=of(second), tolerance=_STILL_IMPROVING, higher_is_better=True)


def _room(run: Findings) -> Room:
    return Room(trivial=max(by_seed(run, "shortcut")), ceiling=1)


def leads(
    name: str, statement: str, run: str, over: str, figure: float, column: str = "accuracy", **more: Any
) -> Claim:
    """That v3 leads the model `over`: the paper's claim if it has a source, and otherwise our question."""
    usual: dict[str, Any] = {
        "kind": "paper" if "source" in more else "question",
        "needs": [run],
        "measure": partial(lead, "v3", over, column=column),
        "competence": partial(_of_the_better, ("v3", over), "shortcut", column=column),
        "positive_control": partial(_of_the_better, ("v3", over), "blinded"),
        "convergence": partial(_curves, "v3", over) if column == "accuracy" else None,
        "room": _room,
        "conditions": below_the_paper,
    }
    return Claim(name, statement, figure=figure, **usual | more)


def table(runs: dict[str, Findings]) -> list[dict[str, Any]]:
    return [
        {"task": run.config["title"], "epochs": run.config["epochs"], "seeds": run.config["seeds"]}
        | {key: row[key] for key in ("model", "parameters", "accuracy", "low", "high", "shortcut")}
        for run in runs.values()
        if run.experiment == "classifiers"
        for row in run.rows
    ]
