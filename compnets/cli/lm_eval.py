"""`compnets evaluate`: a language model under lm-eval, on tasks that score given continuations."""

from argparse import Namespace
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch

from compnets._support.devices import require_cuda
from compnets._support.errors import CompnetsError, require_count, unknown
from compnets._support.files import require_writable, write_json
from compnets._support.randomness import seeded
from compnets.protocols.language.scoring import device_of, logits_of, losses_of
from compnets.report.tables import render_table
from compnets.targets.language_models import Loaded, load
from compnets.tasks.text import encoder

SCORES_FORMAT = 1
_PAPER_TASKS = ("arc_easy", "hellaswag", "blimp", "lambada_openai", "copa")


class Scorer:
    """The three methods that lm-eval asks of a model."""

    def __init__(self, loaded: Loaded, context: int) -> None:
        self._model, self._encode, self._context = loaded.model.eval(), encoder(loaded.tokenizer), context
        # lm-eval, too, begins a text that has no context with GPT-2's end-of-text token.
        marker = self._tokens("<|endoftext|>")
        self._start = marker if len(marker) == 1 else self._tokens("\n")

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        return [self._continuation(*request.args) for request in requests]

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        return [self._continuation("", request.args[0])[0] for request in requests]

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        raise CompnetsError("tasks that generate text are not supported, only those that score it")

    def _tokens(self, text: str) -> list[int]:
        return [int(token) for token in self._encode(text)]

    def _continuation(self, context: str, continuation: str) -> tuple[float, bool]:
        given = self._tokens(context.rstrip())  # a space belongs to the word after it
        tokens = (given or self._start) + self._tokens(context + continuation)[len(given) :]
        # A model that can read the future is given nothing but each token's prefix.
        stride = self._context if getattr(self._model, "causal", True) else 1
        starts = range(len(given or self._start), len(tokens), stride)
        scores = [self._last(tokens[: start + stride], min(stride, len(tokens) - start)) for start in starts]
        return sum(score for score, _ in scores), all(greedy for _, greedy in scores)

    @torch.no_grad()
    def _last(self, tokens: list[int], count: int) -> tuple[float, bool]:
        window = torch.tensor([tokens[-self._context - 1 :]], device=device_of(self._model))
        logits, targets = logits_of(self._model, window[:, :-1])[:, -count:], window[:, -count:]
        return -float(losses_of(logits, targets).sum()), bool((logits.argmax(-1) == targets).all())


def run_evaluate(args: Namespace) -> int:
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
    adapter = type("Adapter", (Scorer, api.LM), {})(loaded, args.context)
    api.LM.__init__(adapter)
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
