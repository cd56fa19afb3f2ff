"""`compnets depends`."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from compnets._support.errors import CompnetsError
from compnets._support.files import require_writable, write_json
from compnets._support.outcome import EXIT_STATUS


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("target", metavar="TARGET", help="as for check: file.py:name, hf:ID_OR_FOLDER, cct-tiny and so on")
    add("--out", type=Path, required=True, metavar="FILE.png", help="the picture: .png, .svg or .pdf")
    add("--json", type=Path, metavar="FILE", help="also write it as 0 and 1, a row an output position")
    add("--submodule", metavar="PATH", help="draw this module's output, such as layers.0, not the model's")
    add("--axis", metavar="NAME", help="of the inputs (default: time, or the first that is not the batch)")
    add("--length", type=int, metavar="N", help="along that axis (default: the example's, or 32)")
    add("--mode", choices=("eval", "train"), default="eval", help="default: eval")
    add("--law", metavar="LAW", help="draw the pattern that this law allows beside it, such as causal")
    inputs = parser.add_mutually_exclusive_group()
    inputs.add_argument("--tokens", type=int, metavar="VOCAB", help="the model takes [B, T] ids below VOCAB")
    inputs.add_argument("--features", type=int, metavar="DIM", help="the model takes [B, T, DIM] features")
    add("--no-weights", action="store_true", help="draw an hf: architecture from its config.json alone")


def run(args: Namespace) -> int:
    from compnets.engine.proof.weightless import Unfollowed
    from compnets.laws.reads.depends import depends
    from compnets.report.dependencies import plot_dependencies, summary
    from compnets.report.figures import require_image
    from compnets.subjects.inputs import features, tokens
    from compnets.targets.resolver import load
    from compnets.targets.weightless import without_weights

    require_image(args.out)
    if args.json:
        require_writable(args.json)
        if args.json.resolve() == args.out.resolve():
            raise CompnetsError("--out and --json name the same file")
    inputs = None if args.tokens is None else tokens(args.tokens)
    inputs = inputs if args.features is None else features(args.features)
    subject = without_weights(args.target) if args.no_weights else load(args.target, inputs)
    try:
        found = depends(
            subject,
            axis=args.axis,
            length=args.length,
            submodule=args.submodule,
            mode=args.mode,
            law=args.law,
        )
    except Unfollowed as error:
        print(f"compnets: nothing was drawn: {error}", file=sys.stderr)
        return EXIT_STATUS["inconclusive"]
    plot_dependencies(args.out, found)
    if args.json:
        write_json(args.json, found.to_dict())
    print(summary(found), f"wrote {args.out}", sep="\n")
    return 0
