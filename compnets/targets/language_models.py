"""A target as a language model, with its tokenizer and its context."""

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from compnets._support import hub
from compnets._support.errors import CompnetsError
from compnets._support.tensor_files import load_weights, read_weights
from compnets.models import CCT
from compnets.protocols.training.supervised import blaming
from compnets.subjects.modules import build
from compnets.subjects.subject import Subject
from compnets.targets.hf import has_language_head
from compnets.targets.resolver import find, is_users


class Loaded(NamedTuple):
    model: nn.Module
    tokenizer: str | None
    longest: int | None  # context, where the model states it

    def require_context(self, name: str, context: int) -> None:
        if self.longest and context > self.longest:
            raise CompnetsError(f"{name} takes a context of up to {self.longest:,} tokens, not {context:,}")


def factory(name: str, weights: Path | None = None) -> Callable[[], nn.Module]:
    """It holds the user's own object, so that a run records the code behind it."""
    make = partial(_users, name, find(name)) if is_users(name) else partial(_build, name)
    return partial(_with_weights, make, weights)


def _with_weights(make: Callable[[], nn.Module], weights: Path | None) -> nn.Module:
    model = make()
    if weights:
        load_weights(model.model if isinstance(model, _Adapted) else model, read_weights(weights), weights)
    return model.eval()


def _build(name: str) -> nn.Module:
    if name.startswith("hf:") and not has_language_head(hub.configuration(name.removeprefix("hf:"))):
        raise CompnetsError(f"{name} was not saved as a causal language model")
    subject = find(name)
    assert isinstance(subject, Subject)
    return build(subject.model)


def load(name: str, tokenizer: str | None = None, weights: Path | None = None) -> Loaded:
    model = factory(name, weights)()
    own = (
        model.tokenizer
        if isinstance(model, CCT)
        else hub.tokenizer(name[3:])
        if name.startswith("hf:")
        else None
    )
    text = hub.tokenizer(tokenizer.removeprefix("hf:")) if tokenizer else own
    config = getattr(model, "config", None)
    vocab = model.vocab if isinstance(model, CCT) else getattr(config, "vocab_size", 256)
    if text is None and (tokenizer or (vocab != 256 and name.startswith(("hf:", "cct:")))):
        raise CompnetsError(f"{tokenizer or name} has no tokenizer; save one in its folder")
    return Loaded(model, text, model.window if isinstance(model, CCT) else hub.longest_context(config))


class _Adapted(nn.Module):
    def __init__(self, model: nn.Module, subject: Subject) -> None:
        super().__init__()
        self.model, self._subject = model, subject

    def forward(self, tokens: Tensor) -> Any:
        call, output = self._subject.call, self._subject.output
        returned = call(self.model, tokens) if call else self.model(tokens)
        return output(returned) if output else returned


def _users(name: str, found: Any) -> nn.Module:
    with blaming(name):
        made = found if isinstance(found, Subject) else _made(found)
        model = _Adapted(_made(made.model), made) if isinstance(made, Subject) else made
    if not isinstance(model, nn.Module):
        raise CompnetsError(f"{name} gives {type(model).__name__}, not a torch.nn.Module")
    return model


def _made(source: Any) -> Any:
    """A module is copied, or every seed would go on training the same one."""
    return copy.deepcopy(source) if isinstance(source, nn.Module) or not callable(source) else source()
