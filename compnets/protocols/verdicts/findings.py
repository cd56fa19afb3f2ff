"""What a falsifier found, as it stands in `result.json`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from compnets._support.errors import CheckFailure, CompnetsError
from compnets._support.files import read_versioned, write_json
from compnets._support.outcome import EXIT_STATUS, Outcome
from compnets.protocols.verdicts.findings_tables import render_findings, write_tables

FINDINGS_FORMAT = 1

Row = Mapping[str, Any]


@dataclass(frozen=True)
class Plot:
    """Column `y` of some tables against column `x`, with bars from their columns `low` and `high`.

    There is one line for each value of column `by`. A text `x` gives one point a row. `where` keeps
    only the rows with those values. With `path`, rows are joined in their order, on equal axes.

    >>> Plot("Score against length", "length", "score", by="model", log_x=True).tables
    ('rows',)
    """

    title: str
    x: str
    y: str
    _: KW_ONLY
    by: str | None = None
    tables: Sequence[str] = ("rows",)
    where: Mapping[str, Any] = field(default_factory=dict)
    log_x: bool = False
    log_y: bool = False
    path: bool = False
    guides: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Findings:
    """An outcome and the tables behind it. The runner fills in `experiment`, `config` and `cells`.

    >>> findings = Findings("inconclusive", "The interval straddles the margin.", [{"gain": 0.02}])
    >>> bool(findings), findings.to_dict()["rows"]
    (False, [{'gain': 0.02}])
    """

    outcome: Outcome
    message: str = ""
    rows: Sequence[Row] = ()
    _: KW_ONLY
    tables: Mapping[str, Sequence[Row]] = field(default_factory=dict)
    plots: Sequence[Plot] = ()
    counterexamples: Sequence[Row] = ()
    extra: Mapping[str, Any] = field(default_factory=dict)
    experiment: str = ""
    config: Mapping[str, Any] = field(default_factory=dict)
    cells: Sequence[Row] = ()

    def __post_init__(self) -> None:
        if self.outcome not in EXIT_STATUS:
            raise CompnetsError(f"an outcome is one of {', '.join(EXIT_STATUS)}, not {self.outcome!r}")

    @classmethod
    def read(cls, folder: str | os.PathLike[str]) -> Self:
        """The findings that a run left in its folder."""
        path = Path(folder) / "result.json"
        names = [each.name for each in fields(cls) if each.name != "extra"]
        data = read_versioned(path, FINDINGS_FORMAT, names)
        extra = {key: value for key, value in data.items() if key not in (*names, "format")}
        try:
            data["plots"] = [Plot(**plot) for plot in data["plots"]]
            return cls(**{name: data[name] for name in names}, extra=extra)
        except TypeError as error:
            raise CompnetsError(f"{path} is damaged: {error}") from error

    def to_dict(self) -> dict[str, Any]:
        """What `result.json` holds. The keys of `extra` stand at its top level."""
        data = asdict(self)
        return {"format": FINDINGS_FORMAT, **data.pop("extra"), **data}

    def raise_for_failure(self) -> None:
        """Raise `CheckFailure` unless the outcome is `passed`."""
        __tracebackhide__ = True
        if not self:
            raise CheckFailure(str(self))

    def _write(self, folder: Path) -> None:
        write_tables(folder, self.to_dict())
        write_json(folder / "result.json", self.to_dict())

    def __bool__(self) -> bool:
        return self.outcome == "passed"

    def __str__(self) -> str:
        return render_findings(self.to_dict())
