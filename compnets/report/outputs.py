"""The files that a check's results can be written to."""

import os
from dataclasses import dataclass
from pathlib import Path

from compnets._support.errors import CompnetsError
from compnets._support.files import require_writable, write_atomically, write_json
from compnets.engine.results.result import Report
from compnets.report.github import annotations, markdown_summary
from compnets.report.junit import junit_xml


@dataclass(frozen=True)
class Outputs:
    """They are refused when this is made, before the work that would fill them."""

    json: Path | None = None
    junit: Path | None = None
    markdown: Path | None = None
    github: bool = False

    def __post_init__(self) -> None:
        files = [file for file in (self.json, self.junit, self.markdown) if file]
        for index, file in enumerate(files):
            require_writable(file)
            is_stream = file.exists() and not file.is_file()
            if not is_stream and file.resolve() in map(Path.resolve, files[:index]):
                raise CompnetsError(f"{file} is named for two outputs; give each a file of its own")

    def write(self, report: Report, project: Path) -> None:
        """`project` is the folder in which the check ran."""
        if self.json:
            write_json(self.json, report.to_dict())
        if self.junit:
            write_atomically(self.junit, junit_xml(report, project))
        if self.markdown:
            write_atomically(self.markdown, markdown_summary(report).encode())
        if self.github:
            _tell_github(report, project)


def _tell_github(report: Report, project: Path) -> None:
    repository = Path(os.environ.get("GITHUB_WORKSPACE") or project)
    for command in annotations(report, project, repository):
        print(command)
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with Path(summary).open(
                "a", encoding="utf-8"
            ) as file:  # the step's other commands write here too
                file.write(f"\n{markdown_summary(report)}")
        except OSError as error:
            raise CompnetsError(f"cannot write {summary}: {error.strerror}") from error
