"""The classifiers that the C-Former experiments compare, and the one recipe that trains them all."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from compnets.models import CFormer, TransformerClassifier
from compnets.protocols import Cell, Experiment, Findings, Plot, cosine, train
from falsifiers._classifier_data import Data, Labelled, Task, data_of, shortcuts
from falsifiers._muon import Muon
from falsifiers._rows import Results, audit_table, averaged, seed_rows

NO_CYCLE = "v3 without cycle injection"

# The paper's transformer has 3.77M parameters, beside C-Former's 2.2M or, at its smallest, 600K.
_TRANSFORMERS = {"transformer": 3.77 / 2.2, "transformer 6x": 3.77 / 0.6}
_SCORED_AT_ONCE = 256
_LOOKS = 16  # at the validation set, over a training


def build(name: str, data: Data, size: str, *, positions: bool = True) -> nn.Module:
    """C-Former has the paper's layer, with no way between a tile's nodes but the three channels."""
    features = data.training[0].is_floating_point()
    pad = None if features else 0
    options: dict[str, Any] = {"size": size, "pad": pad, "positions": positions, "features": features}
    model = CFormer(
        data.vocab, data.classes, version="v1" if name == "v1" else "v3", tile_mlp=False, **options
    )
    if name in _TRANSFORMERS:
        wanted = round(_TRANSFORMERS[name] * _parameters(model))
        rival = TransformerClassifier(data.vocab, data.classes, parameters=wanted, pad=pad)
        if features:
            rival.add_module("embed", nn.Linear(data.vocab, rival.embed.embedding_dim))
        return rival
    for layer in model.layers if name == NO_CYCLE else ():
        layer.add_module("inject", None)
    return model


def _parameters(model: nn.Module) -> int:
    return sum(p.numel() for p in model.parameters())


@torch.no_grad()
def _accuracy(model: nn.Module, data: Labelled, device: torch.device) -> float:
    logits = torch.cat([model.eval()(x.to(device)).cpu() for x in data[0].split(_SCORED_AT_ONCE)])
    if not logits.isfinite().all():  # argmax would turn NaN into a label, and so into a respectable score
        return math.nan
    return float((logits.argmax(-1) == data[1]).double().mean())


@dataclass(frozen=True)
class Recipe:
    """As in the paper, every model of a comparison has the same data, schedule and rate."""

    task: Task
    size: str
    epochs: int
    rate: float
    batch: int = 64

    def experiment(self, models: Sequence[str], seeds: int, first_seed: int = 0) -> Experiment:
        arms = {model: partial(self.arm, model) for model in models}
        config = asdict(self) | {"title": str(self.task)}
        return Experiment("classifiers", arms, _summary, seeds=seeds, first_seed=first_seed, config=config)

    def arm(self, name: str, cell: Cell) -> dict[str, Any]:
        data = data_of(self.task)
        # With positions, a model could read the circulation off without a cycle.
        model = build(name, data, self.size, positions=self.task.name != "circulation").to(cell.device)
        per_epoch = math.ceil(len(data.training[0]) / self.batch)
        steps = self.epochs * per_epoch

        @lru_cache(maxsize=1)
        def batches(epoch: int) -> Sequence[Tensor]:
            generator = torch.Generator().manual_seed(10**4 * cell.seed + epoch)
            return list(torch.randperm(len(data.training[0]), generator=generator).split(self.batch))

        def validate(done: int) -> float | None:
            due = done % math.ceil(steps / _LOOKS) == 0 or done in (per_epoch, steps)
            return _accuracy(model, data.validation, cell.device) if due else None

        before = _accuracy(model, data.validation, cell.device)
        history = train(
            cell,
            model,
            lambda step: tuple(part[batches(step // per_epoch)[step % per_epoch]] for part in data.training),
            lambda model, batch: nn.functional.cross_entropy(model(batch[0]).float(), batch[1]),
            steps=steps,
            optimizer=_optimizer(model, self.rate),
            schedule=cosine(steps),
            clip=1.0,
            mixed_precision=True,
            measure=validate,
        )
        inputs, labels = data.test
        return {
            "parameters": _parameters(model),
            "accuracy": _accuracy(model, data.test, cell.device),
            "shortcut": max(shortcuts(self.task).values()),
            "after_one_epoch": next(score for step, score in history.measured if step == per_epoch),
            # The positive control: the same model, shown another input for each label.
            "blinded": _accuracy(model, (inputs.roll(1, dims=0), labels), cell.device),
            "steps": history.steps,
            "data": history.checksum,
            "curve": [[0, before], *history.measured],
        }


def _optimizer(model: nn.Module, rate: float) -> Muon:
    """Muon for the layers' matrices, and Adam for the rest."""
    matrices: list[nn.Parameter] = []
    rest: list[nn.Parameter] = []
    for name, parameter in model.named_parameters():
        is_map = parameter.ndim == 2 and name.startswith(("layers", "blocks")) and not name.endswith("gains")
        (matrices if is_map else rest).append(parameter)
    return Muon(matrices, rate, [{"params": rest, "lr": rate / 2}])


def _summary(results: Results) -> Findings:
    seeds = seed_rows(results, "model")
    curves = [
        {"model": model, "seed": seed, "step": step, "accuracy": accuracy}
        for model, cells in results.items()
        for seed, cell in cells.items()
        for step, accuracy in cell["curve"]
    ]
    audit = {
        "a seed's arms take the same number of steps": (seeds, "steps"),
        "a seed's arms see the same data in the same order": (seeds, "data"),
    }
    shown = [{key: value for key, value in row.items() if key != "data"} for row in seeds]
    first = {"seed": seeds[0]["seed"]}
    plot = Plot(
        "Validation accuracy of the first seed",
        "step",
        "accuracy",
        by="model",
        tables=["curves"],
        where=first,
    )
    return Findings(
        "passed",
        "Every model was trained, and scored on the test set.",
        averaged(shown, ["model"], "accuracy", rate=True),
        tables={"audit": audit_table(audit), "seeds": seeds, "curves": curves},
        plots=[plot],
    )
