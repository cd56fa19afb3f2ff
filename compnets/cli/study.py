"""The protocols of `compnets falsify` that run a study which the user has written."""

from argparse import ArgumentParser, Namespace

from compnets._support.errors import CompnetsError
from compnets.cli import running


def add_arguments(parser: ArgumentParser, kind: str) -> None:
    parser.set_defaults(kind=kind)
    parser.add_argument(
        "study", metavar="file.py:name", help=f"a compnets.protocols.{kind}, or a function that returns one"
    )
    running.add_arguments(parser)


def run(args: Namespace) -> int:
    from compnets import protocols
    from compnets._support.randomness import seeded
    from compnets._support.references import resolve
    from compnets.protocols.training.supervised import blaming

    with seeded(0):  # data made at import is the same when the run resumes
        study = resolve(args.study)
        if callable(study) and not isinstance(study, type):
            with blaming(args.study):
                study = study()
    if not isinstance(study, getattr(protocols, args.kind)):
        raise CompnetsError(f"{args.study} is {type(study).__name__}, not a compnets.protocols.{args.kind}")
    return running.run_and_print(study, args)
