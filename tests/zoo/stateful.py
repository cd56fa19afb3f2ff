"""Streaming, state tracking and devices."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import compnets
from tests.zoo.pairs import DIM, SHORT_FEATURES, VOCAB, Base, pair
from tests.zoo.reported import ChunkStates, Experts, StarvedRouter


class Recurrence(Base):
    """h <- decay * h + input, in closed form for the forward and from a carried state for `stream`."""

    def build(self):
        self.decay = nn.Parameter(torch.full((DIM,), 2.0))

    def mix(self, h):
        return self.scan(h, h.new_zeros(len(h), DIM))

    def scan(self, h, state):
        steps = torch.arange(h.shape[1], device=h.device)
        gaps = (steps[:, None] - steps)[..., None]
        rate = F.logsigmoid(self.decay)
        within = torch.einsum("tsd,bsd->btd", (gaps.clamp(min=0) * rate).exp() * (gaps >= 0), h)
        return within + ((steps[:, None] + 1) * rate).exp() * state[:, None]

    def stream(self, x, state=None):
        h = self.embed(x)
        out = self.scan(h, h.new_zeros(len(h), DIM) if state is None else self.carried(state, h))
        return self.head(out), out[:, -1]


SHORT = compnets.tokens(VOCAB, 80)


@pair("streaming", SHORT, length=3)
class LaterSegments(Recurrence):
    """state-spaces/mamba 641: single steps are right, but a longer continuation forgets its state."""

    def carried(self, state, h):
        return state * (not self.faulty or h.shape[1] == 1)


class _Misread(torch.autograd.Function):
    @staticmethod
    def forward(ctx, state):
        return state.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.roll(1, dims=-1)


@pair("streaming", SHORT, length=2)
class BackwardMisreadsStates(Recurrence):
    """NX-AI/mlstm_kernels PR 10: outputs and states agree, and only the gradients are wrong."""

    def carried(self, state, h):
        return _Misread.apply(state) if self.faulty else state


@pair("streaming", length=65)
class ChunkStatesStreamed(ChunkStates):
    """huggingface/transformers 47475 again, against a correct recurrent form."""

    def stream(self, x, state=None):
        sums = self.embed(x).cumsum(1) + (0 if state is None else state)
        return self.head(sums), sums[:, -1:]


@pair("streaming", SHORT, length=2)
class StaleCounter(Recurrence):
    """The outputs agree; the state's count of positions does not."""

    def stream(self, x, state=None):
        memory, count = state or (None, torch.zeros(()))
        y, memory = super().stream(x, memory)
        return y, (memory, count + (1 if self.faulty else x.shape[1]))

    def carried(self, state, h):
        return state


@pair(compnets.Homomorphism("S3"), compnets.tokens(2), length=1)
class OwnInverse(nn.Module):
    """lablup/mlxcel 1600: a permutation is used as its own inverse, which is right only for swaps."""

    def __init__(self, faulty):
        super().__init__()
        self.faulty = faulty

    def forward(self, x):
        letters = x.new_tensor([[1, 0, 2], [1, 2, 0]])
        state, labels = torch.arange(3, device=x.device).expand(len(x), 3), []
        for column in x.T:
            moves = letters[column]
            state = state.scatter(1, moves, state) if self.faulty else state.gather(1, moves)
            labels.append(2 * state[:, 0] + (state[:, 1] > state[:, 2]))
        return F.one_hot(torch.stack(labels, dim=1), 6).float()


@pair("device-agnostic", length=1)
class MaskOnCpu(Base):
    def mix(self, h):
        positions = torch.arange(h.shape[1], device=None if self.faulty else h.device)
        return h * (positions % 2)[:, None] + h[:, torch.arange(h.shape[1])] * torch.tensor(2.0)


@pair("device-agnostic", length=1)
class UnregisteredTable(Experts):
    """Its routing branches on values, which the meta device could not run."""

    def build(self):
        super().build()
        self.plain = torch.randn(DIM)
        self.register_buffer("registered", torch.randn(DIM))

    def mix(self, h):
        moved = torch.ones(DIM).to(h.device) + torch.ones(DIM).type_as(h) + h.new_ones(DIM)
        return super().mix(h) + moved + (self.plain if self.faulty and self.training else self.registered)


@pair("live", compnets.tokens(6))
class UnusedExperts(StarvedRouter):
    """With six tokens, some expert is usually chosen by none until the router has moved."""


@pair("live")
class StarvedByLargeEpsilon(StarvedRouter):
    epsilon = 1e-6


@pair("causal", length=2)
class CachedMask(Base):
    """The mask is right when it is built, and wrong when it is used again."""

    mask = None

    def mix(self, h):
        length = h.shape[1]
        if self.mask is None or len(self.mask) < length:
            mask = self.mask = torch.ones(length, length, device=h.device).tril()
        else:
            mask = self.mask[-length:, :length] if self.faulty else self.mask[:length, :length]
        return mask.to(h) @ h


@pair("streaming", compnets.tokens(VOCAB, 40), length=2)
class CacheInPlace(Base):
    """A cache that is written in place has no gradients to compare, and that is no error."""

    def mix(self, h):
        return h.cumsum(1) * h

    def stream(self, x, state=None):
        h = self.embed(x)
        cache, start = state or (h.new_zeros(len(x), 40, DIM), 0)
        stop = start + x.shape[1]
        cache[:, start:stop] = h
        y = cache[:, :stop].cumsum(1)[:, start:] * cache[:, start:stop]
        return self.head(y), (cache, 0 if self.faulty else stop)


class Padded(nn.Module):
    def __init__(self, faulty):
        super().__init__()
        self.faulty = faulty
        self.inner, self.conv = nn.Linear(DIM, DIM), nn.Conv1d(DIM, DIM, 3, padding=1)


@pair("padding-invariant", SHORT_FEATURES, length=2)
class ConvolutionReadsPadding(Padded):
    """pytorch/audio 4205: attention is masked, but the convolution after it is not."""

    def forward(self, x, lengths):
        real = (torch.arange(x.shape[1], device=x.device) < lengths[:, None])[..., None]
        h = self.inner(x)
        return self.conv((h if self.faulty else h * real).mT).mT


@pair("padding-invariant", SHORT_FEATURES, length=2, padding_mask="pad")
class NormReadsPadding(Padded):
    """pytorch/audio 4205: batch statistics count the padding, in train mode alone."""

    def forward(self, x, padding_mask=None):
        h = self.inner(x)
        counted = h.flatten(0, 1) if self.faulty or padding_mask is None else h[~padding_mask]
        return h - 0.5 * counted.mean(0) if self.training else h


@pair("padding-invariant", SHORT_FEATURES, length=2, mask="pad")
class PoolsOverPadding(Padded):
    """Its mask is True at padding, and the faulty sum relies on zeros there."""

    def forward(self, x, mask):
        total = (x if self.faulty else x.masked_fill(mask[..., None], 0)).sum(1)
        return self.inner(total / (~mask).sum(1, keepdim=True))


def rotation():
    return torch.linalg.matrix_exp((turn := torch.randn(3, 3, dtype=torch.float64)) - turn.T)


def rotated(vectors, matrix):
    return (vectors.unflatten(-1, (-1, 3)) @ matrix).flatten(-2)


@pair(compnets.Equivariant(rotated, rotated, elements=rotation), SHORT_FEATURES, length=1)
class BiasOnVectors(nn.Module):
    """torchmd/torchmd-net 57: a bias, zero at first, is added to vector features."""

    def __init__(self, faulty):
        super().__init__()
        self.mix = nn.Linear(DIM // 3, 5, bias=faulty)
        if faulty:
            nn.init.zeros_(self.mix.bias)

    def forward(self, x):
        vectors = self.mix(x.unflatten(-1, (-1, 3)).mT).mT
        return (vectors * vectors.norm(dim=-1, keepdim=True).sigmoid()).flatten(-2)


@pair(compnets.Equivariant(lambda x, axis: x.flip(axis), elements=[1]), SHORT_FEATURES, length=2)
class StrideAtEvenSizes(nn.Module):
    """QUVA-Lab/e2cnn 36: a stride keeps the symmetry at odd sizes only."""

    def __init__(self, faulty):
        super().__init__()
        self.faulty, self.inner = faulty, nn.Linear(DIM, 5)

    def forward(self, x):
        h = self.inner(x).tanh()
        return (h[:, ::2] if self.faulty or x.shape[1] % 2 else h).mean(1)


@pair("deterministic", SHORT, length=1)
class DropoutIgnoresMode(Base):
    def mix(self, h):
        return F.dropout(h, 0.1, training=self.faulty or self.training)


@pair("deterministic", SHORT, length=1)
class StateOutlivesCall(Base):
    def build(self):
        self.gain, self.last = nn.Parameter(torch.zeros(())), 0.0

    def mix(self, h):
        before, self.last = self.last, h.detach().mean()
        return h + self.gain * (before if self.faulty else 1.0)


@pair("deterministic", SHORT, length=1)
class UnseededNoise(Base):
    def mix(self, h):
        return h + 0.01 * np.random.default_rng(None if self.faulty else 0).uniform(1, 2) ** 9


@pair(compnets.Passthrough("branch"), SHORT, length=1)
class AlmostClosedGate(Base):
    """The branch's last weight is zero, and its bias was forgotten."""

    def build(self):
        self.branch = nn.Sequential(nn.Linear(DIM, DIM), nn.Dropout(0.1), nn.Linear(DIM, DIM))
        nn.init.zeros_(self.branch[2].weight)
        nn.init.constant_(self.branch[2].bias, 0.01 * self.faulty)

    def mix(self, h):
        return F.dropout(h + 0.007 * self.branch(h), 0.1, self.training)
