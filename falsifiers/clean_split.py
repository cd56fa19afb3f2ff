"""Gate E: the split shares nothing between training and test, and its words' order matters. No model runs."""

from functools import partial

import numpy as np

from compnets._support.randomness import derive
from compnets.algebra import Group
from compnets.protocols import Cell, Claim, Condition, Experiment, Findings, Interval
from compnets.tasks.audit import overlap
from compnets.tasks.specificity import specificity
from compnets.tasks.split import make_split
from falsifiers._conditions import changed, chosen, followed, unless
from falsifiers._gate_b import FIRST_SEED, HORIZONS, SEEDS, SPLITS
from falsifiers._rows import Results, as_rate, averaged, by_seed, over_seeds

PROPERTIES = "tracker"

_WORDS, _LENGTH, _TEST_WORDS = 200, 8, 50
_FORMS = ("verbatim", "reduced", "template")


def _measure(cell: Cell) -> dict[str, float]:
    def rng(*purpose: object) -> np.random.Generator:
        return np.random.default_rng(derive(cell.seed, *purpose))  # so these are Gate B's own words

    split = make_split(Group("S3xS3"), SPLITS["cross-factor"])
    training = split.training_words(_WORDS, _LENGTH, rng("train")).tolist()
    found = specificity(split, rng("specificity"))
    for length in (_LENGTH, HORIZONS[0]):
        tests = np.concatenate(list(split.test_words(_TEST_WORDS, length, rng("test", length))), axis=1)
        shared = overlap(split.group, tests.tolist(), training)
        found[f"overlap at {length} tokens"] = sum(shared[form] for form in _FORMS)
    return found


def _summary(results: Results) -> Findings:
    seeds = [
        {"measure": measure, "seed": seed, "value": value}
        for seed, cell in results["split"].items()
        for measure, value in cell.items()
    ]
    rows = averaged(seeds, ["measure"], "value")
    return Findings("passed", "The split was measured.", rows, tables={"seeds": seeds})


def runs(scale: str) -> dict[str, Experiment]:
    seeds = 2 if scale == "smoke" else SEEDS
    return {"split": Experiment("Gate E", {"split": _measure}, _summary, seeds=seeds, first_seed=FIRST_SEED)}


def _conditions(metric: Condition, run: Findings) -> list[Condition]:
    seeds = run.config["seeds"]
    return [
        followed("model", "None: these are properties of the data."),
        chosen(
            "data",
            "Gate B's cross-factor split. The words that are perturbed are not described.",
            "Gate B's own words for the overlap. A rate is of 500 uniform words of 32 tokens a seed, in a "
            "context of 32 more.",
        ),
        followed("start", "None."),
        unless(seeds != SEEDS, followed("budget", "Five seeds."), f"{seeds} seeds."),
        metric,
        followed("baselines", "None."),
    ]


_RATES = "The share of perturbations that change the product, with a bootstrap interval."
_OVERLAP = "Verbatim reduced-word overlap and structural-template overlap between training and evaluation."
_PLAIN_RATE = chosen("metric", _RATES, "The same share, with Student's interval.")
_OUR_RATE = changed(
    "metric",
    f"{_RATES} Three of the five constructions are only named, so they cannot be rebuilt.",
    "A construction of our own, which the row describes.",
)


def _rate(name: str, statement: str, figure: float, metric: Condition) -> Claim:
    def measure(run: Findings) -> Interval:
        return as_rate(over_seeds(by_seed(run, "value", measure=name)))

    return Claim(
        name.replace(" ", "-"),
        statement,
        kind="question" if metric.same is False else "paper",
        source="Gate E",
        needs=["split"],
        measure=measure,
        figure=figure,
        margin=0.05,
        direction="about",
        conditions=partial(_conditions, metric),
    )


def _overlap(name: str, statement: str, length: int, metric: Condition) -> Claim:
    return Claim(
        name,
        statement,
        kind="question" if metric.same is False else "paper",
        source="Gate E",
        needs=["split"],
        measure=lambda run: sum(by_seed(run, "value", measure=f"overlap at {length} tokens")),
        figure=0,
        direction="at most",
        conditions=partial(_conditions, metric),
    )


CLAIMS = [
    _rate("commutator inserted", "Inserting a commutator always changes the product", 1.0, _PLAIN_RATE),
    _rate("word reversed", "Reversing a word changes its product 56% of the time", 0.56, _PLAIN_RATE),
    _overlap(
        "no-overlap",
        "No test word shares its reduced word or its template with a training word",
        HORIZONS[0],
        chosen(
            "metric",
            _OVERLAP,
            "Counted at the shortest horizon, 4,096. A template is a word with its tokens renamed in order "
            "of first appearance, so words of different lengths cannot share one.",
        ),
    ),
    _overlap(
        "no-overlap-at-the-training-length",
        "Is there still no such overlap if the test words are as short as the training words?",
        _LENGTH,
        changed("metric", _OVERLAP, "Counted on test words of 8 tokens."),
    ),
    *(
        _rate(name, f"Does {change} change the product as often as the paper's {check}?", figure, _OUR_RATE)
        for name, change, check, figure in (
            ("held-out pattern reversed", "swapping an adjacent held-out pair", "held-out-pair check", 0.34),
            ("generator pair swapped", "swapping any two unequal neighbours", "held-out-pair check", 0.34),
            ("inverse shuffled", "shuffling a word and its inverse", "inverse shuffle", 0.79),
            ("same multiset shuffled", "shuffling a word, with no rejection,", "same-multiset check", 1.0),
        )
    ),
]
