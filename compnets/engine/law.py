"""A law is a list of clauses. The engine searches, shrinks, locates and replays each of them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from typing import Any

from compnets._support.errors import CompnetsError
from compnets.engine.counterexample.accusation import accusation
from compnets.engine.counterexample.witness import saved_trial
from compnets.engine.judge.clause import Clause
from compnets.engine.judge.judge import Judge
from compnets.engine.probe.profile import Profile
from compnets.engine.results.result import Proof
from compnets.engine.results.verdict import HOLDS_NOW, Verdict, Witness
from compnets.engine.sandbox.options import Options
from compnets.engine.sandbox.sandbox import MODES, Mode
from compnets.engine.search.coverage import CONSTANT, REASONS, responds
from compnets.engine.search.plan import plan_for
from compnets.engine.search.search import search
from compnets.engine.search.shapes import Shapes
from compnets.subjects.roles import Hints

FRESH_CASES = 3  # on which a replayed model must respond to its input


class Law(ABC):
    """What must hold of a model. State one of your own with `compnets.law`, not by subclassing.

    >>> import compnets
    >>> isinstance(compnets.Causal(), compnets.Law), compnets.Causal().name
    (True, 'causal')
    """

    name: str
    _provable = False  # its clauses say what outputs read, so it can be checked without weights
    _simulates_device = False  # so the model is not moved to a real one

    @abstractmethod
    def _clauses(self, profile: Profile) -> list[Clause]:
        """What must hold of this model. The first to fail decides."""

    def _hints(self) -> Hints:
        return Hints()

    def _search(self, profile: Profile, options: Options) -> Verdict:
        clauses = self._clauses(profile)
        verdicts: list[Verdict] = []
        for clause in clauses:
            verdicts.append(search(profile, self.name, clause, options))
            if verdicts[-1].outcome != "passed":
                break
        parts = {clause.name: each.outcome for clause, each in zip(clauses, verdicts, strict=False)}
        return replace(
            verdicts[-1],
            parts=parts if len(clauses) > 1 else {},
            notes=tuple(dict.fromkeys(note for each in verdicts for note in each.notes)),
            proof=_joint_proof(clauses, verdicts) if verdicts[-1].outcome == "passed" else None,
        )

    def _replay(self, profile: Profile, options: Options, witness: Witness) -> Verdict:
        """Run a saved counterexample on the model as it is now."""
        clauses = self._clauses(profile)
        clause = next((each for each in clauses if each.name == witness.details["part"]), clauses[0])
        trial, notes = saved_trial(profile, clause, witness)
        judgement = Judge(profile, clause)(trial)
        if judgement.status == "violated":
            return replace(accusation(profile, clause, trial, judgement), notes=notes)
        if judgement.status != "held":
            return Verdict("inconclusive", judgement.message or REASONS[judgement.status], notes=notes)
        # Shrinking may have made the saved inputs alike, so constancy is judged on fresh ones.
        shapes = Shapes(profile, clause)
        draws = () if shapes.is_empty else plan_for(shapes, clause, options).varied(trial.mode, 0.0)
        fresh = (replace(trial, case=shapes.trial(draw).case) for draw in islice(draws, FRESH_CASES))
        if not any(responds(profile.sandbox, each) for each in fresh):
            return Verdict("inconclusive", CONSTANT, notes=notes)
        return Verdict("passed", HOLDS_NOW, notes=notes)

    def _options(self) -> dict[str, Any]:
        """The arguments that make this law again."""
        return {}

    @classmethod
    def _from_options(cls, options: dict[str, Any]) -> "Law":
        return cls(**options)

    def _reference(self) -> str | None:
        """The name by which another process finds this law."""
        return self.name


def _joint_proof(clauses: list[Clause], verdicts: list[Verdict]) -> Proof | None:
    """Every clause about what is read must be proved. The proof names the others, which were searched."""
    attempted = [each.proof for clause, each in zip(clauses, verdicts, strict=True) if clause.reads]
    proofs = [proof for proof in attempted if proof]
    if not proofs or len(proofs) < len(attempted):
        return None
    shapes = [sizes for sizes in proofs[0].shapes if all(sizes in proof.shapes for proof in proofs)]
    assumes = [assumption for proof in proofs for assumption in proof.assumes]
    assumes += [f"{c.equation}, which is searched and not proved" for c in clauses if not c.reads]
    if len(proofs) > 1 and len({clause.axis for clause in clauses if clause.reads}) > 1:
        shapes = [sizes for proof in proofs for sizes in proof.shapes]
        assumes.append("each shape was proved for the one axis that was varied in it")
    return Proof(shapes, list(dict.fromkeys(assumes)), proofs[0].modes) if shapes else None


def checked_modes(modes: Iterable[Mode]) -> tuple[Mode, ...]:
    wanted = {modes} if isinstance(modes, str) else set(modes)
    if not wanted or not wanted <= set(MODES):
        raise CompnetsError(f"modes must be among {MODES}, not {modes!r}")
    return tuple(mode for mode in MODES if mode in wanted)


def checked_name(what: str, name: object) -> str:
    if not isinstance(name, str) or not name:
        raise CompnetsError(f"{what} must be a name, not {name!r}")
    return name
