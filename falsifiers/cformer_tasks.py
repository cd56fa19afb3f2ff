"""C-Former beside a transformer, each task at the hardest rung that one of them learns past the shortcuts.

There are two positive controls. For a lead of a few points, the transformer is trained again with the label
spelled out in some inputs. For a jump, there is a task that only circulation round a cycle solves.
"""

from functools import partial
from statistics import mean
from typing import Any

from compnets.protocols import Claim, Findings, Interval, paired_interval
from compnets.tasks import SEQUENCE_TASKS
from falsifiers._classifiers import HINTED
from falsifiers._data import real_file
from falsifiers._ladders import Ladders, Runs, lead, over_shortcut, scores
from falsifiers._rows import as_rate, over_seeds
from falsifiers._rungs import CIFAR_FILES, MORE_LISTOPS, Rung

PROPERTIES = "cformer"

LISTOPS_LEAD, PATHFINDER_LEAD, JUMP = 0.034, 0.29, 0.64
_PAIR = ("v3", "transformer")
_PLANTED = {"listops": LISTOPS_LEAD, "pathfinder": PATHFINDER_LEAD}
_ARMS = {
    "listops": (*_PAIR, HINTED, "v1"),
    "circulation": ("v3", "v1"),
    "pathfinder": (*_PAIR, HINTED),
}
WITH_CIRCULATION = ["ladder", "listops", "circulation"]  # the needs of a claim with that task as its control


def _rungs(task: str, shapes: list[tuple[int, int | None]], *budget: int) -> list[Rung]:
    """`shapes` are lengths and levels. `budget` is the examples, the epochs and the size of the test set."""
    return [Rung(task, length, level, *budget) for length, level in shapes]


LADDERS = {
    "smoke": Ladders(_rungs("listops", [(12, 2)], 128, 1, 32), "tiny", seeds=1, rates=[0.015]),
    "quick": Ladders(
        _rungs("listops", [(9, 2)], 6400, 2, 1000) + _rungs("circulation", [(6, None)], 6400, 2, 500),
        "tiny",
        seeds=3,
        rates=[0.015],
    ),
    "desk": Ladders(
        _rungs("listops", [(9, 2), (12, 2)], 20_000, 3, 4000)
        + _rungs("pathfinder", [(36, 5)], 8000, 4, 1000)
        + _rungs("circulation", [(6, None)], 20_000, 2, 2000),
        "tiny",
        seeds=5,
    ),
    "paper": Ladders(
        _rungs("listops", [(36, None), (128, None), (1024, None)], 20_000, 50, 2000)
        + _rungs("pathfinder", [(64, 7), (256, 12), (1024, 16)], 20_000, 50, 2000)
        + _rungs("circulation", [(6, None)], 20_000, 2, 2000),
        "s",
        seeds=4,
        rates=(0.001, 0.003, 0.01),
    ),
}


def runs(scale: str) -> Runs:
    ladders = LADDERS[scale]
    found: Runs = {"ladder": ladders.climb()}
    for task in dict.fromkeys(rung.task for rung in ladders.rungs):
        found |= ladders.compare(task, "ladder", {task: _ARMS[task]}, _PLANTED)
    if scale == "paper":
        found |= ladders.compare("larger", "ladder", {"listops": ["transformer 6x"]}, {})
        tasks = ["text", "retrieval", "image", *(["cifar-10"] if real_file(*CIFAR_FILES) else [])]
        rungs = [Rung(task, 1024, None, 20_000, 50, 2000) for task in tasks]
        rungs.append(Rung(MORE_LISTOPS, 1024, None, 100_000, 50, 2000))
        more = Ladders(rungs, ladders.size, ladders.seeds, ladders.rates)
        arms = {rung.task: _PAIR for rung in rungs}
        found |= {"more-ladder": more.climb(), **more.compare("more", "more-ladder", arms, {})}
    return found


def difference(
    name: str, statement: str, task: str, first: str, second: str, figure: float, **more: Any
) -> Claim:
    """That `first` leads `second` on the task. By default the control is the lead that hints give."""
    defaults: dict[str, Any] = {
        "needs": ["ladder", task],
        "measure": partial(lead, task, first, second),
        "competence": partial(over_shortcut, task, (first, second)),
        "positive_control": partial(lead, task, HINTED, "transformer"),
    }
    return Claim(name, statement, figure=figure, **defaults | more)


def _leads(task: str, runs: tuple[Findings, ...]) -> list[float] | None:
    ours, theirs = (scores(task, model, runs) for model in _PAIR)
    return [a - b for a, b in zip(ours, theirs, strict=True)] if ours and theirs else None


def _lead_lost_with_data(*runs: Findings) -> Interval | None:
    less, more = _leads("listops", runs), _leads(MORE_LISTOPS, runs)
    return paired_interval(less, more) if less and more else None


def _wins(*runs: Findings) -> Interval:
    """From the tasks that v3 surely wins to those that it may, which include any that nothing learned."""
    leads = [lead(task, *_PAIR, *runs) or Interval(0, -1, 1) for task in SEQUENCE_TASKS]
    return Interval(*(sum(value > 0 for value in values) for values in zip(*leads, strict=True)))


def _least_learned(*runs: Findings) -> Interval | None:
    return min(filter(None, (over_shortcut(task, _PAIR, *runs) for task in SEQUENCE_TASKS)), default=None)


def _planted_wins(*runs: Findings) -> float:
    hinted = (lead(task, HINTED, "transformer", *runs) for task in _PLANTED)
    return sum(1 for each in hinted if each and each.low > 0)


def _no_room_to_jump(*runs: Findings) -> list[str]:
    """The control is on another task, so it does not show that a lead this large could fit on ListOps."""
    reached = mean(scores("listops", "v1", runs) or [0])
    if reached + JUMP <= 1:
        return []
    return [f"v1 scores {reached:.2f} on this rung, which leaves no room for a lead of {JUMP}"]


def _on_circulation(model: str, *runs: Findings) -> Interval | None:
    found = scores("circulation", model, runs)
    return as_rate(over_seeds(found)) if found else None


_AT_PAPER_SCALE: dict[str, Any] = {
    "needs": ["ladder", "listops", "pathfinder", "more-ladder", "more"],
    "command": "python -m falsifiers cformer-tasks --scale paper --gpu",
}
_HINTS_ON_LISTOPS = partial(lead, "listops", HINTED, "transformer")

CLAIMS = [
    difference(
        "jump",
        "v3 is 64 points above v1 on ListOps (81.3% against 17.4%)",
        *("listops", "v3", "v1", JUMP),
        margin=0.1,
        source="Abstract; contribution 2",
        headline="Repairing a dead channel, with two other changes, gains 64 points on nested arithmetic",
        needs=WITH_CIRCULATION,
        positive_control=partial(lead, "circulation", "v3", "v1"),
        audit=_no_room_to_jump,
    ),
    difference(
        "listops",
        "v3 leads a transformer with 1.7 times its parameters by 3.4 points on ListOps",
        *("listops", *_PAIR, LISTOPS_LEAD),
        margin=0.02,
        source="Contribution 3; the data-scaling result",
        headline="It beats a larger transformer by 3.4 points on nested arithmetic",
    ),
    difference(
        "pathfinder",
        "v3 leads that transformer by 29 points on Pathfinder",
        *("pathfinder", *_PAIR, PATHFINDER_LEAD),
        margin=0.1,
        source="Contribution 3, with the author's figures of 99.97% and about 71%",
        headline="It beats that transformer by 29 points at telling whether two dots are joined",
    ),
    difference(
        "parameter-efficiency",
        "v3 beats a transformer with six times its parameters on ListOps",
        *("listops", "v3", "transformer 6x", 0.0),
        source="Contribution 4",
        needs=["ladder", "listops", "larger"],
        command=_AT_PAPER_SCALE["command"],
    ),
    difference(
        "one-epoch",
        "After one epoch of ListOps, v3 leads by 45 points (59.5% against 14.1%)",
        *("listops", *_PAIR, 0.45),
        margin=0.1,
        source="Contribution 5",
        needs=WITH_CIRCULATION,
        measure=partial(lead, "listops", *_PAIR, column="after_one_epoch"),
        competence=partial(over_shortcut, "listops", _PAIR, column="after_one_epoch"),
        positive_control=partial(lead, "circulation", "v3", "v1", column="after_one_epoch"),
    ),
    difference(
        "four-wins",
        "v3 beats the transformer on four of five tasks",
        *("listops", *_PAIR, 4),
        source="Contribution 3",
        measure=_wins,
        competence=_least_learned,
        positive_control=_planted_wins,
        **_AT_PAPER_SCALE,
    ),
    difference(
        "data-efficiency",
        "With five times the data, v3's lead on ListOps narrows by 2 points (3.4 to 1.45)",
        *(MORE_LISTOPS, *_PAIR, 0.02),
        margin=0.01,
        source="The data-scaling result",
        measure=_lead_lost_with_data,
        positive_control=_HINTS_ON_LISTOPS,
        **_AT_PAPER_SCALE,
    ),
    difference(
        "cifar-10",
        "v3 beats the transformer on sequential CIFAR-10, of 1,024 pixels",
        *("cifar-10", *_PAIR, 0.0),
        source="The sequential CIFAR-10 result",
        positive_control=_HINTS_ON_LISTOPS,
        **_AT_PAPER_SCALE,
    ),
    Claim(
        "beyond-shortcut",
        "v3 does more on ListOps than the best shortcut, by 2 points or more",
        kind="question",
        needs=["listops"],
        measure=partial(over_shortcut, "listops", ["v3"]),
        figure=0.02,
    ),
    Claim(
        "v1-misses-circulation",
        "v1 is at chance on a task that only circulation round a cycle solves",
        kind="question",
        needs=["circulation"],
        measure=partial(_on_circulation, "v1"),
        figure=0.5,
        margin=0.05,
        direction="about",
    ),
    Claim(
        "v3-finds-circulation",
        "v3 solves that task",
        headline="The repaired model solves a task about circling, on which the first is at chance",
        kind="question",
        needs=["circulation"],
        measure=partial(_on_circulation, "v3"),
        figure=0.9,
    ),
]
