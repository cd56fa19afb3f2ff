"""The two models that the held-out pair experiments need beyond the built-in ones."""

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from compnets.models import ProjectedTracker
from compnets.models.baselines import SelectiveSsm
from compnets.models.trackers import product

_LEAST_BELIEF = 1e-30  # so that its logarithm is finite
_FORGOTTEN = 40.0  # a state that has decayed by e^-40 is far below float32's rounding
_FIRST_SPAN = 4096  # tokens in which a layer is first given to forget
_PIECE = 256  # tokens at once


class StandIn(ProjectedTracker):
    """Our carrier, in the place of the withheld one, with the interface that the paper does publish.

    Each token has a [classes, classes] update, whose row g says where the token's rotation takes the
    prototype of g. The state is the product of the updates, which is associative and not commutative, and
    the readout is the largest entry in the identity's row. The paper's soft projection costs accuracy, which
    a softer readout alone could not do, so here the temperature softens the updates too. At temperature 0
    they are one-hot, and their product is the automaton that `ProjectedTracker` runs.
    """

    def forward(self, tokens: Tensor) -> Tensor:
        return super().forward(tokens) if self._is_hard else self.stream(tokens)[0]

    def stream(self, tokens: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        if self._is_hard:
            return super().stream(tokens, state)
        belief, updates, beliefs = self._belief(tokens, state), self._updates(), []
        rows = torch.arange(len(tokens), device=tokens.device)
        for column in tokens.unbind(1):
            belief = (belief @ updates)[column, rows]  # [B, classes]
            beliefs.append(belief)
        return torch.stack(beliefs, dim=1).clamp(min=_LEAST_BELIEF).log(), belief

    def final_state(self, tokens: Tensor, state: Tensor | None = None) -> Tensor:
        if self._is_hard:
            return self.stream(tokens, state)[1]
        return product(self._belief(tokens, state), self._updates(), tokens)

    def training_loss(self, tokens: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self(tokens).flatten(0, 1), labels.flatten())

    def local_action_loss(self, states: Tensor, tokens: Tensor, labels: Tensor) -> Tensor:
        return self._loss(self._logits(self.prototypes @ self.rotations)[tokens, states], labels)

    @property
    def _is_hard(self) -> bool:
        return not (self.training or self.temperature)

    def _updates(self) -> Tensor:
        return self._logits(self.prototypes @ self.rotations).softmax(-1)  # [vocab, classes, classes]

    def _belief(self, tokens: Tensor, state: Tensor | None) -> Tensor:
        if state is not None:
            return state
        start = torch.full_like(tokens[:, 0], self.start)
        return nn.functional.one_hot(start, len(self.prototypes)).to(self.prototypes)


class _Unread(NamedTuple):
    """A state that is still to be computed: the one before, and the tokens since."""

    before: Any
    pieces: list[Tensor]


class FadingSsm(SelectiveSsm):
    """The built-in SSM, with a faster way to the end of a very long word.

    A layer's memory is multiplied at each token by a factor below 1, which does not depend on that memory.
    So once the product of those factors is below rounding, nothing earlier matters. The end of the word is
    read in one span a layer, and the result counts only if each layer forgot everything within its span.
    """

    def final_state(self, tokens: Tensor, state: Any = None) -> _Unread:
        unread = state if isinstance(state, _Unread) else _Unread(state, [])
        return _Unread(unread.before, [*unread.pieces, tokens.to(torch.uint8)])

    def stream(self, tokens: Tensor, state: Any = None) -> tuple[Tensor, list[Any]]:
        return super().stream(tokens, self._settled(state) if isinstance(state, _Unread) else state)

    def _settled(self, unread: _Unread) -> Any:
        words, span = torch.cat(unread.pieces, dim=1), _FIRST_SPAN
        while span * len(self.layers) < words.shape[1]:
            state, decays = None, []
            for layer, tokens in zip(
                self.layers, words[:, -span * len(self.layers) :].split(span, 1), strict=True
            ):
                state, decay = self._read(tokens, state, layer)
                decays.append(decay)
            if min(decays) >= _FORGOTTEN:
                return state
            span *= 2
        return self._read(words, unread.before, self.layers[0])[0]

    def _read(self, tokens: Tensor, state: Any, layer: Any) -> tuple[Any, float]:
        """The state after the tokens, and the least that any of the layer's modes decayed, as an exponent."""
        sums = []
        with ExitStack() as hooks:
            hooks.enter_context(
                layer.step.register_forward_hook(
                    lambda _, __, x: sums.append(nn.functional.softplus(x).sum(1))
                )
            )
            for piece in tokens.split(_PIECE, dim=1):
                state = super().stream(piece.long(), state)[1]
        # The first piece does not count: the convolution still looks back past the span's start there.
        steps = torch.stack(sums)[1:].sum(0)  # [B, inner]
        return state, float((steps * layer.log_decay.exp().amin(1)).min())
