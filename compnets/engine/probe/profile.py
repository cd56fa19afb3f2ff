"""What a few forwards show of a model: its inputs, the sizes that it takes, and the axes of its outputs."""

import copy
import difflib
import shlex
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

from torch import nn

from compnets._support.errors import CompnetsError, unknown
from compnets._support.tensors import all_finite
from compnets.engine.probe.masks import mask_arguments, unpassed
from compnets.engine.probe.output_axes import OutputAxes
from compnets.engine.probe.reading import attempt, read_signature
from compnets.engine.probe.resizing import Resizer
from compnets.engine.probe.ties import seem_to_have
from compnets.engine.sandbox.calling import MaskArgument
from compnets.engine.sandbox.sandbox import ModelRaised, Sandbox
from compnets.subjects.axes import BATCH, NODE, RETURN, SOURCE, TIME, UNNAMED, XYZ, Axes, axes_argument
from compnets.subjects.conventions import DECODERS
from compnets.subjects.domains import Leaf
from compnets.subjects.leaves import Tensors, numbers_in
from compnets.subjects.outputs import MERGED
from compnets.subjects.roles import Hints
from compnets.subjects.signature import Doubt, Signature
from compnets.subjects.structure import Padding, Segments
from compnets.subjects.subject import LONGEST

MASK_PROBE = (3, 5)  # batch and length: unequal, so that a mask of pairs of positions is refused
NAMES_SHOWN = 6


class Profile:
    """It is made once, and each law gets a copy to add to."""

    def __init__(self, sandbox: Sandbox, hints: Hints) -> None:
        self.sandbox, self.subject, self.options = sandbox, sandbox.subject, sandbox.options
        self.hints, caller = hints, sandbox.caller
        caller.selected, caller.mask = None, None
        self.reading = read_signature(sandbox, hints)
        self.signature = self.reading.signature
        self.mask: MaskArgument | None = sandbox.caller.mask
        for axis in self.subject.limits.keys() - {LONGEST}:
            if axis not in self.signature.example_sizes:
                raise unknown("axis among the limits:", axis, self.signature.example_sizes)
        self.resizer = Resizer(sandbox, self.signature, hints)
        self.sizes = self.resizer.sizes
        self._output_axes = OutputAxes(sandbox, self.resizer, self.reading)
        self.outputs, self.train_outputs = self._output_axes.axes, self._output_axes.in_training
        self._mask_doubt = self._find_optional_mask()
        self.notes = [f"inferred {self.axes_line}"] * self.reading.inferred + self.resizer.notes
        self.notes += [f"by convention, {sentence}" for sentence in self.signature.conventions]
        self.not_checked = list(self._left_out())
        self.undecided: list[str] = []  # inputs that a law's axis has left out, which rule out a pass
        self.searched: dict[str, object] = {}  # what a law adds to the account of its search
        self.at_the_end = ExitStack()  # of each law, however it ends: for processes that it has started
        self.doubts = list(self.signature.doubts)
        self.passed: set[str] = {self.mask.leaf.name} if self.mask and self.mask.required else set()
        self.shared: dict[object, Any] = {}  # what is found later, once for all laws

    def for_one_law(self) -> Self:
        """A copy that a law may add to, with the sandbox set to match."""
        own, caller = copy.copy(self), self.sandbox.caller
        for name in ("notes", "not_checked", "searched", "doubts", "passed", "outputs", "undecided"):
            setattr(own, name, copy.copy(getattr(self, name)))
        caller.selected, caller.mask = [*self.outputs, *self.train_outputs], self.mask
        self.sandbox.earlier_input = self._earlier_input
        return own

    def with_mask(self) -> Self | None:
        """For calls with the mask that the forward takes and the example lacks, if there is one."""
        if self.mask is None:
            return None
        own, leaf = copy.copy(self), self.mask.leaf
        own.signature = self.signature.with_leaf(_like(leaf, self.signature))
        if leaf.name not in self.passed and self._mask_doubt:
            self.doubts.append(self._mask_doubt)
        self.passed.add(leaf.name)
        return own

    def sample(self, sizes: Mapping[str, int]) -> Tensors:
        """An input of these sizes, and otherwise of small ones."""
        values = self.resizer.sample(sizes)
        if self.mask and self.mask.leaf.name in self.signature.leaves:
            shape = self.mask.leaf.shape(self.resizer.base | dict(sizes))
            return self.signature.unpadded(
                values | {self.mask.leaf.name: self.mask.leaf.example.expand(shape)}
            )
        return values

    @property
    def examples(self) -> list[Tensors]:
        """The user's own. In calls with the optional mask, they get one that pads nothing."""
        examples, mask = self.sandbox.caller.examples, self.mask
        if mask is None or mask.leaf.name not in self.signature.leaves:
            return examples
        full = {mask.leaf.name: self.signature.example[mask.leaf.name].contiguous()}
        return [each | full for each in examples]

    def never_passed(self) -> list[str]:
        """The sentence about optional arguments, if there are any."""
        optional = [each.name for each in unpassed(self.sandbox) if each.default is None]
        names = [name for name in optional if name not in self.passed]
        more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
        return [f"optional arguments that were never passed: {', '.join(names[:NAMES_SHOWN])}{more}"] * bool(
            names
        )

    def unseen_paths(self) -> list[str]:
        """torch's own layers have a fused kernel, which they skip while anything watches their calls."""
        is_fused = any(isinstance(part, nn.MultiheadAttention) for part in self.sandbox.module.modules())
        return ["torch's fused attention layers read what their Python forms read"] * is_fused

    @property
    def adapters(self) -> tuple[object, ...]:
        """The user's functions that run in a forward."""
        return self.subject.call, self.subject.masked, self.subject.output

    def _find_optional_mask(self) -> Doubt | None:
        signature, sandbox = self.signature, self.sandbox
        has_structure = any((signature.of_kind(Padding), signature.of_kind(Segments), signature.given))
        if self.mask or has_structure or not {BATCH, TIME} <= self.sizes.keys():
            return None
        sizes = {
            axis: self.resizer.nearest(axis, size)
            for axis, size in zip((BATCH, TIME), MASK_PROBE, strict=True)
        }
        for mask, doubt in mask_arguments(sandbox, {**self.subject.roles, **dict(self.hints.roles)}):
            if SOURCE in self.sizes and not DECODERS.search(mask.leaf.name):  # it may be the encoder's
                continue
            sandbox.caller.mask = mask
            values = signature.with_leaf(_like(mask.leaf, signature)).draw(self.resizer.base | sizes, seed=0)[
                0
            ]
            outputs = attempt(sandbox, values)
            # Under the wrong sense every position is masked, which most models answer with NaN.
            if not isinstance(outputs, ModelRaised) and (all_finite(outputs) or not doubt):
                self.mask = mask
                return doubt
        sandbox.caller.mask = None
        return None

    def _left_out(self) -> Iterator[str]:
        sandbox = self.sandbox
        yield from self.subject._left_out
        yield from (f"other values of {name}, and its gradient: it is sparse" for name in sandbox.sparse)
        for name in sandbox.caller.form.sealed:
            if name not in sandbox.caller.block_masks:
                yield f"other values of the numbers in {name}, which is passed as it is"
        for name in sandbox.caller.state:
            yield f"{name.rstrip('.')}, which the forward takes back as its state; streaming judges that"
        yield from (f"{name}, which is no tensor" for name in numbers_in(self._output_axes.returned, RETURN))
        yield from (*self._output_axes.left_out, *self.resizer.not_checked, *self.signature.undrawn)

    def leave_out(self, sentence: str) -> None:
        """Tell the result of something that was not checked."""
        if sentence not in self.not_checked:
            self.not_checked.append(sentence)

    def leave_out_outputs_without(self, axis: str) -> None:
        if names := [name for name, axes in (self.outputs | self.train_outputs).items() if axis not in axes]:
            more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
            self.leave_out(f"outputs without the axis {axis}: {', '.join(names[:NAMES_SHOWN])}{more}")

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
        if self.reading.made_up and not self.outputs_with(axis):
            for name, axes in self.outputs.items():
                if len(axes.names) >= least_ndim and axes.names[:2] == (BATCH, UNNAMED):
                    self.outputs[name] = Axes((BATCH, axis, *axes.names[2:]), strided=frozenset({axis}))

    def require_axis(self, axis: str) -> None:
        """Refuse a law on an axis that is missing or only guessed: on the wrong one, any verdict is false."""
        if doubt := self.reading.doubt or self._output_axes.doubts.get(axis):
            raise CompnetsError(
                f"the axes are ambiguous: {doubt}. Correct this line and give it to Subject: {self.axes_line}"
                + self._as_flags()
            )
        self._require_input_axis(axis)
        if suspects := list(seem_to_have(axis, self.sandbox.caller, self.signature, self.reading.declared)):
            # If the model takes a longer axis beside them, that size was a coincidence.
            longer = self.resizer.observe({axis: 2 * self.signature.example_sizes[axis]})
            self.undecided += suspects * isinstance(longer, ModelRaised)
        if offsets := self.signature.loose_offsets:
            raise CompnetsError(
                f"{offsets[0]} holds offsets, which would not follow a change of the other inputs. Leave it "
                "out, or compute it from a batch vector or from segment ids in Subject(..., call=...)"
            )
        for name, axes in (self.outputs | self.train_outputs).items():
            if any(MERGED in each and axis in each.split(MERGED) for each in axes.names):
                raise CompnetsError(
                    f"the output has the wrong shape: {name} flattens {axis} with another axis ({axes}). "
                    "Unflatten it with Subject(..., output=...), or leave it out there"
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
        if self.reading.made_up:
            raise CompnetsError(f"{message} To name axes, give Subject an example and its axes")
        raise CompnetsError(
            f"{message} Name it in this line, and give that to Subject: {axes_argument(self.signature.axes)}"
            + self._as_flags()
        )

    def _as_flags(self) -> str:
        """A script has no Subject to edit."""
        flags = [word for name, axes in self.signature.axes.items() for word in ("--axes", f"{name}={axes}")]
        return f". As flags, it is {shlex.join(flags)}" * self.subject._is_from_a_script

    def _earlier_input(self, length: int) -> Tensors:
        sizes = {BATCH: self.sizes[BATCH][0]} if BATCH in self.sizes else {}
        if self.main_axis:
            sizes[self.main_axis] = self.resizer.nearest(self.main_axis, length)
        return self.resizer.sample(sizes, seed=1)


def _like(mask: Leaf, signature: Signature) -> Leaf:
    """The mask, at the sizes of the example."""
    return replace(mask, example=mask.example.expand(mask.shape(signature.example_sizes)))
