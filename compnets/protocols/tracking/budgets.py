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


def budget_for(name: str, split: Split, supervision: str) -> Budget:
    """The named budget. All but the paper's grow where words of 8 tokens cannot cover the group."""
    if name not in BUDGETS:
        raise unknown("budget", name, BUDGETS)
    budget, edges = BUDGETS[name], len(split.group) * split.vocab
    if name == "paper":
        return budget
    words, length, steps = budget.words, budget.length, budget.steps
    if edges > 200 or split.count(8, training=True) < 10_000:
        length = 32
        words = max(words, min(math.ceil(_VISITS * edges / length), 100_000))
        steps = max(steps, min(2 * edges, 3000), 600)
    if supervision == "final":  # one label a word, where prefix labels give one a token
        words, steps = max(words, 5 * BUDGETS["small"].words), max(steps, 1500)
    return Budget(name, words, length, steps, budget.batch)
