"""Proving a pattern at listed shapes: a trace in each mode at each, held against what an output may read."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from compnets.engine.judge.access import ByName, Labels, is_real, spread
from compnets.engine.judge.clause import Pattern
from compnets.engine.probe.profile import Profile
from compnets.engine.proof.proof_shapes import DRY_ABOVE, ProofShapes
from compnets.engine.proof.tracer import Labelled, Tracer, anywhere
from compnets.engine.proof.trusted.concrete import Leads, Reach, Trace
from compnets.engine.proof.trusted.stops import BOUNDED, FINITE, HALF
from compnets.engine.sandbox.sandbox import Inapplicable, ModelRaised
from compnets.engine.search.shapes import Draw, Shapes
from compnets.subjects.axes import BATCH, Axes
from compnets.subjects.signature import Sizes

NOTHING_FORBIDDEN = "no output that reads the input is barred from any part of it"


@dataclass(frozen=True)
class Path:
    """An output element for which a forbidden label could not be ruled out."""

    output: str
    allowed: tuple[float, float]
    cut: int  # at which the search changes that label and keeps the allowed ones
    is_sharp: bool  # what it may read is one range of labels, which is all that this prover can tell apart


@dataclass(frozen=True)
class Failure:
    draw: Draw
    trace: Trace
    path: Path | None = None  # without one, the trace stopped
    switched: bool = False  # it shows with gradients in eval mode, or without them in train mode

    @property
    def leads(self) -> Leads:
        return self.trace.leads


@dataclass
class Attempt:
    proved: list[Draw] = field(default_factory=list)  # in every mode of the clause
    sizes: list[Sizes] = field(default_factory=list)
    assumes: list[str] = field(default_factory=list)
    device_branches: set[str] = field(default_factory=set)
    failure: Failure | None = None
    # Where an assumption of the proof might fail: at a token that the model singles out.
    doubt: Failure | None = None

    @property
    def holds(self) -> bool:
        return bool(self.proved) and not self.failure

    @property
    def contradicts(self) -> bool:
        """A proof for every size. Merely stopping does not."""
        return bool(self.failure and self.failure.path and self.failure.path.is_sharp)


class Prover:
    def __init__(self, profile: Profile, clause: Pattern, shapes: Shapes) -> None:
        self._profile, self._clause, self._access, self._shapes = profile, clause, clause.access, shapes
        self._choice, self._tracer = ProofShapes(profile, clause, shapes), Tracer(profile)
        self._assumes: dict[str, None] = {}
        self._structure: list[str] = []
        self._unlabelled: list[str] = []
        self._last = Trace()
        self._attempt = Attempt()

    def run(self, regions: Sequence[Sizes] = (), *, switching: bool = True) -> Attempt:
        """With a size in each of the model's `regions`, no other shape is needed.

        `switching` also tries each mode with gradients the other way round.
        """
        attempt = self._attempt
        if isinstance(self._access, ByName) and self._access.parameters:
            return attempt
        for draw in self._choice.in_regions(regions) if regions else self._draws():
            attempt.failure = self._prove(draw) if self._has_room(draw) else None
            if (
                attempt.failure
                and self._shapes.lowest_float in attempt.failure.leads.masks
                and not self._tracer.precision
            ):
                # No range of values makes float16's finfo.min a mask, so the model is traced in float32.
                self._tracer.precision, self._assumes[HALF] = torch.float32, None
                attempt.failure = self._prove(draw)
            if attempt.failure:
                break
        failure = attempt.failure
        if failure and failure.draw.length > self._shapes.accepted[-1] and not self._reaches(failure.draw):
            attempt.failure = None
        if attempt.proved and switching and not attempt.failure:
            attempt.failure = self._with_gradients_switched(attempt.proved[0])
        attempt.assumes = self._assumptions()
        return attempt

    def explanation(self) -> str:
        """Why there is no proof. Finding where a dependency enters takes one more trace."""
        failure = self._attempt.failure
        if failure is None:
            return f"not proved: {NOTHING_FORBIDDEN}"
        draw, why = failure.draw, str(failure.trace.stop or failure.trace.branch)
        inputs = self._inputs(draw)
        if path := failure.path:
            output = "the output" if path.output == "return" else path.output
            if not failure.trace.branch:
                dry = self._is_dry(draw)
                again = self._tracer(
                    inputs, draw.mode, dry=dry, suspect=path.allowed, switched=failure.switched
                )
                entry = again.outputs and again.outputs[path.output].entry
                why = f"the path enters at {entry}" if entry else "the path could not be placed"
            why = f"{output} may read what it must not; {why}"
        sizes = ", ".join(f"{axis} {size}" for axis, size in self._sizes_of(inputs).items())
        gradients = f" {'with' if draw.mode == 'eval' else 'without'} gradients" * failure.switched
        return f"not proved in {draw.mode} mode{gradients} at {sizes}: {why}"

    def _draws(self) -> Iterator[Draw]:
        yield self._choice.first()
        yield from self._choice.others(self._last.operations, self._last.leads.mentioned)
        yield from self._choice.beyond_the_search(self._last.leads.mentioned)

    def _reaches(self, draw: Draw) -> bool:
        """Whether the model takes a length that it only named. If so, the search goes that far too."""
        assert self._shapes.axis
        if isinstance(self._profile.resizer.observe({self._shapes.axis: draw.length}), ModelRaised):
            return False
        self._shapes.extend(draw.length)
        return True

    def _prove(self, draw: Draw) -> Failure | None:
        inputs, says_something = self._inputs(draw), True
        # Training first: a buffer that it moves is then no constant in eval mode.
        for mode in reversed(self._clause.scope.modes):
            self._last = trace = self._trace(inputs, replace(draw, mode=mode))
            if trace.stop:
                if "Expected more than 1 " in trace.stop.reason:  # a norm layer refuses this shape
                    return None
                return Failure(replace(draw, mode=mode), trace)
            try:
                tables = list(self._tables(inputs, trace))
            except Inapplicable:
                return None
            if path := next(filter(None, (each.path() for each in tables)), None):
                return Failure(replace(draw, mode=mode), trace, path)
            says_something &= any(each.bars_something() for each in tables)
            self._attempt.device_branches |= trace.device_branches
            self._assumes |= dict.fromkeys(trace.assumes)
            if trace.leads.tokens and {FINITE, BOUNDED} & set(trace.assumes):
                self._attempt.doubt = self._attempt.doubt or Failure(replace(draw, mode=mode), trace)
        if says_something:
            self._attempt.proved.append(draw)
            self._structure = self._tracer.structure(inputs)
            axes = self._profile.signature.axes
            along = [name for name in inputs.values if name in axes and self._clause.scope.axis in axes[name]]
            self._unlabelled = [name for name in along if name not in (*inputs.labels, *self._structure)]
            if (sizes := self._sizes_of(inputs)) not in self._attempt.sizes:
                self._attempt.sizes.append(sizes)
        return None

    def _with_gradients_switched(self, draw: Draw) -> Failure | None:
        """Eval mode is proved without gradients and train mode with them. A path in the other two
        settings is outside that claim, but nobody would call such a model proved."""
        inputs = self._inputs(draw)
        for mode in self._clause.scope.modes:
            trace = self._tracer(inputs, mode, dry=self._is_dry(draw), switched=True)
            with suppress(Inapplicable):
                for table in () if trace.stop else self._tables(inputs, trace):
                    if path := table.path():
                        return Failure(replace(draw, mode=mode), trace, path, switched=True)
        return None

    def _has_room(self, draw: Draw) -> bool:
        """Memory that a dry trace never touches costs nothing on the CPU. A card must really have it, so
        there the shapes are those that a search may take."""
        is_cpu = self._profile.sandbox.device.type == "cpu"
        return is_cpu or (
            draw.length <= self._shapes.accepted[-1] and self._shapes.fits(draw.batch, draw.length)
        )

    def _is_dry(self, draw: Draw) -> bool:
        return self._choice.arithmetic(draw) > DRY_ABOVE

    def _trace(self, inputs: Labelled, draw: Draw) -> Trace:
        trace = self._tracer(inputs, draw.mode, dry=self._is_dry(draw))
        # Some operators cannot give their shapes without running, and leads may lie in the weights.
        if trace.stop and self._is_dry(draw) and draw.length <= self._shapes.accepted[-1]:
            return self._tracer(inputs, draw.mode)
        return trace

    def _inputs(self, draw: Draw) -> Labelled:
        values = self._clause.scope.prepared(self._shapes.trial(draw).case).x
        return Labelled(values, self._access.input_labels(self._profile.signature, values))

    def _sizes_of(self, inputs: Labelled) -> dict[str, int]:
        return self._profile.signature.sizes(inputs.values)

    def _tables(self, inputs: Labelled, trace: Trace) -> Iterator["_Table"]:
        """For each output that the clause speaks of."""
        signature, values = self._profile.signature, inputs.values
        count = 1 + max(
            (int(each.max()) for own in inputs.labels.values() for each in own if each.numel()), default=0
        )
        count = max(
            [
                count,
                *[
                    1 + int(each.values.max())
                    for each in self._access.labels(signature, values)
                    if each.values.numel()
                ],
            ]
        )
        for name, axes in (self._profile.outputs | self._profile.train_outputs).items():
            found = trace.outputs.get(name)
            if name not in (self._clause.outputs or [name]) or (
                found is None and name not in self._profile.outputs
            ):
                continue
            if found is None or len(found.shape) != len(axes.names):
                raise Inapplicable("the outputs have another form")
            if places := self._access.places(signature, values, name, axes, found.shape):
                allowed = [
                    self._access.may_read(signature, values, own, torch.arange(count)) for own in places
                ]
                yield _Table(name, axes, found, allowed, is_real(signature, values, axes, found.shape))

    def _assumptions(self) -> list[str]:
        assumes = list(self._assumes)
        if self._structure:
            names = ", ".join(self._structure)
            assumes.append(f"these inputs have the one pattern that was drawn for each shape: {names}")
        if self._unlabelled:
            assumes.append(f"any output may read all of these inputs: {', '.join(self._unlabelled)}")
        return assumes


class _Table:
    """What one output may read, beside the range of labels that the prover found for each of its elements."""

    def __init__(
        self, name: str, axes: Axes, found: Reach, allowed: list[Labels], is_compared: Tensor
    ) -> None:
        self._name, self._found, self._is_compared = name, found, is_compared
        self._rows: list[tuple[Tensor, Tensor]] = []  # flags by label, and the row of them for each element
        for each in allowed:
            if each.axes[:1] == (BATCH,) and BATCH not in axes:
                each = Labels(each.axes[1:], each.values.any(0))
            flags = each.values.reshape(-1, each.values.shape[-1])
            numbers = torch.arange(len(flags)).view(each.values.shape[:-1])
            self._rows += [(flags, row) for row in spread(axes, Labels(each.axes, numbers))]

    def path(self) -> Path | None:
        found = self._found
        is_outside = (found.low <= found.high) & self._is_compared
        low, high = (end.where(found.low <= found.high, 0).long() for end in (found.low, found.high))
        for flags, row in self._rows:
            barred = torch.nn.functional.pad((~flags).cumsum(1, dtype=torch.int32), (1, 0))
            is_outside = is_outside & (barred[row, high + 1] > barred[row, low])
        index = anywhere(is_outside) if found.shape.numel() else None
        if index is None:
            return None
        flags, row = self._rows[0]
        own = flags[row.expand(is_outside.shape)[index]].nonzero()[:, 0].tolist()
        first, last = (own[0], own[-1]) if own else (0, -1)
        cut = last + 1 if high.expand(is_outside.shape)[index] > last else first
        is_sharp = len(self._rows) == 1 and bool((flags.diff().sum(1) + flags[:, 0] <= 2).all())
        return Path(self._name, (first, last), cut, is_sharp)

    def bars_something(self) -> bool:
        """Whether the output reads the input, and some of that is forbidden to it."""
        reads_input = bool(self._found.shape.numel() and (self._found.high >= 0).any())
        return reads_input and not all(flags.all() for flags, _ in self._rows)
