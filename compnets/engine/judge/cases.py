"""One case in which an equation is tried, and the model as an equation sees it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol, TypeVar

from compnets.engine.sandbox.sandbox import Half, Mode
from compnets.engine.sandbox.weights import Weights
from compnets.subjects.axes import Axes
from compnets.subjects.leaves import Tensors
from compnets.subjects.signature import Signature

Value = TypeVar("Value")
Via = Callable[[Tensors], Tensors]  # runs in the place of the forward
VARIANT = "#"  # in "return#2": the same output, in the second of several comparisons


@dataclass(frozen=True)
class Case:
    """An input `x`, an `other` of the same structure, and a `cut` inside the law's axis."""

    x: Tensors
    other: Tensors
    cut: int = 1
    seed: int = 0


@dataclass(frozen=True)
class Trial:
    case: Case
    mode: Mode
    weights: Weights
    warm_up: int = 0  # the length of an earlier call whose traces stay in the model
    half: Half = ""


class Model(Protocol):
    """Each call starts from the same state and seed. To locate a fault, it returns inner values."""

    signature: Signature
    outputs: Mapping[str, Axes]
    elements: dict[str, str]  # a law notes its group element here, under the suffix of the outputs' names

    def __call__(self, values: Tensors, via: Via | None = None) -> Tensors: ...


Sides = Callable[[Model, Case], tuple[Tensors, Tensors]]


def variant(values: Mapping[str, Value], suffix: object) -> dict[str, Value]:
    return {f"{name}{VARIANT}{suffix}": value for name, value in values.items()}
