"""Trackers whose answers we planted: two are right in training for the wrong reason, and one is right."""

import torch
from torch import Tensor, nn

from compnets.algebra import Group

_TRAINING_LENGTH = 8


class BigramMemoriser(nn.Module):
    """Knows the group, but applies a token only after a token that it followed in training."""

    edges: Tensor
    seen: Tensor

    def __init__(self, vocab: int, classes: int) -> None:
        super().__init__()
        group = Group("S3xS3")
        self.register_buffer(
            "edges", torch.from_numpy(group.multiply([[g] for g in range(classes)], group.letters))
        )
        self.register_buffer("seen", torch.zeros(vocab, vocab, dtype=torch.bool))
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, tokens: Tensor) -> Tensor:
        if self.training:
            self.seen[tokens[:, :-1], tokens[:, 1:]] = True
        labels = [self.edges[0, tokens[:, 0]]]
        for position in range(1, tokens.shape[1]):
            labels.append(
                torch.where(
                    self.applies(tokens, position), self.edges[labels[-1], tokens[:, position]], labels[-1]
                )
            )
        return self.scale * nn.functional.one_hot(torch.stack(labels, dim=1), len(self.edges))

    def applies(self, tokens: Tensor, position: int) -> Tensor:
        return self.seen[tokens[:, position - 1], tokens[:, position]]


class Exact(BigramMemoriser):
    """Knows the group and applies every token. Its lead over the memoriser is a planted one of full size."""

    def applies(self, tokens: Tensor, position: int) -> Tensor:
        return torch.ones_like(tokens[:, 0], dtype=torch.bool)


class PositionCounter(Exact):
    """Right after an even number of tokens, and past the training length wrong after an odd number."""

    def forward(self, tokens: Tensor) -> Tensor:
        logits, count = super().forward(tokens), torch.arange(1, tokens.shape[1] + 1, device=tokens.device)
        return torch.where(
            ((count > _TRAINING_LENGTH) & (count % 2 == 1))[:, None], logits.roll(1, dims=-1), logits
        )
