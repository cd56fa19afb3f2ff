"""Gate C: how nearly a tracker is a homomorphism. All four measures come from its logits alone."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from compnets.algebra.factors import Ints
from compnets.protocols.papers.tracking.reading import MOST_LOGITS, Reader
from compnets.tasks.patterns import commutator
from compnets.tasks.split import Split

TEMPERATURES = (0.25, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0)
MEASURES = ("accuracy", "homomorphism error", "state drift", "commutator gap")
_WORDS = 50  # the paper's, for each seed
_COMMUTATORS = 12


def diagnose(
    model: nn.Module, split: Split, device: torch.device, lengths: Sequence[int], seed: int
) -> list[dict[str, float | None]]:
    """A row for each length and, if the model has a `temperature`, for each temperature of the sweep."""
    own = getattr(model, "temperature", None)
    sweeps = isinstance(own, int | float)
    rows: list[dict[str, float | None]] = []
    try:
        for temperature in TEMPERATURES if sweeps else (None,):
            if sweeps:
                vars(model)["temperature"] = temperature
            reader = Reader(model, split.group, device)
            for length in lengths:
                values = _measure(reader, split, length, np.random.default_rng(seed))
                finite = (value if np.isfinite(value) else None for value in values)
                rows.append(
                    {"temperature": temperature, "length": length, **dict(zip(MEASURES, finite, strict=True))}
                )
    finally:
        if sweeps:
            vars(model)["temperature"] = own
    return rows


def _measure(reader: Reader, split: Split, length: int, rng: np.random.Generator) -> tuple[float, ...]:
    group = split.group

    def beliefs(words: Ints) -> tuple[Tensor, float]:
        """The distribution after each word, and its mean distance on the way from being sure of a label."""
        last, doubt = [], 0.0
        at_once = MOST_LOGITS // len(group) if reader.method == "stream" else None
        for logits in reader.logits(words, tokens=at_once):
            probabilities = logits.float().softmax(-1).cpu()
            last.append(probabilities[:, -1].clone())
            doubt += float((1 - probabilities.amax(-1)).sum())
        return torch.cat(last), doubt / words.size

    words = np.concatenate(list(split.test_words(_WORDS, length, rng)), axis=1)
    whole, drift = beliefs(words)
    halves = (beliefs(half)[0].argmax(-1).numpy() for half in np.array_split(words, 2, axis=1))
    composed = group.multiply(*halves)
    gaps = []
    for a, b in group._clashes[:_COMMUTATORS].tolist():
        # Against a word for the identity that has the same letters: a a^-1 b b^-1.
        trivial = (a, *group._spell_inverse(a), b, *group._spell_inverse(b))
        ends = beliefs(np.array([commutator(group, a, b), trivial]))[0]
        gaps.append(float((ends[0] - ends[1]).abs().sum() / 2))
    return (
        float(np.mean(whole.argmax(-1).numpy() == group._product(words))),
        float(np.mean(whole.argmax(-1).numpy() != composed)),
        drift,
        float(np.mean(gaps)) if gaps else float("nan"),
    )
