"""`compnets hodge`."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unicodedata import normalize

from compnets._support.errors import CompnetsError, unknown
from compnets._support.files import require_writable, write_json
from compnets.cli import flags

if TYPE_CHECKING:
    from compnets.tasks.flow_files import Flows

HODGE_FORMAT = 1
_DETAILS = ("hodge.json", "potentials.csv", "edges.csv", "hodge.png")


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "file", type=Path, metavar="FILE", help="a TNTP flow file, or a CSV file with source, target and flow"
    )
    add("--separate", action="store_true", help="keep each link as an edge, and do not net two-way links")
    add("--source", metavar="COLUMN", help="default: the one called source, from or the like")
    add("--target", metavar="COLUMN", help="default: the one called target, to or the like")
    add("--flow", metavar="COLUMN", help="default: the one called flow or volume")
    add("--weight", metavar="COLUMN", help="of each edge in the inner product (default: 1)")
    add(
        "--triangles", action="store_true", help="fill every triangle, and split cycle into curl and harmonic"
    )
    add(
        "--boundary",
        action="append",
        default=[],
        metavar="NODE",
        help="split gradient in two; may be repeated",
    )
    flags.add_decimal(parser)
    add("--json", type=Path, metavar="FILE", help="also write the energies here")
    add("--out", type=Path, metavar="DIR", help="write energies, potentials, each edge's parts and a plot")


def run(args: Namespace) -> int:
    import numpy as np

    from compnets._support.tables import render_table
    from compnets.algebra import Hodge
    from compnets.tasks.flow_files import read_flows

    if args.json:
        require_writable(args.json)
    for name in _DETAILS if args.out else ():
        require_writable(args.out / name)
    links = read_flows(
        args.file,
        source=args.source,
        target=args.target,
        flow=args.flow,
        weight=args.weight,
        decimal=args.decimal,
    )
    flows = links if args.separate else links.netted()
    if not flows.flow.any():
        hint = " once two-way links are netted; --separate keeps each link" if links.flow.any() else ""
        raise CompnetsError(f"every flow in {args.file} is zero{hint}")
    if strangers := set(args.boundary) - set(flows.nodes):
        raise unknown("node", min(strangers), flows.nodes[:30])
    # A node whose only links were loops has no edge left, and is a piece of its own.
    linked = np.unique(flows.ends)
    boundary = np.intersect1d([flows.nodes.index(name) for name in args.boundary], linked).tolist()
    triangles: Any = "all" if args.triangles else None
    hodge = Hodge(
        flows.ends, weights=flows.weights, triangles=triangles, boundary=boundary if args.boundary else None
    )
    energy = {name: float(share) for name, share in hodge.energy(flows.flow).items()}
    summary = {
        "format": HODGE_FORMAT,
        "nodes": len(flows.nodes),
        "edges": len(flows.ends),
        "links": len(links.ends),
        "netted": not args.separate,
        "pieces": hodge.betti[0] + len(flows.nodes) - len(linked),
        "cycles": hodge.betti[1],
        "energy": energy,
    }
    if args.out:
        potential = np.zeros(len(flows.nodes))
        potential[linked] = hodge.potential(flows.flow)
        _write_details(args, flows, hodge.split(flows.flow), potential, energy)
    for path in filter(None, (args.json, args.out and args.out / "hodge.json")):
        write_json(path, summary)
    _warn_of_twins(flows.nodes)
    source = "" if args.separate else f", netted from {summary['links']:,} links"
    print(
        f"{summary['nodes']:,} nodes and {summary['edges']:,} edges{source}; "
        f"pieces {summary['pieces']:,}, independent cycles {summary['cycles']:,}"
    )
    print(
        render_table([{"part": name, "share of energy": f"{share:.10f}"} for name, share in energy.items()])
    )
    return 0


def _warn_of_twins(nodes: list[str]) -> None:
    seen: dict[str, str] = {}
    for name in nodes:
        if (twin := seen.setdefault(normalize("NFKC", name).casefold().rstrip("."), name)) != name:
            print(f"compnets: warning: {twin!r} and {name!r} are taken as different nodes", file=sys.stderr)
            return


def _write_details(
    args: Namespace, flows: Flows, parts: dict[str, Any], potential: Any, energy: dict[str, float]
) -> None:
    from compnets._support.tables import write_csv
    from compnets.report.figures import plot_flow

    write_csv(
        args.out / "potentials.csv", ["node", "potential"], zip(flows.nodes, potential.tolist(), strict=True)
    )
    sources, targets = ([flows.nodes[end] for end in ends] for ends in flows.ends.T.tolist())
    columns = {"source": sources, "target": targets, "flow": flows.flow.tolist()}
    columns |= {name: part.tolist() for name, part in parts.items()}
    write_csv(args.out / "edges.csv", list(columns), zip(*columns.values(), strict=True))
    plot_flow(
        args.out / "hodge.png",
        flows.ends,
        {name: parts[name] for name in ("gradient", "cycle")},
        potential,
        energy,
    )
