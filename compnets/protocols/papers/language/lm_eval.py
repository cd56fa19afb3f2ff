"""A language model as lm-eval sees it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from compnets._support.errors import CompnetsError
from compnets.protocols.papers.language.scoring import device_of, logits_of, losses_of
from compnets.tasks.text import encoder

_NEW_TOKENS = 256  # lm-eval's default


class LmEvalAdapter:
    """The three methods that lm-eval asks of a model."""

    def __init__(self, model: nn.Module, tokenizer: str | None, context: int) -> None:
        self._model, self._encode, self._context = model.eval(), encoder(tokenizer), context
        self._coder: Any = None
        self._opening: list[int] = []  # what the tokenizer puts before every text, such as Llama's BOS
        if tokenizer is not None:
            from tokenizers import Tokenizer

            self._coder = Tokenizer.from_str(tokenizer)
            self._coder.no_padding()
            marked = self._coder.encode("a")
            self._opening = marked.ids[: marked.special_tokens_mask.index(0)]
        self._ends = self._special("eos_token_id")
        # lm-eval, too, begins a text that has no context with BOS, or else with the end of a text.
        self._start = (
            self._opening or (self._special("bos_token_id") or self._ends or self._tokens("\n"))[-1:]
        )

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        return [self._continuation(*request.args) for request in requests]

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        return [self._continuation("", request.args[0])[0] for request in requests]

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        return [self._generated(*request.args) for request in requests]

    def _tokens(self, text: str) -> list[int]:
        return [int(token) for token in self._encode(text)]

    def _text(self, tokens: list[int]) -> str:
        return str(self._coder.decode(tokens)) if self._coder else bytes(tokens).decode(errors="replace")

    def _special(self, key: str) -> list[int]:
        """What the model's configuration states, if the tokenizer has it, or else GPT-2's end of a text."""
        if self._coder is None:
            return []
        stated = getattr(getattr(self._model, "config", None), key, None)
        tokens = [self._coder.token_to_id("<|endoftext|>") if stated is None else stated]
        tokens = stated if isinstance(stated, list) else tokens
        return [token for token in tokens if token is not None and token < self._coder.get_vocab_size()]

    def _opened(self, tokens: list[int]) -> list[int]:
        if not tokens:
            return self._start
        return tokens if tokens[: len(self._opening)] == self._opening else self._opening + tokens

    def _continuation(self, context: str, continuation: str) -> tuple[float, bool]:
        given = self._tokens(context.rstrip())  # a space belongs to the word after it
        tokens = self._opened(given) + self._tokens(context + continuation)[len(given) :]
        # A model that can read the future is given nothing but each token's prefix.
        stride = self._context if getattr(self._model, "causal", True) else 1
        starts = range(len(self._opened(given)), len(tokens), stride)
        scores = [self._last(tokens[: start + stride], min(stride, len(tokens) - start)) for start in starts]
        return sum(score for score, _ in scores), all(greedy for _, greedy in scores)

    @torch.no_grad()
    def _last(self, tokens: list[int], count: int) -> tuple[float, bool]:
        window = torch.tensor([tokens[-self._context - 1 :]], device=device_of(self._model))
        logits, targets = logits_of(self._model, window[:, :-1])[:, -count:], window[:, -count:]
        return -float(losses_of(logits, targets).sum()), bool((logits.argmax(-1) == targets).all())

    @torch.no_grad()
    def _generated(self, context: str, options: Mapping[str, Any]) -> str:
        if options.get("do_sample", bool(options.get("temperature"))):
            raise CompnetsError("this task samples its text, and only greedy decoding is supported")
        until = options.get("until") or []
        stops = [stop for stop in ([until] if isinstance(until, str) else until) if stop]
        prompt, text = self._opened(self._tokens(context)), ""
        new: list[int] = []
        most = options.get("max_gen_toks", options.get("max_new_tokens", _NEW_TOKENS))
        while len(new) < most and not any(stop in text for stop in stops):
            window = torch.tensor([(prompt + new)[-self._context :]], device=device_of(self._model))
            known = self._coder.get_vocab_size() if self._coder else 256  # a head may have spare outputs
            token = int(logits_of(self._model, window)[0, -1, :known].argmax())
            if token in self._ends:
                break
            new.append(token)
            text = self._text(new)
        return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]
