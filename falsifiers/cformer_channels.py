"""What C-Former's channels can do: a task that needs the cycle channel, and the profiles of activities."""

from typing import Any

import torch

from compnets.models import CFormer
from compnets.protocols import Cell, Claim, Condition, Experiment, Findings, Plot
from compnets.tasks import read_hapt
from falsifiers._classifier_claims import leads, table
from falsifiers._classifier_data import FILES, Task
from falsifiers._classifiers import NO_CYCLE, Recipe
from falsifiers._conditions import changed, chosen, followed
from falsifiers._data import real_file
from falsifiers._rows import Results, averaged

PROPERTIES = "cformer"

_ACTIVITIES = ("walking", "upstairs", "downstairs", "sitting", "standing", "lying")
_TILE_EDGES = 24


def _profiles(cell: Cell) -> dict[str, Any]:
    """Nothing is trained: each run of 24 samples of a sensor is a flow, which the frozen projectors split."""
    file = real_file(*FILES["activities"])
    assert file is not None
    signals, activities = read_hapt(file)[1]  # [windows, 128, sensors]
    flows = signals.unfold(1, _TILE_EDGES, _TILE_EDGES).permute(
        3, 0, 1, 2
    )  # [edges, windows, tiles, sensors]
    layer = CFormer(signals.shape[2], len(_ACTIVITIES), size="tiny", features=True, tile_mlp=False).layers[0]
    parts = [layer.get_submodule(name)(flows) for name in CFormer.channels]
    energy = torch.stack(parts).square().mean((1, 3, 4))  # [channels, windows]
    shares = energy / energy.sum(0)
    return {"shares": [shares[:, activities == index].mean(1) for index in range(len(_ACTIVITIES))]}


def _profile_summary(results: Results) -> Findings:
    cells = results["v3"]
    shares = [
        {"activity": activity, "channel": channel, "seed": seed, "share": share}
        for seed, cell in cells.items()
        for activity, row in zip(_ACTIVITIES, cell["shares"], strict=True)
        for channel, share in zip(CFormer.channels, row, strict=True)
    ]
    values = torch.tensor([cell["shares"] for cell in cells.values()])  # [seed, activity, channel]
    return Findings(
        "passed",
        "The frozen projectors split each activity's signals.",
        averaged(shares, ["activity", "channel"], "share", rate=True),
        plots=[Plot("Each channel's share of the input's energy", "activity", "share", by="channel")],
        extra={
            "range_over_seeds": float((values.amax(0) - values.amin(0)).max()),
            "range_over_activities": float((values.amax(1) - values.amin(1)).max()),
        },
    )


def runs(scale: str) -> dict[str, Experiment]:
    examples, epochs, seeds = {"smoke": (256, 1, 1), "quick": (6400, 3, 3)}.get(scale, (20_000, 3, 5))
    recipe = Recipe(Task("circulation", 6, examples=examples, tested=examples // 10), "tiny", epochs, 0.015)
    studies = {"circulation": recipe.experiment(["v3", NO_CYCLE, "v1"], seeds, first_seed=100)}
    if real_file(*FILES["activities"]):
        studies["profiles"] = Experiment("profiles", {"v3": _profiles}, _profile_summary, seeds=max(seeds, 2))
    return studies


_PROFILES: list[Condition] = [
    chosen("model", "The frozen Hodge projectors of a tile.", "Those of our tile."),
    changed(
        "data",
        "UCI HAR, with 2,947 test windows. How an input becomes a flow is not in our copy.",
        "The same recordings as UCI HAPT publishes them, cut into 2,996 test windows. Each run of 24 samples "
        "of a sensor is a flow on a tile's edges.",
    ),
    followed("start", "None: the projectors are not learned."),
    chosen("budget", "Several seeds.", "Nothing is trained. A seed draws the weights round the projectors."),
    chosen(
        "metric", "Each activity's profile over the three channels.", "Each channel's share of the energy."
    ),
    followed("baselines", "None."),
]

TABLES = {"Test accuracy, beside the best trivial rule": table}

CLAIMS = [
    leads(
        "cycle-finds-circulation",
        "On a task of ours that only circulation round a ring solves, does cycle injection gain v3 40 "
        "points?",
        *("circulation", NO_CYCLE, 0.4),
        headline="On a task of ours that asks which way a ring winds, does that circulation gain 40 points?",
    ),
    leads("v1-misses-circulation", "Does v3 lead v1 by 40 points there?", "circulation", "v1", 0.4),
    Claim(
        "profiles-ignore-seed",
        "On the HAPT recordings, is each activity's profile the same on every seed, as the paper finds on "
        "HAR?",
        kind="question",
        needs=["profiles"],
        measure=lambda run: run.extra["range_over_seeds"],
        figure=0,
        margin=1e-6,
        direction="at most",
        conditions=_PROFILES,
    ),
    Claim(
        "profiles-differ",
        "Does some channel's share differ between those activities by 5 points or more?",
        kind="question",
        needs=["profiles"],
        measure=lambda run: run.extra["range_over_activities"],
        figure=0.05,
        conditions=_PROFILES,
    ),
]
