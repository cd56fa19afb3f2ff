"""Errors that are shown to the user as a message, without a traceback."""

import difflib
import math
import os
import shlex
import sysconfig
import traceback
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import SupportsFloat

# A user's code may call sys.exit(0), which must not end a check with the status of a pass.
USER_FAULTS = (Exception, SystemExit)


class CompnetsError(Exception):
    """Bad input. The message names the cause.

    >>> import compnets
    >>> try:
    ...     compnets.tokens(0)
    ... except compnets.CompnetsError as error:
    ...     print(error)
    the vocabulary size must be a whole number from 2 to 16,777,216, not 0
    """


class CheckFailure(AssertionError):
    """A law or a falsifier did not pass: it was falsified, was inconclusive or met an error.

    >>> import compnets, torch
    >>> report = compnets.check(compnets.Subject(torch.nn.Softmax(dim=1), compnets.features(4)), "causal")
    >>> try:
    ...     report.raise_for_failure()
    ... except compnets.CheckFailure as failure:
    ...     print(str(failure).split()[0])
    FALSIFIED
    """


@cache  # a proof asks this of every function that it meets
def is_users_file(filename: str) -> bool:
    """Whether a source file is neither Python's, an installed library's nor ours."""
    ours = str(Path(__file__).parents[1]) + os.sep
    installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(filename).parts)
    return not (installed or filename.startswith((sysconfig.get_path("stdlib"), ours, "<")))


@cache
def is_users_code(filename: str) -> bool:
    """Also code that was typed at a prompt, which has a name such as <stdin>."""
    return is_users_file(filename) or (filename.startswith("<") and not filename.startswith("<frozen"))


def describe(error: BaseException) -> str:
    """One line for an exception, with the last line of the user's own code that it passed."""
    if isinstance(error, CompnetsError):
        return str(error)
    text = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}".rstrip(": ")
    if str(error) == "index out of range in self":  # all that an embedding says
        text += "; a token or a position is past an embedding's size"
    frames = [f for f in traceback.extract_tb(error.__traceback__) if is_users_file(f.filename)]
    return f"{text} ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else text


def unknown(kind: str, name: str, known: Iterable[str]) -> CompnetsError:
    choices = list(known)
    close = difflib.get_close_matches(name, choices, n=1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    return CompnetsError(f"unknown {kind} {name!r}.{guess} Known: {', '.join(choices) or 'none'}.")


def to_paste(cures: Sequence[Sequence[str]]) -> str:
    """The end of a refusal: lines of flags, of which the user adds one to the command."""
    lines = "".join(f"\n  {shlex.join(words)}" for words in cures)
    return f". Add{' one of these' * (len(cures) > 1)} to the command:{lines}" if cures else ""


def require_count(name: str, value: object, least: int, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise CompnetsError(f"{name} must be a whole number from {least:,} to {most:,}, not {value!r}")


def require_number(name: str, value: object, least: float = -math.inf, *, finite: bool = True) -> None:
    """NaN passes no comparison, so a range that is checked as `value < least` would let it in."""
    number = float(value) if isinstance(value, SupportsFloat) else math.nan
    if number >= least and (math.isfinite(number) or not finite):
        return
    bound = f" of at least {least:g}" if least > -math.inf else ""
    raise CompnetsError(f"{name} must be a {'finite ' * finite}number{bound}, not {value!r}")
