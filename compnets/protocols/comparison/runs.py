"""One score for each run, and the name of every run that is repeated, failed, unfinished or missing.

A run may have several rows: a log has one an epoch, and a run that crashed may have been started again. It
ends at its last row, by step if the table has steps. If that has no score, the run failed.
"""

import math
import re
import shlex
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from compnets._support.number_cells import read_numbers, whole_number
from compnets.protocols.comparison.columns import HIGHER_IS_BETTER, Choices, plain, short
from compnets.protocols.comparison.layouts import Entry, Layout, cells_of
from compnets.protocols.comparison.sheet import NUMBER, Sheet

_FINISHED = ("finished", "complete", "completed", "done", "success", "ok")
_NO_SCORE = re.compile(
    r"[-\u2013\u2014]*|[-+]?(nan|inf|infinity)|n/?a|<na>|none|null|#.+|failed|crashed|diverged|oom",
    re.IGNORECASE,
)
_PRINTED = re.compile(r"(?:tensor|np\.float[0-9]+)\(([^,)]+).*\)")  # as Python prints a scalar
# Scores on both sides of 1 that are so many times apart look like a fraction and a percentage. Two losses
# may well be further apart than two accuracies.
_ACCURACY_GAP, _OTHER_GAP = 5, 30


class BlockArm(NamedTuple):
    block: str
    arm: str


class Unpaired(NamedTuple):
    """In the place of a seed: no other arm has a run of this name."""

    arm: str
    run: Hashable


class _Reading(NamedTuple):
    entry: Entry
    score: float | None
    steps: tuple[float, ...]


@dataclass
class Runs:
    scores: dict[BlockArm, dict[Any, float]] = field(default_factory=dict)  # then by seed
    lost: set[BlockArm] = field(default_factory=set)  # those with a run that has no score to count
    problems: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    in_percent: bool = False

    def name(self, group: BlockArm, seed: Any, problem: str, detail: str) -> None:
        self.problems.append({**labels(group, seed), "problem": problem, "detail": detail})

    def lose(self, group: BlockArm, seed: Any, problem: str, detail: str) -> None:
        self.name(group, seed, problem, detail)
        self.lost.add(group)


def labels(group: BlockArm, seed: Any) -> dict[str, Any]:
    block = {"block": group.block} if group.block else {}
    return {**block, "arm": group.arm, "seed": None if isinstance(seed, Unpaired) else seed}


def runs_of(layout: Layout, choices: Choices) -> Runs:
    runs = Runs()
    ended: dict[tuple[BlockArm, Any], list[_Reading]] = {}
    for (group, seed), readings in _by_run(layout, runs).items():
        if group.arm:
            runs.scores.setdefault(group, {})
        if scored := _scored(layout, group, seed, readings, choices, runs):
            ended[group, seed] = scored
    furthest: dict[str, tuple[float, ...]] = {}
    for (group, _), readings in ended.items():
        furthest[group.block] = max(furthest.get(group.block, ()), readings[-1].steps)
    for (group, seed), readings in ended.items():
        if not _is_unfinished(layout, group, seed, readings, furthest[group.block], runs):
            runs.scores[group][seed] = _one_score(group, seed, readings, choices, runs)
    _require_one_spelling(layout.sheet, runs)
    if not choices.same_scale:
        is_accuracy = (
            HIGHER_IS_BETTER.fullmatch(plain(layout.metric)) and choices.higher_is_better is not False
        )
        _require_one_scale(layout.sheet, runs, _ACCURACY_GAP if is_accuracy else _OTHER_GAP)
    return runs


def _by_run(layout: Layout, runs: Runs) -> dict[tuple[BlockArm, Any], list[_Reading]]:
    sheet, entries = layout.sheet, layout.entries
    has_seeds = any(entry.seed for entry in entries)
    has_numbered_seeds = any(NUMBER.fullmatch(entry.seed) for entry in entries)
    if not (has_seeds or layout.run):
        runs.notes.append("The table has no seeds, so each score counts as an independent run.")
    steps = [_steps(sheet, entries, place) for place in layout.steps]
    found = defaultdict(list)
    for index, (entry, score) in enumerate(zip(entries, _scores(sheet, entries, runs), strict=True)):
        group = BlockArm(cells_of(entry.row, layout.block), entry.arm)
        run = cells_of(entry.row, layout.run)
        needed = {"arm": entry.arm, "block": group.block or not layout.block}
        needed |= {"seed": entry.seed} if has_seeds else {"name": run or not layout.run}
        if lacking := [what for what, cell in needed.items() if not cell]:
            if score is not None and not _crash(layout, entry):
                raise sheet.refusal(f"this run has no {lacking[0]}. Fill it in, or delete the row", entry.row)
            group = BlockArm(group.block, "" if "block" in lacking else entry.arm)
        if has_numbered_seeds and entry.seed and not NUMBER.fullmatch(entry.seed):
            raise sheet.refusal(f"{entry.seed!r} is no seed. Delete the row if it is no run", entry.row)
        number = whole_number(entry.seed)
        seed = (entry.seed or Unpaired(entry.arm, run or index)) if number is None else number
        found[group, seed].append(_Reading(entry, score, tuple(column[index] for column in steps)))
    return found


def _scores(sheet: Sheet, entries: Sequence[Entry], runs: Runs) -> list[float | None]:
    texts = [match[1] if (match := _PRINTED.fullmatch(entry.score)) else entry.score for entry in entries]
    given = [index for index, text in enumerate(texts) if not _NO_SCORE.fullmatch(text)]
    cells = [(entries[index].row.line, texts[index].removesuffix("%").strip()) for index in given]
    values = dict(zip(given, read_numbers(sheet.source, "score", cells, sheet.decimal), strict=True))
    if any(texts[index].endswith("%") for index in given):
        runs.in_percent = True
        runs.notes.append(
            "Percentages are read as a spreadsheet holds them, and so is the margin: 1% is 0.01."
        )
        for index in given:
            if texts[index].endswith("%"):
                values[index] /= 100
            elif abs(values[index]) > 1:
                raise sheet.refusal(
                    f"other scores have a % sign, and {texts[index]} has none", entries[index].row
                )
    return [values.get(index) for index in range(len(entries))]


def _steps(sheet: Sheet, entries: Sequence[Entry], place: int) -> list[float]:
    cells = [(entry.row.line, entry.row.cells[place]) for entry in entries]
    given = [cell for cell in cells if not _NO_SCORE.fullmatch(cell[1])]
    values = dict(
        zip(given, read_numbers(sheet.source, sheet.headings[place], given, sheet.decimal), strict=True)
    )
    return [values.get(cell, -math.inf) for cell in cells]


def _crash(layout: Layout, entry: Entry) -> str:
    """A run that was cut short has a score too, from wherever it had got to."""
    state = cells_of(entry.row, layout.state)
    return f"its state is {state}" if state and state.casefold() not in _FINISHED else ""


def _scored(
    layout: Layout, group: BlockArm, seed: Any, readings: Sequence[_Reading], choices: Choices, runs: Runs
) -> list[_Reading]:
    """The run's rows that have a score, in order. There are none if it failed."""
    crashed = [each.entry for each in readings if _crash(layout, each.entry)]
    live = [each for each in readings if not _crash(layout, each.entry)]
    if choices.repeats == "last" and not layout.steps and _crash(layout, readings[-1].entry):
        live = []
    if crashed:
        report = runs.name if live else runs.lose
        report(group, seed, "failed", f"line {crashed[-1].row.line}: {_crash(layout, crashed[-1])}")
    for place, cell in layout.chosen_step.items():
        if live and not (live := [each for each in live if each.entry.row.cells[place] == cell]):
            runs.lose(group, seed, "unfinished", f"it has no row with {layout.sheet.headings[place]} {cell}")
    is_log = bool(layout.steps or layout.chosen_step)
    if is_log:  # a logger leaves the score blank in the rows of its other values
        live.sort(key=lambda each: (each.steps, bool(each.entry.score)))
    scored = [each for each in live if each.score is not None]
    if len({each.score for each in scored}) > 1 and choices.repeats is None:
        _refuse_repeats(layout, group, seed, scored)
    failed = [each.entry for each in live if each.score is None]
    ends_badly = bool(live) and live[-1].score is None
    if ends_badly or (failed and not is_log):
        cause = f"its score is {failed[-1].score}" if failed[-1].score else "it has no score"
        report = runs.lose if ends_badly else runs.name
        report(group, seed, "failed", f"line {failed[-1].row.line}: {cause}")
    return [] if ends_badly else scored


def _refuse_repeats(layout: Layout, group: BlockArm, seed: Any, readings: Sequence[_Reading]) -> None:
    sheet, rows = layout.sheet, [each.entry.row for each in readings]
    differing = [
        place
        for place in range(len(sheet.headings))
        if len({row.cells[place] for row in rows}) > 1 and rows[0].cells[place] != readings[0].entry.score
    ]
    cures: list[Sequence[str]] = []
    for place in [place for place in layout.steps if place in differing][:1] or differing[:1]:
        cures.append(("--where", f"{sheet.headings[place]}={rows[-1].cells[place]}"))
        cures += [] if place in layout.steps else [("--block", sheet.headings[place])]
    run = f"a run of {group.arm}" if isinstance(seed, Unpaired) else f"{group.arm} with seed {seed}"
    lines = ", ".join(str(row.line) for row in rows[:5]) + ", ..." * (len(rows) > 5)
    hint = (
        f", and differ in {', '.join(sheet.headings[place] for place in differing[:3])}" if differing else ""
    )
    cause = f"{run} is repeated: lines {lines} have different scores{hint}"
    raise sheet.refusal(cause, cures=[*cures, ("--repeats", "last"), ("--repeats", "mean")])


def _is_unfinished(
    layout: Layout,
    group: BlockArm,
    seed: Any,
    readings: Sequence[_Reading],
    furthest: Sequence[float],
    runs: Runs,
) -> bool:
    """A run that ends before the others is unfinished, unless its seed's one row says that it finished."""
    last = readings[-1]
    vouched = len(readings) == 1 and not isinstance(seed, Unpaired) and cells_of(last.entry.row, layout.state)
    if layout.chosen_step or vouched or last.steps == tuple(furthest):
        return False
    place, at, end = next(
        each for each in zip(layout.steps, last.steps, furthest, strict=True) if each[1] != each[2]
    )
    name = short(layout.sheet.headings[place])
    stop = f"it stops at {name} {at:.12g} of {end:.12g}" if at > -math.inf else f"it has no {name}"
    runs.lose(group, seed, "unfinished", f"line {last.entry.row.line}: {stop}")
    flags = shlex.join(word for p in layout.steps for word in ("--ignore", short(layout.sheet.headings[p])))
    if (note := f"If runs were meant to stop at different steps, give {flags}.") not in runs.notes:
        runs.notes.append(note)
    return True


def _one_score(
    group: BlockArm, seed: Any, readings: Sequence[_Reading], choices: Choices, runs: Runs
) -> float:
    """The rows of one run are not independent, so they count once."""
    scores = [each.score for each in readings if each.score is not None]
    if len(scores) > 1:
        used = f"the {choices.repeats} is used" if len(set(scores)) > 1 else "they are equal, and count once"
        runs.name(
            group, seed, "repeated", f"{len(scores)} scores from line {readings[0].entry.row.line}: {used}"
        )
    return {"first": scores[0], "mean": fmean(scores)}.get(str(choices.repeats), scores[-1])


def _require_one_spelling(sheet: Sheet, runs: Runs) -> None:
    """`Ours` and `ours.` are most likely one arm, unless they have the same seed."""
    seen: dict[tuple[str, str], BlockArm] = {}
    for group, scores in runs.scores.items():
        spelling = unicodedata.normalize("NFKC", group.arm).casefold().rstrip(".")
        twin = seen.setdefault((group.block, spelling), group)
        if twin != group and runs.scores[twin].keys().isdisjoint(scores):
            raise sheet.refusal(
                f"{twin.arm!r} and {group.arm!r} could be one arm. Spell them alike, or apart"
            )


def _require_one_scale(sheet: Sheet, runs: Runs, gap: float) -> None:
    by_block: dict[str, list[float]] = defaultdict(list)
    for group, scores in runs.scores.items():
        by_block[group.block] += scores.values()
    for values in by_block.values():
        small, large = [x for x in values if 0 < x <= 1], [x for x in values if x > 1]
        if small and large and min(values) >= 0 and gap * max(small) <= min(large) <= max(large) <= 100:
            raise sheet.refusal(
                f"the scores {max(small):g} and {min(large):g} look like a fraction and a percentage. Put "
                "them on one scale, unless they are",
                cures=[("--same-scale",)],
            )
