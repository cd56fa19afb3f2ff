"""CUDA cards: finding them, and keeping their arithmetic exact."""

import os
from typing import Any

import torch

from compnets._support.errors import CompnetsError


def require_cuda(advice: str = "Leave out --gpu to use the CPU") -> None:
    if not torch.cuda.is_available():
        why = "this build of torch has no CUDA" if torch.version.cuda is None else "torch sees no CUDA device"
        raise CompnetsError(f"a GPU was asked for, but {why} (torch {torch.__version__}). {advice}")


def visible_cards() -> list[str]:
    """For each card, the value of CUDA_VISIBLE_DEVICES that shows a process that card alone."""
    count = torch.cuda.device_count()
    listed = [card.strip() for card in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if card.strip()]
    return listed[:count] or [str(index) for index in range(count)]


def turn_off_tf32() -> None:
    """cuDNN rounds float32 to ten bits by default, which would pass for a leak or a difference in scores."""
    cudnn: Any = torch.backends.cudnn
    torch.backends.cuda.matmul.allow_tf32 = cudnn.allow_tf32 = False
    # From torch 2.9 that leaves cuDNN to inherit `torch.backends.fp32_precision`, which a user may have set.
    if hasattr(cudnn, "conv"):
        cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"
