"""From a violated trial to a counterexample and its evidence, and from saved evidence back to a trial."""

import hashlib
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from compnets._support.errors import CompnetsError
from compnets._support.outcome import Outcome
from compnets.engine.bench import MODES, Bench
from compnets.engine.blame import blame
from compnets.engine.clause import Clause, Example, Trial
from compnets.engine.judge import Finding
from compnets.engine.law import Evidence, Verdict
from compnets.engine.result import Counterexample
from compnets.engine.survey import Survey
from compnets.engine.weights import Weights
from compnets.report.laws import show_input

_PREFIX = "weights/"
_LARGEST_COPY = 64 * 2**20  # bytes; initial weights beyond this are identified by a digest


def accusation(survey: Survey, clause: Clause, trial: Trial, finding: Finding) -> Verdict:
    comparison, position, example = finding.comparison, finding.position, trial.example
    assert comparison is not None
    evidence, culprit = _evidence(survey.bench, clause, trial), blame(survey, clause, trial, finding)
    remarks = [clause.detail(example)] if clause.detail else []
    left = right = error = None
    if position is None:
        remarks.append(
            f"the sides have shapes {list(comparison.left.shape)} and {list(comparison.right.shape)}"
        )
    else:
        left, right = float(comparison.left[position]), float(comparison.right[position])
        error = abs(float(comparison.gap[position]))
        remarks += [f"the worst is in {clause.locate(position)}"] if clause.locate else []
    message = "; ".join(filter(None, (*remarks, clause.hint)))
    counterexample = Counterexample(
        part=clause.name,
        equation=clause.equation,
        length=example.length,
        batch=example.batch,
        mode=trial.mode,
        weights=trial.weights.kind,
        precision=finding.precision,
        error=error,
        noise=None if position is None else finding.noise,
        inputs=list(dict.fromkeys(show_input(x) for x, _ in comparison.calls)),
        cut=example.cut if clause.uses_cut else None,
        warm_up=trial.warm_up,
        position=None if position is None else list(position),
        left=_finite_or_none(left),
        right=_finite_or_none(right),
        **(vars(culprit) if culprit else {}),
    )
    outcome: Outcome = "inconclusive" if clause.doubtful else "falsified"
    return Verdict(outcome, message, counterexample, evidence)


def saved_trial(bench: Bench, evidence: Evidence) -> tuple[Trial, tuple[str, ...]]:
    """The trial, and notes on how the model differs from the one that failed."""
    details, tensors = evidence.details, evidence.tensors
    x, other, inputs = tensors["x"], tensors["other"], bench.subject.inputs
    if inputs.kind == "tokens":
        fits = (
            x.ndim == 2
            and not x.is_floating_point()
            and all(bool((t < inputs.size).all()) for t in (x, other))
        )
    else:
        fits = x.ndim == 3 and x.shape[2] == inputs.size
    if not fits or x.shape != other.shape or details["mode"] not in MODES:
        raise CompnetsError(f"the saved input does not fit a model that takes {inputs.size} {inputs.kind}")

    stored = {
        name.removeprefix(_PREFIX): value for name, value in tensors.items() if name.startswith(_PREFIX)
    }
    usable = {
        n: value
        for n, value in stored.items()
        if n in bench.initial and value.shape == bench.initial[n].shape
    }
    notes = []
    if digest := details.get("weights_sha256"):
        if digest != _digest(bench.initial):
            notes.append("the model's weights are not those that failed")
    elif stored and not usable:
        raise CompnetsError("none of the saved weights fits the model; run `compnets check` on it instead")
    elif missing := [name for name in bench.initial if name not in usable]:
        notes.append(f"not in the file, so left at their initial values: {', '.join(missing)}")
    weights = Weights(float(details["strength"]) if usable else 0.0, saved=tuple(usable.items()))
    example = Example(x, other, int(details["cut"]))
    return Trial(
        example, details["mode"], weights, int(details["seed"]), int(details.get("warm_up", 0))
    ), tuple(notes)


def _evidence(bench: Bench, clause: Clause, trial: Trial) -> Evidence:
    example, values = trial.example, bench.values(trial.weights)
    tensors = {"x": example.x, "other": example.other}
    details = {
        "part": clause.name,
        "cut": example.cut,
        "mode": trial.mode,
        "seed": trial.seed,
        "warm_up": trial.warm_up,
        "strength": trial.weights.strength,
    }
    if not trial.weights.strength and sum(value.nbytes for value in values.values()) > _LARGEST_COPY:
        return Evidence(tensors, details | {"weights_sha256": _digest(values)})
    return Evidence(tensors | {_PREFIX + name: value for name, value in values.items()}, details)


def _digest(values: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(values):
        digest.update(values[name].cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _finite_or_none(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
