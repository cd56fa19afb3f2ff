"""`python -m falsifiers.summary RESULTS...` writes docs/verdicts.md, its plot, and the README's table.

Where several results folders hold one experiment, the last counts.
"""

import argparse
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from compnets.protocols import Findings
from falsifiers import FALSIFIERS
from falsifiers._rows import select

ROOT = Path(__file__).parents[1]
PAPERS = {
    "loops": "Functorial architectures",
    "tracker": "Held-out pairs",
    "cformer": "C-Former",
    "cct": "CCT",
}
HEADLINES = {
    "loop-decoders": ("flat-wedge", "gap-wedge-paper", "gap-wedge-based-attention"),
    "held-out-pair": ("exact-cross-factor", "fair-gru-near-chance"),
    "cformer-ablation": ("cycle-causes-jump",),
    "cformer-channels": ("profiles-ignore-seed",),
    "cct-ablation": ("geometry-causal", "perplexity-21.27-causal"),
}
# The tables that the claims do not already show: an experiment's run, its table, and the columns.
TABLES: dict[str, list[tuple[str, str, tuple[str, ...]]]] = {
    "cformer-tasks": [
        (run, "rows", ("task", "model", "parameters", "accuracy", "low", "high", "majority", "shortcut"))
        for run in ("generated", "real")
    ],
    "cformer-ablation": [("changes", "arms", ("arm", "score", "low", "high"))],
    "cct-leakage": [
        ("leakage", "seeds", ("model", "seed", "teacher_forced", "from_prefix", "gap", "outcome"))
    ],
    "cct-ablation": [
        (run, "arms", ("arm", "parameters", "score", "low", "high")) for run in ("causal", "unmasked")
    ],
}
_INTRODUCTION = """\
# Verdicts

Written by `python -m falsifiers.summary` from the results of `nox -s falsifiers -- NAME --scale SCALE`, on
CPU. Brackets are 95% intervals. **A claim that is not reproduced has failed in our implementation, at this
[scale](falsifiers.md#the-papers-experiments), and nowhere else.** A guarantee is a claim of our own, and a
control checks the experiment itself. Where no model beats the trivial baseline, as on Pathfinder at `quick`
scale, a verdict says little about the paper.
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    folders = {
        file.parent.name: file.parent
        for root in parser.parse_args().results
        for file in root.glob("*/claims.json")
    }
    if missing := [name for name in FALSIFIERS if name not in folders]:
        parser.error(f"there are no results of {', '.join(missing)}")
    claims = {name: json.loads((folders[name] / "claims.json").read_text())["claims"] for name in FALSIFIERS}
    sections = [line for name in FALSIFIERS for line in _section(name, claims[name], folders[name])]
    (ROOT / "docs/verdicts.md").write_text("\n".join([_INTRODUCTION, *sections]), encoding="utf-8")
    headlines = [
        [PAPERS[FALSIFIERS[name].PROPERTIES], row["statement"], _measured(row), row["verdict"], row["scale"]]
        for name, chosen in HEADLINES.items()
        for claim in chosen
        for row in select(claims[name], claim=claim)
    ]
    table = _table(["Paper", "Claim", "Measured", "Verdict", "Scale"], headlines)
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    readme = re.sub(r"(?s)(<!-- verdicts -->\n).*(<!-- end -->)", lambda m: m[1] + table + m[2], readme)
    (ROOT / "README.md").write_text(readme, encoding="utf-8")
    _plot(Findings.read(folders["cct-leakage"] / "leakage"), ROOT / "docs/leakage.png")


def _section(name: str, claims: list[dict[str, Any]], folder: Path) -> Iterator[str]:
    yield f"## {name}\n\nAt {claims[0]['scale']} scale.\n"
    rows = [
        [
            row["statement"] + ("" if row["kind"] == "paper" else f" ({row['kind']})"),
            row["expected"],
            _measured(row) or row["note"],
            row["verdict"],
        ]
        for row in claims
        if row["verdict"] != "not run" or row["kind"] == "paper"
    ]
    yield _table(["Claim", "Expected", "Measured", "Verdict"], rows)
    for run, table, columns in TABLES.get(name, ()):
        if (folder / run).is_dir():
            findings = Findings.read(folder / run)
            found = findings.rows if table == "rows" else findings.tables[table]
            yield f"The run `{run}`:\n"
            yield _table(list(columns), [[_text(row[column]) for column in columns] for row in found])


def _measured(row: Mapping[str, Any]) -> str:
    spread = row["low"] is not None and row["low"] != row["high"]
    return _text(row["measured"]) + (f" [{_text(row['low'])}, {_text(row['high'])}]" if spread else "")


def _text(value: object) -> str:
    if isinstance(value, float):
        return (
            f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}" if abs(value) >= 1 else f"{value:.3g}"
        )
    return "" if value is None else str(value)


def _table(headings: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (headings, ["---"] * len(headings), *rows))


def _plot(leakage: Findings, file: Path) -> None:
    figure = Figure(figsize=(6.4, 2.1), layout="constrained")
    axes = figure.subplots()
    for column, label, shift in (
        ("teacher_forced", "teacher-forced", -0.12),
        ("from_prefix", "from the prefix alone", 0.12),
    ):
        rows = leakage.tables["seeds"]
        axes.scatter(
            [row[column] for row in rows], [(row["model"] != "causal") + shift for row in rows], label=label
        )
    axes.set(
        ylim=(1.5, -0.5), xlabel=f"loss on held-out text, in nats a {leakage.config['unit']}; a point a seed"
    )
    axes.set_yticks([0, 1], ["causal GT-Full", "unmasked GT-Full"])
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(file, dpi=120, metadata={"Software": None})


if __name__ == "__main__":
    main()
