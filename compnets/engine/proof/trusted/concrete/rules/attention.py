"""Softmax, which turns a mask into known zeros, and the kernels that fuse it with two products."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from compnets.engine.proof.trusted.concrete.call import Call, Rule, dims_of
from compnets.engine.proof.trusted.concrete.rules.products import through
from compnets.engine.proof.trusted.concrete.rules.reductions import running
from compnets.engine.proof.trusted.concrete.shadow import (
    Shadow,
    converted,
    union,
    with_rank,
)
from compnets.engine.proof.trusted.stops import ACTIVATION_BOUND, BOUNDED, FINITE

# A score must be this far below another to weigh exactly nothing: the other may be as low as minus the
# bound, and in a fused kernel an activation is still to be added to both.
_OUTWEIGHED = 4 * ACTIVATION_BOUND


def masked_out(call: Call, scores: Shadow, dim: int, present: Tensor | None = None) -> Tensor:
    """Where softmax surely gives zero. A finite mask does so only in a row that surely keeps another score.

    A row that is masked throughout by a finite value goes uniform, and reads every position.
    """
    infinite = scores.most == -math.inf
    if infinite.any():
        call.assume(FINITE)
    finite = scores.known & (scores.most < -ACTIVATION_BOUND) & ~infinite
    if not finite.any():
        return infinite
    ordinary = ~scores.known & (not scores.huge) & ~scores.extreme
    floor = torch.where(ordinary, -ACTIVATION_BOUND, scores.least)
    if present is not None:
        floor = floor.where(present, -math.inf)
    best = floor.amax(dim, keepdim=True) if floor.ndim else floor
    outweighed = finite & (scores.most < 2 * best.clamp(max=0) - _OUTWEIGHED)
    if outweighed.any():
        call.assume(BOUNDED)
    return infinite | outweighed


def _softmax(call: Call) -> Shadow:
    scores = call.of(call["self"])
    weights = replace(scores.along(dims_of(call["dim"], call.output.ndim)), huge=False)
    if not scores.bounded or call.output.dtype.itemsize < call["self"].dtype.itemsize:
        return weights
    zero = masked_out(call, scores, call["dim"])
    if call.name == "_softmax" and zero.ndim:  # a row of -inf alone is NaN; `_safe_softmax` makes it zero
        zero = zero & ~zero.all(call["dim"], keepdim=True)
    elif call.name == "_softmax":
        return weights
    return weights.fixed(zero, 0)


def _log_softmax(call: Call) -> Shadow:
    return call.of(call["self"]).along(dims_of(call["dim"], call.output.ndim))


def _fused(call: Call) -> list[Shadow] | None:
    """query [batch, heads, rows, width] with key and value [batch, heads or fewer, columns, width]."""
    query, key, value = call["query"], call["key"], call["value"]
    mask = call["attn_mask"]
    if query.ndim != 4 or (mask is not None and not mask.is_floating_point()):
        return None
    rows, columns = query.shape[2], key.shape[2]
    shared_heads = [1] if key.shape[1] != query.shape[1] else []
    seen = union(call.of(key), call.of(value)).along([*shared_heads, 3])
    result = call.of(query).along([3])
    causal = call["is_causal"]
    if seen.huge or result.huge or (mask is None and not causal):
        result = union(result, seen.along([2]), call.others(query, key, value))
    elif mask is None:
        call.assume(FINITE)
        last = torch.arange(rows).clamp(max=columns - 1)
        before = running(seen, 2).each(lambda field: field[:, :, last] if field.shape[2] > 1 else field)
        result = union(result, before)
    else:
        bias = call.of(mask).each(lambda field: with_rank(field, 4))
        present = torch.ones(rows, columns, dtype=torch.bool).tril() if causal else torch.tensor(True)
        live = with_rank(present & ~masked_out(call, bias, -1, present), 4)
        if causal:
            call.assume(FINITE)
        result = union(result, through(live, seen), replace(bias.along([3]), huge=False))
    # The others are statistics and seeds for the backward pass.
    rest = call.others()
    return [result, *[rest] * (len(call.outputs) - 1)]


def _fast_path(call: Call) -> list[Shadow] | None:
    """nn.MultiheadAttention and nn.TransformerEncoderLayer without gradients, on [batch, time, width].

    Their kernels hide every position at which the mask is not zero.
    """
    tensors = [call[name] for name in ("src", "query", "key", "value") if name in call.arguments]
    mask, (batch, length, _) = call["mask"], tensors[0].shape
    if any(tensor.shape != tensors[0].shape for tensor in tensors):
        return None
    tokens = union(*map(call.of, tensors)).along([2])
    result = union(tokens, replace(call.others(*tensors), huge=False))
    live = torch.ones(1, 1, 1, dtype=torch.bool)
    if mask is not None and not tokens.huge:
        shadow = converted(call.of(mask), torch.bool)
        hidden = with_rank(shadow.known & ~shadow.zero, mask.ndim)
        if call["mask_type"] == 1 and mask.shape == (batch, length):  # padding
            live = ~hidden[:, None]
        elif call["mask_type"] == 0 and mask.shape == (length, length):
            live = ~hidden[None]
        elif call["mask_type"] == 2 and mask.ndim == 4:  # both, for each head
            live = ~hidden.all(1)
        call.assume(FINITE)
    return [union(result, through(live, tokens)), *[call.others()] * (len(call.outputs) - 1)]


RULES: dict[str, Rule] = {
    **dict.fromkeys(["_softmax", "_safe_softmax"], _softmax),
    "_scaled_dot_product_flash_attention_for_cpu": _fused,
    **dict.fromkeys(["_native_multi_head_attention", "_transformer_encoder_layer_fwd"], _fast_path),
    "_log_softmax": _log_softmax,
}
