"""`compnets audit`. It needs no torch."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from compnets._support.files import require_writable, write_json
from compnets._support.outcome import EXIT_STATUS, Outcome
from compnets.cli import flags

if TYPE_CHECKING:
    from compnets.algebra import Group
    from compnets.tasks.word_files import Rows

AUDIT_FORMAT = 1
_NAMED = 20


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "file", type=Path, metavar="FILE", help="a CSV file with the columns input and target"
    )
    flags.add_group(parser, "group", required=True)
    flags.add_forbid(parser, "FILE fails if a row contains one")
    parser.add_argument("--against", type=Path, metavar="FILE", help="the other side of a split")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the result here")


def run(args: Namespace) -> int:
    from compnets.algebra import Group
    from compnets.tasks.audit import audit_labels, overlap
    from compnets.tasks.patterns import parse_patterns
    from compnets.tasks.word_files import read_words

    group = Group(args.group, args.alphabet or "group")
    patterns = parse_patterns(group, args.forbid)
    if args.json:
        require_writable(args.json)
    data = read_words(args.file, group)
    result = audit_labels(group, data)
    result["overlap"] = args.against and overlap(group, _words(data), _words(read_words(args.against, group)))
    result["rows_with_pattern"] = {
        str(p): sum(int(p.occurs_in(rows.words).sum()) for rows in data) for p in patterns
    }
    leaks = result["overlap"] and (result["overlap"]["prefix"] or result["overlap"]["extension"])
    outcome: Outcome = (
        "falsified"
        if result["wrong_labels"] or leaks or any(result["rows_with_pattern"].values())
        else "passed"
    )
    print(
        f"{outcome.upper()}  audit  {args.file}",
        *(f"  {line}" for line in _report(result, group, args)),
        sep="\n",
    )
    if args.json:
        write_json(args.json, {"format": AUDIT_FORMAT, "outcome": outcome, "group": group.name, **result})
    return EXIT_STATUS[outcome]


def _words(data: Sequence[Rows]) -> Iterator[list[int]]:
    return (word for rows in data for word in rows.words.tolist())


def _report(result: Mapping[str, Any], group: Group, args: Namespace) -> Iterator[str]:
    wrong = result["wrong_rows"]
    yield (
        f"{result['rows']:,} rows of {group.name}: {result['wrong_labels']:,} of "
        f"{result['labels']:,} labels are wrong"
    )
    if result["opposite_order"]:
        yield "Every label is right in the opposite order of multiplication, which is SymPy's p*q."
        yield "Here the running product is acc after x: the new token x is applied first."
    else:
        for row in wrong[:_NAMED]:
            yield (
                f"row {row['row']} (line {row['line']}), token {row['position'] + 1}: the label is "
                f"{row['label']}, and should be {row['expected']}"
            )
        if len(wrong) > _NAMED:
            yield f"and {len(wrong) - _NAMED:,} more rows, which --json lists"
    for pattern, count in result["rows_with_pattern"].items():
        yield f"{count:,} rows contain the held-out pattern {pattern}"
    if shared := result["overlap"]:
        yield (
            f"overlap with {args.against}: {shared['verbatim']:,} rows are in it, {shared['prefix']:,} "
            f"begin one of its words, {shared['extension']:,} begin with one"
        )
        yield (
            f"weaker forms, which chance also gives: {shared['reduced']:,} after cancelling, "
            f"{shared['template']:,} after renaming tokens"
        )
