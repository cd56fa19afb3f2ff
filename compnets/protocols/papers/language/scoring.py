"""Scoring a language model, with all its tokens at once or each from its prefix alone."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from compnets._support.errors import CompnetsError
from compnets._support.randomness import seeded
from compnets.protocols.training.supervised import blaming, logits_in

_AT_ONCE = 1024  # tokens; GPT-2's logits for them take 200 MB


def logits_of(model: Any, tokens: Tensor) -> Tensor:
    with blaming(f"on {tokens.shape[1]} tokens, the model"):
        returned = model(tokens)
    logits = logits_in(returned)
    if not isinstance(logits, Tensor) or logits.ndim != 3 or logits.shape[:2] != tokens.shape:
        got = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise CompnetsError(
            f"the output has the wrong shape: {list(tokens.shape)} tokens gave {got}, not [batch, "
            "time, vocab] logits"
        )
    return logits


def losses_of(logits: Tensor, targets: Tensor) -> Tensor:
    """In nats, with the shape of `targets`."""
    # Reading the largest token from a card would stall every training step, and scoring has tried the model.
    on_card = logits.requires_grad and targets.device != torch.device("cpu")
    if not on_card and (largest := int(targets.max())) >= logits.shape[-1]:
        raise CompnetsError(f"the text has token {largest}, but the model has {logits.shape[-1]} outputs")
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32)).flatten(0, -2)
    return nn.functional.cross_entropy(wide, targets.flatten(), reduction="none").view_as(targets)


def device_of(model: nn.Module) -> torch.device:
    return next((tensor.device for tensor in (*model.parameters(), *model.buffers())), torch.device("cpu"))


@torch.no_grad()
def teacher_forced(model: nn.Module, windows: Tensor) -> Tensor:
    """[windows, T - 1] losses from one forward a window, as perplexity is usually measured."""
    batches = windows.to(device_of(model)).split(max(_AT_ONCE // windows.shape[1], 1))
    return torch.cat([losses_of(_seeded(model, x)[:, :-1], x[:, 1:]) for x in batches]).double().cpu()


@torch.no_grad()
def from_prefixes(model: nn.Module, windows: Tensor) -> Tensor:
    """The same losses, with the model never given the token that it predicts, or any after it."""
    columns = [
        losses_of(_seeded(model, x[:, :end].contiguous())[:, -1], x[:, end])
        for x in windows.to(device_of(model)).split(max(_AT_ONCE // windows.shape[1], 1))
        for end in range(1, windows.shape[1])
    ]
    width = windows.shape[1] - 1
    return (
        torch.cat([torch.stack(columns[i : i + width], 1) for i in range(0, len(columns), width)])
        .double()
        .cpu()
    )


@torch.no_grad()
def with_other_future(model: nn.Module, windows: Tensor, end: int) -> Tensor:
    """[windows] losses of token `end`, when it and all after it are swapped for other text."""
    others = windows.flatten().roll(windows.numel() // 2 + 1).view_as(windows)
    swapped = torch.cat([windows[:, :end], others[:, end:]], dim=1)
    size, device = max(_AT_ONCE // windows.shape[1], 1), device_of(model)
    pairs = zip(swapped.to(device).split(size), windows[:, end].to(device).split(size), strict=True)
    return torch.cat([losses_of(_seeded(model, x)[:, end - 1], y) for x, y in pairs]).double().cpu()


def unigram_loss(windows: Tensor) -> float:
    """The loss of guessing each token from the frequencies of all the others, with Witten-Bell smoothing.

    >>> round(unigram_loss(torch.tensor([[0, 1] * 500])), 2)
    0.69
    """
    tokens, counts = windows[:, 1:].unique(return_counts=True)
    kinds, total = len(tokens), int(counts.sum())
    chances = (counts.double() - 1 + kinds / (int(tokens.max()) + 1)) / (total - 1 + kinds)
    return float(-(counts * chances.log()).sum() / total)


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))


def _seeded(model: nn.Module, tokens: Tensor) -> Tensor:
    with seeded(0):
        return logits_of(model.eval(), tokens)
