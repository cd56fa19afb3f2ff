"""Flags that several commands share."""

from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path
from typing import Any


def add_write_test(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--write-test", type=Path, metavar="FILE.py", help="write the first failure as a stand-alone test"
    )


def add_decimal(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--decimal", choices=(".", ","), metavar="MARK", help="'.' or ',', if the file leaves it open"
    )


def add_group(parser: ArgumentParser, alphabet: str, **options: Any) -> None:
    parser.add_argument(
        "--group",
        metavar="G",
        help="Sn, An, Zn, Dn, Q8, a product such as S3xS5, '<(0 1), (0 1 2)>', or a Cayley table's CSV file",
        **options,
    )
    parser.add_argument(
        "--alphabet",
        type=_alphabet,
        metavar="A",
        help=f"what tokens stand for: generators, group, or elements such as 1,3 (default: {alphabet})",
    )


def add_forbid(parser: ArgumentParser, effect: str) -> None:
    parser.add_argument(
        "--forbid",
        action="append",
        default=[],
        metavar="PATTERN",
        help="tokens such as 0,2, or a template (reversed, commutator, inverse-cancellation, "
        f"reduced-word, same-multiset) such as commutator:0,1; may be repeated; {effect}",
    )


def counts(text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not whole numbers parted by commas") from None


def _alphabet(text: str) -> str | list[int]:
    return text if text in ("generators", "group") else counts(text)
