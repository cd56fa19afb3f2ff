"""Proving a pattern at every size and mask.

The model's regions are traced in each mode and precision. For each pair of regions the solver must rule out
that two runs differ where the law says that they are equal. Each trace is then held against the real forward.
Where the solver finds sizes and masks at which the runs may differ, they go to the search as a `Refutation`.
That is a suspicion only: the formulas may say more than is so, and only a real run falsifies.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import combinations_with_replacement, cycle

import torch

from compnets.engine.judge.access import ByName, ByPadding, ByPosition, ByRow, BySegment
from compnets.engine.judge.clause import Pattern
from compnets.engine.probe.output_axes import SOMETIMES
from compnets.engine.probe.profile import Profile
from compnets.engine.proof.hold import hold
from compnets.engine.proof.survey import (
    USUAL_BATCH,
    Survey,
    described,
    fits_in_memory,
    longest_first,
    sizes_at,
    structure_at,
    survey_of,
)
from compnets.engine.proof.trusted.stops import Place, Unsupported
from compnets.engine.proof.trusted.symbolic import claims, solver, terms
from compnets.engine.proof.trusted.symbolic.comparison import Doubt, doubts
from compnets.engine.proof.trusted.symbolic.inputs import Unknowns
from compnets.engine.proof.trusted.symbolic.patterns import as_formula
from compnets.engine.proof.trusted.symbolic.regions import Region
from compnets.engine.sandbox.sandbox import HALVES, Half, Mode
from compnets.engine.search.shapes import Shapes
from compnets.subjects.axes import BATCH, XYZ
from compnets.subjects.domains import Constant
from compnets.subjects.leaves import Tensors
from compnets.subjects.signature import Sizes

IN_HALF = {"bfloat16": "cast to bfloat16", "autocast": "under autocast"}


@dataclass(frozen=True)
class Refutation:
    """The smallest case that the solver could not rule out."""

    mode: Mode
    half: Half
    sizes: tuple[Sizes, Sizes]  # of the two runs
    target: int  # the position or row whose output may differ
    structure: Callable[[], Tensors]  # the first run's masks and segments
    fits: bool  # in memory
    place: Place | None

    def __str__(self) -> str:
        sizes = " and at ".join(dict.fromkeys(map(described, self.sizes)))
        where = f", through {self.place}" if self.place else ""
        return f"{_setting(self.mode, self.half)} the solver finds that it may fail at {sizes}{where}"


@dataclass
class Unbounded:
    obstacle: str = ""  # why there is no proof
    refutations: list[Refutation] = field(default_factory=list)
    empty_rows: list[Refutation] = field(default_factory=list)  # there a proof's assumption may fail
    visited: list[Sizes] = field(default_factory=list)  # a size in each region
    held: list[object] = field(default_factory=list)  # the calls of each survey that real forwards have made
    asks_for_gradients: bool = False
    halves: list[str] = field(default_factory=list)
    assumes: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)


def prove_unbounded(profile: Profile, clause: Pattern, shapes: Shapes) -> Unbounded:
    found = Unbounded()
    for mode, half in settings(profile, clause.scope.modes):
        try:
            _prove_in(profile, clause, shapes, survey_of(profile, mode, half), found)
        except Unsupported as error:
            found.obstacle = found.obstacle or f"{_setting(mode, half)} {error}"
        if found.obstacle and (half or found.refutations):
            break
    for mode in clause.scope.modes if found.asks_for_gradients else ():
        found.obstacle = found.obstacle or _obstacle_with_gradients_switched(profile, clause, mode)
    found.obstacle = found.obstacle or _locked_size(profile)
    return found


def _obstacle_with_gradients_switched(profile: Profile, clause: Pattern, mode: Mode) -> str:
    setting = f"in {mode} mode {'with' if mode == 'eval' else 'without'} gradients"
    try:
        survey = survey_of(profile, mode, switched=True)
        if survey.stop:
            return f"{setting} {survey.stop}"
        return (
            f"{setting} the solver cannot rule out a fault"
            if _refutations(profile, clause, survey)[1]
            else ""
        )
    except Unsupported as error:
        return f"{setting} {error}"


def _locked_size(profile: Profile) -> str:
    signature = profile.signature
    for leaf, _ in signature.of_kind(Constant):
        if axes := sorted(set(leaf.axes.named) - {XYZ, signature.space}):
            return f"{leaf.name} is kept as it is, which pins the size of {' and '.join(axes)}"
    return ""


def settings(profile: Profile, modes: tuple[Mode, ...]) -> list[tuple[Mode, Half]]:
    """Training first, since a buffer that it moves is then no constant in eval mode.

    People serve a model that is cast, and train one under autocast, so each mode gets its own half.
    """
    is_half = torch.finfo(profile.sandbox.dtype).bits < torch.finfo(torch.float32).bits
    return [*((mode, "") for mode in reversed(modes)), *zip(cycle(modes), () if is_half else HALVES)]


def _setting(mode: Mode, half: Half) -> str:
    return f"in {mode} mode{f', {IN_HALF[half]},' if half else ''}"


def _prove_in(profile: Profile, clause: Pattern, shapes: Shapes, survey: Survey, found: Unbounded) -> None:
    stop, mode = survey.stop, survey.mode
    found.not_checked += [
        f"another device's branch, in {name}"
        for each in survey.regions
        for name in sorted(each.device_branches)
    ]
    found.not_checked += [SOMETIMES.format(name) for name in sorted(profile.sandbox.caller.unselected)]
    found.asks_for_gradients |= any(region.asks_for_gradients for region in survey.regions)
    pinned = {size for region in survey.regions for size in region.path.pinned}
    if pinned == {terms.size(BATCH)}:  # there is no proof, but one batch size may still show a fault
        survey = survey_of(profile, mode, survey.half, ((BATCH, USUAL_BATCH),))
    try:
        refutations, is_doubtful = _refutations(profile, clause, survey)
    except Unsupported as error:
        raise Unsupported(str(stop or error)) from error
    if is_doubtful:
        found.refutations += refutations
        found.obstacle = (
            str(refutations[0]) if refutations else f"{_setting(mode, survey.half)} the solver gave up"
        )
        return
    if stop:
        raise Unsupported(str(stop))
    # A trace that makes the calls of one that was held already needs no real forward of its own.
    if (calls := _calls_of(survey)) not in found.held:
        held = hold(profile, survey, shapes)
        found.visited += held.visited * (not survey.half)
        found.assumes += held.assumes
        if survey.half and not held.visited:
            found.not_checked.append(f"the model {IN_HALF[survey.half]}, where it raises")
            return
        if not held.visited:
            raise Unsupported("no real forward was seen to go as it was traced")
        found.held.append(calls)
    found.halves += [f"{IN_HALF[survey.half]} in {mode} mode"] if survey.half else []
    found.assumes += survey.inputs.assumes
    found.empty_rows += [] if survey.half or found.empty_rows else _at_empty_rows(profile, clause, survey)
    found.assumes += sorted({sentence for region in survey.returning for sentence in region.path.assumes})


def _at_empty_rows(profile: Profile, clause: Pattern, survey: Survey) -> list[Refutation]:
    """A proof takes hidden values for finite, and a softmax that is masked throughout makes them NaN."""
    for region in survey.returning:
        if region.path.empty_rows:
            claim = claim_of(profile, clause, survey.inputs)
            facts = (
                *claim.facts(),
                *claim.first.each([*region.path.guards, terms.either(*region.path.empty_rows)]),
            )
            if found := list(_examples(profile, survey, claim, [Doubt(facts)], (region, region))):
                return found
    return []


def _calls_of(survey: Survey) -> list[object]:
    return [
        (region.path.guards, [(call.name, call.flags) for call in region.calls]) for region in survey.regions
    ]


def _refutations(profile: Profile, clause: Pattern, survey: Survey) -> tuple[list[Refutation], bool]:
    """And whether there is any doubt, since the solver may also fail to decide."""
    claim = claim_of(profile, clause, survey.inputs)
    outputs = {
        name: axes
        for name, axes in (profile.outputs | profile.train_outputs).items()
        if name in (clause.outputs or [name])
    }
    # Every claim treats its two runs alike, so one order of each pair is enough.
    for one, other in combinations_with_replacement(survey.returning, 2):
        try:
            found = doubts(claim, one, other, outputs)
            if found and isinstance(clause.access, ByPosition):
                found = found if doubts(claim, one, other, outputs, tight=True) else []
        except TypeError as error:  # a rule reads most of its settings only when an element is asked for
            raise Unsupported(f"a function is called in a form that has no rule ({error})") from error
        if found:
            return list(_examples(profile, survey, claim, found, (one, other))), True
    return [], False


def _examples(
    profile: Profile,
    survey: Survey,
    claim: claims.TwoRunClaim,
    found: list[Doubt],
    regions: tuple[Region, Region],
) -> Iterator[Refutation]:
    inputs, runs = survey.inputs, (claim.first, claim.second)
    unknown = list(dict.fromkeys(run(size) for size in longest_first(inputs.sizes) for run in runs))
    # Two rows, and a few positions, give a leak something to carry.
    least = [
        terms.at_most(profile.sizes[axis][0], run(size))
        for axis, size in inputs.sizes.items()
        for run in runs
    ]
    branches = [place for region in regions for place in region.path.places]
    place = next((each.place for each in found if each.place), branches[-1] if branches else None)
    for doubt in reversed(found):
        if example := solver.smallest_example([*doubt.facts, *least], unknown):
            first, second = (sizes_at(inputs, example, run) for run in runs)
            fits = all(fits_in_memory(profile, survey, each) for each in (first, second))
            structure = lambda example=example: structure_at(inputs, example, claim.first)  # noqa: E731
            yield Refutation(
                survey.mode, survey.half, (first, second), example[claims.TARGET], structure, fits, place
            )


def claim_of(profile: Profile, clause: Pattern, inputs: Unknowns) -> claims.TwoRunClaim:
    match access := clause.access:
        case ByRow():
            return claims.RowClaim(inputs, access.axis)
        case ByPosition():
            allowed = as_formula(access.pattern, 2, inputs, access.held)
            aligned = {name: as_formula(each, 1, inputs) for name, each in access.aligned.items()}
            return claims.PositionClaim(
                inputs, access.axis, allowed, access.held, aligned, bool(clause.across_sizes)
            )
        case BySegment():
            return claims.SegmentClaim(inputs, inputs.signature.leaves[access.name])
        case ByPadding():
            return claims.PaddingClaim(inputs, access.axis, access.side, profile.subject.pad)
        case ByName():
            return claims.NameClaim(inputs, access.inputs, access.parameters)
    raise Unsupported("this kind of pattern has no claim")
