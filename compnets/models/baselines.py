"""Baseline state trackers. Each maps [B, T] tokens to [B, T, classes] logits."""

import math
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from compnets.models.positions import sinusoids
from compnets.models.trackers import SHARPNESS

_GRU_INPUTS = 32
_GRU_PIECE = 1024  # tokens at once, so that memory does not grow with the length
_STEP_LOGITS = (-5.0, -2.0)  # step sizes start between about 0.007 and 0.13, as is usual for these layers


class PrototypeReadout(nn.Module):
    """The projected tracker's readout: the cosine with one learned prototype a label."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.prototypes = nn.Parameter(torch.randn(classes, width) / math.sqrt(width))

    def forward(self, hidden: Tensor) -> Tensor:
        states, prototypes = (functional.normalize(each, dim=-1) for each in (hidden, self.prototypes))
        return SHARPNESS * states @ prototypes.T  # [B, T, classes]


def _readout(width: int, classes: int, prototype: bool) -> nn.Module:
    return PrototypeReadout(width, classes) if prototype else nn.Linear(width, classes)


class _Streaming(nn.Module):
    def forward(self, tokens: Tensor) -> Tensor:
        return self.stream(tokens)[0]

    def stream(self, tokens: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        raise NotImplementedError


class Bag(_Streaming):
    """An MLP on the letter counts so far. It cannot see order."""

    def __init__(self, vocab: int, classes: int, *, prototype: bool = False, width: int = 128) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocab, width)
        self.head = nn.Sequential(
            nn.Linear(width, width),
            nn.GELU(),
            nn.Linear(width, width),
            nn.GELU(),
            _readout(width, classes, prototype),
        )

    def stream(self, tokens: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        sums = self.embed(tokens).cumsum(1)  # [B, T, width]
        if state is not None:
            sums = sums + state[:, None]
        return self.head(sums), sums[:, -1]

    def final_state(self, tokens: Tensor, state: Tensor | None = None) -> Tensor:
        counts = tokens.new_zeros(len(tokens), self.embed.num_embeddings)
        sums = (
            counts.scatter_add(1, tokens, torch.ones_like(tokens)).to(self.embed.weight) @ self.embed.weight
        )
        return sums if state is None else sums + state


class Gru(_Streaming):
    def __init__(self, vocab: int, classes: int, *, prototype: bool = False, width: int = 128) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocab, _GRU_INPUTS)
        self.gru = nn.GRU(_GRU_INPUTS, width, batch_first=True)
        self.head = _readout(width, classes, prototype)

    def stream(self, tokens: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        hidden, last = self.gru(self.embed(tokens), state)
        return self.head(hidden), last

    @torch.no_grad()
    def final_state(self, tokens: Tensor, state: Tensor | None = None) -> Tensor:
        """The state that `stream` ends in. A token's share of the gates is looked up, and no output kept."""
        if tokens.device.type != "cpu":  # a card's fused kernel beats any loop of ours
            for piece in tokens.split(_GRU_PIECE, dim=1):
                state = self.gru(self.embed(piece), state)[1]
            assert state is not None
            return state
        width = self.gru.hidden_size
        weight_in, weight_back, bias_in, bias = self.gru.parameters()
        by_token = functional.linear(self.embed.weight, weight_in, bias_in)  # [vocab, reset | update | new]
        gates = torch.cat([by_token[:, : 2 * width], torch.zeros_like(by_token[:, :width])], dim=1) + bias
        news, weight = by_token[:, 2 * width :].contiguous(), weight_back.T.contiguous()
        hidden = weight.new_zeros(len(tokens), width) if state is None else state[0]
        for column in tokens.T.contiguous():
            reset, update, new = gates.index_select(0, column).addmm_(hidden, weight).chunk(3, dim=1)
            new = news.index_select(0, column).addcmul_(reset.sigmoid(), new).tanh_()
            hidden = new.lerp_(hidden, update.sigmoid())
        return hidden[None]


class _SelectiveLayer(nn.Module):
    """A diagonal state-space layer whose step size, input and output maps depend on the token."""

    def __init__(self, width: int, modes: int = 16, taps: int = 4, expand: int = 2) -> None:
        super().__init__()
        inner = expand * width
        self.norm = nn.LayerNorm(width)
        self.expand = nn.Linear(width, 2 * inner)
        self.conv = nn.Conv1d(inner, inner, taps, groups=inner)
        self.select = nn.Linear(inner, 2 * modes)
        self.step = nn.Linear(inner, inner)
        nn.init.uniform_(self.step.bias, *_STEP_LOGITS)
        self.log_decay = nn.Parameter(torch.arange(1.0, modes + 1).log().repeat(inner, 1))
        self.project = nn.Linear(inner, width)

    def forward(self, x: Tensor, state: tuple[Tensor, Tensor] | None) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        u, gate = self.expand(self.norm(x)).chunk(2, dim=-1)  # [B, T, inner]
        blank = (
            u.new_zeros(len(u), self.conv.kernel_size[0] - 1, u.shape[2]),
            u.new_zeros(len(u), *self.log_decay.shape),
        )
        recent, memory = state or blank  # [B, taps - 1, inner], [B, inner, modes]
        window = torch.cat([recent, u], dim=1)
        u = functional.silu(self.conv(window.mT).mT)
        write, read = self.select(u).chunk(2, dim=-1)  # [B, T, modes]
        steps, rates, outputs = functional.softplus(self.step(u)), -self.log_decay.exp(), []
        for step, value, b, c in zip(
            *(part.unbind(1) for part in (steps, steps * u, write, read)), strict=True
        ):
            memory = torch.addcmul((step[..., None] * rates).exp() * memory, value[..., None], b[:, None])
            outputs.append((memory * c[:, None]).sum(-1))
        y = (torch.stack(outputs, dim=1) + u) * functional.silu(gate)
        return x + self.project(y), (window[:, x.shape[1] :], memory)


class SelectiveSsm(_Streaming):
    def __init__(
        self, vocab: int, classes: int, *, prototype: bool = False, width: int = 64, layers: int = 2
    ) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocab, width)
        self.layers = nn.ModuleList(_SelectiveLayer(width) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), _readout(width, classes, prototype))

    def stream(self, tokens: Tensor, state: list[Any] | None = None) -> tuple[Tensor, list[Any]]:
        hidden, states = self.embed(tokens), []
        for layer, before in zip(self.layers, state or [None] * len(self.layers), strict=True):
            hidden, after = layer(hidden, before)
            states.append(after)
        return self.head(hidden), states


class HouseholderRnn(_Streaming):
    """A linear RNN in which each token applies a product of factors I - beta k k^T, with beta in (0, 2)."""

    def __init__(
        self,
        vocab: int,
        classes: int,
        *,
        prototype: bool = False,
        heads: int = 8,
        size: int = 8,
        factors: int = 4,
    ) -> None:
        super().__init__()
        self.keys = nn.Parameter(torch.randn(factors, vocab, heads, size) / math.sqrt(size))
        self.betas = nn.Parameter(torch.full((factors, vocab, heads, 1, 1), 2.0))
        self.first = nn.Parameter(torch.randn(heads, size) / math.sqrt(size))
        width = heads * size
        self.head = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), _readout(2 * width, classes, prototype)
        )

    def stream(self, tokens: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        keys = functional.normalize(self.keys, dim=-1)
        eye = torch.eye(keys.shape[-1], device=keys.device, dtype=keys.dtype)
        factors = eye - 2 * self.betas.sigmoid() * keys[..., None] * keys[..., None, :]
        matrices = reduce(torch.matmul, factors.unbind())  # [vocab, heads, size, size]
        if state is None:
            state = self.first.expand(len(tokens), -1, -1)  # [B, heads, size]
        states = []
        for column in tokens.unbind(1):
            # A step only shrinks the state. Rescaling keeps its direction, and stops underflow.
            state = functional.normalize(
                (matrices.index_select(0, column) * state[:, :, None]).sum(-1), dim=-1
            )
            states.append(state)
        return self.head(torch.stack(states, dim=1).flatten(2)), state


class CausalTransformer(nn.Module):
    def __init__(
        self, vocab: int, classes: int, *, prototype: bool = False, width: int = 64, layers: int = 3
    ) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocab, width)
        self.blocks = nn.ModuleList(_Block(width) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), _readout(width, classes, prototype))

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.embed(tokens)
        hidden = hidden + sinusoids(hidden)
        for block in self.blocks:
            hidden = block(hidden)
        logits: Tensor = self.head(hidden)
        return logits


class _Block(nn.Module):
    def __init__(self, width: int, heads: int = 4) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        joined = self.qkv(x).unflatten(-1, (3, self.heads, -1))  # [B, T, 3, heads, size]
        query, key, value = joined.permute(2, 0, 3, 1, 4)  # each [B, heads, T, size]
        read = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(read.transpose(1, 2).flatten(2))  # [B, T, width]
        return torch.add(x, self.mlp(x))
