"""Proving one clause: a trace in each mode at each shape, held against what an output may read."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from compnets.engine.judge.clause import Pattern
from compnets.engine.probe.profile import Profile
from compnets.engine.proof.proof_shapes import DRY_ABOVE, ProofShapes
from compnets.engine.proof.tracer import Labelled, Tracer, anywhere
from compnets.engine.proof.trusted.concrete import Leads, Trace
from compnets.engine.proof.trusted.concrete.stops import BOUNDED, FINITE
from compnets.engine.results.result import Proof
from compnets.engine.sandbox.sandbox import Inapplicable, ModelRaised
from compnets.engine.search.shapes import Draw, Shapes

NOTHING_FORBIDDEN = "no output that reads the input is barred from any part of it"


@dataclass(frozen=True)
class Path:
    """An output element for which a forbidden label could not be ruled out."""

    output: str
    allowed: tuple[float, float]
    cut: int  # at which the search changes that label and keeps the allowed ones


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
    proof: Proof | None = None
    failure: Failure | None = None
    # Where an assumption of the proof might fail: at a token that the model singles out.
    doubt: Failure | None = None


class Prover:
    def __init__(self, profile: Profile, clause: Pattern, shapes: Shapes) -> None:
        self._profile, self._clause, self._reads, self._shapes = profile, clause, clause.reads, shapes
        self._choice, self._tracer = ProofShapes(profile, clause, shapes), Tracer(profile)
        self._assumes: dict[str, None] = {}
        self._sizes: list[dict[str, int]] = []
        self._structure: list[str] = []
        self._unlabelled: list[str] = []
        self._last = Trace()
        self._attempt = Attempt()

    def run(self) -> Attempt:
        attempt = self._attempt
        for draw in self._draws():
            attempt.failure = self._prove(draw)
            if attempt.failure:
                break
        failure = attempt.failure
        if failure and failure.draw.length > self._shapes.accepted[-1] and not self._reaches(failure.draw):
            attempt.failure = None
        if attempt.proved and not attempt.failure:
            attempt.failure = self._with_gradients_switched(attempt.proved[0])
        if attempt.proved and not attempt.failure:
            attempt.proof = Proof(self._sizes, self._assumptions(), list(self._clause.scope.modes))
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
                ranges = list(self._ranges(inputs, trace))
            except Inapplicable:
                return None
            for name, low, high in ranges:
                if path := self._path(inputs, name, trace, low, high):
                    return Failure(replace(draw, mode=mode), trace, path)
            says_something &= any(_is_barred(inputs, trace, *each) for each in ranges)
            self._assumes |= dict.fromkeys(trace.assumes)
            if trace.leads.tokens and {FINITE, BOUNDED} & set(trace.assumes):
                self._attempt.doubt = self._attempt.doubt or Failure(replace(draw, mode=mode), trace)
        if says_something:
            self._attempt.proved.append(draw)
            self._structure = self._tracer.structure(inputs)
            axes = self._profile.signature.axes
            along = [name for name in inputs.values if name in axes and self._clause.scope.axis in axes[name]]
            self._unlabelled = [name for name in along if name not in (*inputs.labels, *self._structure)]
            if (sizes := self._sizes_of(inputs)) not in self._sizes:
                self._sizes.append(sizes)
        return None

    def _with_gradients_switched(self, draw: Draw) -> Failure | None:
        """Eval mode is proved without gradients and train mode with them. A path in the other two
        settings is outside that claim, but nobody would call such a model proved."""
        inputs = self._inputs(draw)
        for mode in self._clause.scope.modes:
            trace = self._tracer(inputs, mode, dry=self._is_dry(draw), switched=True)
            with suppress(Inapplicable):
                for name, low, high in () if trace.stop else self._ranges(inputs, trace):
                    if path := self._path(inputs, name, trace, low, high):
                        return Failure(replace(draw, mode=mode), trace, path, switched=True)
        return None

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
        return Labelled(values, self._reads.input_labels(self._profile.signature, values))

    def _sizes_of(self, inputs: Labelled) -> dict[str, int]:
        return self._profile.signature.sizes(inputs.values)

    def _ranges(self, inputs: Labelled, trace: Trace) -> Iterator[tuple[str, Tensor, Tensor]]:
        """For each output that the clause speaks of, the lowest and highest label that it may read."""
        profile = self._profile
        for name in self._clause.outputs or profile.outputs:
            found, axes = trace.outputs.get(name), profile.outputs[name]
            if found is None or len(found.shape) != len(axes.names):
                raise Inapplicable("the outputs have another form")
            if allowed := self._reads.allowed(profile.signature, inputs.values, name, axes, found.shape):
                yield name, *allowed

    def _path(self, inputs: Labelled, name: str, trace: Trace, low: Tensor, high: Tensor) -> Path | None:
        found = trace.outputs[name]
        outside, low, high, reach = torch.broadcast_tensors(~found.within(low, high), low, high, found.high)
        index = anywhere(outside)
        if index is None:
            return None
        border = int(high[index]) + 1 if reach[index] > high[index] else int(low[index])
        lowest = min((int(labels.min()) for labels in inputs.labels.values() if labels.numel()), default=0)
        return Path(name, (float(low[index]), float(high[index])), border - lowest)

    def _assumptions(self) -> list[str]:
        assumes = list(self._assumes)
        if self._structure:
            names = ", ".join(self._structure)
            assumes.append(f"these inputs have the one pattern that was drawn for each shape: {names}")
        if self._unlabelled:
            assumes.append(f"any output may read all of these inputs: {', '.join(self._unlabelled)}")
        return assumes + list(filter(None, [self._clause.beyond_reads]))


def _is_barred(inputs: Labelled, trace: Trace, name: str, low: Tensor, high: Tensor) -> bool:
    """Whether the proof says something: the output reads the input, and some of that is forbidden to it."""
    present = [labels for labels in inputs.labels.values() if labels.numel()]
    if not (present and trace.outputs[name].shape.numel()):
        return False
    lowest, highest = min(int(each.min()) for each in present), max(int(each.max()) for each in present)
    reads_input = bool((trace.outputs[name].high >= lowest).any())
    return reads_input and bool(((low > lowest) | (high < highest)).any())
