"""Whether an ablation's arms were matched."""

import math

from compnets.protocols.ablation.design import CONTROL, FULL, Design
from compnets.protocols.verdicts.audit import (
    Arms,
    Check,
    Result,
    check,
    differing,
    replicates,
    same_steps,
    same_weights,
    unobserved,
)

_TOLERANCE = 0.05  # how closely parameters and compute must match
_MOST_OVERLAP = 0.5  # of the test inputs, in a fixed training set


def audit(design: Design, cells: Arms) -> list[Check]:
    full, costs = cells[FULL], design.costs
    alike = {arm: each for arm, each in cells.items() if not (arm == CONTROL and design.own_control)}
    checks = [
        same_weights(alike, FULL),
        check(
            "arms see the same data in the same order",
            differing(cells, FULL, _same_data),
            unobserved(cells, "saw_every_batch"),
        ),
        _budget(design, cells),
    ]
    if CONTROL in cells:
        matched = math.isclose(costs[CONTROL]["parameters"], costs[FULL]["parameters"], rel_tol=_TOLERANCE)
        checks.append(
            check("the control has the full model's parameters, within 5%", [] if matched else [CONTROL])
        )
    if design.test_overlap is not None:
        claim = f"most test inputs are new ({design.test_overlap:.0%} are in the training set)"
        checks.append(check(claim, ["the data"] if design.test_overlap > _MOST_OVERLAP else []))
    checks += replicates(cells, FULL)
    for name in design.components:
        changed = all(cell["bypasses"][name]["changed"] for cell in full)
        checks.append(check("the bypass changes the output", [] if changed else [FULL]) | {"component": name})
    return checks


def _budget(design: Design, cells: Arms) -> Check:
    if design.match == "steps":
        return same_steps(cells, FULL)
    if design.match == "loss":
        missed = differing(cells, FULL, lambda cell, _: cell["training_loss"] <= design.target_loss)
        return check("arms reach the target loss", missed)
    spent = {arm: each[0]["steps"] * design.costs[arm]["flops"] for arm, each in cells.items()}
    unequal = [arm for arm in cells if not math.isclose(spent[arm], spent[FULL], rel_tol=_TOLERANCE)]
    return check("arms use the same compute, within 5%", unequal)


def _same_data(a: Result, b: Result) -> bool:
    if a["test_data"] != b["test_data"]:
        return False
    if "observed" in a and not (a["observed"]["partial"] or b["observed"]["partial"]):
        seen = [(cell["observed"]["batches"], cell["observed"]["checksum"]) for cell in (a, b)]
        if seen[0] != seen[1]:
            return False
    return all(a["data"][step] == b["data"][step] for step in a["data"].keys() & b["data"].keys())
