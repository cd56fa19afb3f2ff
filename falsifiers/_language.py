"""What the CCT experiments share: the text, the model, the recipe at each scale, and the n-gram baseline."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from compnets import CompnetsError
from compnets.models import CCT
from compnets.protocols import PhasedTraining
from compnets.tasks import Corpus
from falsifiers._backbones import Pretraining
from falsifiers._data import real_file

GPT2 = "openai-community/gpt2"
BYTES_A_TOKEN = 1_146_846 / 249_887  # WikiText's validation split, in bytes and in GPT-2's tokens
DISABLED = ("scorer",)  # the paper's §8.1

_PAPER = PhasedTraining(without=DISABLED)
_BYTES = 256
_MOST_COUNTED = 50_000_000  # bytes of text for the n-gram counts, which must fit in memory

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Scale:
    pretraining: Pretraining | None  # without it the backbone is GPT-2
    recipe: PhasedTraining
    seeds: int

    def model(self, text: Corpus, seed: int, device: torch.device, *, causal: bool = True) -> CCT:
        if self.pretraining is None:
            return CCT.pretrained(GPT2, causal=causal)
        return CCT(self.pretraining.backbone(text, seed, device), causal=causal)


def _shortened(steps: int, batch_size: int, context: int, lr: float, windows: int) -> PhasedTraining:
    """The paper's recipe with fewer steps, and its three rates raised by one factor."""
    return PhasedTraining(
        steps=steps,
        batch_size=batch_size,
        context=context,
        lr=lr,
        backbone_lr=lr * _PAPER.backbone_lr / _PAPER.lr,
        embedding_lr=lr * _PAPER.embedding_lr / _PAPER.lr,
        validate_every=max(steps // 4, 1),
        validation_windows=windows,
        without=DISABLED,
    )


SCALES = {
    "smoke": Scale(Pretraining(16, 1, 10, 4, 8), _shortened(7, 4, 8, 3e-3, 4), seeds=1),
    "quick": Scale(Pretraining(32, 2, 300, 32, 32), _shortened(100, 16, 32, 3e-3, 32), seeds=3),
    "desk": Scale(Pretraining(64, 2, 2400, 48, 32), _shortened(860, 16, 32, 3e-3, 128), seeds=5),
    "large": Scale(Pretraining(256, 4, 4000, 64, 128), _shortened(2150, 32, 128, 1e-3, 128), seeds=5),
    "paper": Scale(None, _PAPER, seeds=3),
}


@cache
def texts(scale: str) -> tuple[Corpus, Corpus]:
    """Training and held-out text: WikiText where `COMPNETS_DATA` has it, or else Python's help topics."""
    held_out, whole = real_file("wikitext/wiki.valid.raw"), real_file("wikitext/wiki.train.raw")
    if scale == "paper":
        if not (whole and held_out):
            raise CompnetsError(
                "the paper's scale needs WikiText-103: "
                "put wiki.train.raw and wiki.valid.raw in $COMPNETS_DATA/wikitext"
            )
        tokenizer = CCT.pretrained(GPT2).tokenizer
        return Corpus(whole, tokenizer=tokenizer), Corpus(held_out, tokenizer=tokenizer)
    # The paper scores on the validation split alone, so the test split is free to double our small text.
    small = [real_file("wikitext/wiki.train.head1MB.raw"), real_file("wikitext/wiki.test.raw")]
    training = [whole] if whole and (scale == "large" or not small[0]) else [file for file in small if file]
    if training and held_out and scale != "smoke":
        return Corpus(training), Corpus(held_out)
    topics = Corpus()
    return topics.split(len(topics) // 10)


def ngram_loss(text: Corpus, windows: Tensor, order: int) -> float:
    """The loss of an interpolated Witten-Bell model of bytes, which like ours sees none before its window."""
    training, scored = text.windows(2).flatten()[:_MOST_COUNTED].numpy(), windows.numpy()
    chances = np.full((len(scored), scored.shape[1] - 1), 1 / _BYTES)  # [windows, T - 1]
    for size in range(1, min(order, scored.shape[1]) + 1):
        grams, counts = np.unique(_codes(training, size), return_counts=True)
        contexts, starts, followers = np.unique(grams // _BYTES, return_index=True, return_counts=True)
        asked = _codes(scored, size)[:, -chances.shape[1] :]
        count = _looked_up(grams, counts, asked)
        total = _looked_up(contexts, np.add.reduceat(counts, starts), asked // _BYTES)
        kinds = _looked_up(contexts, followers, asked // _BYTES).clip(min=1)  # an unseen context backs off
        shorter = chances[:, -asked.shape[1] :]
        shorter[...] = (count + kinds * shorter) / (total + kinds)
    return float(-np.log(chances).mean())


def _codes(tokens: Ints, size: int) -> Ints:
    """Each run of `size` bytes along the last axis, as one number."""
    runs = np.lib.stride_tricks.sliding_window_view(tokens, size, axis=-1)
    codes: Ints = runs @ _BYTES ** np.arange(size)[::-1]
    return codes


def _looked_up(keys: Ints, values: Ints, asked: Ints) -> Ints:
    """Zero where the sorted `keys` lack one."""
    places = np.searchsorted(keys, asked).clip(max=len(keys) - 1)
    return np.where(keys[places] == asked, values[places], 0)
