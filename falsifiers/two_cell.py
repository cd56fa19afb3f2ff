"""What a 2-cell of our `LoopDecoder` contributes: to decoding, to a teacher's homotopy, and to smoothness."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from compnets.models import LoopDecoder
from compnets.protocols import Cell, Claim, Experiment, Findings, Interval, Plot, cosine, fit_curves, train
from compnets.tasks import ordered_error
from falsifiers._loop_targets import Targets, Word, embed, resampled, text
from falsifiers._rows import averaged, by_seed, ratio

PROPERTIES = "loops"

RELATIONS: dict[str, tuple[Word, Word]] = {"torus": ((1, 0), (0, 1)), "klein": ((1, 0), (2, 1))}
_TRAINED, _TESTED = 12, 17  # frames: no tested one is a trained one


def _teacher(targets: Targets, frames: int) -> Tensor:
    """The straight homotopy between the two sides in the cover, with a swirl in its middle."""
    first, second = (targets.lift(word)[:-1] for word in RELATIONS[targets.space])
    s, t = torch.linspace(0, 1, frames + 1)[1:-1, None, None], torch.arange(len(first))[:, None] / len(first)
    swirl = 0.6 * torch.sin(math.pi * s) * torch.sin(math.pi * t * torch.tensor([1, 2]))
    return embed(targets.space, torch.lerp(first, second, s) + swirl)


def _arm(space: str, steps: int, cell: Cell) -> dict[str, Any]:
    targets, sides = Targets(space, wobble=cell.seed), [text(word) for word in RELATIONS[space]]
    model = LoopDecoder(space).to(cell.device)
    curves = [(text(word), curve) for word in targets.training_words() for curve in targets.sample(word, 8)]
    fit_curves(model, curves, steps=steps // 4, seed=cell.seed)

    def inner_frames(count: int) -> Tensor:
        return resampled(torch.stack(model.deform(*sides, steps=count)[1:-1]), 64)

    def error(frames: int, teacher: Tensor) -> Tensor:
        return ordered_error(inner_frames(frames), teacher.to(cell.device)).mean()

    with torch.no_grad():
        relaxed = model.cell_energy()
    teacher, optimizer = _teacher(targets, _TRAINED), torch.optim.Adam(model.cells.parameters(), 0.01)
    train(
        cell,
        model,
        lambda step: teacher,
        lambda _, teacher: error(_TRAINED, teacher),
        steps=steps,
        optimizer=optimizer,
        schedule=cosine(steps),
    )
    cell.save_weights(model)
    with torch.no_grad():
        teacher, loop = _teacher(targets, _TESTED), model.decode("babAaBab")
        learned, frames = error(_TESTED, teacher), inner_frames(6)
        for parameter in model.cells.parameters():
            nn.init.zeros_(parameter)
        figures = {
            "learned": learned,
            "zeroed": error(_TESTED, teacher),
            "decoding_change": (model.decode("babAaBab") - loop).abs().max(),
            "relaxed_energy": relaxed,
            "plain_energy": model.cell_energy(),
        }
        return {"figures": figures, "frames": [model.decode(sides[0]), *frames, model.decode(sides[1])]}


def _summary(results: Mapping[str, Mapping[int, Mapping[str, Any]]]) -> Findings:
    seeds = [
        {"space": arm, "seed": s, **cell["figures"]}
        for arm, each in results.items()
        for s, cell in each.items()
    ]
    curves = [
        {"space": arm, "frame": index, "x": point[0], "y": 0.5 * point[1] + sum(point[2:])}
        for arm, each in results.items()
        for index, frame in enumerate(each[0]["frames"])
        for point in (*frame, frame[0])
    ]
    plots = [
        Plot(
            f"The learned homotopy on the {arm}",
            "x",
            "y",
            by="frame",
            tables=["curves"],
            where={"space": arm},
            path=True,
        )
        for arm in results
    ]
    rows = averaged(seeds, ["space"], "learned")
    return Findings(
        "passed", "Each 2-cell was measured.", rows, tables={"seeds": seeds, "curves": curves}, plots=plots
    )


def runs(scale: str) -> dict[str, Experiment]:
    steps = 200 if scale == "smoke" else 600
    seeds = {"smoke": 1, "quick": 3}.get(scale, 5)
    arms = {space: partial(_arm, space, steps) for space in (["klein"] if scale == "smoke" else RELATIONS)}
    return {"cells": Experiment("2-cells", arms, _summary, seeds=seeds, config={"steps": steps})}


def _least_ratio(run: Findings) -> float:
    return float(min(row["zeroed"] / row["learned"] for row in run.tables["seeds"]))


def _energy(run: Findings) -> Interval:
    return ratio(*(by_seed(run, column, space="klein") for column in ("relaxed_energy", "plain_energy")))


CLAIMS = [
    Claim(
        "shapes-deformation",
        "In our own `LoopDecoder`, zeroing the 2-cell makes the error against a teacher's homotopy at "
        "least 20 times worse, on every seed",
        kind="guarantee",
        needs=["cells"],
        measure=_least_ratio,
        figure=20,
    ),
    Claim(
        "leaves-decoding-alone",
        "Zeroing the 2-cell changes no decoded point",
        kind="guarantee",
        needs=["cells"],
        measure=lambda run: max(by_seed(run, "decoding_change")),
        figure=0,
        direction="at most",
    ),
    Claim(
        "smooths-the-disc",
        "With no teacher, does training lower the Dirichlet energy of the Klein bottle's disc?",
        kind="question",
        needs=["cells"],
        measure=_energy,
        figure=0.95,
        direction="at most",
    ),
]
