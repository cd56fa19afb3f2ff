"""The tasks that classifiers are judged on, with their data and the trivial rules that solve them in part."""

import math
import random
from dataclasses import dataclass
from functools import cache
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor, nn

from compnets import CompnetsError
from compnets.tasks import SEQUENCE_TASKS, read_cifar10, read_hapt
from falsifiers._data import real_file

Labelled = tuple[Tensor, Tensor]

FILES = {"cifar-10": ("cifar-10-batches-bin", "cifar10_gray_subset.npz"), "activities": ("hapt_raw6.npz",)}

_PHASES = 9  # odd, so that no step round the circle is as long one way as the other
_GREYS = 16
_MAX, _MIN, _MED, _SUM, _CLOSE = range(11, 16)  # ListOps' tokens, after padding and the ten digits
_MARK = 3  # Pathfinder's token
_DRAWS = 20  # of a test set's size, before a task is taken to have too few distinct inputs


class Data(NamedTuple):
    training: Labelled
    validation: Labelled
    test: Labelled
    vocab: int  # or the number of features, if the inputs are numbers
    classes: int


@dataclass(frozen=True)
class Task:
    name: str
    length: int
    level: int | None = None
    examples: int = 20_000
    tested: int = 2000

    def __str__(self) -> str:
        level = {"listops": f", depth {self.level}", "pathfinder": f", paths of {self.level} pixels"}
        return f"{self.name}, {self.length:,} tokens" + (level[self.name] if self.level else "")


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
def data_of(task: Task) -> Data:
    """The same for every arm and seed. No validation or test input occurs in training, or in the other."""
    if task.name in FILES:
        return _from_file(task)
    with torch.random.fork_rng([]):
        state = random.getstate()
        torch.default_generator.manual_seed(0)
        random.seed(0)
        training = _drawn(task, task.examples)
        seen = set(map(tuple, training[0].tolist()))
        validation, test = _unseen(task, seen), _unseen(task, seen)
        random.setstate(state)
    if task.name == "circulation":
        return Data(training, validation, test, 1 + _PHASES, 2)
    generator = SEQUENCE_TASKS[task.name]
    return Data(training, validation, test, generator.vocab, generator.classes)


def _drawn(task: Task, count: int) -> Labelled:
    if task.name == "circulation":
        return circulation(count, task.length)
    return SEQUENCE_TASKS[task.name](count, task.length, level=task.level)


def _unseen(task: Task, seen: set[tuple[int, ...]]) -> Labelled:
    """Adds what it draws to `seen`."""
    rows, labels = [], []
    for _ in range(_DRAWS):
        for row, label in zip(*(part.tolist() for part in _drawn(task, task.tested)), strict=True):
            if tuple(row) not in seen:
                seen.add(tuple(row))
                rows.append(row)
                labels.append(label)
        if len(rows) >= task.tested:
            return torch.tensor(rows[: task.tested]), torch.tensor(labels[: task.tested])
    raise CompnetsError(f"{task} has too few distinct inputs to test on new ones")


def _from_file(task: Task) -> Data:
    """CIFAR-10 has all 1,024 pixels, in 16 greys. An activity has 128 readings of 6 sensors."""
    file = real_file(*FILES[task.name])
    assert file is not None
    if task.name == "activities":
        (training, test), sizes = read_hapt(file), (6, 6)
    else:
        training, test = ((1 + greys * _GREYS // 256, labels) for greys, labels in read_cifar10(file))
        sizes = 1 + _GREYS, 10

    def shuffled(data: Labelled, start: int, count: int) -> Labelled:
        rows = torch.randperm(len(data[0]), generator=torch.Generator().manual_seed(0))[start : start + count]
        return data[0][rows], data[1][rows]

    validation = shuffled(training, 0, task.tested)
    return Data(
        shuffled(training, task.tested, task.examples), validation, shuffled(test, 0, task.tested), *sizes
    )


@cache
def shortcuts(task: Task) -> dict[str, float]:
    """The test accuracy of each trivial rule that we know for the task."""
    data = data_of(task)
    inputs, labels = data.test
    guesses = {
        "commonest label": data.training[1].mode().values,
        "a linear rule": _by_summaries(data, inputs),
    }
    if task.name == "listops":
        guesses["outermost operation on its own digits"] = outermost_operation(inputs, nested=False)
        guesses["outermost operation on all digits"] = outermost_operation(inputs, nested=True)
    if task.name == "pathfinder":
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


def _by_summaries(data: Data, inputs: Tensor) -> Tensor:
    """Linear discriminant analysis of how often each token occurs, or of each sensor's mean and spread."""

    def counts(tokens: Tensor) -> Tensor:
        if tokens.is_floating_point():
            return torch.cat([tokens.mean(1), tokens.std(1)], dim=1)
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
