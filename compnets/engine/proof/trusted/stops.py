"""Why and where a proof ended, and the assumptions under which it can go on."""

import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import torch

# Activations are assumed to stay below this. In float32 it vanishes beside 1e30, the least of the usual
# stand-ins for infinity.
ACTIVATION_BOUND = 1e20

FINITE = "what a mask hides is finite, since 0 * inf and inf - inf are NaN; the sign of a zero is ignored"
BOUNDED = "activations stay below 1e20, so that a mask near the largest float outweighs them"
HALF = "scores stay far below 65,504, so that float16's finfo.min masks them as float32's does"
EXACT = "whole numbers that are kept in float32 or int32 stay below 16,777,216, where both are exact"
LIBRARIES = "installed libraries keep no state between calls deeper than their globals and class attributes"
ROUTED = "rounding aside, an expert's output for one token does not depend on its other tokens"
NONZERO = "what a mask's zero is divided by is not zero itself"
RANDOM = "random draws are the same on both sides"
RETURNS = "the call returns: inputs on which it raises an error are not covered"

# Two reasons to stop that are no limit of the prover: the call would raise.
RAISED = "the model raised"
PAST_THE_TABLE = "an index is past the end of its table"

_TORCH = str(Path(torch.__file__).parent)
_PROVER = str(Path(__file__).parents[2])
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


@dataclass(frozen=True)
class Place:
    """An operator, and the line of the model that called it."""

    operator: str
    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        if not self.file:
            return self.operator
        return f"{self.operator} ({Path(self.file).name}, line {self.line})"


@dataclass(frozen=True)
class Stop:
    """What the prover could not follow."""

    reason: str
    place: Place

    def __str__(self) -> str:
        return f"{self.reason}, at {self.place}"


class Stopped(BaseException):
    """Unwinds the model's forward. It is no `Exception`, so that `except Exception` lets it through."""


class Unsupported(Exception):
    """Raised by the memory or a rule. The interpreter ends the proof with its message."""


def here(operator: str) -> Place:
    """The innermost running line that is not torch's, Python's or the prover's."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        file = frame.f_code.co_filename
        standard = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
        if not (standard or file.startswith((_TORCH, _PROVER, "<frozen"))):
            return Place(operator, file, frame.f_lineno)
        frame = frame.f_back
    return Place(operator)
