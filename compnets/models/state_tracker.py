"""The projected tracker as a layer: each hidden state chooses a rotation of a state that runs along time."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from compnets._support.errors import require_count
from compnets.models.cct.trace import full_precision, normed
from compnets.models.masks import blanked, real_positions
from compnets.models.trackers import SHARPNESS

_CHOICE_SHARPNESS = 4.0  # so that the choice of a move becomes nearly one-hot within a short training
_OUTPUT_GAIN = 6.0  # a distribution's entries are small, beside the features that a linear layer expects


class StateTracker(nn.Module):
    """Maps [B, T, width] states to the same states, plus a reading of all the moves so far, in order.

    Each position chooses a mixture of `moves` learned rotations, which turn a unit vector of `size` numbers.
    That vector is projected onto `states` learned prototypes, and the projection joins the stream. The
    rotations stay orthogonal under any optimiser. Give it more states and moves than the task has.

    A soft choice lets small errors add up over a long input. After training, set `hard` to take the likeliest
    move and snap to the nearest prototype at each step. The layer is then a finite automaton, which cannot
    drift, but its choices pass no gradient. Check on your own data that it is the right automaton.

    >>> layer, hidden = StateTracker(16, states=12, moves=4), torch.randn(2, 9, 16)
    >>> first, state = layer.stream(hidden[:, :5])
    >>> torch.allclose(torch.cat([first, layer.stream(hidden[:, 5:], state)[0]], 1), layer(hidden), atol=1e-5)
    True
    """

    bases: Tensor

    def __init__(
        self, width: int, *, states: int = 64, moves: int = 8, size: int = 32, hard: bool = False
    ) -> None:
        super().__init__()
        for name, value in (("width", width), ("states", states), ("moves", moves), ("size", size)):
            require_count(name, value, 2, 2**16)
        self.hard = hard
        self.choose, self.out = nn.Linear(width, moves, bias=False), nn.Linear(states, width)
        # A move is a fixed random orthogonal matrix, which may reflect, after a learned rotation.
        self.register_buffer("bases", torch.linalg.qr(torch.randn(moves, size, size)).Q.contiguous())
        self.turns = nn.Parameter(torch.zeros(moves, size, size))
        self.prototypes = nn.Parameter(torch.randn(states, size) / size**0.5)

    def forward(self, hidden: Tensor, mask: Tensor | None = None) -> Tensor:
        """`mask` [B, T] is False at padding, which makes no move and is returned as it came."""
        return self.stream(hidden, mask=mask)[0]

    def stream(
        self, hidden: Tensor, state: Tensor | None = None, mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The output for more positions, and the [B, size] state after them."""
        real = real_positions(hidden, mask)
        scores = _CHOICE_SHARPNESS * self.choose(normed(blanked(hidden, real)))  # [B, T, moves]
        with full_precision(hidden):  # rounding would add up along the input
            rotations = self.rotations()
            prototypes = functional.normalize(self.prototypes.to(rotations.dtype), dim=-1)
            if self.hard:
                choices = functional.one_hot(scores.argmax(-1), scores.shape[-1]).to(rotations.dtype)
            else:
                choices = scores.to(rotations.dtype).softmax(-1)
            state = prototypes[0].expand(hidden.shape[0], -1) if state is None else state
            turned = []
            for choice, moves_on in zip(choices.unbind(1), real.unbind(1), strict=True):
                after = functional.normalize((choice.T[..., None] * (state @ rotations)).sum(0), dim=-1)
                turned.append(after)
                if self.hard:
                    after = prototypes[(after @ prototypes.T).argmax(-1)]
                state = torch.where(moves_on[:, None], after, state)
            projection = (SHARPNESS * torch.stack(turned, dim=1) @ prototypes.T).softmax(-1)  # [B, T, states]
        change = self.out(_OUTPUT_GAIN * projection.to(self.out.weight.dtype))
        return hidden + blanked(change, real), state

    def rotations(self) -> Tensor:
        """The [moves, size, size] orthogonal matrices, in float32 at least."""
        turns = self.turns.to(torch.promote_types(self.turns.dtype, torch.float32))
        return torch.matrix_exp(turns - turns.mT) @ self.bases.to(turns.dtype)
