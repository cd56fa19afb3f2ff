"""A language model as lm-eval sees it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from compnets._support.errors import CompnetsError
from compnets.protocols.language.scoring import device_of, logits_of, losses_of
from compnets.tasks.text import encoder


class Scorer:
    """The three methods that lm-eval asks of a model."""

    def __init__(self, model: nn.Module, tokenizer: str | None, context: int) -> None:
        self._model, self._encode, self._context = model.eval(), encoder(tokenizer), context
        # lm-eval, too, begins a text that has no context with GPT-2's end-of-text token.
        marker = self._tokens("<|endoftext|>")
        self._start = marker if len(marker) == 1 else self._tokens("\n")

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        return [self._continuation(*request.args) for request in requests]

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        return [self._continuation("", request.args[0])[0] for request in requests]

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        raise CompnetsError("tasks that generate text are not supported, only those that score it")

    def _tokens(self, text: str) -> list[int]:
        return [int(token) for token in self._encode(text)]

    def _continuation(self, context: str, continuation: str) -> tuple[float, bool]:
        given = self._tokens(context.rstrip())  # a space belongs to the word after it
        tokens = (given or self._start) + self._tokens(context + continuation)[len(given) :]
        # A model that can read the future is given nothing but each token's prefix.
        stride = self._context if getattr(self._model, "causal", True) else 1
        starts = range(len(given or self._start), len(tokens), stride)
        scores = [self._last(tokens[: start + stride], min(stride, len(tokens) - start)) for start in starts]
        return sum(score for score, _ in scores), all(greedy for _, greedy in scores)

    @torch.no_grad()
    def _last(self, tokens: list[int], count: int) -> tuple[float, bool]:
        window = torch.tensor([tokens[-self._context - 1 :]], device=device_of(self._model))
        logits, targets = logits_of(self._model, window[:, :-1])[:, -count:], window[:, -count:]
        return -float(losses_of(logits, targets).sum()), bool((logits.argmax(-1) == targets).all())
