"""What a trial costs, estimated from counts and never from a clock, so that a seed fixes the search."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from compnets.engine.sandbox.dispatch import operator_name, results_of
from compnets.engine.sandbox.index_guard import IndexGuard

# Seconds that a trial of two forwards spends on each thing, roughly, on one core.
PER_TRIAL = 1e-3
PER_PARAMETER_TENSOR = 8e-5  # moving it, and putting it back
PER_WEIGHT = 4e-9
PER_OPERATION = 2e-5
PER_ELEMENT = 4e-9  # that an operator writes
PER_PRODUCT = 6e-11  # of two numbers, in a matrix product or a convolution
PER_POSITION = 2e-7  # drawing and comparing it
PER_PAIR = 1e-8  # of positions; fused attention hides them from the count

_MATRIX_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm"}


class Census(IndexGuard):
    """Counts a forward's work, and collects the size of every dimension that it computes with."""

    def __init__(self) -> None:
        super().__init__()
        self.operations = 0
        self.seconds = 0.0  # of arithmetic, without the cost of calling the operators
        self.sizes: set[int] = set()
        self.bytes: list[int] = []  # of each result that is no view
        self.added: Counter[str] = Counter()  # elements that padding and joining add, by operator

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        self.operations += 1
        for index, tensor in enumerate(results_of(result)):
            self.sizes.update(tensor.shape)
            if operator_name(func) == "cat" or "pad" in operator_name(func):
                self.added[operator_name(func)] += tensor.numel() - tree_leaves(args)[0].numel()
            if not func.is_view:
                self.bytes.append(tensor.numel() * tensor.element_size())
                products = 0 if index else _products_an_element(operator_name(func), args, tensor)
                self.seconds += tensor.numel() * (PER_ELEMENT + PER_PRODUCT * products)
        return result


@dataclass(frozen=True)
class Cost:
    fixed: float
    per_step: float  # a Python loop over positions costs the same for any batch
    per_position: float
    per_pair: float

    def seconds(self, batch: int, length: int) -> float:
        per_row = length * (self.per_position + length * self.per_pair)
        return self.fixed + length * self.per_step + batch * per_row


def fit_cost(module: nn.Module, batch: int, short: tuple[int, Census], long: tuple[int, Census]) -> Cost:
    """From the census of two forwards, each beside its length."""
    (few_positions, few), (many_positions, many) = short, long
    span = max(many_positions - few_positions, 1)
    operations_a_step = max(many.operations - few.operations, 0) / span
    other_operations = max(few.operations - few_positions * operations_a_step, 0)
    short_position = few.seconds / (batch * few_positions)
    long_position = many.seconds / (batch * many_positions)
    weights = sum(PER_PARAMETER_TENSOR + PER_WEIGHT * each.numel() for each in module.parameters())
    return Cost(
        fixed=PER_TRIAL + weights + PER_OPERATION * other_operations,
        per_step=PER_OPERATION * operations_a_step,
        per_position=PER_POSITION + short_position,
        # Beyond a few thousand positions nobody attends to all pairs.
        per_pair=PER_PAIR * min(1, 2048 / few_positions) ** 2 + max(long_position - short_position, 0) / span,
    )


def _products_an_element(name: str, args: tuple[Any, ...], result: Tensor) -> float:
    if name in _MATRIX_PRODUCTS:
        return int(args[-1].shape[-2]) if isinstance(args[-1], Tensor) else 0
    if name == "convolution":
        return int(args[1].shape[1:].numel())
    if name == "embedding" or not result.ndim:
        return 0
    # A fused layer, such as an LSTM, uses each of its matrices once a position.
    matrices = sum(each.numel() for each in args if isinstance(each, nn.Parameter) and each.ndim > 1)
    return matrices / max(result.shape[-1], 1)
