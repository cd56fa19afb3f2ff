"""How a run of loop decoders stands to the paper's §5 and Appendix B."""

from collections.abc import Sequence

from compnets.protocols import Condition, Findings
from falsifiers._conditions import chosen, unless
from falsifiers._loop_arms import SEEDS
from falsifiers._loop_scores import TEST_WORDS

_TYPE_B = (
    "Transport joins one loop a letter. Each generator is a 2-layer MLP of time, with 128 hidden units and "
    "its winding constrained. It gives 32 points, and a word's points are resampled to 64."
)
_OUR_TYPE_B = (
    "The same, with two hidden layers. Time enters as 532 waves, which gives Table 1's 170K parameters. The "
    "angle steps are shifted to add up to one turn."
)
_MODELS = {
    "wedge": (_TYPE_B, _OUR_TYPE_B),
    "torus": (
        f"{_TYPE_B} The word is sorted first (Proposition J.1). The homotopy decoder, of 195K parameters, "
        "adds an MLP H with a smoothness loss of weight 0.05.",
        f"{_OUR_TYPE_B} H has 64 hidden units. It does not reach the output, since the word is sorted.",
    ),
    "klein": (
        f"{_TYPE_B} The word keeps its order (§5.3). The homotopy decoder adds an MLP H of 64 hidden units, "
        "from ba to a⁻¹b, trained with the generators. How H reaches the output is not stated.",
        f"{_OUR_TYPE_B} Each ba in a word is drawn as a frame of H, and which frame is learned.",
    ),
}
_POOLED = "has 3 layers of width 128 over the letters, whose mean state gives all 64 points"
_RIVALS = {
    "wedge": (
        "A transformer and a GRU, each giving 64 points. Their sizes and output layers on the wedge are not "
        "stated. The torus's transformer has 585K parameters.",
        f"The transformer {_POOLED} (593K parameters). The GRU has width 128 (112K), and each of its states "
        "gives 32 points, which are resampled to 64. Neither is held to the circles.",
    ),
    "torus": (
        "A transformer (585K parameters), a cover decoder (205K) and transport attention (585K), each with "
        "the winding constraint. Their layers are not stated.",
        f"The same sizes. Each transformer {_POOLED}. The cover decoder is an MLP of the winding numbers.",
    ),
    "klein": (
        "A transformer with the winding constraint, and a cover decoder that sees only the two letter "
        "counts. Their sizes on the Klein bottle are not stated.",
        f"The torus's sizes. The transformer {_POOLED}.",
    ),
}
_WORDS = "1,000 loops of each of the {} words of length 1 or 2, with random phases and noise of 0.02"
_DATA = {
    "wedge": (
        f"Two unit circles. {_WORDS.format(6)}. A loop returns to the wedge point after each letter (§5.2).",
        "The same words and noise. A loop cannot both start each letter at the wedge point and start it at "
        "random, so we follow §5.2, which describes this space, and draw no phase.",
    ),
    "torus": (
        f"A torus of radii 2 and 0.8. {_WORDS.format(6)}.",
        "The same. Both angles of a loop start at random.",
    ),
    "klein": (
        f"The half-angle embedding in R⁴. {_WORDS.format(16)}.",
        "The same, with the torus's radii. Both angles of a loop start at random.",
    ),
}
_START = chosen(
    "start",
    "Each decoder is trained from its own initial weights, which are not stated.",
    "PyTorch's defaults. So a decoder whose winding is constrained starts on the space, in the right class, "
    "and the others start at random points.",
)
_METRIC = chosen(
    "metric",
    "Chamfer distance for each segment, with both loops cut into one segment of 32 points a letter "
    "(Definition 5.1), and circle accuracy by a segment's centroid. The test words and their true loops "
    "are not described.",
    f"The same, on {TEST_WORDS} random words of each length. Each has one true loop, drawn as in training, "
    "with 32 points a letter. A claimed ratio has a margin of a quarter, for the paper's own spread over "
    "seeds.",
)
ORDER_METRIC = chosen(
    "metric",
    "The share of pairs of reordered words whose cross-Chamfer distance is above the noise floor. The pairs "
    "and the threshold are not stated.",
    "Every reordering of ab, aab, abb and aabb, against that word. The distance is taken segment by segment, "
    "and the threshold is 0.04.",
)


def conditions(
    *runs: Findings, retrained: bool = False, metric: Condition = _METRIC, **departures: str
) -> list[Condition]:
    """`departures` say, by a condition's name, how a question differs.

    With `retrained`, the last run is Appendix C's.
    """
    config = runs[-1].config
    space = config["space"]
    data = chosen("data", *_DATA[space])
    data = unless(config["samples"] != 1000, data, f"{config['samples']:,} loops a word.")
    data = unless(not config["phases"], data, "Every loop starts at the base point, with no random phase.")
    found = [
        chosen("model", *_MODELS[space]),
        data,
        _START,
        _budget(runs, retrained),
        metric,
        chosen("baselines", *_RIVALS[space]),
    ]
    return [unless(each.what in departures, each, departures.get(each.what, "")) for each in found]


def _budget(runs: Sequence[Findings], retrained: bool) -> Condition:
    paper = (
        "Chamfer loss, AdamW at 0.001 with weight decay 0.0001, a cosine with 20 epochs of warm-up, at "
        "most 500 epochs, and early stopping with patience 80. Seeds 42, 179 and 316."
    )
    wanted = [(500, 1e-3, len(SEEDS))] * len(runs)
    if retrained:
        paper += " Type A is retrained for twice the epochs, at 0.0005."
        wanted[-1] = (1000, 5e-4, len(SEEDS))
    had = [(run.config["epochs"], run.config["rate"], run.config["seeds"]) for run in runs]
    ours = (
        f"The same, in batches of {runs[-1].config['batch']}, with gradients clipped at 1. Early stopping "
        "watches each epoch's training loss, and keeps the last weights."
    )
    return unless(
        had != wanted, chosen("budget", paper, ours), "{} epochs at {:g}, and {} seeds.".format(*had[-1])
    )
