"""Verdicts on claims, and the page and tables that show them."""

import csv
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from compnets.protocols import Claim, Findings, Interval, Plot, judge_claims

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


@pytest.mark.parametrize(("kind", "status"), [("paper", 0), ("guarantee", 1), ("control", 1)])
def test_the_sessions_status(monkeypatch, kind, status):
    import falsifiers.__main__ as session

    monkeypatch.setattr(session, "falsify", lambda *_, **__: RUNS["run"])
    monkeypatch.setattr(
        session,
        "FALSIFIERS",
        {"mine": SimpleNamespace(runs=lambda scale: RUNS, CLAIMS=[claim(0, kind=kind)])},
    )
    assert session.main(["--skip-properties", "--out", "out"]) == status


def test_each_claim_needs_runs_that_exist():
    from falsifiers import FALSIFIERS

    for module in FALSIFIERS.values():
        scales = ("smoke", "quick" if module.PROPERTIES == "cct" else "paper")
        owners = [module, *([FALSIFIERS[module.BUILDS_ON]] if hasattr(module, "BUILDS_ON") else [])]
        on_real_data = {"profiles", "headline"}
        runs = on_real_data.union(*(owner.runs(scale) for owner in owners for scale in scales))
        assert {name for each in module.CLAIMS for name in each.needs} <= runs


def test_the_page_stands_alone_and_text_stays_text(cli):
    nasty = "=SUM(1)<script>alert(1)</script>|$\\frac$"
    rows = [{"model": nasty, "length": n, "score": -0.1234567891, "low": -1, "high": None} for n in (1, 2)]
    plots = [
        Plot(nasty, "length", "score", by="model", log_x=True),
        Plot("points", "model", "score", guides={nasty: 0}),
    ]
    Findings(
        "falsified", nasty, rows, plots=plots, counterexamples=[{"word": [3, 1]}], config={nasty: nasty}
    )._write(Path("out/run"))
    judged(claim(0))
    assert cli("report", "out").status == 0
    page = Path("out/report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page
    assert all(part in page for part in ("not reproduced", "falsified", "[3, 1]"))
    assert [link[:10] for link in re.findall(r'(?:src|href)="([^#"][^"]*)', page)] == ["data:image"] * 2
    with Path("out/run/tables/rows.csv").open(newline="") as file:
        assert next(csv.DictReader(file)) == {
            "model": f"'{nasty}",
            "length": "1",
            "score": "-0.1234567891",
            "low": "-1",
            "high": "",
        }
    assert "&lt;/script>\\|" in Path("out/run/tables/rows.md").read_text()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "holds no results"),
        ("{", "not JSON"),
        ("[]", "not written by compnets"),
        ('{"format": 1}', "has no 'outcome'"),
        ('{"format": 7}', "upgrade compnets"),
    ],
)
def test_report_refuses_a_bad_folder(cli, content, cause):
    if content:
        Path("result.json").write_text(content)
    run = cli("report", ".")
    assert (run.status, cause in run.err) == (2, True)
