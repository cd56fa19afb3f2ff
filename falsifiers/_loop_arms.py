"""Training one loop decoder under one protocol, from the start that all the others have."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from compnets.models import DECODERS, LoopDecoder
from compnets.protocols import Cell, Experiment, Findings, Plot, cosine, train
from compnets.tasks import chamfer, curve_loss, ordered_error
from falsifiers._loop_scores import Decode, coherence, handicapped, scores
from falsifiers._loop_targets import POINTS, Targets, Word, resampled
from falsifiers._rows import Results, averaged

TRIVIAL = ("all-zero", "word-blind", "reversed")
PLANTED = "planted"  # the reference decoder, displaced until its error is the claimed multiple of its own
FROM_SCRATCH = ", from random points"  # as a suffix: the decoder keeps its own initial weights
MATCHED = ", matched"  # twice the steps at half the rate, until it has the reference decoder's loss

_POOL = 1000  # samples of each training word
_BATCH, _OUTPUT_POINTS = 64, 64
_PAPER_RATE, _FAIR_RATE, _DECAY, _WARM_UP = 1e-3, 1e-2, 1e-4, 20 / 500  # Appendix B, but for the fair rate
_START_SIZE = 0.1  # of each mode of the common start, which puts it about half a radian off the plain loops
_START_STEPS, _START_RATE = 200, 1e-2
_PROBE_EVERY = 50  # steps


class FreeTransport(nn.Module):
    """Joins one segment a letter, as transport does, but has free points, as its rivals on the wedge do."""

    def __init__(self, space: str, width: int = 128) -> None:
        super().__init__()
        self.dim = LoopDecoder(space, cells=False).dim
        layers = [
            nn.Embedding(2, width),
            nn.Linear(width, width),
            nn.GELU(),
            nn.Linear(width, POINTS * self.dim),
        ]
        self.segments = nn.Sequential(*layers)

    def forward(self, tokens: Tensor) -> Tensor:
        points: Tensor = self.segments(tokens)  # [B, T, points * dim]
        return points.view(len(tokens), -1, self.dim)


_DECODERS: dict[str, Callable[[str], nn.Module]] = {**DECODERS, "free transport": FreeTransport}


@dataclass(frozen=True)
class Protocol:
    """`reference` is the type-B decoder that the claims divide by, and `gap` is the planted factor."""

    space: str
    fair: bool
    steps: int
    lengths: tuple[int, ...]
    reference: str = "transport"
    gap: float = 2.0

    @property
    def score(self) -> str:
        return "ordered" if self.fair else "chamfer"

    def experiment(self, decoders: Sequence[str], seeds: int) -> Experiment:
        arms: dict[str, Any] = {name: partial(self._arm, name) for name in decoders}
        arms["trivial"] = self._trivial_arm
        return Experiment("loop decoders", arms, self._summary, seeds=seeds, config=vars(self))

    def _trivial_arm(self, cell: Cell) -> dict[str, Any]:
        targets = Targets(self.space, self.fair, cell.seed)
        return {
            name: {"scores": scores(partial(_trivial, name, targets), targets, self.lengths)}
            for name in TRIVIAL
        }

    def _arm(self, name: str, cell: Cell) -> dict[str, Any]:
        targets, goal = Targets(self.space, self.fair, cell.seed), 0.0
        if name.endswith(MATCHED):
            goal = self._trained(self.reference, targets, cell)[1]["loss"]
        model, fit = self._trained(name, targets, cell, goal)
        cell.save_weights(model)
        decode = partial(self._output, model.cpu())
        with torch.no_grad():
            found = {
                name: {
                    "scores": scores(decode, targets, self.lengths),
                    "fit": fit | coherence(decode),
                    "loop": decode(torch.tensor([[0, 1, 1, 0]]))[0, ::2],
                }
            }
            if name == self.reference:
                planted = handicapped(decode, targets, self.score, self.gap)
                found[PLANTED] = {"scores": scores(planted, targets, self.lengths)}
        return found

    def _output(self, model: Decode, tokens: Tensor) -> Tensor:
        return model(tokens) if self.fair else resampled(model(tokens), _OUTPUT_POINTS)

    def _trained(
        self, name: str, targets: Targets, cell: Cell, goal: float = 0.0
    ) -> tuple[Any, dict[str, Any]]:
        torch.manual_seed(cell.seed)
        words = targets.training_words()
        pool = [targets.sample(word, _POOL).to(cell.device) for word in words]
        if not self.fair:
            pool = [resampled(samples, _OUTPUT_POINTS) for samples in pool]
        model, start = self._at_the_start(name, targets, cell)
        slower = 2 if goal else 1
        rate = _FAIR_RATE if self.fair else _PAPER_RATE

        def loss(model: Decode, picks: Tensor) -> Tensor:
            pairs = [divmod(pick, _POOL) for pick in picks.tolist()]
            batch = [words[word] for word, _ in pairs], [pool[word][row] for word, row in pairs]
            return curve_loss(partial(self._output, model), *batch, ordered_error if self.fair else chamfer)

        @torch.no_grad()
        def probe() -> float:
            return float(loss(model, torch.arange(0, _POOL * len(words), 20)))

        start["first_loss"] = probe()
        history = train(
            cell,
            model,
            lambda step: torch.randint(_POOL * len(words), (_BATCH,)),
            loss,
            steps=slower * self.steps,
            optimizer=torch.optim.AdamW(model.parameters(), rate / slower, weight_decay=_DECAY, fused=True),
            schedule=cosine(slower * self.steps, _WARM_UP),
            clip=1.0,
            stop=lambda done: bool(goal) and done % _PROBE_EVERY == 0 and probe() <= goal,
            phase=name,
        )
        size = sum(p.numel() for p in model.parameters())
        return model, start | {"loss": probe(), "steps": history.steps, "parameters": size}

    def _at_the_start(self, name: str, targets: Targets, cell: Cell) -> tuple[nn.Module, dict[str, float]]:
        """Every decoder begins at one seed's random loops: in the right classes, and of the wrong shape.

        Left alone, a compiled decoder would begin at the plain loops, which are the paper's targets.
        """
        origin = LoopDecoder(self.space, cells=False)
        nn.init.normal_(origin.shapes, std=_START_SIZE)
        model = _DECODERS[name.split(",")[0]](self.space).to(cell.device)
        words = targets.training_words()
        curves = [origin(torch.tensor([word]))[0].detach().to(cell.device) for word in words]
        if isinstance(model, LoopDecoder):
            model.shapes.data.copy_(origin.shapes)
        elif not name.endswith(FROM_SCRATCH):
            train(
                cell,
                model,
                lambda step: None,
                lambda model, _: curve_loss(model, words, curves, ordered_error),
                steps=_START_STEPS,
                optimizer=torch.optim.Adam(model.parameters(), _START_RATE, fused=True),
                schedule=cosine(_START_STEPS),
                clip=1.0,
                phase="start",
            )
        # On single letters, since some decoders cannot follow a longer word letter by letter.
        letters: list[Word] = [word for word in words if len(word) == 1]
        plain = [LoopDecoder(self.space, cells=False).to(cell.device), model]
        with torch.no_grad():
            wrong, apart = (
                curve_loss(each, letters, curves[: len(letters)], ordered_error) for each in plain
            )
        return model, {"start_gap": float(apart / wrong)}

    def _summary(self, results: Results) -> Findings:
        seeds: list[dict[str, Any]] = []
        fits, loops = [], []
        for cells in results.values():
            for seed, cell in cells.items():
                for decoder, found in cell.items():
                    key = {"decoder": decoder, "seed": seed}
                    seeds += [key | row for row in found["scores"]]
                    fits += [key | found["fit"]] if "fit" in found else []
                    loops += _seen_obliquely(decoder, found) if seed == 0 and "," not in decoder else []
        title = f"Per-segment {self.score} error, trained on lengths 1 and 2"
        return Findings(
            "passed",
            f"Every decoder was measured on the {self.space}, "
            f"under the {'fair' if self.fair else 'paper'} protocol.",
            averaged(seeds, ("decoder", "length", "words"), self.score),
            tables={"seeds": seeds, "fits": fits, "curves": loops},
            plots=[
                Plot(
                    title, "length", self.score, by="decoder", where={"words": "all"}, log_x=True, log_y=True
                ),
                Plot(
                    "The loop of abba, seen obliquely", "x", "y", by="decoder", tables=["curves"], path=True
                ),
            ],
        )


def _seen_obliquely(decoder: str, found: Mapping[str, Any]) -> list[dict[str, Any]]:
    points = found.get("loop", [])
    return [{"decoder": decoder, "x": x, "y": y + z / 2} for x, y, z, *_ in (*points, *points[:1])]


def _trivial(name: str, targets: Targets, tokens: Tensor) -> Tensor:
    """`word-blind` is the true loop of the word's length that repeats the first generator."""
    words = torch.zeros_like(tokens) if name == "word-blind" else tokens
    loops = torch.cat([targets.clean(tuple(word)) for word in words.tolist()])
    if name == "all-zero":
        return torch.zeros_like(loops)
    return loops.flip(1).roll(1, dims=1) if name == "reversed" else loops
