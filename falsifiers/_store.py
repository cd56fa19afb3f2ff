"""The committed results: each run's findings, and where they came from. The docs are written from them."""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from compnets import CompnetsError
from compnets.protocols import Findings, judge_claims
from falsifiers import FALSIFIERS, paper_of

RESULTS = Path(__file__).with_name("results")
PROVENANCE_FORMAT = 1

_DIGITS = 6  # more than any figure that is shown, and half the size of a float's 17


def keep(folder: Path, commit: str, scale: str) -> None:
    """Replace what is kept of an experiment by the finished runs in its results folder."""
    claims = folder / "claims.json"  # which an experiment that was stopped between two runs lacks
    if claims.is_file() and (made := json.loads(claims.read_bytes())["scale"]) != scale:
        raise CompnetsError(f"{folder} is at {made} scale; give --scale {made}")
    runs = {file.parent.name: file for file in sorted(folder.glob("*/result.json"))}
    documents = {run: json.loads(file.read_bytes(), parse_float=_rounded) for run, file in runs.items()}
    files = [file for run in runs for file in sorted((folder / run).glob("cells/*/*/cell.json"))]
    cells = [json.loads(file.read_bytes()) for file in files]
    if not cells:
        raise CompnetsError(f"{folder} has no finished cell")
    provenance = {
        "format": PROVENANCE_FORMAT,
        "commit": commit,
        "scale": scale,
        "minutes": round(sum(cell["seconds"] for cell in cells) / 60, 1),
        "environment": cells[0]["environment"],
    }
    home = RESULTS / folder.name
    shutil.rmtree(home, ignore_errors=True)
    for run, document in documents.items():
        (home / run).mkdir(parents=True)
        (home / run / "result.json").write_text(json.dumps(document, separators=(",", ":")) + "\n")
    (home / "provenance.json").write_text(json.dumps(provenance, indent=1) + "\n")


def _rounded(number: str) -> float:
    return float(f"{float(number):.{_DIGITS}g}")


def provenance_of(name: str) -> dict[str, Any]:
    """Empty for an experiment of which nothing is kept."""
    file = RESULTS / name / "provenance.json"
    found: dict[str, Any] = json.loads(file.read_bytes()) if file.is_file() else {}
    return found


def findings_of(name: str) -> dict[str, Findings]:
    """With those of the experiment that it builds on."""
    earlier = getattr(FALSIFIERS[name], "BUILDS_ON", None)
    own = {file.parent.name: Findings.read(file.parent) for file in (RESULTS / name).glob("*/result.json")}
    return findings_of(earlier) | own if earlier else own


def judged(name: str, out: Path) -> list[dict[str, Any]]:
    """Today's claims on the kept findings. If there are any, it writes `claims.json` under `out`."""
    module, made = FALSIFIERS[name], provenance_of(name)
    if not made:
        with TemporaryDirectory() as nowhere:
            return judge_claims(module.CLAIMS, {}, scale="", out=nowhere).rows
    verdicts = judge_claims(
        module.CLAIMS, findings_of(name), scale=made["scale"], out=out / name, paper=paper_of(module)
    )
    if verdicts.faults:
        raise CompnetsError(f"the kept results of {name} are not sound: {verdicts.faults[0]}")
    return verdicts.rows
