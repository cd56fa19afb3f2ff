"""How labels line up with the tokens that a model is given."""

import torch
from torch import Tensor

SHIFTS = (0, 1, -1, 2, -2, 3, 4)  # the likeliest first
LEAST_AGREEMENT = 0.75  # for labels that lie ahead, which differ from the tokens at each document's end


def shift_between(labels: Tensor, tokens: Tensor, dim: int) -> int | None:
    """The s, if any, for which label t is token t + s along `dim`. A negative label is ignored."""
    if labels.shape != tokens.shape:
        return None
    for shift in SHIFTS:
        ahead = shifted(tokens, shift, dim)
        counts = (labels >= 0) & (ahead >= 0)
        if labels[counts].unique().numel() < 2:  # one value throughout fits every shift
            continue
        if (labels == ahead)[counts].double().mean() >= (LEAST_AGREEMENT if shift > 0 else 1):
            return shift
    return None


def shifted(tokens: Tensor, shift: int, dim: int) -> Tensor:
    """Token t + shift at each position t, and -1 where there is none."""
    places = torch.arange(tokens.shape[dim], device=tokens.device) + shift
    outside = places[(places < 0) | (places >= len(places))] - shift
    return tokens.long().roll(-shift, dim).index_fill(dim, outside, -1)
