"""`compnets falsify leakage`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from compnets._support.errors import CompnetsError
from compnets.cli import language, running


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help=language.MODELS)
    add("--model", action="append", default=[], metavar="MODEL", help="the same; may be repeated")
    language.add_text(parser)
    add("--context", type=int, default=32, metavar="N", help="tokens a window (default: 32)")
    add("--windows", type=int, default=32, metavar="N", help="to score (default: 32)")
    language.add_own_model(parser)
    add(
        "--steps", type=int, metavar="N", help="train first (default: 2000 for cct-tiny and its twin, else 0)"
    )
    add("--train", type=Path, action="append", default=[], metavar="FILE", help="default: the rest of --text")
    running.add_arguments(parser, "3 with training, else 1")


def run(args: Namespace) -> int:
    from compnets.protocols import Leakage
    from compnets.protocols.papers.language.phased_run import FROM_SCRATCH
    from compnets.targets.built_ins import TINY_CCTS
    from compnets.targets.language_models import factory
    from compnets.tasks import Corpus

    if not (names := list(dict.fromkeys(args.models + args.model))):
        raise CompnetsError(
            "name a model, as in: compnets falsify leakage hf:openai-community/gpt2 --out DIR"
        )
    tokenizers = {language.load(name, args.context, args).tokenizer for name in names}
    if len(tokenizers) > 1:
        raise CompnetsError("these models have different tokenizers; run each on its own")
    tokenizer, steps = tokenizers.pop(), args.steps
    if steps is None:
        steps = FROM_SCRATCH.steps if args.train or all(name in TINY_CCTS for name in names) else 0
    scored = None if steps and not args.train else max(args.context * args.windows, 1)
    study = Leakage(
        {name: factory(name, args.weights) for name in names},
        Corpus(args.text, tokenizer=tokenizer, limit=scored),
        context=args.context,
        windows=args.windows,
        steps=steps,
        train=Corpus(args.train, tokenizer=tokenizer) if args.train else None,
    )
    return running.run_and_print(study, args)
