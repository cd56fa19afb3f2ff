"""Which column is which: what the user's flags name, and then the usual names that the manual lists."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from compnets._support.errors import unknown
from compnets.protocols.comparison.sheet import NUMBER, Sheet

Repeats = Literal["first", "last", "mean"]

# The usual names, as `plain` spells them.
ARMS = ("arm", "variant", "method", "model", "condition", "group")
SEEDS = ("seed", "randomseed")
RUNS = ("run", "runid", "runname", "name", "trial")  # they tell runs apart, but pair none
STEPS = ("epoch", "step", "globalstep", "trainerglobalstep", "iteration", "iter")
STATES = ("state", "status")
KINDS = ("dataset", "task", "split", "tag", "metric")  # scores of two kinds are not replicates
CLOCKS = ("runtime", "duration", "created", "starttime", "endtime", "walltime", "timestamp")
NOTES = ("note", "notes", "remarks", "comment", "comments")
SUMMARIES = ("mean", "average", "avg", "median", "std", "sum", "total", "grandtotal", "all", "diff", "delta")
HIGHER_IS_BETTER = re.compile(
    r"(train|val|valid|validation|dev|eval|test)?(score|top[15]|(top[15])?acc(uracy)?[15]?)"
)
SEED_HEADING = re.compile(r"seed([0-9]{1,18})")

_PREFIX = re.compile(r"^(params|metrics|config|summary|hparams|tags(\.mlflow)?)[./]")  # as trackers export
_SETTING = re.compile(r"(params|config|hparams|tags)[./]|(summary\.)?_")


@dataclass(frozen=True, kw_only=True)
class Choices:
    """What the user said of the table."""

    baseline: str | None = None
    metric: str | None = None
    higher_is_better: bool | None = None
    arm: Sequence[str] = ()
    seed: str | None = None
    block: str | None = None
    components: Sequence[str] = ()
    where: Mapping[str, str] = field(default_factory=dict)
    ignore: Sequence[str] = ()
    repeats: Repeats | None = None
    same_scale: bool = False

    def is_header(self, cells: list[str]) -> bool:
        """One known word may be a title's, so it takes two."""
        given = (self.baseline, self.metric, self.seed, self.block, *self.arm, *self.components, *self.where)
        known = {*ARMS, *SEEDS, *RUNS, *STEPS, *STATES, *(plain(name) for name in given if name)}
        words = set(map(plain, cells))
        found = [w for w in words if w in known or HIGHER_IS_BETTER.fullmatch(w) or SEED_HEADING.fullmatch(w)]
        return len(found) > 1


def short(heading: str) -> str:
    """Without a tracker's prefix."""
    return _PREFIX.sub("", heading)


def plain(heading: str) -> str:
    """Without a tracker's prefix, capitals, a percent sign or what parts the words."""
    return re.sub(r"[\s_./@%()\[\]-]", "", short(heading).casefold())


def place_of(sheet: Sheet, name: str) -> int:
    """The column that a flag names. Only case and a tracker's prefix may be left out."""
    for spelling in (str, str.casefold, lambda heading: short(heading).casefold()):
        wanted = name if spelling is str else name.casefold()
        if places := [place for place, each in enumerate(sheet.headings) if spelling(each) == wanted]:
            return _only(sheet, places, repr(name))
    raise sheet.refusal(str(unknown("column", name, sheet.headings)))


class Columns:
    """Hands out each column of a sheet once. `free` are those that have no part yet."""

    def __init__(self, sheet: Sheet) -> None:
        self.sheet = sheet
        self.free = list(range(len(sheet.headings)))

    def take(self, places: Collection[int]) -> list[int]:
        self.free = [place for place in self.free if place not in places]
        return list(places)

    def named(self, *names: str | None) -> list[int]:
        return self.take([place_of(self.sheet, name) for name in names if name])

    def usual(self, names: Sequence[str]) -> list[int]:
        """The free columns with these names that hold anything, in the order of the names."""
        filled = [place for place in self.free if any(self.sheet.column(place))]
        return self.take([p for name in names for p in filled if plain(self.sheet.headings[p]) == name])

    def one_usual(self, names: Sequence[str], flag: str) -> list[int]:
        places = self.usual(names)
        return [_only(self.sheet, places, f"the {names[0]}", flag)] if places else []

    def metric(self, arms: Sequence[str], higher_is_better: bool | None) -> int:
        """The column called `score`, or else the only one that could have been measured."""
        sheet = self.sheet
        measured = [
            place
            for place in self.free
            if not _SETTING.match(sheet.headings[place]) and plain(sheet.headings[place]) not in CLOCKS
            if any(sheet.column(place)) and not sheet.is_index(place)
        ]
        called = [place for place in measured if HIGHER_IS_BETTER.fullmatch(plain(sheet.headings[place]))]
        scores = [place for place in called if plain(sheet.headings[place]) == "score"]
        numeric = [place for place in measured if any(map(NUMBER.fullmatch, sheet.column(place)))]
        if called and higher_is_better is False:  # then a loss may be meant
            rivals = sorted({*called, *numeric})
        elif called:  # a setting, such as the learning rate, has one value in each arm
            rivals = scores or sorted(
                {*called, *(p for p in numeric if varies_within(sheet.column(p), arms))}
            )
        else:
            rivals = [p for p in measured if re.search("[0-9]|nan", " ".join(sheet.column(p)), re.IGNORECASE)]
            rivals = [place for place in rivals if len(set(sheet.column(place))) > 1] or rivals
        if not rivals:
            raise sheet.refusal(
                f"no column of scores is among {', '.join(sheet.headings)}; give --metric COLUMN"
            )
        return self.take([_only(sheet, rivals, "the score", "--metric")])[0]


def varies_within(cells: Sequence[str], groups: Sequence[object]) -> bool:
    pairs = {(group, cell) for group, cell in zip(groups, cells, strict=True) if cell}
    return len(pairs) > len({group for group, _ in pairs})


def _only(sheet: Sheet, places: Sequence[int], what: str, flag: str | None = None) -> int:
    """Copies of a column, as a tracker has them under `config` and `summary`, are one."""
    if len({tuple(sheet.column(place)) for place in places}) == 1:
        return places[0]
    headings = [sheet.headings[place] for place in places]
    if len(set(headings)) < len(headings):
        twice = max(headings, key=headings.count)
        raise sheet.refusal(f"two columns are called {twice!r}; rename one")
    cause = f"{what} could be {' or '.join(map(repr, headings))}"
    if flag is None:
        raise sheet.refusal(f"{cause}; write the heading in full")
    raise sheet.refusal(cause, cures=[(flag, heading) for heading in headings])
