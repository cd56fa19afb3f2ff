"""One pattern, two provers, and what their answers add up to.

The law is `proved` if it holds at every size, and the prover of single shapes finds no fault with that in any
region. If only the latter succeeds, the proof is `bounded`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

from compnets._support.garbage import rarely_collecting
from compnets.engine.judge.clause import Pattern
from compnets.engine.probe.profile import Profile
from compnets.engine.proof.aim import (
    LEAST_AT_A_REFUTATION,
    aimed_draws,
    at_refutation,
    is_runnable,
    standing_out,
    with_gates_open,
)
from compnets.engine.proof.bounded import Prover
from compnets.engine.proof.unbounded import Refutation, prove_unbounded, settings
from compnets.engine.results.result import Proof
from compnets.engine.search.shapes import Draw, Shapes


@dataclass
class Outcome:
    proof: Proof | None = None
    why_not: str = ""  # there is no proof, or no wider one
    settled: Sequence[Draw] = ()  # shapes at which a search could find nothing more
    aimed: Callable[[], Iterable[Draw]] = tuple
    out_of_reach: Refutation | None = None  # it cannot be run, so nothing can clear the model of it
    weak_masks: Sequence[float] = ()  # finite values that hide scores, and that a failed proof met


@rarely_collecting()
def prove(profile: Profile, clause: Pattern, shapes: Shapes) -> Outcome:
    if slots := profile.signature.slots:
        return Outcome(why_not=f"not proved: the tokens decide where the entries of {slots[0].data[0]} go")
    prover, device = Prover(profile, clause, shapes), profile.sandbox.device.type
    unbounded = prove_unbounded(profile, clause, shapes)
    for sentence in unbounded.not_checked:
        profile.leave_out(sentence)
    if not unbounded.obstacle:
        attempt = prover.run(unbounded.visited, switching=unbounded.asks_for_gradients)
        if not attempt.contradicts:
            assumes = list(dict.fromkeys([*unbounded.assumes, *profile.unseen_paths()]))
            proof = Proof(attempt.sizes, assumes, list(clause.scope.modes), True, device, unbounded.halves)
            risky = [
                each
                for each in unbounded.empty_rows
                if _is_within_limits(profile, each) and is_runnable(each, shapes)
            ]
            at_risk = (replace(draw, strength=0.0) for each in risky for draw in at_refutation(each, shapes))
            return Outcome(
                proof,
                aimed=lambda: chain(
                    aimed_draws(replace(attempt, failure=None), shapes),
                    islice(at_risk, LEAST_AT_A_REFUTATION),
                ),
            )
    else:
        attempt = prover.run()
        for sentence in attempt.device_branches:
            profile.leave_out(f"another device's branch, in {sentence}")
    refutations = [each for each in unbounded.refutations if _is_within_limits(profile, each)]
    runnable = [each for each in refutations if is_runnable(each, shapes)]

    def aimed() -> Iterator[Draw]:
        for each in runnable:
            yield from at_refutation(each, shapes)
        yield from aimed_draws(attempt, shapes)
        yield from with_gates_open(profile, shapes)
        yield from _in_half(profile, shapes)

    out_of_reach = refutations[0] if refutations and not runnable else None
    if not attempt.holds:
        weak_masks = attempt.failure.leads.masks if attempt.failure else ()
        return Outcome(None, prover.explanation(), (), aimed, out_of_reach, weak_masks)
    assumes = attempt.assumes + [f"{clause.across_sizes}, which is searched and not proved"] * bool(
        clause.across_sizes
    )
    is_whole = not clause.across_sizes and all(leaf.domain.free for leaf in profile.signature.leaves.values())
    proof = Proof(attempt.sizes, assumes, list(clause.scope.modes), False, device)
    why_not = f"not proved for every size: {unbounded.obstacle}"
    return Outcome(proof, why_not, attempt.proved if is_whole else (), aimed, out_of_reach)


def _is_within_limits(profile: Profile, refutation: Refutation) -> bool:
    """Past a limit that the user gave, nothing is tried and nothing is claimed."""
    sizes = [each for run in refutation.sizes for each in run.items()]
    return all(size <= (profile.resizer.limit(axis) or size) for axis, size in sizes)


def _in_half(profile: Profile, shapes: Shapes) -> Iterator[Draw]:
    """A short case for a branch on the type, and a long one for positions that bfloat16 cannot tell apart."""
    for mode, half in settings(profile, shapes.scope.modes):
        for batch, length in ((2, 9), (1, shapes.lengths[-1])) if half and not shapes.is_given else ():
            length = shapes.nearest(length)
            cuts = shapes.cuts(length)
            for cut in dict.fromkeys(cuts[-2:]):
                draw = Draw(
                    shapes.batch_near(batch), length, cut, mode, 0.0, profile.options.seed + cut, half=half
                )
                yield from (draw, standing_out(draw)) if shapes.scope.strengths else (draw,)
