"""`compnets check` and `compnets replay`."""

import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from compnets._errors import USER_FAULTS, describe, require_count
from compnets._files import require_writable, write_json
from compnets._outcome import EXIT_STATUS
from compnets.algebra import Group
from compnets.cli._subjects import load, replay
from compnets.laws._check import DEFAULT_LAWS, as_law, check, laws_for, make_search
from compnets.laws._engine import storage
from compnets.laws._engine.inputs import LENGTH_LIMIT, Inputs, features, tokens
from compnets.laws._engine.law import Law, Search
from compnets.laws._engine.result import Report, Result
from compnets.laws._tracking import TrackingLaw


def run_check(args: Namespace) -> int:
    group = Group(args.group, args.alphabet or "generators") if args.group else None
    laws = [as_law(name, group) for name in dict.fromkeys(args.law or (["homomorphism"] if group else []))]
    search = make_search(args.seed, args.effort)
    if args.max_len is not None:
        require_count("--max-len", args.max_len, 1, LENGTH_LIMIT)
    inputs = tokens(max(len(group.letters), 2)) if group else None
    inputs = tokens(args.tokens) if args.tokens is not None else inputs
    inputs = features(args.features) if args.features is not None else inputs
    if args.json:
        require_writable(args.json)
    results: list[Result] = []
    for target in args.targets:
        for result in _check_target(target, inputs, args.max_len, laws, search):
            repeated = results and (results[-1].subject, results[-1].message) == (target, result.message)
            if result.outcome == "error":
                print(
                    replace(result, message="as above") if repeated else result, file=sys.stderr, flush=True
                )
            else:
                print(result, flush=True)
            results.append(result)
    if len(results) > 1:
        print(
            ", ".join(f"{count} {outcome}" for outcome, count in Counter(r.outcome for r in results).items())
        )
    return _finish(Report(tuple(results)), args)


def run_replay(args: Namespace) -> int:
    subject = None
    if args.target:
        inputs = storage.read(args.file).inputs
        subject = replace(load(args.target, inputs), inputs=inputs)
    report = replay(args.file, subject)
    print(report)
    return _finish(report, args)


def _check_target(
    target: str, inputs: Inputs | None, max_len: int | None, laws: list[Law], search: Search
) -> Iterator[Result]:
    try:
        subject = load(target, inputs)
        if max_len:
            subject = replace(subject, inputs=replace(subject.inputs, max_len=max_len))
        declared = laws_for(subject, None)
    except USER_FAULTS as error:
        for name in [law.name for law in laws] or DEFAULT_LAWS:
            yield Result(target, name, "error", describe(error), seed=search.seed)
        return
    # A law asked for by name keeps the options, such as exactness, with which the subject declares it.
    by_kind = {
        (type(law), law.name): law for law in declared if law._options() and not isinstance(law, TrackingLaw)
    }
    for law in [by_kind.get((type(law), law.name), law) for law in laws] or declared:
        yield from check(subject, [law], seed=search.seed, effort=search.effort).results


def _finish(report: Report, args: Namespace) -> int:
    if args.json:
        write_json(args.json, report.to_dict())
    return EXIT_STATUS[report.outcome]
