"""Falsifiers: protocols built to break a claim about a trained model, and the runner under them all."""

from compnets._support.components import Component
from compnets.protocols.ablation.protocol import Ablation
from compnets.protocols.combinations.protocol import HeldOutCombinations
from compnets.protocols.combinations.split import split_by_pairs
from compnets.protocols.comparison.protocol import compare
from compnets.protocols.extrapolation import Extrapolation
from compnets.protocols.papers.fitting import fit_curves
from compnets.protocols.papers.language.leakage import Leakage
from compnets.protocols.papers.language.phases import PhasedTraining
from compnets.protocols.papers.language.scoring import unigram_loss
from compnets.protocols.papers.tracking.protocol import HeldOutPair
from compnets.protocols.runner.experiment import Cell, Experiment
from compnets.protocols.runner.run import falsify
from compnets.protocols.training.loop import cosine, train
from compnets.protocols.verdicts.checks import Curves, Oracle, Room
from compnets.protocols.verdicts.claims import Claim, judge_claims
from compnets.protocols.verdicts.conditions import Condition
from compnets.protocols.verdicts.findings import Findings, Plot
from compnets.protocols.verdicts.statistics import Interval, clopper_pearson, paired_interval

__all__ = [
    "Ablation",
    "Cell",
    "Claim",
    "Component",
    "Condition",
    "Curves",
    "Experiment",
    "Extrapolation",
    "Findings",
    "HeldOutCombinations",
    "HeldOutPair",
    "Interval",
    "Leakage",
    "Oracle",
    "PhasedTraining",
    "Plot",
    "Room",
    "clopper_pearson",
    "compare",
    "cosine",
    "falsify",
    "fit_curves",
    "judge_claims",
    "paired_interval",
    "split_by_pairs",
    "train",
    "unigram_loss",
]
