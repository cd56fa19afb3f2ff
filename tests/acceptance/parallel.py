"""Parallel models against the single one: over NCCL if there is a card for each rank, else over gloo."""

import torch

import compnets
from tests.parallel_zoo import FAULTS, SOUND, mlp

NAMES = (*FAULTS, *SOUND)
EFFORT = 0.2


def verdicts(name, device):
    if name in SOUND:
        found = compnets.check(mlp(), [compnets.Equivalent(SOUND[name])], effort=EFFORT, device=device)
        (sound,) = found.results
    else:
        fault, sound = (FAULTS[name].check(faulty, effort=EFFORT, device=device) for faulty in (True, False))
        assert fault.outcome == "falsified" and fault.counterexample.part == FAULTS[name].part, str(fault)
    assert sound.outcome == "passed", str(sound)
    has_cards = device == "cuda" and torch.cuda.device_count() >= sound.searched["ranks"]
    assert sound.searched["backend"] == ("nccl" if has_cards else "gloo")
    return {key: sound.searched[key] for key in ("backend", "ranks", "cases", "rounding")}
