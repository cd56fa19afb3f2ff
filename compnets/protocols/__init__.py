"""Falsifiers: protocols built to break a claim about a trained model, and the runner under them all."""

from compnets._support.components import Component
from compnets.protocols.ablation.protocol import Ablation
from compnets.protocols.claims import Claim, judge_claims
from compnets.protocols.combinations.protocol import HeldOutCombinations
from compnets.protocols.combinations.split import split_by_pairs
from compnets.protocols.comparison.protocol import compare
from compnets.protocols.experiment import Cell, Experiment
from compnets.protocols.extrapolation import Extrapolation
from compnets.protocols.findings import Findings, Plot
from compnets.protocols.fitting import fit_curves
from compnets.protocols.language.leakage import Leakage
from compnets.protocols.language.phases import PhasedTraining
from compnets.protocols.language.scoring import unigram_loss
from compnets.protocols.runner.run import falsify
from compnets.protocols.statistics import Interval, clopper_pearson, paired_interval
from compnets.protocols.tracking.protocol import HeldOutPair
from compnets.protocols.training import cosine, train

__all__ = [
    "Ablation",
    "Cell",
    "Claim",
    "Component",
    "Experiment",
    "Extrapolation",
    "Findings",
    "HeldOutCombinations",
    "HeldOutPair",
    "Interval",
    "Leakage",
    "PhasedTraining",
    "Plot",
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
