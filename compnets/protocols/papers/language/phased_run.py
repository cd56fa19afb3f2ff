"""Phased training as an experiment, so that it resumes and reports as every other run does."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from compnets._support.outcome import Outcome
from compnets.protocols.papers.language.phases import PhasedTraining
from compnets.protocols.papers.language.scoring import perplexity, teacher_forced, unigram_loss
from compnets.protocols.runner.experiment import Cell, Experiment, Results
from compnets.protocols.verdicts.findings import Findings, Plot
from compnets.tasks import Corpus

# The paper's rates are for a pretrained backbone, and would leave a random one where it is.
FROM_SCRATCH = PhasedTraining(
    steps=2000,
    batch_size=16,
    context=64,
    lr=5e-3,
    backbone_lr=5e-3,
    embedding_lr=5e-3,
    clip=1.0,
    validate_every=200,
)


def phased_experiment(
    make: Callable[[], nn.Module],
    recipe: PhasedTraining,
    text: Corpus,
    windows: Tensor,
    *,
    config: Mapping[str, Any],
    threads: int,
) -> Experiment:
    """Train `make()` on `text`, validate it on `windows`, and save it in its cell's folder."""
    arm = partial(_train, make, recipe, text, windows)
    summary = partial(_summary, text.unit, unigram_loss(windows))
    return Experiment("training", {"cct": arm}, summary, seeds=1, config=config, threads=threads)


def _train(
    make: Callable[[], nn.Module], recipe: PhasedTraining, text: Corpus, windows: Tensor, cell: Cell
) -> dict[str, Any]:
    model: Any = make().to(cell.device)
    start = float(teacher_forced(model, windows).mean())
    history = recipe.fit(cell, model, lambda step: text.sample(recipe.batch_size, recipe.context), windows)
    assert cell._folder
    model.save(cell._folder)
    return {"validations": [[0, {"phase": "start", "loss": start}], *history.measured]}


def _summary(unit: str, unigram: float, results: Results) -> Findings:
    curve = [
        {"seed": seed, "step": step, **row, "perplexity": perplexity(row["loss"])}
        for seed, cell in results["cct"].items()
        for step, row in cell["validations"]
    ]
    best = {(row["seed"], row["phase"]): row for row in sorted(curve, key=lambda row: -row["loss"])}
    rows = [row for row in curve if row is best[row["seed"], row["phase"]]]
    start, end = ({row["seed"]: row["loss"] for row in order} for order in (reversed(rows), rows))
    outcome: Outcome = "passed" if all(end[seed] < start[seed] for seed in end) else "inconclusive"
    moves = ", ".join(f"from {start[seed]:.4f} to {end[seed]:.4f}" for seed in end)
    message = (
        f"Validation loss went {moves} nats a {unit}; token frequencies alone give {unigram:.4f}. "
        "The checkpoint is cct.safetensors in each seed's folder under cells."
    )
    plot = Plot("Validation loss", "step", "loss", by="seed", tables=["validations"])
    return Findings(outcome, message, rows, tables={"validations": curve}, plots=[plot])
