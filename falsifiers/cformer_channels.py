"""Inside a trained C-Former: each tile's energy, a frozen backbone on a new task, and activity profiles."""

import copy
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from compnets.models import CFormer
from compnets.protocols import Cell, Claim, Experiment, Findings, Interval, Plot, paired_interval
from compnets.tasks import SEQUENCE_TASKS, read_hapt
from falsifiers._classifiers import SCALES, Labelled, Scale, accuracy, fit, majority
from falsifiers._data import real_file
from falsifiers._rows import Results, averaged, by_seed, over_seeds, ratio, seed_rows

PROPERTIES = "cformer"

_ACTIVITIES = ("walking", "upstairs", "downstairs", "sitting", "standing", "lying")
_LOOKS = 16


@torch.no_grad()
def _energies(model: CFormer, x: Tensor, layer: int) -> Tensor:
    """[channel, B, tiles]: the mean square flow in one layer."""
    heard: list[Tensor] = []
    with ExitStack() as hooks:
        for name in model.channels:
            channel = model.layers[layer].get_submodule(name)
            hooks.enter_context(channel.register_forward_hook(lambda _, __, flow: heard.append(flow)))
        model(x)
    return torch.stack(heard).square().mean((1, 4)).cpu()


def _graphs(count: int) -> Labelled:
    """Nine edges on eight nodes, as pairs of digit tokens. The label says whether the graph is connected."""
    edges = torch.combinations(torch.arange(8))[torch.rand(4 * count + 99, 28).argsort(1)[:, :9]]
    ends = nn.functional.one_hot(edges, 8).sum(2).double()
    connected = (torch.linalg.matrix_power(ends.mT @ ends, 7) > 0).flatten(1).all(1)
    rows = torch.cat([torch.where(connected == side)[0][: count // 2] for side in (True, False)])
    return 1 + edges[rows].flatten(1), connected[rows].long()


def _growth_and_transfer(scale: Scale, cell: Cell) -> dict[str, Any]:
    listops, graphs, test = SEQUENCE_TASKS["listops"], _graphs(scale.examples), _graphs(scale.tested)
    model, probe = CFormer(16, 10, size=scale.size, pad=0), listops(64, scale.length)[0].to(cell.device)
    data, untrained = listops(scale.examples, scale.length), copy.deepcopy(model)

    def tiles(step: int) -> list[float] | None:
        if step > 1 and step % max(scale.steps // _LOOKS, 1):
            return None
        return _energies(model, probe, -1)[1].mean(0)[: scale.length // 12].tolist()  # tiles never padded

    figures: dict[str, Any] = {
        "tiles": fit(cell, model, data, scale, tiles),
        "majority": majority(graphs, test),
    }
    for name, source in (("fine-tuned", model), ("frozen", model), ("frozen at random", untrained)):
        moved = copy.deepcopy(source).requires_grad_(name == "fine-tuned")
        moved.head = CFormer(16, 2, size=scale.size).head
        fit(cell, moved, graphs, scale, phase=name)
        figures[name] = accuracy(moved, test, cell.device)
    energy = torch.tensor([values for _, values in figures["tiles"]])
    change = (energy - energy[0]).abs()
    halfway = (change >= change.amax(0) / 2).double().argmax(0) / len(energy)
    return figures | {
        "waking_spread": float(halfway.max() - halfway.min()),
        "least_energy": float(energy.min()),
    }


def _growth_summary(results: Results) -> Findings:
    seeds, first = seed_rows(results, "model"), next(iter(results["v3"].values()))
    tiles = [
        {"step": step, "tile": f"tile {tile}", "energy": energy}
        for step, values in first["tiles"]
        for tile, energy in enumerate(values)
    ]
    plot = Plot(
        "The cycle channel's energy in each tile", "step", "energy", by="tile", tables=["tiles"], log_y=True
    )
    rows = averaged(seeds, ["model"], "frozen")
    return Findings("passed", "Measured.", rows, tables={"seeds": seeds, "tiles": tiles}, plots=[plot])


def _profiles(scale: Scale, cell: Cell) -> dict[str, Any]:
    file = real_file("hapt_raw6.npz")
    assert file is not None
    stride = 1 if scale.length >= 128 else 4
    training, test = ((x[:, ::stride], y) for x, y in read_hapt(file))
    model = CFormer(6, 6, size=scale.size, features=True)
    fit(cell, model, training, scale)
    energy = torch.cat([_energies(model, x.to(cell.device), 0).mean(2) for x in test[0].split(256)], dim=1)
    shares = energy / energy.sum(0)
    return {
        "accuracy": accuracy(model, test, cell.device),
        "majority": majority(training, test),
        "shares": [shares[:, test[1] == activity].mean(1).tolist() for activity in range(6)],
    }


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
        "Measured.",
        averaged(shares, ["activity", "channel"], "share"),
        tables={"seeds": seed_rows(results, "model"), "shares": shares},
        plots=[Plot("Each channel's share of the first layer's energy", "activity", "share", by="channel")],
        extra={
            "range_over_seeds": float((table.amax(0) - table.amin(0)).max()),
            "range_over_activities": float((table.amax(1) - table.amin(1)).max()),
        },
    )


def runs(scale: str) -> dict[str, Experiment]:
    sizes = SCALES[scale]
    studies = {"growth": (_growth_and_transfer, _growth_summary)}
    if scale != "smoke" and real_file("hapt_raw6.npz"):
        studies["profiles"] = (_profiles, _profile_summary)
    return {
        name: Experiment(
            f"C-Former's {name}",
            {"v3": partial(arm, sizes)},
            summary,
            seeds=sizes.seeds,
            config={"scale": asdict(sizes)},
        )
        for name, (arm, summary) in studies.items()
    }


def _retained(run: Findings) -> Interval:
    return ratio(by_seed(run, "frozen"), by_seed(run, "fine-tuned"))


CLAIMS = [
    Claim(
        "cycle-stays-alive",
        "No tile's cycle channel dies in training",
        kind="guarantee",
        needs=["growth"],
        measure=lambda run: min(by_seed(run, "least_energy")),
        figure=1e-12,
    ),
    Claim(
        "seed-growth",
        "Tiles wake at different times: their energies are half-way changed a quarter of training apart",
        needs=["growth"],
        measure=lambda run: over_seeds(by_seed(run, "waking_spread")),
        figure=0.25,
    ),
    Claim(
        "frozen-transfer",
        "A frozen backbone keeps 96.6% of fine-tuned accuracy on a graph property",
        needs=["growth"],
        measure=_retained,
        figure=0.966,
        margin=0.02,
    ),
    Claim(
        "transfer-is-learned",
        "It beats a frozen backbone that was never trained",
        needs=["growth"],
        measure=lambda run: paired_interval(by_seed(run, "frozen"), by_seed(run, "frozen at random")),
        figure=0.02,
    ),
    Claim(
        "profiles-ignore-seed",
        "Each activity's channel shares are the same on every seed, within 1 point",
        needs=["profiles"],
        measure=lambda run: run.extra["range_over_seeds"],
        figure=0.01,
        direction="at most",
    ),
]
