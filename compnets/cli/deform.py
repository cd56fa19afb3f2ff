"""`compnets deform`."""

from argparse import ArgumentParser, Namespace

from compnets.cli import loops


def add_arguments(parser: ArgumentParser) -> None:
    loops.add_arguments(parser, "first", "second")
    parser.add_argument("--steps", type=int, default=16, metavar="N", help="frames a rewrite (default: 16)")


def run(args: Namespace) -> int:
    decoder = loops.load_decoder(args)
    frames = decoder.deform(args.first, args.second, steps=args.steps)
    loops.write(args, decoder, frames, f"{args.first} to {args.second}", numbered=True)
    return 0
