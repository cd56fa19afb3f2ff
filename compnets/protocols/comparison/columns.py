"""Which column of a table of runs is the arm, the seed, the score or the state of a run."""

import re
from collections.abc import Collection, Sequence

from compnets._support.errors import unknown
from compnets._support.number_cells import whole_number
from compnets.protocols.comparison.sheet import NUMBER, Sheet

ARMS = (
    *("arm", "variant", "condition", "treatment", "method", "model", "modelname", "ablation", "group"),
    *("system", "setting", "architecture", "arch", "config", "experiment", "name", "runname"),
)
SEEDS = (
    *("seed", "randomseed", "rngseed", "manualseed", "randomstate", "seedeverything", "seeds"),
    *("trainseed", "trainingseed", "runseed", "seedid", "seedno", "seednumber"),
)
SCORES = ("score", "metric", "value", "result")
STATES = ("state", "status", "runstatus")
# Numbers that are about a run, and are not its score.
_BOOKKEEPING = re.compile(
    r"|unnamed\d*|index|no|n|row|(run|experiment|job)?(id)?|trial|rep|repeat|replicate|fold|(global)?steps?"
    r"|epochs?|.*(time|timestamp|date)|duration|seconds|created|updated|gpucount"
)
# What is worked out from the runs, and stands beside or under them.
DERIVED = re.compile(
    r"mean|avg|average|median|std|stdev|stddev|sd|sem|se|stderr|var|variance|min|max|sum|(grand)?totals?"
    r"|count|n|ci(95)?|diff|difference|delta|\u03b4|gain|effect|mittelwert|summe|gesamt"
)
SEED_HEADING = re.compile(r"(seed|s|run|trial|rep)?(?P<seed>[0-9]+)|.*seed(?P<named>[0-9]+)")
_SETTINGS = re.compile(r"(params|config|hparams|args|tags)[./]", re.IGNORECASE)
_NAMESPACE = re.compile(r"^(params|metrics|config|summary|hparams|args|tags(\.mlflow)?)[./]", re.IGNORECASE)
_UNIT = re.compile(r"(?<=.)\s*[(\[].*[)\]]$")
_ON = ("1", "1.0", "true", "yes", "y", "on", "enabled", "wahr", "vrai", "\u2713", "\u2714")
_OFF = ("0", "0.0", "false", "no", "n", "off", "disabled", "falsch", "faux", "\u2717", "\u2718")
SWITCH = dict.fromkeys(_ON, True) | dict.fromkeys(_OFF, False)


def plain(heading: str) -> str:
    """Without a tracker's prefix, a unit, capitals or punctuation."""
    return re.sub(r"[\W_]", "", _UNIT.sub("", _NAMESPACE.sub("", heading)).lower())


def short(heading: str) -> str:
    return _NAMESPACE.sub("", heading)


def is_header(named: Collection[str], cells: list[str]) -> bool:
    """`named` are the user's own columns and arm. One known word may be a title's, so it takes two."""
    words = [plain(cell) for cell in cells]
    if any(map(NUMBER.fullmatch, cells)):  # then only seeds can be its other headings
        seeds = [whole_number(cell) for cell in cells[1:] if not DERIVED.fullmatch(plain(cell))]
        return words[0] in ("", *ARMS) and len(seeds) > 1 and None not in seeds
    known = {*ARMS, *SEEDS, *SCORES, *STATES, *map(plain, named)}
    return sum(word in known or bool(SEED_HEADING.fullmatch(word)) for word in set(words)) > 1


def named_column(sheet: Sheet, name: str) -> int:
    """The column that a flag names, as it is written or else loosely."""
    for spelling in (str, short, plain, _last_word):
        places = [place for place, each in enumerate(sheet.headings) if spelling(each) == spelling(name)]
        if places:
            return _only(sheet, places, name)
    raise sheet.refusal(str(unknown("column", name, filter(None, sheet.headings))))


def usual_column(sheet: Sheet, names: Sequence[str]) -> int | None:
    """The column with the first of these names that the table has."""
    for spelling in (plain, _last_word):
        for name in names:
            places = [place for place, each in enumerate(sheet.headings) if spelling(each) == name]
            if filled := [place for place in places if any(sheet.column(place))]:
                return _only(sheet, filled, name)
    return None


def column_holding(sheet: Sheet, value: str, taken: Collection[int | None]) -> int | None:
    """The column in which a value stands. A usual heading for arms goes first."""
    places = [
        place
        for place in range(len(sheet.headings))
        if place not in taken and any(is_same(cell, value) for cell in set(sheet.column(place)))
    ]
    places = [place for place in places if len(set(sheet.column(place))) > 1] or places
    usual = [place for name in ARMS for place in places if plain(sheet.headings[place]) == name]
    if not usual and len({_partition(sheet.column(place)) for place in places}) > 1:
        raise sheet.refusal(f"{value!r} is in {_listed(sheet, places)}. Say which names the arm with --arm")
    return next(iter(usual or places), None)


def score_column(sheet: Sheet, arms: Sequence[str], taken: Collection[int | None]) -> int:
    """The column called score, or else the only one with numbers that could be results."""
    numeric = [
        place for place in range(len(sheet.headings)) if place not in taken and is_numeric(sheet, place)
    ]
    words = {place: plain(sheet.headings[place]) for place in numeric}
    if called := [place for place in numeric if words[place] == "score"]:
        return _only(sheet, called, "score")
    results = [
        place
        for place in numeric
        if not (_BOOKKEEPING.fullmatch(words[place]) or _SETTINGS.match(sheet.headings[place]))
        and not sheet.headings[place].rpartition(".")[2].startswith("_")
    ]
    # A setting, such as the learning rate, has one value in each arm. But so has an accuracy of 1.
    if len(results) > 1:
        fixed = [place for place in results if is_fixed_by_arm(sheet.column(place), arms)]
        results = [p for p in results if p not in fixed or _may_be_a_metric(words[p])] or results
    if len(results) == 1:
        return results[0]
    choices = f"it could be {_listed(sheet, results)}" if results else "no column has numbers for one"
    raise sheet.refusal(f"say which column is the score with --metric COLUMN; {choices}")


def is_about_runs(heading: str) -> bool:
    """Whether a column counts or sums up the runs, and so is no arm."""
    return bool(_BOOKKEEPING.fullmatch(plain(heading)) or DERIVED.fullmatch(plain(heading)))


def is_numeric(sheet: Sheet, place: int) -> bool:
    return any(map(NUMBER.fullmatch, sheet.column(place)))


def is_fixed_by_arm(cells: Sequence[str], arms: Sequence[str]) -> bool:
    pairs = {(arm, cell) for arm, cell in zip(arms, cells, strict=True) if cell}
    return len(pairs) == len({arm for arm, _ in pairs})


def switch_columns(sheet: Sheet, taken: Collection[int | None]) -> list[int]:
    """The columns that say of something whether it was on, and have both answers."""
    return [
        place
        for place, heading in enumerate(sheet.headings)
        if place not in taken
        and not _BOOKKEEPING.fullmatch(plain(heading))
        and {SWITCH.get(cell.lower()) for cell in sheet.column(place) if cell} == {True, False}
    ]


def is_same(cell: str, value: str) -> bool:
    """A spreadsheet turns true into TRUE, and 1e-3 into 0.001."""
    try:
        return float(cell) == float(value)
    except ValueError:
        return cell.casefold() == value.strip().casefold()


def _may_be_a_metric(word: str) -> bool:
    return bool(re.search("acc|score|loss|err|f1|auc|ppl|perplexity|bleu|reward|match", word))


def _last_word(heading: str) -> str:
    return plain(heading.rpartition(".")[2])


def _only(sheet: Sheet, places: list[int], name: str) -> int:
    if len({tuple(sheet.column(place)) for place in places}) > 1:
        raise sheet.refusal(f"{name!r} could mean {_listed(sheet, places)}. Name one in full, or rename one")
    return places[0]


def _partition(cells: Sequence[str]) -> tuple[int, ...]:
    """Equal for two columns that group the rows alike."""
    groups: dict[str, int] = {}
    return tuple(groups.setdefault(cell, len(groups)) for cell in cells)


def _listed(sheet: Sheet, places: Sequence[int]) -> str:
    return " or ".join(repr(sheet.headings[place]) for place in places)
