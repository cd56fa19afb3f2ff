"""The checks that a protocol makes of its own run. What was not observed is never said to hold."""

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations, starmap
from typing import Any

Result = Mapping[str, Any]
Arms = Mapping[str, Sequence[Result]]  # each arm's results, in the same order of seeds
Check = dict[str, Any]

_OK = {"yes": True, "no": False, "not checked": None}


def check(claim: str, failed_in: Sequence[str], unseen_in: Sequence[str] = ()) -> Check:
    """A row of the audit, from the arms in which the claim is false and those that were not fully seen."""
    answer = "not checked" if unseen_in else "yes"
    if failed_in:
        answer = "no"
    row = {"check": claim, "component": None, "ok": _OK[answer]}
    return row | {"answer": answer, "failed_in": ", ".join(failed_in)}


def differing(cells: Arms, reference: str, same: Callable[[Result, Result], bool]) -> list[str]:
    """The arms that are not like `reference` on some seed."""
    return [arm for arm, each in cells.items() if not all(map(same, each, cells[reference]))]


def unobserved(cells: Arms, what: str) -> list[str]:
    """The arms that a user's loop trained partly out of sight. Our own loop needs no watching."""
    return [
        arm for arm, each in cells.items() if any("observed" in c and not c["observed"][what] for c in each)
    ]


def same_weights(cells: Arms, reference: str) -> Check:
    unlike = differing(cells, reference, lambda a, b: a["initial_weights"] == b["initial_weights"])
    return check("arms start from the same weights", unlike, unobserved(cells, "saw_start"))


def same_steps(cells: Arms, reference: str) -> Check:
    def same(a: Result, b: Result) -> bool:
        first, second = a.get("observed", {}), b.get("observed", {})
        if first.get("partial") or second.get("partial"):
            return True
        counts = ("optimiser_steps", "other_steps")
        return a["steps"] == b["steps"] and all(first.get(name) == second.get(name) for name in counts)

    unequal, unseen = differing(cells, reference, same), unobserved(cells, "saw_every_step")
    return check("arms take the same number of steps", unequal, unseen)


def replicates(cells: Arms, reference: str) -> list[Check]:
    """Whether the seeds are independent runs. A loop that seeds itself gives them all one order of data."""
    distinct = {(cell["initial_weights"], cell["checksum"]) for cell in cells[reference]}
    alike = [] if len(distinct) == len(cells[reference]) else [reference]
    checks = [check("seeds differ in their weights or their data", alike)]
    observed = {
        arm: [cell["observed"] for cell in each] for arm, each in cells.items() if "observed" in each[0]
    }
    if not observed:
        return checks
    shared = [arm for arm, each in observed.items() if any(starmap(_share_a_stream, combinations(each, 2)))]
    unseen = [arm for arm, each in observed.items() if not all("streams" in seen for seen in each)]
    claim = "each seed trains on its own random numbers (seed fit's trainer with cell.seed)"
    return [*checks, check(claim, shared, unseen)]


def _share_a_stream(first: Result, second: Result) -> bool:
    """A stream that stood at one place for both matters if they drew from it, or got the same batches."""
    same_batches = first.get("batches") and first["checksum"] == second.get("checksum")
    streams = zip(first.get("streams", ()), second.get("streams", ()), first.get("drew", ()), strict=False)
    return any(a == b and (drew or same_batches) for a, b, drew in streams)


def remarks(checks: Sequence[Check]) -> list[str]:
    """Sentences for the checks that failed or could not be made."""
    sentences = [
        f"audit failed ({row['component'] or row['failed_in']}): it is not true that {row['check']}."
        for row in checks
        if row["ok"] is False
    ]
    if unseen := [row["check"] for row in checks if row["ok"] is None]:
        sentences.append(f"not checked, since fit trained partly out of sight: {'; '.join(unseen)}.")
    return sentences
