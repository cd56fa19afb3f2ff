"""Taking a deliberate cut in the gradient out of the comparison, so that the rest can still be checked.

Both kinds of cut remember a first run, at the point itself, and bend the runs beside it to match backward.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from compnets._support.errors import is_users_code
from compnets.engine.judge.gradient import generic_weights, linear_loss
from compnets.engine.law import (
    Inapplicable,
)
from compnets.engine.sandbox.dispatch import in_backward
from compnets.engine.sandbox.places import Place, current_place, is_models_code
from compnets.subjects.leaves import tensors_in

_DETACHES = (Tensor.detach, torch.detach, Tensor.data.__get__)  # type: ignore[attr-defined]


class _FirstRun:
    """The values of the first run, which later runs get back in the same order."""

    def __init__(self) -> None:
        self.is_first = True
        self._values: dict[object, list[Tensor]] = defaultdict(list)
        self._left: dict[object, Iterator[Tensor]] = {}

    def start(self, is_first: bool) -> None:
        self.is_first = is_first
        if is_first:
            self._values.clear()
        self._left = {key: iter(values) for key, values in self._values.items()}

    def value(self, key: object, now: Tensor) -> Tensor:
        if self.is_first:
            if not in_backward():  # where a checkpoint runs a block again
                self._values[key].append(now.detach().clone())
            return now.detach()
        first = next(self._left.get(key, iter(())), None)
        if first is None or first.shape != now.shape:
            raise Inapplicable("the model took another path beside the point")
        return first.clone()


class HeldDetaches(TorchFunctionMode):
    """What `detach` or `.data` returns stays what it was at the point, as backward takes it to."""

    def __init__(self, paths: Mapping[int, str], is_held: Callable[[Place], bool]) -> None:
        super().__init__()
        self._paths, self._is_held, self.first_run = paths, is_held, _FirstRun()
        self.places: dict[Place, None] = {}  # of all that cut a gradient, in order

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not (func in _DETACHES and args and args[0].requires_grad and torch.is_grad_enabled()):
            return result
        if _is_torchs_own():
            return result
        place = current_place(self._paths)
        self.places[place] = None
        return self.first_run.value(place, result) if self._is_held(place) else result


def _is_torchs_own() -> bool:
    """Whether a detach is bookkeeping, such as a checkpoint's, or one of ours."""
    file = sys._getframe(2).f_code.co_filename
    return not (is_models_code(file) or is_users_code(file))


class StandIns:
    """Each of these submodules is replaced by a linear map of its inputs and parameters, through its output.

    Gradients still pass through it, so what comes before it and after it is checked.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._modules, self.first_run = list(modules), _FirstRun()
        self._summaries: list[Tensor] = []
        self._without_graph: set[nn.Module] = set()

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for module in self._modules:
                hooks.enter_context(module.register_forward_pre_hook(self._before, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self._after))
            yield

    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not torch.is_grad_enabled():
            self._without_graph.add(module)
        sources = tensors_in((args, kwargs, list(module.parameters())), "")
        # An input without a gradient counts too, or a cut before this module would be exempted with it.
        moving = {name: x for name, x in sources.items() if x.is_floating_point() and not x.is_nested}
        count = sum(each.numel() for each in moving.values())
        self._summaries.append(linear_loss(moving) / max(count, 1) ** 0.5)

    def _after(self, module: nn.Module, args: Any, output: Any) -> Any:
        summary = self._summaries.pop()
        change = summary - self.first_run.value(module, summary)

        def stand_in(y: Tensor) -> Tensor:
            if not y.is_floating_point():
                return y
            first = self.first_run.value(module, y)
            if not y.requires_grad or module in self._without_graph:
                return first
            return first + (change * generic_weights(y.numel()).view(y.shape)).to(y)

        return tree_map_only(Tensor, stand_in, output)
