"""The runs in a table: a row a run, a column an arm, or a column a seed."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal, DecimalException
from typing import NamedTuple

from compnets._support.errors import unknown
from compnets._support.number_cells import whole_number
from compnets.protocols.ablation.design import arm_name
from compnets.protocols.comparison import columns as usual
from compnets.protocols.comparison.columns import Choices, Columns, place_of, plain, short, varies_within
from compnets.protocols.comparison.sheet import NUMBER, Row, Sheet

_SEED_IN_NAME = re.compile(r"(?P<arm>.+?)[-_ /,.]+seed[-_= ]?(?P<seed>[0-9]+)", re.IGNORECASE)
_VERSION = re.compile(r"[0-9]+\.[0-9]+")
_SWITCH = dict.fromkeys(("1", "1.0", "true", "yes", "on"), True)
_SWITCH |= dict.fromkeys(("0", "0.0", "false", "no", "off"), False)


class Entry(NamedTuple):
    """One cell of scores, with the arm and the seed that the layout gives it."""

    row: Row
    arm: str
    seed: str
    score: str


@dataclass
class Layout:
    """The entries, and the columns that say more about their rows."""

    sheet: Sheet
    block: list[int]  # of at most one column, as are `seed` and `state`
    seed: list[int]
    chosen_step: dict[int, str]  # the columns of steps that --where names, with the cell that it asks for
    entries: list[Entry] = field(default_factory=list)
    metric: str = "score"
    run: list[int] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    state: list[int] = field(default_factory=list)
    components: list[str] = field(default_factory=list)
    removed: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by arm, the components that it lacks
    notes: list[str] = field(default_factory=list)


def layout_of(sheet: Sheet, choices: Choices) -> Layout:
    sheet, chosen_step, notes = _filtered(sheet, choices)
    if not sheet.rows:
        raise sheet.refusal("there are no runs")
    columns = Columns(sheet)
    columns.named(*choices.ignore, *choices.where)
    block = columns.named(choices.block)
    columns.named(choices.metric, *choices.arm, *choices.components)
    seed = columns.named(choices.seed) or columns.one_usual(usual.SEEDS, "--seed")
    if summaries := {row.line for row in sheet.rows if seed and _is_summary(row, seed[0])}:
        sheet = columns.sheet = sheet._replace(rows=[row for row in sheet.rows if row.line not in summaries])
        notes.append(f"Left out as a summary of the runs: line {', '.join(map(str, sorted(summaries)))}.")
    layout = Layout(sheet, block, seed, chosen_step, notes=notes)
    holding = _holding(columns, choices.baseline)
    is_heading = any(heading.casefold() == str(choices.baseline).casefold() for heading in sheet.headings)
    if is_heading and not (choices.components or choices.metric or _has_words(sheet, choices.baseline)):
        _column_an_arm(layout, columns, choices)
    else:
        _row_an_arm(layout, columns, choices, holding)
    # A table of `metric,score` says in its cells what was measured, and that may be a loss.
    for place, heading in enumerate(sheet.headings):
        if plain(heading) == "metric" and plain(layout.metric) in ("score", "value"):
            layout.metric = " and ".join(dict.fromkeys(filter(None, sheet.column(place)))) or layout.metric
    return layout


def cells_of(row: Row, places: Sequence[int]) -> str:
    cells = [row.cells[place] for place in places]
    return ", ".join(cells) if any(cells) else ""


def spelled_as(value: str, cells: Sequence[str]) -> str | None:
    """The value as the table writes it, if there is no doubt."""
    if value in cells:
        return value
    alike = {cell for cell in set(cells) if _is_rewritten(cell, value)}
    return alike.pop() if len(alike) == 1 else None


def _is_rewritten(cell: str, value: str) -> bool:
    """A spreadsheet turns true into TRUE, and 1e-3 into 0.001. But 1.10 may be a version, and not 1.1."""
    if _VERSION.fullmatch(cell) and _VERSION.fullmatch(value):
        return cell == value
    try:
        return cell.casefold() == value.casefold() or Decimal(cell) == Decimal(value)
    except DecimalException:
        return False


def _filtered(sheet: Sheet, choices: Choices) -> tuple[Sheet, dict[int, str], list[str]]:
    """A condition on the step is kept for later, so that a run that never got there is not lost unseen."""
    chosen_step, notes = {}, []
    for name, value in choices.where.items():
        place = place_of(sheet, name)
        cells = list(dict.fromkeys(sheet.column(place)))
        if (wanted := spelled_as(value, cells)) is None:
            raise sheet.refusal(str(unknown(name, value, cells[:20])))
        if others := [cell for cell in cells if cell != wanted and _is_rewritten(cell, wanted)]:
            notes.append(f"The rows whose {name} is written {others[0]} are left out.")
        if plain(sheet.headings[place]) in usual.STEPS and name not in choices.ignore:
            chosen_step[place] = wanted
        else:
            sheet = sheet._replace(rows=[row for row in sheet.rows if row.cells[place] == wanted])
    return sheet, chosen_step, notes


def _is_summary(row: Row, seed: int) -> bool:
    """As in `ours,mean,0.8` and `Total,,6.1`. A run has a seed, so neither is one."""
    return plain(row.cells[seed] or next(filter(None, row.cells), "")) in usual.SUMMARIES


def _has_words(sheet: Sheet, baseline: str | None) -> bool:
    """Whether cells name the baseline. A score may happen to equal a name such as 0.1."""
    name = str(baseline)
    return not NUMBER.fullmatch(name) and any(name in row.cells for row in sheet.rows)


def _column_an_arm(layout: Layout, columns: Columns, choices: Choices) -> None:
    """Every column is an arm, but for the seed and what counts the rows. An arm may be called `step`."""
    sheet, headings = layout.sheet, layout.sheet.headings
    columns.take(list(filter(sheet.is_index, columns.free)))
    arms = columns.take([p for p in columns.free if _has_fractions(sheet, p)])
    layout.run, layout.steps = columns.usual(usual.RUNS), columns.usual(usual.STEPS)
    notes = columns.usual(usual.NOTES)
    arms = columns.named(*choices.arm) or arms + columns.free
    arms = sorted({*arms, place_of(sheet, str(choices.baseline))})
    for place in () if choices.arm else arms:
        cells, name = sheet.column(place), headings[place]
        has_words = any(cells) and not re.search("[0-9]|nan", " ".join(cells), re.IGNORECASE)
        if has_words or (plain(name) in usual.SUMMARIES and name != choices.baseline):
            cures = [("--ignore", name), _each("--arm", sheet, arms)]
            raise sheet.refusal(f"the column {name!r} may not be an arm", cures=cures)
    if not (layout.seed or layout.run):
        raise sheet.refusal(
            "no column is called seed or run, so the rows could be one run's epochs. Add such a column, or "
            "name it with --seed COLUMN"
        )
    if others := [headings[place] for place in (*layout.run, *layout.steps, *notes)]:
        layout.notes.append(f"Not taken for an arm: {', '.join(others)}.")
    layout.entries = [
        Entry(row, headings[place], cells_of(row, layout.seed), row.cells[place])
        for row in sheet.rows
        for place in arms
    ]
    _require_distinct(sheet, [headings[place] for place in arms])


def _row_an_arm(layout: Layout, columns: Columns, choices: Choices, holding: Sequence[int]) -> None:
    """A row has one run, or under headings such as `seed 0` all the runs of an arm."""
    sheet = layout.sheet
    names = _arm_names(layout, columns, choices, holding)
    parts = [_SEED_IN_NAME.fullmatch(name) for name in names]
    arms = [part["arm"] if part else name for part, name in zip(parts, names, strict=True)]
    seeds = [
        cells_of(row, layout.seed) or (part["seed"] if part else "")
        for row, part in zip(sheet.rows, parts, strict=True)
    ]
    if choices.components:
        arms = _with_components(layout, columns.named(*choices.components), arms)
    layout.run, layout.steps = columns.usual(usual.RUNS), columns.usual(usual.STEPS)
    layout.state = columns.one_usual(usual.STATES, "--ignore")
    groups = [(cells_of(row, layout.block), arm) for row, arm in zip(sheet.rows, arms, strict=True)]
    _require_one_kind(sheet, columns.usual(usual.KINDS), [block for block, _ in groups])
    by_seed = {p: m[1] for p in columns.free if (m := usual.SEED_HEADING.fullmatch(plain(sheet.headings[p])))}
    if by_seed and not (any(seeds) or choices.metric):
        layout.entries = [
            Entry(row, arm, seed, row.cells[place])
            for row, arm in zip(sheet.rows, arms, strict=True)
            for place, seed in by_seed.items()
        ]
        if others := [sheet.headings[p] for p in columns.free if p not in by_seed and not sheet.is_index(p)]:
            layout.notes.append(f"Not taken for a seed: {', '.join(others)}.")
    else:
        _require_no_bare_seeds(sheet, choices)
        if not any(seeds):
            _require_no_other_seed(sheet, columns.free)
        (metric,) = columns.named(choices.metric) or [columns.metric(arms, choices.higher_is_better)]
        if not (any(seeds) or layout.run):
            rest = [place for place in (*layout.steps, *columns.free) if not _numbers_rows(sheet, place)]
            _require_no_counter(
                sheet, [place for place in rest if varies_within(sheet.column(place), groups)]
            )
        layout.metric = short(sheet.headings[metric])
        layout.entries = list(map(Entry, sheet.rows, arms, seeds, sheet.column(metric)))
    for arm, count in Counter(arms).items():
        if count == 1 and plain(arm) in usual.SUMMARIES and arm != choices.baseline and not choices.arm:
            cause = (
                f"{arm!r} could be an arm or a summary. Delete the row, or name the arms' column with --arm"
            )
            raise sheet.refusal(cause, sheet.rows[arms.index(arm)])


def _holding(columns: Columns, baseline: str | None) -> list[int]:
    """The free columns in which the baseline's name stands, perhaps with a seed after it."""

    def holds(place: int) -> bool:
        cells = set(columns.sheet.column(place))
        names = [part["arm"] if (part := _SEED_IN_NAME.fullmatch(cell)) else cell for cell in cells]
        return len(set(names)) > 1 and any(name.casefold() == str(baseline).casefold() for name in names)

    return list(filter(holds, columns.free)) if baseline else []


def _arm_names(layout: Layout, columns: Columns, choices: Choices, holding: Sequence[int]) -> list[str]:
    """By the columns that --arm names, or else by the one that holds the baseline."""
    sheet = layout.sheet
    places = columns.named(*choices.arm)
    if not places:
        known = [place for place in columns.free if plain(sheet.headings[place]) in usual.ARMS]
        places = [place for place in holding if place in known] or list(holding)
        if len({_partition(sheet.column(place)) for place in places}) > 1:
            cures = [("--arm", sheet.headings[place]) for place in places]
            raise sheet.refusal(f"{choices.baseline!r} stands in several columns", cures=cures)
        places = columns.take(places[:1] if places or choices.components else known[:1])
    if not places and not choices.components:
        raise sheet.refusal(
            f"the baseline {choices.baseline!r} is in no column, and is no heading. The columns are "
            f"{', '.join(sheet.headings)}; name the arms' with --arm COLUMN"
        )
    return [cells_of(row, places) for row in sheet.rows]


def _with_components(layout: Layout, switches: Sequence[int], arms: Sequence[str]) -> list[str]:
    """Note what each arm lacks. Where the table names no arms, that is their name."""
    sheet, names, has_names = layout.sheet, [], any(arms)
    layout.components = [short(sheet.headings[place]) for place in switches]
    for row, arm in zip(sheet.rows, arms, strict=True):
        cells = dict(zip(layout.components, (row.cells[place] for place in switches), strict=True))
        if not any(cells.values()):  # a run that crashed before it logged its settings
            names.append("")
            continue
        for name, cell in cells.items():
            if cell.casefold() not in _SWITCH:
                raise sheet.refusal(f"{name} is {cell!r}; a component is 1 or 0, true or false", row)
        removed = tuple(name for name, cell in cells.items() if not _SWITCH[cell.casefold()])
        names.append(arm if has_names else arm_name(removed, layout.components))
        if names[-1] and layout.removed.setdefault(names[-1], removed) != removed:
            raise sheet.refusal(f"this run of {arm} has other components than its earlier ones", row)
    return names


def _require_one_kind(sheet: Sheet, places: Sequence[int], blocks: Sequence[str]) -> None:
    for place in places:
        if varies_within(cells := sheet.column(place), blocks):
            name = sheet.headings[place]
            cures = [
                ("--block", name),
                ("--where", f"{name}={next(filter(None, cells))}"),
                ("--ignore", name),
            ]
            raise sheet.refusal(f"the rows differ in {name}, so their scores may not compare", cures=cures)


def _require_no_counter(sheet: Sheet, places: Sequence[int]) -> None:
    """Without seeds each row would count as an independent run, though the rows may be one run's epochs."""
    if not places:
        return
    names = [sheet.headings[place] for place in places]
    cause = f"no column is called seed or run, and the rows differ in {', '.join(names[:6])}"
    if any(plain(name) in usual.STEPS for name in names):
        raise sheet.refusal(f"{cause}. Add a column that says which run a row belongs to")
    labels = [sheet.headings[place] for place in places if not _has_fractions(sheet, place)]
    raise sheet.refusal(
        f"{cause}, so several may belong to one run. Say which column tells the runs apart, if any does",
        cures=[*(("--seed", name) for name in labels[:3]), _each("--ignore", sheet, places)],
    )


def _require_no_other_seed(sheet: Sheet, places: Sequence[int]) -> None:
    """Two runs with one seed would count twice if its column, such as `trainer.seed`, were missed."""
    if found := [
        place for place in places if "seed" in plain(sheet.headings[place]) and any(sheet.column(place))
    ]:
        cures = [*(("--seed", sheet.headings[place]) for place in found), _each("--ignore", sheet, found)]
        raise sheet.refusal(
            f"no column is called seed, but {sheet.headings[found[0]]!r} may be it", cures=cures
        )


def _require_no_bare_seeds(sheet: Sheet, choices: Choices) -> None:
    numbers = [heading for heading in sheet.headings if whole_number(heading) is not None]
    if len(numbers) > 1 and not choices.metric:
        header = ",".join(f"seed {heading}" if heading in numbers else heading for heading in sheet.headings)
        raise sheet.refusal(
            f"headings such as {numbers[0]} could be seeds, epochs or sizes. If they are seeds, make the "
            f"header\n  {header}"
        )


def _require_distinct(sheet: Sheet, arms: Sequence[str]) -> None:
    if len(set(arms)) < len(arms):
        raise sheet.refusal(f"two columns are called {max(arms, key=arms.count)!r}; rename one")


def _numbers_rows(sheet: Sheet, place: int) -> bool:
    return sheet.is_index(place) and len(set(sheet.column(place))) == len(sheet.rows)


def _has_fractions(sheet: Sheet, place: int) -> bool:
    return any(NUMBER.fullmatch(cell) and whole_number(cell) is None for cell in sheet.column(place))


def _partition(cells: Sequence[str]) -> tuple[int, ...]:
    """Equal for two columns that group the rows alike."""
    groups: dict[str, int] = {}
    return tuple(groups.setdefault(cell, len(groups)) for cell in cells)


def _each(flag: str, sheet: Sheet, places: Sequence[int]) -> list[str]:
    return [word for place in places for word in (flag, sheet.headings[place])]
