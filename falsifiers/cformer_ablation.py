"""v3 made three changes to v1 at once. Which of them earns its gain on ListOps?

With all three bypassed, v3 computes what v1 does. The control has projectors of the same ranks in a random
basis, which knows nothing of the graph.
"""

from functools import partial

from compnets.models import CFormer
from compnets.protocols import Ablation, Claim, Component
from compnets.tasks import SEQUENCE_TASKS
from falsifiers._classifiers import BATCH, SCALES
from falsifiers._rows import effect, share

PROPERTIES = "cformer"

MARGIN = 0.03
CHANGES = {
    "cycle injection": Component(
        "layers.*.inject", lambda part, nodes: nodes.new_zeros(24, *nodes.shape[1:])
    ),
    "separate projections": Component("layers.*.project", lambda part, nodes: part.shared(nodes)),
    "tile chain": Component("tiling", lambda part, tokens, mask: part.single(tokens, mask)),
}


def runs(scale: str) -> dict[str, Ablation]:
    sizes = SCALES[scale]
    model = partial(CFormer, 16, 10, size=sizes.size, pad=0)
    return {
        "changes": Ablation(
            model=model,
            components=CHANGES,
            train=partial(SEQUENCE_TASKS["listops"], length=sizes.length),
            margin=MARGIN,
            steps=sizes.steps,
            batch_size=BATCH,
            lr=sizes.lr,
            test_size=2 * sizes.tested,
            seeds=1 if scale == "smoke" else 5,
            factorial=True,
            control=partial(model, split="random"),
        )
    }


CLAIMS = [
    Claim(
        "cycle-causes-jump",
        "Reviving the cycle channel causes a jump, of at least half the paper's 64 points",
        needs=["changes"],
        measure=partial(effect, "cycle injection", "contribution"),
        figure=0.32,
    ),
    Claim(
        "cycle-earns-most",
        "It earns most of v3's gain over v1",
        needs=["changes"],
        measure=partial(share, "cycle injection"),
        figure=0.5,
    ),
    *(
        Claim(
            f"{name.replace(' ', '-')}-helps",
            f"{name.capitalize()}: a gain of at least 3 points",
            needs=["changes"],
            measure=partial(effect, name, "contribution"),
            figure=MARGIN,
        )
        for name in CHANGES
    ),
    Claim(
        "hodge-basis-matters",
        "The Hodge projectors beat random ones of the same ranks by at least 3 points",
        needs=["changes"],
        measure=partial(effect, "all", "gain over control"),
        figure=MARGIN,
    ),
    Claim(
        "arms-matched",
        "Every check of the audit holds",
        kind="guarantee",
        needs=["changes"],
        measure=lambda run: all(row["ok"] for row in run.tables["audit"]),
        figure=1,
    ),
]
