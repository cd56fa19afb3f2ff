"""Gate B of Lee's held-out transition-pair falsifier on S3 x S3, and the same comparison on equal terms.

The paper's tracker is told more than its baselines are: the action of each generator, and its order. Its rows
keep that. Our questions give every model the same words, labels and steps.
"""

from functools import partial
from typing import Any

from compnets.models import TRACKERS
from compnets.protocols import (
    Claim,
    Condition,
    Findings,
    HeldOutPair,
    Interval,
    Room,
    clopper_pearson,
    paired_interval,
)
from falsifiers import _gate_b
from falsifiers._conditions import changed
from falsifiers._gate_b import BASELINES, HORIZONS, SPLITS, study, tracker_study
from falsifiers._planted import BigramMemoriser, Exact, PositionCounter
from falsifiers._rows import as_rate, by_seed, one, over_seeds, select, share_certified

PROPERTIES = "tracker"

SHORT, LONGEST_TWO = HORIZONS[0], HORIZONS[2:]
NEAR_CHANCE = 15 / 250  # the best of the paper's baselines

_PLANTED = {"memoriser": BigramMemoriser, "counter": PositionCounter, "exact": Exact}
_CONTROL_HORIZON = 64
_EXPOSED = ["memoriser-exposed", "counter-exposed"]
_COMMAND = "python -m falsifiers held-out-pair --scale desk"


def runs(scale: str) -> dict[str, HeldOutPair]:
    seeds = 1 if scale == "smoke" else _gate_b.SEEDS
    studies = {
        "controls": HeldOutPair(_PLANTED, horizons=[_CONTROL_HORIZON], budget="paper", seeds=seeds),
        "cross-factor": tracker_study(horizons=HORIZONS, seeds=seeds),
    }
    if scale == "smoke":
        return studies
    studies |= {split: tracker_study(split, horizons=HORIZONS) for split in SPLITS}
    everyone = {"projected": TRACKERS["projected"], **BASELINES}
    studies["equal-25"] = study({"projected": TRACKERS["projected"]}, horizons=[SHORT])
    if scale == "quick":
        return studies | {"cross-factor-baselines": study(BASELINES, horizons=[256])}
    studies["equal-300"] = study(everyone, budget="small", horizons=[SHORT])
    studies["soft"] = tracker_study(temperature=1.0, horizons=LONGEST_TWO)
    studies["long-gru"] = study({"GRU": TRACKERS["gru"]}, budget="fair", horizons=[SHORT])
    studies["fresh-seeds"] = HeldOutPair(
        {"projected": TRACKERS["projected"]}, horizons=[63], seeds=100, first_seed=1000
    )
    return studies | {f"{split}-baselines": study(BASELINES, split, horizons=HORIZONS) for split in SPLITS}


def _accuracies(model: str, run: Findings, horizon: int = SHORT) -> list[float]:
    return by_seed(run, "accuracy", model=model, horizon=horizon)


def _accuracy(model: str, run: Findings) -> Interval:
    """Over seeds, since the words of one seed share one trained model."""
    return as_rate(over_seeds(_accuracies(model, run)))


def _share_right(run: Findings) -> float:
    """The worst horizon's. The claim is that no test word is missed, so this needs no interval."""
    return float(min(row["accuracy"] for row in run.rows))


def _best_cell(run: Findings) -> Interval:
    """Of all the models and horizons, with an interval that allows for having picked the best."""
    best = max(run.rows, key=lambda row: row["correct"])
    return clopper_pearson(best["correct"], best["total"], alpha=0.05 / len(run.rows))


def _chance_to_exact(run: Findings, *_: Findings) -> Room:
    return Room(
        trivial=max(row["accuracy"] for row in select(run.tables["baselines"], model="chance")), ceiling=1
    )


def _letter_counts(run: Findings) -> float:
    """The accuracy of knowing the product up to the order of its letters."""
    return float(one(run.tables["baselines"], model="letter counts", horizon=SHORT)["accuracy"])


def _lead_over_baselines(run: Findings, controls: Findings) -> Interval:
    best = max((_accuracies(model, run) for model in BASELINES), key=sum)
    return as_rate(paired_interval(_accuracies("projected", run), best))


def _planted_lead(run: Findings, controls: Findings) -> Interval:
    exact, memoriser = (_accuracies(model, controls, _CONTROL_HORIZON) for model in ("exact", "memoriser"))
    return as_rate(paired_interval(exact, memoriser))


def _exposed(model: str, run: Findings) -> bool:
    row = one(run.tables["models"], model=model)
    return bool(row["outcome"] == "falsified" and row["validation"] == 1)


def _on_equal_terms(run: Findings, *controls: Findings) -> list[Condition]:
    _, data, *rest = _gate_b.conditions(run)
    sizes = next(iter(run.config["budgets"].values()))
    words = f"{sizes['words']:,} words of {sizes['length']} tokens"
    ours = changed("data", data.paper, f"{words}, with a label after each token and no other supervision.")
    if "projected" not in run.config["arms"]:
        rivals = changed("baselines", _gate_b.RIVALS.paper, "A GRU of width 128, with a linear readout.")
        return [
            changed("model", _gate_b.MODEL.paper, "None: the GRU is trained alone."),
            ours,
            *rest[:-1],
            rivals,
        ]
    model = "The built-in tracker `projected`, which in evaluation projects its state after every token."
    return [changed("model", _gate_b.MODEL.paper, model), ours, *rest]


def _paper(name: str, statement: str, run: str, measure: Any, figure: float, **more: Any) -> Claim:
    usual: dict[str, Any] = {"conditions": _gate_b.conditions, "room": _chance_to_exact}
    usual["command"] = f"{_COMMAND} --only {run}"
    return Claim(name, statement, needs=[run], measure=measure, figure=figure, **usual | more)


def _question(name: str, statement: str, run: str, measure: Any, figure: float, **more: Any) -> Claim:
    return _paper(name, statement, run, measure, figure, kind="question", conditions=_on_equal_terms, **more)


def _on_split(split: str) -> list[Claim]:
    main = split == "cross-factor"
    source = "Gate B" if main else "Gate B, in-factor splits"
    return [
        _paper(
            f"exact-{split}",
            f"The tracker, with our carrier, misses none of 250 words at any horizon to 1,048,576 ({split} "
            "split)",
            *(split, _share_right, 1),
            source=source,
            headline="Told what each shuffle does, a model trained on 8 shuffles in a row follows a million "
            "with no error (our design, since the paper's is withheld)" * main,
            controls=_EXPOSED,
        ),
        _paper(
            f"baselines-near-chance-{split}",
            f"The bag, the GRU and the SSM get at most 15 of 250 words right at any horizon ({split} split)",
            *(f"{split}-baselines", _best_cell, NEAR_CHANCE),
            source=source + main * ", with the in-factor splits' bound for near chance",
            margin=0.05,
            direction="at most",
            headline="A GRU, a state-space model and a bag of tokens, which get the same 25 training steps "
            "but are not told that, stay near chance" * main,
        ),
        _paper(
            f"pair-held-out-{split}",
            f"No training word has a held-out pair ({split} split)",
            split,
            lambda run: one(run.tables["audit"], check="training words with a held-out pattern")["count"],
            0,
            source=source,
            direction="at most",
            room=None,
        ),
    ]


def _by_horizon(runs: dict[str, Findings]) -> list[dict[str, Any]]:
    table: dict[tuple[str, str], dict[str, Any]] = {}
    for name, run in runs.items():
        for row in (row for row in run.rows if row["horizon"] in HORIZONS):
            blank = {"run": name, "model": row["model"]} | dict.fromkeys(f"{n:,} tokens" for n in HORIZONS)
            table.setdefault((name, row["model"]), blank)[f"{row['horizon']:,} tokens"] = row["correct"]
    return list(table.values())


TABLES = {"The words that each model got right, of 250": _by_horizon}

CLAIMS = [
    *(claim for split in SPLITS for claim in _on_split(split)),
    _paper(
        "soft-collapses",
        "Under soft projection at T = 1 on our scale, is the same tracker's final label no better than "
        "chance, where the paper has 0?",
        *("soft", _best_cell, round(1 / 36, 3)),
        kind="question",
        margin=0.05,
        direction="at most",
        conditions=partial(_gate_b.softened, horizons=LONGEST_TWO),
    ),
    Claim(
        "leads-on-equal-terms",
        "On the same words, labels and 300 steps, does our tracker `projected` lead the best baseline by 50 "
        "points at 4,096 tokens?",
        kind="question",
        headline="If none is told, and all get the same examples, labels and 300 steps, does our model lead "
        "the best of the three by 50 points, on 4,096 shuffles?",
        needs=["equal-300", "controls"],
        measure=_lead_over_baselines,
        figure=0.5,
        competence=lambda run, _: over_seeds(
            [x - _letter_counts(run) for x in _accuracies("projected", run)]
        ),
        positive_control=_planted_lead,
        room=lambda run, _: Room(trivial=_letter_counts(run), ceiling=1),
        conditions=_on_equal_terms,
        command=_COMMAND,
    ),
    _question(
        "exact-in-25-steps",
        "With the baselines' labels alone, do the paper's 25 steps make a tracker exact at 4,096 tokens?",
        *("equal-25", _share_right, 1),
    ),
    Claim(
        "baselines-learn-in-25-steps",
        "After the paper's 25 steps, does any baseline get 90% of new words like its training words right?",
        kind="question",
        needs=["cross-factor-baselines"],
        measure=lambda run: max(row["validation"] for row in run.tables["models"]),
        figure=0.9,
    ),
    _question(
        "long-gru-near-chance",
        "After 2,000 steps on 5,000 words of 32 tokens, is a GRU still near chance at 4,096 tokens?",
        *("long-gru", partial(_accuracy, "GRU"), NEAR_CHANCE),
        margin=0.05,
        direction="at most",
    ),
    Claim(
        "certified-fresh-seeds",
        "After 300 steps on labelled words, at least 95 of 100 seeds of `projected` are certified at every "
        "length",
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
