"""`compnets certify`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from compnets._support.errors import CompnetsError, unknown
from compnets._support.files import read_versioned

if TYPE_CHECKING:
    from compnets.algebra import Group


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="RUN", help="a folder that `falsify held-out-pair` wrote")
    add(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="for Tracker.agda and the modules that it needs",
    )
    add("--model", metavar="M", help="default: the run's first")
    add("--seed", type=int, metavar="N", help="default: the run's first")
    add("--group", metavar="G", help="needed only if the run's group came from a table")
    add("--check", action="store_true", help="also run Agda on it")


def run(args: Namespace) -> int:
    import numpy as np

    from compnets.agda.agda import objection
    from compnets.agda.certificates import write_certificate
    from compnets.protocols.runner.folder import read_cell

    config = read_versioned(args.folder / "experiment.json", 1, ["config"])["config"]
    if config.get("experiment") != "held-out-pair":
        raise CompnetsError(f"{args.folder} is not a run of `compnets falsify held-out-pair`")
    model, seed = args.model or config["arms"][0], config["first_seed"] if args.seed is None else args.seed
    if model not in config["arms"]:
        raise unknown("model", model, config["arms"])
    result = (read_cell(args.folder, (model, seed)) or {}).get("result")
    if not result:
        raise CompnetsError(f"{args.folder} has no finished cell of {model} with seed {seed}")
    if result["transitions"] is None:
        raise CompnetsError(
            f"{model} is no finite automaton, so it has no certificate; see transitions() in the manual"
        )
    group, table = _group(config, args.group, args.folder), np.array(result["transitions"])
    if table.shape != group._edges.shape or table.dtype.kind != "i" or table.min() < 0:
        raise CompnetsError(
            f"the cell of {model} with seed {seed} is damaged: its table does not fit {group.name}"
        )
    file = write_certificate(args.out, group, table)
    print(f"wrote {file}")
    if not args.check:
        wrong = int((table != group._edges).sum())
        print(
            f"Agda will reject it: {wrong} edges are wrong"
            if wrong
            else f"To check it: cd {args.out} && agda {file.name}"
        )
        return int(wrong > 0)
    if (said := objection(file)) and "false != true" not in said:
        raise CompnetsError(f"Agda could not check {file}:\n{said[:2000]}")
    print(
        "FALSIFIED  Agda rejects the certificate"
        if said
        else "PASSED  Agda accepts it: the tracker's automaton is right on every word"
    )
    print("That its forward follows the automaton was tested by the run, and is not proved.")
    return int(bool(said))


def _group(config: dict[str, Any], name: str | None, folder: Path) -> Group:
    from compnets.algebra import Group

    try:
        group = Group(name or config["group"], config["alphabet"])
    except CompnetsError as error:
        raise CompnetsError(f"{error}. Give the run's group with --group") from error
    if group._description()["cayley_graph"] != config["cayley_graph"]:
        raise CompnetsError(f"{group.name} is not the group of {folder}; give that with --group")
    return group
