"""Falsifiers: protocols built to break a claim about a trained model, and the runner under them all."""

from compnets._components import Component
from compnets.protocols._ablation.protocol import Ablation
from compnets.protocols._claims import Claim, judge_claims
from compnets.protocols._experiment import Cell, Experiment
from compnets.protocols._extrapolation import Extrapolation
from compnets.protocols._findings import Findings, Plot
from compnets.protocols._fitting import fit_curves
from compnets.protocols._leakage import Leakage
from compnets.protocols._phases import PhasedTraining
from compnets.protocols._runner.run import falsify
from compnets.protocols._statistics import Interval, clopper_pearson, paired_interval
from compnets.protocols._tracking.protocol import HeldOutPair
from compnets.protocols._training import cosine, train

__all__ = [
    "Ablation",
    "Cell",
    "Claim",
    "Component",
    "Experiment",
    "Extrapolation",
    "Findings",
    "HeldOutPair",
    "Interval",
    "Leakage",
    "PhasedTraining",
    "Plot",
    "clopper_pearson",
    "cosine",
    "falsify",
    "fit_curves",
    "judge_claims",
    "paired_interval",
    "train",
]
