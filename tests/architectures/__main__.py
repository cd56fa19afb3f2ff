"""`python -m tests.architectures [KIND ...]`. It resumes, and fails on any doubt about a verdict."""

import argparse
import json
import os
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

import transformers

from tests.architectures import tiny
from tests.architectures.examination import LAWS, examine
from tests.architectures.table import doubts, page


def remembered(folder, job):
    law, kind = job
    file = folder / f"{kind}.{law}.json"
    if not file.exists():
        file.write_text(json.dumps(examine(kind, law)))
    return json.loads(file.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(tiny.CLASSES))
    parser.add_argument("--laws", nargs="+", choices=LAWS, default=LAWS)
    parser.add_argument(
        "--out", type=Path, default=Path("results", f"transformers-{transformers.__version__}")
    )
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count(), 8))
    parser.add_argument("--page", type=Path, help="write the table here, such as docs/transformers.md")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    jobs, results = list(product(args.laws, args.kinds)), {kind: {} for kind in args.kinds}
    with ProcessPoolExecutor(args.jobs) as pool:
        for (law, kind), row in zip(jobs, pool.map(partial(remembered, args.out), jobs), strict=True):
            if row:
                results[kind][law] = row
                print(f"{kind}: {law} {row['outcome']}, {row['evidence']}", flush=True)
    for kind, law in product(args.kinds, LAWS):  # with those that earlier runs left in the folder
        if (args.out / f"{kind}.{law}.json").exists() and (row := remembered(args.out, (law, kind))):
            results[kind][law] = row
    print(Counter(row["outcome"] for laws in results.values() for row in laws.values()))
    print(*(faults := list(doubts(results))), sep="\n")
    if args.page:
        args.page.write_text(page(results, transformers.__version__))
    return bool(faults)


if __name__ == "__main__":
    raise SystemExit(main())
