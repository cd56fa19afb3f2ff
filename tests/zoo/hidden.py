"""Faults that hide."""

import torch
from torch import nn
from torch.nn import functional as F

import compnets
from tests.zoo.pairs import DIM, Base, fft_filter, following, pair, preceding
from tests.zoo.reported import Experts, FftFilter


@pair("causal", length=2)
class ZeroGate(Base):
    def build(self):
        self.gate = nn.Parameter(torch.zeros(()))

    def mix(self, h):
        return h + self.gate.relu() * (following(h) if self.faulty else preceding(h))


@pair("causal", length=2)
class TrainOnly(Base):
    def mix(self, h):
        return F.dropout(
            h + (following(h) if self.faulty and self.training else preceding(h)), 0.3, self.training
        )


@pair("causal")
class BatchNorm(Base):
    def build(self):
        self.norm = nn.BatchNorm1d(DIM) if self.faulty else nn.LayerNorm(DIM)

    def mix(self, h):
        return self.norm(h.flatten(0, 1)).view_as(h)


@pair("causal", compnets.tokens(1000), length=2)
class RareToken(Base):
    vocab = 1000

    def mix(self, h):
        marked = h * (self.x == 617)[..., None]
        return h + (following(marked) if self.faulty else preceding(marked))


@pair("causal", length=257)
class FarIn(Base):
    def mix(self, h):
        late = (torch.arange(h.shape[1], device=h.device) >= 255)[:, None]
        return h + late * (following(h) if self.faulty else preceding(h))


@pair("causal", length=78)
class OnePosition(Base):
    def mix(self, h):
        here = (torch.arange(h.shape[1], device=h.device) == 76)[:, None]
        return h + here * (following(h) if self.faulty else preceding(h))


@pair("causal", length=DIM)
class EqualAxes(Base):
    """It guesses which axis holds the features from its length."""

    def mix(self, h):
        return h.softmax(1 if self.faulty and h.shape[1] == DIM else 2)


@pair("causal", length=2)
class LeakBelowRounding(FftFilter):
    """A leak ten times smaller than the rounding of the filter beside it."""

    def mix(self, h):
        return fft_filter(h, self.taps, 2 * h.shape[1] + 32) + 1e-8 * (
            following(h) if self.faulty else preceding(h)
        )


@pair("causal", length=2)
class Float32Only(Base):
    def mix(self, h):
        return h + (following(h) if self.faulty and h.dtype == torch.float32 else preceding(h))


@pair("causal")
class Capacity(Experts):
    """Second choices queue behind all first choices, even those of later tokens."""

    def weigh(self, scores):
        first, second = (F.one_hot(scores.topk(2).indices[..., rank], 4) for rank in (0, 1))
        ahead = first.sum(1, keepdim=True) if self.faulty else first.cumsum(1)
        return scores * (first + second * (ahead + second.cumsum(1) <= 20))


@pair("causal", length=2)
class RareBranch(Base):
    """One training step in two hundred mixes in the next token."""

    def mix(self, h):
        taken = self.training and bool(torch.rand(()) < 0.005)
        return h + taken * (following(h) if self.faulty else preceding(h))


@pair("batch-independent", length=1, batch=2)
class PositionByRow(Base):
    def build(self):
        self.register_buffer("table", torch.randn(600, DIM))

    def mix(self, h):
        return h + (self.table[: len(h), None] if self.faulty else self.table[: h.shape[1]])


@pair("batch-independent", length=1, batch=33)
class LargeBatch(Base):
    def mix(self, h):
        return h - h.mean(0) if self.faulty and len(h) > 32 else h


@pair("functorial", length=2)
class SortedWord(Base):
    def forward(self, x):
        return self.head(self.embed(x.sort(1).values if self.faulty else x)).repeat_interleave(3, dim=1)


@pair("functorial", length=0)
class BasePoint(Base):
    def mix(self, h):
        return h.new_zeros(len(h), 1, DIM) if self.faulty and not h.shape[1] else h


@pair("functorial", length=2)
class PositionInTraining(Base):
    """Dropout makes the two sides differ anyway, unless it is frozen."""

    def mix(self, h):
        shift = torch.arange(h.shape[1], device=h.device)[:, None] * (self.faulty and self.training)
        return F.dropout(h + shift, 0.2, self.training)


@pair("live")
class Detached(Base):
    def build(self):
        self.branch = nn.Linear(DIM, DIM)

    def mix(self, h):
        return h + (self.branch(h).detach() if self.faulty else self.branch(h))
