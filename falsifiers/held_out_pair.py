"""Gates B and E of Lee's held-out transition-pair falsifier, on S3xS3."""

from functools import partial

from compnets.models import TRACKERS
from compnets.protocols import Claim, Findings, HeldOutPair, Interval, clopper_pearson
from falsifiers._planted import BigramMemoriser, PositionCounter
from falsifiers._rows import by_seed, interval, one, over_seeds, select, share_certified

PROPERTIES = "tracker"

PROJECTED = {"projected": TRACKERS["projected"]}
BASELINES = {name: model for name, model in TRACKERS.items() if not name.startswith("projected")}
SPLITS = {
    "cross-factor": [(0, 2), (2, 0)],
    "first-factor": [(0, 1), (1, 0)],
    "second-factor": [(2, 3), (3, 2)],
}
MILLION = 1_048_576


def runs(scale: str) -> dict[str, HeldOutPair]:
    planted = {"memoriser": BigramMemoriser, "counter": PositionCounter}
    studies = {
        "controls": HeldOutPair(planted, horizons=[64], budget="paper", seeds=1 if scale == "smoke" else 5)
    }
    if scale == "smoke":
        return studies | {"cross-factor": HeldOutPair(PROJECTED, horizons=[MILLION], seeds=2)}
    for name, pairs in SPLITS.items():
        studies[name] = HeldOutPair(PROJECTED, forbid=pairs, horizons=[4096, 65_536, 524_288, MILLION])
    studies["paper-budget"] = HeldOutPair(PROJECTED | BASELINES, budget="paper", horizons=[1024])
    if scale == "paper":
        studies["fair-gru"] = HeldOutPair({"gru": BASELINES["gru"]}, budget="fair", horizons=[64, 4096])
        others = {name: model for name, model in BASELINES.items() if name != "gru"}
        studies["fair-budget"] = HeldOutPair(others, budget="fair", horizons=[64, 4096], seeds=3)
        studies["final-labels"] = HeldOutPair(PROJECTED, supervision="final", horizons=[MILLION])
        studies["local-action"] = HeldOutPair(PROJECTED, supervision="local", horizons=[MILLION])
        studies["fresh-seeds"] = HeldOutPair(PROJECTED, horizons=[63], seeds=100, first_seed=1000)
    return studies


def _share_right(findings: Findings) -> float:
    """The worst horizon's. The paper's claim is that no test word is missed, so this needs no interval."""
    return float(min(row["accuracy"] for row in select(findings.rows, model="projected")))


def _exposed(model: str, findings: Findings) -> bool:
    row = one(findings.tables["models"], model=model)
    return bool(row["outcome"] == "falsified" and row["validation"] == 1)


def _best_baseline(findings: Findings) -> Interval:
    """The paper's three baselines with both readouts, at the paper's even horizon."""
    rows = [
        row
        for row in select(findings.rows, horizon=1024)
        if row["model"].split("-")[0] in ("bag", "gru", "ssm")
    ]
    best = max(rows, key=lambda row: row["correct"])
    return clopper_pearson(best["correct"], best["total"], alpha=0.05 / len(rows))


def _rate(change: str, findings: Findings) -> Interval | None:
    return interval(one(findings.tables["specificity"], change=change), "rate")


def _gru_accuracy(findings: Findings) -> Interval | None:
    """Over seeds, since the words of one seed share one trained model."""
    return over_seeds(by_seed(findings, "accuracy", model="gru", horizon=4096))


_CONTROLS = ["memoriser-exposed", "counter-exposed"]

CLAIMS = [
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
    *(
        Claim(
            f"exact-{split}",
            f"The hard-projected tracker misses no test word, to {MILLION:,} tokens, on the {split} split",
            needs=[split],
            measure=_share_right,
            figure=1,
            controls=_CONTROLS,
        )
        for split in SPLITS
    ),
    *(
        Claim(
            f"certified-{split}",
            f"Every seed is certified at every length on the {split} split",
            kind="guarantee",
            needs=[split],
            measure=share_certified,
            figure=1,
        )
        for split in SPLITS
    ),
    Claim(
        "certified-fresh-seeds",
        "At least 95 of 100 fresh seeds are certified",
        kind="guarantee",
        needs=["fresh-seeds"],
        measure=share_certified,
        figure=0.95,
    ),
    Claim(
        "exact-from-local-action",
        "The tracker misses no test word after local action supervision, which labels every Cayley edge",
        needs=["local-action"],
        measure=_share_right,
        figure=1,
    ),
    Claim(
        "exact-in-25-steps",
        "The tracker misses no test word after the paper's 25 steps, here from prefix labels",
        needs=["paper-budget"],
        measure=_share_right,
        figure=1,
    ),
    Claim(
        "baselines-near-chance",
        "On the paper's budget the bag, GRU and SSM stay near chance (at most 15 of "
        "250), here at 1,024 tokens",
        needs=["paper-budget"],
        measure=_best_baseline,
        figure=15 / 250,
        margin=0.05,
        direction="at most",
    ),
    Claim(
        "fair-gru-near-chance",
        "The GRU stays near chance at 4,096 tokens on a fair budget too, which the paper did not test",
        needs=["fair-gru"],
        measure=_gru_accuracy,
        figure=15 / 250,
        margin=0.05,
        direction="at most",
    ),
    Claim(
        "fair-gru-not-exact",
        "A fairly trained GRU does not pass the falsifier",
        needs=["fair-gru"],
        measure=lambda run: {"falsified": 1, "passed": 0}.get(
            one(run.tables["models"], model="gru")["outcome"]
        ),
        figure=1,
    ),
    *(
        Claim(
            change.replace(" ", "-"),
            f"Gate E, built our way with no rejection: how often the product changes with the {change}",
            needs=["cross-factor"],
            measure=partial(_rate, change),
            figure=figure,
            margin=0.05,
            direction="about",
        )
        for change, figure in (
            ("commutator inserted", 1.0),
            ("inverse shuffled", 0.79),
            ("generator pair swapped", 0.34),
            ("word reversed", 0.56),
            ("same multiset shuffled", 1.0),
        )
    ),
    *(
        Claim(
            name,
            f"Gate E, made stricter by testing at the training length: there are no {check}",
            needs=["cross-factor"],
            measure=lambda run, check=check: one(run.tables["audit"], check=check)["count"],
            figure=0,
            direction="at most",
        )
        for name, check in (
            ("no-verbatim-overlap", "test words that are training words"),
            ("no-reduced-overlap", "test words that reduce to a reduced training word"),
            ("no-template-overlap", "test words that are renamed training words"),
        )
    ),
]
