"""Verdicts on claims, and the rule for claims about a difference."""

import json
import math
from pathlib import Path

import pytest

from compnets.protocols import Claim, Findings, Interval, judge_claims

RUNS = {"run": Findings("passed")}


def claim(value, name="claim", **options):
    return Claim(
        name,
        "a statement",
        **{"needs": ["run"], "measure": lambda run: value, "figure": 1.0, "margin": 0.1} | options,
    )


def judged(*claims, runs=RUNS):
    return judge_claims(claims, runs, scale="smoke", out="out")


@pytest.mark.parametrize(
    ("value", "direction", "verdict"),
    [
        (Interval(1, 0.95, 5), "at least", "reproduced"),
        (Interval(1, 0.8, 1.2), "at least", "inconclusive"),
        (Interval(0.5, 0.2, 0.8), "at least", "not reproduced"),
        (Interval(0.5, 0.2, 0.8), "at most", "reproduced"),
        (1.2, "at most", "not reproduced"),
        (Interval(1, 0.95, 1.05), "about", "reproduced"),
        (Interval(1, 0.95, 1.2), "about", "inconclusive"),
        (2, "about", "not reproduced"),
        (None, "at least", "inconclusive"),
        (float("nan"), "at most", "inconclusive"),
    ],
)
def test_verdicts(value, direction, verdict):
    verdicts = judged(claim(value, direction=direction))
    assert (verdicts.rows[0]["verdict"], verdicts.rows[0]["scale"], verdicts.faults) == (verdict, "smoke", [])


def test_only_our_own_failures_fail_the_session():
    assert judged(claim(0, kind="guarantee")).faults
    assert judged(claim(None, kind="control")).faults
    assert judged(claim(1, measure=lambda run: run.rows[5])).faults
    assert judged(claim(1), runs={"run": Findings("error", "a crash")}).faults
    assert judged(claim(1, needs=["absent"])).faults == ["no claim was tested"]
    assert not judged(claim(0), claim(1, "other", kind="guarantee", needs=["absent"])).faults


def test_a_failed_control_or_a_diverged_cell_makes_a_claim_inconclusive():
    assert (
        judged(claim(1, controls=["control"]), claim(0, "control", kind="control")).rows[0]["verdict"]
        == "inconclusive"
    )
    diverged = Findings("inconclusive", cells=[{"status": "diverged"}])
    assert judged(claim(1), runs={"run": diverged}).rows[0]["verdict"] == "inconclusive"


NOT_TESTABLE = "not testable at this scale"
NOTHING, SEEN, UNSURE = Interval(0, -0.1, 0.1), Interval(1, 0.95, 1.05), Interval(0.9, 0.5, 1.3)


def difference(value, lead=SEEN, planted=SEEN, mismatches=(), **options):
    conditions = {"competence": lambda run: lead, "positive_control": lambda run: planted}
    (row,) = judged(claim(value, audit=lambda run: mismatches, **conditions | options)).rows
    return row


@pytest.mark.parametrize(
    ("value", "conditions", "verdict", "cause"),
    [
        (NOTHING, {}, "not reproduced", ""),
        (SEEN, {}, "reproduced", ""),
        (UNSURE, {}, "inconclusive", ""),
        (NOTHING, {"lead": NOTHING}, NOT_TESTABLE, "trivial baseline"),
        (SEEN, {"lead": NOTHING}, NOT_TESTABLE, "trivial baseline"),
        (NOTHING, {"lead": Interval(5, -math.inf, math.inf)}, NOT_TESTABLE, "too few seeds"),
        (NOTHING, {"lead": math.nan}, NOT_TESTABLE, "no lead"),
        (NOTHING, {"competence": None}, NOT_TESTABLE, "no lead"),
        (NOTHING, {"mismatches": ["other data"]}, NOT_TESTABLE, "other data"),
        (SEEN, {"mismatches": ["other data"]}, NOT_TESTABLE, "other data"),
        (NOTHING, {"planted": NOTHING}, NOT_TESTABLE, "not detected"),
        (NOTHING, {"positive_control": None}, NOT_TESTABLE, "no positive control"),
        (NOTHING, {"planted": Interval(-1, -1.1, -0.9)}, NOT_TESTABLE, "wrong sign"),
        (NOTHING, {"planted": Interval(0.2, 0.19, 0.21)}, NOT_TESTABLE, "much smaller"),
        (NOTHING, {"planted": Interval(50, 40, 60)}, NOT_TESTABLE, "too large and too noisy"),
        (NOTHING, {"planted": Interval(50, 49.9, 50.1)}, "not reproduced", ""),
        (SEEN, {"planted": NOTHING}, "reproduced", ""),
        # A ratio of 1 is no effect, so a control that measures 1 has detected nothing.
        (SEEN, {"figure": 2, "no_effect": 1}, NOT_TESTABLE, "not detected"),
        # To find that there is no effect, a run must have been able to see one.
        (NOTHING, {"figure": 0, "margin": 1, "direction": "at most"}, "reproduced", ""),
        (NOTHING, {"figure": 0, "margin": 1, "direction": "about", "planted": None}, NOT_TESTABLE, "control"),
    ],
)
def test_the_rule(value, conditions, verdict, cause):
    row = difference(value, **conditions)
    assert (row["verdict"], bool(row["note"])) == (verdict, bool(cause)) and cause in row["note"]


def test_the_conditions_are_stored_with_the_claims_that_need_them():
    judged(claim(1), claim(0, "gain", competence=lambda run: SEEN, positive_control=lambda run: NOTHING))
    stored = json.loads(Path("out/claims.json").read_text())["claims"]
    assert [(row["competent"], row["control_detected"]) for row in stored] == [(None, None), (True, False)]


def ablation(score, sign=1, ok=True):
    arms = {"full": score, "constant guess": 0.5}
    seeds = [
        {"arm": arm, "seed": seed, "score": value + 0.01 * (seed - 1) * (arm == "full")}
        for arm, value in arms.items()
        for seed in range(3)
    ]
    tables = {"seeds": seeds, "audit": [{"check": "arms see the same data", "component": None, "ok": ok}]}
    return {
        "run": Findings("passed", tables=tables, experiment="ablation", config={"higher_is_better": sign > 0})
    }


@pytest.mark.parametrize(
    ("runs", "options", "verdict"),
    [
        (ablation(0.9), {"positive_control": lambda run: SEEN}, "not reproduced"),
        (ablation(0.1, sign=-1), {"positive_control": lambda run: SEEN}, "not reproduced"),
        (ablation(0.5), {"positive_control": lambda run: SEEN}, NOT_TESTABLE),
        (ablation(0.9, sign=-1), {"positive_control": lambda run: SEEN}, NOT_TESTABLE),
        (ablation(0.9, ok=False), {"positive_control": lambda run: SEEN}, NOT_TESTABLE),
        (ablation(0.9), {}, NOT_TESTABLE),
        (ablation(0.9), {"difference": False}, "not reproduced"),
    ],
)
def test_an_ablation_brings_its_own_baseline_and_audit(runs, options, verdict):
    assert judged(claim(NOTHING, **options), runs=runs).rows[0]["verdict"] == verdict


def test_an_audit_that_returns_a_bare_truth_is_a_fault():
    assert "list of what failed" in judged(claim(1, audit=lambda run: False)).faults[0]


def test_only_a_papers_claim_is_called_reproduced():
    kinds = {"paper": 1, "question": 0, "guarantee": 1, "control": 0}
    verdicts = judged(*(claim(value, kind, kind=kind) for kind, value in kinds.items()))
    assert [row["shown"] for row in verdicts.rows] == ["reproduced", "no", "holds", "fails"]
    assert verdicts.faults == ["the control control fails: a statement"]
    for text in (str(verdicts), Path("out/tables/claims.md").read_text()):
        assert "holds" in text and "not reproduced" not in text
