"""The paper's loop decoders, at its sizes and with PyTorch's default initial weights.

Each maps `Words` to [words, 64, dim] points. Unlike the built-in decoders they follow the paper where that
costs a guarantee: their steps are not bounded, their output is resampled, and on the torus a word is sorted.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from compnets.models import TransportAttention
from compnets.models.loops import backwards
from compnets.models.positions import sinusoids
from falsifiers._loop_targets import OUTPUT_POINTS, POINTS, Targets, Word, embed, on_wedge, resampled

_WIDTH, _HEADS, _LAYERS = 128, 4, 3
_CELL_UNITS, _SMOOTHNESS = 64, 0.05  # Appendix B
# Appendix B's MLPs reach Table 1's sizes only with inputs this wide, so time is given as that many waves.
_GENERATOR_WAVES, _CELL_WAVES = 266, 80
_FEED_FORWARD, _COVER_UNITS = 478, 391  # which give Table 1's 585K and 205K
_MOST_CYCLES = 8  # of a wave, along a loop
_FRAMES = 5  # at which a homotopy's smoothness is measured


class Words(nn.Module):
    """A batch of words of any lengths, with all that the decoders need to know of them."""

    tokens: Tensor  # [words, T], padded with 0
    real: Tensor  # [words, T]
    counts: Tensor  # [words, T, 2]: the signed number of each generator so far
    ends: Tensor  # [words, 2]: the angles at which the word's loop ends
    resampling: Tensor  # [words, 64, T * 32]

    def __init__(self, space: str, words: Sequence[Word]) -> None:
        super().__init__()
        longest = max(map(len, words))
        tokens = torch.tensor([word + (0,) * (longest - len(word)) for word in words])
        real = torch.arange(longest) < torch.tensor([[len(word)] for word in words])
        forwards, inverses = (nn.functional.one_hot(tokens, 4) * real[..., None]).cumsum(1).chunk(2, dim=-1)
        matrices = [
            resampled(torch.eye(len(word) * POINTS, longest * POINTS), OUTPUT_POINTS) for word in words
        ]
        for name, value in (
            ("tokens", tokens),
            ("real", real),
            ("counts", (forwards - inverses).float()),
            ("ends", torch.stack([Targets(space).lift(word, 1)[-1] for word in words])),
            ("resampling", torch.stack(matrices)),
        ):
            self.register_buffer(name, value, persistent=False)


def _walk(ends: Tensor, steps: Tensor) -> Tensor:
    """The winding constraint: the N + 1 places that [..., N, F] steps reach, shifted to end at `ends`."""
    steps = steps - steps.mean(-2, keepdim=True) + ends.unsqueeze(-2) / steps.shape[-2]
    return nn.functional.pad(steps.cumsum(-2), (0, 0, 1, 0))


def _waves(times: Tensor, count: int) -> Tensor:
    phases = times[..., None] * torch.linspace(0, math.tau * _MOST_CYCLES, count + 1, device=times.device)[1:]
    return torch.cat([phases.sin(), phases.cos()], dim=-1)


def _mlp(inputs: int, units: int, outputs: int) -> nn.Module:
    layers = [nn.Linear(inputs, units), nn.ReLU(), nn.Linear(units, units), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(units, outputs))


def _dim(space: str) -> int:
    return 4 if space == "klein" else 3


class ByLetter(nn.Module):
    """A decoder that makes 32 points for each letter, and resamples them to 64 in all."""

    def forward(self, words: Words) -> Tensor:
        return words.resampling @ self.segments(words).flatten(1, 2)

    def segments(self, words: Words) -> Tensor:
        """[words, T, 32, dim]."""
        raise NotImplementedError


class Transport(ByLetter):
    """Construction 3.2: an MLP of time draws each generator's loop, and a word joins those loops.

    On the torus the paper's decoder first sorts the word (Proposition J.1, Table 10), unless `in_order`.
    """

    times: Tensor

    def __init__(self, space: str, *, in_order: bool = False) -> None:
        super().__init__()
        self.space, self._sorts = space, space == "torus" and not in_order
        angles = 1 if space == "wedge" else 2
        self.register_buffer(
            "times", _waves(torch.arange(POINTS) / POINTS, _GENERATOR_WAVES), persistent=False
        )
        self.generators = nn.ModuleList(_mlp(2 * _GENERATOR_WAVES, _WIDTH, angles) for _ in "ab")

    def segments(self, words: Words) -> Tensor:
        return self._joined(self._paths(), words)

    def _paths(self) -> Tensor:
        """[2, 33, angles]."""
        steps = torch.stack([generator(self.times) for generator in self.generators])
        turns = torch.ones_like(steps[:, 0]) if self.space == "wedge" else torch.eye(2, device=steps.device)
        return _walk(math.tau * turns, steps)

    def _joined(self, paths: Tensor, words: Words) -> Tensor:
        if self.space == "wedge":
            loops = on_wedge(paths[:, :-1, 0], torch.arange(2, device=paths.device)[:, None] == 1)
        else:
            loops = embed(self.space, paths[:, :-1])
        if self.space == "klein":
            loops = torch.cat([loops, backwards(loops)])
        tokens = words.tokens
        if self._sorts:  # the b's come after as many a's as the word has
            tokens = (torch.arange(tokens.shape[1], device=tokens.device) >= words.counts[:, -1, :1]).long()
        return _looked_up(loops, tokens)


def _looked_up(loops: Tensor, tokens: Tensor) -> Tensor:
    return torch.unflatten(nn.functional.embedding(tokens, loops.flatten(1)), -1, loops.shape[1:])


class Homotopy(Transport):
    """Transport, with a homotopy H between the two sides of the relation, trained with the generators.

    The paper does not say how H reaches the output. On the Klein bottle, each `ba` in a word is drawn as a
    frame of H, and which frame is learned. On the torus the word is sorted, so H has only its own loss.
    """

    inner_times: Tensor

    def __init__(self, space: str) -> None:
        super().__init__(space)
        self.register_buffer("inner_times", torch.arange(2 * POINTS) / (2 * POINTS), persistent=False)
        self.cell, self.frame = _mlp(4 * _CELL_WAVES, _CELL_UNITS, 2), nn.Parameter(torch.zeros(1))

    def segments(self, words: Words) -> Tensor:
        paths = self._paths()
        segments = self._joined(paths, words)
        if self.space != "klein":
            return segments
        halves = self.frames(self.frame.sigmoid(), paths).view(2, POINTS, -1)
        found = (words.tokens[:, :-1] == 1) & (words.tokens[:, 1:] == 0) & words.real[:, 1:]
        for half, shift in zip(halves, ((0, 1), (1, 0)), strict=True):
            segments = torch.where(nn.functional.pad(found, shift)[..., None, None], half, segments)
        return segments

    def frames(self, places: Tensor, paths: Tensor | None = None) -> Tensor:
        """[places, 64, dim]: H from `ba` at 0 to `Ab` on the Klein bottle, or to `ab` on the torus, at 1."""
        a, b = self._paths() if paths is None else paths
        after_b, before_b = a, a
        if self.space == "klein":  # going round b reverses a
            after_b, before_b = torch.cat([-a[:, :1], a[:, 1:]], dim=1), a.flip(0) - a[-1]
        first = torch.cat([b[:-1], b[-1] + after_b[:-1]])
        last = torch.cat([before_b[:-1], before_b[-1] + b[:-1]])
        s, t = places[:, None, None], self.inner_times
        inputs = torch.broadcast_tensors(
            _waves(places / _MOST_CYCLES, _CELL_WAVES)[:, None], _waves(t, _CELL_WAVES)
        )
        bend = 4 * s * (1 - s) * torch.sin(math.pi * t)[:, None] * self.cell(torch.cat(inputs, dim=-1))
        return embed(self.space, torch.lerp(first, last, s) + bend)

    def penalty(self) -> Tensor | float:
        """Appendix B adds it on the torus."""
        if self.space != "torus":
            return 0.0
        frames = self.frames(torch.linspace(0, 1, _FRAMES, device=self.frame.device))
        return _SMOOTHNESS * frames.diff(dim=0).square().mean()


class FreeTransport(ByLetter):
    """Ours: it joins one segment a letter, but its points are as free as its rivals' are on the wedge."""

    def __init__(self, space: str) -> None:
        super().__init__()
        self.points = nn.Sequential(nn.Embedding(2, _WIDTH), _mlp(_WIDTH, _WIDTH, POINTS * _dim(space)))

    def segments(self, words: Words) -> Tensor:
        return _looked_up(
            self.points(torch.arange(2, device=words.tokens.device)).view(2, POINTS, -1), words.tokens
        )


class Sequential(ByLetter):
    """A GRU reads the word from left to right, and each state gives that letter's points."""

    def __init__(self, space: str) -> None:
        super().__init__()
        self.letters, self.gru = nn.Embedding(4, _WIDTH), nn.GRU(_WIDTH, _WIDTH, batch_first=True)
        self.head = nn.Linear(_WIDTH, POINTS * _dim(space))

    def segments(self, words: Words) -> Tensor:
        return torch.unflatten(self.head(self.gru(self.letters(words.tokens))[0]), -1, (POINTS, -1))


class _Encoder(nn.Module):
    """Three transformer layers over the letters. With `transported`, a position is the letter counts."""

    def __init__(self, *, transported: bool = False) -> None:
        super().__init__()
        self.letters, self._transported = nn.Embedding(4, _WIDTH), transported
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(_WIDTH, _HEADS, _FEED_FORWARD, dropout=0.0, batch_first=True)
            for _ in range(_LAYERS)
        )
        for block in self.blocks if transported else ():
            block.add_module("self_attn", TransportAttention(_WIDTH, _HEADS, 2))

    def forward(self, words: Words) -> Tensor:
        hidden: Tensor = self.letters(words.tokens)
        if not self._transported:
            hidden = hidden + sinusoids(hidden)
        blocks: Any = self.blocks
        for block in blocks:
            if self._transported:
                hidden = block.norm1(hidden + block.self_attn(hidden, words.counts, words.real))
                hidden = block.norm2(hidden + block.linear2(block.linear1(hidden).relu()))
            else:
                hidden = block(hidden, src_key_padding_mask=~words.real)
        return hidden


class Transformer(nn.Module):
    """The mean of the letters' states gives all 64 points: freely on the wedge, and else with the winding."""

    def __init__(self, space: str, *, transported: bool = False) -> None:
        super().__init__()
        self.space, self.encoder = space, _Encoder(transported=transported)
        self.head = nn.Linear(_WIDTH, OUTPUT_POINTS * (3 if space == "wedge" else 2))

    def forward(self, words: Words) -> Tensor:
        real = words.real[..., None]
        made = torch.unflatten(
            self.head((self.encoder(words) * real).sum(1) / real.sum(1)), -1, (OUTPUT_POINTS, -1)
        )
        return made if self.space == "wedge" else embed(self.space, _walk(words.ends, made)[:, :-1])


class TransformerByLetter(ByLetter):
    """Ours: the same encoder, where each letter's state gives that letter's points."""

    def __init__(self, space: str) -> None:
        super().__init__()
        self.encoder, self.head = _Encoder(), nn.Linear(_WIDTH, POINTS * _dim(space))

    def segments(self, words: Words) -> Tensor:
        return torch.unflatten(self.head(self.encoder(words)), -1, (POINTS, -1))


class Cover(nn.Module):
    """An MLP of the two winding numbers shapes one path. Even on the Klein bottle it sees no more (§5.3)."""

    def __init__(self, space: str) -> None:
        super().__init__()
        self.space, self.mlp = space, _mlp(2, _COVER_UNITS, 2 * OUTPUT_POINTS)

    def forward(self, words: Words) -> Tensor:
        windings = words.counts[:, -1]
        steps = torch.unflatten(self.mlp(windings), -1, (OUTPUT_POINTS, 2))
        return embed(self.space, _walk(math.tau * windings, steps)[:, :-1])


DECODERS: dict[str, Callable[[str], nn.Module]] = {
    "transformer": Transformer,
    "transport attention": partial(Transformer, transported=True),
    "cover": Cover,
    "GRU": Sequential,
    "transport": Transport,
    "homotopy": Homotopy,
    "transport, in order": partial(Transport, in_order=True),
    "transport, free points": FreeTransport,
    "transformer, by letter": TransformerByLetter,
}
