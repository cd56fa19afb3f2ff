"""All that is measured of a loop decoder."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import permutations
from typing import Any

import torch
from torch import Tensor

from compnets.tasks import chamfer
from falsifiers._loop_targets import NOISE, POINTS, Targets, Word, resampled

Decode = Callable[[Sequence[Word]], Tensor]  # from words of one length to [words, points, dim] loops

LENGTHS = (2, 3, 4, 6, 8, 10)
CLAIMED_LENGTH = 10
TEST_WORDS = 100
_AVERAGED = 5
_CENTRES = torch.tensor([[-1.0, 0, 0], [0, 0, -1]])  # of the wedge's circles
_FARTHEST, _HALVINGS = 8.0, 16  # of the search for a planted displacement


def _segments(loops: Tensor, length: int) -> Tensor:
    """[words, length, 32, dim], as in Definition 5.1."""
    return torch.unflatten(resampled(loops, length * POINTS), 1, (-1, POINTS))


@cache
def _test_set(targets: Targets, seed: int, length: int, order: str) -> tuple[list[Word], Tensor]:
    """Words, and [words, samples, points, dim] true loops of each. Every decoder of a seed gets the same."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(1000 * seed + length)
        words = targets.test_words(length, order, TEST_WORDS)
        return words, torch.stack([targets.sample(word, _AVERAGED) for word in words])


def scores(
    decode: Decode, targets: Targets, seed: int, lengths: Sequence[int] = LENGTHS
) -> list[dict[str, Any]]:
    cases = [(length, "all") for length in lengths]
    if targets.space == "klein":
        cases += [(CLAIMED_LENGTH, "canonical"), (CLAIMED_LENGTH, "non-canonical")]
    rows = []
    for length, order in cases:
        words, samples = _test_set(targets, seed, length, order)
        segments = _segments(decode(words), length)
        row: dict[str, Any] = {"length": length, "words": order}
        row["chamfer"] = chamfer(segments, _segments(samples[:, 0], length)).mean()
        if targets.space == "wedge":
            nearer = torch.cdist(segments.mean(2), _CENTRES[None]).argmin(-1)  # [words, length]
            row["circle_accuracy"] = (nearer == torch.tensor(words)).float().mean()
        elif targets.phases:
            row["chamfer_to_mean"] = chamfer(segments, _segments(samples.mean(1), length)).mean()
        rows.append(row)
    return rows


def handicapped(decode: Decode, targets: Targets, seed: int, factor: float) -> Decode:
    """The positive control: `decode` moved aside until, on other words, it has `factor` times its error."""
    words, samples = _test_set(targets, seed + 10**6, CLAIMED_LENGTH, "all")
    segments, wanted = (_segments(x, CLAIMED_LENGTH) for x in (decode(words), samples[:, 0]))

    def error(shift: float) -> float:
        return float(chamfer(segments + shift, wanted).mean())

    goal, low, high = factor * error(0), 0.0, _FARTHEST
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (middle, high) if error(middle) < goal else (low, middle)
    return lambda words: decode(words) + high


def coherence(decode: Decode) -> dict[str, float]:
    """Appendix E. A gap is the largest distance between two loops, point by point."""

    def joined(words: tuple[str, ...]) -> Tensor:
        return torch.cat([decode([tuple(map("ab".index, word))])[0] for word in words])

    def gap(*sides: tuple[str, ...]) -> float:
        loops = [joined(side) for side in sides]
        first, second = (resampled(loop, min(map(len, loops))) for loop in loops)
        return float((first - second).norm(dim=-1).max())

    return {
        "composition_gap": gap(("a", "b"), ("ab",)),
        "commutativity_gap": gap(("ab",), ("ba",)),
        "reordering_gap": gap(("b", "a"), ("ab",)),
        "non_canonical_gap": gap(("abab",), ("aabb",)),
        "unsorted_composition_gap": gap(("b", "a"), ("ba",)),
        "order_sensitivity": _order_sensitivity(decode),
    }


def _order_sensitivity(decode: Decode) -> float:
    """The share of reorderings whose loops differ, segment by segment, by a hundred times the noise."""
    apart = []
    for word in ((0, 1), (0, 0, 1), (0, 1, 1), (0, 0, 1, 1)):
        segments = _segments(decode(sorted(set(permutations(word)))), len(word))
        distances = chamfer(segments[1:], segments[:1].expand_as(segments[1:])).mean(1)
        apart += (distances > 100 * NOISE**2).tolist()
    return sum(apart) / len(apart)
