"""Showing that two words are equal, as a list of moves across the relators' discs.

Each way to cut a relator into two arcs gives a rule from the larger arc to the smaller, by length and then
alphabet. These rules solve the word problem of tori, the Klein bottle and surfaces. For other groups,
Knuth-Bendix completion derives more, each with its proof, for as long as a fixed budget lasts.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, pairwise
from typing import NamedTuple

from compnets._support.errors import CompnetsError
from compnets.algebra.words import Word, inverse

_MOST_STEPS = 2_000_000
_COMPLETION_WORK = 1_500_000  # roughly, letters handled


class Move(NamedTuple):
    """`old` becomes `new` at `position`. Both start at corner `corner` of the disc of `relator`.

    `old` runs round the disc in direction `sense`, and `new` the other way. With no relator, a letter and
    its inverse appear or cancel.
    """

    position: int
    old: Word
    new: Word
    relator: int | None
    corner: int
    sense: int


@dataclass(frozen=True, eq=False)
class _Rule:
    old: Word
    new: Word
    disc: tuple[int | None, int, int] = (None, 0, 1)
    proof: tuple["_Step", ...] = ()  # for a derived rule


class _Step(NamedTuple):
    position: int
    rule: _Rule
    forwards: bool = True


@dataclass(frozen=True)
class Derivation:
    _steps: Sequence[_Step]

    def moves(self) -> Iterator[Move]:
        pending = list(reversed(self._steps))
        while pending:
            position, rule, forwards = pending.pop()
            if rule.proof:
                inner = rule.proof if forwards else _undone(rule.proof)
                pending += [step._replace(position=position + step.position) for step in reversed(inner)]
            else:
                relator, corner, sense = rule.disc
                old, new = (rule.old, rule.new) if forwards else (rule.new, rule.old)
                yield Move(position, old, new, relator, corner, sense if forwards else -sense)


class Rewriting:
    def __init__(self, generators: int, relators: Sequence[Word]) -> None:
        letters = [sign * (index + 1) for index in range(generators) for sign in (1, -1)]
        self._given = [_Rule((x, -x), ()) for x in letters] + list(_cuts(relators))
        self._rules = {rule.old: rule for rule in reversed(self._given)}
        self._lengths = sorted({len(old) for old in self._rules})
        self._completed = False
        # Whether words that `join` cannot join are unequal.
        self.decides = _cancels_little(relators)

    def join(self, first: Word, second: Word) -> Derivation | None:
        start, end = _common_start(first, second), _common_start(first[::-1], second[::-1])
        end = min(end, len(first) - start, len(second) - start)
        first, second = first[start : len(first) - end], second[start : len(second) - end]
        (left, down), (right, up) = self._reduce(first), self._reduce(second)
        across: list[_Step] = []
        if left != right:  # Dehn's algorithm: left becomes left right^-1 right, and its front half vanishes
            rest, vanish = self._reduce(left + inverse(right))
            if rest:
                return None
            pairs = enumerate(inverse(right), len(left))
            across = [_Step(at, self._rules[x, -x], forwards=False) for at, x in pairs] + vanish
        steps = (*down, *across, *_undone(up))
        return Derivation([step._replace(position=start + step.position) for step in steps])

    def complete(self) -> None:
        if self._completed:
            return
        self._completed, work, order = True, 0, count()
        active: list[_Rule] = []
        clashes: list[tuple[int, int, Word, _Step, _Step]] = []
        waiting = self._given[::-1]
        while (waiting or clashes) and work < _COMPLETION_WORK:
            if waiting:
                active.append(rule := waiting.pop())
                for other in active:
                    work += len(rule.old) + len(other.old)
                    for word, *steps in (*_overlaps(rule, other), *_overlaps(other, rule)):
                        heapq.heappush(clashes, (len(word), next(order), word, steps[0], steps[1]))
                # A rule that the new one shortens has just been queued against it, and needs no more.
                active = [each for each in active if each is rule or not _places(rule.old, each.old)]
                continue
            _, _, word, one, another = heapq.heappop(clashes)
            (left, down), (right, up) = (
                self._reduce(_applied(word, one)),
                self._reduce(_applied(word, another)),
            )
            work += len(word) * (1 + len(self._lengths) // 4) + 4 * (len(down) + len(up))
            if left != right:
                proof = (*_undone([one, *down]), another, *up)
                if _order(left) < _order(right):
                    left, right, proof = right, left, tuple(_undone(proof))
                waiting.append(_Rule(left, right, proof=proof))
                self._rules[left] = waiting[-1]
                self._lengths = sorted({*self._lengths, len(left)})
        self.decides |= not (waiting or clashes)

    def _reduce(self, word: Word) -> tuple[Word, list[_Step]]:
        done: list[int] = []
        todo, steps = list(reversed(word)), []
        while todo:
            done.append(todo.pop())
            for length in self._lengths:
                if length > len(done):
                    break
                if rule := self._rules.get(tuple(done[-length:])):
                    del done[-length:]
                    steps.append(_Step(len(done), rule))
                    todo += reversed(rule.new)
                    break
            if len(steps) > _MOST_STEPS:
                raise CompnetsError(f"comparing these words takes over the limit of {_MOST_STEPS:,} rewrites")
        return tuple(done), steps


def _readings(relator: Word) -> Iterator[tuple[int, int, Word]]:
    for corner in range(len(relator)):
        cycle = relator[corner:] + relator[:corner]
        yield from ((corner, 1, cycle), (corner, -1, inverse(cycle)))


def _cuts(relators: Sequence[Word]) -> Iterator[_Rule]:
    seen = set()
    for index, relator in enumerate(relators):
        for corner, sense, cycle in _readings(relator):
            for cut in (len(cycle) // 2, len(cycle) // 2 + 1):
                old, new = cycle[:cut], inverse(cycle[cut:])
                if _order(old) > _order(new) and (old, new) not in seen:
                    seen.add((old, new))
                    yield _Rule(old, new, (index, corner, sense))


def _cancels_little(relators: Sequence[Word]) -> bool:
    """The small cancellation condition C'(1/6), under which Dehn's algorithm finds every trivial word."""
    cycles = sorted({cycle for relator in relators for _, _, cycle in _readings(relator)})
    return all(6 * _common_start(a, b) < min(len(a), len(b)) for a, b in pairwise(cycles))


def _overlaps(first: _Rule, second: _Rule) -> Iterator[tuple[Word, _Step, _Step]]:
    """The words in which `second` starts inside `first`."""
    for start, letter in enumerate(first.old):
        if letter == second.old[0] and (start or first is not second):
            shared = first.old[start : start + len(second.old)]
            if shared == second.old[: len(shared)]:
                yield first.old + second.old[len(shared) :], _Step(0, first), _Step(start, second)


def _places(part: Word, word: Word) -> list[int]:
    return [at for at in range(len(word) - len(part) + 1) if word[at : at + len(part)] == part]


def _applied(word: Word, step: _Step) -> Word:
    return word[: step.position] + step.rule.new + word[step.position + len(step.rule.old) :]


def _undone(steps: Sequence[_Step]) -> list[_Step]:
    return [step._replace(forwards=not step.forwards) for step in reversed(steps)]


def _order(word: Word) -> tuple[int, list[int]]:
    return len(word), [2 * abs(letter) + (letter < 0) for letter in word]


def _common_start(a: Word, b: Word) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
