"""Run the laws, the proofs, the falsifiers and the runner on a card, and write what happened as JSON."""

import argparse
import os
import sys
from pathlib import Path

from compnets import CompnetsError
from compnets._support.devices import require_cuda
from compnets._support.errors import require_count, require_number
from compnets._support.files import require_writable
from tests.acceptance.catalogue import PARTS, checks_for
from tests.acceptance.session import Session

MOST_JOBS = 14  # each holds a CUDA context of its own


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m tests.acceptance", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"default: all of {', '.join(PARTS)}")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu runs one small check of each part")
    add("--all", action="store_true", help="run every check at full size on the CPU too")
    add("--json", type=Path, default=Path("acceptance.json"), metavar="FILE", help="default: acceptance.json")
    add("--minutes", type=float, default=8.5, metavar="N", help="stop after so long (default: 8.5)")
    add("--jobs", type=int, default=min(os.cpu_count() or 1, MOST_JOBS), metavar="N", help="checks at once")
    args = parser.parse_args(argv)
    try:
        require_number("--minutes", args.minutes, 0)
        require_count("--jobs", args.jobs, 1, 1000)
        require_writable(args.json)
        checks = checks_for(args.parts or PARTS, sample=args.device == "cpu" and not args.all)
        if args.device == "cuda":
            require_cuda("Give --device cpu")
        passed = Session(checks, args.device, args.json, 60 * args.minutes).run(args.jobs)
    except CompnetsError as error:
        print(f"acceptance: error: {error}", file=sys.stderr)
        return 2
    return 0 if passed else 1


if __name__ == "__main__":
    raise SystemExit(main())
