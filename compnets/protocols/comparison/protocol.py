"""The ablation's verdicts, from a table of runs that are already finished."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, get_args

from compnets._support.errors import CompnetsError, unknown
from compnets._support.outcome import Outcome, worst
from compnets.protocols.ablation.design import BASELINE
from compnets.protocols.ablation.effects import OUTCOMES, require_margin
from compnets.protocols.comparison.columns import is_header, is_same
from compnets.protocols.comparison.contrasts import Effect, Weights, component_contrasts, effect_of
from compnets.protocols.comparison.layouts import Choices, Entries, entries_of
from compnets.protocols.comparison.runs import Repeats, Runs, runs_of
from compnets.protocols.comparison.sheet import Sheet, read_sheet, sheet_of
from compnets.protocols.verdicts.findings import Findings, Plot
from compnets.protocols.verdicts.statistics import FEWEST_SEEDS, mean_interval, more_seeds

_MOST_ARMS = 1000
_NAMED = 8  # arms, or runs with a problem, in the message; the tables have all
_SOUNDS_LIKE_A_COST = re.compile(r"loss|error|perplexity|(?<![a-z])(ppl|nll|r?mse|mae|wer|bp[bc])(?![a-z])")


def compare(
    runs: Iterable[Mapping[str, Any]] | str | os.PathLike[str],
    *,
    margin: float,
    baseline: str | None = None,
    metric: str | None = None,
    lower_is_better: bool = False,
    arm: str | Sequence[str] = (),
    seed: str | None = None,
    components: str | Sequence[str] = (),
    where: Mapping[str, Any] | None = None,
    repeats: Repeats | None = None,
    decimal: str | None = None,
) -> Findings:
    """Tests the claim that every arm beats the baseline by at least `margin`, on scores that you have.

    Args:
        runs: A dictionary a run, a pandas table, or the path of a CSV or JSON Lines file.
        margin: The smallest effect that matters, in the score's units.
        baseline: The arm that the others must beat. With `components` it defaults to the one without any.
        metric: The column of scores, where several could be.
        lower_is_better: As for a loss. A positive effect is always better than the baseline.
        arm: The column that names the arm, or several that do so together.
        seed: The column by which runs are paired.
        components: Columns that say whether a part was on. The claim is then that each contributes.
        where: Keeps the rows that have these values.
        repeats: Which score counts where an arm has several for one seed. Without it they are refused.
        decimal: The file's decimal mark, if it leaves that open.

    >>> scores = {"old": [0.70, 0.74, 0.72], "new": [0.81, 0.84, 0.82]}
    >>> runs = [{"arm": a, "seed": s, "score": x} for a in scores for s, x in enumerate(scores[a])]
    >>> findings = compare(runs, baseline="old", margin=0.05)
    >>> findings.outcome, round(findings.rows[0]["effect"], 3)
    ('passed', 0.103)
    """
    require_margin(margin)
    if repeats not in (None, *get_args(Repeats)):
        raise CompnetsError(f'repeats must be "first", "last" or "mean", not {repeats!r}')
    if decimal not in (None, ".", ","):
        raise CompnetsError(f'decimal must be "." or ",", not {decimal!r}')
    if baseline is None and not components:
        raise CompnetsError("name the arm that the others must beat with --baseline, or give --component")
    choices = Choices(
        None if baseline is None else str(baseline),
        metric,
        [arm] if isinstance(arm, str) else list(arm),
        seed,
        [components] if isinstance(components, str) else list(components),
        {name: str(value) for name, value in (where or {}).items()},
    )
    sheet = _sheet(runs, choices)
    sheet = sheet._replace(decimal=decimal or sheet.decimal)
    entries = entries_of(sheet, choices)
    scored = runs_of(sheet, entries, repeats)
    reference = _baseline(sheet, entries, scored, choices.baseline)
    return _findings(entries, scored, reference, margin, -1 if lower_is_better else 1)


def _sheet(runs: Any, choices: Choices) -> Sheet:
    if isinstance(runs, str | os.PathLike):
        return read_sheet(Path(runs), partial(is_header, choices.names()))
    if hasattr(runs, "columns") and hasattr(runs, "to_dict"):
        indexed = any(name is not None for name in runs.index.names)
        runs = (runs.reset_index() if indexed else runs).to_dict("records")
    if not isinstance(runs, Iterable):
        raise CompnetsError(f"runs must be a list of dictionaries or a path, not {type(runs).__name__}")
    return sheet_of(enumerate(runs, 1), Path("rows"))


def _baseline(sheet: Sheet, entries: Entries, runs: Runs, given: str | None) -> str | None:
    arms = list(runs.scores)
    if not 2 <= len(arms) <= _MOST_ARMS:
        found = f"there are {len(arms):,}" if len(arms) != 1 else f"there is only {arms[0]}"
        raise sheet.refusal(
            f"a comparison takes 2 to {_MOST_ARMS:,} arms, and {found}. --arm names their column"
        )
    if given in arms:
        return given
    if given and (alike := [arm for arm in arms if is_same(arm, given)]):
        return alike[0]
    if entries.by_components and given in (None, BASELINE, "none"):
        bare = (arm for arm, removed in entries.removed.items() if len(removed) == len(entries.components))
        return next(bare, None)
    raise sheet.refusal(str(unknown("baseline", str(given), arms[:40])))


def _findings(entries: Entries, runs: Runs, baseline: str | None, margin: float, sign: int) -> Findings:
    def measured(family: Sequence[Weights]) -> list[Effect]:
        signed = [{arm: sign * weight for arm, weight in weights.items()} for weights in family]
        effects = [effect_of(runs.scores, weights, len(family)) for weights in signed]
        for weights, effect in zip(family, effects, strict=True):
            _name_missing(runs, list(weights), effect)
        return effects

    others = [arm for arm in runs.scores if arm != baseline] if baseline else []
    effects = measured([{arm: 1.0, str(baseline): -1.0} for arm in others])
    rows = [{"arm": arm, **effect.columns(margin)} for arm, effect in zip(others, effects, strict=True)]
    decisive = {f"{arm} beats {baseline} by": effect for arm, effect in zip(others, effects, strict=True)}
    contrasts = _contrasts(entries)
    parts = measured([weights for _, _, weights in contrasts])
    by_component = [
        {"component": name, "measure": measure, **effect.columns(margin)}
        for (name, measure, _), effect in zip(contrasts, parts, strict=True)
    ]
    if entries.by_components:
        pairs = zip(contrasts, parts, strict=True)
        decisive = {f"{name} contributes": each for (name, what, _), each in pairs if what == "contribution"}
    family = len(parts if entries.by_components else effects)
    outcome, sentences, needed = _verdict(decisive, runs, margin, family)
    if sign > 0 and _SOUNDS_LIKE_A_COST.search(entries.metric.lower()):
        sentences.append(f"A higher {entries.metric} counts as better; if it is not, give --lower-is-better.")
    opening = f"On {entries.metric}, with a margin of {margin:g},"
    config = {"baseline": baseline, "margin": margin, "metric": entries.metric, "higher_is_better": sign > 0}
    return Findings(
        outcome,
        " ".join([opening, *sentences, *entries.notes, *runs.notes]),
        rows,
        tables={"components": by_component, **_score_tables(runs), "problems": runs.problems},
        plots=_plots(margin),
        extra={"seeds_needed": needed},
        experiment="comparison",
        config=config,
    )


def _contrasts(entries: Entries) -> list[tuple[str, str, Weights]]:
    """Columns that only looked like components give effects where they can, and never an error."""
    if entries.by_components:
        return component_contrasts(entries.components, entries.removed)
    try:
        return component_contrasts(entries.components, entries.removed) if entries.components[1:] else []
    except CompnetsError:
        return []


def _name_missing(runs: Runs, arms: Sequence[str], effect: Effect) -> None:
    if effect.paired is None:
        return
    named = {(row["arm"], row["seed"]) for row in runs.problems}
    seeds = dict.fromkeys(seed for arm in arms for seed in runs.scores[arm] if not isinstance(seed, tuple))
    for arm in arms:
        for seed in seeds:
            if seed not in runs.scores[arm] and (arm, seed) not in named:
                runs.name(arm, seed, "missing", "this seed is left out of the arm's paired comparisons")


def _verdict(
    decisive: Mapping[str, Effect], runs: Runs, margin: float, family: int
) -> tuple[Outcome, list[str], int | None]:
    verdicts = {what: effect.columns(margin)["verdict"] for what, effect in decisive.items()}
    outcome = worst(OUTCOMES[verdict] for verdict in verdicts.values())
    sentences = [_sentence(what, decisive[what], verdicts[what]) for what in list(decisive)[:_NAMED]]
    if any(effect.paired is None and effect.seeds for effect in decisive.values()):
        sentences.append("Where arms do not share their seeds, the interval is Welch's, for unpaired runs.")
    needed = None
    unclear = [decisive[what] for what, verdict in verdicts.items() if verdict == "inconclusive"]
    if outcome == "inconclusive" and all(effect.varies or effect.seeds < 2 for effect in unclear):
        needed = max(effect.seeds_needed(margin, family) for effect in unclear)
        few = min(effect.seeds for effect in unclear) < 2
        sentences.append(f"Run at least {FEWEST_SEEDS} seeds of each arm." if few else more_seeds(needed))
    sentences += [
        f"{row['arm'] or 'A run'}{'' if row['seed'] is None else ' with seed ' + str(row['seed'])}: "
        f"{row['problem']} ({row['detail']})."
        for row in runs.problems[:_NAMED]
    ]
    if len(runs.problems) > _NAMED:
        sentences.append(f"The table of problems names {len(runs.problems) - _NAMED} more runs.")
    if outcome == "passed" and runs.unreplaced_failures():
        outcome = "inconclusive"
        sentences.append(
            "The runs that finished may be the lucky ones, so this is no pass. Run the failed ones again, or "
            "delete their rows if the cause had nothing to do with the arm."
        )
    return outcome, sentences, needed


def _sentence(what: str, effect: Effect, verdict: str) -> str:
    estimate, low, high = effect.interval
    if not effect.seeds:
        return f"{what} an unknown amount, since an arm has no finished run."
    if effect.seeds < 2:
        return f"{what} {estimate:.3g}, but one seed cannot tell an effect from chance."
    if not effect.varies:
        return f"{what} {estimate:.3g}, but every seed has the same scores: do the seeds reach the training?"
    return f"{what} {estimate:.3g} ({low:.3g} to {high:.3g}): {verdict}."


def _score_tables(runs: Runs) -> dict[str, list[dict[str, Any]]]:
    arms = [
        {"arm": arm, **mean_interval(sorted(scores.values())).columns("score"), "seeds": len(scores)}
        for arm, scores in runs.scores.items()
        if scores
    ]
    seeds = [
        {"arm": arm, "seed": None if isinstance(seed, tuple) else seed, "score": score}
        for arm, scores in runs.scores.items()
        for seed, score in scores.items()
    ]
    return {"arms": arms, "seeds": seeds}


def _plots(margin: float) -> list[Plot]:
    guides = {"margin": margin, "no effect": 0.0}
    return [
        Plot("Gain over the baseline, with simultaneous 95% intervals", "arm", "effect", guides=guides),
        Plot(
            "Effects of the components, with simultaneous 95% intervals",
            "component",
            "effect",
            by="measure",
            tables=["components"],
            guides=guides,
        ),
        Plot("Score of each arm, with 95% intervals", "arm", "score", tables=["arms"]),
    ]
