"""Short ways to write how an experiment stands to its paper."""

from compnets.protocols import Condition


def followed(what: str, paper: str) -> Condition:
    return Condition(what, paper=paper, ours="The same.", same=True)


def chosen(what: str, paper: str, ours: str) -> Condition:
    """We follow all that the paper says, and `ours` is what we chose where it is silent or withholds."""
    return Condition(what, paper=paper, ours=ours, same=None)


def changed(what: str, paper: str, ours: str) -> Condition:
    return Condition(what, paper=paper, ours=ours, same=False)


def unless(differs: bool, condition: Condition, ours: str) -> Condition:
    """`condition`, unless this run differs from the paper, as it does at a small scale."""
    return changed(condition.what, condition.paper, ours) if differs else condition
