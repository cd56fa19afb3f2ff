"""The ablation's verdicts, from a table of runs that are already finished."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from compnets._support.errors import CompnetsError, unknown
from compnets.protocols.ablation.design import BASELINE
from compnets.protocols.ablation.effects import require_margin
from compnets.protocols.comparison.columns import HIGHER_IS_BETTER, Choices, Repeats, plain
from compnets.protocols.comparison.layouts import Layout, layout_of, spelled_as
from compnets.protocols.comparison.runs import Runs, runs_of
from compnets.protocols.comparison.sheet import Sheet, read_sheet, sheet_of
from compnets.protocols.comparison.summary import summarise
from compnets.protocols.verdicts.findings import Findings

_MOST_ARMS = 1000
_MOST_BLOCKS = 1000


def compare(
    runs: Iterable[Mapping[str, Any]] | str | os.PathLike[str],
    *,
    margin: float,
    baseline: str | None = None,
    metric: str | None = None,
    higher_is_better: bool | None = None,
    lower_is_better: bool | None = None,
    arm: str | Sequence[str] = (),
    seed: str | None = None,
    block: str | None = None,
    components: str | Sequence[str] = (),
    where: Mapping[str, Any] | None = None,
    ignore: str | Sequence[str] = (),
    repeats: Repeats | None = None,
    same_scale: bool = False,
    decimal: str | None = None,
) -> Findings:
    """Tests the claim that every arm beats the baseline by at least `margin`, on scores that you have.

    Args:
        runs: A dictionary a run, a pandas table, or the path of a CSV or JSON Lines file.
        margin: The smallest effect that matters, in the score's units.
        baseline: The arm that the others must beat. With `components` it defaults to the one without any.
        metric: The column of scores, where several could be.
        higher_is_better: The metric's direction. Only `score` and accuracies may go without one.
        lower_is_better: The same, the other way round. A positive effect is always a gain.
        arm: The column that names the arm, or several that do so together.
        seed: The column by which runs are paired.
        block: The column that names the data set. Each is judged, and so is their mean.
        components: Columns that say whether a part was on. The claim is then that each contributes.
        where: Keeps the rows that have these values.
        ignore: Columns that are to play no part.
        repeats: Which score counts where a run has several. Without it they are refused.
        same_scale: That scores such as 0.7 and 65 are not a fraction and a percentage.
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
    if lower_is_better is not None:
        if higher_is_better == lower_is_better:
            raise CompnetsError("higher_is_better and lower_is_better contradict each other; give one")
        higher_is_better = not lower_is_better
    choices = Choices(
        baseline=None if baseline is None else str(baseline),
        metric=metric,
        higher_is_better=higher_is_better,
        arm=_listed(arm),
        seed=seed,
        block=block,
        components=_listed(components),
        where={name: str(value).strip() for name, value in (where or {}).items()},
        ignore=_listed(ignore),
        repeats=repeats,
        same_scale=same_scale,
    )
    sheet = _sheet(runs, choices)
    layout = layout_of(sheet._replace(decimal=decimal or sheet.decimal), choices)
    scored = runs_of(layout, choices)
    reference = _baseline(layout, scored, choices.baseline)
    if higher_is_better is None and not HIGHER_IS_BETTER.fullmatch(plain(layout.metric)):
        cures = [("--higher-is-better",), ("--lower-is-better",)]
        raise sheet.refusal(f"it is not known whether a higher {layout.metric} is better", cures=cures)
    if scored.in_percent and margin >= 1:
        cause = f"percentages are read as fractions, so a margin of {margin:g} is {margin:.0%}"
        raise sheet.refusal(cause, cures=[("--margin", f"{margin / 100:g}")])
    return summarise(layout, scored, reference, margin, -1 if higher_is_better is False else 1)


def _listed(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _sheet(runs: Any, choices: Choices) -> Sheet:
    if isinstance(runs, str | os.PathLike):
        return read_sheet(Path(runs), choices.is_header)
    if hasattr(runs, "columns") and hasattr(runs, "to_dict"):
        indexed = any(name is not None for name in runs.index.names)
        runs = (runs.reset_index() if indexed else runs).to_dict("records")
    if not isinstance(runs, Iterable):
        raise CompnetsError(f"runs must be a list of dictionaries or a path, not {type(runs).__name__}")
    return sheet_of(enumerate(runs, 1), Path("rows"))


def _baseline(layout: Layout, runs: Runs, given: str | None) -> str | None:
    sheet, arms = layout.sheet, list(dict.fromkeys(group.arm for group in runs.scores))
    if not 2 <= len(arms) <= _MOST_ARMS:
        found = f"there are {len(arms):,}" if len(arms) != 1 else f"there is only {arms[0]}"
        raise sheet.refusal(
            f"a comparison takes 2 to {_MOST_ARMS:,} arms, and {found}. --arm names their column"
        )
    if len({group.block for group in runs.scores}) > _MOST_BLOCKS:
        raise sheet.refusal(f"a comparison takes at most {_MOST_BLOCKS:,} blocks")
    if given and (spelled := spelled_as(given, arms)):
        return spelled
    if layout.components and given in (None, BASELINE, "none"):
        bare = (arm for arm, removed in layout.removed.items() if len(removed) == len(layout.components))
        return next(bare, None)
    raise sheet.refusal(str(unknown("baseline", str(given), arms[:40])))
