"""The papers' claims, the results that are kept of them, and the docs that are written from those."""

import json
from types import SimpleNamespace

import pytest

from falsifiers import FALSIFIERS, paper_of, summary
from falsifiers._store import RESULTS, judged, provenance_of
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
        scales = ("smoke", "quick" if module.PROPERTIES == "cct" else "paper")
        owners = [module, *([FALSIFIERS[module.BUILDS_ON]] if hasattr(module, "BUILDS_ON") else [])]
        on_real_data = {"profiles", "headline"}
        runs = on_real_data.union(*(owner.runs(scale) for owner in owners for scale in scales))
        assert {name for each in module.CLAIMS for name in each.needs} <= runs


@pytest.mark.parametrize("name", FALSIFIERS)
def test_each_claim_of_a_paper_cites_it_and_no_two_read_alike(name):
    claims = FALSIFIERS[name].CLAIMS
    assert all(each.source for each in claims if each.kind == "paper")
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


def test_the_readmes_claims_use_no_term_of_the_papers(kept):
    table = summary.headline_table(kept).lower()
    assert not [
        term for term in ("type-a", "type a", "e1", "e2", "transport", "gt-full", "v3") if term in table
    ]
