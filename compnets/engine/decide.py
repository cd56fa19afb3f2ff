"""From a law's clauses to its verdict, by a proof, a search, or a saved counterexample."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice

from compnets.engine.counterexample.accusation import accusation
from compnets.engine.counterexample.shrink import Shrinker
from compnets.engine.counterexample.weak_mask import outweighed
from compnets.engine.counterexample.witness import saved_trial
from compnets.engine.judge.clause import Clause, Existence, Pattern, Predicate
from compnets.engine.judge.judge import UNRESOLVED, Judge
from compnets.engine.law import Law
from compnets.engine.probe.profile import Profile
from compnets.engine.proof.prove import Outcome, prove
from compnets.engine.proof.thresholds import draws_at_thresholds
from compnets.engine.proof.weightless import NEEDS_WEIGHTS, NOT_SEARCHED
from compnets.engine.results.result import Proof
from compnets.engine.results.verdict import HOLDS_NOW, Verdict, Witness
from compnets.engine.sandbox.sandbox import ModelRaised
from compnets.engine.search.coverage import CONSTANT, REASONS, responds
from compnets.engine.search.plan import plan_for
from compnets.engine.search.search import Search
from compnets.engine.search.shapes import Shapes

FRESH_CASES = 3  # on which a replayed model must respond to its input
NOT_CHECKED = "not checked"


def decide(law: Law, profile: Profile) -> Verdict:
    """The first clause that does not pass decides. A law that lists its parts goes on, to report each."""
    verdicts: dict[str, Verdict] = {}
    clauses: list[Clause] = []
    proofs: dict[int, Outcome] = {}  # clauses that state one pattern share its proof
    for own, clause in _clauses(law, profile):
        try:
            verdict = _decide_clause(own, law.name, clause, proofs)
        except ModelRaised as error:
            if own is profile or law._needs_the_sense:
                raise
            profile.leave_out(f"calls with its optional mask: {error}")
            continue
        if clause.excused and verdict.outcome == "inconclusive" and not verdict.searched.get("cases"):
            profile.leave_out(clause.excused)
            continue
        clauses.append(clause)
        verdicts[clause.name] = verdict
        if verdict.outcome != "passed" and not law._judges_every_part:
            break
    failed = [each for each in verdicts.values() if each.outcome != "passed"]
    # A falsified part outweighs an inconclusive one.
    decisive = min(failed, key=lambda each: each.outcome != "falsified") if failed else _widest(verdicts)
    parts = dict.fromkeys(law._parts, NOT_CHECKED) | {name: each.outcome for name, each in verdicts.items()}
    return replace(
        decisive,
        parts=parts if list(parts) != [law.name] else {},
        notes=tuple(dict.fromkeys(note for each in verdicts.values() for note in each.notes)),
        not_checked=tuple(sentence for each in verdicts.values() for sentence in each.not_checked),
        proof=None if failed else _joint_proof(clauses, verdicts),
        variant=law._variant(profile),
    )


def replay(law: Law, profile: Profile, witness: Witness) -> Verdict:
    """Run a saved counterexample on the model as it is now."""
    clauses = list(_clauses(law, profile))
    own, clause = next((each for each in clauses if each[1].name == witness.details["part"]), clauses[0])
    if isinstance(clause, Existence) or "mode" not in witness.details:  # the file holds no case to run
        verdict = decide(law, profile)
        return replace(verdict, message=HOLDS_NOW) if verdict.outcome == "passed" else verdict
    trial, notes = saved_trial(own, clause, witness)
    judgement = Judge(own, clause)(trial)
    if judgement.status == "violated":
        return replace(accusation(own, clause, trial, judgement), notes=notes)
    if judgement.status != "held":
        return Verdict("inconclusive", judgement.message or REASONS[judgement.status], notes=notes)
    # Shrinking may have made the saved inputs alike, so constancy is judged on fresh ones.
    shapes = Shapes(own, clause.scope)
    draws = () if shapes.is_empty else plan_for(shapes).varied(trial.mode, 0.0)
    fresh = (replace(trial, case=shapes.trial(draw).case) for draw in islice(draws, FRESH_CASES))
    if not any(responds(own.sandbox, each) for each in fresh):
        return Verdict("inconclusive", CONSTANT, notes=notes)
    return Verdict("passed", HOLDS_NOW, notes=notes)


def _clauses(law: Law, profile: Profile) -> Iterator[tuple[Profile, Clause]]:
    """Each with the profile of the call that it is about: the example's, or that with a mask as well."""
    if law._needs_the_sense:
        profile = profile.with_mask() or profile
    yield from ((profile, clause) for clause in law._clauses(profile))
    if law._tries_optional_mask and profile.mask and (masked := profile.with_mask()):
        name = profile.mask.leaf.name
        for clause in law._clauses(masked):
            yield masked, replace(clause, name=f"{clause.name} with {name}")


def _decide_clause(profile: Profile, law: str, clause: Clause, proofs: dict[int, Outcome]) -> Verdict:
    if isinstance(clause, Existence | Predicate) and clause.find:
        return clause.find()
    shapes = Shapes(profile, clause.scope)
    if shapes.is_empty:
        sizes = f"{shapes.axis or 'length'} {shapes.accepted[0]} to {shapes.accepted[-1]}"
        return Verdict(
            "inconclusive", f"no case fits in {sizes} and the batches at hand, so nothing was checked"
        )
    if isinstance(clause, Pattern):
        if id(clause.access) not in proofs:
            proofs[id(clause.access)] = prove(profile, clause, shapes)
        verdict = _beside_a_proof(profile, law, clause, shapes, proofs[id(clause.access)])
    elif shapes.is_weightless:
        return Verdict("inconclusive", f"{clause.statement}: {NEEDS_WEIGHTS}")
    else:
        verdict = _search(profile, law, clause, shapes, Outcome())
    if verdict.outcome == "passed" and (reason := clause.vacuous()):
        return replace(verdict, outcome="inconclusive", message=reason)
    return verdict


def _beside_a_proof(profile: Profile, law: str, clause: Pattern, shapes: Shapes, outcome: Outcome) -> Verdict:
    if not shapes.is_weightless:
        verdict = _search(profile, law, clause, shapes, outcome)
    elif outcome.proof:
        verdict = Verdict("passed", not_checked=(NOT_SEARCHED,))
    else:
        return Verdict("inconclusive", outcome.why_not)
    if verdict.outcome != "passed":
        return verdict
    if outcome.out_of_reach:
        reason = (
            "without weights that cannot be run" if shapes.is_weightless else "that case is too large to run"
        )
        return replace(verdict, outcome="inconclusive", message=f"{outcome.out_of_reach}, and {reason}")
    return replace(verdict, proof=outcome.proof, notes=(*verdict.notes, *filter(None, [outcome.why_not])))


def _search(profile: Profile, law: str, clause: Clause, shapes: Shapes, outcome: Outcome) -> Verdict:
    is_proved = bool(outcome.proof and outcome.proof.every_size)
    if is_proved and profile.sandbox.large and isinstance(clause, Pattern):
        # A smaller gap is rounding, by the proof. To show that in float64 would cost more than all the rest.
        clause = replace(clause, tolerance=replace(clause.tolerance, floor=UNRESOLVED))
    search = Search(profile, law, clause, shapes, outcome.settled)
    if is_proved or clause.scope.brief:
        violation = search.briefly(outcome.aimed())
    else:
        violation = search.violation(chain(outcome.aimed(), draws_at_thresholds(profile, shapes)))
    if violation is None:
        return search.verdict()
    shrunk = Shrinker(profile, clause, shapes, search.judge, search.plan)(*violation)
    verdict = accusation(profile, clause, *shrunk, unshrunk=violation)
    if isinstance(clause, Pattern) and (cause := outweighed(profile, clause, shrunk[0], outcome.weak_masks)):
        verdict = replace(verdict, message=cause)
    return replace(verdict, searched=search.coverage.searched())


def _widest(verdicts: dict[str, Verdict]) -> Verdict:
    """Of clauses that all passed, the result shows the search that went furthest."""
    return max(verdicts.values(), key=lambda each: each.searched.get("cases", 0))


def _joint_proof(clauses: list[Clause], verdicts: dict[str, Verdict]) -> Proof | None:
    """Every pattern must be proved. Any other clause was only searched, which leaves the proof bounded."""
    patterns = [clause for clause in clauses if isinstance(clause, Pattern)]
    proofs = [proof for clause in patterns if (proof := verdicts[clause.name].proof)]
    if not proofs or len(proofs) < len(patterns):
        return None
    searched = [clause for clause in clauses if not isinstance(clause, Pattern)]
    bounded = [proof for proof in proofs if not proof.every_size] or proofs
    shapes = [sizes for sizes in bounded[0].shapes if all(sizes in proof.shapes for proof in bounded)]
    assumes = [assumption for proof in proofs for assumption in proof.assumes]
    assumes += [f"{clause.statement}, which is searched and not proved" for clause in searched]
    if len({clause.scope.axis for clause in patterns}) > 1:
        shapes = [sizes for proof in bounded for sizes in proof.shapes]
        assumes += ["each shape was proved for the one axis that was varied in it"] * (
            not bounded[0].every_size
        )
    every_size = bounded[0].every_size and not searched
    halves = [half for half in proofs[0].halves if all(half in proof.halves for proof in proofs)]
    joint = replace(
        proofs[0], shapes=shapes, assumes=list(dict.fromkeys(assumes)), every_size=every_size, halves=halves
    )
    return joint if shapes or every_size else None
