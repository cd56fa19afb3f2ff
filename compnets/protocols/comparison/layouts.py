"""The runs in a table: a row a run, a column an arm, or a column a seed."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from compnets._support.errors import unknown
from compnets._support.number_cells import whole_number
from compnets.protocols.ablation.design import arm_name
from compnets.protocols.comparison import columns
from compnets.protocols.comparison.columns import DERIVED, SEED_HEADING, SWITCH, is_same, plain
from compnets.protocols.comparison.sheet import NUMBER, Row, Sheet

Seed = int | str | None

_SEED_IN_NAME = re.compile(r"(?P<arm>.+?)[-_ /,.]+(seed|s)[-_= ]?(?P<seed>[0-9]+)", re.IGNORECASE)
_ONLY_SEED = re.compile(r"(seed|s)[-_= ]?([0-9]+)", re.IGNORECASE)
_NOTHING = ("", "-", "nan", "null")  # as trackers write a setting that a run does not have


@dataclass(frozen=True)
class Choices:
    """What the user said of the table."""

    baseline: str | None = None
    metric: str | None = None
    arm: Sequence[str] = ()
    seed: str | None = None
    components: Sequence[str] = ()
    where: Mapping[str, str] = field(default_factory=dict)

    def names(self) -> list[str]:
        given = (self.baseline, self.metric, self.seed, *self.arm, *self.components, *self.where)
        return [name for name in given if name]


class Entry(NamedTuple):
    """A run as the table has it."""

    row: Row
    arm: str
    seed: Seed
    score: str
    state: str = ""


class Entries(NamedTuple):
    runs: list[Entry]
    metric: str
    notes: list[str]
    components: Sequence[str] = ()
    removed: Mapping[str, tuple[str, ...]] = {}  # by arm, the components that it lacks
    by_components: bool = False  # whether the verdict is about them


def entries_of(sheet: Sheet, choices: Choices) -> Entries:
    sheet = _filtered(sheet, choices.where)
    if not sheet.rows:
        raise sheet.refusal("there are no runs")
    seed = (
        columns.named_column(sheet, choices.seed)
        if choices.seed
        else columns.usual_column(sheet, columns.SEEDS)
    )
    sheet, notes = _without_summaries(sheet, seed)
    baseline = choices.baseline or ""
    is_heading = baseline and any(is_same(heading, baseline) for heading in sheet.headings)
    seed_columns = [] if seed is not None else _seed_columns(sheet, choices.metric)
    if is_heading and not (choices.arm or choices.components) and not _holds_as_text(sheet, baseline):
        found = _column_an_arm(sheet, seed)
    else:
        found = _row_an_arm(sheet, choices, seed, seed_columns)
    return found._replace(notes=notes + found.notes)


def _filtered(sheet: Sheet, where: Mapping[str, str]) -> Sheet:
    for name, value in where.items():
        place = columns.named_column(sheet, name)
        kept = [row for row in sheet.rows if is_same(row.cells[place], value)]
        if not kept:
            raise sheet.refusal(str(unknown(name, value, list(dict.fromkeys(sheet.column(place)))[:20])))
        sheet = sheet._replace(rows=kept)
    return sheet


def _without_summaries(sheet: Sheet, seed: int | None) -> tuple[Sheet, list[str]]:
    """Rows of means and totals, and notes under the table. An arm that is called `max` has several runs."""

    def is_summary(row: Row) -> bool:
        first = next(filter(None, row.cells), "")
        if seed is not None and row.cells[seed]:
            is_alone = sum(map(bool, row.cells)) == 1 and whole_number(row.cells[seed]) is None
            sums_seeds = DERIVED.fullmatch(plain(row.cells[0])) and row.cells[0] not in arms
            return is_alone or bool(sums_seeds or DERIVED.fullmatch(plain(row.cells[seed])))
        is_note = sum(map(bool, row.cells)) == 1 and (":" in first or len(first.split()) > 3)
        return is_note or (bool(DERIVED.fullmatch(plain(first))) and (seed is not None or first not in arms))

    firsts = sheet.column(0)
    arms = {cell for cell in set(firsts) if DERIVED.fullmatch(plain(cell)) and firsts.count(cell) > 1}
    lines = [row.line for row in sheet.rows if is_summary(row)]
    if not lines:
        return sheet, []
    kept = [row for row in sheet.rows if not is_summary(row)]
    note = f"Left out as a summary or a note, and no run: line {', '.join(map(str, lines))}."
    return sheet._replace(rows=kept), [note]


def _holds_as_text(sheet: Sheet, value: str) -> bool:
    return not NUMBER.fullmatch(value) and any(is_same(c, value) for row in sheet.rows for c in row.cells)


def _seed_columns(sheet: Sheet, metric: str | None) -> list[tuple[int, Seed]]:
    """Headings such as `seed 0`, `acc_seed0` or `0`. Runs and trials are counted, and share no seed."""
    found: list[tuple[int, Seed]] = []
    for place, heading in enumerate(sheet.headings):
        number = whole_number(heading)
        if number is None and (match := SEED_HEADING.fullmatch(plain(heading))):
            if NUMBER.fullmatch(heading) or (
                metric and match["named"] and plain(metric) not in plain(heading)
            ):
                continue
            found.append(
                (place, int(match["seed"] or match["named"]) if match[1] in ("seed", "s", None) else None)
            )
        elif number is not None:
            found.append((place, number))
    is_a_column = metric and any(plain(metric) == plain(heading) for heading in sheet.headings)
    return found if len(found) > 1 and not is_a_column else []


def _column_an_arm(sheet: Sheet, seed: int | None) -> Entries:
    arms: list[int] = []
    others: list[int] = []
    for place, heading in enumerate(sheet.headings):
        if place == seed or not plain(heading):
            continue
        cells = sheet.column(place)
        has_scores = columns.is_numeric(sheet, place) or {cell.lower() for cell in cells} <= {
            *_NOTHING,
            "failed",
        }
        is_arm = has_scores and not columns.is_about_runs(heading)
        (arms if is_arm else others).append(place)
    runs = [
        Entry(row, sheet.headings[place], _seed(row, seed), row.cells[place])
        for row in sheet.rows
        for place in arms
        if row.cells[place]
    ]
    others += [place for place in arms if not any(sheet.column(place))]
    left_out = ", ".join(sheet.headings[place] for place in others)
    return Entries(runs, "score", [f"Not taken for arms: the columns {left_out}."] if others else [])


def _row_an_arm(
    sheet: Sheet, choices: Choices, seed: int | None, seed_columns: Sequence[tuple[int, Seed]]
) -> Entries:
    """A row has one run, or with `seed_columns` all the runs of an arm."""
    metric = columns.named_column(sheet, choices.metric) if choices.metric and not seed_columns else None
    state = columns.usual_column(sheet, columns.STATES)
    taken = {seed, metric, state, *(place for place, _ in seed_columns)}
    switches = [columns.named_column(sheet, name) for name in choices.components]
    naming = _arm_columns(sheet, choices, taken | set(switches))
    by_components = bool(switches) or not naming
    switches = switches or columns.switch_columns(sheet, taken | set(naming))
    seeds = [_seed(row, seed) for row in sheet.rows]
    arms = [", ".join(row.cells[place] for place in naming) for row in sheet.rows]
    if naming and all(found := [_SEED_IN_NAME.fullmatch(arm) for arm in arms]):
        arms = [match["arm"] for match in found if match]
        seeds = seeds if seed is not None else [int(match["seed"]) for match in found if match]
    if not by_components:
        switches = [place for place in switches if columns.is_fixed_by_arm(sheet.column(place), arms)]
    if not naming and not switches:
        raise sheet.refusal(
            f"say which column names the arm with --arm; there are {', '.join(sheet.headings)}"
        )
    names = [columns.short(sheet.headings[place]) for place in switches]
    lacks = [_removed(sheet, row, switches, strict=bool(choices.components)) for row in sheet.rows]
    if not naming:
        arms = ["" if removed is None else arm_name(removed, names) for removed in lacks]
    removed = _removed_by_arm(sheet, arms, lacks)
    states = [row.cells[state] if state is not None else "" for row in sheet.rows]
    if seed_columns:
        runs = [
            Entry(row, arm, number, row.cells[place], told)
            for row, arm, told in zip(sheet.rows, arms, states, strict=True)
            for place, number in seed_columns
            if row.cells[place]
        ]
        return Entries(runs, choices.metric or "score", [], names, removed, by_components)
    if metric is None:
        metric = columns.score_column(sheet, arms, {*taken, *naming, *switches})
    runs = [
        Entry(row, arm, number, row.cells[metric], told)
        for row, arm, number, told in zip(sheet.rows, arms, seeds, states, strict=True)
    ]
    return Entries(runs, columns.short(sheet.headings[metric]), [], names, removed, by_components)


def _arm_columns(sheet: Sheet, choices: Choices, taken: set[int | None]) -> list[int]:
    if choices.arm:
        return [columns.named_column(sheet, name) for name in choices.arm]
    if choices.baseline and (place := columns.column_holding(sheet, choices.baseline, taken)) is not None:
        return [place]
    for place in range(len(sheet.headings)):  # as in `baseline-seed3`
        names = (_SEED_IN_NAME.fullmatch(cell) for cell in sheet.column(place))
        if any(name and is_same(name["arm"], choices.baseline or "") for name in names):
            return [place]
    if choices.components or (place := columns.usual_column(sheet, columns.ARMS)) is None:
        return []
    is_a_runs_own_name = len(set(sheet.column(place))) == len(sheet.rows)
    return [] if is_a_runs_own_name and columns.switch_columns(sheet, taken) else [place]


def _removed(sheet: Sheet, row: Row, switches: Sequence[int], *, strict: bool) -> tuple[str, ...] | None:
    """The components that are off in a run. None if it does not say."""
    removed = []
    for place in switches:
        cell, name = row.cells[place], columns.short(sheet.headings[place])
        if cell.lower() not in SWITCH:
            if strict and cell.lower() not in _NOTHING:
                raise sheet.refusal(
                    f"{name} is {cell!r}; a component is on or off: 1 or 0, true or false", row
                )
            return None
        if not SWITCH[cell.lower()]:
            removed.append(name)
    return tuple(removed)


def _removed_by_arm(
    sheet: Sheet, arms: Sequence[str], lacks: Sequence[tuple[str, ...] | None]
) -> dict[str, tuple[str, ...]]:
    found: dict[str, tuple[str, ...]] = {}
    for row, arm, removed in zip(sheet.rows, arms, lacks, strict=True):
        if arm and removed is not None and found.setdefault(arm, removed) != removed:
            raise sheet.refusal(f"this run of {arm} has other components than its earlier ones", row)
    return found


def _seed(row: Row, place: int | None) -> Seed:
    if place is None or (text := row.cells[place]).lower() in _NOTHING:
        return None
    if match := _ONLY_SEED.fullmatch(text):
        return int(match[2])
    digits = re.sub(r"(?<=[0-9])[,.'\s](?=[0-9]{3}(?![0-9]))", "", text)  # a spreadsheet groups thousands
    return text if (number := whole_number(digits)) is None else number
