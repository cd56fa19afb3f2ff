"""The table of rules, by the name of torch's function. CONTRIBUTING.md says how to add one."""

from collections.abc import Callable
from typing import Any

from compnets.engine.proof.trusted.symbolic.rules import indexing, layers, mixing, moves, pointwise, sources

RULES: dict[str, Callable[..., Any]] = {
    **moves.RULES,
    **pointwise.RULES,
    **sources.RULES,
    **mixing.RULES,
    **layers.RULES,
    **indexing.RULES,
}
