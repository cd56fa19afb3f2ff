"""`compnets decode`."""

from argparse import ArgumentParser, Namespace

from compnets.cli import loops


def add_arguments(parser: ArgumentParser) -> None:
    loops.add_arguments(parser, "word")
    parser.add_argument("--close", action="store_true", help="repeat the base point at the end")
    parser.add_argument(
        "--shortest", action="store_true", help="among obstacles: do not return to the base between letters"
    )


def run(args: Namespace) -> int:
    import torch

    decoder = loops.load_decoder(args)
    curve = decoder.shortest(args.word) if args.shortest else decoder.decode(args.word)
    if args.close:
        curve = torch.cat([curve, decoder(torch.zeros(1, 1, dtype=torch.long))[0, :1]])
    loops.write(args, decoder, [curve], args.word, numbered=False)
    return 0
