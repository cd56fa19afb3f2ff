"""Running a compiled model as plain operators, which the judge and the provers can see."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from compnets.engine.sandbox.sandbox import Sandbox

RAN_EAGERLY = "what torch.compile makes of the model, which ran eagerly; equivalent=compile compares the two"


def is_compiled(*models: Any) -> bool:
    """Whether torch.compile is part of any. Under a dispatch mode it would silently run uncompiled."""
    parts = [part for m in models for part in (m.modules() if isinstance(m, nn.Module) else [m])]
    names = ("forward", "_compiled_call_impl", "function")
    calls = [getattr(part, name, part) for part in parts for name in names]
    return any(hasattr(call, "_torchdynamo_orig_callable") for call in calls)


@contextmanager
def running_eagerly(sandbox: Sandbox, *, unless: bool = False) -> Iterator[list[str]]:
    """Yields the sentences that say what this leaves unchecked."""
    if unless or "torch._dynamo" not in sys.modules:  # without it, nothing has been compiled
        yield []
        return
    with torch.compiler.set_stance("force_eager"):
        yield [RAN_EAGERLY] if is_compiled(sandbox.module) else []
