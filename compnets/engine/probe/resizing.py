"""Resizing one axis after another, to learn which sizes a model takes and what it returns for them."""

from bisect import bisect_left
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

import torch

from compnets._support.errors import CompnetsError
from compnets._support.tensors import all_finite
from compnets.engine.probe.cost import Census
from compnets.engine.probe.limits import Bounds, accepted_sizes, declared_sizes, require_declared_limit
from compnets.engine.probe.memory import USUAL_BYTES, Footprint, bytes_at_hand, fit_footprint
from compnets.engine.probe.reading import DEFAULT_LENGTH, attempt, top_length
from compnets.engine.sandbox.sandbox import Inapplicable, ModelRaised, Sandbox, Setting
from compnets.subjects.axes import BATCH, NODE, SOURCE, TIME
from compnets.subjects.leaves import Tensors
from compnets.subjects.outputs import Observation
from compnets.subjects.roles import Hints
from compnets.subjects.signature import Signature
from compnets.subjects.subject import LONGEST

OTHER_TOP = 72  # for axes that are not sequences: past a block of 64, and cheap when squared
PROBE_BATCH = 2
A_FEW_MORE = 2  # rows, graphs or edges: enough to see an output follow them
EDGES_A_NODE = 2
SHORT, LONG = 11, 67  # lengths whose work is counted; primes, so that no inner size equals them

Key = tuple[tuple[str, int], ...]  # the size of each axis


class Resizer:
    def __init__(self, sandbox: Sandbox, signature: Signature, hints: Hints) -> None:
        self._sandbox, self._signature, self._hints = sandbox, signature, hints
        self._inputs = sandbox.subject.inputs
        self._seen: dict[Key, Observation | ModelRaised] = {}
        self._counts = {BATCH, *signature.edge_axes, *signature.group_axes}  # the search sizes these itself
        self._locked = set(signature.example_sizes) if signature.loose_offsets else signature.locked
        self._finite: set[Key] = set()
        self._censuses: dict[Key, tuple[Census, bool]] = {}
        self._footprints: dict[str, Footprint] = {}
        self.notes: list[str] = []
        self.not_checked: list[str] = []
        self.base = dict(signature.example_sizes)  # the other axes' sizes while one is resized
        self._shrink_base()
        self.sizes = {axis: self._accepted(axis) for axis in self.base}

    def nearest(self, axis: str, size: int) -> int:
        """The first size that the model takes from `size` on, or else its largest."""
        sizes = self.sizes[axis]
        return sizes[min(bisect_left(sizes, size), len(sizes) - 1)]

    def sample(self, sizes: Mapping[str, int], seed: int = 0) -> Tensors:
        """An input of these sizes, and otherwise of the base's."""
        signature, wanted = self._signature, {**self.base, **sizes}
        if signature.given:
            return self._cut_or_repeated(wanted)
        for edges, nodes in signature.edge_axes.items():
            if nodes in sizes and edges not in sizes and edges not in self._locked:
                wanted[edges] = EDGES_A_NODE * wanted[nodes]
        return signature.draw(wanted, seed)[0]

    def observe(self, sizes: Mapping[str, int]) -> Observation | ModelRaised:
        key = self._key(sizes)
        if key not in self._seen:
            values = self.sample(sizes)
            outputs = attempt(self._sandbox, values)
            if isinstance(outputs, ModelRaised):
                self._seen[key] = outputs
            else:
                shapes = {name: tuple(value.shape) for name, value in outputs.items()}
                self._seen[key] = Observation(None, self._signature.sizes(values), shapes)
                if all_finite(outputs) and all_finite(values):
                    self._finite.add(key)
        return self._seen[key]

    def census(self, axis: str | None, size: int) -> tuple[Census, bool]:
        """The work of a forward at this size, and whether it leaves traces in the module."""
        sizes = {axis: size} if axis else {}
        if (key := self._key(sizes)) not in self._censuses:
            sandbox, census = self._sandbox, Census()
            sandbox.load(Setting())
            sandbox.forward(sandbox.prepare(self.sample(sizes)), watcher=census)
            self._censuses[key] = census, sandbox.left_traces()
        return self._censuses[key]

    @cached_property
    def in_training(self) -> Tensors:
        """The outputs in train mode. There are none if it raises, which the search then reports."""
        outputs = attempt(self._sandbox, self.sample({}), Setting(mode="train"))
        self._training_leaves_traces = self._sandbox.left_traces()
        return {} if isinstance(outputs, ModelRaised) else {name: y.detach() for name, y in outputs.items()}

    @property
    def training_leaves_traces(self) -> bool:
        return bool(self.in_training) and self._training_leaves_traces

    def footprint(self, axis: str) -> Footprint:
        return self._footprints.get(axis, Footprint())

    def budget(self, axis: str) -> float:
        """Bytes for one forward. A size that the user asked for may take all that is at hand."""
        at_hand = bytes_at_hand(self._sandbox.device)
        weights = sum(each.numel() * each.element_size() for each in self._sandbox.module.parameters())
        return at_hand if self.limit(axis) else min(at_hand, max(USUAL_BYTES, weights))

    def _within_memory(self, axis: str, bounds: Bounds) -> Bounds:
        """Trying a size that is too large could end the process, so its need is estimated first."""
        start, rows = bounds.accepted, self.base.get(BATCH, 1)
        if self._sandbox.is_weightless:  # no search follows, and a proof finds the model's limits for itself
            return replace(bounds, top=min(bounds.top, max(DEFAULT_LENGTH, start)))
        unit = bounds.step or 1
        # Multiples of the example's size are the likeliest to be accepted.
        for short, long in ((SHORT * unit, LONG * unit), (start, 2 * start)):
            if long < bounds.top and axis not in self._footprints:
                with suppress(ModelRaised, Inapplicable):
                    few, many = ((size, self.census(axis, size)[0].bytes) for size in (short, long))
                    self._footprints[axis] = fit_footprint(rows, few, many, bounds.top)
        longest = self.footprint(axis).longest(self.budget(axis), rows)
        if longest >= bounds.top:
            return bounds
        top = max(int(longest), start)
        self.not_checked.append(f"a {axis} above {top} in the search, since it would take too much memory")
        return replace(bounds, top=top)

    def was_finite(self, sizes: Mapping[str, int]) -> bool:
        """Whether a forward at these sizes has run, in eval mode at the initial weights, without NaN."""
        return self._key(sizes) in self._finite

    def at(self, axis: str, size: int) -> Observation:
        seen = self.observe({axis: size})
        if isinstance(seen, ModelRaised):
            raise seen
        return replace(seen, resized=axis)

    def observations(self) -> list[Observation]:
        """At the base, and at both ends of each axis."""
        base = self.observe({})
        if isinstance(base, ModelRaised):
            raise base
        ends = [(axis, end) for axis, sizes in self.sizes.items() for end in (sizes[0], sizes[-1])]
        return [base, *(self.at(axis, end) for axis, end in ends if not self._refusal(axis, end))]

    def _key(self, sizes: Mapping[str, int]) -> Key:
        return tuple(sorted({**self.base, **sizes}.items()))

    def _cut_or_repeated(self, sizes: Mapping[str, int]) -> Tensors:
        signature = self._signature
        values = signature.example
        for axis, size in sizes.items():
            present = signature.sizes(values)[axis]
            if size != signature.example_sizes[axis] and present:
                values = signature.take(values, axis, torch.arange(size) % present)
        return values

    def _refusal(self, axis: str, size: int) -> ModelRaised | None:
        seen = self.observe({axis: size})
        return seen if isinstance(seen, ModelRaised) else None

    def _shrink_base(self) -> None:
        """To a small batch, since the other axes are made long, and to within the user's limits."""
        if BATCH in self.base and BATCH not in self._locked and not self._refusal(BATCH, PROBE_BATCH):
            self.base[BATCH] = 1 if self._sandbox.large and self._takes_one_row() else PROBE_BATCH
        for axis, size in self.base.items():
            if size > (limit := self.limit(axis) or size) and axis not in self._locked:
                accepted = (each for each in range(limit, 0, -1) if not self._refusal(axis, each))
                self.base[axis] = next(accepted, size)
        refusal = self.observe({})
        if isinstance(refusal, ModelRaised) and not self._inputs:
            raise CompnetsError(
                f"the model takes its example, but not another input of that form: {refusal}. If its inputs "
                "have rules of their own, give a list of examples or a Hypothesis strategy"
            )
        if isinstance(refusal, ModelRaised):
            raise refusal

    def _takes_one_row(self) -> bool:
        """As it takes two: some models raise, and some squeeze the axis away."""
        one, two = self.observe({BATCH: 1}), self.at(BATCH, PROBE_BATCH)
        return isinstance(one, Observation) and _ranks(one) == _ranks(two)

    def _accepted(self, axis: str) -> range:
        if axis in self._locked:
            return range(self.base[axis], self.base[axis] + 1)
        bounds = self._bounds(axis)
        if axis not in self._counts and not self._signature.given:
            bounds = self._within_memory(axis, bounds)
        sizes = accepted_sizes(partial(self._refusal, axis), bounds)
        if axis in self._counts or self._signature.given:
            return sizes
        noun = "length" if axis == TIME else axis
        if len(sizes) > 1 and sizes[0] > bounds.lowest:
            self.notes.append(f"the model raises below {noun} {sizes[0]}")
        if sizes[-1] + sizes.step <= bounds.top:
            self._require_real_limit(axis, sizes, bounds)
            reach = "up to" if len(sizes) > 1 else "only of"
            self.notes.append(f"the model takes a {noun} {reach} {sizes[-1]}")
        elif axis == TIME and not self.limit(axis) and (window := self._window(sizes)):
            self.notes.append(f"the model crops its input to {window} positions")
            return range(sizes[0], window + 1, sizes.step)
        return sizes

    def _require_real_limit(self, axis: str, sizes: range, bounds: Bounds) -> None:
        """A sequence model that crashes when its input grows may have a limit, or a fault."""
        refusal = partial(self._refusal, axis)
        has_fixed_size = not self._inputs and sizes[-1] < 2 * sizes[0]
        if self._inputs and self.limit(axis):
            longest = range(sizes[0], bounds.top + 1, sizes.step)[-1]
            if error := refusal(longest):
                raise error
        elif axis in (TIME, SOURCE) and not has_fixed_size:
            # A table among the inputs, such as rotary frequencies, is a limit too.
            tables = [leaf.example for leaf in self._signature.leaves.values() if axis not in leaf.axes]
            given = {size for table in tables for size in table.shape}
            require_declared_limit(sizes, refusal, declared_sizes(self._sandbox.module) | given)

    def limit(self, axis: str) -> int | None:
        limits = self._sandbox.subject.limits
        if axis in limits:
            return limits[axis]
        if self._inputs and axis == TIME:
            return self._inputs.max_len
        return limits.get(LONGEST) if axis in (TIME, SOURCE, NODE, self._hints.axis) else None

    def _bounds(self, axis: str) -> Bounds:
        signature, inputs, size = self._signature, self._inputs, self.base[axis]
        if axis in self._counts:
            return Bounds(size, size + A_FEW_MORE)
        if inputs:
            step = inputs.multiple_of or 1
            is_as_declared = size == inputs.shortest  # or else the model has refused shorter ones
            top = self.limit(axis) or top_length(inputs)
            return Bounds(size, top, inputs.shortest, step if is_as_declared else None)
        if signature.given:
            top = max(signature.sizes(example)[axis] for example in signature.given)
        else:
            usual = DEFAULT_LENGTH if axis in (TIME, SOURCE, self._hints.axis) else OTHER_TOP
            top = max(usual, size + size // 4, 2 * self._hints.reach * (axis == self._hints.axis))
        return Bounds(size, self.limit(axis) or top)

    def _window(self, sizes: range) -> int | None:
        """The length to which a model silently crops longer inputs."""

        def shape(size: int) -> tuple[int, ...]:
            return next(iter(self.at(TIME, size).shapes.values()))

        for dim, (first, last) in enumerate(zip(shape(sizes[0]), shape(sizes[-1]), strict=False)):
            if first == sizes[0] < last < sizes[-1] and last in sizes and shape(last)[dim] == last:
                return last
        return None


def _ranks(seen: Observation) -> dict[str, int]:
    return {name: len(shape) for name, shape in seen.shapes.items()}
