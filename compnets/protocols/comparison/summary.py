"""From the runs' scores to each effect, the verdict and its sentences."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from compnets._support.outcome import Outcome, worst
from compnets.protocols.ablation.effects import OUTCOMES, against_margin
from compnets.protocols.comparison.contrasts import Effect, component_contrasts, effect_of, pooled
from compnets.protocols.comparison.layouts import Layout
from compnets.protocols.comparison.runs import BlockArm, Runs, Unpaired, labels
from compnets.protocols.verdicts.findings import Findings, Plot
from compnets.protocols.verdicts.statistics import FEWEST_SEEDS, mean_interval, more_seeds, seeds_to_settle

POOLED = "pooled"
_NAMED = 8  # effects, or runs with a problem, in the message; the tables have all

Contrast = tuple[dict[str, Any], Mapping[str, float]]  # its labels, and its weights by arm


class _Judged(NamedTuple):
    labels: dict[str, Any]
    effect: Effect
    doubt: str | None
    verdict: str

    def row(self) -> dict[str, Any]:
        figures = self.effect.interval.columns("effect")
        how = {"method": self.effect.method, "seeds": self.effect.seeds}
        return {**self.labels, **figures, "verdict": self.verdict, **how}


def summarise(layout: Layout, runs: Runs, baseline: str | None, margin: float, sign: int) -> Findings:
    others = dict.fromkeys(group.arm for group in runs.scores if baseline and group.arm != baseline)
    gains = _judged([({"arm": arm}, {arm: 1, str(baseline): -1}) for arm in others], runs, margin, sign)
    parts = []
    if layout.components:
        parts = _judged(component_contrasts(layout.components, layout.removed), runs, margin, sign)
    decisive = [each for each in parts if each.labels["measure"] == "contribution"] or gains
    outcome = worst(OUTCOMES[each.verdict] for each in decisive)
    needed = _seeds_needed(decisive, outcome, margin, len(parts or gains))
    direction = "higher" if sign > 0 else "lower"
    sentences = [f"On {layout.metric} ({direction} is better), with a margin of {margin:g},"]
    shown = sorted(decisive, key=lambda each: len(decisive) > _NAMED and OUTCOMES[each.verdict] != outcome)
    sentences += [_sentence(each, baseline) for each in shown[:_NAMED]]
    if any(each.effect.method == "Welch" and each.effect.seeds for each in decisive):
        sentences.append("Where arms do not share their seeds, the interval is Welch's, for unpaired runs.")
    if needed:
        few = any(each.effect.seeds < 2 for each in decisive)
        sentences.append(f"Run at least {FEWEST_SEEDS} seeds of each arm." if few else more_seeds(needed))
    config = {"baseline": baseline, "margin": margin, "metric": layout.metric, "higher_is_better": sign > 0}
    return Findings(
        outcome,
        " ".join([*sentences, *_problems(runs), *layout.notes, *runs.notes]),
        [each.row() for each in gains],
        tables={
            "components": [each.row() for each in parts],
            **_score_tables(runs),
            "problems": runs.problems,
        },
        plots=_plots(margin, "block" if layout.block else None),
        extra={"seeds_needed": needed},
        experiment="comparison",
        config=config,
    )


def _judged(contrasts: Sequence[Contrast], runs: Runs, margin: float, sign: int) -> list[_Judged]:
    """Each contrast in each block, and over the blocks. All their intervals hold together at 95%."""
    blocks = list(dict.fromkeys(group.block for group in runs.scores))
    names = [*blocks, POOLED] if len(blocks) > 1 else blocks
    comparisons = len(contrasts) * len(names)
    found = []
    for label, weights in contrasts:
        effects = [
            effect_of(runs, {BlockArm(block, arm): w for arm, w in weights.items()}, sign, comparisons)
            for block in blocks
        ]
        for effect in effects:
            _name_missing(runs, effect)
        if len(blocks) > 1:
            effects.append(pooled(runs, effects, comparisons))
        for name, effect in zip(names, effects, strict=True):
            doubt = effect.doubt(runs, margin)
            verdict = "inconclusive" if doubt else against_margin(effect.interval, margin)
            found.append(_Judged(({"block": name} if name else {}) | label, effect, doubt, verdict))
    return found


def _name_missing(runs: Runs, effect: Effect) -> None:
    if effect.method != "paired":
        return
    named = {(row.get("block", ""), row["arm"], row["seed"]) for row in runs.problems}
    seeds = dict.fromkeys(seed for group in effect.weights for seed in runs.scores[group])
    for group in effect.weights:
        for seed in seeds:
            if (
                seed not in runs.scores[group]
                and (*group, seed) not in named
                and not isinstance(seed, Unpaired)
            ):
                runs.name(group, seed, "missing", "this seed is left out of the arm's paired comparisons")


def _seeds_needed(
    decisive: Sequence[_Judged], outcome: Outcome, margin: float, comparisons: int
) -> int | None:
    """How many would settle it, if only seeds are lacking."""
    unclear = [each for each in decisive if each.verdict == "inconclusive"]
    if outcome != "inconclusive" or any(each.doubt and each.effect.seeds > 1 for each in unclear):
        return None
    return max(
        seeds_to_settle(each.effect.interval, margin, each.effect.seeds, comparisons) for each in unclear
    )


def _sentence(judged: _Judged, baseline: str | None) -> str:
    label, (estimate, low, high) = judged.labels, judged.effect.interval
    what = f"{label['arm']} beats {baseline} by" if "arm" in label else f"{label['component']} contributes"
    size = f"{estimate:.3g}" if judged.effect.seeds else "an unknown amount"
    if judged.effect.seeds > 1:
        size += f" ({low:.3g} to {high:.3g})"
    if "block" in label:
        size += " over all the blocks" if label["block"] is POOLED else f" on {label['block']}"
    return f"{what} {size}, but {judged.doubt}." if judged.doubt else f"{what} {size}: {judged.verdict}."


def _problems(runs: Runs) -> list[str]:
    sentences = []
    for row in sorted(runs.problems, key=lambda row: row["problem"] == "repeated")[:_NAMED]:
        seed = "" if row["seed"] is None else f" with seed {row['seed']}"
        block = f" on {row['block']}" if "block" in row else ""
        sentences.append(f"{row['arm'] or 'A run'}{seed}{block}: {row['problem']} ({row['detail']}).")
    if len(runs.problems) > _NAMED:
        sentences.append(f"The table of problems names {len(runs.problems) - _NAMED} more runs.")
    if runs.lost:
        sentences.append("Run the lost ones again, or delete their rows if the arm was not the cause.")
    return sentences


def _score_tables(runs: Runs) -> dict[str, list[dict[str, Any]]]:
    arms, seeds = [], []
    for group, scores in runs.scores.items():
        seeds += [{**labels(group, seed), "score": score} for seed, score in scores.items()]
        if scores:
            names = {key: value for key, value in group._asdict().items() if value}
            arms.append(
                {**names, **mean_interval(sorted(scores.values())).columns("score"), "seeds": len(scores)}
            )
    return {"arms": arms, "seeds": seeds}


def _plots(margin: float, by: str | None) -> list[Plot]:
    guides = {"margin": margin, "no effect": 0.0}
    gains, parts = "Gain over the baseline", "Effects of the components"
    intervals = "with simultaneous 95% intervals"
    return [
        Plot(f"{gains}, {intervals}", "arm", "effect", by=by, guides=guides),
        Plot(
            f"{parts}, {intervals}",
            "component",
            "effect",
            by=by or "measure",
            tables=["components"],
            where={"measure": "contribution"} if by else {},
            guides=guides,
        ),
        Plot("Score of each arm, with 95% intervals", "arm", "score", by=by, tables=["arms"]),
    ]
