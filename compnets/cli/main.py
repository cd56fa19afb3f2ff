"""The command line. It imports torch only once a command runs."""

import io
import os
import sys
from collections.abc import Sequence

from compnets._support.errors import USER_FAULTS, describe
from compnets.cli.arguments import make_parser


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return int(args.run(args))
    except KeyboardInterrupt as interruption:
        during = reversed(getattr(interruption, "__notes__", []))  # the law, then the input
        print("compnets: interrupted", *during, file=sys.stderr)
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 2
    except USER_FAULTS as error:  # an uncaught exception would exit with 1, which means falsified
        if os.environ.get("COMPNETS_TRACEBACK"):
            raise
        print(f"compnets: error: {describe(error)}", file=sys.stderr)
        return 2
