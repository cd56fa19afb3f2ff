"""`compnets perplexity`."""

import math
from argparse import ArgumentParser, Namespace
from pathlib import Path

from compnets._support.errors import CompnetsError, require_count
from compnets._support.files import require_writable, write_json
from compnets.cli import language

PERPLEXITY_FORMAT = 1


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=language.MODELS)
    language.add_own_model(parser)
    language.add_text(parser)
    add("--context", type=int, default=256, metavar="N", help="tokens a window (default: 256)")
    add("--windows", type=int, metavar="N", help="the first N, which do not overlap (default: all)")
    add("--gpu", action="store_true", help="run on CUDA, or fail")
    add("--json", type=Path, metavar="FILE", help="also write the result here")


def run(args: Namespace) -> int:
    from compnets._support.devices import require_cuda, without_tf32
    from compnets.models import CCT
    from compnets.protocols.papers.language.scoring import perplexity, teacher_forced
    from compnets.tasks import Corpus

    require_count("--context", args.context, 2, 65_536)
    if args.windows is not None:
        require_count("--windows", args.windows, 1, 10**9)
    if args.json:
        require_writable(args.json)
    if args.gpu:
        require_cuda()
    model, tokenizer, _ = language.load(args.model, args.context, args)
    text = Corpus(args.text, tokenizer=tokenizer, limit=args.windows and args.windows * args.context)
    windows = text.windows(args.context, args.windows)
    model.to("cuda" if args.gpu else "cpu")
    with without_tf32():
        if args.context > 2:  # where the context equals the vocabulary, it would hide transposed logits
            teacher_forced(model, windows[:1, :-1])
        losses = teacher_forced(model, windows)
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
