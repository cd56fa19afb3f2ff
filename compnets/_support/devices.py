"""CUDA cards: finding them, and keeping their arithmetic exact."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from compnets._support.errors import CompnetsError

# From torch 2.9 a tree of `fp32_precision` switches stands beside the two older ones. A switch that is "none"
# takes its parent's value, and the older getters raise whenever the two kinds disagree. The tree is set by
# name here, since `torch.backends.mkldnn.fp32_precision` writes to the root.
_PARENTS = (("generic", "all"), ("cuda", "all"), ("mkldnn", "all"))
_KERNELS = tuple((backend, kernel) for backend in ("cuda", "mkldnn") for kernel in ("matmul", "conv", "rnn"))
_TREE = (*_PARENTS, *_KERNELS) if hasattr(torch.backends, "fp32_precision") else ()


def require_cuda(advice: str = "Leave out --gpu to use the CPU") -> None:
    if not torch.cuda.is_available():
        why = "this build of torch has no CUDA" if torch.version.cuda is None else "torch sees no CUDA device"
        raise CompnetsError(f"a GPU was asked for, but {why} (torch {torch.__version__}). {advice}")


def visible_cards() -> list[str]:
    """For each card, the value of CUDA_VISIBLE_DEVICES that shows a process that card alone."""
    count = torch.cuda.device_count()
    listed = [card.strip() for card in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if card.strip()]
    return listed[:count] or [str(index) for index in range(count)]


@contextmanager
def without_tf32() -> Iterator[None]:
    """Compute float32 in full, then put the user's switches back. torch's getters work throughout.

    cuDNN rounds float32 to ten bits by default, which would pass for a leak or a difference in scores.
    """
    effective, own = {switch: torch._C._get_fp32_precision_getter(*switch) for switch in _TREE}, {}
    for switch in _TREE:  # parents first: once they are "none", a child shows its own value
        value = torch._C._get_fp32_precision_getter(*switch)
        # cuDNN's start in a state that cannot be set again: their parent's value if it has one, or else TF32.
        own[switch] = value if value == effective[switch] else "none"
        torch._C._set_fp32_precision_setter(*switch, "none" if switch in _PARENTS else "ieee")
    matmul = torch.get_float32_matmul_precision()
    try:
        cudnn = torch.backends.cudnn.allow_tf32
    except RuntimeError:  # it disagrees with "ieee"
        cudnn = True
    try:
        turn_off_tf32()
        yield
    finally:
        _set(matmul, cudnn, own)


def turn_off_tf32() -> None:
    """For good, so only in a process of our own."""
    _set("highest", False, dict.fromkeys(_TREE, "ieee"))


def uses_tf32() -> bool:
    """Whether any float32 kernel may now round to TF32 or bfloat16."""
    if _TREE:
        return any(torch._C._get_fp32_precision_getter(*switch) in ("tf32", "bf16") for switch in _KERNELS)
    return torch.get_float32_matmul_precision() != "highest" or bool(torch.backends.cudnn.allow_tf32)


def _set(matmul: str, cudnn: bool, tree: dict[tuple[str, str], str]) -> None:
    torch.set_float32_matmul_precision(matmul)
    torch.backends.cudnn.allow_tf32 = cudnn
    for switch, value in tree.items():  # last, since the older switches write to the tree too
        torch._C._set_fp32_precision_setter(*switch, value)
