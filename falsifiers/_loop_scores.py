"""All that is measured of a trained loop decoder."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import permutations
from typing import Any

import torch
from torch import Tensor

from compnets.models import LoopDecoder
from compnets.tasks import chamfer, ordered_error
from falsifiers._loop_targets import NOISE, POINTS, Targets, Word, resampled, text

Decode = Callable[[Tensor], Tensor]  # from [B, T] tokens to [B, points, dim] loops

CLAIMED_LENGTH = 10
_WORDS, _WORDS_READ = 40, 10  # reading a loop's class is slow
_AVERAGED = 5
_OFF_THE_SPACE = 0.15  # how far a loop may be from it, and still have a class
_CENTRES = torch.tensor([[-1.0, 0, 0], [0, 0, -1]])  # of the wedge's circles
_DISTANCES = {"chamfer": chamfer, "ordered": ordered_error}
_FARTHEST, _HALVINGS = 8.0, 16  # of the search for a planted displacement


def _segments(loops: Tensor, length: int) -> Tensor:
    """[B, length, 32, dim], as in Definition 5.1."""
    return torch.unflatten(resampled(loops, length * POINTS), 1, (-1, POINTS))


@cache
def _test_set(targets: Targets, length: int, order: str, draw: int = 0) -> tuple[list[Word], Tensor]:
    """Words, and [words, samples, points, dim] true loops of each. Every decoder of a seed gets the same."""
    with torch.random.fork_rng([]):
        torch.manual_seed(10**6 * draw + 1000 * targets.seed + length)
        words = targets.test_words(length, order, _WORDS)
        return words, torch.stack([targets.sample(word, 1 if targets.fair else _AVERAGED) for word in words])


def scores(decode: Decode, targets: Targets, lengths: Sequence[int]) -> list[dict[str, Any]]:
    cases = [(length, "all") for length in lengths]
    if targets.space == "klein":
        cases += [(CLAIMED_LENGTH, "canonical"), (CLAIMED_LENGTH, "non-canonical")]
    rows = []
    for length, order in cases:
        words, samples = _test_set(targets, length, order)
        loops = decode(torch.tensor(words))
        segments, wanted = _segments(loops, length), _segments(samples[:, 0], length)
        row: dict[str, Any] = {"length": length, "words": order}
        if targets.fair:
            row["ordered"] = ordered_error(segments, wanted).mean()
            row["class_accuracy"] = _class_accuracy(targets.space, loops[:_WORDS_READ], words)
        else:
            row["chamfer"] = chamfer(segments, wanted).mean()
            row["chamfer_to_mean"] = chamfer(segments, _segments(samples.mean(1), length)).mean()
        if targets.space == "wedge":
            nearer = torch.cdist(segments.mean(2), _CENTRES[None]).argmin(-1)  # [words, length]
            row["circle_accuracy"] = (nearer == torch.tensor(words)).float().mean()
        rows.append(row)
    return rows


def _class_accuracy(space: str, loops: Tensor, words: list[Word]) -> float:
    reader, right = LoopDecoder(space, cells=False), 0
    for loop, word in zip(loops, words, strict=False):
        found = reader.read(loop, tolerance=_OFF_THE_SPACE)
        right += found is not None and bool(reader.equal(found, text(word)))
    return right / len(loops)


def handicapped(decode: Decode, targets: Targets, score: str, factor: float) -> Decode:
    """The positive control: `decode` moved aside until, on other words, it has `factor` times its error."""
    words, samples = _test_set(targets, CLAIMED_LENGTH, "all", draw=1)
    segments, wanted = (_segments(x, CLAIMED_LENGTH) for x in (decode(torch.tensor(words)), samples[:, 0]))

    def error(shift: float) -> float:
        return float(_DISTANCES[score](segments + shift, wanted).mean())

    goal, low, high = factor * error(0), 0.0, _FARTHEST
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (middle, high) if error(middle) < goal else (low, middle)
    return lambda tokens: decode(tokens) + high


def coherence(decode: Decode) -> dict[str, float]:
    """Appendix E. A gap is the largest distance between two loops, point by point."""

    def joined(words: tuple[str, ...]) -> Tensor:
        return torch.cat([decode(torch.tensor([[*map("ab".index, word)]]))[0] for word in words])

    def gap(*sides: tuple[str, ...]) -> float:
        loops = [joined(side) for side in sides]
        first, second = (resampled(loop, min(map(len, loops))) for loop in loops)
        return float((first - second).norm(dim=-1).max())

    return {
        "composition_gap": gap(("a", "b"), ("ab",)),
        "unsorted_composition_gap": gap(("b", "a"), ("ba",)),
        "commutativity_gap": gap(("ab",), ("ba",)),
        "reordering_gap": gap(("b", "a"), ("ab",)),
        "non_canonical_gap": gap(("abab",), ("aabb",)),
        "order_sensitivity": _order_sensitivity(decode),
    }


def _order_sensitivity(decode: Decode) -> float:
    """The share of reorderings whose loops differ, segment by segment, by a hundred times the noise."""
    apart = []
    for word in ((0, 1), (0, 0, 1), (0, 1, 1), (0, 0, 1, 1)):
        segments = _segments(decode(torch.tensor(sorted(set(permutations(word))))), len(word))
        distances = chamfer(segments[1:], segments[:1].expand_as(segments[1:])).mean(1)
        apart += (distances > 100 * NOISE**2).tolist()
    return sum(apart) / len(apart)
