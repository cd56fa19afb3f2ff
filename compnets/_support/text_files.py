"""Reading text in whatever encoding an editor or a spreadsheet saved it."""

import codecs
import io
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from compnets._support.errors import CompnetsError

_MARKS = ((codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16"))
_PIECE = 2**18
_BINARY = {
    b"PAR1\x15": "a Parquet table",
    b"%PDF-": "a PDF",
    b"PK\x03\x04": "a spreadsheet or an archive",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"\x1f\x8b": "compressed",
}


def read_text(path: Path, largest: int) -> str:
    """The whole file, with plain line ends, composed accents and no invisible marks."""
    text = "".join(read_pieces(path, largest)).replace("\u200b", "").rstrip("\x1a")
    return unicodedata.normalize("NFC", text)


def read_pieces(path: Path, largest: int) -> Iterator[str]:
    """The text a piece at a time, with plain line ends and no byte-order mark."""
    try:
        if path.stat().st_size > largest:
            raise CompnetsError(f"{path} is larger than the limit of {largest // 2**20:,} MB")
        with path.open("rb") as raw:
            file = raw if raw.seekable() else io.BytesIO(raw.read(largest))
            wide = encoding_of(path, file.read(64))
            encoding = wide or ("utf-8" if _is_utf8(file) else "cp1252")
            file.seek(0)
            with io.TextIOWrapper(file, encoding, "strict" if wide else "replace") as text:
                while piece := text.read(_PIECE):
                    yield piece.replace("\ufeff", "")
    except OSError as error:
        raise CompnetsError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise CompnetsError(f"{path} is not a text file") from error


def _is_utf8(file: BinaryIO) -> bool:
    """A file cut in the middle of its last character still counts, if it has other such characters."""
    file.seek(0)
    decoder, plain = codecs.getincrementaldecoder("utf-8")(), True
    try:
        while piece := file.read(_PIECE):
            plain &= decoder.decode(piece).isascii()
        decoder.decode(b"", final=plain)
    except UnicodeDecodeError:
        return False
    return True


def encoding_of(path: Path, head: bytes) -> str | None:
    """The wide encoding that a file's first bytes show, if any. Refuses known binary files."""
    for start, kind in _BINARY.items():
        if head.startswith(start):
            raise CompnetsError(f"{path} is {kind}, not text; save it as CSV or plain text")
    if encoding := next((name for mark, name in _MARKS if head.startswith(mark)), None):
        return encoding
    if b"\0" in head:
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    return None
