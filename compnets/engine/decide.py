"""From a law's clauses to its verdict, by a proof, a search, or a saved counterexample."""

from dataclasses import replace
from itertools import islice

from compnets.engine.counterexample.accusation import accusation
from compnets.engine.counterexample.shrink import Shrinker
from compnets.engine.counterexample.witness import saved_trial
from compnets.engine.judge.clause import Clause, Existence, Pattern, Predicate
from compnets.engine.judge.judge import Judge
from compnets.engine.law import Law
from compnets.engine.probe.profile import Profile
from compnets.engine.proof.aim import aimed_draws
from compnets.engine.proof.proof import Attempt, Prover
from compnets.engine.proof.weightless import NEEDS_WEIGHTS, NOT_SEARCHED, Weightless
from compnets.engine.results.result import Proof
from compnets.engine.results.verdict import HOLDS_NOW, Verdict, Witness
from compnets.engine.search.coverage import CONSTANT, REASONS, responds
from compnets.engine.search.plan import plan_for
from compnets.engine.search.search import Search
from compnets.engine.search.shapes import Shapes

FRESH_CASES = 3  # on which a replayed model must respond to its input
NOT_CHECKED = "not checked"


def decide(law: Law, profile: Profile) -> Verdict:
    """The first clause that does not pass decides. A law that lists its parts goes on, to report each."""
    clauses = law._clauses(profile)
    verdicts: dict[str, Verdict] = {}
    for clause in clauses:
        verdict = _decide_clause(profile, law.name, clause)
        if clause.excused and verdict.outcome == "inconclusive" and not verdict.searched.get("cases"):
            profile.leave_out(clause.excused)
            continue
        verdicts[clause.name] = verdict
        if verdict.outcome != "passed" and not law._judges_every_part:
            break
    failed = [each for each in verdicts.values() if each.outcome != "passed"]
    # A falsified part outweighs an inconclusive one.
    decisive = min(failed, key=lambda each: each.outcome != "falsified") if failed else _widest(verdicts)
    parts = dict.fromkeys(law._parts, NOT_CHECKED) | {name: each.outcome for name, each in verdicts.items()}
    return replace(
        decisive,
        parts=parts if len(clauses) > 1 or law._parts else {},
        notes=tuple(dict.fromkeys(note for each in verdicts.values() for note in each.notes)),
        proof=None if failed else _joint_proof(clauses, verdicts),
    )


def replay(law: Law, profile: Profile, witness: Witness) -> Verdict:
    """Run a saved counterexample on the model as it is now."""
    clauses = law._clauses(profile)
    clause = next((each for each in clauses if each.name == witness.details["part"]), clauses[0])
    if isinstance(clause, Existence) or "mode" not in witness.details:  # the file holds no case to run
        verdict = decide(law, profile)
        return replace(verdict, message=HOLDS_NOW) if verdict.outcome == "passed" else verdict
    trial, notes = saved_trial(profile, clause, witness)
    judgement = Judge(profile, clause)(trial)
    if judgement.status == "violated":
        return replace(accusation(profile, clause, trial, judgement), notes=notes)
    if judgement.status != "held":
        return Verdict("inconclusive", judgement.message or REASONS[judgement.status], notes=notes)
    # Shrinking may have made the saved inputs alike, so constancy is judged on fresh ones.
    shapes = Shapes(profile, clause.scope)
    draws = () if shapes.is_empty else plan_for(shapes).varied(trial.mode, 0.0)
    fresh = (replace(trial, case=shapes.trial(draw).case) for draw in islice(draws, FRESH_CASES))
    if not any(responds(profile.sandbox, each) for each in fresh):
        return Verdict("inconclusive", CONSTANT, notes=notes)
    return Verdict("passed", HOLDS_NOW, notes=notes)


def _decide_clause(profile: Profile, law: str, clause: Clause) -> Verdict:
    if isinstance(clause, Existence | Predicate) and clause.find:
        return clause.find()
    shapes = Shapes(profile, clause.scope)
    if shapes.is_empty:
        sizes = f"{shapes.axis or 'length'} {shapes.accepted[0]} to {shapes.accepted[-1]}"
        return Verdict(
            "inconclusive", f"no case fits in {sizes} and the batches at hand, so nothing was checked"
        )
    if isinstance(clause, Pattern):
        verdict = _prove_and_search(profile, law, clause, shapes)
    elif isinstance(profile.sandbox, Weightless):
        return Verdict("inconclusive", f"{clause.statement}: {NEEDS_WEIGHTS}")
    else:
        verdict = _search(profile, law, clause, shapes, Attempt())
    if verdict.outcome == "passed" and (reason := clause.vacuous()):
        return replace(verdict, outcome="inconclusive", message=reason)
    return verdict


def _prove_and_search(profile: Profile, law: str, clause: Pattern, shapes: Shapes) -> Verdict:
    prover = Prover(profile, clause, shapes)
    attempt = prover.run()
    if isinstance(profile.sandbox, Weightless):
        if attempt.proof:
            return Verdict("passed", notes=(NOT_SEARCHED,), proof=attempt.proof)
        return Verdict("inconclusive", prover.explanation())
    verdict = _search(profile, law, clause, shapes, attempt)
    if verdict.outcome != "passed":
        return verdict
    if attempt.proof:
        return replace(verdict, proof=attempt.proof)
    return replace(verdict, notes=(*verdict.notes, prover.explanation()))


def _search(profile: Profile, law: str, clause: Clause, shapes: Shapes, attempt: Attempt) -> Verdict:
    is_whole = (
        isinstance(clause, Pattern)
        and not clause.beyond_reads
        and all(leaf.domain.free for leaf in profile.signature.leaves.values())
    )
    search = Search(profile, law, clause, shapes, attempt.proved if attempt.proof and is_whole else ())
    violation = search.violation(aimed_draws(attempt, shapes))
    if violation is None:
        return search.verdict()
    shrunk = Shrinker(profile, clause, shapes, search.judge, search.plan)(*violation)
    verdict = accusation(profile, clause, *shrunk, unshrunk=violation)
    return replace(verdict, searched=search.coverage.searched())


def _widest(verdicts: dict[str, Verdict]) -> Verdict:
    """Of clauses that all passed, the result shows the search that went furthest."""
    return max(verdicts.values(), key=lambda each: each.searched.get("cases", 0))


def _joint_proof(clauses: list[Clause], verdicts: dict[str, Verdict]) -> Proof | None:
    """Every pattern must be proved. The proof names the other clauses, which were searched."""
    patterns = [clause for clause in clauses if isinstance(clause, Pattern)]
    proofs = [proof for clause in patterns if (proof := verdicts[clause.name].proof)]
    if not proofs or len(proofs) < len(patterns):
        return None
    shapes = [sizes for sizes in proofs[0].shapes if all(sizes in proof.shapes for proof in proofs)]
    assumes = [assumption for proof in proofs for assumption in proof.assumes]
    assumes += [f"{c.statement}, which is searched and not proved" for c in clauses if c not in patterns]
    if len(proofs) > 1 and len({clause.scope.axis for clause in patterns}) > 1:
        shapes = [sizes for proof in proofs for sizes in proof.shapes]
        assumes.append("each shape was proved for the one axis that was varied in it")
    return Proof(shapes, list(dict.fromkeys(assumes)), proofs[0].modes) if shapes else None
