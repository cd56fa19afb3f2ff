"""The decoders that the compiled one is compared with. All map [B, T] tokens to [B, T * points, dim]."""

from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Literal

import torch
from torch import Tensor, nn

from compnets._support.errors import CompnetsError
from compnets.models.loops import MODES, LoopDecoder, Words, backwards, cosine_modes
from compnets.models.positions import sinusoids
from compnets.models.transport_attention import TransportAttention
from compnets.spaces.covered import Covered, KleinBottle
from compnets.spaces.space import Space, walk
from compnets.spaces.specs import Spec

# none: free points. word: one path to the word's end in the cover. letter: a based loop for each letter.
Winding = Literal["none", "word", "letter"]

_HEADS, _LAYERS = 4, 2
_QUIET = 0.1  # scales a wiggle, so that a decoder starts near the plain loops as the compiled one does


class Mixing(Words):
    """A sequence model gives each letter a state, and a linear head turns that into the letter's points."""

    def __init__(self, spec: Spec, mixer: Callable[[int, int], nn.Module], winding: Winding, width: int = 64):
        super().__init__(spec)
        self._winding = winding
        if winding == "word":
            _covered(self._space)
        self.letters = nn.Embedding(2 * len(self.generators), width)
        self.mixer = mixer(width, len(self.generators))
        self._outputs = self.dim if winding == "none" else self._space.freedom
        self.head = nn.Linear(width, self.points_per_letter * self._outputs)
        if winding != "none":
            for parameter in self.head.parameters():
                parameter.data *= _QUIET

    def forward(self, tokens: Tensor) -> Tensor:
        if not tokens.shape[1]:
            return self.head.bias.new_zeros(len(tokens), 0, self.dim)
        hidden = self.mixer(self.letters(tokens), tokens)  # [B, T, width]
        made: Tensor = self.head(hidden).unflatten(-1, (-1, self._outputs))  # [B, T, points, outputs]
        if self._winding == "word":
            return _to_the_end(_covered(self._space), tokens, made.flatten(1, 2))
        if self._winding == "letter":
            loops = self._space.loops(tokens % len(self.generators), made)
            made = torch.where((tokens < len(self.generators))[..., None, None], loops, backwards(loops))
        return made.flatten(1, 2)


class _Attention(nn.Module):
    """With `masked`, a letter attends to itself alone and has no position, so no segment sees another."""

    def __init__(self, width: int, generators: int, *, masked: bool = False) -> None:
        super().__init__()
        self._masked = masked
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, _HEADS, 2 * width, dropout=0.0, batch_first=True)
            for _ in range(_LAYERS)
        )

    def forward(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        mask = None  # [T, T], True where attention is forbidden
        if self._masked:
            mask = ~torch.eye(tokens.shape[1], dtype=torch.bool, device=tokens.device)
        else:
            hidden = hidden + sinusoids(hidden)
        for block in self.blocks:
            hidden = block(hidden, mask)
        return hidden


class _Transported(nn.Module):
    def __init__(self, width: int, generators: int) -> None:
        super().__init__()
        self._generators = generators
        self.attention = nn.ModuleList(TransportAttention(width, _HEADS, generators) for _ in range(_LAYERS))
        self.mlps = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))
            for _ in range(_LAYERS)
        )

    def forward(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        forwards, inverses = nn.functional.one_hot(tokens, 2 * self._generators).cumsum(1).chunk(2, dim=-1)
        for attention, mlp in zip(self.attention, self.mlps, strict=True):
            hidden = nn.functional.layer_norm(
                hidden + attention(hidden, forwards - inverses), hidden.shape[2:]
            )
            hidden = nn.functional.layer_norm(hidden + mlp(hidden), hidden.shape[2:])
        return hidden


class _Recurrent(nn.Module):
    def __init__(self, width: int, generators: int) -> None:
        super().__init__()
        self.gru = nn.GRU(width, width, batch_first=True)

    def forward(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        states: Tensor = self.gru(hidden)[0]
        return states


class Cover(Words):
    """An MLP of the word's class shapes one path to its end in the cover."""

    def __init__(self, spec: Spec, width: int = 128) -> None:
        super().__init__(spec)
        freedom = _covered(self._space).freedom
        layers = [nn.Linear(freedom, width), nn.GELU(), nn.Linear(width, width), nn.GELU()]
        self.mlp = nn.Sequential(*layers, nn.Linear(width, MODES * freedom))

    def forward(self, tokens: Tensor) -> Tensor:
        space = _covered(self._space)
        ends = space.corners(tokens)[0][:, -1]  # [B, freedom]
        shapes = _QUIET * self.mlp(ends / torch.pi).unflatten(-1, (MODES, -1))  # [B, modes, freedom]
        return _to_the_end(space, tokens, cosine_modes(tokens.shape[1] * space.points).to(shapes) @ shapes)


class Sorting(LoopDecoder):
    """The paper's on the torus: it gathers each generator's letters first, and so does not compose."""

    def forward(self, tokens: Tensor) -> Tensor:
        return super().forward(tokens.gather(1, (tokens % len(self.generators)).argsort(dim=1, stable=True)))


class FrameFlipping(LoopDecoder):
    """Nearest to the paper's Klein decoder: it inverts a after an odd number of b's, and leaves the class."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec, cells=False)
        if not isinstance(self._space, KleinBottle):
            raise CompnetsError(f"there is no frame to flip on the {self._space.title}")

    def forward(self, tokens: Tensor) -> Tensor:
        space = _covered(self._space)
        flipped = (space.corners(tokens)[1][:, :-1, 0] < 0) & (space.ends[tokens % 2, 0] != 0)
        return super().forward(torch.where(flipped, (tokens + 2) % 4, tokens))


def _covered(space: Space) -> Covered:
    if not isinstance(space, Covered):
        raise CompnetsError(f"this decoder needs a flat cover, which the {space.title} lacks")
    return space


def _to_the_end(space: Covered, tokens: Tensor, wiggle: Tensor) -> Tensor:
    return space.embed(walk(space.corners(tokens)[0][:, -1], wiggle)[:, :-1])


DECODERS: Mapping[str, Callable[[Spec], Words]] = MappingProxyType(
    {
        "transport": partial(LoopDecoder, cells=False),
        "homotopy": LoopDecoder,
        "cover": Cover,
        "transformer": partial(Mixing, mixer=_Attention, winding="none"),
        "transformer-wc": partial(Mixing, mixer=_Attention, winding="word"),
        "transformer-based": partial(Mixing, mixer=_Attention, winding="letter"),
        "segment-masked": partial(Mixing, mixer=partial(_Attention, masked=True), winding="letter"),
        "transport-attention": partial(Mixing, mixer=_Transported, winding="word"),
        "sequential": partial(Mixing, mixer=_Recurrent, winding="none"),
        "sorting": partial(Sorting, cells=False),
        "frame-flipping": FrameFlipping,
    }
)
