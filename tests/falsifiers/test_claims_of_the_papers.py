"""The papers' claims, the results that are kept of them, and the docs that are written from those."""

import json
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from compnets.protocols import judge_claims
from falsifiers import FALSIFIERS, paper_of, summary
from falsifiers._store import RESULTS, findings_of, judged, provenance_of
from tests.protocols.test_claims import RUNS, claim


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
    for module in FALSIFIERS.values():
        on_real_data = {"profiles", "cifar-10", "top-layers", "whole"}
        runs = on_real_data.union(module.runs("quick" if module.PROPERTIES == "cct" else "paper"))
        assert {name for each in module.CLAIMS for name in each.needs} <= runs


@pytest.mark.parametrize("name", FALSIFIERS)
def test_each_claim_of_a_paper_cites_it_and_no_two_read_alike(name):
    claims = FALSIFIERS[name].CLAIMS
    assert all(each.source for each in claims if each.kind == "paper")
    assert all(each.statement.endswith("?") == (each.kind == "question") for each in claims)
    assert len({each.statement for each in claims}) == len(claims)


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("claims")
    return {name: judged(name, folder) for name in FALSIFIERS}


def test_the_docs_are_written_from_the_kept_results(kept):
    """After a change to a claim, run `python -m falsifiers.summary`."""
    assert (summary.ROOT / "docs/verdicts.md").read_text(encoding="utf-8") == summary.verdicts_page(kept)
    assert summary.headline_table(kept) in (summary.ROOT / "README.md").read_text(encoding="utf-8")
    for name in filter(provenance_of, kept):
        stored = json.loads((RESULTS / name / "claims.json").read_bytes())
        assert [row["verdict"] for row in stored["claims"]] == [row["verdict"] for row in kept[name]]
        assert (stored["paper"], provenance_of(name)["format"]) == (paper_of(FALSIFIERS[name]), 1)


def breaks_the_rule(row):
    """From the intervals that the page prints, and not from the flags that the judge drew from them."""
    if row["verdict"] not in ("reproduced", "not reproduced"):
        return False
    lead, planted = row["lead"], row["planted"]
    competent = lead is not None and lead["low"] > 0
    detected = planted is not None and not planted["low"] <= row["no_effect"] <= planted["high"]
    return not (competent and row["audit_holds"] and (detected or row["verdict"] == "reproduced"))


@pytest.fixture(scope="module")
def differences(kept):
    return [
        row
        for name, rows in kept.items()
        for each, row in zip(FALSIFIERS[name].CLAIMS, rows, strict=True)
        if each.competence or each.positive_control
    ]


def test_no_kept_verdict_breaks_the_rule(differences):
    assert not [row["claim"] for row in differences if breaks_the_rule(row)]


@pytest.mark.parametrize("fault", [{"lead": {"low": -0.1}}, {"planted": None}, {"audit_holds": False}])
def test_a_refutation_that_lacks_a_condition_would_be_caught(differences, fault):
    sound = next(row for row in differences if row["competent"] and row["control_detected"])
    refuted = sound | {"verdict": "not reproduced", "audit_holds": True}
    assert not breaks_the_rule(refuted) and breaks_the_rule(refuted | fault)


def test_each_verdict_on_a_paper_has_all_its_conditions_and_none_that_differs(kept):
    six = ["model", "data", "start", "budget", "metric", "baselines"]
    rows = [row for each in kept.values() for row in each if row["kind"] == "paper"]
    rows = [row for row in rows if row["verdict"] != "not run"]  # what we ran is read from the findings
    assert all([each["what"] for each in row["conditions"]] == six for row in rows)
    judged = [row for row in rows if row["verdict"] in ("reproduced", "not reproduced")]
    assert judged and not [row for row in judged if any(each["same"] is False for each in row["conditions"])]


def test_a_shortened_run_of_a_paper_gets_no_verdict():
    runs = findings_of("loop-decoders")
    short = {name: replace(run, config=run.config | {"epochs": 8}) for name, run in runs.items()}
    rows = judge_claims(FALSIFIERS["loop-decoders"].CLAIMS, short, scale="quick", out="out").rows
    verdicts = {row["verdict"] for row in rows if row["kind"] == "paper"}
    assert verdicts - {"not run"} == {"not testable at this scale"}


def test_every_difference_is_checked_for_room(differences):
    assert all(row["has_room"] is not None for row in differences if row["verdict"] != "not run")


def test_the_readme_has_at_most_three_rows_a_paper(kept):
    papers = Counter(
        paper_of(FALSIFIERS[name]) for name, rows in kept.items() for row in rows if row["headline"]
    )
    assert len(papers) == 4 and max(papers.values()) <= 3


def test_the_readmes_claims_use_no_term_of_the_papers(kept):
    table = summary.headline_table(kept).lower()
    assert not [
        term for term in ("type-a", "type a", " e1", " e2", "transport", "gt-full", "v3") if term in table
    ]
