"""What the laws of symmetry share: f(g x) against g f(x), for a few group elements g."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from compnets.engine.law import (
    Case,
    Model,
    Tensors,
    variant,
)
from compnets.subjects.axes import Axes

FLOAT32_FLOOR = 2e-5  # a rotation or a basis that was written in float32 is no truer than this


@dataclass(frozen=True)
class Element:
    text: str  # for a counterexample
    moved: Tensors  # g x
    act: Callable[[Tensor, Axes], Tensor]  # on one output


def commuting(model: Model, case: Case, elements: Sequence[Element]) -> tuple[Tensors, Tensors]:
    outputs = model(case.x)
    left: Tensors = {}
    right: Tensors = {}
    for index, element in enumerate(elements):
        model.elements[str(index)] = element.text
        left |= variant(model(element.moved), index)
        right |= variant({name: element.act(y, model.outputs[name]) for name, y in outputs.items()}, index)
    return left, right


def keeping_norms(model: Model, case: Case, elements: Sequence[Element]) -> tuple[Tensors, Tensors]:
    """For a value inside the model, on which the action is unknown. Any orthogonal one keeps its norm."""

    def norms(values: Tensors) -> Tensors:
        return {name: torch.linalg.vector_norm(y) for name, y in values.items()}

    unmoved = norms(model(case.x))
    left: Tensors = {}
    right: Tensors = {}
    for index, element in enumerate(elements):
        left |= variant(norms(model(element.moved)), index)
        right |= variant(unmoved, index)
    return left, right


def generator_of(case: Case) -> torch.Generator:
    """The same element in every precision, and in a replay."""
    return torch.Generator().manual_seed(case.seed)
