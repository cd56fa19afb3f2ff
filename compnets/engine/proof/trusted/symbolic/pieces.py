"""`torch.cat([f(a, b) for a, b in zip(x.split(n), y.split(n))])`, which libraries write to save memory.

The number of pieces depends on the size, so Python cannot be followed through them. But if `f` treats each
row alone, the result is `f(x, y)` however they are cut, and one piece stands for all. The source shows that
the loop has that form and no memory, and `Pieces` sees that `f` is made of row-wise functions only.
"""

import ast
import linecache
from collections.abc import Sequence
from functools import cache
from typing import Any

from compnets.engine.proof.trusted.stops import Unsupported
from compnets.engine.proof.trusted.symbolic.graph import Node
from compnets.engine.proof.trusted.symbolic.rules import pointwise
from compnets.engine.proof.trusted.symbolic.rules.moves import listed

_PLAIN_SYNTAX = (ast.Name, ast.Constant, ast.Attribute, ast.BinOp, ast.UnaryOp, ast.Call, ast.keyword)
_CASTS = frozenset({"to", "float", "type_as"})


@cache
def is_split_to_be_joined(file: str, line: int) -> bool:
    """Whether a split on this line feeds such a comprehension."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return False
    splits = [
        each
        for each in ast.walk(tree)
        if isinstance(each, ast.Call)
        and _calls(each, "split")
        and each.lineno <= line <= (each.end_lineno or 0)
    ]
    fed = [split for each in ast.walk(tree) if _calls(each, "cat") for split in _splits_of(each)]
    return bool(splits) and all(each in fed for each in splits)


def _calls(node: Any, name: str) -> Any:
    return isinstance(node, ast.Call) and getattr(node.func, "attr", getattr(node.func, "id", "")) == name


def _splits_of(join: Any) -> list[ast.expr]:
    loop = join.args[0] if join.args else None
    if not isinstance(loop, ast.ListComp) or len(loop.generators) > 1 or loop.generators[0].ifs:
        return []
    source: Any = loop.generators[0].iter
    parts = source.args if _calls(source, "zip") else [source]
    inner = [each for each in ast.walk(loop.elt) if isinstance(each, ast.expr | ast.keyword)]
    # Only a tensor's methods are called, and they keep nothing from one piece to the next.
    calls = [each.func for each in inner if isinstance(each, ast.Call)]
    is_plain = all(isinstance(each, _PLAIN_SYNTAX) for each in inner)
    has_methods_only = all(isinstance(each, ast.Attribute) and each.attr in _METHODS for each in calls)
    return parts if is_plain and has_methods_only and all(_calls(each, "split") for each in parts) else []


_METHODS = frozenset({"unsqueeze", "sum", "mean", *_CASTS, *pointwise.NAMES})


class Pieces:
    """From the first split to the `cat`."""

    def __init__(self, rows: object, step: object) -> None:
        self._cut, self._pieces = (rows, step), set[Node]()

    def add(self, piece: Node, step: object) -> None:
        if (piece.shape[0], step) != self._cut:
            raise Unsupported("tensors that are cut together have different pieces")
        self._pieces.add(piece)

    def follow(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        nodes = [each for each in (*args, *kwargs.values()) if isinstance(each, Node)]
        if name in ("unsqueeze", "sum", "mean"):
            dims = listed([args[1] if args[1:] else kwargs.get("dim", 0)])
            is_row_wise = all(
                type(dim) is int and dim % max(result.ndim, nodes[0].ndim) for dim in dims
            ) and bool(dims)
        else:
            is_row_wise = name in _METHODS and all(
                each.ndim == result.ndim if each in self._pieces else each.ndim < result.ndim
                for each in nodes
            )
        if not (is_row_wise and nodes and not self._pieces.isdisjoint(nodes)):
            raise Unsupported("the pieces of a split are not treated row by row")
        self._pieces.add(result)

    def require_joined(self, tensors: Sequence[Node], dim: int = 0) -> None:
        if dim or not self._pieces.issuperset(tensors):
            raise Unsupported("the pieces of a split are joined along another dimension")
