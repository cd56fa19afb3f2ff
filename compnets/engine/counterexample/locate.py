"""Saying where: the first submodule whose output breaks the equation that the whole model broke.

The failing case runs once more with every submodule's input and output recorded. Each is then put in the
place of the model's output, in the order of the forward. Two more forwards, at other sizes, show its axes.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod

import torch
from torch import Tensor

from compnets._support.errors import USER_FAULTS, CompnetsError
from compnets._support.randomness import seed_everything
from compnets.engine.counterexample.recorder import Point, Recorder, Tape
from compnets.engine.judge.cases import Case, Model, Trial, Via
from compnets.engine.judge.clause import Clause, Equation
from compnets.engine.judge.comparison import Pair
from compnets.engine.judge.judge import FLOAT64_FLOOR
from compnets.engine.judge.judgement import Judgement
from compnets.engine.judge.sides import compare
from compnets.engine.probe.profile import Profile
from compnets.engine.sandbox.places import LastComputed, Location, definition_of, is_models_code
from compnets.engine.sandbox.sandbox import Inapplicable, Setting
from compnets.engine.search.shapes import Shapes
from compnets.subjects.axes import BATCH, UNNAMED, Axes
from compnets.subjects.leaves import Tensors
from compnets.subjects.signature import Signature, Sizes

INNER = "inner"  # the name of an inner value that has no output's layout
# Sizes for the two forwards that show the axes. Neither pair is a multiple of the other.
BATCHES, LENGTHS = (2, 3), (7, 13)
JUMP = 50  # rounding grows by less than this from one inner value to the next, and a fault enters at once


@dataclass(frozen=True)
class Culprit:
    place: Location
    before: str | None = None  # with one, the fault shows in the input that the submodule gives to it


@dataclass(frozen=True)
class _Layout:
    name: str  # of an output that has the same strides, or INNER
    axes: Axes
    calls: int  # in one forward
    merged: tuple[str, str] | None = None  # the axes that its first dimension holds, flattened


@dataclass(frozen=True)
class _Gap:
    """Between the two sides, at one inner value."""

    breaks: bool
    share: float  # of the value's size
    may_be_rounding: bool  # which the layers before it have amplified


@dataclass
class _Replayed:
    """A model whose outputs are one recorded value, call after call."""

    signature: Signature
    outputs: Mapping[str, Axes]
    values: Iterator[Tensor]
    elements: dict[str, str] = field(default_factory=dict)

    def __call__(self, values: Tensors, via: Via | None = None) -> Tensors:
        return dict.fromkeys(self.outputs, next(self.values))


def locate(profile: Profile, clause: Clause, trial: Trial, judgement: Judgement) -> Culprit | None:
    """None for a law that says nothing of inner values, and whenever the second run does not bear it out."""
    if judgement.place:
        return Culprit(judgement.place)
    if not isinstance(clause, Equation) or not clause.remarks.locatable:
        return None
    sandbox = profile.sandbox
    with suppress(*USER_FAULTS):
        recorder = Recorder(clause.second_parts(trial), dict(sandbox.module.named_modules()))
        layouts = dict(_layouts(profile, clause, trial, recorder))
        cases = []

        def recording(model: Model, case: Case) -> tuple[Tensors, Tensors]:
            cases.append(case)
            return clause.sides(recorder.watching(model, sandbox.call), case)

        recorder.tapes.clear()
        if compare(profile, replace(clause, sides=recording), trial, judgement.arithmetic).identical:
            return None
        gaps = {}
        for point, call in recorder.tapes[0].order:
            layout = layouts.get(point)
            if layout and call < layout.calls and all(point in tape.seen for tape in recorder.tapes):
                gaps[point, call] = _gap(profile, clause, cases[0], recorder.tapes, point, call, layout)
        verdicts = {key: gap.breaks if gap else None for key, gap in gaps.items()}
        verdicts |= dict.fromkeys(_before_a_jump(gaps), False)
        if clause.second:
            verdicts |= dict.fromkeys(_folded(verdicts, recorder.tapes[0]), False)
        return first_lasting(profile, verdicts, recorder.tapes[0])
    return None


def _before_a_jump(gaps: dict[tuple[Point, int], _Gap | None]) -> list[tuple[Point, int]]:
    """In a deep model rounding creeps past any floor, so what comes before a sudden gap is not to blame."""
    earlier: list[tuple[Point, int]] = []
    largest = 0.0
    for key, gap in gaps.items():
        if gap is None:
            continue
        if gap.breaks and gap.share > JUMP * largest:
            return earlier
        if not gap.may_be_rounding:
            break
        earlier.append(key)
        largest = max(largest, gap.share)
    return []


def _folded(verdicts: dict[tuple[Point, int], bool | None], tape: Tape) -> list[tuple[Point, int]]:
    """Values that differ only on their way into a submodule whose output agrees, as after folding a norm."""
    absorbed = [
        tape.seen[point][call]
        for point, call in verdicts
        if point.before and verdicts.get((Point(point.before), call)) is False
    ]
    return [
        (point, call)
        for (point, call), broken in verdicts.items()
        if broken and any(torch.equal(tape.seen[point][call], value) for value in absorbed)
    ]


def first_lasting(
    profile: Profile, verdicts: dict[tuple[Point, int], bool | None], tape: Tape
) -> Culprit | None:
    """The first break that no enclosing submodule mends before it returns."""
    module, judged = profile.sandbox.module, [key for key, broken in verdicts.items() if broken is not None]
    for index, (point, call) in enumerate(judged):
        owners_outputs: dict[Point, bool | None] = {}
        for later in judged[index + 1 :]:
            if later[0].encloses(point):
                owners_outputs.setdefault(later[0], verdicts[later])
        if verdicts[point, call] and all(owners_outputs.values()):
            line = tape.lines[point][call]
            is_own_code = not type(module.get_submodule(point.submodule)).__module__.startswith("torch.")
            if (point.before or not is_own_code) and line.source:
                return Culprit(replace(line, submodule=point.submodule), point.before)
            if point.before:
                return Culprit(definition_of(module, point.submodule), point.before)
            return Culprit(_place_of_output(profile, point.submodule, tape))
    has_parts = next(module.children(), None) is not None
    return Culprit(_place_of_output(profile, "", tape)) if judged or not has_parts else None


def _place_of_output(profile: Profile, path: str, tape: Tape) -> Location:
    """In a model that is made of torch's layers alone, it is the line on which the layer computes."""
    sandbox = profile.sandbox
    place = definition_of(sandbox.module, path)
    if not place.source or is_models_code(place.source):
        return place
    last = LastComputed(sandbox.module.get_submodule(path))
    sandbox.forward(tape.inputs, watcher=last)
    return replace(place, line=last.line or place.line)


def _gap(
    profile: Profile,
    clause: Equation,
    case: Case,
    tapes: list[Tape],
    point: Point,
    call: int,
    layout: _Layout,
) -> _Gap | None:
    """None if the law cannot read this value."""
    axis = clause.scope.axis or profile.main_axis

    def recorded(tape: Tape) -> Tensor:
        sizes = profile.signature.sizes(tape.inputs)
        pieces = tape.seen[point][call :: layout.calls]
        if layout.merged:
            pieces = [piece.unflatten(0, (sizes[layout.merged[0]], -1)) for piece in pieces]
        dims = layout.axes.dims(axis)
        is_streamed = len(pieces) > 1 and dims and sum(p.shape[dims[0]] for p in pieces) == sizes[str(axis)]
        return torch.cat(pieces, dims[0]) if is_streamed else pieces[-1]

    try:
        model = _Replayed(profile.signature, {layout.name: layout.axes}, iter([recorded(t) for t in tapes]))
        seed_everything(case.seed)  # a law that draws must draw the same again
        left, right = (clause.inner or clause.sides)(model, case)
    except (RuntimeError, IndexError, CompnetsError, Inapplicable):
        return None
    pairs = [Pair(left[name], right[name]) for name in left]
    if not pairs or not all(pair.same_shape and pair.left.numel() for pair in pairs):
        return None
    # A quarter of the digits may be rounding, which an inner value has not yet had the depth to amplify.
    eps = torch.finfo(pairs[0].left.dtype).eps
    floor = 0.0 if clause.tolerance.exact else max(eps ** (3 / 4), FLOAT64_FLOOR, clause.tolerance.floor)
    breaks = any(pair.exceeds(floor) for pair in pairs)
    is_gross = breaks and (clause.tolerance.exact or any(pair.exceeds(eps ** (1 / 2)) for pair in pairs))
    return _Gap(breaks, max(pair.error / (pair.scale or 1) for pair in pairs), not is_gross)


def _layouts(
    profile: Profile, clause: Equation, trial: Trial, recorder: Recorder
) -> Iterator[tuple[Point, _Layout]]:
    sandbox, signature = profile.sandbox, profile.signature
    sandbox.load(Setting(trial.weights, trial.mode, history=clause.scope.history))
    sizes, outputs = [], []
    for wanted in _two_sizes(profile, clause):
        values = sandbox.prepare(profile.sample(wanted))
        outputs.append(sandbox.run(partial(recorder.run, sandbox.call), values))
        sizes.append(signature.sizes(values))
    # A dimension is known by its two sizes.
    known = {
        (sizes[0][axis], sizes[1][axis]): (axis, INNER)
        for axis in sizes[0]
        if sizes[0][axis] != sizes[1][axis]
    }
    for name, axes in profile.outputs.items():
        for axis in axes.strided & set(sizes[0]):
            pair = tuple(output[name].shape[axes.dims(axis)[0]] for output in outputs)
            known.setdefault((pair[0], pair[1]), (axis, name))
    first, second = recorder.tapes[-2:]
    for point, values_seen in first.seen.items():
        others = second.seen.get(point, [])
        if len(others) == len(values_seen) and values_seen[0].ndim == others[0].ndim:
            pairs = list(zip(values_seen[0].shape, others[0].shape, strict=True))
            if (
                clause.scope.axis is None
            ):  # the law cuts nothing, so a dimension that we cannot name does no harm
                known |= {pair: (UNNAMED, INNER) for pair in pairs[1:] if pair not in known}
            if layout := _layout(pairs, known, sizes, len(others)):
                yield point, layout


def _layout(
    pairs: list[tuple[int, int]],
    known: dict[tuple[int, int], tuple[str, str]],
    sizes: list[Sizes],
    calls: int,
) -> _Layout | None:
    names, output, merged = [], INNER, None
    for dim, pair in enumerate(pairs):
        flattened = [a for a in sizes[0] if pair == tuple(prod((s.get(BATCH, 0), s[a])) for s in sizes)]
        if pair[0] == pair[1]:
            names.append(UNNAMED)
        elif pair in known:
            names.append(known[pair][0])
            output = known[pair][1] if known[pair][1] != INNER else output
        elif dim == 0 and flattened:
            merged = BATCH, flattened[0]
            names += merged
        else:
            return None
    strided = frozenset(axis for axis, name in known.values() if name == output != INNER)
    return _Layout(output, Axes(tuple(names), strided=strided), calls, merged)


def _two_sizes(profile: Profile, clause: Equation) -> tuple[Sizes, Sizes]:
    """Only the axes that the law speaks of differ, so that every other dimension stays as it is."""
    shapes, first, second = Shapes(profile, clause.scope), {}, {}
    if shapes.batch_axis and len(shapes.batches) > 1:
        first[shapes.batch_axis], second[shapes.batch_axis] = BATCHES
    if shapes.axis and len(shapes.accepted) > 1 and not clause.scope.batch_axis:
        short = first[shapes.axis] = min(
            profile.resizer.nearest(shapes.axis, LENGTHS[0]), shapes.accepted[-2]
        )
        second[shapes.axis] = profile.resizer.nearest(shapes.axis, short + LENGTHS[1] - LENGTHS[0])
    return first, second
