"""What `decode` and `deform` share: a compiled decoder in, points and a plot out."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from compnets._support.errors import CompnetsError
from compnets._support.files import require_writable

if TYPE_CHECKING:
    from torch import Tensor

    from compnets.models import LoopDecoder


def add_arguments(parser: ArgumentParser, *words: str) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a compiled decoder")
    for word in words:
        parser.add_argument(word, metavar="WORD", help="such as abA or 'a b a^-1': capitals are inverses")
    parser.add_argument("--out", type=Path, metavar="FILE.csv", help="a header, then one point a line")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="a .png, .svg or .pdf file")


def load_decoder(args: Namespace) -> LoopDecoder:
    from compnets.models import LoopDecoder

    if not (args.out or args.plot):
        raise CompnetsError("give --out FILE.csv, --plot FILE.png or both")
    if args.out:
        require_writable(args.out)
    if args.plot:
        from compnets.report.figures import require_image

        require_image(args.plot)
    return LoopDecoder.load(args.folder).requires_grad_(False)


def write(
    args: Namespace, decoder: LoopDecoder, loops: Sequence[Tensor], title: str, *, numbered: bool
) -> None:
    from compnets.tasks.curve_files import write_curves

    if args.out:
        write_curves(args.out, loops, numbered=numbered)
    if args.plot:
        from compnets.report.figures import plot_loops

        space = decoder._space
        pictures = [space.picture(loop.double().numpy()) for loop in loops]
        plot_loops(
            args.plot, f"{title} on the {space.title}", pictures, [*map(space.picture, space.outline())]
        )
