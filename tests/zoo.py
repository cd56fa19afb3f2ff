"""Faulty models, each beside a correct twin.

`PAIRS` has one entry for each public bug report that the laws cover, then faults that a careless search
would miss and sound models that a careless judge would accuse. Each class takes `faulty`.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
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

    def subject(self, faulty):
        name = f"{self.model.__name__}-{'faulty' if faulty else 'twin'}"
        return compnets.Subject(partial(self.model, faulty), self.inputs, name=name)


PAIRS = {}


def pair(law, inputs=TOKENS, length=None, batch=None):
    def register(model):
        PAIRS[model.__name__] = Pair(law, model, inputs, length, batch)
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


# Public bug reports


@pair("causal", length=2)
class DroppedMask(Base):
    """huggingface/transformers 48748: without padding, one back end gets no causal mask."""

    def build(self):
        self.qkv = nn.Linear(DIM, 3 * DIM)

    def mix(self, h):
        q, k, v = self.qkv(h).chunk(3, dim=-1)
        unpadded = bool((self.x != 0).all())
        return h + F.scaled_dot_product_attention(q, k, v, is_causal=not (self.faulty and unpadded))


@pair("causal", length=65)
class ChunkStates(Base):
    """huggingface/transformers 47475: the states of chunks are summed over the wrong axis."""

    def mix(self, h):
        chunks = blocks(h, 64)
        earlier = h.new_ones(chunks.shape[1], chunks.shape[1]).tril(-1)
        carried = torch.einsum("ji,bjd->bid" if self.faulty else "ij,bjd->bid", earlier, chunks.sum(2))
        return (chunks.cumsum(2) + carried[:, :, None]).flatten(1, 2)[:, : h.shape[1]]


@pair("causal", length=2)
class BlockMeans(Base):
    """karpathy/nanochat 844: each token sees the mean of its own block."""

    def mix(self, h):
        means = blocks(h, 16).mean(2)
        return h + (means if self.faulty else preceding(means)).repeat_interleave(16, 1)[:, : h.shape[1]]


@pair("causal", length=2)
class FftFilter(Base):
    """karpathy/nanochat 844: an unpadded FFT wraps round. The twin casts to float32 inside."""

    def build(self):
        self.taps = nn.Parameter(torch.randn(32, DIM) / 6)

    def mix(self, h):
        return fft_filter(h, self.taps[: h.shape[1]], h.shape[1] * (1 if self.faulty else 2))


class Experts(Base):
    dropout = 0.0

    def build(self):
        self.router = nn.Linear(DIM, 4)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(DIM, DIM), nn.Dropout(self.dropout), nn.Tanh()) for _ in range(4)
        )

    def mix(self, h):
        weights = self.weigh(self.router(h).softmax(-1))
        out = torch.zeros_like(h)
        for index, expert in enumerate(self.experts):
            chosen = weights[..., index] > 0
            out[chosen] += weights[..., index][chosen][:, None] * expert(h[chosen])
        return h + out

    def weigh(self, scores):
        return scores * (scores == scores.amax(-1, keepdim=True))


@pair("causal", length=2)
class ExpertChoice(Experts):
    """piotrpiekos/MoSA 3: each expert picks its best tokens from the whole sequence."""

    def weigh(self, scores):
        if not self.faulty:
            return super().weigh(scores)
        best = scores.topk(max(1, scores.shape[1] // 4), dim=1).indices
        return scores * torch.zeros_like(scores).scatter(1, best, 1.0)


@pair("causal", FEATURES, length=2)
class NormOverTime(nn.Module):
    """espnet/espnet 5900: a causal convolution, then statistics of the whole sequence."""

    def __init__(self, faulty):
        super().__init__()
        self.faulty, self.conv = faulty, nn.Conv1d(DIM, DIM, 3)

    def forward(self, x):
        h = self.conv(F.pad(x.mT, (2, 0))).mT
        return h - (h.mean((1, 2), keepdim=True) if self.faulty else running_mean(h.mean(2, keepdim=True)))


@pair("causal", FEATURES, length=2)
class StridedConv(nn.Module):
    """lucidrains/magvit2-pytorch PR 27: padding on both sides where it belongs on the left."""

    def __init__(self, faulty):
        super().__init__()
        self.padding, self.conv = (1, 1) if faulty else (2, 0), nn.Conv1d(DIM, DIM, 3, stride=2)

    def forward(self, x):
        return self.conv(F.pad(x.mT, self.padding)).mT


@pair("batch-independent", compnets.features(3), length=1, batch=3)
class CrossProduct(nn.Module):
    """ShichenLiu/SoftRas 62: with no axis given, the first of length 3 is taken."""

    def __init__(self, faulty):
        super().__init__()
        self.faulty, self.turn = faulty, nn.Linear(3, 3)

    def forward(self, x):
        return torch.linalg.cross(x, self.turn(x), dim=0 if self.faulty and len(x) == 3 else -1)


@pair("live")
class StarvedRouter(Experts):
    """jingyaogong/minimind 858: the one chosen weight is renormalised to 1."""

    epsilon = 1e-9

    def weigh(self, scores):
        top = super().weigh(scores)
        return top / (top.sum(-1, keepdim=True) + self.epsilon) if self.faulty else top


@pair("live")
class ZeroFactors(Base):
    """yz93/LAVT-RIS 15: one zero factor is healthy, and two are dead."""

    def build(self):
        self.first, self.second = nn.Linear(DIM, DIM, bias=False), nn.Linear(DIM, DIM, bias=False)
        for layer in (self.first, self.second) if self.faulty else (self.second,):
            nn.init.zeros_(layer.weight)

    def mix(self, h):
        return h + h * self.second(self.first(h)).tanh()


# Faults that hide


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


# Sound models that look guilty; each fault is a plain one beside the disguise


@pair("causal", length=2)
class DropoutInExperts(Experts):
    """Later tokens change how many random numbers each expert draws."""

    dropout = 0.3

    def mix(self, h):
        return super().mix(h) + self.faulty * following(h)


@pair("causal", length=2)
class NumpyFilter(Base):
    """Its float32 arithmetic is out of torch's reach."""

    def mix(self, h):
        size = 2 * h.shape[1]
        spectrum = np.fft.rfft(h.detach().numpy().astype(np.float32), size, axis=1)
        taps = np.fft.rfft(0.9 ** np.arange(h.shape[1], dtype=np.float32), size)[:, None]
        filtered = np.fft.irfft(spectrum * taps, size, axis=1)[:, : h.shape[1]]
        return torch.from_numpy(filtered).to(h.dtype) + self.faulty * 1e-4 * following(h)


@pair("causal", compnets.tokens(VOCAB, 32), length=2)
class StoredTransform(Base):
    """Its DFT matrix was rounded to float32 when it was built, so float64 does not remove the error."""

    def build(self):
        self.register_buffer("dft", torch.fft.fft(torch.eye(64)))
        self.taps = nn.Parameter(torch.randn(32, DIM) / 6)

    def mix(self, h):
        dft = self.dft[:, : h.shape[1]]
        spectrum = (dft @ (h + 0j)) * (self.dft[:, :32] @ (self.taps + 0j))
        return (dft.mH @ spectrum).real / 64 + self.faulty * 1e-3 * following(h)


@pair("causal", length=2)
class MaskedLogits(FftFilter):
    def forward(self, x):
        h = self.embed(x)
        logits = self.head(fft_filter(h, self.taps, 2 * h.shape[1] + 32) + self.faulty * 1e-5 * following(h))
        return logits + logits.new_tensor([-math.inf, -1e9, 0, 0, 0, 0, 0])


@pair("causal", length=2)
class RootOfWeight(Base):
    """NaN as soon as a perturbation makes a weight negative."""

    def build(self):
        self.variance = nn.Parameter(torch.full((DIM,), 0.01))
        self.gate = nn.Parameter(torch.zeros(DIM))

    def mix(self, h):
        return h * self.variance.sqrt() + self.gate * (following(h) if self.faulty else preceding(h))


@pair("causal", length=2)
class Memory(Base):
    """It keeps state between calls, in an attribute and in a buffer."""

    def build(self):
        self.memory = 0.0
        self.register_buffer("calls", torch.zeros(()))

    def mix(self, h):
        out = h + self.memory + self.calls + self.faulty * following(h)
        self.memory = h.detach().mean()
        self.calls += 1
        return out


@pair("batch-independent", compnets.tokens(VOCAB, 160), length=1, batch=2)
class Chaos(Base):
    """Its recurrence blows rounding up to the size of the output."""

    def build(self):
        self.rnn = nn.RNN(DIM, 48, batch_first=True)
        nn.init.normal_(self.rnn.weight_hh_l0, std=1.0)

    def mix(self, h):
        return self.rnn(h + self.faulty * 1e-3 * h.mean(0))[0][..., :DIM]


@pair("batch-independent", length=1, batch=2)
class NoiseInEval(Base):
    def mix(self, h):
        return h + torch.randn_like(h) + self.faulty * 0.01 * h.mean(0)


@pair("batch-independent", length=1, batch=2)
class HalfPrecision(Base):
    def build(self):
        self.layer = nn.Linear(DIM, DIM)
        self.bfloat16()

    def mix(self, h):
        return self.layer(h).float().softmax(-1).bfloat16() + self.faulty * 1e-4 * h.mean(0)


@pair("live")
class ChainOfZeros(Base):
    """Each zero layer wakes the one before it, a step later; a scale of 1e-6 must grow first."""

    def build(self):
        self.layers = nn.ModuleList(nn.Linear(DIM, DIM) for _ in range(3))
        for layer in self.layers:
            nn.init.zeros_(layer.weight)
        self.scale = nn.Parameter(torch.full((DIM,), 1e-6))
        self.gate = nn.Parameter(torch.zeros(()))

    def mix(self, h):
        branch = self.layers[2](self.layers[1](self.layers[0](h)))
        return h + self.scale * branch * (self.gate.relu() if self.faulty else self.gate.clamp(min=0))


@pair("live")
class LongInputsOnly(Base):
    def build(self):
        self.carry = nn.Linear(DIM, DIM)

    def mix(self, h):
        return h + self.carry(h) if h.shape[1] > 256 and not self.faulty else h


# Streaming, state tracking and devices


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


@pair("padding-invariant", SHORT_FEATURES, length=2)
class NormReadsPadding(Padded):
    """pytorch/audio 4205: batch statistics count the padding, in train mode alone."""

    def forward(self, x, padding_mask=None):
        h = self.inner(x)
        counted = h.flatten(0, 1) if self.faulty or padding_mask is None else h[~padding_mask]
        return h - 0.5 * counted.mean(0) if self.training else h


@pair("padding-invariant", SHORT_FEATURES, length=2)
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
