"""`compnets check` and `compnets replay`."""

import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from compnets._errors import USER_FAULTS, CompnetsError, describe, require_count
from compnets._files import require_writable, write_json
from compnets._outcome import EXIT_STATUS
from compnets.algebra import Group
from compnets.cli._subjects import load, replay
from compnets.laws._check import DEFAULT_LAWS, LAWS, as_law, check, laws_for, make_search
from compnets.laws._engine import storage
from compnets.laws._engine.inputs import LENGTH_LIMIT, Inputs, features, tokens
from compnets.laws._engine.law import Law, Search
from compnets.laws._engine.result import Report, Result
from compnets.laws._tracking import TrackingLaw


def run_check(args: Namespace) -> int:
    group = Group(args.group, args.alphabet or "generators") if args.group else None
    laws = [_law(name, group) for name in dict.fromkeys(args.law or (["homomorphism"] if group else []))]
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
        for result in _check_target(target, inputs, args, laws, search):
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


def _law(name: str, group: Group | None) -> Law | str:
    """A built-in law stays a name, so that each subject can supply the options that it declares."""
    return (
        name if name in LAWS and not (group and issubclass(LAWS[name], TrackingLaw)) else as_law(name, group)
    )


def _check_target(
    target: str, inputs: Inputs | None, args: Namespace, laws: list[Law | str], search: Search
) -> Iterator[Result]:
    def errors(error: BaseException, failed: Sequence[Law | str]) -> Iterator[Result]:
        for law in failed:
            yield Result(
                target, law if isinstance(law, str) else law.name, "error", describe(error), seed=search.seed
            )

    try:
        subject = load(target, inputs)
        subject = replace(subject, channels=args.channel or subject.channels)
        if args.max_len:
            subject = replace(subject, inputs=replace(subject.inputs, max_len=args.max_len))
        chosen = laws or laws_for(subject, None)
    except USER_FAULTS as error:
        yield from errors(error, laws or DEFAULT_LAWS)
        return
    for law in chosen:
        try:
            yield from check(subject, [law], seed=search.seed, effort=search.effort).results
        except CompnetsError as error:
            yield from errors(error, [law])


def _finish(report: Report, args: Namespace) -> int:
    if args.json:
        write_json(args.json, report.to_dict())
    return EXIT_STATUS[report.outcome]
