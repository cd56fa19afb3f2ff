"""A user's pattern as a formula. It is written with tensor operators, so it is traced as a model is."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from compnets.engine.proof.trusted.holdings import Precedents
from compnets.engine.proof.trusted.stops import Unsupported
from compnets.engine.proof.trusted.symbolic import terms
from compnets.engine.proof.trusted.symbolic.graph import Node, Rearranged, known
from compnets.engine.proof.trusted.symbolic.inputs import Unknowns
from compnets.engine.proof.trusted.symbolic.regions import Forward, explore
from compnets.engine.proof.trusted.symbolic.rules.moves import put
from compnets.engine.proof.trusted.symbolic.terms import Expr
from compnets.subjects.axes import BATCH

_ROW = terms.index("a pattern's row")


def as_formula(
    function: Callable[..., Any], count: int, inputs: Unknowns, held: Sequence[str] = ()
) -> Callable[..., Expr]:
    """`function` takes `count` positions and a row of each `held` input. The result takes the row first."""
    positions = [terms.index(f"a pattern's position {place}") for place in range(count)]
    nodes = [known((1,), torch.int64, lambda at, each=each: each) for each in positions]  # type: ignore[misc]
    arguments = {
        str(place): node for place, node in enumerate([*nodes, *[_row(inputs, name) for name in held]])
    }

    def run(traced: Callable[..., Any]) -> Any:
        return traced(lambda values: {"": function(*values.values())}, {})

    region, *others = explore(
        Forward(run, nn.Module(), [function], torch.device("cpu")), arguments, Precedents()
    )
    result = region.outputs.get("")
    formula = result.formula((0,)) if result and result.shape == (1,) else None
    if formula is None or others or region.path.stop or not terms.is_exact(formula):
        raise Unsupported("the pattern, or how outputs line up with inputs, is no formula of the positions")
    return lambda row, *at: terms.substitute(
        formula, dict(zip([_ROW, *positions], [row, *at], strict=True)).get
    )


def _row(inputs: Unknowns, name: str) -> Node:
    if name not in inputs.nodes:
        raise Unsupported(f"the pattern reads {name}, which is fixed")
    node = inputs.nodes[name]
    if BATCH not in inputs.signature.axes[name]:
        return node
    dim = inputs.signature.axes[name].dims(BATCH)[0]
    return Rearranged(node, put(node.shape, dim), lambda at: (*at[:dim], _ROW, *at[dim:]))
