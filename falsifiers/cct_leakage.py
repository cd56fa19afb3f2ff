"""Does GT-Full, as described, earn its loss by reading the future?

Each model trains with GT-Full active from the start, and is then scored teacher-forced and from prefixes.
"""

from functools import partial

from compnets.models import CCT
from compnets.protocols import Claim, Leakage
from falsifiers._language import SCALES, Scale, texts
from falsifiers._rows import by_seed, over_seeds, select

PROPERTIES = "cct"

_STEPS = {"smoke": 30, "quick": 1500, "large": 4000, "paper": 15_000}


def _model(scale: Scale, causal: bool) -> CCT:
    model = scale.model(causal=causal)
    model.activate(["geometry"])
    return model


def runs(scale: str) -> dict[str, Leakage]:
    sizes, (training, held_out) = SCALES[scale], texts(scale)
    return {
        "leakage": Leakage(
            {"causal": partial(_model, sizes, True), "unmasked": partial(_model, sizes, False)},
            held_out,
            train=training,
            context=sizes.recipe.context,
            windows=min(sizes.recipe.validation_windows, 64),
            steps=_STEPS[scale],
            batch_size=2 * sizes.recipe.batch_size,
            lr=sizes.recipe.lr,
            seeds=sizes.seeds,
        )
    }


CLAIMS = [
    Claim(
        "causal-agrees",
        "With causal GT-Full, each token's two losses differ by at most 1e-4 on average, on every seed",
        kind="guarantee",
        needs=["leakage"],
        measure=lambda run: max(by_seed(run, "apart", model="causal")),
        figure=1e-4,
        direction="at most",
    ),
    Claim(
        "unmasked-is-caught",
        "The protocol falsifies unmasked GT-Full on every seed",
        kind="control",
        needs=["leakage"],
        measure=lambda run: all(
            row["outcome"] == "falsified" for row in select(run.tables["seeds"], model="unmasked")
        ),
        figure=1,
    ),
    Claim(
        "literal-reading-is-honest",
        "With GT-Full as described, the teacher-forced loss is within 0.3 nats of the loss from prefixes",
        needs=["leakage"],
        measure=lambda run: over_seeds(by_seed(run, "gap", model="unmasked")),
        figure=0.3,
        direction="at most",
    ),
]
