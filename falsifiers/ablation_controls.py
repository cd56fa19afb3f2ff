"""The ablation protocol on a model in which we planted the answer.

The label says whether a token repeats the one before it. `shift` is the only part that sees that token.
`polish` is trained and changes the output, but a model trained without it does as well.
"""

from functools import partial

import torch
from torch import Tensor, nn

from compnets.protocols import Ablation, Claim, Component
from falsifiers._rows import effect

PROPERTIES = "statistics"

MARGIN = 0.05


class Shift(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.roll(1, dims=1))


class Planted(nn.Module):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.embed = nn.Embedding(3, width)
        self.shift = Shift(width, width)
        self.polish = nn.Linear(width, width)
        self.head = nn.Sequential(nn.Linear(width, 32), nn.ReLU(), nn.Linear(32, 2))

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.embed(tokens)
        hidden = hidden + self.shift(hidden)
        logits: Tensor = self.head(self.polish(hidden))
        return logits


def repeats(count: int) -> tuple[Tensor, Tensor]:
    tokens = torch.randint(3, (count, 8))
    return tokens, (tokens == tokens.roll(1, dims=1)).long()


def runs(scale: str) -> dict[str, Ablation]:
    components = {"shift": Component("shift", "zero"), "polish": Component("polish", "identity")}
    return {
        "planted": Ablation(
            model=Planted,
            components=components,
            train=repeats,
            margin=MARGIN,
            steps=200,
            lr=0.01,
            factorial=True,
            control=True,
        )
    }


CLAIMS = [
    Claim(
        "useful-found",
        "The planted useful part is credited",
        kind="control",
        needs=["planted"],
        measure=partial(effect, "shift", "contribution"),
        figure=MARGIN,
    ),
    Claim(
        "useless-not-credited",
        "The planted useless part is not credited",
        kind="control",
        needs=["planted"],
        measure=partial(effect, "polish", "contribution"),
        figure=MARGIN,
        direction="at most",
    ),
    Claim(
        "beats-matched-control",
        "The gain is not owed to the number of parameters",
        kind="control",
        needs=["planted"],
        measure=partial(effect, "all", "gain over control"),
        figure=MARGIN,
    ),
    Claim(
        "arms-matched",
        "Every check of the audit holds",
        kind="guarantee",
        needs=["planted"],
        measure=lambda run: all(row["ok"] for row in run.tables["audit"]),
        figure=1,
    ),
]
