"""What to check of a target, from flags or from `[tool.compnets]` in pyproject.toml. It imports no torch."""

import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from compnets._support.errors import CompnetsError, unknown
from compnets._support.text_files import read_text

PROJECT_FILE = "pyproject.toml"

_LARGEST = 2**20  # bytes


@dataclass(frozen=True)
class Settings:
    """Each field but the first is a flag of `compnets check`."""

    target: str
    laws: Sequence[str] = ()
    expected_failures: Mapping[str, str] = field(default_factory=dict)
    axes: Mapping[str, str] = field(default_factory=dict)
    roles: Mapping[str, str] = field(default_factory=dict)
    ranges: Mapping[str, Any] = field(default_factory=dict)
    slots: Mapping[str, Any] = field(default_factory=dict)
    channels: Sequence[str] = ()
    branches: Sequence[str] = ()
    model: str | None = None
    tokens: int | None = None
    features: int | None = None
    pad: int | None = None
    max_len: int | None = None
    weights: Path | None = None
    group: str | None = None
    alphabet: Literal["generators", "group"] | list[int] | None = None
    seed: int | None = None
    effort: float = 1.0
    timeout: float | None = None
    gpu: bool = False
    require_proof: bool | Literal["proved", "bounded"] = False
    no_weights: bool = False

    @property
    def named_laws(self) -> list[str]:
        """With those that other settings ask for. If there are none, the subject decides."""
        laws = list(dict.fromkeys(self.laws or ["homomorphism"] * bool(self.group)))
        if self.branches and "passthrough" not in laws:
            laws.append("passthrough")
        if self.channels and laws and not any(law.startswith("channels-") for law in laws):
            laws.append("channels-alive")
        return laws

    def overridden(self, flags: Mapping[str, Any]) -> "Settings":
        """With the flags that were given. Their expected failures add to those of laws still checked."""
        settings = self
        if "tokens" in flags or "features" in flags:
            settings = replace(settings, tokens=None, features=None)
        expected = _still_checked(self.expected_failures, flags.get("laws"))
        expected |= flags.get("expected_failures", {})
        return replace(settings, **{**flags, "expected_failures": expected})


def pair(text: str, default: str) -> tuple[str, str]:
    """From KEY=VALUE, or KEY alone."""
    key, _, value = text.partition("=")
    return key, value or default


def _still_checked(expected: Mapping[str, str], laws: Sequence[str] | None) -> dict[str, str]:
    if not laws or any(":" in law for law in laws):  # a law in a file has no name until it is imported
        return dict(expected)
    names = {re.split("[=,]", law)[0] for law in laws}
    return {law: reason for law, reason in expected.items() if law in names}


def _is_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(each, str) and each.strip() for each in value)


def _is_alphabet(value: object) -> bool:
    if isinstance(value, list):
        return all(type(each) is int for each in value)
    return value in ("generators", "group")


# What each key takes. `type(...) is` keeps true and false from passing as numbers.
_NAMES = ("a list of names", _is_names)
_TEXT = ("text", lambda value: isinstance(value, str) and bool(value.strip()))
_COUNT = ("a whole number", lambda value: type(value) is int)
_NUMBER = ("a number", lambda value: type(value) in (int, float))
_SWITCH = ("true or false", lambda value: type(value) is bool)
_TABLE = ('a table of reasons, as in { causal = "it is an encoder" }', lambda value: isinstance(value, dict))
_KEYS = {
    "laws": _NAMES,
    "expected-failures": _TABLE,
    "axes": ('a table, as in { x = "batch time _" }', lambda value: isinstance(value, dict)),
    "roles": ('a table, as in { mask = "keep" }', lambda value: isinstance(value, dict)),
    "ranges": ("a table, as in { x = [-10, 10] }", lambda value: isinstance(value, dict)),
    "slots": ('a table, as in { features = ["input_ids", 999] }', lambda value: isinstance(value, dict)),
    "channels": _NAMES,
    "branches": _NAMES,
    "model": _TEXT,
    "tokens": _COUNT,
    "features": _COUNT,
    "pad": _COUNT,
    "max-len": _COUNT,
    "weights": _TEXT,
    "group": _TEXT,
    "alphabet": ('"generators", "group" or a list of elements', _is_alphabet),
    "seed": _COUNT,
    "effort": _NUMBER,
    "timeout": _NUMBER,
    "gpu": _SWITCH,
    "require-proof": ('true, false or "bounded"', lambda value: type(value) is bool or value == "bounded"),
    "no-weights": _SWITCH,
}
_TARGETS = ('a list, as in ["model.py:subject"]', lambda value: isinstance(value, list))


def find_project(folder: Path) -> Path | None:
    """The nearest pyproject.toml, in this folder or above it."""
    files = (each / PROJECT_FILE for each in (folder, *folder.parents))
    return next((file for file in files if file.is_file()), None)


def has_table(file: Path) -> bool:
    """Whether the file is there, is TOML, and has `[tool.compnets]`."""
    try:
        return _table(file) is not None
    except CompnetsError:
        return False


def read_project(file: Path) -> list[Settings]:
    """The settings of each target in `[tool.compnets]`. There are none only if there is no such table."""
    table = _table(file)
    try:
        return [] if table is None else _targets(table)
    except CompnetsError as error:
        raise CompnetsError(f"{file}, [tool.compnets]: {error}") from None


def _table(file: Path) -> object:
    try:
        tools = tomllib.loads(read_text(file, _LARGEST)).get("tool")
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise CompnetsError(f"{file} is not TOML: {error}") from error
    return tools.get("compnets") if isinstance(tools, dict) else None


def _targets(table: object) -> list[Settings]:
    shared = _checked(table, {"targets": _TARGETS, **_KEYS})
    entries = [_entry(each) for each in shared.pop("targets", [])]
    if not entries:  # a gate that checks nothing must not be green
        raise CompnetsError('it lists no target; add targets = ["model.py:subject"]')
    expected = shared.pop("expected_failures", {})
    by_target = {key: value for key, value in expected.items() if isinstance(value, dict)}
    for_all = {key: value for key, value in expected.items() if key not in by_target}
    names = [entry["target"] for entry in entries]
    if strangers := [name for name in by_target if name not in names]:
        raise unknown("target among the expected failures:", strangers[0], names)
    found = []
    for entry in entries:
        own = by_target.get(entry["target"], {}) | entry.get("expected_failures", {})
        for law, reason in (for_all | own).items():
            if not (isinstance(reason, str) and reason.strip()):
                raise CompnetsError(f"the expected failure of {law} needs a reason, as text")
        defaults = Settings(entry["target"], expected_failures=for_all, **shared)
        found.append(defaults.overridden(entry | {"expected_failures": own}))
    return found


def _entry(entry: object) -> dict[str, Any]:
    """A target is its name, or a table with its own settings."""
    settings = _checked(entry if isinstance(entry, dict) else {"target": entry}, {"target": _TEXT, **_KEYS})
    if "target" not in settings:
        raise CompnetsError('a table among the targets needs its name, as in target = "model.py:subject"')
    return settings


def _checked(table: object, keys: Mapping[str, Any]) -> dict[str, Any]:
    """The table by the names of the fields of `Settings`. A key may be spelled with `_` or `-`."""
    if not isinstance(table, dict):
        raise CompnetsError(f"it must be a table, not {table!r}")
    found: dict[str, Any] = {}
    for typed, value in table.items():
        key, name = typed.replace("_", "-"), typed.replace("-", "_")
        if key not in keys:
            raise unknown("key", typed, keys)
        if name in found:
            raise CompnetsError(f"{key} is given twice")
        wanted, is_right = keys[key]
        if not is_right(value):
            raise CompnetsError(f"{typed} must be {wanted}, not {value!r}")
        found[name] = Path(value) if key == "weights" else value
    if "tokens" in found and "features" in found:
        raise CompnetsError("give either tokens or features, not both")
    return found
