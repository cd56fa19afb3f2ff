"""Does GT-Full, as described, earn its loss by reading the future? The paper does not ask; we do.

Each model trains from one backbone with GT-Full active, and is then scored teacher-forced and from prefixes.
"""

from functools import partial

import torch

from compnets.models import CCT
from compnets.protocols import Claim, Leakage
from compnets.tasks import Corpus
from falsifiers._language import SCALES, Scale, texts
from falsifiers._rows import by_seed, over_seeds, select

PROPERTIES = "cct"

_STEPS = {"smoke": 30, "quick": 200, "desk": 400, "large": 2000, "paper": 15_000}
_MOST_WINDOWS = 64  # scoring from prefixes takes a forward for each token


def _model(scale: Scale, text: Corpus, causal: bool) -> CCT:
    model = scale.model(text, 0, torch.device("cpu"), causal=causal)
    model.activate(["geometry"])
    return model


def runs(scale: str) -> dict[str, Leakage]:
    sizes, (training, held_out) = SCALES[scale], texts(scale)
    return {
        "leakage": Leakage(
            {name: partial(_model, sizes, training, name == "causal") for name in ("causal", "unmasked")},
            held_out,
            train=training,
            context=sizes.recipe.context,
            windows=min(sizes.recipe.validation_windows, _MOST_WINDOWS),
            steps=_STEPS[scale],
            batch_size=sizes.recipe.batch_size,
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
        "literal-reading-leaks",
        "With GT-Full as described, scoring from prefixes costs 0.01 nats or more over teacher forcing",
        kind="question",
        needs=["leakage"],
        measure=lambda run: over_seeds(by_seed(run, "gap", model="unmasked")),
        figure=0.01,
    ),
]
