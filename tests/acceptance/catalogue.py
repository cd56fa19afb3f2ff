"""The checks, by part. The first of each is a cheap one, and the long parts start first."""

from functools import partial

from compnets._support.errors import unknown
from compnets.targets.built_ins import BUILT_INS
from falsifiers import FALSIFIERS
from tests.acceptance import laws, parallel, proofs, training
from tests.acceptance.session import Check

PARTS = (
    "benchmark",
    "falsifiers",
    "parallel",
    "resume",
    "precision",
    "agreement",
    "proofs",
    "built-ins",
    "zoo",
)


def checks_for(parts, *, sample):
    if strangers := [part for part in parts if part not in PARTS]:
        raise unknown("part", strangers[0], PARTS)
    size = training.SMALL if sample else training.FULL
    every = {
        "benchmark": {"filling the card": partial(training.benchmark, size)},
        "falsifiers": _each(training.falsifier, FALSIFIERS, first="baseline-competence"),
        "parallel": _each(parallel.verdicts, parallel.NAMES, first="summed_instead_of_averaged"),
        "resume": {"a killed worker": training.resume},
        "precision": {"recurrent gradients": training.recurrent_gradients}
        | _each(training.ablation_with, training.LOSSES),
        "agreement": _each(laws.agreement, BUILT_INS, first="cct-tiny"),
        "proofs": _each(proofs.same_evidence, proofs.MODELS, first="attention with dropout"),
        "built-ins": _each(partial(laws.built_in, 0.02 if sample else 0.25), BUILT_INS, first="bag"),
        "zoo": _each(laws.fault_and_twin, laws.PAIRS, first="ScaledByLength"),
    }
    return [
        Check(part, name, run, alone=part == "benchmark")
        for part in PARTS
        if part in parts
        for name, run in list(every[part].items())[: 1 if sample else None]
    ]


def _each(run, names, first=None):
    return {name: partial(run, name) for name in sorted(names, key=lambda name: name != first)}
