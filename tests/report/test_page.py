"""The page that `compnets report` writes."""

import csv
import re
import shutil
from pathlib import Path

import pytest

from compnets.protocols import Findings, Interval, Plot, judge_claims
from tests.protocols.test_claims import claim, judged


def page_of(cli, folder="out"):
    assert cli("report", folder).status == 0
    return Path(folder, "report.html").read_text(encoding="utf-8").split("</style>")[1]


def test_the_overview_comes_first_and_plots_measured_against_claimed(cli):
    halfway = claim(Interval(1.5, 1.25, 1.75), figure=2, no_effect=1, headline="In plain words")
    for name, claims in (("one", [halfway, claim(1, "minor")]), ("two", [claim(9, headline="Far off")])):
        judge_claims(claims, {"run": Findings("passed")}, scale="desk", out=f"out/{name}", paper="A paper")
    overview = page_of(cli).split("Claims of")[0]
    assert overview.count("<h3>A paper</h3>") == 1 and "a statement" not in overview
    first, second = re.findall(r"<svg.*?</svg>", overview, re.S)
    nothing, claimed, measured = (
        float(re.search(rf'{mark}="([\d.]+)%', first)[1])
        for mark in ('"nothing" x1', '"claimed" x1', "circle cx")
    )
    assert measured == pytest.approx((nothing + claimed) / 2, abs=0.1)
    assert "▶" in second and "<circle" not in second


def test_tables_have_plain_headings_no_empty_column_and_no_impossible_accuracy(cli):
    rows = [{"after_one_epoch": 1, "never_set": None, "accuracy": 0.19, "low": -0.17, "high": 0.55}]
    Findings("passed", "", rows)._write(Path("out/two-cell/cells"))
    page = page_of(cli)
    assert re.findall(r"<th[^>]*>([^<]*)</th>", page) == ["After one epoch", "Accuracy"]
    assert "two-cell/cells" in page and "(0 to 0.55)" in page


def test_a_planted_failure_is_not_shown_as_a_fault(cli):
    for run in ("run", "real"):
        Findings("falsified")._write(Path("out", run))
    judged(claim(1, kind="control"), claim(1, "twin"))
    page = page_of(cli)
    assert re.search(r">run</a> <span class=.badge off.>falsified, as planted", page)
    assert re.search(r">real</a> <span class=.badge bad.>falsified<", page)
    assert ">holds<" in page and "a statement (claim)" in page and "a statement (twin)" in page


def test_claims_stored_by_the_first_release_open(cli):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/v1/tracker", "old")
    assert "Claims of old" in page_of(cli, "old")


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
