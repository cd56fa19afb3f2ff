"""Feeding a model an input in pieces: through a `stream` method, or through its forward's cache."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, pairwise
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from compnets._support.errors import CompnetsError
from compnets._support.references import method
from compnets.engine.law import Profile, Tensors
from compnets.engine.sandbox.calling import as_real
from compnets.engine.sandbox.sandbox import Setting
from compnets.laws.shipping.caches import Cached, cache_argument
from compnets.subjects.axes import RETURN
from compnets.subjects.leaves import tensors_in
from compnets.subjects.modules import parameters_of, positional_names, takes

DEEPEST = 4  # objects inside one another that a state is searched through

Step = Callable[[Tensors, int, int, Any], tuple[Tensors, Any]]  # the whole input, a piece's ends, the state


def can_stream(profile: Profile) -> bool:
    return bool(profile.subject.stream or method(profile.sandbox.module, "stream"))


class Stream:
    def __init__(self, profile: Profile, axis: str) -> None:
        self._profile, self._sandbox, self._axis = profile, profile.sandbox, axis
        self._layouts = profile.outputs | profile.train_outputs
        self._only: str | None = None  # the output that a stream of one tensor gives
        self.cached = None
        if not can_stream(profile):
            if not cache_argument(self._sandbox.module):
                raise CompnetsError(
                    "streaming needs a method stream(x, state) that returns (y, state), a forward that takes "
                    "a cache, or Subject(..., stream=...)"
                )
            self.cached = Cached(profile, axis)
        self._step: Step = self.cached.step if self.cached else self._streamed
        if not self.cached:
            self._find_the_output()

    def run(self, values: Tensors, sizes: list[int]) -> tuple[Tensors, Any]:
        """The outputs joined along the axis, and the last state."""
        state, outputs = None, []
        for start, stop in pairwise([0, *accumulate(sizes)]):
            y, state = self._step(values, start, stop, state)
            outputs.append(y)
        joined = {}
        for name in outputs[0]:
            dims = self._layouts[name].dims(self._axis)
            if len(dims) == 1:
                joined[name] = torch.cat([each[name] for each in outputs], dims[0])
        return joined, state

    def _streamed(self, values: Tensors, start: int, stop: int, state: Any) -> tuple[Tensors, Any]:
        y, state = self._call(self._profile.signature.span(values, self._axis, start, stop), state)
        if self._only:
            return {self._only: as_real(*tensors_in(y, RETURN).values()).clone()}, state
        return self._sandbox.caller.outputs(y), state

    def _call(self, piece: Tensors, state: Any) -> tuple[Any, Any]:
        module, adapter = self._sandbox.module, self._profile.subject.stream
        function = partial(adapter, module) if adapter else method(module, "stream")
        args, kwargs = _arguments(function, *self._sandbox.caller.form.arguments(piece), state)
        returned = function(*args, **kwargs)
        if not (
            isinstance(returned, tuple | list) and len(returned) == 2 and tensors_in(returned[0], RETURN)
        ):
            raise CompnetsError("stream must return a pair: the output, and the state")
        return returned[0], returned[1]

    def _find_the_output(self) -> None:
        """A stream may give one tensor where the forward wraps it, or returns more. It is the nearest."""
        profile, sandbox = self._profile, self._sandbox
        sandbox.load(Setting())
        length = profile.resizer.nearest(self._axis, 3 * profile.sizes[self._axis][0])
        values = sandbox.prepare(profile.resizer.sample({self._axis: length}))
        found = tensors_in(sandbox.run(lambda x: self._call(x, None)[0], values), RETURN)
        timed = profile.outputs_with(self._axis)
        if len(found) == 1 and found.keys().isdisjoint(timed):
            whole, y = sandbox.forward(values), as_real(*found.values())
            gaps = {
                name: float((whole[name] - y).abs().max()) for name in timed if whole[name].shape == y.shape
            }
            self._only = min(gaps, key=gaps.__getitem__, default=timed[0])


def _arguments(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], state: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The inputs by name if the function knows their names, else in their order, else as one `x`."""
    spare = [name for name in positional_names(function) if name not in kwargs]
    ways: list[tuple[tuple[Any, ...], dict[str, Any]]] = [((*args, state), kwargs)]
    if not args:
        knows_all = kwargs.keys() <= parameters_of(function).keys()
        ways = [((), kwargs | {name: state}) for name in ("state", *(spare[:1] if knows_all else ()))]
        ways.append(((*kwargs.values(), state), {}))
    ways.append(((args or kwargs, state), {}))
    if not parameters_of(function):  # a scripted method has no signature to ask
        return ways[0]
    return next((way for way in ways if takes(function, *way[0], **way[1])), ways[0])


def state_tensors(state: Any) -> list[Tensor]:
    """The tensors of a state, which may be any object, such as a cache with a list of layers."""
    return [tensor for tensor in _held(state, DEEPEST) if tensor.numel()]


def _held(value: Any, depth: int) -> Iterator[Tensor]:
    for leaf in tree_leaves(value):
        if isinstance(leaf, Tensor):
            yield leaf
        elif depth and not isinstance(leaf, nn.Module | type | ModuleType):
            slots = [getattr(leaf, name, None) for name in getattr(type(leaf), "__slots__", ())]
            yield from _held([getattr(leaf, "__dict__", None), slots], depth - 1)
