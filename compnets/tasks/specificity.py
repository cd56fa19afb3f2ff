"""How often a change of order changes a word's product. These rates describe the data, not a model."""

from functools import reduce

import numpy as np

from compnets.algebra.factors import Ints
from compnets.tasks.patterns import commutator
from compnets.tasks.split import Split

_WORDS, _LENGTH = 500, 32


def specificity(split: Split, rng: np.random.Generator) -> dict[str, float]:
    """No pair of words is rejected and drawn again: that would force a rate to be 1."""
    group, vocab = split.group, split.vocab
    letters = np.array(group.letters)

    def product(*parts: Ints) -> Ints:
        return reduce(group.multiply, np.column_stack(parts).T)

    def changes(first: Ints, second: Ints) -> float:
        before, after = letters[rng.integers(vocab, size=(2, len(first), _LENGTH // 2))]
        return float(np.mean(product(before, first, after) != product(before, second, after)))

    words = letters[rng.integers(vocab, size=(_WORDS, _LENGTH))]
    cancelling = np.column_stack([words[:, : _LENGTH // 2], group.inverse(words[:, : _LENGTH // 2])[:, ::-1]])
    firsts = rng.integers(vocab, size=_WORDS)
    pairs = letters[np.column_stack([firsts, (firsts + rng.integers(1, vocab, size=_WORDS)) % vocab])]
    held_out = [letters[None, list(word)] for pattern in split.patterns for word in pattern.words]
    clashes = rng.permutation(group._clashes)[:20].tolist()
    commutators = [letters[None, list(commutator(group, a, b))] for a, b in clashes]
    return {
        "commutator inserted": float(np.mean([changes(word, word[:, :0]) for word in commutators] or [0.0])),
        "inverse shuffled": changes(cancelling, rng.permuted(cancelling, axis=1)),
        "generator pair swapped": changes(pairs, pairs[:, ::-1]),
        "word reversed": changes(words, words[:, ::-1]),
        "same multiset shuffled": changes(words, rng.permuted(words, axis=1)),
        "held-out pattern reversed": float(np.mean([changes(word, word[:, ::-1]) for word in held_out])),
    }
