"""Functorial Neural Architectures from Higher Inductive Types: decoders that join parts, against the rest.

The paper calls those that join one loop a letter type B, and the rest type A. Its rows use its decoders,
data, start, schedule and seeds. Every ratio is checked against the score of the right loop.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from statistics import mean
from typing import Any

from compnets.protocols import Claim, Experiment, Findings, Interval, Room
from falsifiers._loop_arms import PLANTED, RIGHT, UNRESAMPLED, UNTRAINED, Protocol
from falsifiers._loop_conditions import ORDER_METRIC, conditions
from falsifiers._loop_measures import Scored, fits
from falsifiers._rows import as_rate, over_seeds, ratio, select

PROPERTIES = "loops"

TYPE_A = {
    "wedge": ("transformer", "GRU"),
    "torus": ("transformer", "cover", "transport attention"),
    "klein": ("cover", "transformer"),
}
TRANSPORT, TYPE_B = ("transport",), ("transport", "homotopy")
IN_ORDER, FREE, BY_LETTER = "transport, in order", "transport, free points", "transformer, by letter"

_WEDGE = Protocol("wedge", gap=10)
_TORUS, _KLEIN = (Protocol(space, gap=2, batch=256) for space in ("torus", "klein"))  # hours faster than 64
_BASED_EPOCHS = 40  # without random phases there is one loop a word to learn
_COMMAND = "python -m falsifiers loop-decoders --scale desk"


def runs(scale: str) -> dict[str, Experiment]:
    if scale == "smoke":
        return {
            "wedge": replace(_WEDGE, epochs=4, samples=16).experiment([*TRANSPORT, *TYPE_A["wedge"]], 1),
            "klein": replace(_KLEIN, epochs=4, samples=8).experiment([*TYPE_B, *TYPE_A["klein"]], 1),
        }
    based: dict[str, Any] = {"phases": False, "epochs": _BASED_EPOCHS, "batch": 64}
    planned = {
        "wedge": (_WEDGE, (*TRANSPORT, *TYPE_A["wedge"])),
        "torus": (_TORUS, (*TYPE_B, "cover")),
        "torus-rivals": (_TORUS, ("transformer", "transport attention")),
        "klein": (_KLEIN, TYPE_B),
        "klein-rivals": (_KLEIN, TYPE_A["klein"]),
    }
    if scale == "quick":
        return {name: replace(each, epochs=4).experiment(arms) for name, (each, arms) in planned.items()}
    planned |= {
        "wedge-retrained": (replace(_WEDGE, epochs=1000, rate=5e-4), TYPE_A["wedge"]),
        "wedge-free-points": (_WEDGE, (FREE,)),
        "wedge-by-letter": (_WEDGE, (BY_LETTER,)),
        "torus-based": (replace(_TORUS, reference=IN_ORDER, **based), (IN_ORDER, *TYPE_A["torus"])),
    }
    return {name: each.experiment(arms) for name, (each, arms) in planned.items()}


def _claim(
    name: str, statement: str, needs: list[str], measure: Callable[..., Any], figure: float, **more: Any
) -> Claim:
    """The paper's if it has a source, and otherwise our own question."""
    usual: dict[str, Any] = {
        "kind": "paper" if "source" in more else "question",
        "conditions": conditions,
        "command": _COMMAND,
    }
    return Claim(name, statement, needs=needs, measure=measure, figure=figure, **usual | more)


def _gap(
    name: str,
    statement: str,
    needs: list[str],
    above: Sequence[str],
    below: Sequence[str],
    figure: float,
    words: str = "all",
    **more: Any,
) -> Claim:
    """That the least error `above` is `figure` times the least `below`, at length 10."""
    scored = Scored(words=words)
    checks = {
        "margin": round(figure / 4, 3),
        "no_effect": 1,
        "competence": partial(scored.lead, (*above, *below)),
        "positive_control": scored.planted,
        "convergence": partial(scored.curves, above, below),
        "oracle": scored.oracle,
        "room": scored.room,
    }
    return _claim(name, statement, needs, partial(scored.gap, above, below), figure, **checks | more)


def _growth(decoder: str, run: Findings) -> Interval:
    return ratio(Scored().by_seed(decoder, run), Scored(length=2).by_seed(decoder, run))


def _grows(name: str, statement: str, run: str, decoder: str, figure: float, **more: Any) -> Claim:
    """Of one decoder's error, from length 2 to length 10."""
    checks = {"margin": round(figure / 4, 3), "oracle": Scored().oracle}
    return _claim(name, statement, [run], partial(_growth, decoder), figure, **checks | more)


def _mean_of(scored: Scored, decoder: str, run: Findings) -> Interval:
    return over_seeds(scored.by_seed(decoder, run))


_CIRCLES = Scored("circle_accuracy")
_RETRAINED: dict[str, Any] = {"source": "Appendix C", "conditions": partial(conditions, retrained=True)}

_ON_THE_WEDGE = [
    _gap(
        "gap-wedge",
        "On the wedge at length 10, the better of the transformer and the GRU has at least 5.5 times "
        "transport's error",
        *(["wedge"], TYPE_A["wedge"], TRANSPORT, 5.5),
        source="Tables 3 and 5",
        headline="Drawing longer loops on a figure of eight than it was trained on, a GRU or a transformer "
        "has at least 5.5 times the error of a model that joins one learned piece for each turn",
    ),
    _gap(
        "gap-wedge-transformer",
        "The transformer has at least 10 times transport's error there",
        *(["wedge"], ["transformer"], TRANSPORT, 10),
        source="Table 3",
    ),
    _gap(
        "gru-beats-transformer",
        "The transformer has at least 1.8 times the GRU's error there",
        *(["wedge"], ["transformer"], ["GRU"], 1.8),
        source="§5.2; Appendix H",
    ),
    _claim(
        "transport-error",
        "Transport's own error there is 0.054 or less",
        *(["wedge"], partial(_mean_of, Scored(), "transport"), 0.054),
        margin=0.019,
        direction="at most",
        oracle=Scored().oracle,
        room=Scored().room,
        source="Table 3",
    ),
    *(
        _grows(
            f"{decoder.lower()}-degrades",
            f"On the wedge, the {decoder}'s error grows {figure} times from length 2 to 10",
            *("wedge", decoder, figure),
            source="Table 6",
        )
        for decoder, figure in (("transformer", 3.5), ("GRU", 30))
    ),
    *(
        _claim(
            f"circles-{decoder.lower()}",
            f"At length 10, {share} of {owner} segments are on the right circle",
            ["wedge"],
            lambda run, decoder=decoder: as_rate(_mean_of(_CIRCLES, decoder, run)),
            figure,
            margin=0.05,
            direction="at least" if figure == 1 else "at most",
            oracle=_CIRCLES.oracle,
            room=_CIRCLES.room,
            source="Table 7",
        )
        for decoder, owner, share, figure in (
            ("transport", "transport's", "all", 1),
            ("transformer", "the transformer's", "only 14%", 0.14),
            ("GRU", "the GRU's", "only 11%", 0.11),
        )
    ),
    *(
        _claim(
            f"order-{decoder}",
            f"{who} tells {direction} {figure:.0%} of reordered wedge words apart",
            ["wedge"],
            lambda run, decoder=decoder: as_rate(over_seeds(fits(decoder, "order_sensitivity", run))),
            figure,
            margin=margin,
            direction=direction,
            room=lambda run: Room(trivial=0, ceiling=1),
            conditions=partial(conditions, metric=ORDER_METRIC),
            source="Appendix E",
        )
        for decoder, who, figure, margin, direction in (
            ("transport", "Transport", 0.8, 0.05, "at least"),
            ("transformer", "The transformer", 0.4, 0.16, "at most"),
        )
    ),
    *(
        _gap(
            f"retrained-{decoder.lower()}",
            f"Retrained for twice the epochs at half the rate, the {decoder} still has {figure} times "
            "transport's error",
            *(["wedge", "wedge-retrained"], [decoder], TRANSPORT, figure),
            **_RETRAINED,
        )
        for decoder, figure in (("transformer", 9), ("GRU", 5))
    ),
    _claim(
        "retrained-loss",
        "Retrained so, neither reaches transport's training loss: the lesser of theirs over transport's is "
        "above 1",
        ["wedge", "wedge-retrained"],
        lambda *runs: min(
            ratio(*(fits(name, "training_loss", *runs) for name in (rival, "transport")))
            for rival in TYPE_A["wedge"]
        ),
        1,
        **_RETRAINED,
    ),
    _gap(
        "gap-wedge-untrained",
        "Does the wedge's gap appear even if transport is not trained at all?",
        *(["wedge"], TYPE_A["wedge"], ["transport" + UNTRAINED], 5.5),
        headline="That model is built to stay on the right circle. Does it have such a lead even before it "
        "is trained?",
        convergence=partial(Scored().curves, TYPE_A["wedge"], ()),
        conditions=partial(conditions, budget="Transport is scored at its initial weights."),
    ),
    _gap(
        "gap-wedge-free-points",
        "Does it appear if transport, like its rivals, starts at random points and may leave the circles?",
        *(["wedge", "wedge-free-points"], TYPE_A["wedge"], [FREE], 5.5),
        conditions=partial(conditions, model="An MLP gives each letter's 32 points freely, with no winding."),
    ),
    _gap(
        "gap-wedge-by-letter",
        "Does the transformer's gap of 10 remain if it, too, draws 32 points for each letter?",
        *(["wedge", "wedge-by-letter"], [BY_LETTER], TRANSPORT, 10),
        conditions=partial(conditions, baselines="Each letter's state in the transformer gives its segment."),
    ),
    _grows(
        "flat-wedge",
        "Is transport's error on the wedge flat from length 2 to 10, if its output is not resampled to 64 "
        "points?",
        *("wedge", "transport" + UNRESAMPLED, 1),
        direction="at most",
        conditions=partial(conditions, model="Transport's 32 points a letter are scored as they are."),
    ),
]

_ON_SURFACES = [
    _gap(
        "gap-torus",
        "On the torus at length 10, the best type-A decoder has twice the error of the best type-B one",
        *(["torus", "torus-rivals"], TYPE_A["torus"], TYPE_B, 2),
        source="Tables 2 and 5",
        headline="On a torus, the best rival has twice the error of such a model",
    ),
    _grows(
        "transport-attention-degrades",
        "On the torus, transport attention's error grows by 14% from length 2 to 10",
        *("torus-rivals", "transport attention", 1.14),
        margin=0.07,
        source="Table 2",
    ),
    _claim(
        "commutes",
        "On the torus, the cover, transport and homotopy decoders give the same points for ab and ba, and "
        "for abab and aabb",
        ["torus"],
        lambda run: max(
            max(fits(decoder, column, run))
            for decoder in ("cover", *TYPE_B)
            for column in ("commutativity_gap", "non_canonical_gap")
        ),
        0,
        margin=0.0005,
        direction="at most",
        source="Table 10",
    ),
    _claim(
        "sorting-composes",
        "Does that transport decoder obey Theorem 3.3 for b followed by a, to within 0.5?",
        *(["torus"], lambda run: max(fits("transport", "unsorted_composition_gap", run)), 0.5),
        direction="at most",
    ),
    _gap(
        "gap-klein",
        "On the Klein bottle at length 10, the best type-A decoder has 2.1 times the error of the best "
        "type-B one",
        *(["klein", "klein-rivals"], TYPE_A["klein"], TYPE_B, 2.1),
        source="Tables 5 and 8",
    ),
    _gap(
        "2-cell-closes-the-gap",
        "On non-canonical Klein words, transport has 1.85 times the homotopy decoder's error",
        *(["klein"], TRANSPORT, ["homotopy"], 1.85, "non-canonical"),
        source="Table 4",
    ),
    _gap(
        "2-cell-is-dormant",
        "On canonical Klein words, those two have the same error",
        *(["klein"], TRANSPORT, ["homotopy"], 1, "canonical"),
        direction="about",
        source="Table 4",
    ),
    *(
        _claim(
            f"right-loop-wins-{space}",
            f"Under the paper's metric on the {title}, do transport and homotopy have at least the error of "
            "the exactly right loop?",
            *([space], partial(Scored().gap, TYPE_B, [RIGHT]), 1),
        )
        for space, title in (("torus", "torus"), ("klein", "Klein bottle"))
    ),
    _gap(
        "gap-torus-based",
        "If every true loop starts at the base point, and transport keeps the word's order, does the "
        "torus's gap of 2 appear?",
        *(["torus-based"], TYPE_A["torus"], [IN_ORDER], 2),
        conditions=partial(conditions, model="Transport does not sort the word."),
    ),
]

# The paper's errors at length 10, in its Tables 2, 3 and 8, and its training losses in Appendices B and C.
_PAPER_ERRORS = {
    "wedge": {"transformer": 0.537, "GRU": 0.297, "transport": 0.054},
    "wedge-retrained": {"transformer": 0.491, "GRU": 0.282},
    "torus": {
        "transformer": 1.54,
        "cover": 1.91,
        "transport attention": 2.09,
        "transport": 0.77,
        "homotopy": 0.8,
    },
    "klein": {"cover": 1.76, "transformer": 2.27, "transport": 1.17, "homotopy": 0.82},
}
_PAPER_LOSSES = {
    "wedge": {"transformer": "0.003", "GRU": "0.0051", "transport": "0.0023"},
    "wedge-retrained": {"transformer": "0.003", "GRU": "0.0054"},
    "torus": dict.fromkeys(_PAPER_ERRORS["torus"], "2.23 to 2.27"),
    "klein": {"cover": "0.831", "transformer": "0.851", "transport": "0.92", "homotopy": "0.92"},
}


def _beside_the_paper(runs: dict[str, Findings]) -> list[dict[str, Any]]:
    table = []
    for name, run in sorted(runs.items(), key=lambda item: not item[0].startswith("wedge")):
        trained = {row["decoder"] for row in run.tables["fits"]}
        for row in select(run.rows, length=10, words="all"):
            decoder = row["decoder"]
            if decoder == PLANTED or (decoder not in trained and name not in (*TYPE_A, "torus-based")):
                continue
            fit = {
                key: mean(fits(decoder, key, run))
                for key in ("epochs", "training_loss")
                if decoder in trained
            }
            table.append(
                {
                    "run": name,
                    "decoder": decoder,
                    "error": row["chamfer"],
                    "low": row["low"],
                    "high": row["high"],
                }
                | {"the paper's": _PAPER_ERRORS.get(name.removesuffix("-rivals"), {}).get(decoder)}
                | {"error to the mean of five true loops": row.get("chamfer_to_mean")}
                | {"epochs": fit.get("epochs"), "training loss": fit.get("training_loss")}
                | {"the paper's loss": _PAPER_LOSSES.get(name.removesuffix("-rivals"), {}).get(decoder)}
            )
    return table


TABLES = {"Each decoder's error a segment at length 10, beside the paper's": _beside_the_paper}

CLAIMS = [*_ON_THE_WEDGE, *_ON_SURFACES]
