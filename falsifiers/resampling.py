"""Appendix K: what resampling to 64 points does to a loop's error, at a fixed noise of 0.1."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from compnets.protocols import Cell, Claim, Condition, Experiment, Findings, Interval, Plot
from compnets.tasks import chamfer
from falsifiers._conditions import chosen, followed, unless
from falsifiers._loop_targets import POINTS, Targets, resampled
from falsifiers._rows import averaged, by_seed, ratio

PROPERTIES = "loops"

FULL, NAIVE, SHORTENED = (
    "per segment, 32 points",
    "whole loop of 64 points, over L",
    "per segment, from 64 points",
)


def _measure(cell: Cell) -> dict[str, Any]:
    targets, rows = Targets("torus", wobble=cell.seed), []
    for length in (2, 4, 8, 10):
        clean = torch.stack([targets.exact(word) for word in targets.test_words(length, "all", 200)])
        noisy = clean + 0.1 * torch.randn_like(clean)
        segments = partial(torch.unflatten, dim=1, sizes=(-1, POINTS))
        errors = {
            FULL: chamfer(segments(noisy), segments(clean)),
            NAIVE: chamfer(resampled(noisy, 64), resampled(clean, 64)) / length,
            SHORTENED: chamfer(segments(resampled(resampled(noisy, 64), length * POINTS)), segments(clean)),
        }
        rows += [{"metric": name, "length": length, "error": error.mean()} for name, error in errors.items()]
    return {"rows": rows}


def _summary(results: Mapping[str, Mapping[int, Mapping[str, Any]]]) -> Findings:
    seeds = [{"seed": seed, **row} for seed, cell in results["noise"].items() for row in cell["rows"]]
    rows = averaged(seeds, ("metric", "length"), "error")
    plot = Plot("Chamfer distance at a fixed noise", "length", "error", by="metric", log_y=True)
    return Findings("passed", "Each metric was measured.", rows, tables={"seeds": seeds}, plots=[plot])


def runs(scale: str) -> dict[str, Experiment]:
    return {
        "noise": Experiment("resampling", {"noise": _measure}, _summary, seeds=1 if scale == "smoke" else 5)
    }


def _growth(metric: str, run: Findings) -> Interval:
    return ratio(*(by_seed(run, "error", metric=metric, length=length) for length in (10, 2)))


def _conditions(metric: str, run: Findings) -> list[Condition]:
    metrics = chosen(
        "metric",
        "Chamfer distance a segment at 32 points, and a naive one after resampling to 64, at lengths 2 to "
        "10.",
        "The naive one is the distance between the whole loops, over the length, as in Proposition I.1. That "
        "division alone makes it fall fivefold.",
    )
    return [
        followed("model", "None: the curves are synthetic."),
        chosen("data", "Synthetic curves with noise of 0.1.", "200 loops on the torus at each length."),
        followed("start", "None."),
        chosen("budget", "Not stated.", f"{run.config['seeds']} seeds."),
        unless(metric == SHORTENED, metrics, "Definition 5.1, on a noisy curve that has only 64 points."),
        followed("baselines", "None."),
    ]


CLAIMS = [
    Claim(
        name,
        statement,
        kind="question" if metric == SHORTENED else "paper",
        source="Appendix K",
        needs=["noise"],
        measure=partial(_growth, metric),
        figure=figure,
        margin=0.1,
        direction="about",
        conditions=partial(_conditions, metric),
    )
    for name, statement, metric, figure in (
        ("fair-is-flat", "At 32 points a segment, the error at length 10 is that at length 2", FULL, 1.0),
        ("naive-falls", "The naive metric falls tenfold from length 2 to 10", NAIVE, 0.1),
        (
            "no-artefact",
            "Does the metric stay flat for a curve of 64 points, which is what the decoders give?",
            SHORTENED,
            1.0,
        ),
    )
]
