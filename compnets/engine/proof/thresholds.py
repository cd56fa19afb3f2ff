"""The sizes at which a model starts to go another way. Every law's search tries both sides of each."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from compnets.engine.probe.limits import THRESHOLD_NAME, named_lengths
from compnets.engine.probe.memory import LIVE_TENSORS, bytes_at_hand
from compnets.engine.probe.profile import Profile
from compnets.engine.proof.survey import PAIR_BYTES, USUAL_BATCH, Survey, fits_in_memory, survey_of, visits
from compnets.engine.proof.trusted.stops import RANDOM, Unsupported
from compnets.engine.sandbox.sandbox import Mode
from compnets.engine.search.plan import SEEDS
from compnets.engine.search.shapes import Draw, Shapes
from compnets.subjects.axes import BATCH

LEAST = 9  # every search tries each size up to this anyway
PAST = 3  # positions: enough for what lies past a threshold to have a future of its own
MOST_SECONDS = 20.0  # estimated, for all of one clause's cases at thresholds


@dataclass(frozen=True)
class Threshold:
    """The smallest case on the far side."""

    batch: int
    length: int
    fits: bool  # in memory


def is_a_pure_function(profile: Profile, mode: Mode) -> bool:
    """Whether every region was traced to its end, and none keeps state or draws a random number."""
    with suppress(Unsupported):
        survey = survey_of(profile, mode)
        is_followed = not survey.stop and all(each.outputs or each.is_deliberate for each in survey.regions)
        return is_followed and not any(RANDOM in region.path.assumes for region in survey.regions)
    return False


def thresholds(profile: Profile, shapes: Shapes) -> list[Threshold]:
    """From Python's branches on sizes and from the windows of masks. Where the model could not be traced to
    its end, the lengths that its settings name stand in for them."""
    if shapes.is_given or shapes.axis is None:
        return []
    sizes: set[tuple[int, int]] = set()
    survey: Survey | None = None
    with suppress(Unsupported):
        survey = survey_of(profile, shapes.scope.modes[0])
        if any(region.path.pinned for region in survey.regions) and BATCH in profile.sizes:
            survey = survey_of(profile, survey.mode, pinned=((BATCH, USUAL_BATCH),))
        for _, _, own in visits(profile, survey, [each for each in survey.regions if not each.refusal]):
            sizes.add(shapes.of(own))
        sizes |= {(1, window + 1) for region in survey.returning for window in region.path.windows}
    if survey is None or survey.stop:
        sizes |= {
            (1, length + 1)
            for length in named_lengths(profile.sandbox.module, THRESHOLD_NAME, in_groups=True)
        }
    found, limit = [], profile.resizer.limit(shapes.axis)
    for batch, length in sorted(sizes, key=lambda each: each[::-1]):
        if max(batch, length) > LEAST and length <= (limit or length):
            rows = batch if batch > USUAL_BATCH else 1
            fits = LIVE_TENSORS * PAIR_BYTES * rows * length**2 <= bytes_at_hand(profile.sandbox.device)
            if survey:
                own = profile.resizer.base | {BATCH: rows} | {shapes.axis: length + PAST}
                fits = fits_in_memory(profile, survey, {axis: own[axis] for axis in profile.resizer.base})
            found.append(Threshold(rows, length, fits))
    return found


def draws_at_thresholds(profile: Profile, shapes: Shapes) -> Iterator[Draw]:
    """Just before each, at it and a little past it, with cuts on both sides."""
    scope, left = shapes.scope, MOST_SECONDS * profile.options.effort * shapes.scope.effort
    strength = scope.strengths[0] if scope.strengths else 0.0
    for threshold in thresholds(profile, shapes):
        batch, first = max(threshold.batch, scope.least_batch), threshold.length
        cases = [(first + PAST, first), (first, first // 2), (first - 1, first - 2), (first + PAST, 2)]
        cost = len(cases) * shapes.seconds(batch, first)
        if not threshold.fits or cost > left:
            rows = f" in a batch of {threshold.batch:,}" * (threshold.batch > 1)
            profile.leave_out(
                f"a {shapes.axis} of {first:,}{rows}, where the model may go another way: it is too costly "
                f"to search"
            )
            continue
        left -= cost
        for count, (length, cut) in enumerate(cases):
            length = min(length, profile.resizer.limit(str(shapes.axis)) or length)
            length += -(length - shapes.accepted[0]) % shapes.accepted.step
            if cuts := scope.cuts(length, range(shapes.accepted[0], length + 1, shapes.accepted.step)):
                mode, seed = (
                    scope.modes[count % len(scope.modes)],
                    (profile.options.seed + length + cut) % SEEDS,
                )
                cut = min(cuts, key=lambda each: abs(each - cut))
                yield Draw(batch, length, cut, mode, strength, seed, weights_seed=profile.options.seed)
