"""Settling which outputs are compared, and their axes: as the user names them, or as they are observed."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from compnets.engine.probe.reading import Reading, attempt
from compnets.engine.probe.resizing import Resizer
from compnets.engine.sandbox.sandbox import ModelRaised, Sandbox, Setting
from compnets.subjects.axes import BATCH, RETURN, UNNAMED, XYZ, Axes, declared_axes, is_output
from compnets.subjects.leaves import Tensors, tensors_in
from compnets.subjects.outputs import MERGED, Observation, confirmed_axes, observed_axes

SAMPLES_OF_ITEMS = 6  # inputs of one size, among which some have more images than others


class OutputAxes:
    def __init__(self, sandbox: Sandbox, resizer: Resizer, reading: Reading) -> None:
        self._sandbox, self._resizer, self._signature = sandbox, resizer, reading.signature
        self._made_up = reading.made_up
        self._calls = resizer.observations()
        self.doubts: dict[str, str] = {}  # by axis
        patterns = {
            str(key): text for key, text in (sandbox.subject.axes or {}).items() if is_output(str(key))
        }
        declared = declared_axes(patterns, self._returned, "output") if patterns else {}
        self.axes = {
            name: self._confirmed(name, declared[name]) if name in declared else self._observed(name)
            for name in self._calls[0].shapes
        }
        self.in_training = self._training_only()
        if self._signature.slots:
            self._forget_counts_of_items()
        sometimes = {name for call in self._calls for name in call.shapes} - self.axes.keys()
        self.left_out = [f"{name}, which the model returns at some sizes only" for name in sorted(sometimes)]

    def _forget_counts_of_items(self) -> None:
        """An output with an entry for each image grows with batch and length, and has neither axis."""
        resizer, slots = self._resizer, self._signature.slots
        sizes = {BATCH: resizer.sizes[BATCH][-1]} if BATCH in resizer.sizes else {}
        samples = (resizer.sample(sizes, seed) for seed in range(SAMPLES_OF_ITEMS))
        by_count = {tuple(len(each[own.data[0]]) for own in slots): each for each in samples}
        runs = [attempt(self._sandbox, each) for each in by_count.values()]
        for name, axes in self.axes.items():
            shapes = [each[name].shape for each in runs if not isinstance(each, ModelRaised) and name in each]
            varies = [len(set(sizes)) > 1 for sizes in zip(*shapes, strict=False)] or [False] * len(
                axes.names
            )
            is_count = [
                v or axis in axes.strided & {BATCH} for axis, v in zip(axes.names, varies, strict=False)
            ]
            names = tuple(UNNAMED if own else axis for axis, own in zip(axes.names, is_count, strict=False))
            self.axes[name] = replace(axes, names=names, strided=axes.strided & set(names))

    def _training_only(self) -> dict[str, Axes]:
        """Such as an auxiliary head's. Two more sizes for each axis show their axes."""
        resizer, base = self._resizer, self._calls[0]
        names = [name for name in resizer.in_training if name not in self.axes]
        calls = [replace(base, shapes={name: tuple(y.shape) for name, y in resizer.in_training.items()})]
        for axis, sizes in resizer.sizes.items() if names else ():
            for size in [each for each in sizes if each != base.sizes[axis]][:3][1:]:
                values = resizer.sample({axis: size})
                if not isinstance(
                    found := attempt(self._sandbox, values, Setting(mode="train")), ModelRaised
                ):
                    shapes = {name: tuple(y.shape) for name, y in found.items()}
                    calls.append(Observation(axis, self._signature.sizes(values), shapes))
        return {name: observed_axes(name, calls) for name in names}

    def as_written(self) -> dict[str, Axes]:
        """As a user would name them."""
        written = {}
        for name, axes in self.axes.items():
            names = axes.names[: self._returned[name].ndim]
            written[name] = replace(axes, names=tuple(UNNAMED if MERGED in each else each for each in names))
        return written

    @cached_property
    def _returned(self) -> Tensors:
        return tensors_in(self.returned, RETURN)

    @cached_property
    def returned(self) -> Any:
        sandbox = self._sandbox
        sandbox.load(Setting())
        values = sandbox.prepare(self._resizer.sample({}))
        return sandbox.returned(values)

    def _confirmed(self, name: str, declared: Axes) -> Axes:
        if self._returned[name].is_complex():  # it is compared as two real numbers
            declared = replace(declared, names=(*declared.names, UNNAMED))
        observed, first = observed_axes(name, self._calls), self._calls[0]
        for axis in self._signature.group_axes:
            # An argument that is no tensor, such as a count of graphs, can hold an output at one size.
            count = first.sizes[axis]
            if axis not in observed and any(first.shapes[name][dim] == count for dim in declared.dims(axis)):
                self._resizer.sizes[axis] = range(count, count + 1)
                self._calls = [call for call in self._calls if call.sizes[axis] == count]
        return confirmed_axes(name, declared, self._calls)

    def _observed(self, name: str) -> Axes:
        axes = observed_axes(name, self._calls)
        for axis, sizes in self._resizer.sizes.items():
            is_unseen_count = axis in self._signature.group_axes and axis not in axes
            if len(sizes) == 1 or is_unseen_count:
                axes = self._with_fixed(name, axes, axis)
        return axes

    def _with_fixed(self, name: str, axes: Axes, axis: str) -> Axes:
        """An axis that cannot be resized shows in an output only by its size and its place."""
        shape, size = self._calls[0].shapes[name], self._calls[0].sizes[axis]
        free = axes.dims(UNNAMED)
        fitting = [dim for dim in free if shape[dim] == size]
        places = [leaf.axes.dims(axis)[0] for leaf in self._signature.leaves.values() if axis in leaf.axes]
        if axis in self._signature.group_axes:
            if 0 in fitting:
                self.doubts[self._signature.group_axes[axis].along] = f"{name} may have a fixed axis {axis}"
            return axes
        place, is_made_up = places[0], self._made_up
        has_features = len(shape) > place + 1 or axis == BATCH
        is_space = axis in (XYZ, self._signature.space)
        if not is_space and place in free and has_features and (is_made_up or fitting == [place]):
            strided = axes.strided | {axis} if shape[place] != size else axes.strided
            return Axes((*axes.names[:place], axis, *axes.names[place + 1 :]), strided=strided)
        if not is_made_up and (fitting or (not is_space and len(free) > 1)):
            self.doubts[axis] = (
                f"{axis} is never resized, so running the model cannot tell whether {name} has it"
            )
        return axes
