"""Reordering the nodes reorders the outputs."""

import torch
from torch import Tensor

from compnets._support.errors import CompnetsError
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
    checked_name,
    variant,
)
from compnets.laws.real_positions import at_real_positions
from compnets.laws.symmetry.actions import Element, commuting, generator_of
from compnets.subjects.axes import NODE, Axes
from compnets.subjects.display import show_tensor
from compnets.subjects.structure import Segments


class PermutationEquivariant(Law):
    """Reordering an axis, and what indexes it, reorders the outputs that have it and changes no other.

    Nodes stay within their graphs, so a batch vector stays sorted. Padding stays where it is, and outputs
    there are not compared.

    >>> import compnets, torch
    >>> def neighbours(x, edge_index):
    ...     return torch.zeros_like(x).index_add(0, edge_index[1], x[edge_index[0]])
    >>> subject = compnets.Subject(
    ...     neighbours,
    ...     example=(torch.randn(4, 3), torch.tensor([[0, 1, 2], [1, 2, 3]])),
    ...     axes={"x": "node _", "edge_index": "_ edge -> node"},
    ... )
    >>> compnets.check(subject, [compnets.PermutationEquivariant()], effort=0.1).outcome
    'passed'
    """

    name = "permutation-equivariant"

    def __init__(self, axis: str = NODE, *, modes: Modes = None) -> None:
        super().__init__(modes=modes)
        self._axis = checked_name("axis", axis)

    def _clauses(self, profile: Profile) -> list[Clause]:
        axis = self._axis
        profile.require_axis(axis)
        if axis in profile.signature.group_axes:
            raise CompnetsError(f"{axis} cannot be reordered, since its batch vector must stay sorted")
        if strided := [name for name, axes in profile.outputs.items() if axis in axes.strided]:
            raise CompnetsError(
                f"{strided[0]} grows with {axis} but not one for one, so no order of it is implied. "
                "Name only the other outputs in axes"
            )
        equation = f"f(x reordered along {axis}) = f(x) reordered along {axis}"
        return [
            Equation(
                self.name,
                equation,
                self._sides,
                scope=Scope(axis=axis, least_length=2, generic=True, modes=self._modes),
            )
        ]

    def _sides(self, model: Model, case: Case) -> tuple[Tensors, Tensors]:
        signature, order = model.signature, self._order(model, case)

        def reordered(y: Tensor, axes: Axes) -> Tensor:
            if axes.indexes == self._axis:
                y = order.argsort().to(y.device)[y.long()].to(y.dtype)
            return axes.select(y, self._axis, order)

        moved = signature.take(case.x, self._axis, order)
        element = Element(f"{self._axis} in the order {show_tensor(order)}", moved, reordered)
        left, right = commuting(model, case, [element])
        layouts = variant(model.outputs, 0)
        return at_real_positions(signature, layouts, case.x, left), at_real_positions(
            signature, layouts, case.x, right
        )

    def _order(self, model: Model, case: Case) -> Tensor:
        size = model.signature.sizes(case.x)[self._axis]
        vectors = [
            leaf.name for leaf, _ in model.signature.of_kind(Segments) if leaf.axes.names == (self._axis,)
        ]
        graphs = case.x[vectors[0]].cpu() if vectors else torch.zeros(size)
        real = model.signature.real_positions(case.x).get(self._axis)
        if real is not None:  # one order serves all rows, so it mixes only positions that are padded alike
            borders = real.cpu().diff(prepend=real[:, :1].cpu()).any(0)
            graphs = graphs + borders.cumsum(0)
        keys = torch.rand(size, generator=generator_of(case), dtype=torch.float64)
        for within in (keys, 1 - keys):  # if chance leaves the order as it is, its reverse does not
            order = (graphs + within).argsort()
            if not torch.equal(order, torch.arange(size)):
                return order
        raise Inapplicable("each graph has one node")
