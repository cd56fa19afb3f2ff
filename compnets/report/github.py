"""A check's results for GitHub Actions: annotations at the faulty lines, and a summary in Markdown."""

import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from compnets.engine.results.result import Report, Result
from compnets.report.checks import cause, grid, place_of, tally, verdict

# The runner's escapes. A property ends at a comma or a colon, too.
_IN_A_MESSAGE = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_IN_A_PROPERTY = _IN_A_MESSAGE | str.maketrans({":": "%3A", ",": "%2C"})

_MARKS = {"proved": "✅", "bounded": "✅", "passed": "✅", "expected failure": "☑️", "inconclusive": "❓"}
_FAILED = "❌"
_LONGEST_SUMMARY = 900_000  # bytes; GitHub drops a step's whole summary past 1 MiB


def annotations(report: Report, project: Path, repository: Path) -> list[str]:
    """A workflow command for each result that fails the gate. Files are named from `repository`."""
    commands = []
    for result in report.results:
        if result._standing == "passed":
            continue
        file, line = place_of(result, project, repository)
        properties = {"file": file, "line": line, "title": f"{result.law}: {verdict(result)}"}
        listed = [
            f"{key}={str(value).translate(_IN_A_PROPERTY)}" for key, value in properties.items() if value
        ]
        commands.append(f"::error {','.join(listed)}::{str(result).translate(_IN_A_MESSAGE)}")
    return commands


@contextmanager
def commands_paused() -> Iterator[None]:
    """Within this, the runner takes no printed line for a command, whatever a model or a name says."""
    token = secrets.token_hex(16)
    print(f"::stop-commands::{token}", flush=True)
    try:
        yield
    finally:
        print(f"::{token}::", flush=True)


def markdown_summary(report: Report) -> str:
    """Each subject against each law, and then each result that did not simply pass."""
    laws, cells = grid(report)
    lines = [["Subject", *map(_code_cell, laws)], ["---"] * (1 + len(laws))]
    for subject, results in cells.items():
        marks = (", ".join(_marked(result) for _, result in results.get(law, ())) for law in laws)
        lines.append([_code_cell(subject), *marks])
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    parts = [f"## compnets: {report.outcome}\n", f"{tally(report)}\n", table]
    room = _LONGEST_SUMMARY - len(table.encode(errors="replace"))
    for result in report.results:
        if verdict(result) in ("proved", "bounded", "passed"):
            continue
        section = _section(result)
        room -= len(section.encode(errors="replace"))
        if room < 0:
            parts.append("The other results are left out for lack of room.\n")
            break
        parts.append(section)
    return "\n".join(parts).encode(errors="backslashreplace").decode()


def _marked(result: Result) -> str:
    return f"{_MARKS.get(verdict(result), _FAILED)} {verdict(result)}"


def _section(result: Result) -> str:
    heading = f"### {_marked(result)}: {_code(result.law)} of {_code(result.subject)}"
    if verdict(result) == "expected failure":
        return f"{heading}\n\n{_code(cause(result))}\n"
    fence = _ticks(str(result), least=3)
    return f"{heading}\n\n{fence}text\n{result}\n{fence}\n"


def _code(text: str) -> str:
    """Only in a code span does GitHub make no link, mention or emoji of a text."""
    line = " ".join(text.split())
    ticks = _ticks(line, least=1)
    return f"{ticks} {line} {ticks}" if "`" in line or not line else f"`{line}`"


def _code_cell(text: str) -> str:
    return _code(text).replace("|", r"\|")


def _ticks(text: str, least: int) -> str:
    """More backticks than any run of them in the text, which therefore cannot close them."""
    return "`" * max(least, 1 + max(map(len, re.findall("`+", text)), default=0))
