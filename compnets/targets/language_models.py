"""From a MODEL argument to a language model and its tokenizer."""

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from compnets._support import hub
from compnets._support.errors import CompnetsError, unknown
from compnets._support.references import is_reference, resolve
from compnets._support.tensor_files import load_weights, read_weights
from compnets.models import CCT
from compnets.models.cct.files import checkpoint_in
from compnets.protocols.supervised import blaming
from compnets.subjects.subject import Subject
from compnets.targets.built_ins import TINY_CCTS
from compnets.targets.hf import has_language_head


class Loaded(NamedTuple):
    model: nn.Module
    tokenizer: str | None
    longest: int | None  # context, where the model states it

    def require_context(self, name: str, context: int) -> None:
        if self.longest and context > self.longest:
            raise CompnetsError(f"{name} takes a context of up to {self.longest:,} tokens, not {context:,}")


def factory(name: str, weights: Path | None = None) -> Callable[[], nn.Module]:
    """It holds the user's own object, so that a run records the code behind it."""
    users = is_reference(name) and not name.startswith(("hf:", "cct:")) and not Path(name).exists()
    return partial(
        _with_weights, partial(_users, name, resolve(name)) if users else partial(_build, name), weights
    )


def _with_weights(build: Callable[[], nn.Module], weights: Path | None) -> nn.Module:
    model = build()
    if weights:
        load_weights(model.model if isinstance(model, _Adapted) else model, read_weights(weights), weights)
    return model.eval()


def _build(name: str) -> nn.Module:
    kind, colon, rest = name.partition(":")
    if colon and kind == "hf":
        if not has_language_head(hub.configuration(rest)):
            raise CompnetsError(f"{name} was not saved as a causal language model")
        model: Any = hub.model(rest, head=True)
        model.config.use_cache = False
    elif colon and kind == "cct":
        model = CCT.pretrained(rest)
    elif name in TINY_CCTS:
        model = TINY_CCTS[name]()
    elif checkpoint_in(Path(name)):
        model = CCT.load(name)
    else:
        forms = "Others are written hf:ID, cct:ID or file.py:name, or are the path of a checkpoint."
        raise CompnetsError(f"{unknown('model', name, TINY_CCTS)} {forms}")
    return model  # type: ignore[no-any-return]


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
