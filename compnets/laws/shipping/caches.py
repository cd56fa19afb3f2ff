"""Decoding through a forward's own cache. Libraries differ in how they pass one, so a few runs find out."""

import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from compnets._support.errors import CompnetsError
from compnets._support.references import method
from compnets.engine.judge.comparison import Pair
from compnets.engine.law import Inapplicable, Profile, Tensors
from compnets.engine.sandbox.sandbox import ModelRaised, Setting
from compnets.subjects.axes import RETURN
from compnets.subjects.leaves import CACHES, parts_of, tensors_in
from compnets.subjects.modules import forward_of, parameters_of
from compnets.subjects.structure import Padding

ALIKE = 1e-3  # outputs that are so near, as a share of their size, show that the right thing was passed back


@dataclass(frozen=True)
class _Way:
    """By default that of transformers."""

    key: object = None  # of the cache in what the forward returns, if it has none of the usual names
    takes_whole_text: bool = False  # and not just the new positions
    masks_all_so_far: bool = True


def cache_argument(module: nn.Module) -> str | None:
    """The argument by which the forward takes a cache."""
    wrapped = method(module, "get_base_model")  # PEFT hands on whatever it does not know
    parameters = parameters_of(forward_of(module)) | (parameters_of(wrapped().forward) if wrapped else {})
    return next((name for name in CACHES if name in parameters), None)


def returns_its_cache(profile: Profile, axis: str) -> bool:
    """Whether the example's own call returns something that the forward takes back, to go on from."""
    module = profile.sandbox.module
    name = cache_argument(module)
    is_input = any(leaf.partition(".")[0] == name for leaf in profile.signature.leaves)
    # An encoder's positions, which come first among its axes, are not those that are decoded.
    has_encoder = getattr(getattr(module, "config", None), "is_encoder_decoder", False)
    if not name or is_input or has_encoder or profile.sandbox.is_weightless or not profile.outputs_with(axis):
        return False
    with suppress(CompnetsError, Inapplicable):
        return Cached(profile, axis, asks=False).is_taken_back
    return False


class Cached:
    def __init__(self, profile: Profile, axis: str, *, asks: bool = True) -> None:
        """With `asks`, a forward that has the switch `use_cache` is told to cache."""
        self._profile, self._sandbox, self._axis = profile, profile.sandbox, axis
        module = self._sandbox.module
        parameters = parameters_of(forward_of(module))
        takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
        has_switch = "use_cache" in parameters or (takes_any and hasattr(module, "config"))
        self._argument = str(cache_argument(module))
        self._told = {"use_cache": True} if has_switch and asks else {}
        self._way, self._is_given_a_cache, self.is_taken_back = _Way(), False, False
        self._learn_conventions()
        if asks:
            profile.passed |= {self._argument, *self._told}

    def step(self, values: Tensors, start: int, stop: int, cache: Any) -> tuple[Tensors, Any]:
        """The outputs at these positions of the whole input `values`, and the next cache."""
        signature, caller = self._profile.signature, self._sandbox.caller
        piece = signature.span(values, self._axis, 0 if self._way.takes_whole_text else start, stop)
        if self._way.masks_all_so_far:
            so_far = signature.span(values, self._axis, 0, stop)
            piece |= {leaf.name: so_far[leaf.name] for leaf, _ in signature.of_kind(Padding)}
        if cache is None and self._is_given_a_cache:
            cache = self._empty_cache()
        adapted, parts = self._call(piece, cache)
        outputs = caller.outputs(adapted)
        key = _named_cache(parts) if self._way.key is None else self._way.key
        if key is None:
            return outputs, cache  # it was filled in place
        return {name: y for name, y in outputs.items() if not self.is_cache(name)}, parts.get(key)

    def is_cache(self, output: str) -> bool:
        is_as_returned = not (self._profile.subject.output or self._profile.subject.call)
        keys = CACHES if self._way.key is None else [self._way.key]
        return is_as_returned and f"{output}.".startswith(tuple(f"{RETURN}.{key}." for key in keys))

    def _call(self, piece: Tensors, cache: Any) -> tuple[Any, dict[Any, Any]]:
        """What the subject's adapters make of the forward's result, and the parts of that result itself."""
        returned = []

        def with_cache(*args: Any, **kwargs: Any) -> Any:
            returned.append(self._sandbox.module(*args, **kwargs | self._told | {self._argument: cache}))
            return returned[0]

        adapted = self._sandbox.caller.returned(with_cache, piece)
        opened = None if isinstance(returned[0], Tensor) else parts_of(returned[0])
        return adapted, opened[0] if opened else {}

    def _learn_conventions(self) -> None:
        profile, sandbox, unit = self._profile, self._sandbox, self._profile.sizes[self._axis][0]
        length = profile.resizer.nearest(self._axis, 5 * unit)
        cut = max(length - 2 * unit, unit)
        sandbox.load(Setting())
        values = sandbox.prepare(profile.resizer.sample({self._axis: length}))
        try:
            start = profile.signature.span(values, self._axis, 0, cut)
            _, parts = sandbox.run(lambda piece: self._call(piece, None), start)
        except ModelRaised as error:
            raise CompnetsError(f"the model fails as soon as it is asked to cache: {error}") from error
        self.is_taken_back = _named_cache(parts) is not None
        is_tuple = 0 in parts
        self._is_given_a_cache = not (self.is_taken_back or is_tuple) and self._empty_cache() is not None
        if self.is_taken_back or self._is_given_a_cache:
            # If the model takes it in no way, the search shows what it raises under the usual one.
            self._way = self._best(_ways(None), values, cut) or _Way()
            return
        keys = [key for key, part in parts.items() if len(parts) > 1 and tensors_in(part, "")]
        if not (way := self._best([way for key in keys[::-1] for way in _ways(key)], values, cut)):
            raise CompnetsError(
                f"the model returns no cache that it takes back as {self._argument}, so it has no cached "
                "decoding to check. For a cache of another kind, give Subject(..., stream=...)"
            )
        self._way, self.is_taken_back = way, True

    def _best(self, ways: list[_Way], values: Tensors, cut: int) -> _Way | None:
        """The first in which the model agrees with its own full pass, or else the first that it takes."""
        whole, taken = self._sandbox.forward(values), []
        length = self._profile.signature.sizes(values)[self._axis]

        def in_two_pieces(values: Tensors) -> list[Pair]:
            first, cache = self.step(values, 0, cut, None)
            second, _ = self.step(values, cut, length, cache)
            dims = {name: self._profile.outputs[name].dims(self._axis) for name in first}
            timed = {name: each[0] for name, each in dims.items() if len(each) == 1}
            return [
                Pair(whole[name], torch.cat([first[name], second[name]], dim)) for name, dim in timed.items()
            ]

        for way in ways:
            self._way = way
            with suppress(CompnetsError):
                pairs = self._sandbox.run(in_two_pieces, values)
                if pairs and all(pair.same_shape for pair in pairs):
                    if not any(pair.exceeds(ALIKE) for pair in pairs):
                        return way
                    taken.append(way)
        return next(iter(taken), None)

    def _empty_cache(self) -> Any:
        transformers, config = sys.modules.get("transformers"), getattr(self._sandbox.module, "config", None)
        return transformers.DynamicCache(config=config) if transformers and config else None


def _ways(key: object) -> list[_Way]:
    return [_Way(key), _Way(key, masks_all_so_far=False), _Way(key, takes_whole_text=True)]


def _named_cache(parts: dict[Any, Any]) -> str | None:
    return next((name for name in CACHES if parts.get(name) is not None), None)
