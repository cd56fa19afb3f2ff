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
    """Keep the finished runs in an experiment's results folder. Its other kept runs of that scale stay."""
    claims = folder / "claims.json"  # which an experiment that was stopped between two runs lacks
    if claims.is_file() and (made := json.loads(claims.read_bytes())["scale"]) != scale:
        raise CompnetsError(f"{folder} is at {made} scale; give --scale {made}")
    home, provenance = RESULTS / folder.name, provenance_of(folder.name)
    found = {
        file.parent.name: _finished(file.parent, commit) for file in sorted(folder.glob("*/result.json"))
    }
    if {provenance.get("scale"), scale} == {"desk", "large"}:  # large is desk, with a few more runs
        provenance["scale"] = "large"
    elif provenance.get("scale") != scale:
        shutil.rmtree(home, ignore_errors=True)
        provenance = {"format": PROVENANCE_FORMAT, "scale": scale, "runs": {}}
    for run, (document, origin) in found.items():
        (home / run).mkdir(parents=True, exist_ok=True)
        (home / run / "result.json").write_text(json.dumps(document, separators=(",", ":")) + "\n")
        provenance["runs"][run] = origin
    (home / "provenance.json").write_text(json.dumps(provenance, indent=1) + "\n")


def _finished(run: Path, commit: str) -> tuple[Any, dict[str, Any]]:
    """A run's findings, and where they came from."""
    document = json.loads((run / "result.json").read_bytes(), parse_float=_rounded)
    cell = next(run.glob("cells/*/*/cell.json"), None)
    if cell is None or any(each["status"] == "crashed" for each in document["cells"]):
        raise CompnetsError(f"{run} has no cells, or one that crashed")
    return document, {
        "commit": commit,
        "seeds": document["config"]["seeds"],
        "minutes": round(sum(each["seconds"] for each in document["cells"]) / 60, 1),
        "environment": json.loads(cell.read_bytes())["environment"],
    }


def _rounded(number: str) -> float:
    return float(f"{float(number):.{_DIGITS}g}")


def provenance_of(name: str) -> dict[str, Any]:
    """Empty for an experiment of which nothing is kept."""
    file = RESULTS / name / "provenance.json"
    found: dict[str, Any] = json.loads(file.read_bytes()) if file.is_file() else {}
    return found


def findings_of(name: str) -> dict[str, Findings]:
    files = sorted((RESULTS / name).glob("*/result.json"))
    return {file.parent.name: Findings.read(file.parent) for file in files}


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
