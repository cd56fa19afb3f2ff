"""Laws that are equations between tensors, built in or stated by a user."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from compnets._support.errors import CompnetsError, require_count
from compnets._support.references import caller_globals, reference_to
from compnets.engine.bench import MODES, Mode
from compnets.engine.clause import Clause, Example, Sides
from compnets.engine.coverage import CONSTANT, REASONS, responds
from compnets.engine.hunt import Hunt
from compnets.engine.judge import Judge
from compnets.engine.law import HOLDS_NOW, Evidence, Law, Search, Verdict
from compnets.engine.survey import Survey
from compnets.engine.weights import Weights
from compnets.engine.witness import accusation, saved_trial
from compnets.subjects.inputs import LENGTH_LIMIT


class EquationLaw(Law):
    @abstractmethod
    def _clauses(self, survey: Survey) -> list[Clause]:
        """The equations that must hold of this model. The first to fail decides."""

    def _search(self, survey: Survey, search: Search) -> Verdict:
        clauses, parts = self._clauses(survey), {}
        for clause in clauses:
            verdict = Hunt(survey, self.name, clause, search).run()
            parts[clause.name] = verdict.outcome
            if verdict.outcome != "passed":
                break
        return replace(verdict, parts=parts) if len(clauses) > 1 else verdict

    def _replay(self, survey: Survey, search: Search, evidence: Evidence) -> Verdict:
        clauses = self._clauses(survey)
        clause = next((each for each in clauses if each.name == evidence.details["part"]), clauses[0])
        trial, notes = saved_trial(survey.bench, evidence)
        trial = replace(trial, weights=Weights()) if clause.initial_only else trial
        finding = Judge(survey.bench, clause)(trial)
        if finding.status == "violated":
            return replace(accusation(survey, clause, trial, finding), notes=notes)
        if finding.status != "held":
            return Verdict("inconclusive", REASONS[finding.status], notes=notes)
        # Shrinking may have made the saved inputs alike, so constancy is judged on fresh ones.
        x, other = survey.bench.subject.inputs.draw(8, trial.example.length, trial.seed)
        if not responds(survey.bench, replace(trial, example=Example(x, other, 1))):
            return Verdict("inconclusive", CONSTANT, notes=notes)
        return Verdict("passed", HOLDS_NOW, notes=notes)


class _StatedLaw(EquationLaw):
    def __init__(self, clause: Clause) -> None:
        self.name = clause.name
        self._clause = clause
        self._namespace = caller_globals()

    def _clauses(self, survey: Survey) -> list[Clause]:
        return [self._clause]

    def _reference(self) -> str | None:
        return reference_to(self, self._namespace)


def checked_modes(modes: Iterable[Mode]) -> tuple[Mode, ...]:
    wanted = {modes} if isinstance(modes, str) else set(modes)
    if not wanted or not wanted <= set(MODES):
        raise CompnetsError(f"modes must be among {MODES}, not {modes!r}")
    return tuple(mode for mode in MODES if mode in wanted)


def law(
    equation: str,
    *,
    name: str | None = None,
    modes: Sequence[Mode] = MODES,
    min_len: int = 1,
    min_batch: int = 1,
    exact: bool = False,
) -> Callable[[Sides], Law]:
    """Make a law from a function `(model, example)` that returns the two sides of `equation`.

    `example.x` and `example.other` are inputs of one shape, and `example.cut` is a position inside them.
    The law gets the same search, noise measurement, shrinking and replay as the built-in ones.
    """
    if not isinstance(equation, str):
        raise CompnetsError('state the equation as text: @compnets.law("f(x) = ...")')
    ordered = checked_modes(modes)
    require_count("min_len", min_len, 1, LENGTH_LIMIT)
    require_count("min_batch", min_batch, 1, 8)

    def decorate(sides: Sides) -> Law:
        title = name or sides.__name__.strip("<>").replace("_", "-")
        return _StatedLaw(Clause(title, equation, sides, ordered, min_batch, min_len, exact=exact))

    return decorate
