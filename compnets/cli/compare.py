"""`compnets compare`."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from compnets._support.errors import CompnetsError
from compnets._support.files import require_writable, write_atomically, write_json
from compnets._support.outcome import EXIT_STATUS
from compnets.cli import flags


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "file",
        type=Path,
        metavar="FILE",
        help="long or wide CSV, JSON Lines, or the runs that Weights & Biases or MLflow export",
    )
    add("--baseline", metavar="ARM", help="the arm that the others must beat")
    add("--margin", type=float, required=True, metavar="X", help="the smallest effect that matters")
    add("--metric", metavar="COLUMN", help="the scores, where several columns could be")
    direction = parser.add_mutually_exclusive_group().add_argument
    direction("--higher-is-better", action="store_const", const=True, help="assumed for score and accuracies")
    direction("--lower-is-better", action="store_const", const=True, help="as for a loss")
    add("--arm", action="append", default=[], metavar="COLUMN", help="what names the arm; may be repeated")
    add("--seed", metavar="COLUMN", help="what runs are paired by (default: the column called seed)")
    add("--block", metavar="COLUMN", help="what names the data set; each is judged, and so is their mean")
    add(
        "--component",
        action="append",
        default=[],
        metavar="COLUMN",
        help="whether a part was on; may be repeated; the claim is then that each part contributes",
    )
    add(
        "--where",
        type=_condition,
        action="append",
        default=[],
        metavar="COLUMN=VALUE",
        help="keep only such rows; may be repeated",
    )
    add("--ignore", action="append", default=[], metavar="COLUMN", help="to play no part; may be repeated")
    add("--repeats", choices=("first", "last", "mean"), help="what counts where a run has several scores")
    add("--same-scale", action="store_true", help="scores such as 0.7 and 65 are in the same units")
    flags.add_decimal(parser)
    add("--json", type=Path, metavar="FILE", help="also write the findings here")
    add("--out", type=Path, metavar="DIR", help="write the tables here, and a page with plots")


def run(args: Namespace) -> int:
    from compnets.protocols import compare

    if args.out and (args.out / "experiment.json").exists():
        raise CompnetsError(f"{args.out} holds the results of an experiment; choose another folder")
    for output in filter(None, (args.json, args.out and args.out / "result.json")):
        require_writable(output)
    if len(dict(args.where)) < len(set(args.where)):
        raise CompnetsError("--where names a column twice, but a row has one value in each")
    findings = compare(
        args.file,
        margin=args.margin,
        baseline=args.baseline,
        metric=args.metric,
        higher_is_better=args.higher_is_better,
        lower_is_better=args.lower_is_better,
        arm=args.arm,
        seed=args.seed,
        block=args.block,
        components=args.component,
        where=dict(args.where),
        ignore=args.ignore,
        repeats=args.repeats,
        same_scale=args.same_scale,
        decimal=args.decimal,
    )
    print(findings)
    if args.json:
        write_json(args.json, findings.to_dict())
    if args.out:
        from compnets.report.html import render_page

        findings._write(args.out)
        page, title = args.out / "report.html", args.file.name
        write_atomically(page, render_page(title, {}, {title: findings.to_dict()}).encode())
        print(f"\nThe page with plots is {page}")
    return EXIT_STATUS[findings.outcome]


def _condition(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ArgumentTypeError(f"{text!r} is not COLUMN=VALUE")
    return name, value
