"""Finding a copy of a weight that does not move when the model's own weights do."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from compnets.engine.judge.cases import Via
from compnets.engine.law import (
    Profile,
)
from compnets.engine.probe.reading import AWAKE
from compnets.engine.sandbox.dispatch import Interceptor
from compnets.engine.sandbox.sandbox import Setting


def stale_copy(profile: Profile, function: Via) -> str | None:
    """The name of a weight whose initial value `function` still uses after the weights have moved."""
    sandbox = profile.sandbox
    sandbox.load(Setting(AWAKE))
    operands = _Operands()
    sandbox.run(function, sandbox.prepare(profile.resizer.sample({})), watcher=operands)
    for name, initial in sandbox.initial.items():
        # Zeros or ones could be anybody's, unless they are a parameter.
        is_telling = initial.numel() > 1 and bool((initial != initial.flatten()[0]).any())
        for operand in operands.seen.values():
            is_candidate = operand.shape == initial.shape and (
                is_telling or isinstance(operand, nn.Parameter)
            )
            if (
                is_candidate
                and operand is not sandbox.trainable[name]
                and torch.equal(operand.to(initial), initial)
            ):
                return name
    return None


class _Operands(Interceptor):
    def __init__(self) -> None:
        super().__init__()
        self.seen: dict[int, Tensor] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= {id(t): t for t in tree_leaves(args) if isinstance(t, Tensor) and t.is_floating_point()}
        return func(*args, **(kwargs or {}))
