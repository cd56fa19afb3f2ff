"""A model, and the little that a law needs to know about it."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from torch import Tensor, nn

from compnets._support.errors import CompnetsError, require_count
from compnets._support.references import caller_globals, reference_to
from compnets.subjects.axes import split_pattern
from compnets.subjects.examples import is_collection
from compnets.subjects.inputs import LENGTH_LIMIT, VOCAB_LIMIT, Inputs
from compnets.subjects.leaves import read_call
from compnets.subjects.roles import require_roles
from compnets.subjects.slots import require_slots
from compnets.subjects.values import require_ranges

LONGEST = "*"  # among the limits: that of whichever axes are sequences


@dataclass(frozen=True, eq=False)
class Subject:
    """A model and one example of a call to it.

    >>> import compnets, torch
    >>> attention = torch.nn.functional.scaled_dot_product_attention
    >>> q, k, v = torch.randn(3, 2, 5, 8)
    >>> subject = compnets.Subject(
    ...     lambda q, k, v: attention(q, k, v, is_causal=True),
    ...     example={"q": q, "k": k, "v": v},
    ...     axes={"q": "batch time _", "k": "batch time _", "v": "batch time _"},
    ...     limits={"time": 32},
    ... )
    >>> compnets.check(subject, [compnets.Causal()], effort=0.1).outcome
    'passed'

    Args:
        model: A module, a factory without arguments that makes one, or a plain function.
        inputs: `tokens(...)` or `features(...)`, in the place of `example` and `axes`.
        example: A dictionary of keyword arguments, a tuple of positional ones, one tensor, or a data
            loader's batch. Other inputs are drawn in its likeness. For inputs with rules of their own, give a
            list of examples or a Hypothesis strategy: then none is made up.
        axes: The axes of each argument, and of outputs under `return`, `return.KEY` or `return.0`. What is
            left out is inferred.
        limits: The largest size to try along an axis.
        roles: What an input is: "data", "keep" (a mask that is true at real positions), "pad" (true at
            padding), "lengths", "positions", "segments" or "fixed". Without a role or a conventional name,
            an input is data.
        ranges: The lowest and highest value that an input may take.
        slots: For an input whose entries fill placeholders in order, the input that holds those and their
            token, as in `{"image_features": ("input_ids", 999)}`.
        call: `call(module, ...)` replaces `module(...)`.
        output: `output(returned)` picks what to check.
        time_map: `time_map(j)` is the last input position that output position `j` may read.
        stream: `stream(module, ..., state)` replaces the method `module.stream(..., state)`.
        laws: The laws that the model claims, checked when no others are named.
        channels: Module paths such as `"layers.*.cycle"`, or a mapping from names to them.
        masked: With `inputs`, `masked(module, x, mask)` calls the model with a `[B, T]` mask that is False
            at padding.
        pad: The token that pads.
        expected_failures: The laws that the model is known to break, each with the reason.
        name: Its name in results.
    """

    model: nn.Module | Callable[..., Any]
    inputs: Inputs | None = None
    _: KW_ONLY
    example: Any = field(default=None, repr=False)
    axes: Mapping[Any, str] | None = None
    limits: Mapping[str, int] = field(default_factory=dict)
    roles: Mapping[str, str] = field(default_factory=dict)
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    slots: Mapping[str, tuple[str, int]] = field(default_factory=dict)
    call: Callable[..., Any] | None = None
    output: Callable[[Any], Any] | None = None
    time_map: Callable[[int], int] | None = None
    stream: Callable[..., tuple[Any, Any]] | None = None
    laws: Sequence[Any] = ()
    channels: Mapping[str, str] | Sequence[str] = ()
    masked: Callable[[Any, Tensor, Tensor], Any] | None = None
    pad: int | None = None
    expected_failures: Mapping[str, str] = field(default_factory=dict)
    name: str = ""
    _rebuild: Callable[[], nn.Module] | None = field(default=None, repr=False)  # for a loaded module
    _weights: str | None = field(default=None, repr=False)
    _left_out: Sequence[str] = field(default=(), repr=False)  # by the target that made it
    # Of a script: the --model that picked it, and the targets that its step scored each output against.
    _is_from_a_script: bool = field(default=False, repr=False)
    _model: str | None = field(default=None, repr=False)
    _targets: Mapping[str, Tensor] = field(default_factory=dict, repr=False)
    _target: str | None = field(default=None, repr=False)
    _namespace: Mapping[str, Any] = field(default_factory=caller_globals, repr=False)

    def __post_init__(self) -> None:
        if not callable(self.model):
            raise CompnetsError(
                f"a subject needs an nn.Module, a factory or a function, not {type(self.model).__name__}"
            )
        if self.example is None:
            self._require_shorthand()
        else:
            self._require_example()
        require_roles(self.roles)
        require_ranges(self.ranges)
        require_slots(self.slots)
        for axis, limit in self.limits.items():
            require_count(f"the limit of {axis}", limit, 1, LENGTH_LIMIT)
        reasons = self.expected_failures.values() if isinstance(self.expected_failures, Mapping) else [None]
        if not all(isinstance(reason, str) and reason.strip() for reason in reasons):
            raise CompnetsError('each expected failure needs a reason, as in {"causal": "it is an encoder"}')
        if not self.name:
            named = self.model if hasattr(self.model, "__name__") else type(self.model)
            object.__setattr__(self, "name", named.__name__.strip("<>"))

    def _require_shorthand(self) -> None:
        if not isinstance(self.inputs, Inputs):
            raise CompnetsError(
                "say what the model takes, with example=..., or with inputs from compnets.tokens(...) or "
                "compnets.features(...)"
            )
        if self.slots:
            raise CompnetsError("slots tie two inputs of an example; tokens and features make only one")
        if self.axes:
            raise CompnetsError("axes name the dimensions of an example; tokens and features have their own")
        if self.pad is not None:
            require_count("pad", self.pad, 0, self.inputs.size - 1 if self.inputs.kind == "tokens" else 0)

    def _require_example(self) -> None:
        if self.inputs is not None:
            raise CompnetsError("give either inputs or an example, not both")
        if self.masked:
            raise CompnetsError("masked= goes with tokens or features; put the mask in the example instead")
        if isinstance(self.example, list) and not self.example:
            raise CompnetsError("the list of examples is empty")
        if not is_collection(self.example):
            read_call(self.example, ())
        if not isinstance(self.axes, Mapping | None):
            raise CompnetsError('axes is a dictionary from arguments to their axes: {"x": "batch time _"}')
        for key, pattern in (self.axes or {}).items():
            split_pattern(key, pattern)
        if self.pad is not None:
            require_count("pad", self.pad, 0, VOCAB_LIMIT)


def adapters_of(subject: Subject) -> list[Callable[..., Any]]:
    """The user's functions that run beside the model."""
    adapters = (subject.call, subject.output, subject.time_map, subject.stream, subject.masked)
    return [each for each in adapters if each]


def target_of(subject: Subject) -> str | None:
    """The TARGET from which another process can make this subject again, if there is one."""
    if found := subject._target or reference_to(subject, subject._namespace):
        return found
    if subject.inputs is None or adapters_of(subject):
        return None
    home = sys.modules.get(getattr(subject.model, "__module__", ""))
    names = vars(home) if home else {}
    return reference_to(subject.model, subject._namespace) or reference_to(subject.model, names)
