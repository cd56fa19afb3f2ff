"""What every view of a check's results shares: reading its JSON, and the words for each result."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from compnets._support.errors import CompnetsError, describe
from compnets._support.files import read_versioned
from compnets._support.outcome import EXIT_STATUS
from compnets.engine.results.result import RESULTS_FORMAT, Counterexample, Proof, Report, Result
from compnets.engine.results.text import result_rows
from compnets.report.sides import sides_of

Grid = dict[str, dict[str, list[tuple[int, Result]]]]  # by subject and law, each result with its number


def read_report(path: Path) -> Report:
    """From the JSON of `check` or `replay`. Keys that an earlier release lacked take their defaults."""
    stored = read_versioned(path, RESULTS_FORMAT, ["results"])
    try:
        return Report(tuple(_result(each) for each in stored["results"]))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise CompnetsError(f"{path} is damaged: a result cannot be read ({describe(error)})") from error


def _result(stored: Mapping[str, Any]) -> Result:
    found = stored.get("counterexample")
    counterexample = Counterexample(**_known(Counterexample, found)) if found else None
    proof = Proof(**_known(Proof, stored["proof"])) if stored.get("proof") else None
    result = replace(Result(**_known(Result, stored)), counterexample=counterexample, proof=proof)
    if result.evidence == "proved" and not (proof and proof.every_size):  # format 1 had only that word
        result = replace(result, evidence="bounded")
    if result.outcome not in EXIT_STATUS or not all(isinstance(x, str) for x in (result.subject, result.law)):
        raise ValueError("it needs a subject, a law and one of the four outcomes")
    details(result)  # these raise on a field of the wrong kind
    if counterexample:
        sides_of(counterexample)
    return result


def _known(kind: type, stored: Mapping[str, Any]) -> dict[str, Any]:
    """A later release may add keys without changing the format."""
    return {each.name: stored[each.name] for each in fields(kind) if each.name in stored}


def verdict(result: Result) -> str:
    """A word or three, which tell a proof from a search and an expected failure from a fault."""
    if result.expected_failure and result.outcome == "falsified":
        return "expected failure"
    if result.expected_failure and result.outcome == "passed":
        return "unexpected pass"
    if result.outcome == "passed" and result.evidence in ("proved", "bounded"):
        return result.evidence
    return result.outcome


def details(result: Result) -> list[tuple[str, str]]:
    """The labelled lines that the terminal shows under a result's heading."""
    return [(label, text) for label, text in result_rows(asdict(result)) if text]


def cause(result: Result) -> str:
    """Why a result fails a gate, or was excused, in one line."""
    if verdict(result) == "expected failure":
        return str(result.expected_failure)
    if verdict(result) == "unexpected pass":
        return f"it was expected to fail ({result.expected_failure}), but passes: remove the expectation"
    found = result.counterexample
    if found is None:
        return result.message or result.outcome
    place = f", in {found.submodule}" if found.submodule else ""
    return f"{found.equation} does not hold{place}"


def tally(report: Report) -> str:
    counts = Counter(verdict(result) for result in report.results)
    return ", ".join(f"{count} {word}" for word, count in counts.items()) or "no law was checked"


def grid(report: Report) -> tuple[list[str], Grid]:
    """The laws in their first order, and each subject's results. It may state one law several times."""
    cells: Grid = {}
    for number, result in enumerate(report.results, 1):
        cells.setdefault(result.subject, {}).setdefault(result.law, []).append((number, result))
    return list(dict.fromkeys(result.law for result in report.results)), cells


def place_of(result: Result, project: Path, root: Path) -> tuple[str | None, int | None]:
    """The file under `root`, and if possible the line, to open for a check that ran in the folder `project`.

    A fault inside an installed library is laid at the file that names the subject.
    """
    found, target = result.counterexample, result.subject.rpartition(":")[0]
    places = [(found.source, found.line)] if found else []
    for file, line in [*places, (target, None)]:
        if not (file and file.endswith(".py")):
            continue
        path = (project / file).resolve()
        is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        if path.is_relative_to(root.resolve()) and not is_installed:
            return path.relative_to(root.resolve()).as_posix(), line
    return None, None
