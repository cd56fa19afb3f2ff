"""Writing chosen tokens or sizes into a drawn case."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from compnets.subjects.axes import BATCH
from compnets.subjects.domains import Leaf, Real, Tokens
from compnets.subjects.leaves import Tensors
from compnets.subjects.signature import Signature

Run = tuple[int, ...]
GAP = -1  # in a run: the drawn token stays


@dataclass(frozen=True)
class Planting:
    runs: tuple[Run, ...] = ()  # one a row
    start: int = 0
    in_other: bool = False
    spread: int = 1  # from one planted row to the next
    alike: bool = (
        False  # `x` is one token or vector throughout, so its largest activation is far below `other`'s
    )
    gain: float = 1.0  # of all features
    level: float | None = None  # of the first row's features at `start`
    given: Mapping[str, Tensor] = field(default_factory=dict)  # masks and segments that a solver chose

    def into(self, signature: Signature, x: Tensors, other: Tensors) -> tuple[Tensors, Tensors]:
        x, other = ({name: value.clone() for name, value in each.items()} for each in (x, other))
        for leaf, tokens in signature.of_kind(Tokens):
            if self.alike and x[leaf.name].numel():
                x[leaf.name].fill_(x[leaf.name].max())
            rows = _by_row(leaf, (other if self.in_other else x)[leaf.name])
            for row, run in zip(rows[:: self.spread], self.runs, strict=False):
                for place, token in zip(range(self.start, len(row)), run, strict=False):
                    if tokens.first <= token < tokens.size:
                        row[place] = token
        for leaf, real in signature.of_kind(Real):
            if self.alike:
                rows = _by_row(leaf, x[leaf.name])
                rows.copy_(rows[:, :1].clone())
            if real.within is None:
                x[leaf.name] *= self.gain
                other[leaf.name] *= self.gain
                if self.level is not None:
                    _by_row(leaf, x[leaf.name])[:1, self.start : self.start + 1] = self.level
        return x | dict(self.given), other | dict(self.given)


def _by_row(leaf: Leaf, value: Tensor) -> Tensor:
    """A view whose first two dimensions are rows and positions."""
    rows, along = leaf.axes.dims(BATCH), leaf.axes.dims(leaf.along) if leaf.along in leaf.axes.named else []
    view = value.movedim((*rows[:1], *along[:1]), tuple(range(len(rows[:1] + along[:1]))))
    view = view if rows else view[None]
    return view if along else view[:, None]
