"""A leak through a mask such as -1e4, which large scores outweigh.

The case is run again with that number made huge. If the leak is then gone, the mask was its cause.
"""

from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map

from compnets._support.errors import CompnetsError
from compnets.engine.judge.cases import Trial
from compnets.engine.judge.clause import Equation
from compnets.engine.judge.judge import UNRESOLVED
from compnets.engine.judge.judgement import Arithmetic
from compnets.engine.judge.sides import compare
from compnets.engine.probe.profile import Profile
from compnets.engine.sandbox.dispatch import Interceptor, operator_name
from compnets.engine.sandbox.sandbox import Inapplicable

HUGE = 1e30


def outweighed(profile: Profile, clause: Equation, trial: Trial, masks: Iterable[float]) -> str:
    """A sentence with the cause and the cure, if one of these masks is the cause."""
    for mask in masks:
        stronger = _Strengthened(mask)

        def watcher(stronger: _Strengthened = stronger) -> ExitStack:
            stack = ExitStack()
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))  # the fused kernel hides its scores
            stack.enter_context(stronger)
            return stack

        with suppress(CompnetsError, Inapplicable):
            again = compare(profile, clause, trial, Arithmetic(wide=True), watcher)
            if again.finite and not again.exceeds(UNRESOLVED) and stronger.largest > -mask / 10:
                return (
                    f"the cause is a mask of {mask:g}, which large scores outweigh. Here they reach "
                    f"{stronger.largest:.2g}, which a trained model may never do. To cure it, mask with "
                    "-inf or torch.finfo(dtype).min"
                )
    return ""


class _Strengthened(Interceptor):
    def __init__(self, mask: float) -> None:
        super().__init__()
        self._mask, self.largest = mask, 0.0  # of the scores that a softmax is given

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "softmax" in operator_name(func) and args[0].numel():
            sizes = args[0].abs()
            self.largest = max(self.largest, float(sizes.where(sizes < HUGE / 2, 0).max()))
        if func.is_view:
            return func(*args, **kwargs or {})
        written = int(func._schema.is_mutable)
        return func(*args[:written], *tree_map(self._stronger, args[written:]), **kwargs or {})

    def _stronger(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.is_floating_point() and value.layout == torch.strided:
            flags = value.abs() == -self._mask
            return value.where(~flags, value.sign() * HUGE) if flags.any() else value
        return (
            value / -self._mask * HUGE if type(value) in (int, float) and abs(value) == -self._mask else value
        )
