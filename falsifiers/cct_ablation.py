"""Which part of CCT earns its gain? As in the paper, every arm is fine-tuned from one pretrained backbone.

Claims are in the paper's quantity, nats a BPE token: the logarithm of its ratios of perplexity. A run on
bytes is converted by the bytes in a token. The paper's E1 is the arm `backbone alone`, and its E2 is
`without GT-Full`. With GT-Full unmasked a token's neighbours include the next one, which is the positive
control: a gain that a component must wake from passthrough to collect, thinned to each claim's size.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from compnets.protocols import Claim, Experiment, Findings, Interval, paired_interval
from falsifiers._cct_arms import Arm, experiment
from falsifiers._language import BYTES_A_TOKEN
from falsifiers._rows import audit_table, by_seed, one, over_seeds, select

PROPERTIES = "cct"

E1, E2, FULL, UNMASKED, MLPS = "backbone alone", "without GT-Full", "CCT", "CCT, unmasked", "plain MLPs"
ARMS = {
    E1: Arm("plain"),
    E2: Arm(without=("geometry",)),
    FULL: Arm(),
    UNMASKED: Arm(causal=False),
}
CONSISTENCY = {"sheaf": "§8.2", "adjunction": "§8.3", "curvature": "§8.3"}
SWEEP = {"no loss": Arm("sweep")} | {name: Arm("sweep", consistency=(name,)) for name in CONSISTENCY}

GAIN = math.log(24.19 / 21.27)  # Table 6
GEOMETRY_GAIN = math.log(23.72 / 21.27)
PRECISION_GAIN, PRECISION_GAIN_IN_E2 = math.log(22.67 / 21.27), math.log(23.79 / 23.72)  # §7.3
EVAL_ONLY_DROP = math.log(26.26 / 23.22)  # Table 9
GROWTH = EVAL_ONLY_DROP * (1 - 1.33 / 3.04)  # §6.5 gives the two drops, in points of perplexity


def runs(scale: str) -> dict[str, Experiment]:
    found = {}
    if scale == "paper":
        arms = {"causal": ARMS[FULL], "unmasked": ARMS[UNMASKED]}
        found["headline"] = experiment("CCT's perplexity", arms, scale, as_the_paper=True)
    found["arms"] = experiment("CCT's ablation", ARMS, scale)
    if scale != "smoke":
        found["stand-ins"] = experiment("MLPs in the components' place", {MLPS: Arm(stand_ins=True)}, scale)
        found["consistency"] = experiment("consistency losses", SWEEP, scale)
    return found


def _per_token(run: Findings, losses: list[float]) -> list[float]:
    factor = BYTES_A_TOKEN if run.config["unit"] == "byte" else 1
    return [factor * loss for loss in losses]


def _losses(run: Findings, arm: str, column: str = "score") -> list[float]:
    return _per_token(run, by_seed(run, column, arm=arm))


def _gain(arm: str, over: str, run: Findings, column: str = "score") -> Interval:
    return paired_interval(_losses(run, over), _losses(run, arm, column))


def _best_of_phase(run: Findings, arm: str, phase: str) -> list[Any]:
    """For each seed, the validation whose weights the next phase started from."""
    rows = select(run.tables["curves"], arm=arm, phase=phase)
    seeds = by_seed(run, "seed", arm=arm)
    return [min(select(rows, seed=seed), key=lambda row: row["loss"]) for seed in seeds]


def _last_phase_gains(run: Findings, arm: str) -> list[float]:
    before, after = (_best_of_phase(run, arm, phase) for phase in ("extended", "precision"))
    return _per_token(run, [a["loss"] - b["loss"] for a, b in zip(before, after, strict=True)])


def _eval_only_drops(run: Findings, arm: str, phase: str) -> list[float]:
    return _per_token(
        run, [row["geometry_bypassed"] - row["loss"] for row in _best_of_phase(run, arm, phase)]
    )


def _eval_only(arm: str, run: Findings) -> Interval:
    return over_seeds(_eval_only_drops(run, arm, "extended"))


def _growth(arm: str, run: Findings) -> Interval:
    return paired_interval(*(_eval_only_drops(run, arm, phase) for phase in ("extended", "top-down")))


def _share(arm: str, run: Findings) -> Interval | None:
    """GT-Full's part of the gain in perplexity, seed by seed. A gain that may be nothing has no parts."""
    if not _gain(arm, E1, run).low > 0:
        return None
    first, second, full = ([math.exp(loss) for loss in _losses(run, name)] for name in (E1, E2, arm))
    return over_seeds([(b - c) / (a - c) for a, b, c in zip(first, second, full, strict=True)])


def _lead(run: Findings, *_: Findings) -> Interval:
    """Of the best arm that cannot leak, over the best trivial baseline."""
    trivial = min(row["score"] for row in run.tables["baselines"])
    best = min((by_seed(run, "score", arm=arm) for arm in (E1, E2, FULL)), key=sum)
    return over_seeds(_per_token(run, [trivial - loss for loss in best]))


def _leak(size: float, over: str, run: Findings, *_: Findings) -> Interval:
    """The gain over an arm of a CCT that is unmasked on only a share of the text.

    Each seed's share makes the leak worth `size` on its validation windows, and the gain is measured on the
    scored ones. A seed whose leak did not wake has too little to give, even on all the text.
    """
    planted = []
    validated = (
        _per_token(run, [row["loss"] for row in _best_of_phase(run, arm, "precision")])
        for arm in (FULL, UNMASKED)
    )
    leaks = [causal - unmasked for causal, unmasked in zip(*validated, strict=True)]
    for leak, causal, unmasked in zip(leaks, _losses(run, FULL), _losses(run, UNMASKED), strict=True):
        share = size / max(leak, size)
        planted.append(share * unmasked + (1 - share) * causal)
    return paired_interval(_losses(run, over), planted)


def _unlike_cct(run: Findings, stand_ins: Findings) -> list[str]:
    rows = select(run.tables["seeds"], arm=FULL) + select(stand_ins.tables["seeds"], arm=MLPS)
    checks = audit_table({column: (rows, column) for column in ("backbone", "steps", "data")})
    unlike = [check["check"] for check in checks if not check["ok"]]
    if not math.isclose(rows[0]["parameters"], rows[-1]["parameters"], rel_tol=0.05):
        unlike.append("number of parameters")
    return [f"the MLPs and CCT differ in their {what}" for what in unlike]


def _difference(name: str, statement: str, measure: Callable[..., Any], figure: float, **more: Any) -> Claim:
    """The paper has one seed and so no error bars. A quarter of each figure is allowed for that."""
    usual: dict[str, Any] = {"needs": ["arms"], "margin": round(figure / 4, 3)}
    settings = usual | more
    settings.setdefault("positive_control", partial(_leak, figure or settings["margin"], E2))
    return Claim(name, statement, measure=measure, figure=round(figure, 3), competence=_lead, **settings)


def _of_both_readings(reading: str, arm: str) -> list[Claim]:
    """The paper states no mask, so both readings are its model. Only the causal one is a language model."""
    leaks = arm == UNMASKED
    said = ", with GT-Full unmasked and scored teacher-forced" if leaks else ", with GT-Full causal"
    plain = ", if the layer may see later text" if leaks else ", if the layer sees no later text"
    return [
        Claim(
            f"perplexity-21.27-{reading}",
            f"Around GPT-2, 215,000 steps on WikiText-103 reach perplexity 21.27{said}",
            source="Table 6",
            headline="" if leaks else "Around GPT-2, the model reaches perplexity 21.27 on WikiText-103",
            needs=["headline"],
            measure=lambda run: math.exp(one(run.rows, arm=reading)["score"]),
            figure=21.27,
            margin=0.5,
            direction="at most",
            command="python -m falsifiers cct-ablation --scale paper --gpu",
        ),
        _difference(
            f"gain-{reading}",
            f"CCT beats the fine-tuned backbone by 0.129 nats a token (24.19 against 21.27){said}",
            partial(_gain, arm, E1),
            GAIN,
            source="Table 6",
            positive_control=partial(_leak, GAIN, E1),
            headline=f"A graph layer and other parts cut the loss by 0.129 nats a token{plain}",
        ),
        _difference(
            f"geometry-{reading}",
            f"CCT beats CCT retrained without GT-Full by 0.109 nats a token (23.72 against 21.27){said}",
            partial(_gain, arm, E2),
            GEOMETRY_GAIN,
            source="Table 6",
            headline=f"The graph layer earns 0.109 of those nats{plain}",
        ),
        _difference(
            f"geometry-share-{reading}",
            f"GT-Full earns 84% of the gain{said}",
            partial(_share, arm),
            0.84,
            source="Table 8",
            positive_control=partial(_share, UNMASKED),
        ),
        _difference(
            f"eval-only-{reading}",
            f"Bypassing GT-Full in the trained model costs 0.123 nats a token (26.26 against 23.22){said}",
            partial(_eval_only, arm),
            EVAL_ONLY_DROP,
            source="Table 9",
        ),
        _difference(
            f"compounding-{reading}",
            f"That cost grows by 0.069 nats a token in extended training (1.33 to 3.04 points){said}",
            partial(_growth, arm),
            GROWTH,
            source="§6.5",
        ),
        _difference(
            f"precision-{reading}",
            f"The phase that adds precision weighting gains 0.064 nats a token (22.67 to 21.27){said}",
            lambda run: over_seeds(_last_phase_gains(run, arm)),
            PRECISION_GAIN,
            source="§7.3",
        ),
        _difference(
            f"precision-needs-geometry-{reading}",
            f"That phase gains 0.061 nats a token more than it does without GT-Full{said}",
            lambda run: paired_interval(_last_phase_gains(run, arm), _last_phase_gains(run, E2)),
            PRECISION_GAIN - PRECISION_GAIN_IN_E2,
            source="§7.3, as a hypothesis",
        ),
    ]


CLAIMS = [
    *_of_both_readings("causal", FULL),
    *_of_both_readings("unmasked", UNMASKED),
    *(
        _difference(
            f"{name}-loss-does-not-help",
            f"The {name} loss, in our form and at weight 0.1, gains nothing of the size of CCT's effects",
            lambda _, sweep, name=name: _gain(name, "no loss", sweep),
            0,
            source=source,
            needs=["arms", "consistency"],
            direction="at most",
            margin=round(PRECISION_GAIN, 3),
        )
        for name, source in CONSISTENCY.items()
    ),
    _difference(
        "unmasked-gain-is-real",
        "Unmasked GT-Full keeps its gain when each token is scored from its prefix alone",
        partial(_gain, UNMASKED, E2, column="from_prefix"),
        GEOMETRY_GAIN,
        kind="question",
        headline="The gain of the layer that sees later text survives when that text is withheld",
    ),
    _difference(
        "beats-plain-mlps",
        "Causal CCT beats plain MLPs with its parameters and its schedule by 0.129 nats a token",
        lambda run, stand_ins: paired_interval(_losses(stand_ins, MLPS), _losses(run, FULL)),
        GAIN,
        kind="question",
        needs=["arms", "stand-ins"],
        audit=_unlike_cct,
    ),
    Claim(
        "arms-matched",
        "The arms share their backbone, their text and their steps",
        kind="guarantee",
        needs=["arms"],
        measure=lambda run: all(check["ok"] for check in run.tables["audit"]),
        figure=1,
    ),
]
