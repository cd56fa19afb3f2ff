"""An input gives the same output each time."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from compnets.engine.law import (
    Case,
    Clause,
    Equation,
    Law,
    Model,
    Profile,
    Remarks,
    Scope,
    Tensors,
    Tolerance,
)
from compnets.engine.proof.thresholds import PAST, is_a_pure_function, thresholds
from compnets.engine.sandbox.sandbox import Sandbox
from compnets.engine.search.shapes import Shapes

MOST_SECONDS = 10.0  # estimated, for a call in between


class Deterministic(Law):
    """In eval mode, a second call repeats the first, with no reseeding and whatever ran in between.

    This finds dropout that ignores the mode, and state that outlives a call.

    >>> import compnets, torch
    >>> subject = compnets.Subject(lambda x: torch.nn.functional.dropout(x), compnets.features(4))
    >>> compnets.check(subject, [compnets.Deterministic()]).outcome
    'falsified'
    """

    name = "deterministic"
    _usual_modes = ("eval",)

    def _clauses(self, profile: Profile) -> list[Clause]:
        # Kernels on a card may sum in any order, which no trace shows.
        is_pure = profile.sandbox.device.type == "cpu" and all(
            is_a_pure_function(profile, mode) for mode in self._modes
        )
        clause = Equation(
            self.name,
            "f(x) = f(x) in a later call",
            partial(_sides, profile.sandbox),
            scope=Scope(modes=self._modes, brief=is_pure),
            remarks=Remarks(hint="the later call comes after one on x and one on another input"),
            tolerance=Tolerance(literal=True),
        )
        return [clause] if is_pure else [clause, *_across_regions(profile, clause)]


def _across_regions(profile: Profile, clause: Equation) -> Iterator[Equation]:
    """A call of another size may leave something behind, as a table that was rescaled for a long input."""
    shapes = Shapes(profile, clause.scope)
    lengths = [each.length + PAST for each in thresholds(profile, shapes) if each.fits and each.batch == 1]
    for length in dict.fromkeys(
        [*lengths, shapes.accepted[-1]] if shapes.axis and not shapes.is_given else ()
    ):
        length = min(length, profile.resizer.limit(str(shapes.axis)) or length)
        if shapes.seconds(1, length) > MOST_SECONDS * profile.options.effort:
            profile.leave_out(f"a call with a {shapes.axis} of {length:,} in between, which is too costly")
        elif not isinstance(profile.resizer.observe({str(shapes.axis): length}), Exception):
            yield replace(
                clause,
                name=f"after {shapes.axis} {length}",
                sides=partial(_sides, profile.sandbox, between=profile.sample({str(shapes.axis): length})),
                scope=replace(clause.scope, brief=True),
                remarks=Remarks(hint=f"the later call comes after one with a {shapes.axis} of {length}"),
            )


def _sides(
    sandbox: Sandbox, model: Model, case: Case, between: Tensors | None = None
) -> tuple[Tensors, Tensors]:
    def later(values: Tensors) -> Tensors:
        for earlier in [sandbox.prepare(between)] if between else [values, case.other]:
            sandbox.call({name: value.clone() for name, value in earlier.items()})
        return sandbox.call(values)

    return model(case.x), model(case.x, later)
