"""Inside C-Former: each tile's energy in training, a frozen backbone on a new task, and activity profiles."""

import copy
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from compnets.models import CFormer
from compnets.protocols import Cell, Claim, Experiment, Findings, Interval, Plot, paired_interval
from compnets.tasks import read_hapt
from falsifiers._classifiers import BATCH, accuracy, fit
from falsifiers._data import real_file
from falsifiers._rows import Results, averaged, by_seed, over_seeds, ratio, seed_rows
from falsifiers._rungs import Labelled, Rung, data_of, shortcuts

PROPERTIES = "cformer"

RETAINED = 0.966
_ACTIVITIES = ("walking", "upstairs", "downstairs", "sitting", "standing", "lying")
_LISTOPS = (16, 10)  # tokens and labels
_LOOKS = 16  # at the tiles' energies, over a training
_NODES, _EDGES = 8, 9  # of a graph: about half of such graphs are connected
_TILE_TOKENS, _TILE_EDGES = 6, 24


@dataclass(frozen=True)
class Scale:
    rung: Rung
    size: str
    rate: float
    seeds: int


SCALES = {
    "smoke": Scale(Rung("listops", 12, 2, 128, 1, 32), "tiny", 0.015, 1),
    "quick": Scale(Rung("listops", 24, 3, 3200, 2, 500), "tiny", 0.015, 3),
    "desk": Scale(Rung("listops", 24, 3, 9600, 2, 2000), "tiny", 0.015, 5),
    "paper": Scale(Rung("listops", 1024, None, 20_000, 50, 2000), "s", 0.003, 4),
}


@torch.no_grad()
def _cycle_energies(model: CFormer, x: Tensor) -> Tensor:
    """[tiles]: the mean square flow in the last layer's cycle channel."""
    heard: list[Tensor] = []
    with ExitStack() as hooks:
        channel = model.layers[-1].get_submodule("cycle")
        hooks.enter_context(channel.register_forward_hook(lambda _, __, flow: heard.append(flow)))
        model(x)
    return heard[0].square().mean((0, 1, 3)).cpu()  # from [edges, B, tiles, features]


def _graphs(count: int) -> Labelled:
    """Edges as pairs of digit tokens. The label says whether the graph is connected, as half of them are."""
    pairs = torch.combinations(torch.arange(_NODES))
    edges = pairs[torch.rand(4 * count + 99, len(pairs)).argsort(1)[:, :_EDGES]]  # [graphs, edges, 2]
    ends = nn.functional.one_hot(edges, _NODES).sum(2).double()  # [graphs, edges, nodes]
    connected = (torch.linalg.matrix_power(ends.mT @ ends, _NODES - 1) > 0).flatten(1).all(1)
    rows = torch.cat([torch.where(connected == side)[0][: count // 2] for side in (True, False)])
    return 1 + edges[rows].flatten(1), connected[rows].long()


def _every_node_occurs(graphs: Labelled) -> float:
    """The accuracy of the shortcut: most graphs that are not connected have a node with no edge."""
    occurs = nn.functional.one_hot(graphs[0] - 1, _NODES).any(1).all(1)
    return float((occurs == graphs[1]).double().mean())


def _growth_and_transfer(scale: Scale, cell: Cell) -> dict[str, Any]:
    rung, data = scale.rung, data_of(scale.rung)
    steps, probe = rung.epochs * (rung.examples // BATCH), data.validation[0][:BATCH].to(cell.device)
    model = CFormer(*_LISTOPS, size=scale.size, pad=0, tile_mlp=False)
    never_padded = rung.length // 2 // _TILE_TOKENS

    def energies(step: int) -> list[float] | None:
        if step > 1 and step % max(steps // _LOOKS, 1):
            return None
        return _cycle_energies(model, probe)[:never_padded].tolist()

    tiles = fit(cell, model, data.training, steps, scale.rate, energies).measured
    energy = torch.tensor([values for _, values in tiles])  # [looks, tiles]
    change = (energy - energy[0]).abs()
    halfway = (change >= change.amax(0) / 2).double().argmax(0) / len(energy)
    return {
        "tiles": tiles,
        "listops": accuracy(model, data.test, cell.device),
        "listops_shortcut": max(shortcuts(rung, "test").values()),
        "waking_spread": float(halfway.max() - halfway.min()),
        "least_energy": float(energy.min()),
        **_transfer(model, scale, steps, cell),
    }


def _transfer(model: CFormer, scale: Scale, steps: int, cell: Cell) -> dict[str, float]:
    graphs, test = _graphs(scale.rung.examples), _graphs(scale.rung.tested)
    figures = {"graph_shortcut": _every_node_occurs(test)}
    for name in ("frozen", "fine_tuned"):
        moved = copy.deepcopy(model).requires_grad_(name == "fine_tuned")
        moved.head = CFormer(1, 2, size=scale.size, tile_mlp=False).head
        fit(cell, moved, graphs, steps, scale.rate, phase=name)
        figures[name] = accuracy(moved, test, cell.device)
    # The positive control: the fine-tuned model is shown the wrong graph for some labels.
    swapped = torch.rand(len(test[1])) < 2 * (1 - RETAINED)
    spoiled = torch.where(swapped[:, None], test[0][torch.randperm(len(swapped))], test[0])
    return figures | {"spoiled": accuracy(moved, (spoiled, test[1]), cell.device)}


def _growth_summary(results: Results) -> Findings:
    seeds, first = seed_rows(results, "model"), next(iter(results["v3"].values()))
    tiles = [
        {"step": step, "tile": f"tile {tile}", "energy": energy}
        for step, values in first["tiles"]
        for tile, energy in enumerate(values)
    ]
    title = "The cycle channel's energy in each tile"
    return Findings(
        "passed",
        "v3 was trained on ListOps, and then moved to the connectivity of graphs.",
        averaged(seeds, ["model"], "frozen", rate=True),
        tables={"seeds": seeds, "curves": tiles},
        plots=[Plot(title, "step", "energy", by="tile", tables=["curves"], log_y=True)],
    )


def _profiles(size: str, cell: Cell) -> dict[str, Any]:
    """Nothing is trained: each run of 24 samples of a sensor is a flow, which the frozen projectors split."""
    file = real_file("hapt_raw6.npz")
    assert file is not None
    signals, activities = read_hapt(file)[1]  # [windows, 128, sensors]
    flows = signals.unfold(1, _TILE_EDGES, _TILE_EDGES).permute(
        3, 0, 1, 2
    )  # [edges, windows, tiles, sensors]
    layer = CFormer(signals.shape[2], len(_ACTIVITIES), size=size, features=True, tile_mlp=False).layers[0]
    energy = torch.stack(
        [layer.get_submodule(name)(flows).square().mean((0, 2, 3)) for name in CFormer.channels]
    )
    shares = energy / energy.sum(0)  # [channels, windows]
    return {"shares": [shares[:, activities == index].mean(1) for index in range(len(_ACTIVITIES))]}


def _profile_summary(results: Results) -> Findings:
    cells = results["v3"]
    shares = [
        {"activity": activity, "channel": channel, "seed": seed, "share": share}
        for seed, cell in cells.items()
        for activity, row in zip(_ACTIVITIES, cell["shares"], strict=True)
        for channel, share in zip(CFormer.channels, row, strict=True)
    ]
    table = torch.tensor([cell["shares"] for cell in cells.values()])  # [seed, activity, channel]
    return Findings(
        "passed",
        "The frozen projectors split each activity's signals.",
        averaged(shares, ["activity", "channel"], "share", rate=True),
        plots=[Plot("Each channel's share of the input's energy", "activity", "share", by="channel")],
        extra={
            "range_over_seeds": float((table.amax(0) - table.amin(0)).max()),
            "range_over_activities": float((table.amax(1) - table.amin(1)).max()),
        },
    )


def runs(scale: str) -> dict[str, Experiment]:
    sizes = SCALES[scale]
    studies = {"growth": (partial(_growth_and_transfer, sizes), _growth_summary)}
    if scale != "smoke" and real_file("hapt_raw6.npz"):
        studies["profiles"] = (partial(_profiles, sizes.size), _profile_summary)
    config = {"scale": asdict(sizes)}
    return {
        name: Experiment(f"C-Former's {name}", {"v3": arm}, summary, seeds=sizes.seeds, config=config)
        for name, (arm, summary) in studies.items()
    }


def _of_fine_tuned(column: str, run: Findings) -> Interval:
    return ratio(by_seed(run, column), by_seed(run, "fine_tuned"))


def _lead(column: str, shortcut: str, run: Findings) -> Interval:
    return paired_interval(by_seed(run, column), by_seed(run, shortcut))


CLAIMS = [
    Claim(
        "profiles-ignore-seed",
        "The frozen projectors give each activity the same channel shares on every seed",
        source="The UCI HAR result",
        needs=["profiles"],
        measure=lambda run: run.extra["range_over_seeds"],
        figure=0,
        margin=1e-6,
        direction="at most",
    ),
    Claim(
        "frozen-transfer",
        "A frozen backbone keeps 96.6% of fine-tuned accuracy on a graph property",
        source="The transfer result",
        needs=["growth"],
        measure=partial(_of_fine_tuned, "frozen"),
        figure=RETAINED,
        margin=0.02,
        no_effect=1,
        competence=partial(_lead, "fine_tuned", "graph_shortcut"),
        positive_control=partial(_of_fine_tuned, "spoiled"),
    ),
    Claim(
        "profiles-differ",
        "Some channel's share differs between activities by 5 points or more",
        kind="question",
        needs=["profiles"],
        measure=lambda run: run.extra["range_over_activities"],
        figure=0.05,
    ),
    Claim(
        "seed-growth",
        "Tiles wake a quarter of training apart, as the paper's untested seed-growth hypothesis suggests",
        kind="question",
        needs=["growth"],
        measure=lambda run: over_seeds(by_seed(run, "waking_spread")),
        figure=0.25,
        competence=partial(_lead, "listops", "listops_shortcut"),
    ),
    Claim(
        "cycle-stays-alive",
        "No tile's cycle channel dies in training",
        kind="guarantee",
        needs=["growth"],
        measure=lambda run: min(by_seed(run, "least_energy")),
        figure=1e-12,
    ),
]
