"""Dense attention with the arguments and results of `flex_attention`."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import flex_attention as flex

from compnets.engine.sandbox.flex.arguments import FollowingMask
from compnets.engine.sandbox.flex.blocks import allowed_pairs, surely_agrees, visits
from compnets.engine.sandbox.flex.pairs import evaluate

Kernel = Literal["fused", "eager"]
AS_RUN_BY = {
    "fused": "flex_attention ran as it does when compiled, where it obeys the block lists",
    "eager": "flex_attention ran as it does when not compiled, where it ignores the block lists",
}


@dataclass
class Flex:
    """The stand-in for one subject, and what it has met."""

    kernel: Kernel = "fused"
    was_called: bool = False
    has_block_mask: bool = False
    kernels_may_differ: bool = False

    @contextmanager
    def using(self, kernel: Kernel) -> Iterator[None]:
        before, self.kernel = self.kernel, kernel
        try:
            yield
        finally:
            self.kernel = before

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        score_mod: Callable[..., Tensor] | None = None,
        block_mask: flex.BlockMask | None = None,
        scale: float | None = None,
        enable_gqa: bool = False,
        return_lse: bool = False,
        kernel_options: dict[str, Any] | None = None,
        *,
        return_aux: Any = None,
    ) -> Any:
        self.was_called = True
        key, value = (_like_the_query(each, query, enable_gqa) for each in (key, value))
        sizes = (*query.shape[:3], key.shape[2])
        counts = None
        if block_mask is not None:
            is_contiguous = bool((kernel_options or {}).get("BLOCKS_ARE_CONTIGUOUS"))
            counts = self._counts(block_mask, sizes, query.device, is_contiguous)
        has_flags = counts is None or counts.dtype == torch.bool
        if score_mod is None and has_flags and not return_lse and return_aux is None:
            return F.scaled_dot_product_attention(query, key, value, counts, scale=scale)
        scores = _scores(query, key, scale, score_mod, counts)
        # Unlike softmax, it gives zeros for a query that may read no key, as both kernels do.
        output = torch._safe_softmax(scores, -1).to(value.dtype) @ value
        if return_aux is None:
            return (output, scores.logsumexp(-1)) if return_lse else output
        return output, flex.AuxOutput(
            scores.logsumexp(-1) if return_aux.lse else None,
            scores.amax(-1) if return_aux.max_scores else None,
        )

    def _counts(
        self, mask: flex.BlockMask, sizes: tuple[int, ...], device: Any, is_contiguous: bool
    ) -> Tensor:
        self.has_block_mask = True
        if isinstance(mask, FollowingMask):
            mask = mask.at(sizes, device)
        if mask.seq_lengths[0] != sizes[2] or mask.seq_lengths[1] != sizes[3]:
            raise ValueError(
                f"the block mask was made for {mask.seq_lengths[0]} queries and {mask.seq_lengths[1]} keys, "
                f"and is used with {sizes[2]} and {sizes[3]}"
            )
        allowed = allowed_pairs(mask.mask_mod, sizes, device)
        if not is_contiguous and surely_agrees(mask, allowed, sizes):
            return allowed.values
        self.kernels_may_differ = True
        if self.kernel == "eager":
            return allowed.values
        return visits(mask, allowed.values, sizes, contiguous=is_contiguous)


def _like_the_query(x: Tensor, query: Tensor, enable_gqa: bool) -> Tensor:
    """Keys or values, with one for each of the query's rows and heads."""
    if x.ndim != 4 or query.ndim != 4:
        raise ValueError("flex_attention takes [batch, heads, length, width] tensors")
    heads, own = query.shape[1], x.shape[1]
    if heads != own and (not enable_gqa or heads % own):
        raise ValueError(f"{heads} query heads do not fit {own} key heads, with enable_gqa={enable_gqa}")
    x = x if heads == own else x.repeat_interleave(heads // own, 1)
    return x.expand(query.shape[0], -1, -1, -1)


def _scores(
    query: Tensor,
    key: Tensor,
    scale: float | None,
    score_mod: Callable[..., Tensor] | None,
    counts: Tensor | None,
) -> Tensor:
    dtype = torch.promote_types(query.dtype, torch.float32)
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    scores = (query.to(dtype) @ key.to(dtype).mT).to(dtype) * scale
    if score_mod is not None:
        shape = scores.shape
        scores = evaluate(score_mod, shape, query.device, scores).values.to(dtype).expand(shape)
    if counts is None:
        return scores
    if counts.dtype != torch.bool:
        scores, counts = scores + counts.clamp(min=1).to(dtype).log(), counts > 0
    return torch.where(counts, scores, -math.inf)
