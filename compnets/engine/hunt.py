"""The search for a case that violates one equation."""

import random
from contextlib import suppress
from dataclasses import replace

import hypothesis
from hypothesis.errors import NoSuchExample

from compnets._support.errors import CompnetsError
from compnets.engine.bench import ModelRaised
from compnets.engine.clause import Clause, Trial
from compnets.engine.coverage import Coverage
from compnets.engine.judge import Finding, Judge
from compnets.engine.law import Search, Verdict
from compnets.engine.memory import Memory
from compnets.engine.plan import Draw, Plan
from compnets.engine.shrink import Shrinker
from compnets.engine.survey import Survey
from compnets.engine.weights import Weights
from compnets.engine.witness import accusation

_WARM_FIRST = 40  # cases that a stateful model also gets as a second call; later, one in six
_CRASHES = 25  # after this many, the model is too broken to go on


class Hunt:
    def __init__(self, survey: Survey, law: str, clause: Clause, search: Search) -> None:
        self._survey = survey
        self._clause = clause
        self._seed = search.seed
        self._judge = Judge(survey.bench, clause)
        self._plan = Plan(survey, clause, search.seed, search.effort)
        self._coverage = Coverage(survey.bench)
        self._memory = Memory(survey.bench.subject, law, clause.name)
        self._violation: tuple[Trial, Finding] | None = None
        self._crashes: list[ModelRaised] = []
        self._tried = 0
        self._stopped_by: Exception | None = None

    def run(self) -> Verdict:
        if not self._plan.lengths:
            lengths = self._survey.lengths
            return Verdict(
                "inconclusive",
                f"no case fits in lengths {lengths[0]} to {lengths[-1]}, so nothing was checked",
            )
        # Remembered draws come last, so that a seed gives the same counterexample with or without them.
        listed = self._plan.listed(lambda: self._judge.work_per_trial)
        if not any(map(self._ends_search, listed)) and not self._draw_at_random():
            self._recall()
        if self._stopped_by:
            raise self._stopped_by
        searched = self._coverage.searched()
        if self._violation:
            shrinker = Shrinker(self._survey, self._clause, self._judge, self._plan)
            return replace(
                accusation(self._survey, self._clause, *shrinker(*self._violation)), searched=searched
            )
        if self._crashes:
            raise self._crashes[0]
        if shortfall := self._coverage.shortfall(self._clause.modes):
            return Verdict("inconclusive", shortfall, searched=searched)
        blunt = "the model does not run in float64, so a fault as small as its rounding would be missed"
        return Verdict("passed", searched=searched, notes=(blunt,) if self._judge.float64_failed else ())

    def _draw_at_random(self) -> bool:
        strategy, count = self._plan.random()
        # Each setting is given, because Hypothesis changes its defaults when it sees a CI machine.
        settings = hypothesis.settings(
            max_examples=count,
            deadline=None,
            derandomize=False,
            database=None,
            phases=[hypothesis.Phase.generate],
            verbosity=hypothesis.Verbosity.quiet,
            print_blob=False,
            backend="hypothesis",
        )
        try:
            hypothesis.find(strategy, self._ends_search, settings=settings, random=random.Random(self._seed))
        except NoSuchExample:
            return False
        return True

    def _recall(self) -> None:
        for draw in self._memory.draws():
            cuts = self._clause.cuts(draw.length, self._survey.lengths)
            if (
                draw.cut in cuts
                and draw.mode in self._clause.modes
                and draw.batch <= self._survey.largest_batch
            ):
                self._ends_search(draw)

    def _ends_search(self, draw: Draw) -> bool:
        if not (self._violation or self._stopped_by):
            try:
                self._try(draw)
            except Exception as error:  # raised again outside Hypothesis, which would call it flaky
                self._stopped_by = error
        return bool(self._violation or self._stopped_by)

    def _try(self, draw: Draw, *, may_shorten: bool = True) -> None:
        trial = draw.trial(self._survey.bench.subject.inputs)
        # Weights may be moved, and features scaled, out of the range where a sound model is defined.
        fallbacks = (
            [replace(trial, weights=Weights(0.3, draw.seed, keep_signs=True))] if draw.strength else []
        )
        if draw.style == "skewed" and trial.example.x.is_floating_point():
            plain = replace(draw, style="plain").trial(self._survey.bench.subject.inputs).example
            fallbacks = [replace(each, example=plain) for each in (trial, *fallbacks)]
        attempts = [trial, *fallbacks]
        for attempt in attempts:
            try:
                finding = self._judge(attempt)
            except ModelRaised as crash:
                if attempt is attempts[-1]:
                    self._crashes.append(crash)
                    self._stopped_by = self._crashes[0] if len(self._crashes) >= _CRASHES else None
                continue
            if finding.status == "violated":
                self._violation = attempt, finding
                self._memory.add(draw)
            elif finding.status != "not finite":
                self._coverage.add(attempt, finding)
                self._try_second_call(attempt, draw)
                if finding.status == "unresolved" and may_shorten and not self._violation:
                    self._try_shorter(draw)
            elif attempt is not attempts[-1]:
                continue
            else:
                self._coverage.add(attempt, finding)
                self._check_initial_weights(attempt)
            return

    def _try_shorter(self, draw: Draw) -> None:
        """Chaos takes time to grow, so a shorter case may still be judged. The long one stays left out."""
        length = next(n for n in self._plan.lengths if n >= draw.length // 4)
        if length < draw.length:
            cuts = self._clause.cuts(length, self._survey.lengths)
            self._try(replace(draw, length=length, cut=cuts[len(cuts) // 2]), may_shorten=False)

    def _try_second_call(self, trial: Trial, draw: Draw) -> None:
        """A cache may be right when it is built and wrong when it is used, so try after an earlier call."""
        self._tried += 1
        if not self._survey.stateful or (self._tried > _WARM_FIRST and self._tried % 6):
            return
        length = trial.example.length
        earlier = (length, length // 2, 2 * length)[draw.seed % 3]
        warm = replace(trial, warm_up=self._survey.length_from(earlier))
        with suppress(CompnetsError):  # a memory may rightly refuse a batch of another size
            if (finding := self._judge(warm)).status == "violated":
                self._violation = warm, finding
                self._memory.add(draw)

    def _check_initial_weights(self, trial: Trial) -> None:
        """NaN that the perturbation did not cause is the model's own, and rules out a pass."""
        if trial.weights.strength:
            initial = replace(trial, weights=Weights())
            if (finding := self._judge(initial)).status == "not finite":
                self._coverage.add(initial, finding)
