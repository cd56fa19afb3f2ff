"""Gate A: the baselines can learn an easy commutative task on the budget on which they fail S3.

The paper does not define its easy task. Ours is the commonest of six tokens. Both tasks have one label a
word, and get the paper's 125 steps of 64 words, here fresh at each step.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from compnets.algebra import Group
from compnets.models import TRACKERS
from compnets.protocols import Claim, Extrapolation, Findings, Interval
from falsifiers._rows import as_rate, interval, one

PROPERTIES = "tracker"

MODELS = ("bag", "gru", "ssm")
TRAIN_LENGTH, TEST_LENGTH = 16, 32


def _last_only(tokens: Tensor, answers: Tensor) -> tuple[Tensor, Tensor]:
    return tokens, nn.functional.pad(answers[:, None], (tokens.shape[1] - 1, 0), value=-100)


def commonest(count: int, length: int) -> tuple[Tensor, Tensor]:
    favourite = torch.randint(6, (count, 1))
    tokens = torch.where(torch.rand(count, length) < 0.5, favourite, torch.randint(6, (count, length)))
    return _last_only(tokens, nn.functional.one_hot(tokens, 6).sum(1).argmax(-1))


def product_in_s3(count: int, length: int) -> tuple[Tensor, Tensor]:
    tokens = torch.randint(6, (count, length))
    return _last_only(tokens, torch.from_numpy(Group("S3", "group").prefix_products(tokens.numpy())[:, -1]))


TASKS: dict[str, Callable[[int, int], tuple[Tensor, Tensor]]] = {"easy": commonest, "hard": product_in_s3}


def runs(scale: str) -> dict[str, Extrapolation]:
    models = [model for model in MODELS if scale != "quick" or model != "ssm"]  # it takes most of the time
    chosen = [("bag", "easy")] if scale == "smoke" else [(model, task) for model in models for task in TASKS]
    return {
        f"{model}-{task}": Extrapolation(
            model=partial(TRACKERS[model], 6, 6),
            data=TASKS[task],
            train_lengths=[TRAIN_LENGTH],
            test_lengths=[TEST_LENGTH],
            threshold=0.8,
            steps=125,
            batch_size=64,
            lr=0.003,
            mixed_precision=False,  # as for every tracker
            test_size=1000,  # the paper's 200 would leave an accuracy near chance unsettled
        )
        for model, task in chosen
    }


def _accuracy(findings: Findings) -> Interval | None:
    found = interval(one(findings.rows, length=TEST_LENGTH), "score")
    return found and as_rate(found)


CLAIMS = [
    *(
        Claim(
            f"{model}-solves-easy",
            f"The {model} baseline solves a commutative control",
            source="Gate A",
            needs=[f"{model}-easy"],
            measure=_accuracy,
            figure=figure,
            margin=0.05,
        )
        for model, figure in zip(MODELS, (1.0, 1.0, 0.8095), strict=True)
    ),
    *(
        Claim(
            f"{model}-fails-hard",
            f"The {model} baseline stays near chance on the product in S3",
            source="Gate A",
            needs=[f"{model}-hard"],
            measure=_accuracy,
            figure=0.19,
            margin=0.05,
            direction="at most",
        )
        for model in MODELS
    ),
]
