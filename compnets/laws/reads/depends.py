"""Which input positions each output position may read, for every input and every weight."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from compnets._support.errors import CompnetsError, require_count
from compnets._support.modules import find_modules
from compnets._support.randomness import seeded
from compnets.engine.judge.access import ByPosition, ByRow, BySegment, Labels
from compnets.engine.law import Law, Pattern
from compnets.engine.probe.profile import Profile
from compnets.engine.proof.tracer import Labelled, Tracer
from compnets.engine.proof.trusted.concrete import Trace
from compnets.engine.proof.weightless import Unfollowed, is_weightless, open_weightless
from compnets.engine.sandbox.eager import running_eagerly
from compnets.engine.sandbox.options import Options
from compnets.engine.sandbox.quiet import quiet
from compnets.engine.sandbox.sandbox import Mode, open_sandbox
from compnets.laws.choice import laws_named
from compnets.subjects.axes import BATCH, RETURN, TIME, is_output
from compnets.subjects.leaves import Tensors, tensors_in
from compnets.subjects.modules import build
from compnets.subjects.roles import Hints
from compnets.subjects.subject import Subject

FORMAT = 1
USUAL_LENGTH = 32
LONGEST_EXAMPLE = 128  # that is drawn as it is
LONGEST_DRAWN = 1024  # it takes a trace for every two positions


@dataclass(frozen=True)
class Dependencies:
    """`reads[i][j]` is 0 if position i of the output surely does not read position j of the inputs."""

    subject: str
    output: str
    axis: str
    output_axis: str | None  # without one, the output is a single row
    mode: Mode
    reads: list[list[int]]
    assumes: list[str]
    law: str | None = None
    allowed: list[list[int]] | None = None  # by that law, in the form of `reads`

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, **vars(self)}


def depends(
    subject: Subject,
    *,
    axis: str | None = None,
    length: int | None = None,
    submodule: str | None = None,
    mode: Mode = "eval",
    law: Law | str | None = None,
) -> Dependencies:
    """Which positions of the model's inputs each position of an output may read.

    A 0 is proved, for every input and every weight. A 1 is a path that could not be ruled out. Where the
    prover cannot follow the model, this raises a `CompnetsError` that names the line.

    Args:
        subject: The model and its example call.
        axis: Of the inputs. By default `time`, or else the first that is not the batch.
        length: Along that axis. By default the example's, or 32.
        submodule: The path of a module whose output is drawn in the place of the model's.
        mode: "eval" or "train".
        law: A law about positions, such as "causal", whose pattern is drawn beside the true one.

    >>> import compnets, torch
    >>> conv = torch.nn.Conv1d(2, 2, kernel_size=2, dilation=2)
    >>> subject = compnets.Subject(conv, example=torch.randn(1, 2, 4), axes={"input": "batch _ time"})
    >>> compnets.depends(subject).reads
    [[1, 0, 1, 0], [0, 1, 0, 1]]
    """
    if length is not None:
        require_count("the length", length, 1, LONGEST_DRAWN)
    if mode not in ("eval", "train"):
        raise CompnetsError(f'the mode is "eval" or "train", not {mode!r}')
    opened = open_weightless if is_weightless(subject.model) else open_sandbox
    with (
        quiet(),
        _tapped(subject, submodule) as tapped,
        opened(tapped, Options()) as sandbox,
        running_eagerly(sandbox),
    ):
        stated = None if law is None else laws_named(subject, law)[0]
        profile = Profile(sandbox, stated._hints() if stated else Hints(axis=axis or TIME))
        pattern = stated and _pattern_of(stated, profile, axis)
        axis = (pattern and pattern.scope.axis) or axis or profile.main_axis or BATCH
        profile.require_axis(axis)
        values = _inputs(profile, axis, length)
        output, output_axis = _drawn_output(profile, axis)
        tracer, columns = Tracer(profile), []
        count = profile.signature.sizes(values)[axis]
        for first in range(0, count, 2):
            inputs = _pair_labelled(profile, values, axis, first)
            trace = _trace(tracer, inputs, mode)
            found = trace.outputs[output]
            for flags in (found.low < 0, found.high > 0):
                columns.append(_by_position(profile, output, output_axis, flags.expand(found.shape)))
        reads = torch.stack(columns[:count], 1).int().tolist()
        allowed = _allowed(profile, pattern, values, output, len(reads)) if pattern else None
        assumes = list(trace.assumes)
        if structure := tracer.structure(inputs):
            assumes.append(f"these inputs keep one pattern, and are not drawn: {', '.join(structure)}")
    name = (submodule or "") + output.removeprefix(RETURN)
    return Dependencies(
        subject.name,
        name.lstrip(".") or "the output",
        axis,
        output_axis,
        mode,
        reads,
        assumes,
        stated.name if stated else None,
        allowed,
    )


def _pattern_of(law: Law, profile: Profile, axis: str | None) -> Pattern:
    pattern = law._clauses(profile)[0] if law._provable else None
    if not (isinstance(pattern, Pattern) and isinstance(pattern.access, ByPosition | BySegment)):
        raise CompnetsError(f"{law.name} states no pattern of positions; causal, local and reads do")
    if axis not in (None, pattern.scope.axis):
        raise CompnetsError(f"{law.name} is about {pattern.scope.axis}, and the axis to draw is {axis}")
    return pattern


def _allowed(profile: Profile, pattern: Pattern, values: Tensors, output: str, count: int) -> list[list[int]]:
    """In the first row of the batch."""
    signature, access = profile.signature, pattern.access
    if pattern.scope.axis not in profile.outputs[output]:
        raise CompnetsError(f"the output has no axis {pattern.scope.axis}, so the law says nothing of it")
    inputs = access.labels(signature, values)[0]
    first_row = torch.atleast_2d(inputs.values)[0]
    own = access.output_labels(Labels(inputs.axes[-1:], first_row), output, count)
    flags = access.may_read(signature, values, own, first_row).values
    return flags.reshape(-1, count, len(first_row))[0].int().tolist()


def _inputs(profile: Profile, axis: str, length: int | None) -> Tensors:
    signature, sizes = profile.signature, profile.sizes[axis]
    if length is None and not profile.subject.inputs and signature.example_sizes[axis] <= LONGEST_EXAMPLE:
        return signature.example
    size = length or profile.resizer.nearest(axis, USUAL_LENGTH)
    if size > LONGEST_DRAWN:
        raise CompnetsError(f"the model needs a {axis} of {size:,}, and at most {LONGEST_DRAWN:,} is drawn")
    if size not in sizes and isinstance(profile.resizer.observe({axis: size}), Exception):
        nearest = profile.resizer.nearest(axis, size)
        raise CompnetsError(f"the model does not take a {axis} of {size}; it takes {nearest}")
    return profile.resizer.sample({axis: size})


def _drawn_output(profile: Profile, axis: str) -> tuple[str, str | None]:
    """The first output with the axis. A decoder's has no `source`, and its rows are then along `time`."""
    for candidate in filter(None, (axis, profile.main_axis)):
        if names := profile.outputs_with(candidate):
            return names[0], candidate
    return next(iter(profile.outputs)), None


def _pair_labelled(profile: Profile, values: Tensors, axis: str, first: int) -> Labelled:
    """A range of labels would hide the gaps in a dilated window, but each end can follow one position."""
    positions = ByRow(axis).input_labels(profile.signature, values)
    labels = {
        name: [(at == first + 1).long() - (at == first).long() for at in own]
        for name, own in positions.items()
    }
    if not labels:
        raise CompnetsError(f"only masks and indices have the axis {axis}, so there is nothing to draw")
    return Labelled(values, labels)


def _trace(tracer: Tracer, inputs: Labelled, mode: Mode) -> Trace:
    trace = tracer(inputs, mode, dry=True)
    if trace.stop:  # some operators cannot give their shapes without running
        trace = tracer(inputs, mode)
    if trace.stop:
        raise Unfollowed(f"what the outputs read could not be bounded: {trace.stop}")
    return trace


def _by_position(profile: Profile, output: str, axis: str | None, flags: Tensor) -> Tensor:
    """Of the first row of the batch, since rows may differ in their masks."""
    axes = profile.outputs[output]
    for dim, stride in enumerate(flags.stride()):
        if (stride == 0 or axes.names[dim] == BATCH) and axes.names[dim] != axis:
            flags = flags.narrow(dim, 0, min(flags.shape[dim], 1))
    if axis is None:
        return flags.any()[None]
    return flags.movedim(axes.dims(axis)[0], 0)[..., None].flatten(1).any(1)


@contextmanager
def _tapped(subject: Subject, path: str | None) -> Iterator[Subject]:
    """The subject, with what a submodule last returned for its output."""
    if path is None:
        yield subject
        return
    with seeded(0):
        module = build(subject.model)
    (name, part), *others = find_modules(module, path).items()
    if others:
        raise CompnetsError(f"{path} names {len(others) + 1} modules; pick one, such as {name}")
    heard: list[Any] = []

    def listen(_: nn.Module, inputs: Any, returned: Any) -> None:
        # The model may go on to change these in place.
        heard[:] = [tensor.clone() for tensor in tensors_in(returned, RETURN).values()]

    def output(_: Any) -> Any:
        if not heard:
            raise CompnetsError(f"{name} was not called, or returned no tensor")
        tensors, heard[:] = list(heard), []
        return tensors if len(tensors) > 1 else tensors[0]

    axes = {key: each for key, each in (subject.axes or {}).items() if not is_output(str(key))}
    with part.register_forward_hook(listen):
        yield replace(subject, model=module, output=output, axes=axes or None, time_map=None)
