"""No output reads a later input."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from fractions import Fraction
from functools import cache, partial

import torch
from torch import Tensor

from compnets._support.errors import CompnetsError
from compnets.engine.clause import Clause, Example, Model
from compnets.engine.equation import EquationLaw
from compnets.engine.survey import Survey

Due = Callable[[int], int]  # how many outputs are fixed by the first n inputs

_REMEDY = "To say which inputs each output may read, give Subject(..., time_map=...)"


class Causal(EquationLaw):
    """Changing the inputs from some position on leaves the earlier outputs as they were, in both modes."""

    name = "causal"

    def _clauses(self, survey: Survey) -> list[Clause]:
        time_map = survey.bench.subject.time_map
        if time_map:
            outputs = survey.output_shape(survey.lengths[-1])[:1]
            if not outputs:
                survey.require_time_axis()
            return [_clause("causal", _declared(time_map, outputs[0]))]
        survey.require_time_axis()
        ends = survey.lengths[0], survey.lengths[-1]
        if all(survey.output_shape(n)[0] == n for n in ends):
            return [_clause("causal", None)]

        # Outputs can be counted from the start, at the model's rate, or by how many a prefix yields.
        rate, yields = _rate(survey), _yield_of_prefix(survey)

        def on_grid(n: int) -> int:
            return int(n * rate) if rate else yields(n) or 0

        def most(n: int) -> int:
            return max(on_grid(n), yields(n) or 0)

        def least(n: int) -> int:
            return on_grid(n) if (count := yields(n)) is None else min(on_grid(n), count)

        if rate < 1:  # the two disagree exactly when a strided layer lacks left padding
            hint = (
                "each output may read up to the end of its stride, and only inputs that it cannot "
                f"be made without. {_REMEDY}"
            )
            return [_clause("causal", most, hint)]
        clauses = [_clause("causal", least)]
        if any(least(n) != most(n) for n in ends):
            shift = f"{ends[1]} inputs give {survey.output_shape(ends[1])[0]} outputs"
            hint = f"{shift}, so this is a leak or not according to how the two line up. {_REMEDY}"
            clauses.append(_clause("alignment", most, hint, doubtful=True))
        return clauses


def _clause(name: str, due: Due | None, hint: str = "", *, doubtful: bool = False) -> Clause:
    equation = "f(x)[:, :cut] = f(x')[:, :cut] if x[:, :cut] = x'[:, :cut]"
    if due:
        equation = "f(x) = f(x') at the outputs due before cut, if x[:, :cut] = x'[:, :cut]"
    sides = partial(_sides, due or (lambda n: n))
    return Clause(
        name,
        equation,
        sides,
        least_length=2,
        uses_cut=True,
        hint=hint,
        doubtful=doubtful,
        inner=partial(_sides, lambda n: n),
    )


def _sides(due: Due, model: Model, example: Example) -> tuple[Tensor, Tensor]:
    cut = example.cut
    changed = torch.cat([example.x[:, :cut], example.other[:, cut:]], dim=1)
    before, after = model(example.x), model(changed)
    if before.shape != after.shape:
        raise CompnetsError(
            f"the output has the wrong shape: two inputs of shape {list(changed.shape)} gave "
            f"{list(before.shape)} and {list(after.shape)}, so outputs cannot be matched with input positions"
        )
    return before[:, : due(cut)], after[:, : due(cut)]


def _declared(time_map: Callable[[int], int], outputs: int) -> Due:
    last_reads = [int(time_map(j)) for j in range(outputs)]
    if last_reads != sorted(last_reads):
        raise CompnetsError("time_map must not decrease: a later output may read all that an earlier one may")
    return partial(bisect_left, last_reads)


def _rate(survey: Survey) -> Fraction:
    """Outputs per input: a whole number, or one over a stride. Zero if it is neither."""
    lengths = survey.lengths

    def outputs(n: int) -> int:
        return survey.output_shape(n)[0]

    span, grown = lengths[-1] - lengths[0], outputs(lengths[-1]) - outputs(lengths[0])
    if not span:
        return Fraction(outputs(lengths[0]), lengths[0])
    if grown % span == 0:
        return Fraction(grown // span)
    first = bisect_right(lengths, outputs(lengths[0]), key=outputs)
    second = bisect_right(lengths, outputs(lengths[first]), key=outputs)
    if second == len(lengths):
        return Fraction(0)
    gained = outputs(lengths[second]) - outputs(lengths[first])
    rate = Fraction(gained, lengths[second] - lengths[first])
    return rate if abs(span * rate - grown) < gained else Fraction(0)


def _yield_of_prefix(survey: Survey) -> Callable[[int], int | None]:
    """The output length for an input length, or None if the model refuses it.

    Lengths repeat with the rate, so one period is measured here: a trial must not run the survey,
    which would unload its weights.
    """
    lengths, rate = survey.lengths, _rate(survey)
    period = len(lengths) if not rate else min(len(lengths), rate.denominator)
    measured = [survey.output_shape(n)[0] for n in lengths[:period]]

    @cache
    def yields(n: int) -> int | None:
        if n not in lengths:
            return 0 if n < lengths[0] and lengths.step == 1 else None
        turns, phase = divmod(lengths.index(n), period)
        return measured[phase] + int(turns * period * lengths.step * rate)

    return yields
