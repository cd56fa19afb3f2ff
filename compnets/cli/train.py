"""`compnets train`."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path

from compnets._support.errors import CompnetsError
from compnets.cli import language, running


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="cct:ID, cct-tiny, cct-tiny-unmasked or a checkpoint")
    language.add_text(parser)
    add("--valid", type=Path, action="append", default=[], metavar="FILE", help="default: the end of --text")
    add("--config", type=Path, metavar="FILE.toml", help="the fields of compnets.protocols.PhasedTraining")
    add(
        "--steps",
        type=int,
        metavar="N",
        help="of all phases together (default: 215000, or 2000 from scratch)",
    )
    running.add_arguments(parser, "1")


def run(args: Namespace) -> int:
    from compnets.models import CCT, SmallGPT
    from compnets.protocols import PhasedTraining
    from compnets.protocols.papers.language.phased_run import FROM_SCRATCH, phased_experiment
    from compnets.protocols.runner.batches import checksum
    from compnets.targets.language_models import factory
    from compnets.tasks import Corpus

    settings = {} if args.steps is None else {"steps": args.steps}
    PhasedTraining().updated(args.config or {}).updated(settings)  # refuse a bad file before a model loads
    model, tokenizer, _ = loaded = language.load(args.model, 2, args)
    if not isinstance(model, CCT):
        raise CompnetsError(f"{args.model} is no CCT; to wrap a GPT-2, write cct:ID")
    recipe = FROM_SCRATCH if isinstance(model.backbone, SmallGPT) else PhasedTraining()
    recipe = recipe.updated(args.config or {}).updated(settings)
    loaded.require_context(args.model, recipe.context)
    text, wanted = Corpus(args.text, tokenizer=tokenizer), recipe.validation_windows * recipe.context
    if args.valid:
        valid = Corpus(args.valid, tokenizer=tokenizer, limit=wanted)
    else:
        text, valid = text.split(max(min(wanted, len(text) // 20), recipe.context))
    text.sample(1, recipe.context)
    windows = valid.windows(recipe.context)
    config = {
        "model": args.model,
        "recipe": asdict(recipe),
        "text": [text.digest(), checksum(windows)],
        "initial_weights": checksum(list(model.parameters())),
    }
    # A pretrained backbone is large enough to gain from the cores that a single cell leaves idle.
    threads = 1 if isinstance(model.backbone, SmallGPT) else 2
    del model, loaded  # each cell builds its own, and this process only waits
    experiment = phased_experiment(factory(args.model), recipe, text, windows, config=config, threads=threads)
    return running.run_and_print(experiment, args)
