"""The classifiers that the C-Former experiments compare, and the one recipe that trains them all."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from compnets.models import CFormer, TransformerClassifier
from compnets.protocols import Cell, cosine, train
from falsifiers._muon import Muon
from falsifiers._rungs import Data, Labelled

BATCH = 64
HINTED = "transformer with hints"

# The paper's transformer has 3.77M parameters, beside C-Former's 2.2M or, at its smallest, 600K.
_TRANSFORMERS = {"transformer": 3.77 / 2.2, HINTED: 3.77 / 2.2, "transformer 6x": 3.77 / 0.6}
_CFORMERS: dict[str, dict[str, Any]] = {
    "v1": {"version": "v1"},
    "v1.5": {"version": "v1.5"},
    "v1.5 without Hodge": {"version": "v1.5", "split": "none"},
    "v3 in a random basis": {"split": "random"},
    "v3 with a tile MLP": {"tile_mlp": True},
}
_SCORED_AT_ONCE = 256


def build(name: str, vocab: int, classes: int, size: str, *, positions: bool = True) -> nn.Module:
    """C-Former has the paper's layer, with no way between a tile's nodes but the three channels."""
    options: dict[str, Any] = {"size": size, "pad": 0, "positions": positions, "tile_mlp": False}
    model = CFormer(vocab, classes, **options | _CFORMERS.get(name, {}))
    if name in _TRANSFORMERS:
        wanted = round(_TRANSFORMERS[name] * parameters(model))
        return TransformerClassifier(vocab, classes, parameters=wanted, pad=0)
    layers: Any = model.layers
    for layer in layers:
        if name == "v3 without cycle injection":
            layer.inject = None
        if name == "v3 without separate projections":
            layer.project.maps = layer.project.maps[:1]
    if name == "v3 without the tile chain":
        vars(model.tiling)["forward"] = model.tiling.single
    return model


def parameters(model: nn.Module) -> int:
    return sum(p.numel() for p in model.parameters())


def with_hints(data: Data, share: float) -> Data:
    """The positive control: a new first token spells out the label of this share of the inputs."""
    generator = torch.Generator().manual_seed(0)

    def hinted(inputs: Tensor, labels: Tensor) -> Labelled:
        told = torch.rand(len(labels), generator=generator) < share
        hints = data.vocab + torch.where(told, labels, data.classes)
        return torch.cat([hints[:, None], inputs], dim=1), labels

    splits = (hinted(*data.training), hinted(*data.validation), hinted(*data.test))
    return Data(*splits, data.vocab + data.classes + 1, data.classes)


def fit(
    cell: Cell,
    model: nn.Module,
    data: Labelled,
    steps: int,
    rate: float,
    measure: Callable[[int], Any] | None = None,
    phase: str = "train",
) -> Any:
    """Train the parameters that are not frozen: with Muon the layers' matrices, and with Adam the rest.

    It returns the history of `train`.
    """
    per_epoch = max(len(data[0]) // BATCH, 1)

    def batch(step: int) -> Labelled:
        epoch, index = divmod(step, per_epoch)
        generator = torch.Generator().manual_seed(1000 * cell.seed + epoch)
        rows = torch.randperm(len(data[0]), generator=generator)[index * BATCH :][:BATCH]
        return data[0][rows], data[1][rows]

    matrices: list[nn.Parameter] = []
    rest: list[nn.Parameter] = []
    for name, parameter in model.to(cell.device).named_parameters():
        is_map = parameter.ndim == 2 and name.startswith(("layers", "blocks")) and not name.endswith("gains")
        (matrices if is_map else rest).append(parameter)
    return train(
        cell,
        model,
        batch,
        lambda model, batch: nn.functional.cross_entropy(model(batch[0]).float(), batch[1]),
        steps=steps,
        optimizer=Muon(matrices, rate, [{"params": rest, "lr": rate / 2}]),
        schedule=cosine(steps),
        clip=1.0,
        mixed_precision=True,
        measure=measure,
        phase=phase,
    )


@torch.no_grad()
def accuracy(model: Callable[[Tensor], Tensor], data: Labelled, device: torch.device) -> float:
    guesses = torch.cat([model(x.to(device)).argmax(-1).cpu() for x in data[0].split(_SCORED_AT_ONCE)])
    return float((guesses == data[1]).double().mean())
