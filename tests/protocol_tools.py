"""Running a protocol's cells in this process, which spares each test the start of a worker."""

import tempfile
from pathlib import Path

import torch

from compnets._support.randomness import seeded
from compnets.protocols import Cell
from compnets.protocols.runner.job import _plain


def run_here(study, device="cpu"):
    with seeded(0):
        experiment = study._experiment()
    results = {arm: {} for arm in experiment.arms}
    for arm, seed in experiment._cells():
        with tempfile.TemporaryDirectory() as folder, seeded(seed):
            results[arm][seed] = _plain(
                experiment.arms[arm](Cell(arm, seed, torch.device(device), Path(folder), 60.0))
            )
    return experiment.summarise(results)
