"""One statement of a law: what must hold, in which cases, and what a counterexample says.

A clause is of one of four kinds, by what it asks:

- `Equation`: two sides that are computed from the model agree, up to rounding.
- `Pattern`: an equation that says what an output may read. It is the one kind that can be proved.
- `Predicate`: a test of one case that is no equation between tensors.
- `Existence`: something happens in some case, as when a weight gets a gradient.
"""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from torch import nn

from compnets.engine.judge.access import Access
from compnets.engine.judge.cases import Case, Model, Sides, Trial
from compnets.engine.judge.judgement import Judgement
from compnets.engine.results.verdict import Verdict
from compnets.engine.sandbox.sandbox import MODES, Mode
from compnets.subjects.leaves import Tensors

# Of the perturbations, in units of each tensor's size: usual first, then far, then near.
STRENGTHS = (0.3, 1.0, 0.1)

# "anywhere": any position inside the input. "prefix": the model also runs on what is before the cut, so
# that must be a length that it takes. "pieces": it runs on both sides of the cut.
Cut = Literal["anywhere", "prefix", "pieces"]


@dataclass(frozen=True, kw_only=True)
class Scope:
    """The cases in which a clause must hold."""

    axis: str | None = None  # that is made long and cut; by default the subject's main one
    batch_axis: str | None = None
    cut: Cut | None = None
    modes: tuple[Mode, ...] = MODES
    least_batch: int = 1
    least_length: int = 1
    strengths: tuple[float, ...] = STRENGTHS  # with none, it is a claim about the model's own weights
    few_weights: bool = False  # each set of weights is costly, so there is one for each strength
    padded: bool = True  # whether the subject's masks may pad
    generic: bool = False  # ties and zeros are outside its domain, so shrinking must not make any
    second_calls: bool = True  # whether a model that keeps state is also tried after an earlier call
    history: Callable[[], None] | None = None  # what happens to the model first, such as training
    prepare: Callable[[Case], Case] | None = None  # from a drawn case to one in the law's terms
    effort: float = 1.0  # its share of a usual search
    brief: bool = False  # a few cases are enough, since a trace has shown that the rest are like them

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


@dataclass(frozen=True, kw_only=True)
class Remarks:
    """What a counterexample says, beside its case."""

    hint: str = ""
    advice: Callable[[Trial], str] = lambda trial: ""  # a hint that takes work to find
    detail: Callable[[Case], str] | None = None  # what else a reader needs to repeat a case
    owner: Callable[[tuple[int, ...]], str] | None = None  # names a position that has no meaning as an index
    explain: Callable[[Trial, Judgement], Judgement] | None = None  # adds a place or a message, once
    locatable: bool = True  # whether the equation means anything for a value inside the model
    doubtful: bool = False  # a violation has an innocent reading, so it is inconclusive


@dataclass(frozen=True, kw_only=True)
class Tolerance:
    """How closely two sides must agree. By default, up to the rounding that is measured."""

    exact: bool = False
    floor: float = 0.0  # gaps below this share of the output hold, however steady they are
    rounds_steadily: bool = False  # the sides round whole numbers apart, which no jitter moves
    literal: bool = False  # random draws are part of the fault, so none is frozen and no noise is measured
    seeded: bool = False  # equal seeds must align the draws, since one side cannot be frozen
    no_dropout: bool = False  # frozen dropout is the identity, since one side may have lost it


@dataclass(frozen=True)
class SecondModel:
    """The right side comes from another model, which cannot be run again at other weights."""

    left: Callable[[Model, Case], Tensors]  # the one side that can
    # The other model's submodules, under the paths of those that they stand for.
    parts: Callable[[Trial], Mapping[str, nn.Module]] = lambda trial: {}
    is_eager: bool = False  # it runs torch's operators one by one, and can be made again in float64


@dataclass(frozen=True)
class Clause:
    name: str
    statement: str  # as results print it
    _: KW_ONLY
    scope: Scope = Scope()
    remarks: Remarks = Remarks()
    # Asked after a pass: why that pass would mean nothing, if it would.
    vacuous: Callable[[], str | None] = lambda: None
    # With a reason here, the law may pass although no case of this clause could be run.
    excused: str = ""


@dataclass(frozen=True)
class Equation(Clause):
    sides: Sides
    _: KW_ONLY
    outputs: tuple[str, ...] | None = None  # those that it speaks of, if not all
    tolerance: Tolerance = Tolerance()
    inner: Sides | None = None  # the equation for a value inside the model, if it is not `sides`
    second: SecondModel | None = None

    def second_parts(self, trial: Trial) -> Mapping[str, nn.Module]:
        return self.second.parts(trial) if self.second else {}


@dataclass(frozen=True)
class Pattern(Equation):
    _: KW_ONLY
    access: Access
    # With a sentence here, `sides` also compare inputs of different sizes, and this is what that says.
    across_sizes: str = ""


@dataclass(frozen=True)
class Predicate(Clause):
    test: Callable[[Trial], Judgement]
    _: KW_ONLY
    # For a law that knows better than the search which cases to try, as a group's algebra does.
    find: Callable[[], Verdict] | None = None


@dataclass(frozen=True)
class Existence(Clause):
    """It fails on every input alike, so the smallest input shows it, and a replay is to look again."""

    find: Callable[[], Verdict]
