"""Training and scoring loop decoders by the paper's Appendix B."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from compnets.protocols import Cell, Experiment, Findings, Plot, cosine, train
from falsifiers._loop_models import DECODERS, ByLetter, Homotopy, Words
from falsifiers._loop_scores import CLAIMED_LENGTH, coherence, handicapped, scores
from falsifiers._loop_targets import OUTPUT_POINTS, Targets, Word, resampled
from falsifiers._rows import Results, averaged

SEEDS = (42, 179, 316)
RIGHT, RIGHT_IN_64 = "the right loop", "the right loop, in 64 points"
TRIVIAL = ("all zeros", "word-blind")
PLANTED = "planted"  # the reference decoder, displaced until its error is the claimed multiple of its own
UNTRAINED, UNRESAMPLED = ", untrained", ", not resampled"  # suffixes of the reference decoder

_CLIP, _DECAY = 1.0, 1e-4
_WARM_UP, _PATIENCE = 20, 80  # epochs
_CURVE_POINTS = 50
_INDEX_BITS = 2**6 - 1  # enough for 64 points


def training_chamfer(first: Tensor, second: Tensor) -> Tensor:
    """The mean of `chamfer` over [B, 64, dim] clouds, three times as fast on a CPU.

    There, `min` with indices is ten times slower than `amin`. So each index is written into the lowest bits
    of its squared distance, which then keeps five digits, and comes back with the minimum.
    """
    with torch.no_grad():
        ones = torch.ones_like(first[..., :1])
        left = torch.cat([first, first.square().sum(-1, keepdim=True), ones], dim=-1)
        right = torch.cat([-2 * second, ones, second.square().sum(-1, keepdim=True)], dim=-1)
        bits = torch.bmm(left, right.mT).view(torch.int32).bitwise_and_(~_INDEX_BITS)
        index = torch.arange(first.shape[1], dtype=torch.int32, device=first.device)
        starts = first.shape[1] * torch.arange(len(first), device=first.device)[:, None]
        forwards = starts + ((bits | index).amin(2) & _INDEX_BITS)
        backwards = starts + (bits.bitwise_or_(index[:, None]).amin(1) & _INDEX_BITS)
    first, second = first.flatten(0, 1), second.flatten(0, 1)
    there = nn.functional.mse_loss(first, second.index_select(0, forwards.flatten()))
    back = nn.functional.mse_loss(first.index_select(0, backwards.flatten()), second)
    return (there + back) * first.shape[1] / 2


class _Trainee(nn.Module):
    """A decoder beside each epoch's training loss, so that a checkpoint holds what early stopping needs."""

    losses: Tensor

    def __init__(self, decoder: nn.Module, epochs: int) -> None:
        super().__init__()
        self.decoder = decoder
        self.register_buffer("losses", torch.zeros(epochs, dtype=torch.float64))


@dataclass(frozen=True)
class Protocol:
    """The paper's by default. Gaps divide by the decoder `reference`, and `gap` is the planted factor."""

    space: str
    gap: float
    reference: str = "transport"
    epochs: int = 500
    rate: float = 1e-3
    samples: int = 1000  # of each training word
    phases: bool = True
    batch: int = 64  # which the paper does not state

    @property
    def targets(self) -> Targets:
        return Targets(self.space, self.phases)

    def experiment(self, decoders: Sequence[str], seeds: int = len(SEEDS)) -> Experiment:
        arms: dict[str, Any] = {name: partial(self._arm, name) for name in decoders}
        arms["references"] = self._references
        return Experiment("loop decoders", arms, self._summary, seeds=seeds, config=asdict(self))

    def _references(self, cell: Cell) -> dict[str, Any]:
        """`word-blind` is the true loop of the word's length that repeats the first generator."""

        def right(words: Sequence[Word]) -> Tensor:
            return torch.stack([self.targets.exact(word) for word in words])

        answers = {
            RIGHT: right,
            RIGHT_IN_64: lambda words: resampled(right(words), OUTPUT_POINTS),
            "all zeros": lambda words: torch.zeros_like(right(words)),
            "word-blind": lambda words: right([(0,) * len(word) for word in words]),
        }
        return {
            name: {"scores": scores(each, self.targets, SEEDS[cell.seed])} for name, each in answers.items()
        }

    def _arm(self, name: str, cell: Cell) -> dict[str, Any]:
        cell = replace(cell, seed=SEEDS[cell.seed])
        torch.manual_seed(cell.seed)
        words = self.targets.training_words()
        pool = torch.cat(
            [self.targets.sample(word, self.samples, OUTPUT_POINTS // len(word)) for word in words]
        )
        model = DECODERS[name](self.space)
        score = torch.no_grad()(partial(scores, targets=self.targets, seed=cell.seed))

        def decode(words: Sequence[Word]) -> Tensor:
            with torch.no_grad():
                return torch.as_tensor(model.cpu().eval()(Words(self.space, words)))

        found: dict[str, Any] = {}
        if name == self.reference:
            found[name + UNTRAINED] = {"scores": score(decode, lengths=[CLAIMED_LENGTH])}
        curve = self._train(cell, model, Words(self.space, words), pool)
        cell.save_weights(model)
        fit = {"parameters": sum(p.numel() for p in model.parameters()), "epochs": curve[-1][0]}
        found[name] = {"scores": score(decode), "curve": curve}
        found[name]["fit"] = fit | {"training_loss": curve[-1][1]} | coherence(decode)
        if name == self.reference and isinstance(model, ByLetter):
            whole = score(lambda words: model.segments(Words(self.space, words)).flatten(1, 2))
            found[name + UNRESAMPLED] = {"scores": whole}
            found[PLANTED] = {"scores": score(handicapped(decode, self.targets, cell.seed, self.gap))}
        return found

    def _train(self, cell: Cell, model: nn.Module, words: Words, pool: Tensor) -> list[list[float]]:
        """It returns [epoch, training loss] pairs, from before training to the epoch at which it stopped."""
        trainee = _Trainee(model, self.epochs).to(cell.device)
        words, pool, per_epoch = (
            words.to(cell.device),
            pool.to(cell.device),
            math.ceil(len(pool) / self.batch),
        )

        @lru_cache(maxsize=1)
        def batches(epoch: int) -> Sequence[Tensor]:
            generator = torch.Generator().manual_seed(10**4 * cell.seed + epoch)
            return list(torch.randperm(len(pool), generator=generator).split(self.batch))

        def error(rows: Tensor) -> Tensor:
            return training_chamfer(model(words).index_select(0, rows // self.samples), pool[rows])

        def loss(trainee: _Trainee, batch: tuple[int, Tensor]) -> Tensor:
            epoch, rows = batch
            value = error(rows)
            trainee.losses[epoch] += value.detach() * (len(rows) / len(pool))
            return value + model.penalty() if isinstance(model, Homotopy) else value

        def stalled(steps: int) -> bool:
            epochs, rest = divmod(steps, per_epoch)
            return not rest and epochs - 1 - int(trainee.losses[:epochs].argmin()) >= _PATIENCE

        with torch.no_grad():
            before = float(torch.stack([error(rows.to(cell.device)) for rows in batches(0)]).mean())
        steps = self.epochs * per_epoch
        history = train(
            cell,
            trainee,
            lambda step: (step // per_epoch, batches(step // per_epoch)[step % per_epoch]),
            loss,
            steps=steps,
            optimizer=torch.optim.AdamW(model.parameters(), self.rate, weight_decay=_DECAY, fused=True),
            schedule=cosine(steps, min(_WARM_UP / self.epochs, 0.1)),
            clip=_CLIP,
            stop=stalled,
        )
        losses = [before, *trainee.losses[: history.steps // per_epoch].tolist()]
        last = len(losses) - 1
        return [[epoch, losses[epoch]] for epoch in (*range(0, last, max(last // _CURVE_POINTS, 1)), last)]

    def _summary(self, results: Results) -> Findings:
        seeds: list[dict[str, Any]] = []
        fits, curves = [], []
        for cells in results.values():
            for index, cell in cells.items():
                for decoder, found in cell.items():
                    key = {"decoder": decoder, "seed": SEEDS[index]}
                    seeds += [key | row for row in found["scores"]]
                    fits += [key | found["fit"]] if "fit" in found else []
                    curves += [key | {"epoch": epoch, "loss": loss} for epoch, loss in found.get("curve", ())]
        errors = "Chamfer distance a segment, after training on lengths 1 and 2"
        return Findings(
            "passed",
            f"Every decoder was measured on the {self.space}.",
            averaged(seeds, ("decoder", "length", "words"), "chamfer"),
            tables={"seeds": seeds, "fits": fits, "curves": curves},
            plots=[
                Plot(errors, "length", "chamfer", by="decoder", where={"words": "all"}, log_y=True),
                Plot(
                    *("Training loss of the first seed", "epoch", "loss"),
                    by="decoder",
                    tables=["curves"],
                    where={"seed": SEEDS[0]},
                    log_y=True,
                ),
            ],
        )
