"""Gate A: the baselines learn a commutative task, on the budget on which they fail the product in S3."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from compnets.algebra import Group
from compnets.models import TRACKERS
from compnets.protocols import Cell, Claim, Condition, Experiment, Findings, Interval, Room, train
from falsifiers._conditions import chosen, unless
from falsifiers._gate_b import FIRST_SEED, SEEDS
from falsifiers._rows import Results, as_rate, averaged, by_seed, over_seeds, seed_rows

PROPERTIES = "tracker"

MODELS = {"bag": "bag", "gru": "GRU", "ssm": "SSM"}
CLASSES, TRAIN_LENGTH, TEST_LENGTH = 6, 16, 32
_WORDS, _TEST_WORDS, _EPOCHS, _BATCH, _RATE = 1000, 200, 8, 64, 0.003  # the paper's


def commonest(count: int, length: int) -> tuple[Tensor, Tensor]:
    favourite, others = torch.randint(CLASSES, (count, 1)), torch.randint(CLASSES, (count, length))
    tokens = torch.where(torch.rand(count, length) < 0.5, favourite, others)
    return tokens, nn.functional.one_hot(tokens, CLASSES).sum(1).argmax(-1)


def product_in_s3(count: int, length: int) -> tuple[Tensor, Tensor]:
    tokens = torch.randint(CLASSES, (count, length))
    return tokens, torch.from_numpy(Group("S3", "group").prefix_products(tokens.numpy())[:, -1])


TASKS: dict[str, Callable[[int, int], tuple[Tensor, Tensor]]] = {"easy": commonest, "hard": product_in_s3}


def _arm(name: str, task: str, cell: Cell) -> dict[str, float]:
    words, labels = TASKS[task](_WORDS, TRAIN_LENGTH)
    test_words, test_labels = TASKS[task](_TEST_WORDS, TEST_LENGTH)
    batches = [rows for _ in range(_EPOCHS) for rows in torch.randperm(_WORDS).split(_BATCH)]
    model = TRACKERS[name](CLASSES, CLASSES).to(cell.device)
    train(
        cell,
        model,
        lambda step: (words[batches[step]], labels[batches[step]]),
        lambda model, batch: nn.functional.cross_entropy(model(batch[0])[:, -1], batch[1]),
        steps=_EPOCHS * math.ceil(_WORDS / _BATCH),
        optimizer=torch.optim.AdamW(model.parameters(), _RATE),
    )
    with torch.no_grad():
        answers = model(test_words.to(cell.device))[:, -1].argmax(-1).cpu()
    return {"accuracy": float((answers == test_labels).double().mean())}


def _summary(results: Results) -> Findings:
    seeds = seed_rows(results, "model", "task")
    rows = averaged(seeds, ["model", "task"], "accuracy", rate=True)
    return Findings("passed", "Each baseline was trained on each task.", rows, tables={"seeds": seeds})


def runs(scale: str) -> dict[str, Experiment]:
    names = {"smoke": ["bag"], "quick": ["bag", "gru"]}.get(scale, list(MODELS))  # the SSM is the slow one
    seeds = 2 if scale == "smoke" else SEEDS
    return {
        name: Experiment(
            "Gate A",
            {f"{name}/{task}": partial(_arm, name, task) for task in TASKS},
            _summary,
            seeds=seeds,
            first_seed=FIRST_SEED,
        )
        for name in names
    }


def _conditions(run: Findings) -> list[Condition]:
    budget = chosen(
        "budget",
        "8 epochs in batches of 64, at a rate of 0.003. Seeds 20260525 to 20260529.",
        "The same, with AdamW at a constant rate.",
    )
    return [
        chosen(
            "model",
            "A bag of tokens, a GRU and a structured SSM (width 64, 2 layers, 16 modes, convolution 4, "
            "expansion 2), each with its native readout.",
            "The same, with a GRU and a bag of width 128, and linear readouts.",
        ),
        chosen(
            "data",
            "1,000 training words of a commutative and of a non-commutative task, each with 6 classes. The "
            "tasks and the lengths are not defined in our copy.",
            "The commonest of six tokens, and the product in S3, with one label for each word of 16 tokens.",
        ),
        chosen("start", "Not stated.", "PyTorch's defaults."),
        unless(run.config["seeds"] != SEEDS, budget, f"{run.config['seeds']} seeds."),
        chosen("metric", "Accuracy on 200 test words a seed, at the largest length.", "That length is 32."),
        chosen("baselines", "Chance, which is 1/6.", "The same. The tasks' classes are equally likely."),
    ]


def _accuracy(task: str, run: Findings) -> Interval:
    return as_rate(over_seeds(by_seed(run, "accuracy", task=task)))


def _claim(name: str, statement: str, model: str, task: str, figure: float, **more: Any) -> Claim:
    return Claim(
        name,
        statement,
        source="Gate A",
        needs=[model],
        measure=partial(_accuracy, task),
        figure=figure,
        margin=0.05,
        conditions=_conditions,
        room=lambda run: Room(trivial=1 / CLASSES, ceiling=1),
        command="python -m falsifiers baseline-competence --scale desk",
        **more,
    )


CLAIMS = [
    *(
        _claim(
            f"{name}-solves-easy", f"The {MODELS[name]} solves a commutative control", name, "easy", figure
        )
        for name, figure in (("bag", 1.0), ("gru", 1.0), ("ssm", 0.8095))
    ),
    *(
        _claim(
            f"{name}-fails-hard",
            f"The {title} stays near chance on a non-commutative task of 6 classes",
            *(name, "hard", 0.19),
            direction="at most",
        )
        for name, title in MODELS.items()
    ),
]
