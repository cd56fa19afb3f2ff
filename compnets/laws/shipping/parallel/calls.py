"""Saying what a rank is doing, from its stack: the call into `torch.distributed`, and whose line made it."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from compnets._support.errors import is_users_code

TORCH = f"{Path(torch.__file__).parent}{os.sep}"
_DISTRIBUTED = (f"{TORCH}distributed{os.sep}", f"{TORCH}nn{os.sep}parallel{os.sep}")
_AUTOGRAD = f"{TORCH}autograd{os.sep}"
_GO_BETWEENS = frozenset(
    {"wrapper", "inner", "forward", "backward", "apply", "wait", "wait_tensor", "trigger_wait", "unwrap"}
)
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_OURS = f"{Path(__file__).parent}{os.sep}"


class Frame(NamedTuple):
    file: str
    line: int
    function: str


def call_in(frames: Sequence[Frame]) -> str:
    """`frames` run from the innermost outwards. A forked rank also has those of the check beyond its own."""
    own = [frame.file for frame in frames].index(f"{_OURS}rank.py") if _is_a_ranks(frames) else len(frames)
    frames = frames[:own]
    calls = [f.function for f in frames if f.file.startswith(_DISTRIBUTED) and _is_telling(f.function)]
    calls += ["the backward pass" for frame in frames if frame.file.startswith(_AUTOGRAD)]
    lines = [f"{Path(f.file).name}, line {f.line}" for f in frames if is_users_code(f.file)]
    if calls:
        return f" in {calls[0]} ({lines[0]})" if lines else f" in {calls[0]}"
    return f" at {lines[0]}" if lines else ""


def call_in_dump(log: str) -> str:
    """From what `faulthandler` wrote as the rank crashed, which is a stack for each thread."""
    stacks = [
        [Frame(file, int(line), function) for file, line, function in _DUMPED_FRAME.findall(thread)]
        for thread in log.split("(most recent call first):")
    ]
    return next(filter(None, map(call_in, filter(_is_a_ranks, reversed(stacks)))), "")


def _is_a_ranks(frames: Sequence[Frame]) -> bool:
    return any(frame.file == f"{_OURS}rank.py" for frame in frames)


def _is_telling(function: str) -> bool:
    return not function.startswith(("_", "<")) and function not in _GO_BETWEENS
