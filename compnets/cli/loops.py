"""`compnets compile`, `decode` and `deform`."""

from argparse import Namespace
from collections.abc import Sequence

import torch
from torch import Tensor

from compnets._support.errors import CompnetsError
from compnets._support.files import require_writable
from compnets._support.randomness import seeded
from compnets.models import LoopDecoder
from compnets.models.loop_files import DECODER_FILE
from compnets.proofs.declarations import write_declaration
from compnets.protocols import fit_curves
from compnets.tasks.curve_files import read_curves, write_curves


def run_compile(args: Namespace) -> int:
    if not (args.out or (args.agda and not args.curves)):
        raise CompnetsError("give --out DIR for the decoder")
    if args.out:
        require_writable(args.out / DECODER_FILE)
    if args.agda and args.agda.exists() and not args.force:
        raise CompnetsError(f"{args.agda} exists; give another file, or --force to replace it")
    with seeded(0):
        decoder = LoopDecoder(args.spec)
    if args.agda:
        write_declaration(args.agda, decoder._space.presentation)
        print(f"wrote {args.agda}")
    if not args.out:
        return 0
    if (args.out / DECODER_FILE).exists() and not args.force and LoopDecoder.load(args.out).shapes.any():
        raise CompnetsError(
            f"{args.out} holds a trained decoder; give another folder, or --force to replace it"
        )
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


@torch.no_grad()
def run_decode(args: Namespace) -> int:
    decoder = _prepared(args)
    curve = decoder.shortest(args.word) if args.shortest else decoder.decode(args.word)
    if args.close:
        curve = torch.cat([curve, decoder(torch.zeros(1, 1, dtype=torch.long))[0, :1]])
    _write(args, decoder, [curve], args.word, numbered=False)
    return 0


@torch.no_grad()
def run_deform(args: Namespace) -> int:
    decoder = _prepared(args)
    frames = decoder.deform(args.first, args.second, steps=args.steps)
    _write(args, decoder, frames, f"{args.first} to {args.second}", numbered=True)
    return 0


def _prepared(args: Namespace) -> LoopDecoder:
    if not (args.out or args.plot):
        raise CompnetsError("give --out FILE.csv, --plot FILE.png or both")
    if args.out:
        require_writable(args.out)
    if args.plot:
        from compnets.report.figures import require_image

        require_image(args.plot)
    return LoopDecoder.load(args.folder)


def _write(
    args: Namespace, decoder: LoopDecoder, loops: Sequence[Tensor], title: str, *, numbered: bool
) -> None:
    if args.out:
        write_curves(args.out, loops, numbered=numbered)
    if args.plot:
        from compnets.report.figures import plot_loops

        space = decoder._space
        pictures = [space.picture(loop.double().numpy()) for loop in loops]
        plot_loops(
            args.plot, f"{title} on the {space.title}", pictures, [*map(space.picture, space.outline())]
        )
