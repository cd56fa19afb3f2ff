"""Finding the line of the forward that made a node of the backward pass."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from compnets.engine.sandbox.places import Place, current_place

Gradients = tuple[Tensor | None, ...]
Suspicion = Callable[[Any, Gradients, Gradients], bool]  # of a node, from what it made and what it was given


class Origins(TorchFunctionMode):
    """Autograd numbers its nodes as they are made, so a node's number tells which call made it."""

    def __init__(self, paths: Mapping[int, str], is_suspect: Suspicion) -> None:
        super().__init__()
        self._paths, self._is_suspect = paths, is_suspect
        self._counts: list[int] = []
        self._places: list[Place] = []
        self.found: list[tuple[str, Place]] = []  # the suspects, in the order in which they ran

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._counts.append(torch._C._autograd._get_sequence_nr())
        self._places.append(current_place(self._paths))
        return result

    def watch(self, *outputs: Tensor) -> None:
        for node in _nodes(outputs):
            index = bisect_right(self._counts, node._sequence_nr())
            if index < len(self._places):
                node.register_hook(partial(self._after, node, self._places[index]))

    def _after(self, node: Any, place: Place, made: Gradients, given: Gradients) -> None:
        if self._is_suspect(node, made, given):
            self.found.append((node.name(), place))


def _nodes(outputs: tuple[Tensor, ...]) -> Iterator[Any]:
    seen, waiting = set(), [each.grad_fn for each in outputs]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
            yield node
