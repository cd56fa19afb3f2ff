"""From a violated trial to its counterexample."""

import math
from typing import Any

import torch
from torch import Tensor

from compnets.engine.counterexample.locate import Culprit, locate
from compnets.engine.counterexample.witness import witness_of
from compnets.engine.judge.cases import VARIANT, Trial
from compnets.engine.judge.clause import Clause, Equation
from compnets.engine.judge.comparison import Comparison, Pair
from compnets.engine.judge.judgement import Judgement, Violation
from compnets.engine.probe.profile import Profile
from compnets.engine.results.result import Counterexample
from compnets.engine.results.verdict import Verdict
from compnets.engine.search.shapes import Shapes
from compnets.subjects.display import show_calls
from compnets.subjects.modules import Function

PICTURE = 16  # rows and columns of the two sides that a result keeps, round the worst gap


def accusation(
    profile: Profile, clause: Clause, trial: Trial, judgement: Judgement, unshrunk: Violation | None = None
) -> Verdict:
    if clause.remarks.explain:
        judgement = clause.remarks.explain(trial, judgement)
    case, comparison = clause.scope.prepared(trial.case), judgement.comparison
    witness = witness_of(profile, clause, trial)
    batch, length = Shapes(profile, clause.scope).measure(trial.case)
    calls = [call.inputs for call in comparison.calls] if comparison else [case.x]
    fields: dict[str, Any] = {
        "part": clause.name,
        "equation": clause.statement,
        "length": length,
        "batch": batch,
        "sizes": profile.signature.sizes(case.x),
        "cut": case.cut if clause.scope.cut else None,
        "inputs": show_calls(profile.signature, calls),
        "mode": trial.mode,
        "weights": trial.weights.kind,
        "precision": judgement.precision or profile.sandbox.precision,
        "warm_up": trial.warm_up,
        "half": trial.half,
        "error": None,
        "noise": None,
    }
    remarks = [judgement.message, clause.remarks.detail(case) if clause.remarks.detail else ""]
    if gates := trial.weights.gates:
        remarks.append(f"it shows once {', '.join(gates)} is no longer zero")
    if comparison and judgement.output:
        fields |= _gap(comparison, judgement.output, judgement)
        pair = comparison.pairs[judgement.output]
        if judgement.position is None:
            remarks.append(f"the sides have shapes {list(pair.left.shape)} and {list(pair.right.shape)}")
        elif clause.remarks.owner:
            remarks.append(f"the worst is in {clause.remarks.owner(judgement.position)}")
    culprit = locate(profile, clause, trial, judgement)
    if unshrunk and isinstance(clause, Equation) and clause.inner and culprit and not culprit.place.submodule:
        # A test of inner values is weaker than the law, and can be blind on the smallest case.
        culprit = locate(profile, clause, *unshrunk) or culprit
    if culprit:
        fields |= _where(profile, culprit)
    found = Counterexample(**(fields | dict(judgement.fields)))
    message = "; ".join(filter(None, (*remarks, clause.remarks.hint, clause.remarks.advice(trial))))
    return Verdict("inconclusive" if clause.remarks.doubtful else "falsified", message, found, witness)


def _gap(comparison: Comparison, name: str, judgement: Judgement) -> dict[str, Any]:
    output, _, suffix = name.partition(VARIANT)
    pair, position = comparison.pairs[name], judgement.position
    fields = {"output": output, "element": comparison.elements.get(suffix)}
    if position is None:
        return fields
    return fields | {
        "position": list(position),
        "left": _finite_or_none(float(pair.left[position])),
        "right": _finite_or_none(float(pair.right[position])),
        "error": abs(float(pair.gap[position])),
        "noise": judgement.noise,
        "picture": _picture(pair, position),
    }


def _where(profile: Profile, culprit: Culprit) -> dict[str, Any]:
    place = culprit.place
    part = profile.sandbox.module.get_submodule(place.submodule)
    named = part.function if isinstance(part, Function) else type(part)
    return {
        "submodule": place.submodule,
        "before": culprit.before,
        "submodule_class": getattr(named, "__name__", type(named).__name__),
        "source": place.source,
        "line": place.line,
    }


def _picture(pair: Pair, position: tuple[int, ...]) -> dict[str, Any]:
    """A plane through the worst gap: along time if there is any, and along the widest other dimension."""
    by_size = sorted(range(len(position)), key=lambda dim: (dim != pair.time_dim, -pair.left.shape[dim]))
    dims = by_size[:2]
    starts = {d: max(0, min(position[d] - PICTURE // 2, pair.left.shape[d] - PICTURE)) for d in dims}
    window = tuple(
        slice(starts[d], starts[d] + PICTURE) if d in dims else at for d, at in enumerate(position)
    )

    def rows(side: Tensor) -> list[list[float | None]]:
        plane = torch.atleast_2d(side[window]).cpu().double()
        plane = plane.T if dims != sorted(dims) else plane
        return [[_finite_or_none(value) for value in row] for row in plane.tolist()]

    return {
        "dims": dims,
        "starts": [starts[d] for d in dims],
        "left": rows(pair.left),
        "right": rows(pair.right),
    }


def _finite_or_none(value: float) -> float | None:
    return value if math.isfinite(value) else None
