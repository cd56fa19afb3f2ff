"""`python -m falsifiers.summary [RESULTS...]` writes docs/verdicts.md and the README's table.

It judges the findings that are kept in falsifiers/results, so nothing is run again. The finished runs in any
results folders that are given replace the kept ones first; where several hold one, the last counts.
"""

import argparse
import re
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from compnets import CompnetsError
from compnets.protocols.verdicts.conditions import by_conditions, condition_rows
from falsifiers import FALSIFIERS, PAPERS, paper_of
from falsifiers._store import RESULTS, findings_of, judged, keep, provenance_of

Claims = Mapping[str, Sequence[Mapping[str, Any]]]  # the judged rows of each experiment

ROOT = Path(__file__).parents[1]

_INTRODUCTION = """\
# Verdicts

This page has every claim that we test, with the conditions under which it ran. `python -m falsifiers.summary`
writes it from the findings in `falsifiers/results`, and `compnets report falsifiers/results` shows all their
tables and plots.

- A paper's claim is **reproduced** or **not reproduced** only if our model, data, start, budget, metric and
  baselines are the paper's. Where a paper is silent or withholds a part, the conditions say what we chose,
  and the verdict is about that choice.
- A claim is **not testable** if a condition differs or one of [the checks](falsifiers.md#claims) fails. The
  row says which.
- Our own questions are answered **yes** or **no**. They say nothing against a paper.
- Brackets are 95% intervals over seeds. *Lead* is the better arm's lead over the strongest trivial baseline
  that we know. *Control* is a planted effect, as the same run measured it.
"""
_UNITS = "\nAccuracies are fractions, so 0.5 is 50 points. Brackets are 95% intervals over seeds.\n"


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
            rows.append(["" if index else paper, claim, _text(row["figure"]), measured, _in_brief(row)])
    return _table(["Paper", "Claim", "Figure", "Measured", "Verdict"], rows) + _UNITS


def _in_brief(row: Mapping[str, Any]) -> str:
    if row["oracle_wins"] is False:
        return "not testable: the paper's metric scores wrong answers better than the right one"
    return str(row["shown"])


def verdicts_page(claims: Claims) -> str:
    parts = [_INTRODUCTION]
    for paper in [*PAPERS.values(), ""]:
        parts.append(f"## {paper or 'The harness itself'}\n")
        for name, module in FALSIFIERS.items():
            parts += _section(name, claims[name]) if paper_of(module) == paper else []
    return "\n".join(parts)


def _section(name: str, claims: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    shown = [row for row in claims if row["verdict"] != "not run" or row["kind"] in ("paper", "question")]
    setups = by_conditions(shown)
    numbers = {row["claim"]: str(number) for number, rows in enumerate(setups, 1) for row in rows}
    yield f"### {name}\n"
    yield _origin(name, provenance_of(name))
    rows = [
        [
            row["statement"],
            row["source"] if row["kind"] == "paper" else f"our {row['kind']}",
            numbers.get(row["claim"], "") * (len(setups) > 1),
            row["expected"],
            _measured(row, "measured"),
            _measured(row["lead"], "lead"),
            _measured(row["planted"], "effect"),
            f"**{row['shown']}**" + (f": {row['note']}" if row["note"] else ""),
        ]
        for row in shown
    ]
    yield _table(
        ["Claim", "Source", "Conditions", "Expected", "Measured", "Lead", "Control", "Verdict"], rows
    )
    for caption, make in getattr(FALSIFIERS[name], "TABLES", {}).items():
        if found := make(findings_of(name)):
            yield f"{caption}:\n"
            yield _data_table(found)
    if setups:
        yield "The conditions:\n"
        yield _data_table(_conditions([rows[0]["conditions"] for rows in setups]))


def _conditions(setups: Sequence[Sequence[Mapping[str, Any]]]) -> list[Mapping[str, Any]]:
    """Each distinct condition once, with the numbers of the lists that have it."""
    found: dict[tuple[str, ...], list[str]] = {}
    for number, conditions in enumerate(setups, 1):
        for row in condition_rows(conditions):
            found.setdefault(tuple(row.values()), []).append(str(number))
    order, rows, said = [each["what"] for each in setups[0]], [], set()
    for (what, paper, ours, same), numbers in sorted(found.items(), key=lambda item: order.index(item[0][0])):
        rows.append(
            {
                "condition": what,
                "in": ("all" if len(numbers) == len(setups) else ", ".join(numbers)) * (len(setups) > 1),
                "the paper": "As above." if (what, paper) in said else paper,
                "ours": ours,
                "same": same,
            }
        )
        said = {(what, paper)}
    return list(rows)


def _origin(name: str, made: Mapping[str, Any]) -> str:
    if not made:
        return f"It has no kept results. `python -m falsifiers {name} --scale desk` makes them.\n"
    cards = {run: origin["environment"]["device"] for run, origin in made["runs"].items()}
    on_cards = [
        f"`{run}` ran on an {card}" for run, card in sorted(cards.items()) if not card.startswith("cpu")
    ]
    where = f"{', '.join(on_cards)}, and the rest on a CPU" if on_cards else "It ran on a CPU"
    return f"`python -m falsifiers {name} --scale {made['scale']}` repeats it. {where}.\n"


def _data_table(rows: Sequence[Mapping[str, Any]]) -> str:
    columns = [column for column in rows[0] if column not in ("low", "high")]
    headings = [column[:1].upper() + column[1:].replace("_", " ") for column in columns]
    return _table(headings, [[_cell(row, column) for column in columns] for row in rows])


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
    cells = ([line[index].replace("|", "\\|") for index in kept] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)


if __name__ == "__main__":
    main()
