"""`compnets words`. It needs no torch."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from compnets._support.errors import require_count
from compnets._support.files import require_writable
from compnets.cli import flags

_MOST_TOKENS = 20_000_000


def add_arguments(parser: ArgumentParser) -> None:
    flags.add_group(parser, "group", required=True)
    flags.add_forbid(parser, "no word contains one")
    add = parser.add_argument
    add("--test", action="store_true", help="every word contains all the patterns instead")
    add("--length", type=int, required=True, metavar="N")
    add("--count", type=int, required=True, metavar="N")
    add("--seed", type=int, default=0, metavar="N")
    add("--out", type=Path, required=True, metavar="FILE")


def run(args: Namespace) -> int:
    import numpy as np

    from compnets.algebra import Group
    from compnets.tasks.split import make_split
    from compnets.tasks.word_files import write_words

    group = Group(args.group, args.alphabet or "group")
    require_count("--length", args.length, 1, _MOST_TOKENS)
    require_count("--count", args.count, 1, _MOST_TOKENS // args.length)
    require_count("--seed", args.seed, 0, 2**63 - 1)
    require_writable(args.out)
    rng = np.random.default_rng(args.seed)
    if args.test:
        words = np.concatenate(
            list(make_split(group, args.forbid).test_words(args.count, args.length, rng)), axis=1
        )
    elif args.forbid:
        words = make_split(group, args.forbid).training_words(args.count, args.length, rng)
    else:
        words = rng.integers(len(group.letters), size=(args.count, args.length))
    write_words(args.out, group, words, args.seed)
    print(f"wrote {args.count:,} words of {group.name} to {args.out}")
    return 0
