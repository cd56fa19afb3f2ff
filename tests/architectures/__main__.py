"""`python -m tests.architectures [KIND ...]`. It resumes, and fails on any doubt about a verdict."""

import argparse
import json
import os
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import transformers

import compnets
from compnets._support.errors import describe
from compnets.targets.hf import subject_of
from tests.architectures import confirm, tiny
from tests.architectures.table import doubts, page


def examine(folder, kind):
    file = folder / f"{kind}.json"
    if not file.exists():
        file.write_text(json.dumps({"kind": kind, **_results(kind)}))
    return json.loads(file.read_text())


def _results(kind):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    try:
        subject = subject_of(tiny.build(kind), causal=True)
    except Exception as error:
        return {"unbuilt": " ".join(f"{type(error).__name__}: {error}".split())[:200], "laws": {}}
    subject, laws = replace(subject, name=kind, inputs=replace(subject.inputs, max_len=40)), {}
    for result in compnets.check(subject, effort=0.1).results:
        row = laws[result.law] = {
            "outcome": result.outcome,
            "text": str(result),
            "rounding": result.searched.get("rounding"),
        }
        found = result.counterexample
        row |= {"length": found.length, "submodule": found.submodule} if found else {}
        for case in [(), *([(found.file, found.cut, moved) for moved in (0, 0.3)] if found else [])]:
            try:
                row["plain"] = max(confirm.gap(tiny.build(kind), result.law, *case), row.get("plain", 0.0))
            except Exception as error:
                row["plain_error"] = describe(error)
    return {"laws": laws}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(tiny.CLASSES))
    parser.add_argument(
        "--out", type=Path, default=Path("results", f"transformers-{transformers.__version__}")
    )
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count(), 8))
    parser.add_argument("--page", type=Path, help="write the table here, such as docs/transformers.md")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    rows = []
    with ProcessPoolExecutor(args.jobs) as pool:
        for row in pool.map(partial(examine, args.out), args.kinds):
            rows.append(row)
            others = [
                f"{law} {each['outcome']}" for law, each in row["laws"].items() if each["outcome"] != "passed"
            ]
            print(
                f"{row['kind']}: {'not built' if 'unbuilt' in row else ', '.join(others) or 'passed'}",
                flush=True,
            )
    print(Counter(each["outcome"] for row in rows for each in row["laws"].values()))
    print(*(faults := list(doubts(rows))), sep="\n")
    if args.page:
        args.page.write_text(page(rows, transformers.__version__))
    return bool(faults)


if __name__ == "__main__":
    raise SystemExit(main())
