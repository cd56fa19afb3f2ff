"""C-Former beside a transformer.

The paper's claims need inputs of a thousand tokens and more, which take days on a GPU, so they run at `paper`
scale alone. Our questions use short inputs, and train until validation accuracy has stopped rising.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from compnets.protocols import Claim, Experiment, Findings, Interval, paired_interval
from compnets.tasks import SEQUENCE_TASKS
from falsifiers._classifier_claims import DATA, METRIC, MODEL, RIVAL, START, budget, lead, leads, table
from falsifiers._classifier_data import FILES, Task
from falsifiers._classifiers import Recipe
from falsifiers._data import real_file
from falsifiers._rows import by_seed

PROPERTIES = "cformer"

LISTOPS_LEAD, PATHFINDER_LEAD, JUMP = 0.034, 0.29, 0.64
_PAIR = ("v3", "transformer")
_LENGTHS = dict.fromkeys(SEQUENCE_TASKS, 36) | {"cifar-10": 1024, "activities": 128}

# With 20,000 examples the transformer comes close to 100% at this level, so there are fewer.
_PATHFINDER = Recipe(Task("pathfinder", 49, 6, examples=8000), "tiny", epochs=48, rate=0.01)
_PATHFINDER_XS = Recipe(Task("pathfinder", 49, 7), "xs", epochs=40, rate=0.005, batch=256)
_LISTOPS_XS = Recipe(Task("listops", 64), "xs", epochs=20, rate=0.005, batch=256)
_PAPER = Recipe(Task("listops", 1024), "s", epochs=50, rate=0.003)
_PAPER_SEEDS = 4


def _trial(name: str, scale: str) -> Recipe:
    """It only shows that a task runs. On CIFAR-10's 1,024 tokens, 1,600 examples would take half an hour."""
    examples, tested = (32, 8) if scale == "smoke" or name == "cifar-10" else (1600, 500)
    return Recipe(Task(name, _LENGTHS[name], examples=examples, tested=tested), "tiny", 1, 0.015, batch=8)


def runs(scale: str) -> dict[str, Experiment]:
    at_hand = [name for name in _LENGTHS if name not in FILES or real_file(*FILES[name])]
    studies = {f"trial-{name}": _trial(name, scale).experiment(_PAIR, 1) for name in at_hand}
    if scale in ("smoke", "quick"):
        return studies
    studies["pathfinder-tiny"] = _PATHFINDER.experiment(_PAIR, 3)
    if scale in ("large", "paper"):
        studies["pathfinder-xs"] = _PATHFINDER_XS.experiment(_PAIR, 3)
        studies["listops-xs"] = _LISTOPS_XS.experiment(["v3", "v1", "transformer 6x"], 3)
    if scale == "paper":
        for name in (name for name in at_hand if name != "activities"):
            models = [*_PAIR, "v1"] if name == "listops" else _PAIR
            studies[name] = replace(_PAPER, task=Task(name, 1024)).experiment(models, _PAPER_SEEDS)
        more_data = replace(_PAPER, task=Task("listops", 1024, examples=100_000))
        studies["listops-more-data"] = more_data.experiment(_PAIR, _PAPER_SEEDS)
        studies["listops-smaller"] = replace(_PAPER, size="xs").experiment(
            ["v3", "transformer 6x"], _PAPER_SEEDS
        )
    return studies


def _wins(*runs: Findings) -> Interval:
    """From the tasks that v3 surely wins to those that it may."""
    gains = [lead(*_PAIR, run) for run in runs]
    return Interval(*(sum(value > 0 for value in values) for values in zip(*gains, strict=True)))


def _lead_lost_with_data(less: Findings, more: Findings) -> Interval:
    def gains(run: Findings) -> list[float]:
        ours, theirs = (by_seed(run, "accuracy", model=model) for model in _PAIR)
        return [a - b for a, b in zip(ours, theirs, strict=True)]

    return paired_interval(gains(less), gains(more))


_AT_PAPER_SCALE: dict[str, Any] = {
    "command": "python -m falsifiers cformer-tasks --scale paper --gpu",
    "conditions": [
        MODEL,
        DATA,
        START,
        budget(_PAPER.epochs, _PAPER.batch, _PAPER.rate, _PAPER_SEEDS),
        METRIC,
        RIVAL,
    ],
}
_paper: Callable[..., Claim] = partial(leads, **_AT_PAPER_SCALE)
_on_a_gpu = partial(leads, command="python -m falsifiers cformer-tasks --scale large --gpu")

TABLES = {
    "Test accuracy, beside the best trivial rule. A run of one epoch only shows that its task runs": table
}

CLAIMS = [
    _paper(
        "jump",
        "v3 is 64 points above v1 on ListOps (81.3% against 17.4%)",
        *("listops", "v1", JUMP),
        margin=0.1,
        source="Abstract; contribution 2",
        headline="Letting a network's signals circulate round the cycles of a small graph, with two other "
        "changes, gains 64 points on nested arithmetic",
    ),
    _paper(
        "listops",
        "v3 leads a transformer with 1.7 times its parameters by 3.4 points on ListOps",
        *("listops", "transformer", LISTOPS_LEAD),
        margin=0.02,
        source="Contribution 3; the data-scaling result",
    ),
    _paper(
        "pathfinder",
        "v3 leads that transformer by 29 points on Pathfinder",
        *("pathfinder", "transformer", PATHFINDER_LEAD),
        margin=0.1,
        source="Contribution 3, with the author's figures of 99.97% and about 71%",
    ),
    _paper(
        "parameter-efficiency",
        "v3 at 600K parameters beats the transformer of 3.77M on ListOps",
        *("listops-smaller", "transformer 6x", 0.0),
        source="Contribution 4",
    ),
    _paper(
        "one-epoch",
        "After one epoch of ListOps, v3 leads by 45 points (59.5% against 14.1%)",
        *("listops", "transformer", 0.45, "after_one_epoch"),
        margin=0.1,
        source="Contribution 5",
    ),
    _paper(
        "cifar-10",
        "v3 beats the transformer on sequential CIFAR-10, of 1,024 pixels",
        *("cifar-10", "transformer", 0.0),
        source="The sequential CIFAR-10 result",
    ),
    Claim(
        "four-wins",
        "v3 beats the transformer on four of five tasks",
        needs=list(SEQUENCE_TASKS),
        measure=_wins,
        figure=4,
        source="Contribution 3",
        **_AT_PAPER_SCALE,
    ),
    Claim(
        "data-efficiency",
        "With five times the data, v3's lead on ListOps narrows by 2 points (3.4 to 1.45)",
        needs=["listops", "listops-more-data"],
        measure=_lead_lost_with_data,
        figure=0.02,
        margin=0.01,
        source="The data-scaling result",
        **_AT_PAPER_SCALE,
    ),
    leads(
        "pathfinder-tiny",
        "At 18K parameters, on pictures of 7 × 7, does v3 lead a transformer of 1.7 times its size by the "
        "paper's 29 points on Pathfinder?",
        *("pathfinder-tiny", "transformer", PATHFINDER_LEAD),
        margin=0.1,
        command="python -m falsifiers cformer-tasks --scale desk",
        headline="At a hundredth of the size, on tiny pictures, does that network beat a transformer by the "
        "paper's 29 points at telling whether two dots are joined?",
    ),
    leads(
        "pathfinder-tiny-at-all",
        "Does it lead there at all, by 2 points or more?",
        *("pathfinder-tiny", "transformer", 0.02),
        command="python -m falsifiers cformer-tasks --scale desk",
    ),
    _on_a_gpu(
        "pathfinder-xs",
        "At the paper's XS size, on pictures of 7 × 7, does v3 lead a transformer of 1.7 times its size by "
        "29 points on Pathfinder?",
        *("pathfinder-xs", "transformer", PATHFINDER_LEAD),
        margin=0.1,
    ),
    _on_a_gpu(
        "pathfinder-xs-at-all",
        "Does it lead at that size by 2 points or more?",
        "pathfinder-xs",
        "transformer",
        0.02,
    ),
    _on_a_gpu(
        "jump-xs",
        "At that size, on ListOps of at most 64 tokens, is v3 64 points above v1?",
        *("listops-xs", "v1", JUMP),
        margin=0.1,
    ),
    _on_a_gpu("repair-helps-xs", "Is it at least 5 points above v1 there?", "listops-xs", "v1", 0.05),
    _on_a_gpu(
        "parameter-efficiency-xs",
        "Does it lead the transformer of 3.77M parameters there, by 1 point or more?",
        *("listops-xs", "transformer 6x", 0.01),
    ),
    Claim(
        "tasks-run",
        "Both models train on each of the five generated tasks, with the same data and steps",
        kind="guarantee",
        needs=[f"trial-{name}" for name in SEQUENCE_TASKS],
        measure=lambda *runs: all(check["ok"] for run in runs for check in run.tables["audit"]),
        figure=1,
    ),
]
