"""A model commutes with a group's action that the user supplies."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from compnets._support.errors import CompnetsError
from compnets.engine.judge.comparison import Pair
from compnets.engine.law import (
    Case,
    Clause,
    Equation,
    Inapplicable,
    Law,
    Model,
    Modes,
    Profile,
    Scope,
    Tensors,
    Tolerance,
    Trials,
    variant,
)
from compnets.engine.sandbox.sandbox import Sandbox
from compnets.laws.symmetry.actions import FLOAT32_FLOOR, Element, keeping_norms
from compnets.subjects.display import show_tensor
from compnets.subjects.leaves import read_call

Action = Callable[[Any, Any], Any]

LISTED_AT_ONCE, DRAWN_AT_ONCE = 4, 2  # elements that one case tries
LONGEST_TEXT = 200


class Equivariant(Law):
    """f(on_input(x, g)) = on_output(f(x), g). Without `on_output`, the output must not change at all.

    `x` has the form of the subject's example, and `on_output` gets what the model returns. `elements` lists
    the g to try, for which generators suffice, or is a function that draws one with torch.

    >>> import compnets, torch
    >>> flip = compnets.Equivariant(lambda x, dim: x.flip(dim), lambda y, dim: y.flip(dim), elements=[1])
    >>> subject = compnets.Subject(lambda x: x.cumsum(1), compnets.features(2))
    >>> compnets.check(subject, [flip]).outcome
    'falsified'
    """

    name = "equivariant"

    def __init__(
        self,
        on_input: Action,
        on_output: Action | None = None,
        *,
        elements: Iterable[Any] | Callable[[], Any],
        modes: Modes = None,
    ) -> None:
        super().__init__(modes=modes)
        self._elements = elements if callable(elements) else list(elements)
        if not (callable(on_input) and self._elements):
            raise CompnetsError("Equivariant needs a function on_input(x, g) and at least one element g")
        self._on_input, self._on_output = on_input, on_output

    def _clauses(self, profile: Profile) -> list[Clause]:
        groups: dict[str, Any] = {"drawn": self._elements}
        if not callable(self._elements):
            starts = range(0, len(self._elements), LISTED_AT_ONCE)
            groups = {f"elements from {n}": self._elements[n : n + LISTED_AT_ONCE] for n in starts}
        clauses: list[Clause] = [
            Equation(
                name,
                "f(g x) = g f(x)" if self._on_output else "f(g x) = f(x)",
                partial(self._sides, profile.sandbox, elements),
                inner=partial(self._inner, profile.sandbox, elements),
                scope=Scope(modes=self._modes, effort=1 / (2 * len(groups))),
                tolerance=Tolerance(floor=FLOAT32_FLOOR),
            )
            for name, elements in groups.items()
        ]
        return [*clauses[:-1], replace(clauses[-1], vacuous=partial(self._vacuous, profile, clauses[0]))]

    def _sides(self, sandbox: Sandbox, elements: Any, model: Model, case: Case) -> tuple[Tensors, Tensors]:
        chosen, returned = _chosen(elements), []

        def keeping_what_it_returns(values: Tensors) -> Tensors:
            returned.append(sandbox.caller.returned(sandbox.module, values))
            return sandbox.caller.outputs(returned[0])

        outputs = model(case.x, keeping_what_it_returns)
        # One tensor is given as it is compared, with complex numbers as pairs.
        y = next(iter(outputs.values())) if isinstance(returned[0], Tensor) else returned[0]
        left: Tensors = {}
        right: Tensors = {}
        for index, g in enumerate(chosen):
            model.elements[str(index)] = _text(g)
            left |= variant(model(self._moved(sandbox, case.x, g)), index)
            expected = outputs
            if self._on_output:
                fresh = tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), y)
                expected = sandbox.caller.outputs(self._on_output(fresh, _beside(g, outputs)))
            right |= variant(expected, index)
        return left, right

    def _inner(self, sandbox: Sandbox, elements: Any, model: Model, case: Case) -> tuple[Tensors, Tensors]:
        moves = [self._moved(sandbox, case.x, g) for g in _chosen(elements)]
        for moved in moves:
            for name in filter(lambda name: moved[name].is_floating_point(), moved):
                if Pair(moved[name].norm(), case.x[name].norm()).exceeds(FLOAT32_FLOOR):
                    raise Inapplicable("the action is not orthogonal, so a norm says nothing")
        return keeping_norms(model, case, [Element("", moved, lambda y, axes: y) for moved in moves])

    def _moved(self, sandbox: Sandbox, values: Tensors, g: Any) -> Tensors:
        form = sandbox.caller.form
        x = form.example({name: value.clone() for name, value in values.items()})
        moved = self._on_input(x, _beside(g, values))
        _, leaves = read_call(tuple(moved) if isinstance(moved, list) else moved, form.positional)
        if leaves.keys() != values.keys():
            raise CompnetsError(f"on_input must return the example's form, with {', '.join(values)}")
        # Rounding the moved input again keeps the action's own rounding from looking like a steady fault.
        return sandbox.prepare({name: value.contiguous() for name, value in leaves.items()})

    def _vacuous(self, profile: Profile, clause: Clause) -> str | None:
        sandbox = profile.sandbox
        trials = Trials(profile, clause).varied("eval")
        for trial in islice(trials, LISTED_AT_ONCE):
            x = sandbox.prepare(trial.case.x)
            for g in _chosen(self._elements):
                moved = self._moved(sandbox, x, g)
                if any(
                    not (pair := Pair(x[name], moved[name])).same_shape or pair.exceeds(FLOAT32_FLOOR)
                    for name in x
                ):
                    return None
        return "the action leaves every input as it is, so nothing was tested"


def _chosen(elements: Any) -> list[Any]:
    return [elements() for _ in range(DRAWN_AT_ONCE)] if callable(elements) else list(elements)


def _beside(element: Any, values: Tensors) -> Any:
    """A matrix on the device and in the precision of what it acts on."""
    like = next((value for value in values.values() if value.is_floating_point()), None)
    device = next(iter(values.values())).device

    def moved(tensor: Tensor) -> Tensor:
        return tensor.to(like) if like is not None and tensor.is_floating_point() else tensor.to(device)

    return tree_map_only(Tensor, moved, element)


def _text(element: Any) -> str:
    return (
        show_tensor(element)
        if isinstance(element, torch.Tensor)
        else " ".join(repr(element).split())[:LONGEST_TEXT]
    )
