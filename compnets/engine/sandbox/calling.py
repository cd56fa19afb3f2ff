"""Calling a model with leaves by name, through its subject's adapters, and getting leaves back."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from compnets._support.errors import CompnetsError
from compnets.subjects.axes import RETURN
from compnets.subjects.examples import read_examples
from compnets.subjects.inputs import INPUT, MASK
from compnets.subjects.leaves import Tensors, read_call, tensors_in
from compnets.subjects.modules import forward_of, positional_names
from compnets.subjects.subject import Subject

Masked = Callable[[Any, Tensor, Tensor], Any]

LAZY_LENGTH = 16  # times the shortest: an input on which lazy layers can learn their sizes


class Caller:
    def __init__(self, subject: Subject, module: nn.Module, seed: int) -> None:
        self._subject = subject
        self.examples: list[Tensors] = []
        if subject.inputs:
            self.form, _ = read_call(torch.zeros(()), [INPUT])
        else:
            names = (
                positional_names(subject.call)[1:] if subject.call else positional_names(forward_of(module))
            )
            self.form, self.examples = read_examples(subject.example, names, seed)
        example = self.examples[0] if self.examples else {}
        self.dtypes = {name: value.dtype for name, value in example.items()}
        real = (dtype for dtype in self.dtypes.values() if dtype.is_floating_point)
        self.dtype = next(real, torch.get_default_dtype())
        given = (leaf.device for leaf in tree_leaves(subject.example) if isinstance(leaf, Tensor))
        self.device = next(given, torch.device("cpu"))
        # The profile sets these, once it has seen the model run.
        self.masked: Masked | None = None  # how a shorthand's mask reaches the model
        self.needs_mask = False
        self.selected: Collection[str] | None = None  # the outputs to compare
        self.stay_on_cpu: Collection[str] = ()

    def returned(self, module: Any, values: Tensors) -> Any:
        """What the model, or a stand-in for it, returns."""
        if self.masked and (MASK in values or self.needs_mask):
            x = values[INPUT]
            mask = (
                values[MASK] if MASK in values else torch.ones(x.shape[:2], dtype=torch.bool, device=x.device)
            )
            return self.adapted(self.masked(module, x, mask))
        args, kwargs = self.form.arguments(values)
        call = self._subject.call
        return self.adapted(call(module, *args, **kwargs) if call else module(*args, **kwargs))

    def adapted(self, returned: Any) -> Any:
        return self._subject.output(returned) if self._subject.output else returned

    def outputs(self, returned: Any) -> Tensors:
        found = tensors_in(returned, RETURN)
        if self.selected is not None:
            if len(found) == len(self.selected) == 1:  # a stand-in may wrap its one tensor otherwise
                found = dict(zip(self.selected, found.values(), strict=True))
            found = {name: value for name, value in found.items() if name in self.selected}
        if not found:
            wanted = "no tensor" if self.selected is None else f"none of {', '.join(self.selected)}"
            raise CompnetsError(
                f"the output has the wrong shape: it is {type(returned).__name__}, with {wanted}. "
                "Pick what to check with Subject(..., output=lambda returned: ...)"
            )
        return {name: as_real(value).clone() for name, value in found.items()}

    def first_call(self) -> Tensors:
        inputs = self._subject.inputs
        if inputs is None:
            return self.examples[0]
        return {INPUT: inputs.draw(2, inputs.max_len or inputs.shortest * LAZY_LENGTH, seed=0)[0]}


def as_real(tensor: Tensor) -> Tensor:
    """Dense, with a complex number as two real ones."""
    if tensor.is_nested:
        return tensor.to_padded_tensor(0.0)
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
