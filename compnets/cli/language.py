"""What the commands for language models share: the flags that name a model and a text."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from compnets._support.errors import CompnetsError

if TYPE_CHECKING:
    from compnets.targets.language_models import Loaded

MODELS = "hf:ID, cct:ID (CCT around that GPT-2), a checkpoint, cct-tiny, cct-tiny-unmasked or file.py:name"


def add_text(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--text",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="plain text; may be repeated (default: Python's help topics)",
    )


def add_own_model(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--weights", type=Path, metavar="FILE", help="a safetensors checkpoint to load first")
    add(
        "--tokenizer", metavar="ID", help="of a file.py:name model, from the hub or a folder (default: bytes)"
    )


def load(name: str, context: int, args: Namespace) -> Loaded:
    from compnets._support.randomness import seeded
    from compnets.targets import language_models

    for file in args.text:
        if not file.exists():
            raise CompnetsError(f"no such file: {file}")
    with seeded(0):
        loaded = language_models.load(name, getattr(args, "tokenizer", None), getattr(args, "weights", None))
    loaded.require_context(name, context)
    return loaded
