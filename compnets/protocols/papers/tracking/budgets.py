"""How much data and training a tracker gets."""

import math
from dataclasses import dataclass

from compnets._support.errors import unknown
from compnets.tasks.split import Split


@dataclass(frozen=True)
class Budget:
    name: str
    words: int
    length: int
    steps: int
    batch: int


BUDGETS = {
    budget.name: budget
    for budget in (
        Budget("paper", 200, 8, 25, 40),
        Budget("small", 200, 8, 300, 40),
        Budget("standard", 4000, 8, 1500, 64),
        Budget("fair", 5000, 32, 2000, 32),
    )
}

_VISITS = 20  # of each Cayley edge, on average, in the training words of a larger group
_MOST_EDGES, _FEWEST_WORDS = 200, 10_000  # past either, words of the budget's length do not cover the group
_SHORT, _LONG = 8, 32
_MOST_WORDS = 100_000
_STEPS_AN_EDGE, _LEAST_STEPS, _MOST_STEPS = 2, 600, 3000  # what A5 and S5 need, with room to spare
_FINAL_WORDS, _FINAL_STEPS = 1000, 1500


def budget_for(name: str, split: Split, supervision: str) -> Budget:
    """The named budget. All but the paper's grow where words of 8 tokens cannot cover the group."""
    if name not in BUDGETS:
        raise unknown("budget", name, BUDGETS)
    budget, edges = BUDGETS[name], len(split.group) * split.vocab
    if name == "paper":
        return budget
    words, length, steps = budget.words, budget.length, budget.steps
    if edges > _MOST_EDGES or split.count(_SHORT, training=True) < _FEWEST_WORDS:
        length = _LONG
        words = max(words, min(math.ceil(_VISITS * edges / length), _MOST_WORDS))
        steps = max(steps, min(_STEPS_AN_EDGE * edges, _MOST_STEPS), _LEAST_STEPS)
    if supervision == "final":  # one label a word, where prefix labels give one a token
        words, steps = max(words, _FINAL_WORDS), max(steps, _FINAL_STEPS)
    return Budget(name, words, length, steps, budget.batch)
