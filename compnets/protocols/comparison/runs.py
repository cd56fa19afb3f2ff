"""Each arm's scores by seed, and every run that is repeated, failed or missing."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, mode
from typing import Any, Literal

from compnets._support.number_cells import read_numbers
from compnets.protocols.comparison.layouts import Entries, Entry, Seed
from compnets.protocols.comparison.sheet import Sheet

Repeats = Literal["first", "last", "mean"]

_FINISHED = re.compile(r"|finished|complete(d)?|done|success(ful)?|succeeded|ok|passed", re.IGNORECASE)
_UNFINISHED = re.compile(
    r"fail(ed|ure)?|crash(ed)?|killed|running|scheduled|pending|queued|preempt(ed|ing)|diverged|error(ed)?"
    r"|cancell?ed|aborted|interrupted|stopped|time(d )?out|oom|pruned|incomplete|unfinished",
    re.IGNORECASE,
)
_NO_SCORE = re.compile(
    r"[-\u2013\u2014?]*|[-+]?(nan|inf(inity)?)|n/?a|n\.a\.|<na>|none|null|undefined|missing|#.+",
    re.IGNORECASE,
)
_SHOWN = 3  # columns in which repeated runs differ


@dataclass
class Runs:
    """A run without a seed is kept under a key of its own, which no other arm shares."""

    scores: dict[str, dict[Any, float]] = field(default_factory=dict)
    problems: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def name(self, arm: str, seed: Seed, problem: str, detail: str) -> None:
        self.problems.append({"arm": arm, "seed": seed, "problem": problem, "detail": detail})

    def unreplaced_failures(self) -> list[dict[str, Any]]:
        failed = (row for row in self.problems if row["problem"] == "failed")
        return [row for row in failed if row["seed"] not in self.scores.get(row["arm"], {})]


def runs_of(sheet: Sheet, entries: Entries, repeats: Repeats | None) -> Runs:
    runs, finished = Runs(), []
    for entry in _with_one_spelling(entries.runs):
        if entry.arm:
            runs.scores.setdefault(entry.arm, {})
        if cause := _failure(sheet, entry):
            runs.name(entry.arm, entry.seed, "failed", f"line {entry.row.line}: {cause}")
        elif not entry.arm:
            raise sheet.refusal("this run has a score but no arm. Fill it in, or delete the row", entry.row)
        else:
            finished.append(entry)
    alike: dict[tuple[str, Any], list[tuple[Entry, float]]] = defaultdict(list)
    for index, (entry, score) in enumerate(zip(finished, _numbers(sheet, finished, runs), strict=True)):
        alike[entry.arm, (index,) if entry.seed is None else entry.seed].append((entry, score))
    for (arm, seed), same in alike.items():
        runs.scores[arm][seed] = same[0][1] if len(same) == 1 else _one_score(sheet, same, repeats, runs)
    if any(entry.seed is not None for entry in finished):
        for entry in finished:
            if entry.seed is None:
                runs.name(entry.arm, None, "no seed", f"line {entry.row.line}: it cannot be paired")
    return runs


def _with_one_spelling(entries: Sequence[Entry]) -> list[Entry]:
    """`Ours`, `ours` and `ours.` are one arm, unless two of them have the same seed."""

    def plain(arm: str) -> str:
        return unicodedata.normalize("NFKC", arm).casefold().rstrip(".")

    seeds: dict[str, list[tuple[str, Seed]]] = defaultdict(list)
    for arm, seed in dict.fromkeys((entry.arm, entry.seed) for entry in entries):
        seeds[plain(arm)].append((arm, seed))
    usual = {
        name: mode(arm for arm, _ in runs)
        for name, runs in seeds.items()
        if len({seed for _, seed in runs}) == len(runs)
    }
    return [entry._replace(arm=usual.get(plain(entry.arm), entry.arm)) for entry in entries]


def _failure(sheet: Sheet, entry: Entry) -> str | None:
    """A run that was cut short has a score too, from wherever it had got to."""
    if _UNFINISHED.fullmatch(entry.state):
        return f"its state is {entry.state}"
    if _NO_SCORE.fullmatch(entry.score) or _UNFINISHED.fullmatch(entry.score):
        return f"its score is {entry.score}" if entry.score else "it has no score"
    if not _FINISHED.fullmatch(entry.state):
        raise sheet.refusal(f"the state {entry.state!r} is unknown; write finished or failed", entry.row)
    return None


def _numbers(sheet: Sheet, entries: Sequence[Entry], runs: Runs) -> list[float]:
    cells = [(entry.row.line, entry.score.removesuffix("%").strip()) for entry in entries]
    values = read_numbers(sheet.source, "score", cells, sheet.decimal)
    in_percent = [entry.score.endswith("%") for entry in entries]
    if not any(in_percent):
        return values
    for entry, value, marked in zip(entries, values, in_percent, strict=True):
        if not marked and abs(value) > 1:
            raise sheet.refusal(f"other scores have a % sign, and {entry.score} has none", entry.row)
    runs.notes.append("Percentages are read as a spreadsheet holds them, and so is the margin: 1% is 0.01.")
    return [value / 100 if marked else value for value, marked in zip(values, in_percent, strict=True)]


def _one_score(
    sheet: Sheet, same: Sequence[tuple[Entry, float]], repeats: Repeats | None, runs: Runs
) -> float:
    """Runs of one seed are not independent, so they count once."""
    first, scores = same[0][0], [score for _, score in same]
    lines = f"lines {', '.join(str(entry.row.line) for entry, _ in same[:10])}"
    if len(set(scores)) == 1:
        runs.name(first.arm, first.seed, "repeated", f"{lines}: the scores are equal, and count once")
        return scores[0]
    if repeats is None:
        differing = [
            heading
            for place, heading in enumerate(sheet.headings)
            if len({entry.row.cells[place] for entry, _ in same}) > 1
            and first.row.cells[place] != first.score
        ]
        hint = f", and differ in {', '.join(differing[:_SHOWN])}" if differing else ""
        raise sheet.refusal(
            f"{first.arm} with seed {first.seed} is repeated: {lines} have different scores{hint}. Pick rows "
            "with --where COLUMN=VALUE, name more columns with --arm, or give --repeats first, last or mean"
        )
    runs.name(first.arm, first.seed, "repeated", f"{lines}: the {repeats} is used")
    return {"first": scores[0], "last": scores[-1], "mean": fmean(scores)}[repeats]
