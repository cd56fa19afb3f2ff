"""Naming what a loaded model lacks, by lending it the saved model's attributes until the two agree."""

from contextlib import suppress
from typing import Any

import torch
from torch import nn

from compnets._support.errors import USER_FAULTS
from compnets.engine.judge.comparison import Pair
from compnets.engine.law import (
    Case,
    Tensors,
)
from compnets.engine.sandbox.sandbox import Sandbox
from compnets.laws.shipping.counterparts import KERNEL_FLOOR, Counterpart

Attribute = tuple[str, str]  # a submodule's path, and a name in it

_TORCHS_OWN = frozenset(vars(nn.Module()))


def lost_attributes(sandbox: Sandbox, loaded: Counterpart, case: Case) -> list[Attribute]:
    """None that is named can be spared. Empty if no loan closes the gap."""
    saved, fresh = dict(sandbox.module.named_modules()), dict(loaded.modules[0].named_modules())
    wanted = sandbox.forward(case.x, case.seed)

    def closes_the_gap(loans: list[Attribute]) -> bool:
        def with_loans(values: Tensors) -> Tensors:
            for path, name in loans:
                _table_of(fresh[path], name)[name] = _table_of(saved[path], name)[name]
            return loaded.call(values)

        loaded.reset()
        with suppress(*USER_FAULTS):
            found = sandbox.run(with_loans, case.x, case.seed)
            pairs = [Pair(value.detach(), found[name].detach()) for name, value in wanted.items()]
            return all(pair.same_shape and not pair.exceeds(KERNEL_FLOOR) for pair in pairs)
        return False

    sandbox.reset(case.seed)
    loaded.reset()
    lost = [
        (path, name)
        for path, part in saved.items()
        if path in fresh
        for name, value in _attributes(part).items()
        if not _is_same(value, _attributes(fresh[path]).get(name))
    ]
    if not closes_the_gap(lost):
        return []
    size = len(lost)
    while size := size // 2:  # halves first, then single ones
        for spared in [lost[start : start + size] for start in range(0, len(lost), size)]:
            if closes_the_gap(rest := [each for each in lost if each not in spared]):
                lost = rest
    return lost


def _attributes(part: nn.Module) -> dict[str, Any]:
    plain = {name: value for name, value in vars(part).items() if name not in _TORCHS_OWN}
    return {**plain, **part._buffers, **part._parameters}


def _table_of(part: nn.Module, name: str) -> dict[str, Any]:
    return next((table for table in (part._parameters, part._buffers) if name in table), vars(part))


def _is_same(saved: Any, loaded: Any) -> bool:
    with suppress(*USER_FAULTS):
        torch.testing.assert_close(saved, loaded, rtol=0, atol=0, equal_nan=True)
        return True
    with suppress(*USER_FAULTS):
        return bool(saved == loaded)
    return False
