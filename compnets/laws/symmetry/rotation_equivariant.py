"""Rotating the inputs rotates the outputs."""

from functools import partial

import torch
from torch import Tensor

from compnets._support.errors import CompnetsError
from compnets.engine.law import (
    Case,
    Clause,
    Equation,
    Hints,
    Law,
    Model,
    Modes,
    Profile,
    Scope,
    Tolerance,
    checked_name,
)
from compnets.laws.symmetry.actions import FLOAT32_FLOOR, Element, commuting, generator_of, keeping_norms
from compnets.subjects.axes import XYZ, Axes
from compnets.subjects.display import show_tensor


class RotationEquivariant(Law):
    """Rotating every `xyz` axis of the inputs rotates those of the outputs, and changes no other output.

    >>> import compnets, torch
    >>> subject = compnets.Subject(
    ...     lambda pos: pos * pos.norm(dim=-1, keepdim=True),
    ...     example=torch.randn(5, 3),
    ...     axes={"pos": "node xyz", "return": "node xyz"},
    ... )
    >>> compnets.check(subject, [compnets.RotationEquivariant(reflections=True)], effort=0.1).outcome
    'passed'
    """

    name = "rotation-equivariant"

    def __init__(self, reflections: bool = False, axis: str = XYZ, *, modes: Modes = None) -> None:
        super().__init__(modes=modes)
        self._reflections, self._axis = bool(reflections), checked_name("axis", axis)

    def _hints(self) -> Hints:
        return Hints(space=self._axis)

    def _clauses(self, profile: Profile) -> list[Clause]:
        profile.require_axis(self._axis)
        leaves = [leaf for leaf in profile.signature.leaves.values() if self._axis in leaf.axes]
        if profile.sizes[self._axis][0] < 2 or not all(leaf.example.is_floating_point() for leaf in leaves):
            raise CompnetsError(f"{self._axis} must hold two or more real coordinates, to be rotated")
        clause = Equation(
            self.name,
            f"f(R x) = R f(x), where R turns each {self._axis} axis",
            lambda model, case: commuting(model, case, self._elements(model, case)),
            inner=lambda model, case: keeping_norms(model, case, self._elements(model, case)),
            scope=Scope(generic=True, modes=self._modes),
            tolerance=Tolerance(floor=FLOAT32_FLOOR),
        )
        return [clause]

    def _elements(self, model: Model, case: Case) -> list[Element]:
        size = model.signature.sizes(case.x)[self._axis]
        turn = torch.randn(size, size, generator=generator_of(case), dtype=torch.float64)
        matrices = {"the rotation": torch.linalg.matrix_exp(turn - turn.T)}
        if self._reflections:
            matrices["the reflection"] = matrices["the rotation"] * torch.tensor([-1.0] + [1.0] * (size - 1))
        elements = []
        for kind, matrix in matrices.items():
            act = partial(self._turned, matrix)
            moved = {name: act(value, model.signature.axes[name]) for name, value in case.x.items()}
            elements.append(Element(f"{kind} {show_tensor(matrix)}", moved, act))
        return elements

    def _turned(self, matrix: Tensor, value: Tensor, axes: Axes) -> Tensor:
        for dim in axes.dims(self._axis):
            exact = value.movedim(dim, -1).cpu().double() @ matrix.T
            value = exact.movedim(-1, dim).to(value).contiguous()
        return value
