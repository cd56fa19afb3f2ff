"""Gradients do not depend on how tensors lie in memory.

A kernel may take its operands to be contiguous, and in a test they always are. In use, `torch.cat` after the
model hands it a slice of a gradient, a transpose hands it a transposed one, and `sum()` an expanded one.
"""

import random
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.nn import functional as F

from compnets._support.tensors import all_finite
from compnets.engine.judge.comparison import HUGE
from compnets.engine.judge.gradient import (
    MASKED_LOGIT,
    differentiating,
    flattened,
    generic_weights,
    owner_at,
    real_inputs,
)
from compnets.engine.law import Case, Inapplicable, Judgement, Model, Profile, Tensors, Trial
from compnets.engine.sandbox.places import module_paths
from compnets.engine.sandbox.sandbox import ModelRaised, Setting
from compnets.laws.training.origins import Gradients, Origins

LAYOUTS = ("sliced", "transposed", "expanded")
IMAGE = 4  # dimensions, from which torch knows memory formats

Layout = Callable[[str, Tensor], Tensor]  # of a tensor, by its name


class Strides:
    def __init__(self, profile: Profile) -> None:
        self._profile, self._sandbox = profile, profile.sandbox

    def incoming(self, model: Model, case: Case) -> tuple[Tensors, Tensors]:
        plain = self._plain(model, case, partial(self._run, _as_it_is, _contiguous(self._of_gradients(case))))
        try:
            return plain, self._other(model, case, partial(self._run, _as_it_is, self._of_gradients(case)))
        except ModelRaised as error:
            raise ModelRaised(f"when the incoming gradient is {layout_of(case)}, {error}") from error

    def inputs(self, model: Model, case: Case) -> tuple[Tensors, Tensors]:
        """A forward may refuse such inputs, as `view` does. That is loud, and so no fault."""
        plain = self._plain(model, case, partial(self._run, _contiguous(self._of_inputs(case)), _as_it_is))
        try:
            return plain, self._other(model, case, partial(self._run, self._of_inputs(case), _as_it_is))
        except ModelRaised as error:
            self._profile.leave_out(f"inputs that are {layout_of(case)}, on which the model raises")
            raise Inapplicable("the model refuses such inputs") from error

    def owner(self, position: tuple[int, ...]) -> str:
        return f"the gradient of {owner_at(position, self._sandbox.trainable)}"

    def explain(self, trial: Trial, judgement: Judgement) -> Judgement:
        """torch's own backward passes mind the strides, so it is the first of anybody else's."""
        sandbox, origins = self._sandbox, Origins(module_paths(self._sandbox.module), _is_given_strides)
        sandbox.load(Setting(trial.weights, trial.mode))
        with suppress(ModelRaised, Inapplicable):
            run = partial(self._run, _as_it_is, self._of_gradients(trial.case), origins=origins)
            sandbox.run(run, sandbox.prepare(trial.case.x), trial.case.seed)
        if not origins.found:
            return judgement
        node, place = origins.found[0]
        return replace(judgement, message=f"{node} may need gradient.contiguous()", place=place)

    def _plain(self, model: Model, case: Case, run: Callable[[Tensors], Tensors]) -> Tensors:
        found = model(case.x, run)
        if not all_finite({name: each.abs() for name, each in found.items()}):
            raise Inapplicable("the clause on finite gradients has judged this")
        return found

    def _other(self, model: Model, case: Case, run: Callable[[Tensors], Tensors]) -> Tensors:
        """What is read from the wrong place may be anything, and NaN is a difference like any other."""
        return model(
            case.x, lambda values: {n: y.nan_to_num(HUGE, HUGE, -HUGE) for n, y in run(values).items()}
        )

    def _of_gradients(self, case: Case) -> Layout:
        return lambda name, tensor: _laid_out(tensor, case, list(range(tensor.ndim)))

    def _of_inputs(self, case: Case) -> Layout:
        """Only the rows of a batch can be made equal without breaking the rules that an input has."""
        leaves, batch = self._profile.signature.leaves, self._profile.batch_axis

        def layout(name: str, tensor: Tensor) -> Tensor:
            leaf = leaves[name]
            return _laid_out(tensor, case, leaf.axes.dims(batch) if leaf.domain.free else [])

        return layout

    def _run(
        self, of_input: Layout, of_gradient: Layout, values: Tensors, origins: Origins | None = None
    ) -> Tensors:
        sandbox = self._sandbox
        with differentiating():
            sources = sandbox.trainable | real_inputs(self._profile.signature, values)
            with origins or nullcontext():
                outputs = sandbox.call({name: of_input(name, x.clone()) for name, x in values.items()})
            outputs = {name: y for name, y in outputs.items() if y.requires_grad}
            if not outputs:
                raise Inapplicable("no output has a gradient")
            if origins:
                origins.watch(*outputs.values())
            incoming = [of_gradient(name, _direction(y)) for name, y in outputs.items()]
            try:
                sandbox.clear_gradients()
                torch.autograd.backward(list(outputs.values()), incoming)
                row = flattened({name: each.grad for name, each in sources.items()}, sources)
                return {
                    name: y.detach().nan_to_num(torch.nan, torch.inf) for name, y in outputs.items()
                } | row
            finally:
                sandbox.clear_gradients()


def layout_of(case: Case) -> str:
    return random.Random(case.seed).choice(LAYOUTS)


def _laid_out(tensor: Tensor, case: Case, repeatable: list[int]) -> Tensor:
    """With the same values, but for an expanded tensor, which repeats its first along some dimensions."""
    rng, layout = random.Random(case.seed + 1), layout_of(case)
    long = [dim for dim, size in enumerate(tensor.shape) if size > 1]
    if not long:
        return tensor
    if layout == "expanded":
        dims = [dim for dim in repeatable if dim in long]
        repeated = dims if rng.random() < 1 / 2 else rng.sample(dims, min(len(dims), 1))
        first = tensor[tuple(slice(1 if dim in repeated else None) for dim in range(tensor.ndim))]
        return first.expand_as(
            tensor
        )  # over the whole storage, so that a kernel which misreads it does not crash
    # A transposed image with a side of 1 is channels-last by one of torch's tests and not by another. Its
    # own batch norm then gives a wrong gradient on the CPU, which is no fault of the model.
    is_ambiguous = tensor.ndim >= IMAGE and 1 in tensor.shape[1:]
    if layout == "transposed" and long[1:] and not is_ambiguous:
        dims = rng.sample(long, 2)
        return tensor.transpose(*dims).contiguous().transpose(*dims)
    if long[1:] and rng.random() < 2 / 3:  # each row lies together, with a gap after it
        return F.pad(tensor, (1, 1) * tensor.ndim)[(slice(1, -1),) * tensor.ndim]
    return torch.stack([torch.zeros_like(tensor), tensor], -1)[..., 1]


def _direction(y: Tensor) -> Tensor:
    return generic_weights(y.numel()).view(y.shape).to(y).masked_fill(y.detach().abs() > MASKED_LOGIT, 0)


def _as_it_is(name: str, tensor: Tensor) -> Tensor:
    return tensor


def _contiguous(layout: Layout) -> Layout:
    return lambda name, tensor: layout(name, tensor).clone(memory_format=torch.contiguous_format)


def _is_given_strides(node: Any, made: Gradients, given: Gradients) -> bool:
    is_strided = any(each is not None and not each.is_contiguous() for each in given)
    return isinstance(node, BackwardCFunction) and is_strided
