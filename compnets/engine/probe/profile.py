"""What a few forwards show of a model: its inputs, the sizes that it takes, and the axes of its outputs."""

import copy
import difflib
from functools import cached_property
from typing import Self

from compnets._support.errors import CompnetsError, unknown
from compnets.engine.probe.output_axes import OutputAxes
from compnets.engine.probe.reading import read_signature
from compnets.engine.probe.resizing import Resizer
from compnets.engine.sandbox.sandbox import Sandbox
from compnets.subjects.axes import BATCH, NODE, TIME, UNNAMED, XYZ, Axes, axes_argument
from compnets.subjects.leaves import Tensors
from compnets.subjects.outputs import MERGED
from compnets.subjects.roles import Hints, offsets_of
from compnets.subjects.subject import LONGEST

NEVER_VARIED = (
    "is an object with tensors inside, and was never varied. Give those tensors as the example, and build it "
    "from them in Subject(..., call=...)"
)


class Profile:
    def __init__(self, sandbox: Sandbox, hints: Hints) -> None:
        self.sandbox, self.subject, self.options = sandbox, sandbox.subject, sandbox.options
        self.not_checked = [
            f"other values of {name}, and its gradient: it is sparse" for name in sandbox.sparse
        ]
        self.searched: dict[str, object] = {}  # what a law adds to the account of its search
        sandbox.caller.selected = None
        self.reading = read_signature(sandbox, hints)
        self.signature = self.reading.signature
        for axis in self.subject.limits.keys() - {LONGEST}:
            if axis not in self.signature.example_sizes:
                raise unknown("axis among the limits:", axis, self.signature.example_sizes)
        self.resizer = Resizer(sandbox, self.signature, hints)
        self.sizes = self.resizer.sizes
        self._output_axes = OutputAxes(sandbox, self.resizer, self.reading)
        self.outputs = self._output_axes.axes
        self.notes = self.resizer.notes
        if self.reading.inferred:
            self.notes.insert(0, f"inferred {self.axes_line}")
        self.notes += [f"{name} {NEVER_VARIED}" for name in sandbox.caller.form.sealed]

    def for_one_law(self) -> Self:
        """A copy that a law may add to, with the sandbox set to match."""
        own = copy.copy(self)
        own.notes, own.not_checked, own.searched = list(self.notes), list(self.not_checked), {}
        own.outputs = dict(self.outputs)
        self.sandbox.caller.selected, self.sandbox.earlier_input = list(self.outputs), self._earlier_input
        return own

    def leave_out(self, sentence: str) -> None:
        """Tell the result of something that was not checked."""
        if sentence not in self.not_checked:
            self.not_checked.append(sentence)

    @property
    def axes_line(self) -> str:
        """To paste into a Subject."""
        return axes_argument(self.signature.axes | self._output_axes.as_written())

    @cached_property
    def main_axis(self) -> str | None:
        """The one that a search makes long, unless the law names another."""
        special = {BATCH, XYZ, self.signature.space, *self.signature.edge_axes, *self.signature.group_axes}
        candidates = [
            axis for axis in (TIME, NODE, *self.sizes) if axis in self.sizes and axis not in special
        ]
        return next(iter(candidates), None)

    @cached_property
    def batch_axis(self) -> str | None:
        return next((axis for axis in (BATCH, *self.signature.group_axes) if axis in self.sizes), None)

    def outputs_with(self, axis: str) -> list[str]:
        return [name for name, axes in self.outputs.items() if axis in axes]

    def output_size(self, name: str, axis: str, size: int) -> int:
        """Along an axis, when the inputs have `size` there."""
        return self.resizer.at(axis, size).shapes[name][self.outputs[name].dims(axis)[0]]

    def assume_output_axis(self, axis: str, least_ndim: int) -> None:
        """With `tokens` or `features`, dimension 1 of an output may count positions and yet never grow."""
        if self.subject.inputs and not self.outputs_with(axis):
            for name, axes in self.outputs.items():
                if len(axes.names) >= least_ndim and axes.names[:2] == (BATCH, UNNAMED):
                    self.outputs[name] = Axes((BATCH, axis, *axes.names[2:]), strided=frozenset({axis}))

    def require_axis(self, axis: str) -> None:
        """Refuse a law on an axis that is missing or only guessed: on the wrong one, any verdict is false."""
        if doubt := self.reading.doubt or self._output_axes.doubts.get(axis):
            raise CompnetsError(
                f"the axes are ambiguous: {doubt}. Correct this line and give it to Subject: {self.axes_line}"
            )
        self._require_input_axis(axis)
        if offsets := offsets_of(self.signature):
            raise CompnetsError(
                f"{offsets[0]} holds offsets, which would not follow a change of the other inputs. Leave it "
                "out, or compute it from a batch vector or from segment ids in Subject(..., call=...)"
            )
        for name, axes in self.outputs.items():
            if any(MERGED in each and axis in each.split(MERGED) for each in axes.names):
                raise CompnetsError(
                    f"the output has the wrong shape: {name} flattens {axis} with another axis ({axes}). "
                    "Unflatten it with Subject(..., output=...), or name only the other outputs in axes"
                )

    def require_output_axis(self, axis: str) -> list[str]:
        """The outputs that have the axis, of which there must be one."""
        self.require_axis(axis)
        if not self.outputs_with(axis):
            shapes = ", ".join(f"{name} is {str(axes)!r}" for name, axes in self.outputs.items())
            raise CompnetsError(
                f"this law does not apply, or the output has the wrong shape: it needs the axis {axis}, and "
                f"{shapes}. If another output has it, pick that with Subject(..., output=...)"
            )
        return self.outputs_with(axis)

    def _require_input_axis(self, axis: str) -> None:
        known = list(self.signature.example_sizes)
        if axis in known:
            return
        message = f"this law does not apply: no input has the axis {axis!r}."
        if close := difflib.get_close_matches(axis, known, n=1):
            message += f" Did you mean {close[0]!r}?"
        if self.subject.inputs:
            raise CompnetsError(f"{message} To name axes, give Subject an example and its axes")
        raise CompnetsError(
            f"{message} Name it in this line, and give that to Subject: {axes_argument(self.signature.axes)}"
        )

    def _earlier_input(self, length: int) -> Tensors:
        sizes = {BATCH: self.sizes[BATCH][0]} if BATCH in self.sizes else {}
        if self.main_axis:
            sizes[self.main_axis] = self.resizer.nearest(self.main_axis, length)
        return self.resizer.sample(sizes, seed=1)
