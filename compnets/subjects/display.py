"""Inputs as text, in their own terms."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from torch import Tensor

from compnets.subjects.graphs import Edges, edge_axis
from compnets.subjects.inputs import INPUT
from compnets.subjects.leaves import Tensors
from compnets.subjects.signature import Signature

ROWS, ITEMS = 4, 12  # what fits on a line
LONGEST_REPEAT = 4


def show_tensor(x: Any) -> str:
    """A tensor on one line, with long runs and the middle of long axes abbreviated."""
    widths = {1: (ITEMS,), 2: (ROWS, ITEMS)}.get(x.ndim, (2, ROWS, ROWS))
    if x.ndim > len(widths):  # an image or a video: one corner stands for it
        corner = x[(0,) * (x.ndim - len(widths))].tolist() if x.numel() else []
        return f"shape {list(x.shape)}, starting {_show(corner, widths)}"
    return _show(x.tolist(), widths)


def show_shapes(values: Mapping[str, Tensor]) -> str:
    if not values:
        return "the prover's inputs of unknown size"
    if len(values) == 1:
        return f"an input of shape {list(next(iter(values.values())).shape)}"
    return "inputs of shapes " + ", ".join(f"{name} {list(value.shape)}" for name, value in values.items())


def show_input(signature: Signature, values: Tensors) -> str:
    return "; ".join(show_calls(signature, [values]))


def show_calls(signature: Signature, calls: Sequence[Tensors]) -> list[str]:
    """Each leaf by name. A later call shows only what differs, with a prime for each call."""
    if list(signature.leaves) == [INPUT]:
        return list(dict.fromkeys(show_tensor(call[INPUT]) for call in calls))
    lines, primes = [], ""
    for index, call in enumerate(calls):
        changed = {
            n: text
            for n, text in _shown(signature, call).items()
            if not (index and _same(call[n], calls[0][n]))
        }
        lines += [f"{name}{primes} = {text}" for name, text in changed.items()]
        primes += "'" * bool(changed)
    return lines


def _shown(signature: Signature, values: Tensors) -> dict[str, str]:
    texts = {name: show_tensor(values[name]) for name in signature.leaves}
    for leaf, edges in signature.of_kind(Edges):
        if edges.width == 2 and len(edges.ends) == 1:
            pairs = [f"{a}->{b}" for a, b in signature.ends(values, edge_axis(leaf)).T.tolist()]
            texts[leaf.name] = f"edges {_show(pairs, (ITEMS,))}"
    return texts


def _show(value: Any, widths: tuple[int, ...]) -> str:
    if not isinstance(value, list):
        return f"{value:.3g}" if isinstance(value, float | complex) else str(value)
    items: list[str] = []
    for text, run in groupby(_show(item, widths[1:]) for item in value):
        count = len(list(run))
        items += [f"{text} (x{count})"] if count > LONGEST_REPEAT else [text] * count
    half = widths[0] // 2
    if len(items) > widths[0]:
        items = [*items[:half], "...", *items[-half:]]
    return f"[{', '.join(items)}]"


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool((first == second).all())
