"""What the C-Former experiments share: their scales, their models and one training recipe."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from compnets.models import CFormer, TransformerClassifier
from compnets.protocols import Cell, cosine, train

Labelled = tuple[Tensor, Tensor]

BATCH = 32


@dataclass(frozen=True)
class Scale:
    size: str
    length: int
    examples: int
    epochs: int
    tested: int
    seeds: int
    lr: float

    @property
    def steps(self) -> int:
        return self.epochs * (self.examples // BATCH)


SCALES = {
    "smoke": Scale("tiny", 36, 64, 2, 64, 1, 3e-3),
    "quick": Scale("tiny", 36, 3200, 4, 1000, 3, 3e-3),
    "paper": Scale("s", 1024, 20_000, 50, 2000, 4, 3e-4),
}


class TokenCounts(nn.Module):
    """A trivial baseline: logistic regression on how often each token occurs."""

    def __init__(self, vocab: int, classes: int) -> None:
        super().__init__()
        self.weights = nn.Embedding(vocab, classes, padding_idx=0)
        nn.init.zeros_(self.weights.weight)

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.weights(tokens).sum(1)
        return logits


def build(name: str, vocab: int, classes: int, size: str) -> nn.Module:
    if name == "token counts":
        return TokenCounts(vocab, classes)
    if name.startswith("transformer"):
        matched = parameters(CFormer(vocab, classes, size=size))
        times = 6 if name.endswith("6x") else 1
        return TransformerClassifier(vocab, classes, parameters=times * matched, pad=0)
    return CFormer(vocab, classes, version=name, size=size, pad=0)


def parameters(model: nn.Module) -> int:
    return sum(p.numel() for p in model.parameters())


def fit(
    cell: Cell,
    model: nn.Module,
    data: Labelled,
    scale: Scale,
    measure: Callable[[int], Any] | None = None,
    phase: str = "train",
) -> list[list[Any]]:
    """Train the parameters that are not frozen. Returns what was measured, as [step, value] pairs."""
    per_epoch = max(len(data[0]) // BATCH, 1)

    def batch(step: int) -> Labelled:
        epoch, index = divmod(step, per_epoch)
        order = torch.randperm(
            len(data[0]), generator=torch.Generator().manual_seed(1000 * cell.seed + epoch)
        )
        rows = order[index * BATCH :][:BATCH]
        return data[0][rows], data[1][rows]

    return train(
        cell,
        model.to(cell.device),
        batch,
        lambda model, batch: nn.functional.cross_entropy(model(batch[0]).float(), batch[1]),
        steps=scale.steps,
        optimizer=torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], scale.lr),
        schedule=cosine(scale.steps),
        clip=1.0,
        mixed_precision=True,
        measure=measure,
        phase=phase,
    ).measured


@torch.no_grad()
def accuracy(model: Callable[[Tensor], Tensor], data: Labelled, device: torch.device) -> float:
    guesses = torch.cat([model(x.to(device)).argmax(-1).cpu() for x in data[0].split(4 * BATCH)])
    return float((guesses == data[1]).double().mean())


def majority(training: Labelled, test: Labelled) -> float:
    return float((test[1] == training[1].mode().values).double().mean())
