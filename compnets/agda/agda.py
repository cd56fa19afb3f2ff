"""Finding our Agda modules, and running Agda."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

from compnets._support.errors import CompnetsError

OPTIONS = "{-# OPTIONS --cubical --safe #-}"
MISSING = "Agda is not installed. On Debian or Ubuntu: apt-get install agda-bin. Elsewhere: https://agda.readthedocs.io"
_KEYWORDS = """
abstract codata coinductive constructor data do field forall hiding import in inductive infix infixl
infixr instance interleaved let macro module mutual opaque open overlap pattern postulate primitive
private public quote quoteTerm record renaming rewrite syntax tactic to unfolding unquote unquoteDecl
unquoteDef using variable where with
"""


def library() -> Path:
    """In a wheel the modules stand beside this file, and in a checkout at its top."""
    installed = Path(__file__).with_name("library")
    return installed if installed.is_dir() else Path(__file__).parents[2] / "agda"


def is_name(text: str) -> bool:
    return bool(re.fullmatch(r"[^\W\d_λ](?:[^\W_]|['-](?!-))*", text)) and text not in _KEYWORDS.split()


def listed(items: Iterable[object]) -> str:
    return f"({''.join(f'{item} ∷ ' for item in items)}[])"


def objection(file: Path) -> str | None:
    """What Agda says against a module, or None if it accepts it."""
    if (program := shutil.which("agda")) is None:
        raise CompnetsError(MISSING)
    done = subprocess.run(
        [program, "--no-libraries", "-i", ".", file.name],
        cwd=file.parent,
        env=os.environ | {"LC_ALL": "C.UTF-8"},
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        check=False,
    )
    said = [
        line for line in (done.stdout + done.stderr).splitlines() if not line.lstrip().startswith("Checking")
    ]
    return "\n".join(said) or f"Agda stopped with status {done.returncode}" if done.returncode else None
