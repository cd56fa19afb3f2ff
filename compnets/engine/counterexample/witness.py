"""A failing trial as tensors and plain values that can be saved, and back."""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor

from compnets._support.errors import CompnetsError
from compnets.engine.judge.cases import Case, Trial
from compnets.engine.judge.clause import Clause
from compnets.engine.probe.profile import Profile
from compnets.engine.results.verdict import Witness
from compnets.engine.sandbox.sandbox import HALVES, MODES, Sandbox
from compnets.engine.sandbox.weights import Weights
from compnets.subjects.axes import UNNAMED
from compnets.subjects.domains import Leaf, Tokens
from compnets.subjects.leaves import Tensors
from compnets.subjects.structure import Segments

WEIGHTS = "weights/"
LARGEST_COPY = 64 * 2**20  # bytes; initial weights beyond this are identified by a digest


def witness_of(profile: Profile, clause: Clause, trial: Trial) -> Witness:
    case, values = trial.case, profile.sandbox.values(trial.weights)
    tensors = {f"x/{name}": value for name, value in case.x.items()}
    tensors |= {f"other/{name}": value for name, value in case.other.items()}
    details = {
        "part": clause.name,
        "cut": case.cut,
        "mode": trial.mode,
        "seed": case.seed,
        "warm_up": trial.warm_up,
        "strength": trial.weights.strength,
        "half": trial.half,
        "gates": list(trial.weights.gates),
    }
    if not clause.scope.strengths:  # the model's own weights are what is on trial, whatever they are by then
        return Witness(tensors, details)
    if not trial.weights.strength and sum(value.nbytes for value in values.values()) > LARGEST_COPY:
        return Witness(tensors, details | {"weights_sha256": _digest(profile.sandbox.initial)})
    return Witness(tensors | {WEIGHTS + name: value for name, value in values.items()}, details)


def saved_trial(profile: Profile, clause: Clause, witness: Witness) -> tuple[Trial, tuple[str, ...]]:
    """The trial, and notes on how the model differs from the one that failed."""
    details = witness.details
    x = _saved_input(profile, witness, "x")
    has_other = any(key.startswith("other") for key in witness.tensors)
    other = _saved_input(profile, witness, "other") if has_other else x
    mode = details.get("mode", "eval")
    half = details.get("half", "")
    if (
        mode not in MODES
        or half not in ("", *HALVES)
        or any(x[name].shape != other[name].shape for name in x)
    ):
        raise CompnetsError("the saved case is damaged: its two inputs or its mode make no sense")
    weights, notes = _saved_weights(profile.sandbox, witness) if clause.scope.strengths else (Weights(), ())
    case = Case(x, other, int(details.get("cut", 1)), int(details.get("seed", 0)))
    return Trial(case, mode, weights, int(details.get("warm_up", 0)), half), notes


def _saved_input(profile: Profile, witness: Witness, side: str) -> Tensors:
    values: Tensors = {}
    for name, leaf in profile.signature.leaves.items():
        value = witness.tensors.get(f"{side}/{name}")
        if value is None and profile.mask and name == profile.mask.leaf.name:  # the law pads it anew
            value = profile.mask.without_padding(next(iter(values.values())))
        is_tied = any(name in (each.host, *each.names) for each in profile.signature.slots)  # the call tells
        if value is None or not (is_tied or _fits(leaf, value)):
            raise CompnetsError(
                f"the saved input does not fit a model that takes {name} as {str(leaf.axes)!r}"
            )
        values[name] = value
    return values


def _fits(leaf: Leaf, value: Tensor) -> bool:
    if value.ndim != leaf.example.ndim or value.is_floating_point() != leaf.example.is_floating_point():
        return False
    if isinstance(leaf.domain, Tokens) and bool((value >= leaf.domain.size).any()):
        return False
    if isinstance(leaf.domain, Segments) and leaf.domain.form == "offsets":
        return True
    return all(value.shape[dim] == leaf.example.shape[dim] for dim in leaf.axes.dims(UNNAMED))


def _saved_weights(sandbox: Sandbox, witness: Witness) -> tuple[Weights, tuple[str, ...]]:
    own = sandbox.movable
    stored = {key.removeprefix(WEIGHTS): t for key, t in witness.tensors.items() if key.startswith(WEIGHTS)}
    usable = {name: value for name, value in stored.items() if name in own and value.shape == own[name].shape}
    notes = []
    if digest := witness.details.get("weights_sha256"):
        if digest != _digest(sandbox.initial):
            notes.append("the model's weights are not those that failed")
    elif stored and not usable:
        raise CompnetsError("none of the saved weights fits the model; run `compnets check` on it instead")
    elif stored and (missing := [name for name in sandbox.initial if name not in usable]):
        notes.append(f"not in the file, so left at their initial values: {', '.join(missing)}")
    strength = float(witness.details["strength"]) if usable else 0.0
    gates = tuple(map(str, witness.details.get("gates", ())))
    return Weights(strength, saved=tuple(usable.items()), gates=gates), tuple(notes)


def _digest(values: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(values):
        digest.update(values[name].cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
