"""The tasks that classifiers are judged on, each at one difficulty, with their data and their shortcuts."""

import math
import random
from dataclasses import dataclass
from functools import cache
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor, nn

from compnets import CompnetsError
from compnets.tasks import SEQUENCE_TASKS, read_cifar10
from falsifiers._data import real_file

Labelled = tuple[Tensor, Tensor]

CIFAR_FILES = ("cifar-10-batches-bin", "cifar10_gray_subset.npz")
MORE_LISTOPS = "listops with five times the data"

_PHASES = 9  # odd, so that no step round the circle is as long one way as the other
_GREYS = 16
_MAX, _MIN, _MED, _SUM, _CLOSE = range(11, 16)  # ListOps' tokens, after padding and the ten digits
_MARK = 3  # Pathfinder's token
_DRAWS = 20  # of a test set's size, before a task is taken to have too few distinct inputs


class Data(NamedTuple):
    training: Labelled
    validation: Labelled
    test: Labelled
    vocab: int
    classes: int


@dataclass(frozen=True)
class Rung:
    task: str
    length: int
    level: int | None
    examples: int
    epochs: int
    tested: int

    def __str__(self) -> str:
        level = {"listops": f", depth {self.level}", "pathfinder": f", paths of {self.level}"}
        return f"length {self.length}" + (level.get(self.task, "") if self.level else "")


def circulation(count: int, length: int) -> Labelled:
    """Phases round a ring, which wind once one way or once the other. The label says which way.

    The steps between neighbours are a flow with circulation, which no gradient has. A mirror image has the
    other label, so a model that has gradients alone, and no positions, is right exactly half the time.
    """
    phases = torch.randint(_PHASES, (8 * count, length))
    steps = (phases.roll(-1, dims=1) - phases + _PHASES // 2) % _PHASES - _PHASES // 2
    winding = steps.sum(1) // _PHASES
    once = torch.where(winding.abs() == 1)[0][:count]
    return 1 + phases[once], (winding[once] > 0).long()


@cache
def data_of(rung: Rung) -> Data:
    """The same for every arm and seed. No validation or test input occurs in training, or in the other."""
    if rung.task == "cifar-10":
        return _cifar(rung)
    with torch.random.fork_rng([]):
        state = random.getstate()
        torch.manual_seed(0)
        random.seed(0)
        training = _drawn(rung, rung.examples)
        seen = set(map(tuple, training[0].tolist()))
        validation, test = _unseen(rung, seen), _unseen(rung, seen)
        random.setstate(state)
    if rung.task == "circulation":
        return Data(training, validation, test, 1 + _PHASES, 2)
    task = SEQUENCE_TASKS[_generator(rung)]
    return Data(training, validation, test, task.vocab, task.classes)


def _generator(rung: Rung) -> str:
    return "listops" if rung.task == MORE_LISTOPS else rung.task


def _drawn(rung: Rung, count: int) -> Labelled:
    if rung.task == "circulation":
        return circulation(count, rung.length)
    return SEQUENCE_TASKS[_generator(rung)](count, rung.length, level=rung.level)


def _unseen(rung: Rung, seen: set[tuple[int, ...]]) -> Labelled:
    """Adds what it draws to `seen`."""
    rows, labels = [], []
    for _ in range(_DRAWS):
        for row, label in zip(*(part.tolist() for part in _drawn(rung, rung.tested)), strict=True):
            if tuple(row) not in seen:
                seen.add(tuple(row))
                rows.append(row)
                labels.append(label)
        if len(rows) >= rung.tested:
            return torch.tensor(rows[: rung.tested]), torch.tensor(labels[: rung.tested])
    raise CompnetsError(f"{rung.task} at {rung} has too few distinct inputs to test on new ones")


def _cifar(rung: Rung) -> Data:
    """All 1,024 pixels, in 16 greys."""
    file = real_file(*CIFAR_FILES)
    assert file is not None
    (x, y), test = ((1 + greys * _GREYS // 256, labels) for greys, labels in read_cifar10(file))
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    held, kept = order[: rung.tested], order[rung.tested :]
    return Data((x[kept], y[kept]), (x[held], y[held]), test, 1 + _GREYS, 10)


@cache
def shortcuts(rung: Rung, split: str) -> dict[str, float]:
    """The accuracy of each trivial rule that we know for the task, on the validation or the test set."""
    data = data_of(rung)
    inputs, labels = getattr(data, split)
    guesses = {
        "commonest label": data.training[1].mode().values,
        "token counts": _by_token_counts(data, inputs),
    }
    if _generator(rung) == "listops":
        guesses["outermost operation on its own digits"] = outermost_operation(inputs, nested=False)
        guesses["outermost operation on all digits"] = outermost_operation(inputs, nested=True)
    if rung.task == "pathfinder":
        guesses["offset between the marks"] = _by_offset(data.training, inputs)
    return {name: float((guess == labels).double().mean()) for name, guess in guesses.items()}


def outermost_operation(inputs: Tensor, *, nested: bool) -> Tensor:
    """Its value on the digits of its own list, or with `nested` on all digits, ignoring inner operations."""
    depths = (((inputs >= _MAX) & (inputs <= _SUM)).long() - (inputs == _CLOSE).long()).cumsum(1)
    counted = (inputs > 0) & (inputs < _MAX) & (nested | (depths <= 1))
    answers = []
    for row, mask in zip(inputs.tolist(), counted.tolist(), strict=True):
        digits = [token - 1 for token, counts in zip(row, mask, strict=True) if counts] or [0]
        values = {_MAX: max(digits), _MIN: min(digits), _MED: int(median(digits)), _SUM: sum(digits) % 10}
        answers.append(values[row[0]])
    return torch.tensor(answers)


def _by_token_counts(data: Data, inputs: Tensor) -> Tensor:
    """Linear discriminant analysis of how often each token occurs."""

    def counts(tokens: Tensor) -> Tensor:
        return torch.zeros(len(tokens), data.vocab).scatter_add(1, tokens, torch.ones_like(tokens).float())

    x, y = counts(data.training[0]).double(), nn.functional.one_hot(data.training[1], data.classes).double()
    sizes = y.sum(0).clamp(min=1)
    means = y.T @ x / sizes[:, None]  # [classes, vocab]
    weights = means @ torch.linalg.pinv((x - y @ means).T.cov(), hermitian=True, atol=1e-6)
    scores: Tensor = counts(inputs).double() @ weights.T - (weights * means).sum(1) / 2 + sizes.log()
    return scores.argmax(1)


def _by_offset(training: Labelled, inputs: Tensor) -> Tensor:
    """The commoner label in training, for marks so many rows and columns apart."""
    side = math.isqrt(inputs.shape[1])

    def offsets(images: Tensor) -> Tensor:
        first, second = (images == _MARK).nonzero()[:, 1].view(-1, 2).unbind(1)
        return (first // side - second // side).abs() * side + (first % side - second % side).abs()

    votes = torch.zeros(side * side).index_add(0, offsets(training[0]), 2.0 * training[1] - 1)
    return (votes[offsets(inputs)] > 0).long()
