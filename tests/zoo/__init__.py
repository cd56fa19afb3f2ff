"""Faulty models, each beside a correct twin.

`PAIRS` has one entry for each public bug report that the laws cover, then faults that a careless search
would miss and sound models that a careless judge would accuse. Each class takes `faulty`.
"""

from tests.zoo import disguised, hidden, reported, stateful
from tests.zoo.hidden import OnePosition, ZeroGate
from tests.zoo.pairs import PAIRS, TOKENS, VOCAB, following, preceding
from tests.zoo.reported import ZeroFactors

__all__ = [
    "PAIRS",
    "TOKENS",
    "VOCAB",
    "OnePosition",
    "ZeroFactors",
    "ZeroGate",
    "disguised",
    "following",
    "hidden",
    "preceding",
    "reported",
    "stateful",
]
