"""A check's results as JUnit XML, for GitHub, and as a page."""

import json
import re
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
from bs4 import BeautifulSoup
from markdown_it import MarkdownIt

from compnets.engine.results.result import Counterexample, Proof, Report, Result
from compnets.report.check_page import render_check_page
from compnets.report.checks import read_report
from compnets.report.github import annotations, markdown_summary
from compnets.report.junit import junit_xml
from compnets.report.sides import sides_of

MODEL = """\
import torch

class Peek(torch.nn.Module):
    def forward(self, x):
        return x + x.roll(-1, 1)

def Net():
    return torch.nn.Sequential(torch.nn.Linear(3, 3), Peek())
"""
CHECK = ("check", "net.py:Net", "--features", 3, "--max-len", 4, "--effort", 0.05, "--law", "causal")
HOSTILE = "<b>a|`b`, ]]> 100%\n::warning::\x1b [x](y)"
FOUND = Counterexample("causal", "f = g", 2, 1, "eval", "initial", "float32", 1.0, 0.0)
EVERY_KIND = Report(
    (
        Result("a", "causal", "passed", evidence="proved", proof=Proof([{"time": 2}], [], ["eval"], True)),
        Result("a", "live", "passed", evidence="searched"),
        Result("b", "causal", "falsified", counterexample=FOUND),
        Result("b", "live", "inconclusive", "too noisy"),
        Result("c", "causal", "falsified", counterexample=FOUND, expected_failure="an encoder"),
        Result("c", "live", "passed", expected_failure="frozen"),
        Result(HOSTILE, "causal", "error", HOSTILE),
    )
)


def test_a_real_failure_reaches_every_view(cli, monkeypatch):
    Path("project").mkdir()
    Path("step.md").write_text("earlier\n")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(Path.cwd()))
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(Path("step.md").resolve()))
    monkeypatch.chdir("project")
    Path("net.py").write_text(MODEL)
    run = cli(*CHECK, "--json", "r.json", "--junit", "r.xml", "--markdown", "r.md", "--github")
    assert run.status == 1
    stop, *_, resume, annotation = run.out.splitlines()
    assert resume == f"::{stop.removeprefix('::stop-commands::')}::"
    assert annotation.startswith("::error file=project/net.py,line=4,title=causal%3A falsified::FALSIFIED")
    case = ElementTree.parse("r.xml").find("*/testcase")
    assert (case.get("file"), case.get("line"), case[1].tag) == ("net.py", "4", "failure")
    (stored,) = json.loads(Path("r.json").read_bytes())["results"]
    assert json.loads(case.find("*/property").get("value")).items() >= stored.items()
    summary = Path("r.md").read_text(encoding="utf-8")
    assert (
        "❌ falsified" in summary
        and Path("../step.md").read_text(encoding="utf-8") == f"earlier\n\n{summary}"
    )
    assert cli("report", "r.json").out.strip() == "r.html"
    page = BeautifulSoup(Path("r.html").read_bytes(), "html.parser")
    left, right, _ = (float(cell["title"]) for cell in page.select("i.worst"))
    assert (left, right) == pytest.approx([stored["counterexample"][side] for side in ("left", "right")])


@pytest.mark.parametrize("flags", [("--json", "same", "--junit", "./same"), ("--markdown", ".")])
def test_bad_outputs_are_refused_before_the_check(cli, flags):
    run = cli(*CHECK, *flags)
    assert (run.status, run.out) == (2, "") and "net.py" not in run.err


def test_junit_is_red_exactly_where_the_gate_is():
    suite = ElementTree.fromstring(junit_xml(EVERY_KIND, Path.cwd()))[0]
    kinds = [case[1].tag for case in suite]
    assert kinds == ["system-out", "system-out", "failure", "failure", "skipped", "failure", "error"]
    assert [suite.get(key) for key in ("tests", "failures", "errors", "skipped")] == ["7", "3", "1", "1"]
    assert json.loads(suite[-1].find("*/property").get("value"))["subject"] == HOSTILE


def test_each_failure_is_one_annotation_of_one_line():
    commands = annotations(EVERY_KIND, Path.cwd(), Path.cwd())
    titles = [re.fullmatch(r"::error title=\w+%3A ([\w ]+)::[^\r\n]*", each)[1] for each in commands]
    assert titles == ["falsified", "inconclusive", "unexpected pass", "error"]
    assert "100%25%0A" in commands[-1]


def test_a_fault_in_a_library_is_laid_at_the_subjects_file():
    found = replace(FOUND, source=str(Path(".venv/site-packages/lib.py").resolve()), line=9)
    report = Report((Result("a,b.py:net", "causal", "falsified", counterexample=found),))
    assert annotations(report, Path.cwd(), Path.cwd())[0].startswith("::error file=a%2Cb.py,title=")


@pytest.mark.parametrize(
    "render",
    [
        lambda report: MarkdownIt().enable("table").render(markdown_summary(report)),
        lambda report: render_check_page("title", report),
    ],
    ids=["markdown", "page"],
)
def test_each_subject_stands_against_each_law_and_stays_text(render):
    page = BeautifulSoup(render(EVERY_KIND), "html.parser")
    rows = [
        [cell.text.strip(" \n✅❌❓☑️") for cell in row.find_all(["th", "td"])] for row in page.select("tr")
    ]
    assert rows[:4] == [
        ["Subject", "causal", "live"],
        ["a", "proved", "passed"],
        ["b", "falsified", "inconclusive"],
        ["c", "expected failure", "unexpected pass"],
    ]
    assert rows[4][0].split() == HOSTILE.split() and not page.select("b, a[href=y]")


def test_a_summary_stays_within_githubs_limit():
    report = Report((Result("a", "causal", "error", "x" * 100_000),) * 20)
    assert len(markdown_summary(report).encode()) < 2**20 and "left out" in markdown_summary(report)


def test_the_picture_frames_the_worst_element_of_a_window():
    picture = {"dims": [2, 1], "starts": [4, 7], "left": [[1, None], [2, 4]], "right": [[1, None], [0, 4]]}
    sides = sides_of(replace(FOUND, position=[0, 7, 5], picture=picture))
    assert (sides.caption, sides.row_labels) == ("output[0, 7:9, 4:6]", ["4", "5"])
    gaps = [[(cell.value, cell.is_worst) for cell in row] for row in sides.panels[2].rows]
    assert gaps == [[(0, False), (0, False)], [(2, True), (0, False)]]


def test_stored_results_read_back_whole():
    Path("r.json").write_text(json.dumps(EVERY_KIND.to_dict()))
    assert json.dumps(read_report(Path("r.json")).to_dict()) == json.dumps(EVERY_KIND.to_dict())


def test_the_first_releases_results_have_a_page(cli):
    assert (
        cli("report", Path(__file__).parents[1] / "fixtures/v1/results.json", "--out", "p.html").status == 0
    )
    assert "1.52281809" in Path("p.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{", "not JSON"),
        ('{"format": 99}', "upgrade"),
        ('{"format": 1}', "another kind of file"),
        ('{"format": 1, "results": [{"law": "causal"}]}', "damaged"),
        ('{"format": 1, "results": [{"subject": "a", "law": "b", "outcome": "fine"}]}', "damaged"),
    ],
)
def test_a_damaged_file_gets_no_page(cli, content, cause):
    Path("r.json").write_text(content)
    run = cli("report", "r.json")
    assert run.status == 2 and cause in run.err and not Path("r.html").exists()


def test_the_page_never_replaces_its_input(cli):
    Path("r.html").write_text(stored := json.dumps(EVERY_KIND.to_dict()))
    assert cli("report", "r.html").status == 2 and Path("r.html").read_text() == stored
