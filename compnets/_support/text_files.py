"""Reading text in whatever encoding an editor or a spreadsheet saved it."""

import io
import json
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from bs4 import UnicodeDammit

from compnets._support.errors import CompnetsError
from compnets._support.files import protect

_NOT_ASCII = bytes(range(128, 256))
_CONTROL = re.compile("[\0-\6]")  # a spreadsheet or an archive starts with several, and text with one at most
_GLANCE = 4096
_SAMPLE = 64 * 2**20  # bytes that decide the encoding: all of any file but a large corpus
_PIECE = 2**18  # characters
_DOS_END = "\x1a"


def read_text(path: Path, largest: int) -> str:
    """The whole file, with plain line ends, composed accents and no invisible marks."""
    text = "".join(read_pieces(path, largest)).replace("\N{ZERO WIDTH SPACE}", "").rstrip(_DOS_END)
    return unicodedata.normalize("NFC", text)


def read_pieces(path: Path, largest: int) -> Iterator[str]:
    """The text a piece at a time, with plain line ends and no byte-order mark."""
    protect(path)
    try:
        if path.stat().st_size > largest:
            raise CompnetsError(f"{path} is larger than the limit of {largest // 2**20:,} MB")
        with path.open("rb") as raw:
            file = raw if raw.seekable() else io.BytesIO(raw.read(largest))  # a pipe is read once
            head = file.read(_SAMPLE)
            sample = head.rstrip(_NOT_ASCII).ljust(len(head) or 1)  # it may end inside a character
            encoding = UnicodeDammit(sample, [json.detect_encoding(head), "cp1252"]).original_encoding
            file.seek(0)
            with io.TextIOWrapper(file, encoding or "utf-8", "replace") as text:
                if len(_CONTROL.findall(text.read(_GLANCE))) > 1:
                    raise CompnetsError(f"{path} is not a text file; save it as CSV or plain text")
                text.seek(0)
                while piece := text.read(_PIECE):
                    yield piece.replace("\N{BYTE ORDER MARK}", "")
    except OSError as error:
        raise CompnetsError(f"cannot read {path}: {error.strerror}") from error
