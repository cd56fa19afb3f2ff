"""Training one loop decoder under one protocol, and all that is measured of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import permutations
from typing import Any

import torch
from torch import Tensor

from compnets.models import DECODERS, LoopDecoder
from compnets.protocols import Cell, Experiment, Findings, Plot, cosine, train
from compnets.tasks import chamfer, curve_loss, ordered_error
from falsifiers._loop_targets import POINTS, Targets, Word, resampled, text
from falsifiers._rows import averaged

Decode = Callable[[Tensor], Tensor]

TRIVIAL = ("all-zero", "reversed")
_POOL = 1000  # samples of each training word


@dataclass(frozen=True)
class Protocol:
    space: str
    fair: bool
    steps: int
    lengths: tuple[int, ...]
    matched: bool = False  # type A gets twice the steps at half the rate, until it matches transport's loss

    def experiment(self, decoders: tuple[str, ...], seeds: int) -> Experiment:
        arms = {name: partial(self._arm, name) for name in decoders}
        return Experiment("loop decoders", arms, self._summary, seeds=seeds, config=vars(self))

    def _arm(self, name: str, cell: Cell) -> dict[str, Any]:
        targets, result = Targets(self.space, self.fair, cell.seed), dict[str, Any]()
        if name in TRIVIAL:
            decode = partial(_trivial, name, targets)
        else:
            goal = self._trained("transport", targets, cell)[1]["loss"] if self.matched else 0.0
            model, result = self._trained(name, targets, cell, goal)
            cell.save_weights(model)
            decode = partial(self._output, model.cpu())
        torch.manual_seed(cell.seed)
        with torch.no_grad():
            shown = decode(torch.tensor([[0, 1, 1, 0]]))[0]
            coherence = _coherence(decode) | {"order_sensitivity": _order_sensitivity(decode)}
            return {"scores": self._scores(decode, targets), "fit": result | coherence, "loop": shown}

    def _output(self, model: Decode, tokens: Tensor) -> Tensor:
        return model(tokens) if self.fair else resampled(model(tokens), 64)

    def _trained(
        self, name: str, targets: Targets, cell: Cell, goal: float = 0.0
    ) -> tuple[Any, dict[str, Any]]:
        torch.manual_seed(cell.seed)
        words = targets.training_words()
        pool = [targets.sample(word, _POOL).to(cell.device) for word in words]
        pool = pool if self.fair else [resampled(samples, 64) for samples in pool]
        model = DECODERS[name](self.space).to(cell.device)
        slower = 2 if goal else 1

        def loss(model: Decode, picks: Tensor) -> Tensor:
            pairs = [divmod(pick, _POOL) for pick in picks.tolist()]
            batch = [words[word] for word, _ in pairs], [pool[word][row] for word, row in pairs]
            return curve_loss(partial(self._output, model), *batch, ordered_error if self.fair else chamfer)

        @torch.no_grad()
        def probe() -> float:
            return float(loss(model, torch.arange(0, _POOL * len(words), 20)))

        history = train(
            cell,
            model,
            lambda step: torch.randint(_POOL * len(words), (64,)),
            loss,
            steps=slower * self.steps,
            optimizer=torch.optim.AdamW(
                model.parameters(), (3e-3 if self.fair else 1e-3) / slower, weight_decay=1e-4
            ),
            schedule=cosine(slower * self.steps, 0.04),
            clip=1.0,
            stop=lambda done: bool(goal) and done % 50 == 0 and probe() <= goal,
            phase=name,
        )
        size = sum(p.numel() for p in model.parameters())
        return model, {"loss": probe(), "steps": history.steps, "parameters": size} | (
            {"goal": goal} if goal else {}
        )

    def _scores(self, decode: Decode, targets: Targets) -> list[dict[str, Any]]:
        reader, rows = LoopDecoder(self.space, cells=False), []
        for length in self.lengths:
            for order in ("all", "canonical", "non-canonical") if self.space == "klein" else ("all",):
                words = targets.test_words(length, order)
                loops = decode(torch.tensor(words))
                truth = torch.stack([targets.test_target(word) for word in words])
                segments, wanted = (
                    resampled(x, length * POINTS).unflatten(1, (-1, POINTS)) for x in (loops, truth)
                )
                found = [reader.read(loop, tolerance=0.15) for loop in loops]
                right = [
                    f is not None and reader.equal(f, text(w)) for f, w in zip(found, words, strict=True)
                ]
                rows.append(
                    {
                        "length": length,
                        "words": order,
                        "chamfer": chamfer(segments, wanted).mean(),
                        "ordered": ordered_error(segments, wanted).mean(),
                        "class_accuracy": sum(map(bool, right)) / len(words),
                    }
                    | (
                        {"circle_accuracy": _circle_accuracy(segments, words)}
                        if self.space == "wedge"
                        else {}
                    )
                )
        return rows

    def _summary(self, results: Mapping[str, Mapping[int, Mapping[str, Any]]]) -> Findings:
        cells = [
            ({"decoder": arm, "seed": seed}, cell)
            for arm, each in results.items()
            for seed, cell in each.items()
        ]
        seeds = [key | row for key, cell in cells for row in cell["scores"]]
        fits = [key | cell["fit"] for key, cell in cells]
        score = "ordered" if self.fair else "chamfer"
        loops = [
            {"decoder": key["decoder"], "x": point[0], "y": point[1] + 0.5 * point[2]}
            for key, cell in cells
            if key["seed"] == 0 and key["decoder"] not in TRIVIAL
            for point in (*cell["loop"], cell["loop"][0])
        ]
        rows = averaged(seeds, ("decoder", "length", "words"), score)
        title = f"Per-segment {score} error, trained on lengths 1 and 2"
        return Findings(
            "passed",
            f"Every decoder was measured on the {self.space}, "
            f"under the {'fair' if self.fair else 'paper'} protocol.",
            rows,
            tables={"seeds": seeds, "fits": fits, "curves": loops},
            plots=[
                Plot(title, "length", score, by="decoder", where={"words": "all"}, log_x=True, log_y=True),
                Plot(
                    "The loop of abba, seen obliquely", "x", "y", by="decoder", tables=["curves"], path=True
                ),
            ],
        )


def _trivial(name: str, targets: Targets, tokens: Tensor) -> Tensor:
    loops = torch.cat([targets.clean(tuple(word)) for word in tokens.tolist()])
    return 0 * loops if name == "all-zero" else loops.flip(1).roll(1, dims=1)


def _circle_accuracy(segments: Tensor, words: list[Word]) -> Tensor:
    nearer = torch.cdist(segments.mean(2), torch.tensor([[-1.0, 0, 0], [0, 0, -1]])[None]).argmin(-1)
    return (nearer == torch.tensor(words)).float().mean()


def _coherence(decode: Decode) -> dict[str, float]:
    """Appendix E: the largest distance between two loops, point by point."""

    def gap(*sides: tuple[str, ...]) -> float:
        joined = [
            torch.cat([decode(torch.tensor([[*map("ab".index, w)]]))[0] for w in side]) for side in sides
        ]
        first, second = (resampled(loop, min(map(len, joined))) for loop in joined)
        return float((first - second).norm(dim=-1).max())

    return {
        "composition_gap": gap(("a", "b"), ("ab",)),
        "unsorted_composition_gap": gap(("b", "a"), ("ba",)),
        "commutativity_gap": gap(("ab",), ("ba",)),
        "reordering_gap": gap(("b", "a"), ("ab",)),
        "non_canonical_gap": gap(("abab",), ("aabb",)),
    }


def _order_sensitivity(decode: Decode) -> float:
    """The share of reorderings whose loops differ, segment by segment, by a hundred times the noise."""
    apart = []
    for word in ((0, 1), (0, 0, 1), (0, 1, 1), (0, 0, 1, 1)):
        loops = decode(torch.tensor(sorted(set(permutations(word)))))
        segments = resampled(loops, len(word) * POINTS).unflatten(1, (-1, POINTS))
        apart += (chamfer(segments[1:], segments[:1].expand_as(segments[1:])).mean(1) > 0.04).tolist()
    return sum(apart) / len(apart)
