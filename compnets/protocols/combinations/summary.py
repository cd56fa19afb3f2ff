"""From the scores of the held-out model and its control to each pair's drop, the audit and the verdict."""

from collections.abc import Sequence
from typing import Any

from compnets._support.outcome import Outcome, worst
from compnets.protocols.runner.experiment import Results
from compnets.protocols.verdicts.audit import (
    Arms,
    Check,
    Result,
    check,
    remarks,
    replicates,
    same_steps,
    same_weights,
    unobserved,
)
from compnets.protocols.verdicts.findings import Findings, Plot
from compnets.protocols.verdicts.statistics import (
    FEWEST_SEEDS,
    Interval,
    at_least,
    mean_interval,
    more_seeds,
    seeds_to_settle,
)

HELD_OUT, CONTROL = "held out", "control"
_OUTCOMES: dict[str, Outcome] = {"generalises": "passed", "drops": "falsified"}


def summarise(pairs: Sequence[str], margin: float, sign: int, results: Results) -> Findings:
    seeds = sorted(results[HELD_OUT].keys() & results[CONTROL].keys())
    if not seeds:
        return Findings("inconclusive", "no seed finished in both arms.")
    cells = {arm: [results[arm][seed] for seed in seeds] for arm in (HELD_OUT, CONTROL)}
    checks = _audit(cells)
    matched = not any(row["ok"] is False for row in checks)
    rows: list[dict[str, Any]] = []
    arms, unclear = [], []
    for place, pair in enumerate(pairs):
        scores = {arm: [cell["scores"][place] for cell in each] for arm, each in cells.items()}
        scores["constant guess"] = [cell["constants"][place] for cell in cells[CONTROL]]
        if None in scores[CONTROL]:  # the audit says why
            rows.append({"pair": pair, "drop": None, "low": None, "high": None, "verdict": "inconclusive"})
            continue
        drop, lead = (
            mean_interval([sign * (a - b) for a, b in zip(scores[CONTROL], other, strict=True)], len(pairs))
            for other in (scores[HELD_OUT], scores["constant guess"])
        )
        verdict = _verdict(drop, lead, margin) if matched else "inconclusive"
        unclear += [each for each in (drop, lead) if at_least(each, margin) is None]
        scored = min(cell["scored_rows"][place] for cell in cells[CONTROL])
        rows.append({"pair": pair, **drop.columns("drop"), "verdict": verdict, "scored_rows": scored})
        arms += [{"pair": pair, "arm": a, **mean_interval(s).columns("score")} for a, s in scores.items()]
    outcome = worst(_OUTCOMES.get(row["verdict"], "inconclusive") for row in rows)
    sentences = [f"With a margin of {margin:g} over {len(seeds)} seeds,", *remarks(checks)]
    sentences += map(_sentence, rows)
    needed = None
    if outcome == "inconclusive" and matched and any(row["verdict"] == "inconclusive" for row in rows):
        counts = (seeds_to_settle(each, margin, len(seeds), len(pairs)) for each in unclear)
        needed = max(counts, default=FEWEST_SEEDS)
        sentences.append(more_seeds(needed))
    by_seed = [
        {"arm": arm, "seed": seed, "pair": pair, "score": score}
        for arm in cells
        for seed, cell in zip(seeds, cells[arm], strict=True)
        for pair, score in zip(pairs, cell["scores"], strict=True)
    ]
    title = "Drop from the control, with simultaneous 95% intervals"
    return Findings(
        outcome,
        " ".join(sentences),
        rows,
        tables={"arms": arms, "audit": checks, "seeds": by_seed},
        plots=[
            Plot(title, "pair", "drop", guides={"margin": margin, "no drop": 0.0}),
            Plot("Score on the held-out rows", "pair", "score", by="arm", tables=["arms"]),
        ],
        extra={"seeds_needed": needed},
    )


def _verdict(drop: Interval, lead: Interval, margin: float) -> str:
    """Two models that learned nothing do not differ, so a pass needs a control that is past guessing."""
    drops, learned = at_least(drop, margin), at_least(lead, margin)
    if drops:
        return "drops"
    if learned is False:
        return "not learned"
    return "generalises" if learned and drops is False else "inconclusive"


def _sentence(row: dict[str, Any]) -> str:
    opening = f"holding out {row['pair']}"
    if row["verdict"] == "not learned":
        return f"{opening} shows nothing, since the control is within the margin of a constant guess."
    if row["low"] is None:
        return f"{opening} has no interval."
    return f"{opening} costs {row['drop']:.3g} ({row['low']:.3g} to {row['high']:.3g}): {row['verdict']}."


def _audit(cells: Arms) -> list[Check]:
    def where(fault: Any, *arms: str) -> list[str]:
        return [arm for arm in arms or cells if any(map(fault, cells[arm]))]

    def is_unread(cell: Result) -> bool:
        return bool(cell.get("observed", {}).get("unread"))

    def met_a_pair(cell: Result) -> bool:
        return any(cell["training_rows_by_pair"]) or bool(cell.get("observed", {}).get("flagged"))

    def missed_a_pair(cell: Result) -> bool:
        seen = cell.get("observed")
        ignored_its_data = seen and seen["saw_every_batch"] and not (seen["flagged"] or seen["unread"])
        return not all(cell["training_rows_by_pair"]) or bool(ignored_its_data)

    unseen = [*unobserved(cells, "saw_every_batch"), *where(is_unread)]
    size = cells[HELD_OUT][0]["training_rows"]
    return [
        check("no held-out pair is trained on", where(met_a_pair, HELD_OUT), unseen),
        check("the control trains on every pair", where(missed_a_pair, CONTROL), unseen),
        check("no scored sequence is in a training set", where(lambda cell: cell["overlap"])),
        check("every pair is scored", where(lambda cell: not all(cell["scored_rows"]))),
        check("the training sets have one size", where(lambda cell: cell["training_rows"] != size)),
        same_weights(cells, HELD_OUT),
        same_steps(cells, HELD_OUT),
        *replicates(cells, HELD_OUT),
    ]
