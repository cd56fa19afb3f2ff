"""Cases for a law that looks for something to happen, where the others look for something to go wrong."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from compnets._support.errors import CompnetsError
from compnets.engine.counterexample.accusation import accusation
from compnets.engine.judge.cases import Trial
from compnets.engine.judge.clause import Clause, Existence, Scope
from compnets.engine.judge.judgement import Judgement
from compnets.engine.probe.profile import Profile
from compnets.engine.results.verdict import Verdict
from compnets.engine.sandbox.sandbox import Mode
from compnets.engine.search.plan import plan_for
from compnets.engine.search.shapes import Draw, Shapes
from compnets.subjects.domains import Tokens


class Trials:
    """The plan's cases, and a tally of those that the law has used."""

    def __init__(self, profile: Profile, clause: Clause) -> None:
        self._profile, self._clause = profile, clause
        self._shapes = Shapes(profile, clause.scope)
        if self._shapes.is_empty:
            raise CompnetsError("the model takes no input on which this law could be checked")
        self._plan = plan_for(self._shapes)
        self.modes = clause.scope.modes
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


def existence(
    profile: Profile, name: str, statement: str, find: Callable[[Trials], Verdict], modes: tuple[Mode, ...]
) -> Existence:
    """A clause about the model's own weights, which `find` settles with as many trials as it needs."""
    clause = Clause(name, statement, scope=Scope(modes=modes, strengths=()))
    return Existence(name, statement, lambda: find(Trials(profile, clause)), scope=clause.scope)
