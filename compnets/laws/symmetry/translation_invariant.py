"""Shifting all positions changes no output."""

from functools import partial

import torch
from torch import Tensor

from compnets._support.errors import CompnetsError, unknown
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
    checked_name,
)
from compnets.engine.sandbox.sandbox import ModelRaised
from compnets.laws.symmetry.actions import FLOAT32_FLOOR, Element, commuting, generator_of
from compnets.subjects.axes import UNNAMED, XYZ
from compnets.subjects.display import show_tensor

LONGEST_STEP = 8  # of whole positions; a long one would leave the model's table


class TranslationInvariant(Law):
    """Adding one shift to all the positions in the argument `positions` changes no output.

    They may be coordinates, times, or position ids.

    >>> import compnets, torch
    >>> subject = compnets.Subject(
    ...     lambda pos: pos - pos.mean(0), example=torch.randn(5, 3), axes={"pos": "node xyz"}
    ... )
    >>> compnets.check(subject, [compnets.TranslationInvariant("pos")], effort=0.1).outcome
    'passed'
    """

    name = "translation-invariant"

    def __init__(self, positions: str, *, modes: Modes = None) -> None:
        super().__init__(modes=modes)
        self._positions = checked_name("positions", positions)

    def _clauses(self, profile: Profile) -> list[Clause]:
        leaves = profile.signature.leaves
        if self._positions not in leaves:
            raise unknown("input", self._positions, leaves)
        if leaves[self._positions].example.dtype == torch.bool or leaves[self._positions].axes.indexes:
            raise CompnetsError(f"{self._positions} holds no positions that could be shifted")
        equation = f"f(x with {self._positions} + t) = f(x)"
        return [
            Equation(
                self.name,
                equation,
                partial(self._sides, profile),
                inner=partial(self._inner, profile),
                scope=Scope(generic=True, modes=self._modes),
                tolerance=Tolerance(
                    floor=FLOAT32_FLOOR,
                    rounds_steadily=not leaves[self._positions].example.is_floating_point(),
                ),
            )
        ]

    def _sides(self, profile: Profile, model: Model, case: Case) -> tuple[Tensors, Tensors]:
        positions, shift = case.x[self._positions], self._shift(model, case)
        moved = case.x | {self._positions: positions + shift}
        element = Element(f"the shift {show_tensor(shift.flatten())}", moved, lambda y, axes: y)
        try:
            return commuting(model, case, [element])
        except ModelRaised as error:
            if positions.is_floating_point():
                raise
            model(case.x)  # so that a crash that the shift did not cause is reported
            profile.leave_out(f"shifts that take {self._positions} past what the model accepts")
            raise Inapplicable("the shifted positions are past the model's table") from error

    def _inner(self, profile: Profile, model: Model, case: Case) -> tuple[Tensors, Tensors]:
        """A value inside the model may also be the positions themselves."""
        left, right = self._sides(profile, model, case)
        shift = self._shift(model, case).flatten()
        for name, y in right.items():
            if y.shape[-1:] == shift.shape and (left[name] - y - shift).norm() < (left[name] - y).norm() / 2:
                right[name] = y + shift
        return left, right

    def _shift(self, model: Model, case: Case) -> Tensor:
        value, axes = case.x[self._positions], model.signature.axes[self._positions]
        if not value.is_floating_point():
            return torch.randint(1, LONGEST_STEP, (), generator=generator_of(case)).to(value)
        coordinates = axes.dims(XYZ)[-1:] or axes.dims(UNNAMED)[-1:]
        shape = [size if dim in coordinates else 1 for dim, size in enumerate(value.shape)]
        # As large as the example's own spread, so that it costs no more digits than the positions have.
        spread = float(model.signature.example[self._positions].double().std().nan_to_num()) or 1.0
        return (spread * torch.randn(shape, generator=generator_of(case), dtype=torch.float32)).to(value)
