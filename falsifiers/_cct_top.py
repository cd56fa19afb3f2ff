"""Fine-tuning the top of a frozen GPT-2, with and without CCT's parts, and scoring it in two ways.

The frozen layers are causal, so what they make of each window is computed once and serves every arm, every
seed and every prefix. The final norm and the head are frozen too.
"""

import copy
import math
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from compnets.models import GTFull, SmallGPT
from compnets.models.cct.files import pretrained_gpt2
from compnets.models.cct.scorer import Scorer
from compnets.protocols import Cell, Experiment, Findings, Plot, cosine, train
from compnets.tasks import Corpus
from falsifiers._rows import Results, audit_table, averaged, seed_rows

TOP_LAYERS = 2

_BATCH, _CLIP, _DECAY = 4, 0.5, 0.01  # the paper's Table 3
_PARTS_RATE, _LAYERS_RATE = 1e-3, 5e-5  # 100 times the paper's, for a run that is 1,800 times shorter
_ROWS_AT_ONCE = 128  # of logits, so that they stay in the processor's cache
_WINDOWS_A_POSITION = 16  # that are scored from their prefixes


class Arm(NamedTuple):
    scorer: bool = False
    causal: bool | None = None  # None leaves GT-Full out
    trains_layers: bool = True


class Frozen(NamedTuple):
    """What no arm trains. `states` are the inputs of the top layers, for each of the `windows`."""

    blocks: nn.ModuleList  # the top layers, as pretrained
    norm: nn.Module
    head: Tensor  # [vocab, width]
    windows: Mapping[str, Tensor]  # for "training" and "scored"
    states: Mapping[str, Tensor]


class Top(nn.Module):
    """The top layers, each followed by the arm's parts in CCT's order."""

    def __init__(self, blocks: nn.ModuleList, width: int, arm: Arm) -> None:
        super().__init__()
        self.blocks = copy.deepcopy(blocks).requires_grad_(arm.trains_layers)
        self.scorers = nn.ModuleList(Scorer(width) if arm.scorer else nn.Identity() for _ in blocks)
        self.graphs = nn.ModuleList(
            nn.Identity() if arm.causal is None else GTFull(width, causal=arm.causal) for _ in blocks
        )

    def forward(self, states: Tensor, *, graphs: bool = True) -> Tensor:
        hidden = states.float()
        for block, scorer, graph in zip(self.blocks, self.scorers, self.graphs, strict=True):
            hidden = scorer(_after(block, hidden))
            hidden = graph(hidden) if graphs else hidden
        return hidden


def _after(block: nn.Module, hidden: Tensor) -> Tensor:
    returned = block(hidden)  # without a mask, GPT-2's fused attention is causal
    output: Tensor = returned[0] if isinstance(returned, tuple) else returned
    return output


def head_loss(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    """The mean cross-entropy of [rows, width] states under a frozen head, a few rows at a time.

    The gradient is worked out on the way, so the logits, which are most of the cost, are never kept.
    """
    losses, gradients = [], []
    with torch.no_grad():
        for rows, wanted in zip(hidden.split(_ROWS_AT_ONCE), targets.split(_ROWS_AT_ONCE), strict=True):
            chances = (rows.to(head.dtype) @ head.T).softmax(-1, dtype=torch.float32)
            losses.append(-chances.gather(1, wanted[:, None]).log())
            if hidden.requires_grad:
                gradients.append((chances.to(head.dtype) @ head).float() - head[wanted].float())
    loss = torch.cat(losses).mean()
    if not hidden.requires_grad:
        return loss
    return loss + ((hidden - hidden.detach()) * torch.cat(gradients)).sum() / len(hidden)


@dataclass(frozen=True)
class Recipe:
    """One pass over the training text. Without a `model`, a small random GPT stands in, on bytes."""

    model: str | None
    training: tuple[Path, ...]
    held_out: tuple[Path, ...]
    context: int = 256
    most_steps: int = 120
    scored_windows: int = 64
    positions: int = 16  # at which windows are also scored from their prefixes

    def experiment(self, arms: Mapping[str, Arm], seeds: int) -> Experiment:
        names = {part: [file.name for file in getattr(self, part)] for part in ("training", "held_out")}
        cells = {name: partial(self._arm, arm) for name, arm in arms.items()}
        return Experiment(
            "the top of a frozen GPT", cells, _summary, seeds=seeds, config=asdict(self) | names
        )

    def _halves(self, device: torch.device) -> bool:
        """Many CPUs emulate bfloat16, which is then far slower than float32."""
        return self.model is not None and device.type == "cuda"

    def _fast(self, device: torch.device) -> AbstractContextManager[None]:
        return torch.autocast(device.type, torch.bfloat16, enabled=self._halves(device))

    def _arm(self, arm: Arm, cell: Cell) -> dict[str, Any]:
        frozen = _frozen(self, cell.device)
        torch.manual_seed(cell.seed)
        order = torch.randperm(len(frozen.windows["training"])).view(-1, _BATCH)
        places = 1 + torch.randperm(self.context - 1)[: self.positions]
        picks = [torch.randperm(len(frozen.windows["scored"]))[:_WINDOWS_A_POSITION] for _ in places]
        top = Top(frozen.blocks, frozen.head.shape[1], arm).to(cell.device)
        head = frozen.head.bfloat16() if self._halves(cell.device) else frozen.head

        def loss(part: str, top: Top, rows: Tensor, **options: bool) -> Tensor:
            with self._fast(cell.device):
                hidden = frozen.norm(top(frozen.states[part][rows], **options))
            return head_loss(hidden[:, :-1].flatten(0, 1), head, frozen.windows[part][rows, 1:].flatten())

        @torch.no_grad()
        def score(**options: bool) -> float:
            batches = torch.arange(len(frozen.windows["scored"])).split(_BATCH)
            total = sum(len(rows) * float(loss("scored", top.eval(), rows, **options)) for rows in batches)
            return total / len(frozen.windows["scored"])

        start = score()
        parts = [*top.scorers.parameters(), *top.graphs.parameters()]
        groups = [
            {"params": top.blocks.parameters(), "lr": _LAYERS_RATE},
            {"params": parts, "lr": _PARTS_RATE},
        ]
        history = train(
            cell,
            top,
            lambda step: order[step],
            partial(loss, "training"),
            steps=len(order),
            optimizer=torch.optim.AdamW(groups, weight_decay=_DECAY, fused=True),
            schedule=cosine(len(order)),
            clip=_CLIP,
        )
        forced = score()
        gaps = torch.cat(
            [_prefix_gaps(top, frozen, *each) for each in zip(picks, places.tolist(), strict=True)]
        )
        return {
            "trained_parameters": sum(p.numel() for p in top.parameters() if p.requires_grad),
            "start": start,
            "teacher_forced": forced,
            "from_prefix": forced + float(gaps.mean()),
            "apart": float(gaps.abs().mean()),
            "graph_bypassed": forced if arm.causal is None else score(graphs=False),
            "steps": history.steps,
            "data": history.checksum,
            "losses": history.losses,
        }


@torch.no_grad()
def _prefix_gaps(top: Top, frozen: Frozen, rows: Tensor, place: int) -> Tensor:
    """How much more the token at `place` costs when the window stops before it. All of it is in float32."""
    states, targets = frozen.states["scored"][rows], frozen.windows["scored"][rows, place]
    alone, forced = (
        nn.functional.cross_entropy(
            frozen.norm(top(seen)[:, place - 1]) @ frozen.head.T, targets, reduction="none"
        )
        for seen in (states[:, :place], states)
    )
    return alone - forced


@cache
@torch.no_grad()
def _frozen(recipe: Recipe, device: torch.device) -> Frozen:
    model, tokenizer = _backbone(recipe)
    body = getattr(model.to(device).eval().requires_grad_(False), "transformer", model)
    norm, head = (body.ln_f, model.lm_head) if recipe.model else model.head
    if recipe.training:
        text, held_out = (Corpus(files, tokenizer=tokenizer) for files in (recipe.training, recipe.held_out))
    else:
        text, held_out = Corpus().split(len(Corpus()) // 10)
    training, scored = text.windows(recipe.context), held_out.windows(recipe.context)
    windows = {
        "training": training[: _BATCH * min(len(training) // _BATCH, recipe.most_steps)].to(device),
        "scored": scored[:: math.ceil(len(scored) / recipe.scored_windows)].to(
            device
        ),  # spread over the text
    }

    def lower_layers(tokens: Tensor) -> Tensor:
        hidden: Tensor = body.wte(tokens) + body.wpe.weight[: tokens.shape[1]]
        with recipe._fast(device):
            for block in body.h[:-TOP_LAYERS]:
                hidden = _after(block, hidden)
        return hidden.half()

    states = {
        name: torch.cat([lower_layers(x) for x in each.split(_BATCH)]) for name, each in windows.items()
    }
    # GPT-2's logits are all near -100, where bfloat16 is coarse. Centring them changes no probability.
    return Frozen(body.h[-TOP_LAYERS:], norm, head.weight - head.weight.mean(0), windows, states)


def _backbone(recipe: Recipe) -> tuple[Any, str | None]:
    if recipe.model is None:
        torch.manual_seed(0)
        return SmallGPT(width=32, layers=TOP_LAYERS + 1), None
    model, tokenizer = pretrained_gpt2(recipe.model)
    for module in model.modules():
        if isinstance(module, nn.Dropout):  # which one pass over the text does not need, and is slow
            module.p = 0.0
        if isinstance(getattr(module, "act", None), nn.Module):
            module.add_module("act", nn.GELU("tanh"))  # GPT-2's own function, as one operator
    return model, tokenizer


def _summary(results: Results) -> Findings:
    seeds = seed_rows(results, "arm")
    audit = audit_table(
        {
            "a seed's arms start at the same loss": (seeds, "start"),
            "a seed's arms take the same number of steps": (seeds, "steps"),
            "a seed's arms see the same text in the same order": (seeds, "data"),
        }
    )
    curves = [
        {"arm": arm, "step": step, "loss": loss}
        for arm, cells in results.items()
        for step, loss in next(iter(cells.values()))["losses"]
    ]
    shown = [{key: value for key, value in row.items() if key != "data"} for row in seeds]
    return Findings(
        "passed" if all(check["ok"] for check in audit) else "inconclusive",
        "Every arm was fine-tuned and scored. Losses are in nats a token.",
        averaged(shown, ["arm"], "teacher_forced"),
        tables={"audit": audit, "seeds": seeds, "curves": curves},
        plots=[
            Plot("Loss on held-out text, with 95% intervals over seeds", "arm", "teacher_forced"),
            Plot("Training loss of the first seed", "step", "loss", by="arm", tables=["curves"]),
        ],
    )
