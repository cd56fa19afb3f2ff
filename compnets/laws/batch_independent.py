"""A row's output does not depend on the rest of its batch."""

import torch
from torch import Tensor

from compnets.engine.clause import Clause, Example, Model
from compnets.engine.equation import EquationLaw
from compnets.engine.survey import Survey


class BatchIndependent(EquationLaw):
    """In eval mode, a batch gives the outputs that its even and its odd rows give apart.

    Halving again and again ends at single rows, so this holds for every batch only if each row's output
    is what it would be alone. One split tests all rows at once.
    """

    name = "batch-independent"

    def _clauses(self, survey: Survey) -> list[Clause]:
        equation = "f(x)[0::2] = f(x[0::2]) and f(x)[1::2] = f(x[1::2])"
        return [
            Clause(self.name, equation, _sides, modes=("eval",), least_batch=2, inner=_sides, pooled=_sides)
        ]


def _sides(model: Model, example: Example) -> tuple[Tensor, Tensor]:
    whole = model(example.x)
    even, odd = model(example.x[0::2].contiguous()), model(example.x[1::2].contiguous())
    for rows, apart in ((whole[0::2], even), (whole[1::2], odd)):
        if rows.shape != apart.shape:
            return rows, apart
    joined = torch.empty_like(whole)
    joined[0::2], joined[1::2] = even, odd
    return whole, joined
