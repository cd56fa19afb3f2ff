"""Laws that ask for something to happen in some case, where the others ask that nothing goes wrong in any."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from compnets._support.errors import CompnetsError
from compnets.engine.counterexample.accusation import accusation
from compnets.engine.judge.cases import Trial
from compnets.engine.judge.clause import Clause
from compnets.engine.judge.judgement import Judgement
from compnets.engine.law import Law
from compnets.engine.probe.profile import Profile
from compnets.engine.results.verdict import HOLDS_NOW, Verdict, Witness
from compnets.engine.sandbox.options import Options
from compnets.engine.sandbox.sandbox import Mode
from compnets.engine.search.plan import plan_for
from compnets.engine.search.shapes import Draw, Shapes
from compnets.subjects.domains import Tokens


class ExistenceLaw(Law):
    """It fails on every input alike, so the smallest input shows it, and a replay is the search again."""

    equation: str

    def _clauses(self, profile: Profile) -> list[Clause]:
        return [Clause(self.name, self.equation, strengths=(), locatable=False)]

    def _replay(self, profile: Profile, options: Options, witness: Witness) -> Verdict:
        verdict = self._search(profile, options)
        return replace(verdict, message=HOLDS_NOW) if verdict.outcome == "passed" else verdict


class Trials:
    """The plan's cases for such a law, and a tally of those that it has used."""

    def __init__(self, profile: Profile, clause: Clause, options: Options) -> None:
        self._profile, self._clause = profile, clause
        self._shapes = Shapes(profile, clause)
        if self._shapes.is_empty:
            raise CompnetsError("the model takes no input on which this law could be checked")
        self._plan = plan_for(self._shapes, clause, options)
        self.used: list[tuple[int, int, Mode, str]] = []

    def varied(self, mode: Mode, strength: float = 0.0) -> Iterator[Trial]:
        return map(self._shapes.trial, self._plan.varied(mode, strength))

    def token_sweep(self, mode: Mode, seconds: float) -> Iterator[Trial]:
        """As many token ids as fit in so many estimated seconds."""
        for draw in self._plan.token_sweep([mode], seconds):
            yield self._shapes.trial(replace(draw, strength=0.0))
            seconds -= self._shapes.seconds(draw.batch, draw.length)
            if seconds < 0:
                return

    def count(self, trial: Trial) -> None:
        self.used.append((*self._shapes.measure(trial.case), trial.mode, trial.weights.kind))

    def searched(self) -> dict[str, object]:
        columns = [sorted(set(column)) for column in zip(*self.used, strict=True)]
        sizes = dict(zip(("batch_sizes", "lengths", "modes", "weights"), columns, strict=False))
        return {"cases": len(self.used), **sizes, **self._shapes.names()}

    def accusation(self, mode: Mode, judgement: Judgement) -> Verdict:
        shapes, signature = self._shapes, self._profile.signature
        if shapes.is_given:
            number, batch, length = shapes.examples[-1]
            trial = shapes.trial(Draw(batch, length, 1, mode, 0.0, 0, example=number))
        else:
            trial = shapes.trial(Draw(shapes.batches[0], shapes.lengths[0], 1, mode, 0.0, 0, usual=True))
            zeros = {
                leaf.name: torch.zeros_like(trial.case.x[leaf.name]) for leaf, _ in signature.of_kind(Tokens)
            }
            trial = replace(trial, case=replace(trial.case, x=trial.case.x | zeros))
        return accusation(self._profile, self._clause, trial, judgement)
