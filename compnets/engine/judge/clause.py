"""One statement of a law: what must hold, in which cases, and how closely."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from torch import nn

from compnets.engine.judge.cases import Case, Model, Sides, Trial
from compnets.engine.judge.judgement import Judgement
from compnets.engine.judge.reads import Reads
from compnets.engine.sandbox.sandbox import MODES, Mode
from compnets.subjects.leaves import Tensors

# Of the perturbations, in units of each tensor's size: usual first, then far, then near.
STRENGTHS = (0.3, 1.0, 0.1)

# "anywhere": any position inside the input. "prefix": the model also runs on what is before the cut, so
# that must be a length that it takes. "pieces": it runs on both sides of the cut.
Cut = Literal["anywhere", "prefix", "pieces"]


@dataclass(frozen=True)
class Clause:
    name: str
    equation: str

    # What must hold. `reads` brings its own sides. Beside it, `sides` may say more, by comparing shapes.
    sides: Sides | None = None
    reads: Reads | None = None
    beyond_reads: str = ""  # what such `sides` say, which a proof of `reads` has to assume
    test: Callable[[Trial], Judgement] | None = None  # for what is no equation between tensors
    prepare: Callable[[Case], Case] | None = None  # from a drawn case to one in the law's terms
    outputs: tuple[str, ...] | None = None  # those that it speaks of, if not all

    # In which cases
    axis: str | None = None  # that is made long and cut; by default the subject's main one
    batch_axis: str | None = None
    cut: Cut | None = None
    modes: tuple[Mode, ...] = MODES
    least_batch: int = 1
    least_length: int = 1
    strengths: tuple[float, ...] = STRENGTHS  # with none, it is a claim about the model's own weights
    few_weights: bool = False  # each set of weights is dear, so there is one a strength
    padded: bool = True  # whether the subject's masks may pad
    generic: bool = False  # ties and zeros are outside its domain, so shrinking must not make any
    second_calls: bool = True  # whether a model that keeps state is also tried after an earlier call
    history: Callable[[], None] | None = None  # what happens to the model first, such as training
    effort: float = 1.0  # its share of a usual search

    # How closely
    exact: bool = False
    floor: float = 0.0  # gaps below this share of the output hold, however steady they are
    rounds_steadily: bool = False  # the sides round whole numbers apart, which no jitter moves
    literal: bool = False  # random draws are part of the fault, so none is frozen and no noise is measured
    seeded: bool = False  # equal seeds must align the draws, since one side cannot be frozen
    no_dropout: bool = False  # frozen dropout is the identity, since one side may have lost it
    left: Callable[[Model, Case], Tensors] | None = None  # with it, only this side can be rounded anew
    doubtful: bool = False  # a violation has an innocent reading, so it is inconclusive

    # What a counterexample says
    hint: str = ""
    detail: Callable[[Case], str] | None = None  # what else a reader needs to repeat a case
    owner: Callable[[tuple[int, ...]], str] | None = None  # names a position that has no meaning as an index
    inner: Sides | None = None  # the equation for a value inside the model, if it is not `sides`
    locatable: bool = True
    # The submodules of a second model that the sides run, under the paths of those that they stand for.
    companions: Callable[[Trial], Mapping[str, nn.Module]] = lambda trial: {}
    explain: Callable[[Trial, Judgement], Judgement] | None = None  # adds a place or a message, once

    @property
    def equation_sides(self) -> Sides:
        if self.sides:
            return self.sides
        assert self.reads, "a clause needs sides, reads or a test"
        return self.reads.sides

    def prepared(self, case: Case) -> Case:
        return self.prepare(case) if self.prepare else case

    def cuts(self, length: int, lengths: range) -> range:
        """The cuts that an input of this length allows. Empty if the length is no use."""
        if length < self.least_length or length not in lengths:
            return range(0)
        if self.cut == "prefix":
            return range(lengths.start, length, lengths.step)
        if self.cut == "pieces":
            longest = length - lengths.start
            return range(lengths.start, longest + 1, lengths.step) if longest in lengths else range(0)
        return range(1, max(length, 2))
