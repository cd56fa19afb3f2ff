"""The shapes at which a proof is tried: those where faults hide, as many as a budget of counts allows."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import nn

from compnets.engine.judge.clause import Pattern
from compnets.engine.probe.cost import PER_OPERATION
from compnets.engine.probe.limits import CHUNK_NAME, LIMIT_NAME, named_lengths
from compnets.engine.probe.profile import Profile
from compnets.engine.probe.reading import DEFAULT_LENGTH
from compnets.engine.proof.survey import USUAL_BATCH, USUAL_SIZE
from compnets.engine.search.shapes import Draw, Shapes
from compnets.subjects.axes import TIME
from compnets.subjects.signature import Sizes
from compnets.subjects.subject import LONGEST

FIRST_SHAPE = (3, 9)  # batch and length; long enough that a failure there tells the search where to look
USUAL_SHAPES = ((2, 2), (1, 2), (2, 67))  # equal axes, the least, and past a block of 64
LONGEST_PROVED = 4096  # unless the user asks for more: a mask of this size has 16 million entries
PAST_A_CHUNK = 3  # positions: enough for the next chunk to have a future of its own

# Estimated seconds, from counts and never from a clock, so that a seed fixes the shapes.
PER_TRACE, PER_TRACED_OPERATION = 2e-3, 2.5e-4
DRY_ABOVE = 0.2  # of arithmetic in one trace; above it the kernels are not run
BUDGET = 0.3  # for the shapes beyond the usual ones and the longest
LEAST_OPTIONAL = 2
DEEP = (
    3000  # operations in a trace, about 40 layers; such a model gets the first shape, equal axes, the longest
)
LOOP_BUDGET, LARGE_LOOP_BUDGET = 0.5, 15.0  # for what a Python loop over positions adds to one shape


class ProofShapes:
    def __init__(self, profile: Profile, clause: Pattern, shapes: Shapes) -> None:
        self._profile, self._clause, self._shapes, self._options = profile, clause, shapes, profile.options

    def first(self) -> Draw:
        """The others are chosen once its trace has shown what one costs."""
        shapes = self._shapes
        return self._of_example(shapes.examples[-1]) if shapes.is_given else self._draw(*FIRST_SHAPE)

    def in_regions(self, regions: Sequence[Sizes]) -> list[Draw]:
        """The first shape, and one in each region in which the clause says something."""
        shapes, draws = self._shapes, {_key(self.first()): self.first()}
        for sizes in regions:
            batch, length = shapes.of(sizes)
            cuts = shapes.scope.cuts(length, range(1, length + 1))
            if (
                cuts
                and shapes.scope.least_batch <= batch
                and batch * length <= 2 * LONGEST_PROVED + 2 * USUAL_BATCH
                and (batch, length) != (USUAL_BATCH, USUAL_SIZE)
            ):
                draw = replace(self._of(batch, length, cuts), sizes=sizes)
                draws.setdefault(_key(draw), draw)
        return list(draws.values())

    def others(self, operations: int, mentioned: list[int | float]) -> list[Draw]:
        """From small to large. `mentioned` are numbers in the model's code, which may be lengths."""
        shapes, first = self._shapes, self.first()
        is_deep = operations > DEEP * max(self._options.effort, 1)
        usual = self._usual(USUAL_SHAPES[:1] if is_deep else USUAL_SHAPES)
        chosen = {} if shapes.is_given else {_key(each): each for each in usual}
        chosen[_key(first)] = first
        left, taken = BUDGET * self._options.effort, 0
        for draw in self._optional(mentioned):
            cost = len(self._clause.scope.modes) * (PER_TRACE + PER_TRACED_OPERATION * operations)
            cost += self._loop_seconds(draw.length) + min(self.arithmetic(draw), DRY_ABOVE)
            is_due = (
                taken < LEAST_OPTIONAL
                and (shapes.is_given or not is_deep)
                and self._is_affordable(draw.length)
            )
            if _key(draw) not in chosen and (cost <= left or is_due):
                chosen[_key(draw)], left, taken = draw, left - cost, taken + 1
        del chosen[_key(first)]
        return sorted(chosen.values(), key=lambda draw: (draw.length, draw.batch))

    def beyond_the_search(self, mentioned: list[int | float]) -> list[Draw]:
        """A search stops at a default length. A proof goes on to the limit that the model names or, if it
        names none, past the longest chunk that it may have."""
        shapes, subject = self._shapes, self._profile.subject
        stated = {TIME, LONGEST} & subject.limits.keys() or (subject.inputs and subject.inputs.max_len)
        top, step = shapes.accepted[-1], shapes.accepted.step
        at_default = top + step > DEFAULT_LENGTH
        if (
            stated
            or shapes.is_given
            or shapes.axis != TIME
            or not at_default
            or getattr(self._clause.access, "aligned", None)
        ):
            return []
        module = self._profile.sandbox.module
        limits = [each for each in _limits(module) if each > top]
        ends = [min(*limits, LONGEST_PROVED)] if limits else _chunk_ends(module, mentioned, top, step)
        lengths = [range(shapes.accepted[0], end + 1, step)[-1] for end in ends]
        longest = self._draw(1, shapes.lengths[-1])
        return [replace(longest, length=each) for each in lengths if each > top and self._is_affordable(each)]

    def arithmetic(self, draw: Draw) -> float:
        return self._shapes.seconds(draw.batch, draw.length) / 2  # a trial is two forwards

    def _usual(self, short: tuple[tuple[int, int], ...]) -> Iterator[Draw]:
        lengths = self._shapes.lengths
        longest = next((length for length in reversed(lengths) if self._is_affordable(length)), lengths[0])
        return (self._draw(batch, min(length, longest)) for batch, length in (*short, (1, longest)))

    def _optional(self, mentioned: list[int | float]) -> Iterator[Draw]:
        shapes = self._shapes
        if shapes.is_given:
            yield from map(self._of_example, shapes.examples)
            return
        named = [each for each in mentioned if isinstance(each, int) and each > FIRST_SHAPE[1]]
        sizes = [each for each in dict.fromkeys((*named, *shapes.inner_sizes)) if each <= shapes.lengths[-1]]
        yield from (self._draw(2, size) for size in sizes)
        yield from map(self._of_example, shapes.examples)
        yield from (self._draw(size, 5) for size in sizes if size in shapes.batches)
        yield from (self._draw(2, size + 1) for size in sizes)

    def _loop_seconds(self, length: int) -> float:
        steps = self._shapes.cost.per_step / PER_OPERATION * length
        return len(self._clause.scope.modes) * steps * PER_TRACED_OPERATION

    def _is_affordable(self, length: int) -> bool:
        budget = LARGE_LOOP_BUDGET if self._profile.sandbox.large else LOOP_BUDGET
        return length <= FIRST_SHAPE[1] or self._loop_seconds(length) <= budget * max(self._options.effort, 1)

    def _draw(self, batch: int, length: int) -> Draw:
        shapes, length = self._shapes, self._shapes.nearest(length)
        return self._of(shapes.batch_near(batch), length, shapes.cuts(length))

    def _of_example(self, example: tuple[int, int, int]) -> Draw:
        number, batch, length = example
        return replace(self._of(batch, length, self._shapes.cuts_of_example(length)), example=number)

    def _of(self, batch: int, length: int, cuts: range) -> Draw:
        # An odd seed pads, so that masks are met with and without padding.
        seed = (self._options.seed + 2 * length + batch) % 2**31
        return Draw(batch, length, cuts[len(cuts) // 2], self._clause.scope.modes[0], 0.0, seed)


def _key(draw: Draw) -> tuple[int, int, int | None]:
    return draw.batch, draw.length, draw.example


def _limits(module: nn.Module) -> Iterator[int]:
    for path, part in module.named_modules():
        if isinstance(part, nn.Embedding) and re.search(r"pos|wpe", path.rpartition(".")[2]):
            yield part.num_embeddings
    yield from named_lengths(module, LIMIT_NAME)


def _chunk_ends(module: nn.Module, mentioned: list[int | float], top: int, step: int) -> list[int]:
    """At the longest chunk and just past it. `block_size` is a chunk in some models, and else a limit."""
    widths = {size for parameter in module.parameters() for size in parameter.shape}
    unexplained = [each for each in mentioned if isinstance(each, int) and each not in widths]
    chunks = [
        each for each in (*named_lengths(module, CHUNK_NAME), *unexplained) if top <= each <= LONGEST_PROVED
    ]
    return [max(chunks), max(chunks) + PAST_A_CHUNK * step] if chunks else []
