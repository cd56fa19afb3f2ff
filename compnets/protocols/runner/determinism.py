"""Running a cell on a card so that a resumed run has the rows of an uninterrupted one."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

# torch's name for an operator may be a phrase, such as "cumsum CUDA kernel", and its error may be wrapped.
_REFUSAL = re.compile(r"^(?:.*Error: )?\s*(.+?) does not have a deterministic implementation", re.MULTILINE)


def repeatably(attempt: Callable[[], Any], environment: dict[str, str]) -> Any:
    """Run with deterministic kernels only. If an operator has none, run again, and name it in `environment`.

    torch's `warn_only` alone will not do: under it, fused attention keeps its non-deterministic backward.
    """
    torch.backends.cudnn.benchmark = False  # it picks kernels by the clock
    torch.use_deterministic_algorithms(True)
    try:
        return attempt()
    except Exception as error:
        if not (refusal := _REFUSAL.search(str(error))):
            raise
        environment["nondeterministic"] = refusal[1]
    torch.use_deterministic_algorithms(True, warn_only=True)
    with sdpa_kernel(SDPBackend.MATH):
        return attempt()
