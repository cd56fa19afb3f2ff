"""Finding CUDA cards."""

import os

import torch

from compnets._support.errors import CompnetsError


def require_cuda() -> None:
    if not torch.cuda.is_available():
        why = "this build of torch has no CUDA" if torch.version.cuda is None else "torch sees no CUDA device"
        raise CompnetsError(
            f"a GPU was asked for, but {why} (torch {torch.__version__}). Leave out --gpu to use the CPU"
        )


def visible_cards() -> list[str]:
    """For each card, the value of CUDA_VISIBLE_DEVICES that shows a process that card alone."""
    count = torch.cuda.device_count()
    listed = [card.strip() for card in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if card.strip()]
    return listed[:count] or [str(index) for index in range(count)]


def turn_off_tf32() -> None:
    """cuDNN rounds float32 to ten bits by default, which would pass for a leak or a difference in scores.

    These are torch's older switches, which every version has. Setting them never raises; reading them can.
    """
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
