"""How hard, where and under which seed a check runs."""

import math
import os
from dataclasses import dataclass
from typing import Literal

import torch

from compnets._support.devices import require_cuda
from compnets._support.errors import CompnetsError, require_count

DEFAULT_TIMEOUT = 300.0  # seconds; a 7B model on a CPU, or a first compilation, needs minutes
MOST_EFFORT = 1000
LONGEST_TIMEOUT = 7 * 24 * 3600

RequiredProof = bool | Literal["proved", "bounded"]


@dataclass(frozen=True)
class Options:
    seed: int = 0
    effort: float = 1.0
    timeout: float = DEFAULT_TIMEOUT
    device: torch.device | None = None  # without one, the model stays where it is
    require_proof: RequiredProof = False  # a pass with weaker evidence is inconclusive


def checked_options(
    seed: int | None,
    effort: float,
    timeout: float = DEFAULT_TIMEOUT,
    device: torch.device | str | None = None,
    require_proof: RequiredProof = False,
) -> Options:
    if seed is None:
        text = os.environ.get("COMPNETS_SEED") or "0"
        if not text.isdecimal():
            raise CompnetsError(f"COMPNETS_SEED must be a whole number, not {text!r}")
        seed = int(text)
    require_count("the seed", seed, 0, 2**63 - 1)
    for name, value, most in (("effort", effort, MOST_EFFORT), ("the timeout", timeout, LONGEST_TIMEOUT)):
        if not (isinstance(value, int | float) and math.isfinite(value) and 0 < value <= most):
            raise CompnetsError(f"{name} must be above 0 and at most {most}, not {value!r}")
    if require_proof not in (False, True, "proved", "bounded"):
        raise CompnetsError(f'require_proof is true, false or "bounded", not {require_proof!r}')
    return Options(seed, effort, timeout, None if device is None else _device(device), require_proof)


def _device(name: torch.device | str) -> torch.device:
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError) as error:
        raise CompnetsError(f"{name!r} is not a device of torch") from error
    if device.type == "cuda":
        require_cuda()
        torch.cuda.init()  # so that its generator is seeded and restored with the others
    return device
