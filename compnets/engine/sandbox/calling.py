"""Calling a model with leaves by name, through its subject's adapters, and getting leaves back."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask

from compnets._support.errors import CompnetsError
from compnets.engine.sandbox.flex.arguments import MaskInExample
from compnets.engine.sandbox.flex.attention import Flex
from compnets.subjects.axes import RETURN
from compnets.subjects.domains import Leaf
from compnets.subjects.examples import read_examples
from compnets.subjects.inputs import INPUT
from compnets.subjects.leaves import Tensors, read_call, tensors_in
from compnets.subjects.modules import forward_of
from compnets.subjects.structure import Padding
from compnets.subjects.subject import Subject

LAZY_LENGTH = 16  # times the shortest: an input on which lazy layers can learn their sizes


class Misfit(Exception):
    """A law has made inputs that do not go together, so the model is not called."""


@dataclass(frozen=True)
class MaskArgument:
    """A mask, or lengths, that the model takes and that its example lacks."""

    leaf: Leaf
    padding: Padding
    required: bool = False  # so even an input without padding comes with one
    adapter: Callable[[Any, Tensor, Tensor], Any] | None = None  # without one, it is a keyword argument

    def without_padding(self, x: Tensor) -> Tensor:
        """For a [batch, time, ...] input. Written so that a proof can follow it at any size."""
        rows, length, dtype = x.shape[0], x.shape[1], self.leaf.example.dtype
        if self.leaf.example.ndim == 1:
            return torch.full((rows,), length, dtype=dtype)
        return torch.full((rows, length), self.padding.real, dtype=dtype, device=x.device)


class Caller:
    def __init__(self, subject: Subject, module: nn.Module, seed: int) -> None:
        self._subject = subject
        self.function = subject.call or forward_of(module)  # whose parameters name the inputs
        self.form, self.examples = read_call(torch.zeros(()), [INPUT])[0], list[Tensors]()
        self.device = torch.device("cpu")
        self.flex, self.block_masks = Flex(), dict[str, MaskInExample]()
        if subject.example is not None:
            self.form, given = read_examples(subject.example, self.function, int(bool(subject.call)), seed)
            self.device = next(iter(given[0].values())).device
            self.examples = [{name: x.detach().cpu() for name, x in each.items()} for each in given]
            masks = {name: each for name, each in self.form.sealed.items() if isinstance(each, BlockMask)}
            self.block_masks = {name: MaskInExample(each, given[0]) for name, each in masks.items()}
        self.dtypes = {name: x.dtype for each in self.examples[:1] for name, x in each.items()}
        real = (dtype for dtype in self.dtypes.values() if dtype.is_floating_point)
        self.dtype = next(real, torch.get_default_dtype())
        # The profile sets these, once it has seen the model run.
        self.mask: MaskArgument | None = None
        self.selected: Collection[str] | None = None  # the outputs to compare
        self.state: tuple[str, ...] = ()  # parts of the output that the forward takes back as its cache
        self.stay_on_cpu: Collection[str] = ()
        # Each raises `Misfit`, or gives the inputs as the model is to get them.
        self.ties: list[Callable[[Mapping[str, Any]], Mapping[str, Any]]] = []

    def returned(self, module: Any, values: Tensors) -> Any:
        """What the model, or a stand-in for it, returns."""
        given: Mapping[str, Any] = values
        for tie in self.ties:
            given = tie(given)
        masks: dict[str, Any] = {name: each.for_call(values) for name, each in self.block_masks.items()}
        args, kwargs = self.form.arguments({**given, **masks})
        if self.mask and (self.mask.leaf.name in values or self.mask.required):
            name = self.mask.leaf.name
            kwargs[name] = values[name] if name in values else self.mask.without_padding(values[INPUT])
            if self.mask.adapter:
                return self.adapted(self.mask.adapter(module, values[INPUT], kwargs[name]))
        call = self._subject.call
        return self.adapted(call(module, *args, **kwargs) if call else module(*args, **kwargs))

    def adapted(self, returned: Any) -> Any:
        return self._subject.output(returned) if self._subject.output else returned

    def outputs(self, returned: Any) -> Tensors:
        found = tensors_in(returned, RETURN)
        if self.state:
            found = {name: y for name, y in found.items() if not f"{name}.".startswith(self.state)}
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
