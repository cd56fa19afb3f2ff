"""What the faulty models share."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

import compnets

VOCAB, DIM = 50, 12
TOKENS, FEATURES = compnets.tokens(VOCAB), compnets.features(DIM)
SHORT_FEATURES = compnets.features(DIM, 40)


@dataclass(frozen=True)
class Pair:
    law: object
    model: type
    inputs: object
    length: int | None  # of the smallest counterexample, where it is known
    batch: int | None
    roles: dict

    def subject(self, faulty):
        name = f"{self.model.__name__}-{'faulty' if faulty else 'twin'}"
        return compnets.Subject(partial(self.model, faulty), self.inputs, name=name, roles=self.roles)


PAIRS = {}


def pair(law, inputs=TOKENS, length=None, batch=None, **roles):
    def register(model):
        PAIRS[model.__name__] = Pair(law, model, inputs, length, batch, roles)
        return model

    return register


class Base(nn.Module):
    """Embeds tokens, applies `mix`, and reads out."""

    vocab = VOCAB

    def __init__(self, faulty):
        super().__init__()
        self.faulty = faulty
        self.embed = nn.Embedding(self.vocab, DIM)
        self.head = nn.Linear(DIM, 7)
        self.build()

    def build(self):
        pass

    def forward(self, x):
        self.x = x
        return self.head(self.mix(self.embed(x)))


def following(h):
    return F.pad(h[:, 1:], (0, 0, 0, 1))


def preceding(h):
    return F.pad(h[:, :-1], (0, 0, 1, 0))


def running_mean(h):
    return h.cumsum(1) / torch.arange(1, h.shape[1] + 1, device=h.device)[:, None]


def blocks(h, size):
    return F.pad(h, (0, 0, 0, -h.shape[1] % size)).unflatten(1, (-1, size))


def fft_filter(h, taps, size):
    spectrum = torch.fft.rfft(h.float(), size, dim=1) * torch.fft.rfft(taps.float(), size, dim=0)
    return torch.fft.irfft(spectrum, size, dim=1)[:, : h.shape[1]].to(h.dtype)
