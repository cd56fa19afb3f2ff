"""`compnets evaluate`: a language model under lm-eval."""

from argparse import ArgumentParser, Namespace
from importlib import import_module
from pathlib import Path

from compnets._support.errors import CompnetsError, require_count, unknown
from compnets._support.files import require_writable, write_json
from compnets.cli import language

SCORES_FORMAT = 1
_PAPER_TASKS = ("arc_easy", "hellaswag", "blimp", "lambada_openai", "copa")


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=language.MODELS)
    language.add_own_model(parser)
    add(
        "--task",
        action="append",
        default=[],
        metavar="NAME",
        help="may be repeated (default: arc_easy, hellaswag, blimp, lambada_openai and copa)",
    )
    add("--include-path", type=Path, metavar="DIR", help="a folder with tasks of your own")
    add("--limit", type=int, metavar="N", help="examples a task")
    add("--context", type=int, default=256, metavar="N", help="default: 256")
    add("--gpu", action="store_true", help="run on CUDA, or fail")
    add("--json", type=Path, metavar="FILE", help="also write the scores here")


def run(args: Namespace) -> int:
    from compnets._support.devices import require_cuda, without_tf32
    from compnets._support.randomness import seeded
    from compnets._support.tables import render_table
    from compnets.protocols.papers.language.lm_eval import LmEvalAdapter
    from compnets.targets.language_models import load

    require_count("--context", args.context, 1, 65_536)
    if args.json:
        require_writable(args.json)
    if args.gpu:
        require_cuda()
    try:
        lm_eval, api, tasks = (import_module(f"lm_eval{part}") for part in ("", ".api.model", ".tasks"))
    except ImportError as error:
        raise CompnetsError("this needs the eval extra: run pip install '.[eval]' in the checkout") from error
    with seeded(0):
        loaded = load(args.model, args.tokenizer, args.weights)
    loaded.require_context(args.model, args.context)
    loaded.model.to("cuda" if args.gpu else "cpu")
    manager = tasks.TaskManager(include_path=args.include_path and str(args.include_path))
    names = args.task or list(_PAPER_TASKS)
    if strangers := [name for name in names if name not in manager.all_tasks]:
        raise CompnetsError(str(unknown("task", strangers[0], manager.all_tasks)).partition(" Known:")[0])
    adapter = type("Adapter", (LmEvalAdapter, api.LM), {})(loaded.model, loaded.tokenizer, args.context)
    api.LM.__init__(adapter)
    with without_tf32():
        results = lm_eval.simple_evaluate(
            adapter, tasks=names, task_manager=manager, limit=args.limit, log_samples=False
        )
    rows = [
        {"task": task, "metric": metric.removesuffix(",none"), "value": value}
        for task, metrics in results["results"].items()
        for metric, value in metrics.items()
        if isinstance(value, float)
    ]
    print(render_table(rows))
    if args.json:
        write_json(
            args.json, {"format": SCORES_FORMAT, "model": args.model, "context": args.context, "rows": rows}
        )
    return 0
