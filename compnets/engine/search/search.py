"""The search for a counterexample to one clause."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from compnets._support.errors import CompnetsError
from compnets.engine.judge.cases import Trial
from compnets.engine.judge.clause import Clause
from compnets.engine.judge.judge import Judge
from compnets.engine.judge.judgement import Judgement, Violation
from compnets.engine.probe.profile import Profile
from compnets.engine.probe.reading import AWAKE
from compnets.engine.results.verdict import Verdict
from compnets.engine.sandbox.sandbox import ModelRaised
from compnets.engine.sandbox.weights import Weights
from compnets.engine.search.coverage import Coverage
from compnets.engine.search.memory import Memory
from compnets.engine.search.plan import plan_for
from compnets.engine.search.shapes import Draw, Shapes
from compnets.subjects.domains import Real
from compnets.subjects.structure import Padding

# A stateful model gets so many cases as a second call too, then one in so many.
WARM_FIRST, WARM_EVERY = 40, 6
MOST_CRASHES = 25  # after this many, the model is too broken to go on
CALMER = 4  # times shorter: a chaotic case is tried again at this length
BLUNT = "faults as small as the model's rounding, since it does not run in float64"


class Search:
    def __init__(
        self, profile: Profile, law: str, clause: Clause, shapes: Shapes, proved: Sequence[Draw] = ()
    ) -> None:
        """`proved` are shapes at which a proof has settled all that the clause says."""
        self._profile, self._clause, self._shapes = profile, clause, shapes
        self.judge, self.plan = Judge(profile, clause), plan_for(shapes, proved)
        self._tries_second_calls = clause.scope.second_calls and not proved  # a proof is of any call
        self.coverage = Coverage(profile, shapes)
        self._memory = Memory(profile.subject, law, clause.name)
        self._crashes: list[ModelRaised] = []
        self._tried = 0

    def violation(self, aimed: Iterable[Draw] = ()) -> Violation | None:
        # Remembered draws come last, so that a seed gives the same counterexample with or without them.
        return (
            self._planned(self.plan.core)
            or self._aim(aimed)
            or self._planned(self.plan.beyond_the_core(self.judge.work_per_trial))
            or self._remembered()
        )

    def briefly(self, aimed: Iterable[Draw]) -> Violation | None:
        """A proof sees neither NaN nor a constant output, so a few cases run, and more if need be."""
        self._tries_second_calls = False
        found = self._planned(self.plan.beside_a_proof()) or self._aim(aimed) or self._remembered()
        if found or not self.coverage.shortfall(self._clause.scope.modes):
            return found
        return self._planned(self.plan.core)

    def verdict(self) -> Verdict:
        """Once no violation was found."""
        if self._crashes:
            raise self._crashes[0]
        searched = self.coverage.searched()
        if shortfall := self.coverage.shortfall(self._clause.scope.modes):
            return Verdict("inconclusive", shortfall, searched=searched)
        return Verdict("passed", searched=searched, not_checked=(BLUNT,) * self.judge.float64_failed)

    def _planned(self, draws: Iterable[Draw]) -> Violation | None:
        for draw in draws:
            if len(self._crashes) >= MOST_CRASHES:
                break
            if violation := self._try(draw):
                self._memory.add(draw)
                return violation
        return None

    def _aim(self, aimed: Iterable[Draw]) -> Violation | None:
        """Aimed cases may overflow or crash a sound model, so they count towards no pass."""
        judge = Judge(self._profile, self._clause)
        for draw in aimed:
            trial = self._shapes.trial(draw)
            with suppress(CompnetsError):
                if (judgement := judge(trial)).status == "violated":
                    return trial, judgement
                if judgement.status == "not finite" and draw.planting and draw.planting.runs:
                    self._check_initial_weights(trial)  # any token is within the model's domain
        return None

    def _remembered(self) -> Violation | None:
        """An earlier run can show a fault, under the clause's own conditions. It can do nothing else."""
        judge = Judge(self._profile, self._clause)
        for draw in filter(self._shapes.allows, self._memory.draws()):
            for trial in self._attempts(draw):
                for warm_up in (0, self._warm_up(draw)) if self._shapes.stateful else (0,):
                    with suppress(CompnetsError):
                        judgement = judge(again := replace(trial, warm_up=warm_up))
                        if judgement.status == "violated":
                            return again, judgement
        return None

    def _attempts(self, draw: Draw) -> list[Trial]:
        """The draw's trial, then tamer ones: weights, features and sizes may leave a sound model's domain."""
        signature = self._profile.signature
        trial = self._shapes.trial(draw)
        attempts = [trial]
        if draw.strength:
            attempts.append(replace(trial, weights=replace(AWAKE, seed=trial.weights.seed)))
        has_further_axes = len(self._profile.sizes.keys() - {self._shapes.axis, self._shapes.batch_axis}) > 0
        is_skewed = draw.style == "skewed" and bool(signature.of_kind(Real))
        if draw.example is None and (is_skewed or has_further_axes or signature.of_kind(Padding)):
            style = "plain" if is_skewed else draw.style
            tame = self._shapes.trial(replace(draw, style=style, usual=True)).case
            attempts += [replace(each, case=tame) for each in attempts]
        return attempts

    def _try(self, draw: Draw, *, may_shorten: bool = True) -> Violation | None:
        trial = self._shapes.trial(draw)
        judgement = self._outcome(trial)
        if _left_the_domain(judgement):
            for trial in self._attempts(draw)[1:]:
                if not _left_the_domain(judgement := self._outcome(trial)):
                    break
        if isinstance(judgement, ModelRaised):
            self._crashes.append(judgement)
            return None
        if judgement.status == "violated":
            return trial, judgement
        self.coverage.add(trial, judgement)
        if judgement.status == "not finite":
            self._check_initial_weights(trial)
            return None
        if violation := self._try_second_call(trial, draw):
            return violation
        return self._try_shorter(draw) if judgement.status == "unresolved" and may_shorten else None

    def _outcome(self, trial: Trial) -> Judgement | ModelRaised:
        try:
            return self.judge(trial)
        except ModelRaised as crash:
            return crash

    def _try_shorter(self, draw: Draw) -> Violation | None:
        """Chaos takes time to grow, so a shorter case may still be judged. The long one stays left out."""
        if draw.example is not None or self._shapes.nearest(draw.length // CALMER) >= draw.length:
            return None
        length = self._shapes.nearest(draw.length // CALMER)
        cuts = self._shapes.cuts(length)
        return self._try(replace(draw, length=length, cut=cuts[len(cuts) // 2]), may_shorten=False)

    def _try_second_call(self, trial: Trial, draw: Draw) -> Violation | None:
        """A cache may be right when it is built and wrong when it is used, so try after an earlier call."""
        self._tried += 1
        is_due = self._tried <= WARM_FIRST or self._tried % WARM_EVERY == 0
        if not (self._tries_second_calls and is_due and self._shapes.stateful):
            return None
        warm = replace(trial, warm_up=self._warm_up(draw))
        with suppress(CompnetsError):  # a memory may rightly refuse a batch of another size
            if (judgement := self.judge(warm)).status == "violated":
                return warm, judgement
        return None

    def _warm_up(self, draw: Draw) -> int:
        """An earlier call as long, shorter or longer."""
        if not self._clause.scope.second_calls:
            return 0
        wanted = (draw.length, draw.length // 2, 2 * draw.length)[draw.seed % 3]
        axis = self._profile.main_axis
        return self._profile.resizer.nearest(axis, wanted) if axis else 1

    def _check_initial_weights(self, trial: Trial) -> None:
        """NaN that the perturbation did not cause is the model's own, and rules out a pass."""
        if trial.weights.strength:
            initial = replace(trial, weights=Weights())
            if (judgement := self.judge(initial)).status == "not finite":
                self.coverage.add(initial, judgement)


def _left_the_domain(outcome: Judgement | ModelRaised) -> bool:
    return isinstance(outcome, ModelRaised) or outcome.status == "not finite"
