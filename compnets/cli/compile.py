"""`compnets compile`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from compnets._support.errors import CompnetsError
from compnets._support.files import require_writable, unprotect
from compnets.cli import flags


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "spec",
        metavar="SPEC",
        help="a presentation such as '<a, b | ab = ba>'; a TOML file; an Agda file; "
        "or circle, torus, torus-N, wedge, wedge-N, klein, rp2 or genus-N",
    )
    add("--out", type=Path, metavar="DIR", help="for the decoder")
    add(
        "--radii",
        type=float,
        nargs=2,
        metavar=("RING", "TUBE"),
        help="of a torus or a Klein bottle (default: 2 0.8)",
    )
    add("--agda", type=Path, metavar="FILE.agda", help="write the space as a higher inductive type")
    add(
        "--curves",
        type=Path,
        metavar="FILE",
        help="train on a CSV file with the columns word, curve, x, y, ...",
    )
    add("--steps", type=int, default=500, metavar="N", help="of training (default: 500)")
    flags.add_decimal(parser)
    add("--force", action="store_true", help="replace a trained decoder in DIR, or FILE.agda")


def run(args: Namespace) -> int:
    from compnets._support.randomness import seeded
    from compnets.agda.declarations import write_declaration
    from compnets.models import LoopDecoder
    from compnets.models.loop_files import DECODER_FILE
    from compnets.protocols import fit_curves
    from compnets.tasks.curve_files import read_curves

    if not (args.out or (args.agda and not args.curves)):
        raise CompnetsError("give --out DIR for the decoder")
    if args.out and not args.force:
        _require_untrained(args.out)
    for path in filter(None, (args.agda, args.out and args.out / DECODER_FILE)):
        require_writable(path)
    if args.agda and args.agda.exists() and not args.force:
        raise CompnetsError(f"{args.agda} exists; give another file, or --force to replace it")
    with seeded(0):
        decoder = LoopDecoder(args.spec, radii=args.radii)
    if args.agda:
        write_declaration(args.agda, decoder._space.presentation)
        print(f"wrote {args.agda}")
    if not args.out:
        return 0
    space = decoder._space
    lines = [
        f"{space.title} {space.presentation}: "
        f"{decoder.points_per_letter} points a letter in R^{decoder.dim}, "
        f"{sum(p.numel() for p in decoder.parameters()):,} parameters"
    ]
    if args.curves:
        curves = read_curves(args.curves, decoder.dim, args.decimal)
        error = fit_curves(decoder, curves, steps=args.steps)
        lines.append(f"trained on {len(curves):,} curves to a mean squared error of {error:.3g}")
    decoder.save(args.out)
    print(*lines, f"saved in {args.out}", sep="\n")
    return 0


def _require_untrained(folder: Path) -> None:
    from compnets.models import LoopDecoder
    from compnets.models.loop_files import DECODER_FILE

    if (folder / DECODER_FILE).exists() and LoopDecoder.load(folder).shapes.any():
        raise CompnetsError(
            f"{folder} holds a trained decoder; give another folder, or --force to replace it"
        )
    unprotect(folder / DECODER_FILE)
