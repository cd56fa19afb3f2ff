"""A subject's regions: the ways through its Python, traced once for all laws, and real inputs for each."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from itertools import product
from math import prod
from typing import Any

import torch
from torch import nn

from compnets._support.garbage import rarely_collecting
from compnets.engine.probe.memory import LIVE_TENSORS, bytes_at_hand
from compnets.engine.probe.profile import Profile
from compnets.engine.proof.trusted.holdings import History
from compnets.engine.proof.trusted.stops import Place, Stop, Unsupported
from compnets.engine.proof.trusted.symbolic import solver, terms
from compnets.engine.proof.trusted.symbolic.graph import Index, Node
from compnets.engine.proof.trusted.symbolic.inputs import Inputs
from compnets.engine.proof.trusted.symbolic.path import Path
from compnets.engine.proof.trusted.symbolic.regions import Forward, Region, explore
from compnets.engine.proof.trusted.symbolic.terms import Expr, Term
from compnets.engine.sandbox.sandbox import Half, Mode, Setting, TimedOut
from compnets.subjects.axes import BATCH
from compnets.subjects.domains import Constant
from compnets.subjects.leaves import Tensors
from compnets.subjects.signature import Sizes
from compnets.subjects.structure import Padding, Segments

# Sizes at which a region is visited if it has them. They are unequal, so that mixing them up shows.
USUAL_BATCH, USUAL_SIZE = 2, 5
PAIR_BYTES = 8  # of a distance between two positions, in code that was not followed


@dataclass
class Survey:
    """In one mode and precision."""

    mode: Mode
    half: Half
    inputs: Inputs
    regions: list[Region]
    _points: dict[int, solver.Example | None] = field(default_factory=dict)

    @property
    def stop(self) -> Stop | None:
        return next((region.path.stop for region in self.regions if region.path.stop), None)

    @property
    def returning(self) -> list[Region]:
        return [region for region in self.regions if region.outputs and not region.path.stop]

    def point(self, region: Region, accepted: Mapping[str, range]) -> solver.Example | None:
        """Small sizes and masks that take the model that way."""
        if id(region) not in self._points:
            sizes = {axis: size for axis, size in self.inputs.sizes.items() if type(size) is Term}
            least = {axis: accepted[axis][0] for axis in sizes}
            usual = {axis: max(least[axis], USUAL_BATCH if axis == BATCH else USUAL_SIZE) for axis in sizes}
            facts = [*self.inputs.facts, *region.path.guards]
            for floor in (usual, usual | {BATCH: 1}, least, dict.fromkeys(sizes, 1)):
                wishes = [terms.at_most(floor[axis], size) for axis, size in sizes.items()]
                found = solver.smallest_example(
                    [*facts, *wishes],
                    longest_first(sizes),
                    {size: floor[axis] for axis, size in sizes.items()},
                )
                if found:
                    break
            self._points[id(region)] = found
        return self._points[id(region)]


def longest_first(sizes: Mapping[str, Any]) -> list[Term]:
    """The order in which sizes are made small: a long input costs more than a large batch."""
    return [
        size for axis, size in sorted(sizes.items(), key=lambda each: each[0] == BATCH) if type(size) is Term
    ]


def history_of(profile: Profile) -> History:
    if History not in profile.shared:
        sandbox = profile.sandbox
        profile.shared[History] = history = History(held=sandbox.held)
        if any(type(part).train is not nn.Module.train for part in sandbox.module.modules()):
            sandbox.load(Setting())
            sandbox.run(lambda _: history.switch_modes(sandbox.module), {})
    return profile.shared[History]  # type: ignore[no-any-return]


def survey_of(
    profile: Profile, mode: Mode, half: Half = "", pinned: tuple[tuple[str, int], ...] = ()
) -> Survey:
    """Raises `Unsupported` if the inputs cannot be stated at all."""
    try:
        import_module("z3")
    except ModuleNotFoundError:
        raise Unsupported("z3-solver is not installed") from None
    if profile.signature.given:
        raise Unsupported("only the given examples are inputs")
    if profile.signature.slots:
        raise Unsupported("the number of placeholders decides an input's size")
    key = (Survey, tuple(profile.signature.leaves), mode, half, pinned)
    if key not in profile.shared:
        profile.shared[key] = _explored(profile, mode, half, dict(pinned))
    return profile.shared[key]  # type: ignore[no-any-return]


@rarely_collecting()
def _explored(profile: Profile, mode: Mode, half: Half, pinned: Sizes) -> Survey:
    sandbox, signature, history = profile.sandbox, profile.signature, history_of(profile)
    cast = torch.bfloat16 if half == "bfloat16" else None
    # The tracer casts the weights as it meets them, which spares a copy of them all.
    sandbox.load(Setting(mode=mode, half="" if cast else half))
    example = sandbox.prepare(signature.example)
    example = {name: x.to(cast) if cast and x.is_floating_point() else x for name, x in example.items()}
    leaves = {name: replace(leaf, example=example[name].cpu()) for name, leaf in signature.leaves.items()}
    inputs = Inputs(replace(signature, leaves=leaves), pinned)
    fixed = {leaf.name: example[leaf.name] for leaf, _ in signature.of_kind(Constant)}

    def run(traced: Callable[..., Region]) -> Region:
        try:
            return sandbox.run(lambda values: traced(sandbox.call, values), fixed)
        except TimedOut:
            return Region(
                Path(sandbox.device, stop=Stop("it takes longer than the timeout", Place("its forward")))
            )

    forward = Forward(run, sandbox.module, profile.adapters, sandbox.device, cast)
    return Survey(mode, half, inputs, explore(forward, inputs.nodes, history, inputs.facts))


# From a solver's example to a real call


def sizes_at(
    inputs: Inputs, example: solver.Example, run: Callable[[Expr], Expr] = lambda each: each
) -> Sizes:
    return {axis: example[run(size)] for axis, size in inputs.sizes.items()}


def structure_at(
    inputs: Inputs, example: solver.Example, run: Callable[[Expr], Expr] = lambda each: each
) -> Tensors:
    """The masks, lengths and segments that the solver chose."""
    signature, sizes, found = inputs.signature, sizes_at(inputs, example, run), {}

    def entry(node: Node, at: Index) -> Any:
        value = next(value for when, value in node.values(at) if example[run(when)])
        return example[run(value)] if type(value) is Term else value

    for leaf, _ in (*signature.of_kind(Padding), *signature.of_kind(Segments)):
        shape, node = leaf.shape(sizes), inputs.nodes[leaf.name]
        entries = [entry(node, at) for at in product(*map(range, shape))]
        found[leaf.name] = torch.tensor(entries, dtype=torch.float64).to(leaf.example.dtype).view(shape)
    return found


def fits_in_memory(profile: Profile, survey: Survey, sizes: Sizes) -> bool:
    """A region may build larger tensors than the short forwards that were measured, such as a dense mask."""
    resizer, numbers = profile.resizer, {terms.size(axis): size for axis, size in sizes.items()}
    needs = [resizer.footprint(axis).bytes(size, sizes.get(BATCH, 1)) for axis, size in sizes.items()]
    for region in survey.regions:
        if terms.both(*[terms.substitute(each, numbers.get) for each in region.path.guards]) is False:
            continue
        if region.path.stop:
            needs.append(LIVE_TENSORS * PAIR_BYTES * max(sizes.values()) ** 2)
        for shape, dtype in {form for call in region.calls for form in call.results}:
            count = terms.substitute(prod(shape), numbers.get)
            needs.append(LIVE_TENSORS * dtype.itemsize * count if type(count) is int else 0)
    return max(needs, default=0) <= bytes_at_hand(profile.sandbox.device)


def described(sizes: Sizes) -> str:
    return ", ".join(f"{axis} {size:,}" for axis, size in sizes.items())


def visits(
    profile: Profile, survey: Survey, regions: Sequence[Region]
) -> Iterator[tuple[Region, solver.Example, Sizes]]:
    for region in regions:
        if example := survey.point(region, profile.sizes):
            yield region, example, sizes_at(survey.inputs, example)
