"""Getting a trained tracker's answers, whatever the length of the words."""

from collections.abc import Iterator
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from compnets._support.errors import CompnetsError
from compnets._support.references import method
from compnets.algebra.automata import declared_transitions
from compnets.algebra.factors import Ints
from compnets.algebra.groups import Group
from compnets.algebra.scan import AutomatonScan

NO_ANSWER = -1  # the label of logits that hold NaN, which argmax would count as a guess
_END: Ints = np.zeros((0, 0), np.uint8)  # marks the end of a word's chunks
_TOKENS = 2**14  # in one forward
MOST_LOGITS = 2**24  # at once, which take 64 MB


class Reader:
    """Runs a model by its automaton if it has one, else by `stream` if it has that, else on whole words."""

    def __init__(self, model: nn.Module, group: Group, device: torch.device) -> None:
        self._model, self._group, self._device = model.eval(), group, device
        self._stream: Any = method(model, "stream")
        self._final_state: Any = method(model, "final_state")
        self.transitions = declared_transitions(model, group)
        self._scan = None if self.transitions is None else AutomatonScan(self.transitions)
        self.method = "automaton" if self._scan else "stream" if self._stream else "forward"
        self._tokens = max(1, min(_TOKENS, MOST_LOGITS // len(group)))

    @torch.no_grad()
    def logits(self, words: Ints, tokens: int | None = None) -> Iterator[Tensor]:
        """[rows, T, classes] from the model's forward, a few rows at a time."""
        for rows in self._tensor(words).split(max(1, (tokens or self._tokens) // words.shape[1])):
            yield self._checked(self._model(rows), rows)

    def predict(self, words: Ints) -> Ints:
        """The last label of each word, from the model's forward."""
        return np.concatenate([_labels(logits[:, -1]) for logits in self.logits(words)])

    def follow(self, chunks: Iterator[Ints]) -> Ints:
        """The last label of each word, for words that come in chunks along their length."""
        if self.method == "forward":
            return self.predict(np.concatenate(list(chunks), axis=1))
        state: Any = None
        for chunk, following in pairwise(chain(chunks, [_END])):
            if self._scan:
                state = labels = self._scan.advance(
                    np.full(len(chunk), self._group.identity) if state is None else state, chunk
                )
                continue
            tokens = self._tensor(chunk)
            if self._final_state:  # only the very last token's logits are wanted
                unread = tokens.shape[1] - (following is _END)
                with torch.no_grad():
                    state = self._final_state(tokens[:, :unread], state) if unread else state
                if following is not _END:
                    continue
                tokens = tokens[:, unread:]
            for piece in tokens.split(max(1, self._tokens // len(chunk)), dim=1):
                with torch.no_grad():
                    returned = self._stream(piece, state)
                if not (isinstance(returned, tuple | list) and len(returned) == 2):
                    raise CompnetsError("stream(tokens, state) must return (logits, state)")
                labels, state = _labels(self._checked(returned[0], piece)[:, -1]), returned[1]
        return labels

    def _tensor(self, words: Ints) -> Tensor:
        return torch.from_numpy(words.astype(np.int64)).to(self._device)

    def _checked(self, logits: object, tokens: Tensor) -> Tensor:
        wanted = [*tokens.shape, len(self._group)]
        if not isinstance(logits, Tensor) or list(logits.shape) != wanted:
            got = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise CompnetsError(
                f"the output has the wrong shape: tokens {list(tokens.shape)} need logits {wanted}, not {got}"
            )
        return logits


def _labels(logits: Tensor) -> Ints:
    return logits.argmax(-1).masked_fill(logits.isnan().any(-1), NO_ANSWER).cpu().numpy()
