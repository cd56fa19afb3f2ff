"""A model, and the little that a law needs to know about it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from compnets._support.errors import CompnetsError, require_count
from compnets._support.references import caller_globals, reference_to
from compnets.subjects.inputs import Inputs

if TYPE_CHECKING:
    from compnets.engine.law import Law


@dataclass(frozen=True, eq=False)
class Subject:
    """A module, or a factory without arguments that makes one, with the inputs that it takes.

    `call(module, x)` replaces `module(x)`, and `output(returned)` picks the `[B, T', ...]` tensor to
    check. `time_map(j)` is the last input position that output position `j` may read.
    `stream(module, x, state)` replaces the method `module.stream(x, state)`. `laws` are the laws that
    the model claims, checked when no others are named. `channels` lists module paths such as
    `"layers.*.cycle"`, or maps names to them. `masked(module, x, mask)` calls the model with a `[B, T]` mask
    that is False at padding, and `pad` is the token that pads. `expected_failures` maps the names of laws
    that the model is known to break to the reason.
    """

    model: nn.Module | Callable[[], nn.Module]
    inputs: Inputs
    _: KW_ONLY
    call: Callable[[Any, Tensor], Any] | None = None
    output: Callable[[Any], Tensor] | None = None
    time_map: Callable[[int], int] | None = None
    stream: Callable[[Any, Tensor, Any], tuple[Tensor, Any]] | None = None
    laws: Sequence[Law | str] = ()
    channels: Mapping[str, str] | Sequence[str] = ()
    masked: Callable[[Any, Tensor, Tensor], Any] | None = None
    pad: int | None = None
    expected_failures: Mapping[str, str] = field(default_factory=dict)
    name: str = ""
    _weights: str | None = field(default=None, repr=False)
    _target: str | None = field(default=None, repr=False)
    _namespace: Mapping[str, Any] = field(default_factory=caller_globals, repr=False)

    def __post_init__(self) -> None:
        if not callable(self.model):
            raise CompnetsError(f"a subject needs an nn.Module or a factory, not {type(self.model).__name__}")
        if not isinstance(self.inputs, Inputs):
            raise CompnetsError("inputs must come from compnets.tokens(...) or compnets.features(...)")
        if self.pad is not None:
            require_count("pad", self.pad, 0, self.inputs.size - 1 if self.inputs.kind == "tokens" else 0)
        reasons = self.expected_failures.values() if isinstance(self.expected_failures, Mapping) else [None]
        if not all(isinstance(reason, str) and reason.strip() for reason in reasons):
            raise CompnetsError('each expected failure needs a reason, as in {"causal": "it is an encoder"}')
        if not self.name:
            named = self.model if hasattr(self.model, "__name__") else type(self.model)
            object.__setattr__(self, "name", named.__name__.strip("<>"))


def target_of(subject: Subject) -> str | None:
    """The TARGET from which another process can make this subject again, if there is one."""
    if found := subject._target or reference_to(subject, subject._namespace):
        return found
    if subject.call or subject.output or subject.time_map or subject.stream or subject.masked:
        return None
    home = sys.modules.get(getattr(subject.model, "__module__", ""))
    names = vars(home) if home else {}
    return reference_to(subject.model, subject._namespace) or reference_to(subject.model, names)
