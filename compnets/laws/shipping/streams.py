"""Feeding a model an input in pieces: through a `stream` method, or through its forward's cache."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate, pairwise
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from compnets._support.errors import CompnetsError
from compnets._support.references import method
from compnets.engine.law import (
    Profile,
    Tensors,
)
from compnets.engine.sandbox.calling import as_real
from compnets.engine.sandbox.sandbox import ModelRaised, Setting
from compnets.subjects.axes import RETURN
from compnets.subjects.leaves import tensors_in
from compnets.subjects.modules import forward_of, parameters_of
from compnets.subjects.structure import Padding

# The names under which transformers' models take and return a cache.
CACHES = ("cache", "past_key_values", "cache_params", "state", "mems", "past_buckets_states")
DEEPEST = 4  # objects inside one another that a state is searched through


def cache_argument(module: nn.Module) -> str | None:
    """Of a forward that caches as transformers' models do."""
    parameters = parameters_of(forward_of(module))
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    if "use_cache" not in parameters and not (takes_any and hasattr(module, "config")):
        return None
    return next((name for name in CACHES if name in parameters), None)


def can_stream(profile: Profile) -> bool:
    return bool(profile.subject.stream or method(profile.sandbox.module, "stream"))


class Stream:
    def __init__(self, profile: Profile, axis: str) -> None:
        self._profile, self._sandbox, self._axis = profile, profile.sandbox, axis
        self.cache_argument = None if can_stream(profile) else cache_argument(self._sandbox.module)
        if not (can_stream(profile) or self.cache_argument):
            raise CompnetsError(
                "streaming needs a method stream(x, state) that returns (y, state), a forward that takes a "
                "cache, or Subject(..., stream=...)"
            )
        self._is_given_a_cache = self._takes_whole_text = False
        if self.cache_argument:
            self._learn_conventions()

    def run(self, values: Tensors, sizes: list[int]) -> tuple[Tensors, Any]:
        """The outputs joined along the axis, and the last state."""
        signature, state, outputs = self._profile.signature, None, []
        for start, stop in pairwise([0, *accumulate(sizes)]):
            piece = signature.span(values, self._axis, 0 if self._takes_whole_text else start, stop)
            if self.cache_argument:  # beside a cache, a mask covers all the positions so far
                so_far = signature.span(values, self._axis, 0, stop)
                piece |= {leaf.name: so_far[leaf.name] for leaf, _ in signature.of_kind(Padding)}
            y, state = self._cached(piece, state) if self.cache_argument else self._streamed(piece, state)
            outputs.append(y)
        joined = {}
        for name in outputs[0]:
            dims = self._profile.outputs[name].dims(self._axis)
            if len(dims) == 1:
                joined[name] = torch.cat([each[name] for each in outputs], dims[0])
        return joined, state

    def _streamed(self, piece: Tensors, state: Any) -> tuple[Tensors, Any]:
        module, adapter = self._sandbox.module, self._profile.subject.stream
        args, kwargs = self._sandbox.caller.form.arguments(piece)
        args, kwargs = ((*args, state), kwargs) if args else (args, {**kwargs, "state": state})
        returned = adapter(module, *args, **kwargs) if adapter else method(module, "stream")(*args, **kwargs)
        found = (
            tensors_in(returned[0], RETURN)
            if isinstance(returned, tuple | list) and len(returned) == 2
            else {}
        )
        if not found:
            raise CompnetsError("stream must return a pair: the output, and the state")
        timed = self._profile.outputs_with(self._axis)
        if len(found) == 1 and found.keys().isdisjoint(timed):  # the forward wraps it, or returns more
            return {timed[0]: as_real(next(iter(found.values()))).clone()}, returned[1]
        return self._sandbox.caller.outputs(returned[0]), returned[1]

    def _learn_conventions(self) -> None:
        """Most models make their own cache and are given only the new positions. A few do neither."""
        profile, unit = self._profile, self._profile.sizes[self._axis][0]
        self._sandbox.load(Setting())
        values = self._sandbox.prepare(profile.resizer.sample({self._axis: 3 * unit}))

        def start(values: Tensors) -> Any:
            return self._cached(profile.signature.span(values, self._axis, 0, 2 * unit), None)[1]

        def answers_only_the_rest(values: Tensors) -> bool:
            outputs, _ = self._cached(values, start(values))
            name = profile.outputs_with(self._axis)[0]
            return outputs[name].shape[profile.outputs[name].dims(self._axis)[0]] == unit

        try:
            self._is_given_a_cache = self._sandbox.run(start, values) is None
        except ModelRaised as error:
            raise CompnetsError(f"the model fails as soon as it is asked to cache: {error}") from error
        if self._is_given_a_cache and self._empty_cache() is None:
            raise CompnetsError("the model returns no cache, so it has no cached decoding to check")
        with suppress(ModelRaised):
            self._takes_whole_text = self._sandbox.run(answers_only_the_rest, values)

    def _cached(self, piece: Tensors, cache: Any) -> tuple[Tensors, Any]:
        caller, returned = self._sandbox.caller, []
        if cache is None and self._is_given_a_cache:
            cache = self._empty_cache()

        def with_cache(*args: Any, **kwargs: Any) -> Any:
            told = {"use_cache": True, str(self.cache_argument): cache}
            returned.append(self._sandbox.module(*args, **kwargs | told))
            return returned[0]

        outputs = caller.outputs(caller.returned(with_cache, piece))
        made = (getattr(returned[0], name, None) for name in CACHES)
        return outputs, next((each for each in made if each is not None), cache)

    def _empty_cache(self) -> Any:
        transformers, config = sys.modules.get("transformers"), getattr(self._sandbox.module, "config", None)
        return transformers.DynamicCache(config=config) if transformers and config else None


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
