"""The Hodge decomposition as a layer, in torch alone.

Each part is a weighted least-squares fit of the flow: by the rises of a potential, by those of a potential
that is zero on the boundary, or by rounds of triangles. Conjugate gradients find the fit with gathers and
sums along the edges, so no matrix is factored and each row of a batch can have its own edges. The solve is
linear and symmetric, so the backward pass is the same solve, and no iteration is stored.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from compnets import algebra  # Hodge loads SciPy's sparse solvers, which few models need
from compnets._support.errors import CompnetsError, unknown
from compnets.models.masks import blanked, real_positions

# A part that is not fitted is what is left of one part when another is taken away.
_RESTS = {"cycle": ("flow", "gradient"), "harmonic": ("cycle", "curl"), "boundary": ("gradient", "interior")}
_ACCURACY = {torch.float64: 1e-13, torch.float32: 1e-6}  # of the residual, beside the flow
_ITERATIONS_AN_UNKNOWN, _SPARE_ITERATIONS = 10, 100  # without rounding, one for each unknown would do


class HodgeSplit(nn.Module):
    """Maps [B, edges, features] flows on a graph to one `part` of them. `split` gives all the parts.

    `graph`, `weights`, `triangles` and `boundary` are as for `compnets.algebra.Hodge`, and so are the parts.
    The edges are in the order of `edges`. It has no parameters, and it runs on the device of its buffers.

    >>> layer = HodgeSplit([(0, 1), (1, 2), (2, 0)], "cycle")
    >>> flow = torch.tensor([3.0, 0, 0]).expand(2, 3)[..., None]
    >>> layer(flow, mask=torch.tensor([[1, 1, 1], [1, 1, 0]]))[..., 0].round().abs().tolist()
    [[1.0, 1.0, 1.0], [0.0, 0.0, 0.0]]
    """

    weights: Tensor  # [edges]

    def __init__(
        self,
        graph: Any,
        part: str = "cycle",
        *,
        weights: Any = None,
        triangles: Iterable[Sequence[Hashable]] | Literal["all"] | None = None,
        boundary: Iterable[Hashable] | None = None,
    ) -> None:
        super().__init__()
        hodge = algebra.Hodge(graph, weights=weights, triangles=triangles, boundary=boundary)
        self.edges, self.part = hodge.edges, part
        self.register_buffer("weights", torch.tensor(hodge._graph.weights, dtype=torch.get_default_dtype()))
        self.fits = nn.ModuleDict(
            {name: _Fit(fit.operator, name == "curl") for name, fit in hodge._fits.items()}
        )
        self.parts = [*self.fits, *(name for name, (_, taken) in _RESTS.items() if taken in self.fits)]
        if part not in self.parts:
            raise CompnetsError(f"{unknown('part', part, self.parts)} Others need triangles= or boundary=.")

    def forward(self, flow: Tensor, mask: Tensor | None = None) -> Tensor:
        """`mask` [B, edges] is False for an edge that a row's graph lacks. Every part is zero there."""
        return self._split(flow, mask, [self.part])[self.part]

    def split(self, flow: Tensor, mask: Tensor | None = None) -> dict[str, Tensor]:
        return self._split(flow, mask, self.parts)

    def _split(self, flow: Tensor, mask: Tensor | None, names: Sequence[str]) -> dict[str, Tensor]:
        if flow.ndim != 3 or flow.shape[1] != len(self.edges) or not flow.is_floating_point():
            raise CompnetsError(
                f"a flow is [batch, {len(self.edges):,} edges, features] of floats, "
                f"not {list(flow.shape)} of {flow.dtype}"
            )
        present = real_positions(flow, mask)
        exact = torch.float64 if flow.device.type in ("cpu", "cuda") else torch.float32
        weights = self.weights.to(exact)[:, None]
        found = {"flow": blanked(flow, present).to(exact)}

        def part(name: str) -> Tensor:
            if name in self.fits and name not in found:
                found[name] = self.fits[name](found["flow"], weights, present)
            elif name not in found:
                whole, taken = _RESTS[name]
                found[name] = part(whole) - part(taken)
            return found[name]

        return {name: part(name).to(flow.dtype) for name in names}


class _Fit(nn.Module):
    """Projects flows onto the columns of a sparse [edges, unknowns] matrix of signs.

    With `rounds`, a column goes round a triangle. It is divided by the weights, which makes it orthogonal to
    every gradient, and it counts only where all three of its edges are present.
    """

    rows: Tensor
    columns: Tensor
    signs: Tensor

    def __init__(self, operator: Any, rounds: bool) -> None:
        super().__init__()
        entries = operator.tocoo()
        entries.eliminate_zeros()  # a loop has no rise
        self._unknowns, self._rounds = int(operator.shape[1]), rounds
        self.register_buffer("rows", torch.tensor(entries.row).long(), persistent=False)
        self.register_buffer("columns", torch.tensor(entries.col).long(), persistent=False)
        self.register_buffer("signs", torch.tensor(entries.data).sign().long(), persistent=False)

    def forward(self, flow: Tensor, weights: Tensor, present: Tensor) -> Tensor:
        """[B, edges, features] flows, with [edges, 1] weights and [B, edges] booleans."""
        kept = present.index_select(1, self.rows)[..., None]  # [B, entries, 1]
        values = self.signs[:, None].to(flow.dtype) * kept
        if self._rounds:
            whole = _summed(self.columns, (~kept).to(flow.dtype), self._unknowns) == 0
            values = values * whole.index_select(1, self.columns) / weights[self.rows]
        fitted: Tensor = _SelfAdjoint.apply(weights * flow, partial(self._solved, values, weights))
        return fitted

    def _solved(self, values: Tensor, weights: Tensor, weighted: Tensor) -> Tensor:
        """A (A' W A)^+ A' applied to `weighted`, where A holds `values`. Each row and feature stops alone."""

        def to_edges(x: Tensor) -> Tensor:
            return _summed(self.rows, values * x.index_select(1, self.columns), weighted.shape[1])

        def to_unknowns(y: Tensor, values: Tensor = values) -> Tensor:
            return _summed(self.columns, values * y.index_select(1, self.rows), self._unknowns)

        # At unit size no square overflows. NaN or infinity gives a size that spoils its own column alone.
        size = weighted.abs().amax(1, keepdim=True)
        weighted = weighted / torch.where(size > 0, size, 1)
        enough = _ACCURACY[weighted.dtype] ** 2 * (weighted.square() / weights).sum(1, keepdim=True)
        diagonal = to_unknowns(weights.expand(weighted.shape[0], -1, -1), values.square())
        jacobi = torch.where(diagonal > 0, 1 / diagonal, 0)
        residual = to_unknowns(weighted)
        solution, direction = torch.zeros_like(residual), jacobi * residual
        error = (residual * direction).sum(1, keepdim=True)
        for _ in range(_ITERATIONS_AN_UNKNOWN * self._unknowns + _SPARE_ITERATIONS):
            if not (active := error > enough).any():
                return to_edges(solution) * size
            image = to_unknowns(weights * to_edges(direction))
            step = torch.where(active, error / (direction * image).sum(1, keepdim=True), 0)
            solution, residual = solution + step * direction, residual - step * image
            error, before = (jacobi * residual.square()).sum(1, keepdim=True), error
            direction = jacobi * residual + torch.where(active, error / before, 0) * direction
        raise CompnetsError("the split did not converge, as when the edges' weights differ too widely")


def _summed(index: Tensor, entries: Tensor, count: int) -> Tensor:
    """[B, count, C] sums of [B, entries, C]."""
    return entries.new_zeros(entries.shape[0], count, entries.shape[2]).index_add(1, index, entries)


class _SelfAdjoint(torch.autograd.Function):
    """A symmetric linear map, whose backward pass is itself."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, linear: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.linear = linear
        return linear(values)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Any, None]:
        return _SelfAdjoint.apply(gradients[0], ctx.linear), None
