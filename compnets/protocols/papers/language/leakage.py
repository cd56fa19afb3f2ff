"""The leakage protocol: is a language model's loss earned without reading the future?"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from compnets._support.devices import turn_off_tf32
from compnets._support.errors import CompnetsError, require_count, require_number
from compnets._support.outcome import Outcome, worst
from compnets._support.randomness import derive, seeded
from compnets.protocols.papers.language.scoring import (
    from_prefixes,
    logits_of,
    losses_of,
    teacher_forced,
    unigram_loss,
    with_other_future,
)
from compnets.protocols.runner.batches import checksum
from compnets.protocols.runner.experiment import REHEARSAL_DEVICE, Cell, Experiment, Results
from compnets.protocols.runner.sources import source_digests
from compnets.protocols.training.loop import cosine, train
from compnets.protocols.training.supervised import blaming
from compnets.protocols.verdicts.findings import Findings, Plot
from compnets.protocols.verdicts.statistics import mean_interval
from compnets.tasks.text import Corpus

TOLERANCE = 1e-4  # nats a token, on average
_SWAPS = 4  # positions, of those where the two scores differ most


@dataclass(frozen=True)
class Leakage:
    """Scores each token twice: teacher-forced, and from its prefix alone. Without a leak the two agree.

    `models` maps names to factories of modules from [B, T] tokens to [B, T, vocab] logits. With `steps`,
    each is first trained on `train`, or on the part of `text` that is not scored.

    >>> study = Leakage({"bigram": lambda: nn.Embedding(256, 256)}, Corpus(limit=5000), steps=100)
    >>> study.context, study.windows  # `falsify(study, folder)` trains it and scores these
    (32, 32)
    """

    models: Mapping[str, Callable[[], nn.Module]]
    text: Corpus
    _: KW_ONLY
    context: int = 32
    windows: int = 32
    steps: int = 0
    train: Corpus | None = None
    batch_size: int = 32
    lr: float = 5e-3
    seeds: int | None = None  # 3 with training, or else 1
    first_seed: int = 0
    output: Callable[[Any], Tensor] | None = None  # from what a model returns to its logits

    def _experiment(self) -> Experiment:
        require_count("steps", self.steps, 0, 10**9)
        require_count("batch_size", self.batch_size, 1, 10**6)
        require_number("lr", self.lr, 0)
        if not isinstance(self.models, Mapping) or any(
            isinstance(each, nn.Module) for each in self.models.values()
        ):
            raise CompnetsError('models maps names to classes or factories, as in {"mine": make_model}')
        training, windows = self.train, self.text.windows(self.context, self.windows)
        if self.steps and training is None:
            training, held_out = self.text.split(self.context * self.windows)
            windows = held_out.windows(self.context, self.windows)
        if self.steps and training is not None:
            training.sample(1, self.context)
        models = dict(self.models)
        if self.output:
            models = {name: partial(_picking, self.output, factory) for name, factory in models.items()}
        rehearsed = {name: self._rehearse(factory, windows) for name, factory in models.items()}
        plain = ("context", "windows", "steps", "batch_size", "lr")
        config = {name: getattr(self, name) for name in plain} | {
            "text": [
                self.text.name,
                checksum(windows),
                training.digest() if self.steps and training else None,
            ],
            "unit": self.text.unit,
            "initial_weights": {name: weights for name, (weights, _) in rehearsed.items()},
            "source": source_digests(
                [*self.models.values(), *(kind for _, kinds in rehearsed.values() for kind in kinds)]
            ),
        }
        recipe = (self.steps, self.batch_size, self.lr, training if self.steps else None)
        return Experiment(
            "leakage",
            {name: partial(_arm, factory, windows, *recipe) for name, factory in models.items()},
            partial(_summary, self.text.unit, unigram_loss(windows)),
            seeds=(3 if self.steps else 1) if self.seeds is None else self.seeds,
            first_seed=self.first_seed,
            config=config,
        )

    def _rehearse(self, factory: Callable[[], nn.Module], windows: Tensor) -> tuple[int, set[type]]:
        """A checksum of the weights, and the classes that the model is made of."""
        model = _build(factory, self.first_seed).to(REHEARSAL_DEVICE.get())
        teacher_forced(model, windows[:1])
        from_prefixes(model, windows[:1, :2])
        return checksum(list(model.state_dict().values())), {type(part) for part in model.modules()}


def _picking(output: Callable[[Any], Tensor], factory: Callable[[], nn.Module]) -> nn.Module:
    model = factory()
    model.register_forward_hook(lambda module, args, returned: output(returned))
    return model


def _build(factory: Callable[[], nn.Module], seed: int) -> nn.Module:
    with seeded(derive(seed, "weights")), blaming("building the model"):
        model = factory()
    if not isinstance(model, nn.Module):
        raise CompnetsError(f"the factory returned {type(model).__name__}, not a torch.nn.Module")
    return model


def _arm(
    factory: Callable[[], nn.Module],
    windows: Tensor,
    steps: int,
    size: int,
    lr: float,
    text: Corpus | None,
    cell: Cell,
) -> dict[str, Any]:
    model = _build(factory, cell.seed).to(cell.device)
    if text is not None:
        train(
            cell,
            model,
            lambda step: text.sample(size, windows.shape[1]),
            lambda model, x: losses_of(logits_of(model, x)[:, :-1], x[:, 1:]).mean(),
            steps=steps,
            optimizer=torch.optim.AdamW(model.parameters(), lr, fused=True),
            schedule=cosine(steps),
            clip=1.0,
            mixed_precision=True,
        )
        cell.save_weights(model)
    if any(p.dtype in (torch.float16, torch.bfloat16) for p in model.parameters()):
        model.float()  # rounding in half precision is larger than the tolerance
    if cell.device.type == "cuda":
        turn_off_tf32()  # which the model's own code may have turned on
    forced, honest = teacher_forced(model, windows), from_prefixes(model, windows)
    apart = (honest - forced).abs()
    # A difference may come from the input's length alone. Other text of the same length tells the two apart.
    ends = (apart.amax(0).topk(min(_SWAPS, apart.shape[1])).indices + 1).tolist()
    moved, floor = _moved(model, windows, forced, ends), 10 * TOLERANCE
    if 0 < moved.max() <= floor:  # a faint leak, or the rounding of expert routing: float64 tells which
        with suppress(CompnetsError):
            forced_wide = teacher_forced(model.double(), windows)
            moved, floor = _moved(model, windows, forced_wide, ends), TOLERANCE / 10
    window, index = divmod(int(moved.argmax()), len(ends))
    return {
        "teacher_forced": forced.mean(1),
        "from_prefix": honest.mean(1),
        "apart": apart.mean(),
        "by_position": (honest - forced).mean(0),
        "moved": {"window": window, "position": ends[index], "loss_change": moved.max()},
        "reads_future": moved.max() > floor,
    }


def _moved(model: nn.Module, windows: Tensor, forced: Tensor, ends: list[int]) -> Tensor:
    return torch.stack(
        [(with_other_future(model, windows, end) - forced[:, end - 1]).abs() for end in ends], 1
    )


def _summary(unit: str, unigram: float, results: Results) -> Findings:
    rows, seeds, positions, examples, sentences = [], [], [], [], []
    for model, cells in results.items():
        own = [_seed_row(model, seed, cell, unigram) for seed, cell in cells.items()]
        if not own:
            continue
        first = next(iter(cells.values()))
        # Seeds are the unit. A model that was not trained here is one model, and its windows are.
        windows = [b - a for a, b in zip(first["teacher_forced"], first["from_prefix"], strict=True)]
        gap = mean_interval([row["gap"] for row in own] if len(own) > 1 else windows)
        decisive = next(row for row in own if row["outcome"] == worst(each["outcome"] for each in own))
        means = {key: sum(row[key] for row in own) / len(own) for key in ("teacher_forced", "from_prefix")}
        rows.append(
            {
                "model": model,
                "outcome": decisive["outcome"],
                **means,
                **gap.columns("gap"),
                "unigram": unigram,
            }
        )
        sentences.append(
            f"{model} loses {means['teacher_forced']:.4f} nats a {unit} teacher-forced and "
            f"{means['from_prefix']:.4f} from prefixes: {decisive['reason']}."
        )
        seeds += own
        positions += [
            {"model": model, "position": i + 1, "gap": gap} for i, gap in enumerate(first["by_position"])
        ]
        examples += [
            {"model": model, "seed": r["seed"], **cells[r["seed"]]["moved"]}
            for r in own
            if r["outcome"] == "falsified"
        ]
    return Findings(
        worst(row["outcome"] for row in rows),
        " ".join(sentences),
        rows,
        tables={"seeds": seeds, "positions": positions},
        plots=[
            Plot(
                "Loss from the prefix, less the teacher-forced loss",
                "position",
                "gap",
                by="model",
                tables=["positions"],
            )
        ],
        counterexamples=examples,
    )


def _seed_row(model: str, seed: int, cell: Mapping[str, Any], unigram: float) -> dict[str, Any]:
    forced, honest = (sum(cell[key]) / len(cell[key]) for key in ("teacher_forced", "from_prefix"))
    outcome: Outcome = "inconclusive"
    if cell["reads_future"]:
        outcome, reason = (
            "falsified",
            "a token's loss changes with the text that follows, so it reads the future",
        )
    elif cell["apart"] > TOLERANCE:
        reason = "its scores change with the input's length, but were not seen to change with later text"
    elif forced >= unigram:
        reason = (
            "the two agree, but it does not beat token frequencies, and training may open a leak; give steps"
        )
    else:
        outcome, reason = "passed", "the two agree, at these weights"
    figures = {
        "teacher_forced": forced,
        "from_prefix": honest,
        "gap": honest - forced,
        "apart": cell["apart"],
    }
    return {"model": model, "seed": seed, "outcome": outcome, **figures, "reason": reason}
