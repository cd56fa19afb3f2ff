"""Functorial Neural Architectures from Higher Inductive Types: type A against type B on three spaces.

The paper's claims are measured under its protocol (random phases, Chamfer loss, 64 points) and on its
decoders. On the torus its transport decoder sorts the word (Proposition J.1), and on the Klein bottle its two
are nearest to `sorting` and `frame-flipping`. A fair protocol (based loops, ordered error, no resampling) and
the decoder that never sorts answer our own questions.
"""

from collections.abc import Callable
from functools import partial
from statistics import mean
from typing import Any, NamedTuple

from compnets.protocols import Claim, Experiment, Findings, Interval, paired_interval
from falsifiers._loop_arms import FROM_SCRATCH, MATCHED, PLANTED, Protocol
from falsifiers._loop_scores import CLAIMED_LENGTH
from falsifiers._rows import as_rate, by_seed, over_seeds, ratio, select

PROPERTIES = "loops"


class Table(NamedTuple):
    """What the paper reports of one space."""

    source: str
    type_a: tuple[str, ...]
    type_b: tuple[str, ...]  # the best comes first
    gap: float  # the best type-A error over the best type-B error, at length 10


TABLES = {
    "wedge": Table("Tables 3 and 5", ("transformer", "sequential"), ("transport",), 5.5),
    "torus": Table("Tables 2 and 5", ("transformer-wc", "cover", "transport-attention"), ("sorting",), 2.0),
    "klein": Table("Tables 5 and 8", ("cover", "transformer-wc"), ("frame-flipping", "sorting"), 2.1),
}
EPOCH = 94  # steps, for 6,000 samples
EPOCHS = {"smoke": 2, "quick": 2, "desk": 8, "paper": 500}
SEEDS = {"smoke": 1, "quick": 2, "desk": 5, "paper": 10}

_LEAST_FAIR_STEPS = 300  # with one true loop a word and a higher rate, the fair protocol needs fewer
_EQUAL_START = 0.1  # of the common start's own squared distance from the plain loops
_MATCHED_LOSS = 0.0030 / 0.0023  # as near as the paper's transformer came (Appendix C)


def runs(scale: str) -> dict[str, Experiment]:
    steps, seeds = EPOCH * EPOCHS[scale], SEEDS[scale]
    if scale == "smoke":
        return {
            "klein-smoke": Protocol("klein", True, steps, (10,)).experiment(("transport", "cover"), seeds)
        }
    found = {}
    for space, table in TABLES.items():
        arms = [*table.type_a, *table.type_b]
        if space == "wedge":
            arms += [name + suffix for name in table.type_a for suffix in (FROM_SCRATCH, MATCHED)]
            arms.append("free transport" + FROM_SCRATCH)
        paper = Protocol(space, False, steps, (2, 4, 6, 10), table.type_b[0], table.gap)
        found[f"{space}-paper"] = paper.experiment(arms, seeds)
        arms = [*table.type_a, "transformer-based", "transport", *(table.type_b if space == "klein" else ())]
        fair = Protocol(space, True, max(steps // 2, _LEAST_FAIR_STEPS), (2, 10, 100), "transport", table.gap)
        found[f"{space}-fair"] = fair.experiment(arms, seeds)
    if scale in ("desk", "paper"):
        # A desk has time to train the arms of one claim for as long as the paper does.
        wedge = TABLES["wedge"]
        long = Protocol("wedge", False, EPOCH * EPOCHS["paper"], (2, 4, 6, 10), "transport", wedge.gap)
        found["wedge-long"] = long.experiment([*wedge.type_a, *wedge.type_b], seeds)
    return found


def _error(
    run: Findings, decoder: str, length: int = CLAIMED_LENGTH, words: str = "all", score: str = ""
) -> list[float]:
    score = score or ("ordered" if run.config["fair"] else "chamfer")
    return by_seed(run, score, decoder=decoder, length=length, words=words)


def _best(run: Findings, decoders: tuple[str, ...], **where: Any) -> list[float]:
    return min((_error(run, name, **where) for name in decoders), key=mean)


def _gap(above: tuple[str, ...], below: tuple[str, ...], run: Findings, **where: Any) -> Interval:
    return ratio(_best(run, above, **where), _best(run, below, **where))


def _lead(decoders: tuple[str, ...], run: Findings, **where: Any) -> Interval:
    """By how much the best of these decoders has less error than the best output that ignores the word."""
    return paired_interval(_best(run, ("all-zero", "word-blind"), **where), _best(run, decoders, **where))


def _planted(run: Findings, **where: Any) -> Interval:
    return _gap((PLANTED,), (run.config["reference"],), run, **where)


def _fits(run: Findings, decoder: str, column: str) -> list[float]:
    return [row[column] for row in select(run.tables["fits"], decoder=decoder)]


def _unequal_starts(decoders: tuple[str, ...], run: Findings) -> list[str]:
    late = [name for name in decoders if max(_fits(run, name, "start_gap")) > _EQUAL_START]
    return [f"{name} does not start at the same loops as the others" for name in late]


def _unmatched_losses(decoders: tuple[str, ...], run: Findings) -> list[str]:
    """Of the decoder that the gap is measured on."""
    name = min(decoders, key=lambda name: mean(_error(run, name)))
    times = ratio(_fits(run, name, "loss"), _fits(run, "transport", "loss")).estimate
    unmatched = [f"{name} has {times:.2g} times transport's training loss"] if times > _MATCHED_LOSS else []
    return unmatched + _unequal_starts(decoders, run)


def _growth(decoder: str, length: int, run: Findings) -> Interval:
    return ratio(_error(run, decoder, length), _error(run, decoder, 2))


def _rate(score: str, decoder: str, run: Findings) -> Interval:
    return as_rate(over_seeds(_error(run, decoder, score=score)))


def _claim(
    name: str, statement: str, run: str, measure: Callable[..., Any], figure: float, **rest: Any
) -> Claim:
    """The paper's if it has a source, and otherwise our own question."""
    rest.setdefault("kind", "paper" if "source" in rest else "question")
    return Claim(name, statement, needs=[run], measure=measure, figure=figure, **rest)


def _ratio(
    name: str,
    statement: str,
    run: str,
    above: tuple[str, ...],
    below: tuple[str, ...],
    figure: float,
    **rest: Any,
) -> Claim:
    """That the least error `above` is `figure` times the least `below`, give or take a tenth."""
    where = {key: rest.pop(key) for key in ("words", "score") if key in rest}
    conditions: dict[str, Any] = {
        "measure": partial(_gap, above, below, **where),
        "margin": round(figure / 10, 3),
        "competence": partial(_lead, above + below, **where),
        "positive_control": partial(_planted, **where),
        "audit": partial(_unequal_starts, above + below),
        "no_effect": 1,
    }
    return _claim(name, statement, run, figure=figure, **conditions | rest)


def _grows(
    name: str, statement: str, run: str, decoder: str, figure: float, length: int = 10, **rest: Any
) -> Claim:
    """Of one decoder's error, from the training length 2, where it must have learned something."""
    rest |= {"measure": partial(_growth, decoder, length), "competence": partial(_lead, (decoder,), length=2)}
    return _ratio(name, statement, run, (decoder,), (), figure, **rest)


_WEDGE, _KLEIN = TABLES["wedge"], TABLES["klein"]

_GAPS = [
    _ratio(
        "gap-wedge-long",
        "From one start, after the paper's 500 epochs, the best type-A error at length 10 is 5.5 times "
        "type B's (wedge)",
        *("wedge-long", _WEDGE.type_a, _WEDGE.type_b, _WEDGE.gap),
        source=_WEDGE.source,
        headline="Joining learned parts draws long loops on two circles with 5.5 times less error than "
        "rivals, when all start alike",
        command="python -m falsifiers loop-decoders --scale desk",
    ),
    *(
        _ratio(
            f"gap-{space}-paper",
            f"From one start, the best type-A error at length 10 is {table.gap} times type B's ({space})",
            *(f"{space}-paper", table.type_a, table.type_b, table.gap),
            source=table.source,
            headline="On a torus those rivals have twice its error" if space == "torus" else "",
        )
        for space, table in TABLES.items()
    ),
    _ratio(
        "matched-loss",
        "Retrained towards transport's training loss, type A is still 5 times worse (wedge)",
        *("wedge-paper", tuple(name + MATCHED for name in _WEDGE.type_a), _WEDGE.type_b, 5),
        source="Appendix C",
        audit=partial(_unmatched_losses, tuple(name + MATCHED for name in _WEDGE.type_a)),
    ),
    _ratio(
        "2-cell-closes-the-gap",
        "On non-canonical Klein words, the paper's transport has 1.85 times its homotopy decoder's error",
        *("klein-paper", ("sorting",), ("frame-flipping",), 1.85),
        words="non-canonical",
        source="Table 4",
        headline="On a Klein bottle, it has 1.85 times the error without a correction for order",
    ),
    _ratio(
        "2-cell-is-dormant",
        "On canonical Klein words the two have the same error",
        *("klein-paper", ("sorting",), ("frame-flipping",), 1),
        words="canonical",
        source="Table 4",
        direction="about",
        margin=0.1,
    ),
    _ratio(
        "gap-klein-canonical",
        "On canonical Klein words the best type-A error is 1.9 times type B's",
        *("klein-paper", _KLEIN.type_a, _KLEIN.type_b, 1.9),
        words="canonical",
        source="Table 4",
    ),
]

_GROWTH = [
    _grows(
        "transport-attention-degrades",
        "Transport attention's error grows by 14% from length 2 to 10 (torus)",
        *("torus-paper", "transport-attention", 1.14),
        source="§5.1; Table 2",
        margin=0.07,
    ),
    *(
        _grows(
            f"{decoder}-degrades",
            f"The {decoder} decoder's error grows {figure} times from length 2 to 10 (wedge)",
            *("wedge-paper", decoder + FROM_SCRATCH, figure),
            source="Proposition I.1; Table 6",
            audit=None,  # it is compared with itself
        )
        for decoder, figure in (("transformer", 3.5), ("sequential", 30))
    ),
    *(
        _grows(
            f"flat-{space}",
            f"Without resampling, transport's error at length 100 is its error at length 2 ({space})",
            *(f"{space}-fair", "transport", 1, 100),
            source="Proposition I.1",
            margin=0.25,
            direction="at most",
            headline="Its error does not grow from 2 parts to 100" * (space == "wedge"),
        )
        for space in TABLES
    ),
]

_SHAPES = [
    *(
        _claim(
            f"circles-{decoder.split(',')[0]}",
            f"At length 10, {figure:.0%} of segments are on the right circle ({decoder})",
            *("wedge-paper", partial(_rate, "circle_accuracy", decoder), figure),
            margin=0.05,
            direction="at least" if figure == 1 else "at most",
            source="Table 7",
        )
        for decoder, figure in (
            ("transport", 1),
            ("transformer" + FROM_SCRATCH, 0.14),
            ("sequential" + FROM_SCRATCH, 0.11),
        )
    ),
    *(
        _claim(
            f"commutes-{decoder}",
            f"On the torus the {decoder} decoder gives ab and ba the same points",
            *("torus-paper", lambda run, decoder=decoder: max(_fits(run, decoder, "commutativity_gap")), 0),
            margin=0.0005,
            direction="at most",
            source="Table 10",
        )
        for decoder in ("sorting", "cover")
    ),
    *(
        _claim(
            f"order-{decoder.split(',')[0]}",
            f"The {decoder.split(',')[0]} decoder tells {figure:.0%} of reordered wedge words apart",
            "wedge-paper",
            lambda run, decoder=decoder: as_rate(over_seeds(_fits(run, decoder, "order_sensitivity"))),
            figure,
            margin=margin,
            direction=direction,
            source="Appendix E",
        )
        for decoder, figure, margin, direction in (
            ("transport", 0.8, 0.05, "at least"),
            ("transformer" + FROM_SCRATCH, 0.4, 0.16, "at most"),
        )
    ),
]

_QUESTIONS = [
    _ratio(
        "gap-wedge-from-scratch",
        "The wedge's gap appears when, as in the paper, only transport starts on the right circles",
        *("wedge-paper", tuple(name + FROM_SCRATCH for name in _WEDGE.type_a), _WEDGE.type_b, _WEDGE.gap),
        audit=None,
        headline="The gap on two circles appears if, as in the paper, it alone starts on the right circles",
    ),
    _ratio(
        "gap-wedge-all-from-scratch",
        "The wedge's gap appears when type B, too, starts from random points and may leave the circles",
        *("wedge-paper", tuple(name + FROM_SCRATCH for name in _WEDGE.type_a)),
        *(("free transport" + FROM_SCRATCH,), _WEDGE.gap),
        audit=None,
    ),
    *(
        _ratio(
            f"gap-{space}-to-the-mean",
            f"The paper's gap appears against the mean of five true loops, in place of one ({space})",
            *(f"{space}-paper", TABLES[space].type_a, TABLES[space].type_b, TABLES[space].gap),
            score="chamfer_to_mean",
        )
        for space in ("torus", "klein")
    ),
    *(
        _ratio(
            f"gap-{space}-{name}",
            f"The paper's gap appears under the fair protocol{how} ({space})",
            *(f"{space}-fair", rivals, ("transport",), table.gap),
        )
        for space, table in TABLES.items()
        for name, how, rivals in (
            ("fair", "", table.type_a),
            (
                "based-attention",
                " when attention, too, shapes one based loop a letter",
                ("transformer-based",),
            ),
        )
    ),
    _ratio(
        "word-order-closes-the-gap",
        "Under the fair protocol, keeping the word's order closes Table 4's gap with no 2-cell",
        *("klein-fair", ("sorting",), ("transport",), 1.85),
        words="non-canonical",
    ),
    _claim(
        "frame-flip-keeps-the-class",
        "Inverting a after each b gives loops of the word's class",
        *("klein-fair", partial(_rate, "class_accuracy", "frame-flipping"), 1),
        margin=0.05,
    ),
    _claim(
        "sorting-composes",
        "The torus decoder that sorts obeys Theorem 3.3 on b followed by a, to 0.5",
        *("torus-paper", lambda run: max(_fits(run, "sorting", "unsorted_composition_gap")), 0.5),
        direction="at most",
    ),
]

_OURS = [
    _claim(
        "transport-learns",
        "A short run brings transport's error on the Klein bottle near the noise",
        *("klein-smoke", lambda run: max(_error(run, "transport")), 0.02),
        direction="at most",
        kind="guarantee",
    ),
    _claim(
        "klein-at-the-noise-floor",
        "Based Klein loops of length 10 have an ordered error of at most 0.002; the noise alone gives 0.0016",
        *("klein-fair", lambda run: max(_error(run, "transport")), 0.002),
        direction="at most",
        kind="guarantee",
    ),
    _claim(
        "composition-is-exact",
        "Transport's composition gap is zero, for b followed by a too",
        *("torus-fair", lambda run: max(_fits(run, "transport", "unsorted_composition_gap")), 0),
        direction="at most",
        kind="guarantee",
    ),
    *(
        _claim(
            f"class-{space}",
            f"Every trained transport loop is in its word's class, at every length ({space})",
            *(f"{space}-fair", lambda run: min(by_seed(run, "class_accuracy", decoder="transport")), 1),
            kind="guarantee",
        )
        for space in TABLES
    ),
    *(
        _claim(
            f"{output}-rejected-{space}",
            f"The fair error of the {output} output is at least 100 times transport's ({space})",
            *(f"{space}-fair", partial(_gap, (output,), ("transport",)), 100),
            kind="control",
        )
        for space in TABLES
        for output in ("all-zero", "reversed")
    ),
]

CLAIMS = [*_GAPS, *_GROWTH, *_SHAPES, *_QUESTIONS, *_OURS]
