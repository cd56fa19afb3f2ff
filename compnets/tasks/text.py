"""Text as one array of tokens."""

import copy
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from compnets._support.errors import CompnetsError, require_count
from compnets._support.files import home, write_atomically
from compnets._support.text_files import read_prose

File = str | os.PathLike[str]

_LARGEST_TEXT = 8 * 2**30
_PIECE = 2**18  # characters that are tokenized at once, which bounds the tokenizer's memory
_LARGEST_COPY = 16 * 2**20  # bytes of tokens that go to a worker by value; more go through a file
# A space between two letters starts a token in every usual tokenizer, so a cut there changes nothing.
_UP_TO_LAST_WORD = re.compile(r".*\w(?= \w)", re.DOTALL)


class Corpus:
    """The tokens of `files` in order, or else of the English in Python's own help topics.

    `tokenizer` is the JSON of a `tokenizers.Tokenizer`; without one, tokens are UTF-8 bytes. No special
    tokens are added. Tokenizing stops at `limit` tokens.

    >>> training, held_out = Corpus(limit=1000).split(100)
    >>> len(training), held_out.windows(32).shape, training.sample(8, 32).shape
    (900, torch.Size([3, 32]), torch.Size([8, 32]))
    """

    def __init__(
        self, files: File | Iterable[File] = (), *, tokenizer: str | None = None, limit: int | None = None
    ) -> None:
        paths = [Path(file) for file in ([files] if isinstance(files, str | os.PathLike) else files)]
        self.name = ", ".join(path.name for path in paths) or "Python's help topics"
        self.unit = "token" if tokenizer else "byte"
        encode, parts, count = encoder(tokenizer), [], 0
        texts = _pieces(paths) if paths else _help_topics()
        for text in _between_words(texts):
            parts.append(encode(text))
            if limit and (count := count + len(parts[-1])) >= limit:
                break
        self._tokens: NDArray[Any] = np.concatenate(parts)[:limit]

    def __len__(self) -> int:
        return len(self._tokens)

    def digest(self) -> str:
        return hashlib.sha256(np.ascontiguousarray(self._tokens).data).hexdigest()[:16]

    def split(self, held_out: int) -> tuple[Self, Self]:
        """All but the last `held_out` tokens, and those."""
        first, second = copy.copy(self), copy.copy(self)
        first._tokens, second._tokens = np.split(self._tokens, [max(len(self) - held_out, 0)])
        return first, second

    def windows(self, context: int, count: int | None = None) -> Tensor:
        """The first `count` windows that do not overlap, or all."""
        self._require(context, count or 1)
        count = count or len(self) // context
        return torch.from_numpy(self._tokens[: count * context].astype(np.int64)).view(count, context)

    def sample(self, count: int, context: int) -> Tensor:
        """Windows at places that torch's global stream draws."""
        self._require(context, 1)
        places = torch.randint(len(self) - context + 1, (count, 1)) + torch.arange(context)
        return torch.from_numpy(self._tokens[places.numpy()].astype(np.int64))

    def _require(self, context: int, count: int) -> None:
        require_count("the context", context, 2, 65_536)
        require_count("the number of windows", count, 1, 10**9)
        if len(self) < count * context:
            raise CompnetsError(
                f"{self.name} gives {len(self):,} {self.unit}s, which make {len(self) // context:,} windows "
                f"of {context:,}, not {count:,}"
            )

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        if self._tokens.nbytes <= _LARGEST_COPY:
            return vars(self)
        path = (home() / "tokens" / f"{self.digest()}.{self._tokens.dtype}").resolve()
        if not path.is_file():
            write_atomically(path, self._tokens.tobytes())
        return vars(self) | {"_tokens": path}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(path := state["_tokens"], Path):
            self._tokens = np.memmap(path, np.dtype(path.suffix[1:]), mode="r")


def encoder(tokenizer: str | None) -> Callable[[str], NDArray[Any]]:
    if tokenizer is None:
        return lambda text: np.frombuffer(text.encode(), np.uint8)
    from tokenizers import Tokenizer

    coder = Tokenizer.from_str(tokenizer)
    coder.no_truncation()
    coder.no_padding()
    kind = np.uint16 if coder.get_vocab_size() <= 2**16 else np.uint32
    return lambda text: np.array(coder.encode(text, add_special_tokens=False).ids, kind)


def _pieces(paths: Iterable[Path]) -> Iterator[str]:
    for path in paths:
        text = read_prose(path, _LARGEST_TEXT)
        for start in range(0, len(text), _PIECE):
            yield text[start : start + _PIECE].replace("\N{BYTE ORDER MARK}", "")


def _between_words(pieces: Iterable[str]) -> Iterator[str]:
    rest = ""
    for piece in pieces:
        text = rest + piece
        cut = found.end() if (found := _UP_TO_LAST_WORD.match(text)) else len(text)
        rest = text[cut:]
        yield text[:cut]
    yield rest


def _help_topics() -> Iterator[str]:
    from pydoc_data.topics import topics

    # Topics repeat one another's paragraphs, which would put held-out text into training.
    paragraphs = (" ".join(part.split()) for _, text in sorted(topics.items()) for part in text.split("\n\n"))
    yield "\n".join(dict.fromkeys(paragraphs))
