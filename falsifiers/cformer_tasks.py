"""C-Former beside a transformer of its size and trivial baselines, on five generated tasks and real data."""

from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor

from compnets.protocols import Cell, Claim, Experiment, Findings, Interval, Plot, paired_interval
from compnets.tasks import SEQUENCE_TASKS, read_cifar10, read_listops
from falsifiers._classifiers import (
    BATCH,
    SCALES,
    Labelled,
    Scale,
    accuracy,
    build,
    fit,
    majority,
    parameters,
)
from falsifiers._data import real_file
from falsifiers._rows import Results, averaged, by_seed, difference, over_seeds, seed_rows

PROPERTIES = "cformer"

_MODELS = ("v3", "transformer", "token counts")
_FIFTH = "listops, a fifth of the data"
_FILES = {
    "real listops": ("listops_test_d20s.tsv",),
    "cifar-10": ("cifar-10-batches-bin", "cifar10_gray_subset.npz"),
}


def _data(task: str, scale: Scale) -> tuple[Labelled, Labelled, int, int]:
    """The training set, the test set, the vocabulary and the classes."""
    if task not in _FILES:
        draw = SEQUENCE_TASKS["listops" if task == _FIFTH else task]
        test = draw(scale.tested, scale.length)
        return (
            draw(scale.examples // (5 if task == _FIFTH else 1), scale.length),
            test,
            draw.vocab,
            draw.classes,
        )
    file = real_file(*_FILES[task])
    assert file is not None
    if task == "real listops":
        x, y = read_listops(file, max_len=scale.length)
        return (x[scale.tested :], y[scale.tested :]), (x[: scale.tested], y[: scale.tested]), 16, 10
    training, test = ((_coarse(x, scale.length), y) for x, y in read_cifar10(file))
    return training, test, 17, 10


def _coarse(images: Tensor, length: int) -> Tensor:
    """Pooled to about `length` pixels, in 16 greys."""
    pooled = torch.nn.functional.adaptive_avg_pool2d(images.view(-1, 32, 32).float(), int(length**0.5))
    return 1 + pooled.flatten(1).long() // 16


def _root_shortcut(test: Labelled) -> float:
    """The accuracy of the outermost operation on its own digits, with every nested list ignored."""
    right = 0
    for row, label in zip(*test, strict=True):
        depth = (((row > 10) & (row < 15)).long() - (row == 15).long()).cumsum(0)
        digits = (row[(depth <= 1) & (row > 0) & (row <= 10)] - 1).tolist() or [0]
        middle = int(torch.tensor(digits).float().quantile(0.5))
        right += label == {11: max(digits), 12: min(digits), 13: middle}.get(int(row[0]), sum(digits) % 10)
    return float(right / len(test[1]))


def _arm(task: str, name: str, scale: Scale, cell: Cell) -> dict[str, Any]:
    training, test, vocab, classes = _data(task, scale)
    model, epoch = (
        build(name, vocab, classes, scale.size),
        min(max(len(training[0]) // BATCH, 1), scale.steps),
    )
    ((_, early),) = fit(
        cell,
        model,
        training,
        scale,
        lambda step: accuracy(model, test, cell.device) if step == epoch else None,
    )
    return {
        "accuracy": accuracy(model, test, cell.device),
        "after_one_epoch": early,
        "majority": majority(training, test),
        "shortcut": _root_shortcut(test) if "listops" in task else None,
        "parameters": parameters(model),
    }


def _summary(results: Results) -> Findings:
    seeds = seed_rows(results, "task", "model")
    plot = Plot("Test accuracy, with 95% intervals over seeds", "task", "accuracy", by="model")
    rows = [{"shortcut": None} | dict(row) for row in averaged(seeds, ["task", "model"], "accuracy")]
    rows = [row | {"shortcut": row.pop("shortcut")} for row in rows]
    return Findings("passed", "Every model was trained.", rows, tables={"seeds": seeds}, plots=[plot])


def runs(scale: str) -> dict[str, Experiment]:
    sizes = SCALES[scale]
    pairs = [(task, model) for task in SEQUENCE_TASKS for model in _MODELS]
    pairs += [("listops", model) for model in ("v1", "v1.5", "transformer 6x")]
    pairs += [(_FIFTH, model) for model in _MODELS[:2]]
    real = [(task, model) for task, names in _FILES.items() if real_file(*names) for model in _MODELS]
    return {
        name: Experiment(
            "C-Former's tasks",
            {f"{task}/{model}": partial(_arm, task, model, sizes) for task, model in chosen},
            _summary,
            seeds=sizes.seeds,
            config={"scale": asdict(sizes)},
        )
        for name, chosen in (("generated", pairs), ("real", [] if scale == "smoke" else real))
        if chosen
    }


def _lead(task: str, over: str, run: Findings, column: str = "accuracy") -> Interval:
    return difference(run, column, {"task": task, "model": "v3"}, {"task": task, "model": over})


def _lead_lost_with_data(run: Findings) -> Interval:
    def leads(task: str) -> list[float]:
        scores = (by_seed(run, "accuracy", task=task, model=model) for model in _MODELS[:2])
        return [ours - theirs for ours, theirs in zip(*scores, strict=True)]

    return paired_interval(leads(_FIFTH), leads("listops"))


def _wins(run: Findings) -> Interval:
    """From the tasks that v3 surely wins to those that it may."""
    leads = [_lead(task, "transformer", run) for task in SEQUENCE_TASKS]
    return Interval(*(sum(value > 0 for value in values) for values in zip(*leads, strict=True)))


def _over_shortcut(run: Findings) -> Interval:
    return paired_interval(
        *(by_seed(run, key, task="listops", model="v3") for key in ("accuracy", "shortcut"))
    )


def _claim(name: str, statement: str, measure: Any, figure: float, margin: float = 0.0, **more: Any) -> Claim:
    return Claim(
        name, statement, measure=measure, figure=figure, margin=margin, **{"needs": ["generated"], **more}
    )


CLAIMS = [
    _claim(
        "v1-fails",
        "v1 scores 17.4% on ListOps",
        lambda run: over_seeds(by_seed(run, "accuracy", task="listops", model="v1")),
        0.174,
        0.05,
        direction="at most",
    ),
    _claim("jump", "v3 is 64 points above v1 on ListOps", partial(_lead, "listops", "v1"), 0.64, 0.1),
    _claim("four-wins", "v3 beats the transformer on four of five tasks", _wins, 4),
    _claim(
        "listops", "v3 leads by 3.4 points on ListOps", partial(_lead, "listops", "transformer"), 0.034, 0.02
    ),
    _claim(
        "pathfinder",
        "v3 leads by 29 points on Pathfinder",
        partial(_lead, "pathfinder", "transformer"),
        0.29,
        0.1,
    ),
    _claim(
        "beyond-shortcut", "v3 does more on ListOps than apply the outermost operation", _over_shortcut, 0.02
    ),
    _claim(
        "one-epoch",
        "After one epoch of ListOps, v3 leads by 45 points",
        partial(_lead, "listops", "transformer", column="after_one_epoch"),
        0.45,
        0.1,
    ),
    _claim(
        "parameter-efficiency",
        "v3 beats a transformer with six times its parameters on ListOps",
        partial(_lead, "listops", "transformer 6x"),
        0.0,
    ),
    _claim(
        "data-efficiency",
        "v3's lead is 2 points larger on a fifth of the data",
        _lead_lost_with_data,
        0.02,
        0.01,
    ),
    _claim(
        "cifar-10",
        "v3 beats the transformer on sequential CIFAR-10",
        lambda run: (
            _lead("cifar-10", "transformer", run) if any(r["task"] == "cifar-10" for r in run.rows) else None
        ),
        0.0,
        needs=["real"],
    ),
]
