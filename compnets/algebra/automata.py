"""The automaton that a model says it is."""

from typing import Any

import numpy as np

from compnets._support.errors import CompnetsError
from compnets._support.references import method
from compnets.algebra.factors import Ints
from compnets.algebra.groups import Group
from compnets.algebra.word_search import Predict, run_automaton, search_black_box

_WORDS = 256  # of a length, at most: enough for every word of four letters out of four


def declared_transitions(model: object, group: Group) -> Ints | None:
    """The [classes, vocab] table from the model's method `transitions()`, if it has one that gives one."""
    transitions = method(model, "transitions")
    declared: Any = transitions and transitions()
    if declared is None:
        return None
    table, wanted = (
        np.array(declared.tolist() if hasattr(declared, "tolist") else declared),
        (len(group), len(group.letters)),
    )
    if table.shape != wanted or table.dtype.kind != "i" or not 0 <= table.min() <= table.max() < len(group):
        raise CompnetsError(
            f"transitions() must give {list(wanted)} labels: the next one for each label and token"
        )
    return table


def require_agreement(group: Group, transitions: Ints, predict: Predict, lengths: range) -> None:
    """A certificate is about the automaton alone, so the model's forward is tested against it."""

    def differs(words: Ints) -> Ints:
        return np.asarray(predict(words) != run_automaton(transitions, group.identity, words))

    if word := search_black_box(
        len(group.letters), differs, lengths, np.random.default_rng(0), words=_WORDS
    ).word:
        raise CompnetsError(f"the model's forward and its transitions() disagree on the word {list(word)}")
