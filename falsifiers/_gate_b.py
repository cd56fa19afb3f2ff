"""The set-up of Lee's Gate B, which Gates C and E share, and its conditions beside the paper's."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from compnets.models import TRACKERS
from compnets.protocols import Condition, Findings, HeldOutPair
from falsifiers._conditions import changed, chosen, followed, unless
from falsifiers._trackers import FadingSsm, StandIn

FIRST_SEED, SEEDS = 20260525, 5
HORIZONS = [4096, 65_536, 524_288, 1_048_576]
SPLITS = {
    "cross-factor": [(0, 2), (2, 0)],
    "first-factor": [(0, 1), (1, 0)],
    "second-factor": [(2, 3), (3, 2)],
}
TRACKER = "stand-in"
BASELINES: Mapping[str, Any] = {
    "bag": TRACKERS["bag-prototype"],
    "GRU": TRACKERS["gru-prototype"],
    "SSM": partial(FadingSsm, prototype=True),
}


def study(models: Mapping[str, Any], split: str = "cross-factor", **options: Any) -> HeldOutPair:
    usual: dict[str, Any] = {
        "budget": "paper",
        "seeds": SEEDS,
        "first_seed": FIRST_SEED,
        "odd_horizons": False,
    }
    return HeldOutPair(models, forbid=SPLITS[split], **usual | options)


def tracker_study(split: str = "cross-factor", temperature: float = 0.0, **options: Any) -> HeldOutPair:
    """One seed and one split always train the same weights, so every gate tests the same models."""
    model = partial(StandIn, temperature=temperature)
    return study({TRACKER: model}, split, supervision="combined", **options)


MODEL = chosen(
    "model",
    "A continuous state, an associative and order-sensitive composition, and a projection to the group at "
    "the readout. The carrier and its size are withheld.",
    "A stand-in of our own, with 5,248 parameters. Each token's learned rotation of 36 learned prototypes "
    "gives a 36 × 36 update, the state is the product of the updates, and the readout projects it. Hard "
    "projection also makes the updates one-hot, since the paper's temperature changes the state too. Nothing "
    "is fitted after training.",
)
START = chosen(
    "start", "Not stated.", "Random rotations and prototypes. The baselines have PyTorch's defaults."
)
RIVALS = chosen(
    "baselines",
    "A bag of tokens, a GRU and a structured SSM (width 64, 2 layers, 16 modes, convolution 4, expansion 2), "
    "each with the finite-group prototype readout.",
    "The same, with a GRU and a bag of width 128, and our cosine readout on learned prototypes. They get the "
    "same words and labels, and AdamW at Gate A's rate of 0.003. As in the paper, they get no local action "
    "or presentation supervision.",
)


def data(run: Findings) -> Condition:
    pairs = " and ".join(f"({pair})" for pair in run.config["held_out"])
    return chosen(
        "data",
        f"S3 × S3 with four generators. 200 training words of 8 tokens avoid {pairs}, and every test word "
        "has both. The tracker also gets local action supervision and presentation supervision.",
        "Words are drawn uniformly, with a label after each token. We read local action supervision as a "
        "label for each generator's action on each of the 36 elements, which tells the tracker the group's "
        "table. Presentation supervision labels each word a^|a| with the identity. The three losses are "
        "added.",
    )


def budget(run: Findings) -> Condition:
    condition = chosen(
        "budget",
        "5 epochs in batches of 40, which is 25 steps, at a small projection temperature. Seeds 20260525 to "
        "20260529. The optimiser is not stated.",
        "The same. The tracker has Adam at 0.05, and a temperature of 1/8 in cosine distance. Each rate "
        "decays over the second half of the steps.",
    )
    steps, seeds = max(each["steps"] for each in run.config["budgets"].values()), run.config["seeds"]
    return unless((steps, seeds) != (25, SEEDS), condition, f"{steps:,} steps, and {seeds} seeds.")


def metric(run: Findings, horizons: list[int]) -> Condition:
    def listed(lengths: list[int]) -> str:
        return f"The final label of 50 words a seed, at {', '.join(f'{n:,}' for n in lengths)} tokens."

    ours = next(iter(run.config["horizons"].values()))
    return unless(ours != horizons, followed("metric", listed(horizons)), listed(ours))


def conditions(run: Findings, horizons: list[int] = HORIZONS) -> list[Condition]:
    return [MODEL, data(run), START, budget(run), metric(run, horizons), RIVALS]


def softened(run: Findings, horizons: list[int] = HORIZONS) -> list[Condition]:
    """The conditions of a row that names a temperature. The paper trains at a small one on its scale."""
    ours = (
        "Our scale is in multiples of the training temperature. On it the tracker trains at T = 1, "
        "which is the paper's soft regime, and not at a small T."
    )
    return [
        changed(each.what, each.paper, ours) if each.what == "budget" and each.same is not False else each
        for each in conditions(run, horizons)
    ]
