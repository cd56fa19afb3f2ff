"""What a claim about a difference needs besides its measure: competent arms, a control, and an audit."""

import math
from collections.abc import Sequence

from compnets.protocols.verdicts.findings import Findings
from compnets.protocols.verdicts.statistics import Interval, paired_interval

_SIZE_FACTOR = 2  # a planted effect within this factor of the claimed one is "about" its size
_TRIVIAL_ARM = "constant guess"  # of an ablation


def incompetence(lead: Interval | None) -> str:
    """Why the arms are too weak for a verdict, or nothing."""
    if lead is None:
        return "no lead over a trivial baseline was measured"
    if lead.low > 0:
        return ""
    return f"the better arm does not clearly beat the trivial baseline (its lead is {_text(lead)})"


def blindness(planted: Interval | None, figure: float, margin: float, no_effect: float) -> str:
    """Why the run has not shown that it could see an effect of the claimed size, or nothing."""
    if planted is None:
        return "no positive control was measured"
    size = max(abs(figure - no_effect), margin)
    low, high = planted.low - no_effect, planted.high - no_effect
    if not (low > 0 or high < 0):
        return f"the positive control was not detected ({_text(planted)})"
    effect = planted.estimate - no_effect
    if effect * (figure - no_effect) < 0:
        return f"the positive control has the wrong sign ({_text(planted)})"
    if abs(effect) < size / _SIZE_FACTOR:
        return f"the positive control is much smaller than the claimed effect ({_text(planted)})"
    # A large control still counts if its interval is narrow enough to have shown the claimed size.
    if size and abs(effect) > size * _SIZE_FACTOR and (high - low) / 2 > size:
        return f"the positive control is too large and too noisy to vouch for this size ({_text(planted)})"
    return ""


def failed_audits(runs: Sequence[Findings]) -> list[str]:
    """What the runs' own audits found of all their arms."""
    found = []
    for run in runs:
        if run.outcome == "error":
            found.append(run.message)
        for check in run.tables.get("audit", ()):
            if check.get("ok") is False and check.get("component") is None:
                found.append(f"it is not true that {check.get('check')}")
    return found


def lead_in_ablations(runs: Sequence[Findings]) -> Interval | None:
    """The best arm's lead over an ablation's own trivial score; of several ablations, the least."""
    leads = []
    for run in runs:
        if run.experiment != "ablation":
            continue
        sign = 1 if run.config["higher_is_better"] else -1
        scores: dict[str, list[float]] = {}
        for row in run.tables.get("seeds", ()):
            scores.setdefault(row["arm"], []).append(sign * row["score"])
        if _TRIVIAL_ARM not in scores:
            return None
        trivial = scores.pop(_TRIVIAL_ARM)
        leads.append(paired_interval(max(scores.values(), key=sum), trivial))
    return min(leads, key=lambda lead: lead.low, default=None)


def _text(interval: Interval) -> str:
    if not math.isfinite(interval.high - interval.low):
        return f"{interval.estimate:.3g}, from too few seeds for an interval"
    return f"{interval.estimate:.3g}, from {interval.low:.3g} to {interval.high:.3g}"
