"""Functorial Neural Architectures from Higher Inductive Types: type A against type B on three spaces.

Each space runs under the paper's protocol (random phases, Chamfer loss, 64 points, a mean of five targets)
and under a fair one (based loops, ordered error, no resampling, single targets).
"""

from collections.abc import Callable
from functools import partial
from statistics import mean
from typing import Any

from compnets.protocols import Claim, Experiment, Findings, Interval
from falsifiers._loop_arms import TRIVIAL, Protocol
from falsifiers._rows import by_seed, over_seeds, ratio, select

PROPERTIES = "loops"

TYPE_A = {  # as in the paper's tables
    "torus": ("transformer-wc", "cover", "transport-attention"),
    "wedge": ("transformer", "sequential"),
    "klein": ("cover", "transformer-wc"),
}
OTHERS = {
    "torus": ("transport", "homotopy", "sorting"),
    "wedge": ("transport",),
    "klein": ("transport", "homotopy", "sorting", "frame-flipping"),
}
GAPS = {"torus": 2.0, "wedge": 5.5, "klein": 2.1}
STEPS = {"smoke": 150, "quick": 750, "paper": 47_000}  # the paper's 500 epochs of 6,000 samples


def runs(scale: str) -> dict[str, Experiment]:
    if scale == "smoke":
        return {
            "klein-smoke": Protocol("klein", True, STEPS[scale], (10,)).experiment(("transport", "cover"), 1)
        }
    lengths, found = (2, 3, 4, 6, 8, 10, 20, 50, 100), {}
    for space, type_a in TYPE_A.items():
        arms = (*type_a, *OTHERS[space], *TRIVIAL)
        ours = ("transformer-based", *(("transformer",) if space == "torus" else ()))
        found[f"{space}-paper"] = Protocol(space, False, STEPS[scale], lengths).experiment(arms, 3)
        found[f"{space}-fair"] = Protocol(space, True, STEPS[scale], lengths).experiment((*arms, *ours), 3)
    for name, fair in (("paper", False), ("fair", True)):
        matched = Protocol("wedge", fair, STEPS[scale], (10,), matched=True)
        found[f"matched-{name}"] = matched.experiment(TYPE_A["wedge"], 3)
    return found


def _error(run: Findings, decoder: str, length: int = 10, words: str = "all", score: str = "") -> list[float]:
    score = score or ("ordered" if run.config["fair"] else "chamfer")
    return by_seed(run, score, decoder=decoder, length=length, words=words)


def _gap(rivals: tuple[str, ...], run: Findings, reference: Findings | None = None) -> Interval:
    return ratio(min((_error(run, name) for name in rivals), key=mean), _error(reference or run, "transport"))


def _against(above: str, below: str, words: str, run: Findings) -> Interval:
    return ratio(_error(run, above, words=words), _error(run, below, words=words))


def _growth(length: int, run: Findings) -> Interval:
    return ratio(_error(run, "transport", length), _error(run, "transport", 2))


def _mean_of(score: str, decoder: str, run: Findings) -> Interval:
    return over_seeds(_error(run, decoder, score=score))


def _fit(column: str, decoder: str, run: Findings) -> Interval:
    return over_seeds([row[column] for row in select(run.tables["fits"], decoder=decoder)])


def _claim(
    name: str, statement: str, run: str, measure: Callable[..., Any], figure: float, **rest: Any
) -> Claim:
    return Claim(name, statement, needs=[run], measure=measure, figure=figure, **rest)


def _on_each_space() -> list[Claim]:
    claims = []
    for space, gap in GAPS.items():
        for protocol in ("paper", "fair"):
            statement = (
                f"At length 10 the best type-A error is {gap} times transport's ({space}, "
                f"{protocol} protocol)"
            )
            run, measure = f"{space}-{protocol}", partial(_gap, TYPE_A[space])
            claims.append(_claim(f"gap-{run}", statement, run, measure, gap, margin=0.1 * gap))
        claims += [
            _claim(
                f"gap-{space}-based-attention",
                "The gap stays when attention, too, shapes one based loop a letter, "
                f"which the paper did not test ({space})",
                f"{space}-fair",
                partial(_gap, ("transformer-based",)),
                gap,
                margin=0.1 * gap,
            ),
            _claim(
                f"flat-{space}",
                f"Transport's error at length 100 is its error at length 2 ({space})",
                f"{space}-fair",
                partial(_growth, 100),
                1,
                margin=0.25,
                direction="at most",
            ),
            _claim(
                f"class-{space}",
                f"Every trained transport loop is in its word's class, at every length ({space})",
                f"{space}-fair",
                lambda run: min(by_seed(run, "class_accuracy", decoder="transport")),
                1,
                kind="guarantee",
            ),
            *(
                _claim(
                    f"{output}-rejected-{space}",
                    f"The fair error of the {output} output is at least 100 times transport's ({space})",
                    f"{space}-fair",
                    partial(_against, output, "transport", "all"),
                    100,
                    kind="control",
                )
                for output in TRIVIAL
            ),
        ]
    return claims


CLAIMS = [
    _claim(
        "transport-learns",
        "A short run brings transport's error on the Klein bottle near the noise",
        "klein-smoke",
        lambda run: max(_error(run, "transport")),
        0.005,
        direction="at most",
        kind="guarantee",
    ),
    *_on_each_space(),
    _claim(
        "klein-at-the-noise-floor",
        "Based Klein loops of length 10 have an ordered error of at most 0.002; the noise alone gives 0.0016",
        "klein-fair",
        partial(_mean_of, "ordered", "transport"),
        0.002,
        direction="at most",
        kind="guarantee",
    ),
    _claim(
        "paper-metric-beats-zeros",
        "Under the paper's protocol transport is better on the torus than an all-zero output",
        "torus-paper",
        partial(_against, "all-zero", "transport", "all"),
        1,
    ),
    _claim(
        "flat-wedge-resampled",
        "With 64 output points, transport's error on the wedge at length 10 is its error at length 2",
        "wedge-paper",
        partial(_growth, 10),
        1,
        margin=0.25,
        direction="at most",
    ),
    *(
        _claim(
            f"circles-{decoder}",
            f"The share of segments on the right circle at length 10, for the {decoder} decoder",
            "wedge-paper",
            partial(_mean_of, "circle_accuracy", decoder),
            figure,
            margin=0.05,
            direction="at least" if figure == 1 else "at most",
        )
        for decoder, figure in (("transport", 1), ("transformer", 0.14), ("sequential", 0.11))
    ),
    *(
        _claim(
            f"{cause}-closes-the-gap-{protocol}",
            f"On non-canonical Klein words, the error of {above} is 1.85 times that of {below}",
            f"klein-{protocol}",
            partial(_against, above, below, "non-canonical"),
            1.85,
            margin=0.2,
        )
        for cause, above, below in (
            ("2-cell", "transport", "homotopy"),
            ("word-order", "sorting", "transport"),
        )
        for protocol in ("paper", "fair")
    ),
    _claim(
        "frame-flip-keeps-the-class",
        "Inverting a after each b gives loops of the word's class",
        "klein-fair",
        partial(_mean_of, "class_accuracy", "frame-flipping"),
        1,
        margin=0.05,
    ),
    *(
        Claim(
            f"matched-loss-{protocol}",
            "With twice the steps to reach transport's training loss, "
            "type A is still 5 times worse on the wedge",
            needs=[f"matched-{protocol}", f"wedge-{protocol}"],
            measure=partial(_gap, TYPE_A["wedge"]),
            figure=5,
            margin=0.5,
        )
        for protocol in ("paper", "fair")
    ),
    _claim(
        "composition-is-exact",
        "Coherence battery: transport's composition gap is zero, for b then a too",
        "torus-fair",
        partial(_fit, "unsorted_composition_gap", "transport"),
        0,
        direction="at most",
        kind="guarantee",
    ),
    *(
        _claim(
            f"commutes-{decoder}",
            f"Coherence battery: the {decoder} decoder gives ab and ba the same points",
            "torus-paper",
            partial(_fit, "commutativity_gap", decoder),
            0,
            margin=0.0005,
            direction="at most",
        )
        for decoder in ("transport", "cover", "sorting")
    ),
    *(
        _claim(
            f"order-{decoder}",
            f"The share of reordered wedge words that the {decoder} decoder tells apart",
            "wedge-paper",
            partial(_fit, "order_sensitivity", decoder),
            figure,
            margin=margin,
            direction=direction,
        )
        for decoder, figure, margin, direction in (
            ("transport", 0.8, 0.05, "at least"),
            ("transformer", 0.4, 0.16, "at most"),
        )
    ),
]
