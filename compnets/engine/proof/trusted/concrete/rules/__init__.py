"""The rules, an operator each. An operator without one makes every output read all that its operands do."""

import torch
from torch._ops import OpOverload

from compnets.engine.proof.trusted.concrete.call import Rule, name_of
from compnets.engine.proof.trusted.concrete.rules import (
    attention,
    indexing,
    layers,
    movement,
    pointwise,
    products,
    reductions,
    sources,
    windows,
)

RULES: dict[str, Rule] = {
    **attention.RULES,
    **indexing.RULES,
    **layers.RULES,
    **movement.RULES,
    **pointwise.RULES,
    **products.RULES,
    **reductions.RULES,
    **sources.RULES,
    **windows.RULES,
}


def rule_for(operator: OpOverload) -> Rule | None:
    name = name_of(operator)
    if name in ("max", "min") and any(each.name == "other" for each in operator._schema.arguments):
        return pointwise.pointwise
    if name in RULES:
        return RULES[name]
    if torch.Tag.pointwise in operator.tags:
        return pointwise.pointwise
    return None
