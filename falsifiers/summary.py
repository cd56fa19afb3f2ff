"""`python -m falsifiers.summary [RESULTS...]` writes docs/verdicts.md, its plot, and the README's table.

It judges the findings that are kept in falsifiers/results, so nothing is run again. The finished runs in any
results folders that are given replace the kept ones first; where several hold one, the last counts.
"""

import argparse
import re
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from compnets import CompnetsError
from compnets.protocols import Findings
from falsifiers import FALSIFIERS, PAPERS, paper_of
from falsifiers._store import RESULTS, findings_of, judged, keep, provenance_of
from falsifiers.cct_ablation import FULL, UNMASKED

Claims = Mapping[str, Sequence[Mapping[str, Any]]]  # the judged rows of each experiment

ROOT = Path(__file__).parents[1]

_CLASSIFIERS = ("task", "rung", "model", "parameters", "rate", "accuracy", "shortcut")
# The tables that the claims do not already show: the run, its table, the columns, and what they are.
_TABLES: dict[str, list[tuple[str, str, tuple[str, ...], str]]] = {
    "cformer-tasks": [
        (
            "ladder",
            "rows",
            ("task", "rung", "model", "accuracy", "shortcut"),
            "The ladders, on validation data",
        ),
        *(
            (task, "rows", _CLASSIFIERS, f"The chosen rung and rates of {task}, on test data")
            for task in ("listops", "circulation", "pathfinder")
        ),
    ],
    "cformer-ablation": [("changes", "rows", _CLASSIFIERS, "The further arms")],
    "cct-leakage": [
        ("leakage", "rows", ("model", "teacher_forced", "from_prefix", "gap", "unigram"), "In nats a byte")
    ],
    "cct-ablation": [
        ("arms", "rows", ("arm", "parameters", "start", "score"), "Each arm's loss, in nats a byte"),
        ("arms", "baselines", ("baseline", "score"), "The trivial baselines"),
    ],
}
_INTRODUCTION = """\
# Verdicts

`python -m falsifiers.summary` writes this page from the findings in `falsifiers/results`, and
`compnets report falsifiers/results` shows all their tables and plots. Every run was on a CPU. Brackets are
95% intervals.

**A claim that is not reproduced has failed in our implementation, at this
[scale](falsifiers.md#the-papers-experiments), and nowhere else.** [Models](models.md) lists every departure
from the papers. A claim about a difference has a verdict only under [the rule](falsifiers.md#claims): *Lead*
is the better arm's over the strongest trivial baseline that we know, and *Control* is the planted effect as
the same run measured it. A run with fewer than five seeds has the first of them, as `--seeds` gives.
Questions, guarantees and controls are our own, and say nothing against a paper.
"""
_UNITS = "\nAccuracies are fractions, so 0.034 is 3.4 points. Brackets are 95% intervals over seeds.\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="*", type=Path)
    parser.add_argument("--commit", help="the commit that made those results; default: HEAD")
    parser.add_argument("--scale", default="desk", help="at which they were made; default: desk")
    args = parser.parse_args()
    try:
        for root in args.results:
            folders = [root / name for name in FALSIFIERS if any((root / name).glob("*/result.json"))]
            if not folders:
                raise CompnetsError(f"{root} holds no finished run")
            for folder in folders:
                keep(folder, args.commit or _head(), args.scale)
        claims = {name: judged(name, RESULTS) for name in FALSIFIERS}
    except CompnetsError as error:
        parser.error(str(error))
    (ROOT / "docs/verdicts.md").write_text(verdicts_page(claims), encoding="utf-8")
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    between_marks = r"(?s)(?<=<!-- verdicts -->\n).*?(?=<!-- end -->)"
    readme = re.sub(between_marks, lambda _: headline_table(claims), readme)
    (ROOT / "README.md").write_text(readme, encoding="utf-8")
    if arms := findings_of("cct-ablation").get("arms"):
        _plot(arms, ROOT / "docs/leakage.png")


def _head() -> str:
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.strip()


def headline_table(claims: Claims) -> str:
    rows = []
    for paper in PAPERS.values():
        own = [row for name in FALSIFIERS if paper_of(FALSIFIERS[name]) == paper for row in claims[name]]
        for index, row in enumerate(row for row in own if row["headline"]):
            claim = row["headline"] if row["kind"] == "paper" else f"*Our question.* {row['headline']}"
            measured = _measured(row, "measured")
            rows.append(["" if index else paper, claim, _text(row["figure"]), measured, row["shown"]])
    return _table(["Paper", "Claim", "Claimed", "Measured", "Verdict"], rows) + _UNITS


def verdicts_page(claims: Claims) -> str:
    parts = [_INTRODUCTION]
    for paper in [*PAPERS.values(), ""]:
        parts.append(f"## {paper or 'The harness itself'}\n")
        for name, module in FALSIFIERS.items():
            parts += _section(name, claims[name]) if paper_of(module) == paper else []
    return "\n".join(parts)


def _section(name: str, claims: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    made, runs = provenance_of(name), findings_of(name)
    yield f"### {name}\n"
    yield _origin(name, made)
    rows = [
        [
            row["statement"],
            row["source"] if row["kind"] == "paper" else f"our {row['kind']}",
            row["expected"],
            _measured(row, "measured"),
            _measured(row["lead"], "lead"),
            _measured(row["planted"], "effect"),
            f"**{row['shown']}**" + (f": {row['note']}" if row["note"] else ""),
        ]
        for row in claims
        if row["verdict"] != "not run" or row["kind"] in ("paper", "question")
    ]
    yield _table(["Claim", "Source", "Expected", "Measured", "Lead", "Control", "Verdict"], rows)
    for run, table, columns, caption in _TABLES.get(name, ()):
        if run not in runs:
            continue
        found = runs[run].rows if table == "rows" else runs[run].tables[table]
        yield f"{caption}:\n"
        headings = [column.replace("_", " ").capitalize() for column in columns]
        yield _table(headings, [[_cell(row, column) for column in columns] for row in found])


def _origin(name: str, made: Mapping[str, Any]) -> str:
    if not made:
        return f"It has no kept results. `python -m falsifiers {name} --scale desk` makes them.\n"
    alike: dict[tuple[int, str], list[str]] = {}
    for run, origin in sorted(made["runs"].items()):
        alike.setdefault((origin["seeds"], origin["commit"]), []).append(f"`{run}`")
    listed = "; ".join(
        f"{', '.join(runs)} with {seeds} seed{'s' * (seeds > 1)}, at commit {commit}"
        for (seeds, commit), runs in alike.items()
    )
    minutes = sum(origin["minutes"] for origin in made["runs"].values())
    command = f"python -m falsifiers {name} --scale {made['scale']}"
    return f"From `{command}`: {listed}. The cells took {minutes:.1f} minutes by the clock.\n"


def _cell(row: Mapping[str, Any], column: str) -> str:
    """An interval follows its estimate."""
    following = dict(zip(row, list(row)[1:], strict=False))
    return _measured(row, column) if following.get(column) == "low" else _text(row[column])


def _measured(row: Mapping[str, Any] | None, column: str) -> str:
    if row is None:
        return ""
    if row["low"] is None or _text(row["low"]) == _text(row["high"]):
        return _text(row[column])
    return f"{_text(row[column])} [{_text(row['low'])}, {_text(row['high'])}]"


def _text(value: object) -> str:
    if value is None:
        return ""
    if not isinstance(value, int | float):
        return str(value)
    if abs(value) >= 1000:
        return f"{value:,.0f}"
    return f"{value:.4g}" if abs(value) >= 1 else f"{value:.3g}"


def _table(headings: list[str], rows: list[list[str]]) -> str:
    """In Markdown, without the columns that are empty."""
    kept = [index for index in range(len(headings)) if any(row[index] for row in rows)]
    lines = (headings, ["---"] * len(headings), *rows)
    return "".join(f"| {' | '.join(line[index] for index in kept)} |\n" for line in lines)


def _plot(arms: Findings, file: Path) -> None:
    """Only the unmasked arm is scored from prefixes: `cct-leakage` shows that the causal one's agree."""
    figure = Figure(figsize=(6.4, 2.1), layout="constrained")
    axes = figure.subplots()
    for column, label, shift in (
        ("score", "scored with the whole text in view", -0.12),
        ("from_prefix", "scored from earlier text alone", 0.12),
    ):
        rows = [row for row in arms.tables["seeds"] if row["arm"] in (FULL, UNMASKED) and row[column]]
        heights = [(row["arm"] == UNMASKED) + shift for row in rows]
        axes.scatter([row[column] for row in rows], heights, label=label)
    unit = arms.config["unit"]
    axes.set(ylim=(1.5, -0.5), xlabel=f"loss on held-out text, in nats a {unit}; a point a seed")
    axes.set_yticks([0, 1], ["layer masked", "layer as described"])
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper right")
    figure.savefig(file, dpi=120, metadata={"Software": None})


if __name__ == "__main__":
    main()
