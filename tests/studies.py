"""Small experiments for the runner's tests. Variables in the environment make them fail at chosen points."""

import os
import signal
import time
from functools import partial
from pathlib import Path

import torch
from torch import nn

from compnets.protocols import Experiment, Findings, train


def note(text):
    if log := os.environ.get("STUDY_LOG"):
        with Path(log).open("a") as file:
            print(text, file=file)


def learn(width, cell):
    """Uses all that a resume must restore: moments, schedule, data order, dropout and running statistics."""
    model = nn.Sequential(
        nn.Linear(3, width), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Linear(width, 1)
    ).to(cell.device)

    def batch(step):
        point = f"{cell.arm} {cell.seed} {step}"
        if os.environ.get("STUDY_KILL_AT") == point:
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(600)  # the worker must end by itself once its run is gone
        note(point)
        x = torch.randn(16, 3)
        return x, x.prod(1, keepdim=True)

    history = train(
        cell,
        model,
        batch,
        lambda model, data: (model(data[0]) - data[1]).square().mean(),
        steps=20,
        optimizer=torch.optim.Adam(model.parameters(), 0.01),
        schedule=lambda step: 1 - step / 20,
    )
    cell.save_weights(model)
    return {"loss": history.losses[-1][1], "output": model(torch.randn(1, 3).to(cell.device)).item()}


def listing(results):
    rows = [
        {"arm": arm, "seed": seed, **result}
        for arm, cells in results.items()
        for seed, result in cells.items()
    ]
    return Findings("passed", "done", rows)


def experiment(wide=8, **arms):
    return Experiment(
        "study",
        {"narrow": partial(learn, 4), "wide": partial(learn, wide), **arms},
        listing,
        seeds=2,
        config={"wide": wide},
    )


def segfault(cell):
    os.kill(os.getpid(), signal.SIGKILL)
