"""Public bug reports."""

import torch
from torch import nn
from torch.nn import functional as F

import compnets
from tests.zoo.pairs import DIM, FEATURES, Base, blocks, fft_filter, pair, preceding, running_mean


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
