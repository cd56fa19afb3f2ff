"""Reading text in whatever encoding an editor or a spreadsheet saved it."""

import codecs
from pathlib import Path

from compnets._errors import CompnetsError

_MARKS = ((codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16"))
_BINARY = {
    b"PK\x03\x04": "a spreadsheet or an archive",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"\x1f\x8b": "compressed",
}


def read_text(path: Path, largest: int) -> str:
    """The whole file, with plain line ends and no invisible marks. `largest` is in bytes."""
    try:
        if path.stat().st_size > largest:
            raise CompnetsError(f"{path} is larger than the limit of {largest // 2**20} MB")
        data = path.read_bytes()
    except OSError as error:
        raise CompnetsError(f"cannot read {path}: {error.strerror}") from error
    encoding = encoding_of(path, data[:64])
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        if encoding:
            raise CompnetsError(f"{path} is not a text file") from error
        text = data.decode("cp1252", errors="replace")
    text = text.replace("\ufeff", "").replace("\u200b", "").rstrip("\x1a")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def encoding_of(path: Path, head: bytes) -> str | None:
    """The wide encoding that a file's first bytes show, if any. Refuses files that are known not to be text."""
    for start, kind in _BINARY.items():
        if head.startswith(start):
            raise CompnetsError(f"{path} is {kind}, not text; save it as CSV or plain text")
    if encoding := next((name for mark, name in _MARKS if head.startswith(mark)), None):
        return encoding
    if b"\0" in head:
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    return None
