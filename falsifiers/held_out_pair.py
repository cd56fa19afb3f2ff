"""Gates B and E of Lee's held-out transition-pair falsifier, on S3xS3.

The paper's rows use its model, which projects at the readout alone, and its training: 25 steps for every
model, with local action supervision for the tracker. Other budgets and labels are our own questions.
"""

from functools import partial
from typing import Any

from compnets.models import TRACKERS
from compnets.protocols import Claim, Findings, HeldOutPair, Interval, clopper_pearson, paired_interval
from falsifiers._planted import BigramMemoriser, Exact, PositionCounter
from falsifiers._rows import as_rate, by_seed, interval, one, over_seeds, select, share_certified

PROPERTIES = "tracker"

READOUT, STEPWISE = "projected-readout", "projected"
MATCHED = ("bag-prototype", "gru-prototype", "ssm-prototype")  # the paper's projection-matched baselines
SPLITS = {
    "cross-factor": [(0, 2), (2, 0)],
    "first-factor": [(0, 1), (1, 0)],
    "second-factor": [(2, 3), (3, 2)],
}
SHORT, MILLION = 4096, 1_048_576  # the paper's least and greatest horizons
NEAR_CHANCE = 15 / 250  # the best of its baselines

_PLANTED = {"memoriser": BigramMemoriser, "counter": PositionCounter, "exact": Exact}
_CONTROL_HORIZON = 64
_OTHER_BASELINES = ("bag", "ssm", "transformer", "householder")


def _study(*names: str, **options: Any) -> HeldOutPair:
    return HeldOutPair({name: TRACKERS[name] for name in names}, **options)


def runs(scale: str) -> dict[str, HeldOutPair]:
    seeds = {"smoke": 1, "quick": 3}.get(scale, 5)
    studies = {"controls": HeldOutPair(_PLANTED, horizons=[_CONTROL_HORIZON], budget="paper", seeds=seeds)}
    if scale == "smoke":
        return studies | {"cross-factor-stepwise": _study(STEPWISE, horizons=[MILLION], seeds=2)}
    longest = {"quick": [], "desk": [MILLION]}.get(scale, [65_536, 524_288, MILLION])
    for split in ["cross-factor"] if scale == "quick" else SPLITS:
        common = {"forbid": SPLITS[split], "seeds": seeds, "odd_horizons": False}
        horizons = [SHORT, SHORT + 1, *longest]
        studies[split] = _study(READOUT, budget="paper", supervision="local", horizons=horizons, **common)
        horizons = horizons if scale == "paper" else [SHORT]
        studies[f"{split}-baselines"] = _study(*MATCHED, budget="paper", horizons=horizons, **common)
        studies[f"{split}-stepwise"] = _study(STEPWISE, horizons=[MILLION - 1, MILLION], **common)
    if scale != "quick":
        studies["paper-budget"] = _study(READOUT, budget="paper", horizons=[SHORT])
        studies["same-labels"] = _study(READOUT, "gru-prototype", budget="small", horizons=[SHORT])
        studies["final-labels"] = _study(STEPWISE, supervision="final", horizons=[MILLION])
        studies["fair-gru"] = _study("gru", budget="fair", horizons=[64, SHORT])
        studies["fresh-seeds"] = _study(STEPWISE, horizons=[63], seeds=100, first_seed=1000)
    if scale == "paper":
        studies["fair-budget"] = _study(*_OTHER_BASELINES, budget="fair", horizons=[64, SHORT])
    return studies


def _accuracies(model: str, run: Findings, horizon: int = SHORT) -> list[float]:
    return by_seed(run, "accuracy", model=model, horizon=horizon)


def _accuracy(model: str, run: Findings) -> Interval:
    """Over seeds, since the words of one seed share one trained model."""
    return as_rate(over_seeds(_accuracies(model, run)))


def _share_right(run: Findings) -> float:
    """The worst horizon's. The claim is that no test word is missed, so this needs no interval."""
    return float(min(row["accuracy"] for row in run.rows))


def _share_right_to_a_million(run: Findings) -> float | None:
    return _share_right(run) if any(row["horizon"] == MILLION for row in run.rows) else None


def _exposed(model: str, run: Findings) -> bool:
    row = one(run.tables["models"], model=model)
    return bool(row["outcome"] == "falsified" and row["validation"] == 1)


def _best_baseline(run: Findings) -> Interval:
    best = max(run.rows, key=lambda row: row["correct"])
    return clopper_pearson(best["correct"], best["total"], alpha=0.05 / len(run.rows))


def _lead_over_baselines(tracker: Findings, baselines: Findings, controls: Findings) -> Interval:
    best = max((_accuracies(model, baselines) for model in MATCHED), key=sum)
    return as_rate(paired_interval(_accuracies(READOUT, tracker), best))


def _lead_over_letter_counts(tracker: Findings, *_: Findings) -> Interval:
    counts = one(tracker.tables["baselines"], model="letter counts", horizon=SHORT)["high"]
    return over_seeds([accuracy - counts for accuracy in _accuracies(READOUT, tracker)])


def _planted_lead(*runs: Findings) -> Interval:
    exact, memoriser = (_accuracies(model, runs[-1], _CONTROL_HORIZON) for model in ("exact", "memoriser"))
    return as_rate(paired_interval(exact, memoriser))


def _unequal_budgets(tracker: Findings, baselines: Findings, controls: Findings) -> list[str]:
    budgets = {row["budget"] for run in (tracker, baselines) for row in run.tables["models"]}
    return [] if len(budgets) == 1 else ["the tracker and the baselines have different budgets"]


def _rate(change: str, run: Findings) -> Interval | None:
    return interval(one(run.tables["specificity"], change=change), "rate")


def _overlap(check: str, run: Findings) -> int:
    return int(one(run.tables["audit"], check=check)["count"])


def _on_split(split: str) -> list[Claim]:
    main = split == "cross-factor"
    source = "Gate B" if main else "Gate B, in-factor splits"
    return [
        Claim(
            f"exact-{split}",
            f"After 25 steps the tracker misses no test word, to {MILLION:,} tokens ({split} split)",
            source=source,
            headline="Taught each single move, a model multiplies a million permutations with no error"
            * main,
            needs=[split],
            measure=_share_right_to_a_million,
            figure=1,
            controls=["memoriser-exposed", "counter-exposed"],
        ),
        Claim(
            f"beats-baselines-{split}",
            f"At {SHORT:,} tokens it leads the best baseline, on that budget, by 94 points ({split})",
            source=source,
            headline="It beats three usual sequence models by 94 points, when all train for 25 steps" * main,
            needs=[split, f"{split}-baselines", "controls"],
            measure=_lead_over_baselines,
            figure=round(1 - NEAR_CHANCE, 2),
            margin=0.05,
            competence=_lead_over_letter_counts,
            positive_control=_planted_lead,
            audit=_unequal_budgets,
        ),
        Claim(
            f"baselines-near-chance-{split}",
            f"The bag, the GRU and the SSM get at most 15 of 250 words right ({split} split)",
            source=source,
            needs=[f"{split}-baselines"],
            measure=_best_baseline,
            figure=NEAR_CHANCE,
            margin=0.05,
            direction="at most",
        ),
        Claim(
            f"certified-{split}",
            f"With a projection at each step, every seed is certified at every length ({split} split)",
            kind="guarantee",
            needs=[f"{split}-stepwise"],
            measure=share_certified,
            figure=1,
        ),
    ]


def _question(name: str, statement: str, run: str, measure: Any, figure: float, **more: Any) -> Claim:
    return Claim(name, statement, kind="question", needs=[run], measure=measure, figure=figure, **more)


def _gate_e(change: str, statement: str, figure: float, source: str = "Gate E", **more: Any) -> Claim:
    return Claim(
        change.replace(" ", "-"),
        statement,
        needs=["cross-factor"],
        measure=partial(_rate, change),
        figure=figure,
        margin=0.05,
        direction="about",
        source=source,
        **more,
    )


_OURS: dict[str, Any] = {"kind": "question", "source": ""}

CLAIMS = [
    *(claim for split in SPLITS for claim in _on_split(split)),
    _gate_e("commutator inserted", "Inserting a commutator always changes the product", 1.0),
    _gate_e("word reversed", "Reversing a word changes its product 56% of the time", 0.56),
    Claim(
        "no-verbatim-overlap",
        "No test word is a training word, even at the training length",
        source="Gate E",
        needs=["cross-factor"],
        measure=partial(_overlap, "test words that are training words"),
        figure=0,
        direction="at most",
    ),
    # The paper does not say how it builds these perturbations, so ours cannot refute its rates.
    _gate_e(
        "held-out pattern reversed",
        "Swapping the held-out pair, as two adjacent letters, gives Gate E's 34% of changed products",
        0.34,
        **_OURS,
    ),
    _gate_e("generator pair swapped", "Swapping any two different neighbours gives that 34%", 0.34, **_OURS),
    _gate_e("inverse shuffled", "Shuffling a word and its inverse gives Gate E's 79%", 0.79, **_OURS),
    _gate_e(
        "same multiset shuffled", "Shuffling a word, with no rejection, gives Gate E's 100%", 1.0, **_OURS
    ),
    *(
        _question(
            name,
            f"At the training length too, there are no {check}",
            "cross-factor",
            partial(_overlap, check),
            0,
            direction="at most",
        )
        for name, check in (
            ("no-reduced-overlap", "test words that reduce to a reduced training word"),
            ("no-template-overlap", "test words that are renamed training words"),
        )
    ),
    _question(
        "baselines-learn-in-25-steps",
        "After 25 steps some baseline gets 90% of new words from its own training distribution right",
        "cross-factor-baselines",
        lambda run: max(row["validation"] for row in run.tables["models"]),
        0.9,
    ),
    _question(
        "exact-in-25-steps",
        "With the baselines' labels, which do not hand it the group's table, 25 steps make the tracker exact",
        "paper-budget",
        _share_right,
        1,
    ),
    _question(
        "exact-in-300-steps",
        f"With those labels, 300 steps make it exact at {SHORT:,} tokens",
        "same-labels",
        lambda run: min(row["accuracy"] for row in select(run.rows, model=READOUT)),
        1,
    ),
    _question(
        "exact-from-final-labels",
        "With one label a word, and a projection at each step, it is exact to a million tokens",
        "final-labels",
        _share_right,
        1,
    ),
    *(
        _question(
            name,
            f"{who} stays near chance at {SHORT:,} tokens",
            run,
            partial(_accuracy, model),
            NEAR_CHANCE,
            margin=0.05,
            direction="at most",
            command="python -m falsifiers held-out-pair --scale paper" * (run == "fair-budget"),
            headline="One of those models, given enough training, still scores near chance"
            * (run == "fair-gru"),
        )
        for name, who, run, model in (
            ("gru-near-chance-in-300-steps", "After those 300 steps the GRU", "same-labels", "gru-prototype"),
            ("fair-gru-near-chance", "On a fair budget the GRU", "fair-gru", "gru"),
            *(
                (f"fair-{model}-near-chance", f"On a fair budget the {model} baseline", "fair-budget", model)
                for model in _OTHER_BASELINES
            ),
        )
    ),
    _question(
        "fair-gru-not-exact",
        "A fairly trained GRU still fails the falsifier",
        "fair-gru",
        lambda run: {"falsified": 1, "passed": 0}.get(one(run.tables["models"], model="gru")["outcome"]),
        1,
    ),
    Claim(
        "certified-fresh-seeds",
        "With a projection at each step, at least 95 of 100 fresh seeds are certified",
        kind="guarantee",
        needs=["fresh-seeds"],
        measure=share_certified,
        figure=0.95,
    ),
    *(
        Claim(
            f"{model}-exposed",
            f"A planted {what} is right in distribution and is falsified",
            kind="control",
            needs=["controls"],
            measure=partial(_exposed, model),
            figure=1,
        )
        for model, what in (("memoriser", "bigram memoriser"), ("counter", "position counter"))
    ),
]
