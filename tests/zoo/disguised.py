"""Sound models that look guilty; each fault is a plain one beside the disguise."""

import math

import numpy as np
import torch
from torch import nn

import compnets
from tests.zoo.pairs import (
    DIM,
    VOCAB,
    Base,
    fft_filter,
    following,
    pair,
    preceding,
)
from tests.zoo.reported import (
    Experts,
    FftFilter,
)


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
