"""A function of torch that has no rule. Each element of its result may read all that it is given.

That takes the result's shape, which a meta kernel gives if no size is unknown, as in a function of weights,
or if the result is one number, as a loss is.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from compnets.engine.proof.trusted.stops import Unsupported
from compnets.engine.proof.trusted.symbolic import graph, terms
from compnets.engine.proof.trusted.symbolic.graph import Mix, Node
from compnets.engine.proof.trusted.symbolic.rules import mixing, pointwise

NO_RULE = "it has no rule for unknown sizes"
SOME_SIZE = 12


def unknown(name: str, kernel: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
    given = tree_leaves([args, kwargs])
    nodes = [each for each in given if isinstance(each, Node)]
    # An operator of somebody's own may keep state, and one that reads memory by its layout is no function.
    if (
        type(kernel).__module__ != "builtins"
        or "stride" in name
        or any(map(pointwise.is_operand, [each for each in given if not isinstance(each, Node)]))
    ):
        raise Unsupported(NO_RULE)

    def stand_in(node: Node) -> Tensor:
        shape = [
            terms.substitute(size, lambda atom: SOME_SIZE if atom.op == "size" else None)
            for size in node.shape
        ]
        return torch.empty(shape, dtype=node.dtype, device="meta")

    try:
        meta_args, meta_kwargs = tree_map_only(Node, stand_in, (args, kwargs))
        result = kernel(*meta_args, **meta_kwargs)
    except Exception:
        raise Unsupported(NO_RULE) from None
    is_fixed = not any(terms.sizes_in(size) for node in nodes for size in node.shape)
    memory = {
        each.untyped_storage() for each in tree_leaves([meta_args, meta_kwargs]) if isinstance(each, Tensor)
    }
    results = tree_leaves(result)
    if not all(
        isinstance(y, Tensor) and (is_fixed or not y.ndim) and y.untyped_storage() not in memory
        for y in results
    ):
        raise Unsupported(NO_RULE)
    settings = repr(tree_map(lambda each: None if isinstance(each, Node) else each, (args, kwargs)))
    reads = [(mixing.whole(node), ()) for node in nodes]

    def mixed(y: Tensor) -> Node:
        place = [each is y for each in results].index(True)
        return Mix(
            (name, settings, place),
            y.shape,
            y.dtype,
            lambda at: reads,
            lambda at: at,
            wild=graph.may_be_extreme(*nodes),
        )

    return tree_map_only(Tensor, mixed, result)
