"""`compnets report`."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path

from compnets._support.errors import CompnetsError
from compnets._support.files import read_versioned, write_atomically


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=Path, metavar="DIR | FILE", help="a run's folder, or the JSON of `check` or `replay`"
    )
    parser.add_argument("--out", type=Path, metavar="FILE", help="default: DIR/report.html, or FILE as .html")


def run(args: Namespace) -> int:
    source: Path = args.folder
    if source.is_dir():
        page, text = args.out or source / "report.html", _page_of_runs(source)
    elif source.exists():
        page, text = args.out or source.with_suffix(".html"), _page_of_check(source)
    else:
        raise CompnetsError(
            f"{source} is not a folder or a file; give what a run had as --out, or a check as --json"
        )
    write_atomically(page, text.encode())
    print(page)
    return 0


def _page_of_check(file: Path) -> str:
    from compnets.report.check_page import render_check_page
    from compnets.report.checks import read_report

    return render_check_page(file.stem, read_report(file))


def _page_of_runs(root: Path) -> str:
    from compnets._support.tables import write_table
    from compnets.protocols.verdicts.claims import CLAIMS_FORMAT, as_shown
    from compnets.protocols.verdicts.findings import Findings
    from compnets.protocols.verdicts.findings_tables import write_tables
    from compnets.report.html import render_page

    title = root.resolve().name
    claims, runs = {}, {}
    for folder in _folders(root):
        name = title if folder == root else folder.relative_to(root).as_posix()
        if (folder / "claims.json").is_file():
            claims[name] = read_versioned(
                folder / "claims.json", CLAIMS_FORMAT, ("scale", "claims", "faults")
            )
            claims[name]["claims"] = as_shown(claims[name]["claims"])
            write_table(folder, "claims", claims[name]["claims"])
        if (folder / "result.json").is_file():
            runs[name] = Findings.read(folder).to_dict()
            write_tables(folder, runs[name])
        elif (folder / "experiment.json").is_file():
            runs[name] = Findings(
                "inconclusive", "This run has not finished. Start it again to resume it."
            ).to_dict()
    if not claims and not runs:
        raise CompnetsError(
            f"{root} holds no results: there is no result.json or claims.json in or under it. "
            "For the JSON of a check, name the file"
        )
    return render_page(title, claims, runs)


def _folders(root: Path) -> Iterator[Path]:
    for folder, children, files in os.walk(root):
        is_run = "experiment.json" in files or "result.json" in files
        private = ("cells", "slurm") if is_run else ()  # elsewhere these may be the names of runs
        children[:] = sorted(name for name in children if name not in private and not name.startswith("."))
        yield Path(folder)
