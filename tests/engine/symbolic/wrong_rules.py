"""Rules that each claim too much, so that the tests of the right ones are seen to bite."""

from compnets.engine.proof.trusted.symbolic.rules import RULES, moves


def _tril_off_by_one(x, diagonal=0, tril=RULES["tril"]):
    return tril(x, diagonal - 1)


WRONG_RULES = {
    "flip": lambda x, *dims, **named: moves.alias(x, x, "never"),
    "roll": lambda x, *shifts, **named: moves.alias(x, x, "never"),
    "tril": _tril_off_by_one,
}
