"""`compnets perplexity`, `compnets train` and `compnets falsify leakage`."""

import math
from argparse import Namespace
from dataclasses import asdict
from functools import partial
from typing import Any

from torch import Tensor

from compnets._support.devices import require_cuda
from compnets._support.errors import CompnetsError, require_count
from compnets._support.files import require_writable, write_json
from compnets._support.outcome import Outcome
from compnets._support.randomness import seeded
from compnets.cli.falsify import run_and_print
from compnets.models import CCT, SmallGPT
from compnets.protocols import Cell, Experiment, Findings, Leakage, PhasedTraining, Plot
from compnets.protocols.experiment import Results
from compnets.protocols.language.scoring import perplexity, teacher_forced, unigram_loss
from compnets.protocols.training import checksum
from compnets.targets.built_ins import TINY_CCTS
from compnets.targets.language_models import Loaded, factory, load
from compnets.tasks import Corpus

PERPLEXITY_FORMAT = 1

# The paper's rates are for a pretrained backbone, and would leave a random one where it is.
FROM_SCRATCH = PhasedTraining(
    steps=2000,
    batch_size=16,
    context=64,
    lr=5e-3,
    backbone_lr=5e-3,
    embedding_lr=5e-3,
    clip=1.0,
    validate_every=200,
)


def run_perplexity(args: Namespace) -> int:
    require_count("--context", args.context, 2, 65_536)
    if args.windows is not None:
        require_count("--windows", args.windows, 1, 10**9)
    if args.json:
        require_writable(args.json)
    if args.gpu:
        require_cuda()
    model, tokenizer, _ = _loaded(args.model, args.context, args)
    text = Corpus(args.text, tokenizer=tokenizer, limit=args.windows and args.windows * args.context)
    windows = text.windows(args.context, args.windows)
    teacher_forced(
        model, windows[:1, :-1] if args.context > 2 else windows[:1]
    )  # T = vocab hides a transpose
    losses = teacher_forced(model.cuda() if args.gpu else model, windows)
    if not math.isfinite(loss := float(losses.mean())):
        raise CompnetsError(f"the loss of {args.model} is {loss}")
    print(
        f"perplexity {perplexity(loss):.4f} per {text.unit} ({loss:.4f} nats), teacher-forced, over "
        f"{losses.numel():,} targets in {len(windows):,} separate windows of {args.context:,} {text.unit}s"
    )
    if isinstance(model, CCT) and not model.causal:
        print(
            "This model can read the future, which flatters the figure. Run compnets falsify leakage on it."
        )
    if args.json:
        figures = {"perplexity": perplexity(loss), "loss": loss, "unit": text.unit, "context": args.context}
        counts = {"windows": len(windows), "targets": losses.numel()}
        write_json(args.json, {"format": PERPLEXITY_FORMAT, "model": args.model, **figures, **counts})
    return 0


def run_leakage(args: Namespace) -> int:
    if not (names := list(dict.fromkeys(args.models + args.model))):
        raise CompnetsError(
            "name a model, as in: compnets falsify leakage hf:openai-community/gpt2 --out DIR"
        )
    tokenizers = {_loaded(name, args.context, args).tokenizer for name in names}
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
    return run_and_print(study, args)


def run_train(args: Namespace) -> int:
    settings = {} if args.steps is None else {"steps": args.steps}
    PhasedTraining().updated(args.config or {}).updated(settings)  # refuse a bad file before a model loads
    model, tokenizer, _ = loaded = _loaded(args.model, 2, args)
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
    arm, summary = (
        partial(_train, args.model, recipe, text, windows),
        partial(_summary, text.unit, unigram_loss(windows)),
    )
    # A pretrained backbone is large enough to gain from the cores that a single cell leaves idle.
    threads = 1 if isinstance(model.backbone, SmallGPT) else 2
    return run_and_print(
        Experiment("training", {"cct": arm}, summary, seeds=1, config=config, threads=threads), args
    )


def _loaded(name: str, context: int, args: Namespace) -> Loaded:
    for file in args.text:
        if not file.exists():
            raise CompnetsError(f"no such file: {file}")
    with seeded(0):
        loaded = load(name, getattr(args, "tokenizer", None), getattr(args, "weights", None))
    loaded.require_context(name, context)
    return loaded


def _train(name: str, recipe: PhasedTraining, text: Corpus, windows: Tensor, cell: Cell) -> dict[str, Any]:
    model: Any = factory(name)().to(cell.device)
    start = float(teacher_forced(model, windows).mean())
    history = recipe.fit(cell, model, lambda step: text.sample(recipe.batch_size, recipe.context), windows)
    assert cell._folder
    model.save(cell._folder)
    return {"validations": [[0, {"phase": "start", "loss": start}], *history.measured]}


def _summary(unit: str, unigram: float, results: Results) -> Findings:
    curve = [
        {"seed": seed, "step": step, **row, "perplexity": perplexity(row["loss"])}
        for seed, cell in results["cct"].items()
        for step, row in cell["validations"]
    ]
    best = {(row["seed"], row["phase"]): row for row in sorted(curve, key=lambda row: -row["loss"])}
    rows = [row for row in curve if row is best[row["seed"], row["phase"]]]
    start, end = ({row["seed"]: row["loss"] for row in order} for order in (reversed(rows), rows))
    outcome: Outcome = "passed" if all(end[seed] < start[seed] for seed in end) else "inconclusive"
    moves = ", ".join(f"from {start[seed]:.4f} to {end[seed]:.4f}" for seed in end)
    message = (
        f"Validation loss went {moves} nats a {unit}; token frequencies alone give {unigram:.4f}. "
        "The checkpoint is cct.safetensors in each seed's folder under cells."
    )
    plot = Plot("Validation loss", "step", "loss", by="seed", tables=["validations"])
    return Findings(outcome, message, rows, tables={"validations": curve}, plots=[plot])
