"""Reading text that an editor or a spreadsheet saved as UTF-8, UTF-16 or Windows-1252."""

import re
import unicodedata
from pathlib import Path

from compnets._support.errors import CompnetsError
from compnets._support.files import protect

_CONTROL = re.compile("[\0-\6]")  # a workbook or an archive starts with several, and text with one at most
_GLANCE = 4096  # characters
_INVISIBLE = re.compile("[\N{BYTE ORDER MARK}\N{ZERO WIDTH SPACE}]")  # joined files have a mark at each seam
_DOS_END = "\x1a"


def read_text(path: Path, largest: int) -> str:
    """A table or a spec, in which names that look alike must be equal: accents are composed."""
    return unicodedata.normalize("NFC", _INVISIBLE.sub("", read_prose(path, largest)).rstrip(_DOS_END))


def read_prose(path: Path, largest: int) -> str:
    """The file's own characters, with plain line ends."""
    from bs4 import UnicodeDammit

    protect(path)
    try:
        if path.stat().st_size > largest:
            raise CompnetsError(f"{path} is larger than the limit of {largest // 2**20:,} MB")
        content = path.read_bytes()
    except OSError as error:
        raise CompnetsError(f"cannot read {path}: {error.strerror}") from error
    if not content:  # the library would log a failure
        return ""
    text = UnicodeDammit(content, user_encodings=["utf-8", "cp1252", "latin-1"]).unicode_markup or ""
    if len(_CONTROL.findall(text[:_GLANCE])) > 1:
        raise CompnetsError(f"{path} is not a text file; save it as CSV or plain text, in UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")
