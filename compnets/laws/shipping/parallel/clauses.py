"""The clauses of `Equivalent(Parallel(...))`, in the order in which a fault spreads."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch

from compnets._support.errors import CompnetsError
from compnets._support.wording import some_of
from compnets.engine.judge.cases import Via
from compnets.engine.judge.gradient import GRADIENTS
from compnets.engine.law import (
    STRENGTHS,
    Case,
    Clause,
    Equation,
    Inapplicable,
    Mode,
    Profile,
    Remarks,
    Scope,
    SecondModel,
    Tensors,
    Tolerance,
)
from compnets.engine.probe.reading import AWAKE
from compnets.engine.sandbox.calling import as_real
from compnets.engine.sandbox.sandbox import Setting
from compnets.laws.shipping.parallel.blame import Blame
from compnets.laws.shipping.parallel.holdings import Holdings
from compnets.laws.shipping.parallel.plan import Parallel
from compnets.laws.shipping.parallel.ranks import RanksFailed
from compnets.laws.shipping.parallel.runs import UPDATE, Runs, Single
from compnets.laws.shipping.parallel.sides import Comparisons, Sides, replicas
from compnets.laws.shipping.parallel.work import Task
from compnets.subjects.domains import Real
from compnets.subjects.modules import Function

EFFORT = 0.02  # a case costs a round of all the ranks, and these faults show on nearly any
HALF_PLACES = 4  # units of a half precision's last digit, by which a sum over ranks may differ


def clauses_of(
    profile: Profile, parallel: Parallel, modes: tuple[Mode, ...], floor: float, *, gradients: bool
) -> list[Clause]:
    if isinstance(profile.sandbox.module, Function):
        raise CompnetsError(
            "Parallel needs a subject whose model is a torch.nn.Module, which each rank can copy"
        )
    if floor < (coarse := HALF_PLACES * torch.finfo(profile.sandbox.dtype).eps):
        profile.leave_out(f"gaps below {coarse:.1%}, since the ranks add up in {profile.sandbox.precision}")
        floor = coarse
    runs = Runs(profile, parallel)
    trains = gradients and bool(profile.sandbox.trainable)
    holdings = runs.holdings(modes[-1]) if trains else []
    probe = _Probe(runs, "step" if trains else "forward", modes[-1])
    single = probe.first()
    scope = probe.scope()
    compared, blame = Comparisons(runs, holdings, floor), Blame(runs, holdings, floor)

    def equation(name: str, statement: str, mode: Mode, sides: Sides, remarks: Remarks) -> Clause:
        return Equation(
            name,
            statement,
            sides,
            second=SecondModel(sides.left),
            scope=replace(scope, modes=(mode,)),
            remarks=remarks,
            tolerance=Tolerance(floor=floor, seeded=True),
        )

    remarks = Remarks(explain=blame.in_forward, detail=partial(_dealt, runs), locatable=False)
    statement = "f(x) = the parallel model's output, on each rank"
    sides = dict.fromkeys(modes if runs.outputs else (), Sides(runs, "forward", compared.outputs))
    if trains and not parallel.step:  # the ranks' steps are kept, and the law's own has a forward in it
        sides[modes[-1]] = Sides(runs, "step", compared.outputs_in_step)
    clauses = [equation(mode, statement, mode, each, remarks) for mode, each in sides.items()]
    if single.order.freezes:
        profile.leave_out(
            "whether the ranks draw the random numbers that they should; dropout was turned off"
        )
    if not trains:
        profile.leave_out("gradients, and the weights after a step")
        return clauses or _refuse("no output has the axis that is dealt out, so nothing is left to compare")
    if not any(len(each.index) for each in holdings):
        reason = "no parameter of the parallel model holds the model's weights, so no gradient was compared"
        return [replace(each, vacuous=lambda: reason) for each in clauses] or _refuse(reason)
    for sentence in _left_out(runs, holdings, single, probe.seen):
        profile.leave_out(sentence)
    remarks = replace(remarks, explain=blame.after_step)
    if _has_gradients(single):
        statement = "the single model's gradients = those of each rank"
        clauses.append(
            equation("gradients", statement, modes[-1], Sides(runs, "step", compared.gradients), remarks)
        )
    if single.found[UPDATE].any():
        statement = "after a step, the single model's weights and outputs = those of each rank"
        clauses.append(
            equation("weights", statement, modes[-1], Sides(runs, "step", compared.weights), remarks)
        )
    elif not _has_gradients(single):
        _refuse(
            "the step leaves no gradient and changes no weight in the single model; it must call backward"
        )
    if single.order.freezes and single.found[UPDATE].any():
        clauses.append(
            Equation(
                "replicas",
                "with dropout on, ranks that hold one weight give it one update",
                partial(replicas, runs, holdings),
                scope=replace(scope, modes=modes[-1:]),
                remarks=replace(
                    remarks,
                    explain=partial(blame.after_step, reference="that of the first rank that holds it"),
                    hint="ranks that repeat one computation must draw the same random numbers for it",
                ),
                tolerance=Tolerance(literal=True),
            )
        )
    return clauses


class _Probe:
    """A few cases before the search, to learn what the step does and which sizes the plan takes."""

    def __init__(self, runs: Runs, task: Task, mode: Mode) -> None:
        self._runs, self._profile, self._task, self._mode = runs, runs.profile, task, mode
        self._ranks = runs.parallel.ranks
        self._axes = [axis for axis in (runs.profile.main_axis, runs.profile.batch_axis) if axis]
        self.seen: list[torch.Tensor] = []  # for each rank, which of its gradients an optimiser was given

    def first(self) -> Single:
        """At sizes that the ranks divide. A failure here is the plan's own."""
        single, answers = self._run({})
        self.seen = [each.is_seen for each in answers] if self._task == "step" else []
        return single

    def scope(self) -> Scope:
        """Many sound plans refuse a sequence that the ranks do not divide. A batch they must take."""
        profile, parallel = self._profile, self._runs.parallel
        least = {axis: parallel._parts_of(axis) for axis in self._axes}
        if parallel.step and profile.main_axis:  # a language model's loss has no target in a single token
            least[profile.main_axis] = max(
                least[profile.main_axis], min(2, profile.sizes[profile.main_axis][-1])
            )
        even = []
        for axis in () if profile.signature.given else self._axes:
            if axis == profile.batch_axis and axis in self._runs.axes:
                continue
            if failure := self._failure(axis, 2 * self._ranks + 1):
                profile.leave_out(f"a size of {axis} that {self._ranks} ranks do not divide, since {failure}")
                even.append(axis)
                least[axis] = self._ranks
            elif least[axis] < self._ranks and (failure := self._failure(axis, least[axis])):
                profile.leave_out(f"a size of {axis} below {self._ranks}, since {failure}")
                least[axis] = self._ranks
        if profile.main_axis in even:
            fitting = [size for size in profile.sizes[profile.main_axis] if size % self._ranks == 0]
            step = fitting[1] - fitting[0] if fitting[1:] else 1
            profile.sizes = {**profile.sizes, profile.main_axis: range(fitting[0], fitting[-1] + 1, step)}
        return Scope(
            strengths=STRENGTHS[:1],
            few_weights=True,
            least_batch=least.get(profile.batch_axis or "", 1),
            least_length=least.get(profile.main_axis or "", 1),
            second_calls=False,
            prepare=partial(self._divisible, even),
            effort=EFFORT,
        )

    def _divisible(self, axes: list[str], case: Case) -> Case:
        sizes = self._profile.signature.sizes(case.x)
        if any(sizes[axis] % self._ranks for axis in axes):
            raise Inapplicable("the plan takes only sizes that the ranks divide")
        return case

    def _failure(self, axis: str, size: int) -> str | None:
        if self._size(axis, 2 * self._ranks) % self._ranks or self._size(axis, size) % self._ranks == 0:
            return None  # the model itself leaves no choice
        try:
            self._run({axis: size})
        except RanksFailed as error:
            return str(error)
        except Inapplicable:
            pass
        return None

    def _size(self, axis: str, wanted: int) -> int:
        profile = self._profile
        if axis == profile.batch_axis and len(profile.sizes[axis]) > 1:
            return min(wanted, profile.subject.limits.get(axis, wanted))
        return profile.resizer.nearest(axis, wanted)

    def _run(self, wanted: dict[str, int]) -> tuple[Single, list[Any]]:
        profile, sandbox = self._profile, self._profile.sandbox
        sizes = {
            axis: self._size(axis, wanted.get(axis, 2 * self._ranks))
            for axis in (*self._axes, *self._runs.axes)
        }
        sandbox.load(Setting(AWAKE, self._mode))
        values = sandbox.prepare(
            profile.signature.example if profile.signature.given else profile.resizer.sample(sizes)
        )

        def model(values: Tensors, via: Via) -> Tensors:
            return sandbox.run(via, values)

        single = self._runs.single(self._task, model, Case(values, values))
        return single, self._runs.on_ranks(single.order, values)


def _has_gradients(single: Single) -> bool:
    assert single.is_seen is not None
    return bool(single.found[GRADIENTS][single.is_seen].any())


def _left_out(
    runs: Runs, holdings: list[Holdings], single: Single, seen: list[torch.Tensor]
) -> Iterator[str]:
    assert single.is_seen is not None
    trainable = runs.profile.sandbox.initial
    is_held, is_seen = torch.zeros_like(single.is_seen), torch.zeros_like(single.is_seen)
    for held, flags in zip(holdings, seen, strict=True):
        is_held[held.index] = True
        is_seen[held.index[flags[held.known]]] = True

    def lacking(flags: torch.Tensor) -> str:
        parts = flags.split([as_real(each).numel() for each in trainable.values()])
        return some_of(name for name, part in zip(trainable, parts, strict=True) if not part.all())

    if names := lacking(is_held):
        yield f"the gradient and the update of {names}, which no rank holds as a parameter"
    for rank, held in enumerate(holdings):
        if held.strangers:
            yield f"rank {rank}'s {some_of(held.strangers)}, whose values are none of the model's weights"
    if not _has_gradients(single):
        yield "gradients, since the step leaves none and gives none to one of torch's optimisers"
    elif names := lacking(~is_held | (is_seen & single.is_seen)):
        yield f"the gradients of {names}, which the step gives to none of torch's optimisers"
    if not single.found[UPDATE].any():
        yield "the weights after a step, since the step changes none"
    if not runs.parallel.step:
        yield "your own loss, clipping and optimiser; Parallel(..., step=...) checks those"
    if runs.profile.signature.of_kind(Real):
        yield "the gradients of the inputs"


def _dealt(runs: Runs, case: Case) -> str:
    sizes, parallel = runs.profile.signature.sizes(case.x), runs.parallel
    shares = [parallel._shares(rank, sizes) for rank in range(parallel.ranks)]
    return "; ".join(
        f"the ranks get {[each[axis].stop - each[axis].start for each in shares]} of {axis}"
        for axis in runs.axes
    )


def _refuse(reason: str) -> NoReturn:
    raise CompnetsError(reason)
