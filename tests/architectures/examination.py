"""One law on one architecture: compnets' verdict, and beside it what plain torch finds."""

import copy
import gc
import warnings
from dataclasses import replace
from functools import cache, partial

import torch
import transformers

import compnets
from compnets._support.errors import describe
from compnets.targets.hf import subject_of
from tests.architectures import confirm, tiny
from tests.engine.concrete.attempts import proofs

LAWS = (
    "causal",
    "round-trip",
    "equivalent",
    "streaming",
    "padding-invariant",
    "batch-independent",
    "deterministic",
)
LONGEST, EFFORT = 40, 0.1
LONGEST_CONFIRMED = 600


@cache
def _built(kind):
    try:
        return tiny.build(kind)
    except Exception:
        return None


def _law(name, subject):
    """None where the model does not claim it."""
    if name == "round-trip":
        return compnets.RoundTrip(partial(confirm.afresh, subject.model))
    if name == "equivalent":
        return compnets.Equivalent("attention") if subject.model._supports_sdpa else None
    return name if name in subject.laws else None


def examine(kind, name):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    if _built(kind) is None:
        return None
    gc.collect()
    gc.freeze()  # or each collection walks every architecture that was imported
    subject = subject_of(copy.deepcopy(_built(kind)), causal=True)
    subject = replace(subject, name=kind, inputs=replace(subject.inputs, max_len=LONGEST))
    if (law := _law(name, subject)) is None:
        return None
    (result,) = compnets.check(subject, [law], effort=EFFORT).results
    row = {
        "outcome": result.outcome,
        "evidence": result.evidence,
        "text": str(result),
        "rounding": result.searched.get("rounding"),
        "assumes": result.proof.assumes if result.proof else None,
        "unproved": next((note for note in result.notes if note.startswith("not proved")), None),
    }
    if name == "causal" and result.outcome == "falsified":
        row["proved_too"] = all(proofs(subject, law, effort=EFFORT).values())
    return row | _plain(kind, name, result)


def _plain(kind, law, result):
    found, row = result.counterexample, {}
    cases = [{}]
    if found:
        row |= {"file": found.file, "part": found.part, "mode": found.mode, "cut": found.cut}
        cases += [{"file": found.file, "cut": found.cut, "moved": moved} for moved in (0, 0.3)]
    for case in cases:
        try:
            row["plain"] = max(confirm.gap(copy.deepcopy(_built(kind)), law, **case), row.get("plain", 0.0))
        except Exception as error:
            row["plain_error"] = describe(error)
    if law == "causal" and result.proof:
        shapes = {(sizes["batch"], sizes["time"]) for sizes in result.proof.shapes} | {(3, LONGEST)}
        shapes = {shape for shape in shapes if 1 < shape[1] <= LONGEST_CONFIRMED}
        row["plain_where_proved"] = max(
            confirm.gap(copy.deepcopy(_built(kind)), law, moved=0.3, shape=shape) for shape in shapes
        )
    return row
