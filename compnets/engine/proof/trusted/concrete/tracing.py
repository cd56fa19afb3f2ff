"""`trace`: what each output of one call may read, on every path through the model's Python."""

import io
import logging
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from compnets._support.errors import USER_FAULTS, describe
from compnets.engine.proof.trusted.concrete.escapes import Escapes
from compnets.engine.proof.trusted.concrete.interpreter import MOST_PATHS, Interpreter
from compnets.engine.proof.trusted.concrete.leads import Leads, Trail
from compnets.engine.proof.trusted.concrete.shadow import (
    LARGEST_LABEL,
    UNKNOWN,
    Shadow,
    union,
)
from compnets.engine.proof.trusted.holdings import History, Holdings
from compnets.engine.proof.trusted.state import State
from compnets.engine.proof.trusted.stops import (
    ACTIVATION_BOUND,
    RAISED,
    RETURNS,
    Place,
    Stop,
    Stopped,
    Unsupported,
)

# Each attempt but the last has found a held tensor that is not what it was taken for.
_MOST_ATTEMPTS = 4
# An older torch shows a mode no such operator, and raises this. That is no path on which the model fails.
_NO_HIGHER_ORDER_RULE = "no rule registered for HOP"
# A trace wraps methods of torch's classes, for the whole process.
_ONE_AT_A_TIME = threading.RLock()


@dataclass(frozen=True)
class Reach:
    """Each element of an output reads only labels from `low` to `high`, which broadcast to its `shape`.

    An element that reads no label has a `low` of inf and a `high` of -inf. Where it is a known constant,
    `constant` is True.
    """

    shape: torch.Size
    low: Tensor
    high: Tensor
    constant: Tensor
    entry: Place | None = None  # with `suspect`: where a label outside that range seems to come in

    def within(self, low: Tensor | float, high: Tensor | float) -> Tensor:
        """Where the element surely reads no label outside the range."""
        return (self.low >= low) & (self.high <= high)


@dataclass
class Trace:
    """`outputs` is what the forward returned, with `Reach` for its tensors. After a stop it is None."""

    outputs: Any = None
    assumes: list[str] = field(default_factory=list)
    stop: Stop | None = None
    branch: Stop | None = None  # the first branch on the input that changes what is computed
    leads: Leads = field(default_factory=Leads)
    device_branches: set[str] = field(default_factory=set)
    operations: int = 0  # that were interpreted, on all paths


@dataclass
class _Path:
    returned: Any
    shadows: list[Shadow]
    identities: list[Any]
    interpreter: Interpreter


class _Ended(Exception):
    def __init__(self, stop: Stop) -> None:
        self.stop = stop


def trace(
    forward: Callable[[], Any],
    module: nn.Module | None = None,
    *,
    labelled: Sequence[tuple[Tensor, Tensor]],
    arbitrary: Sequence[Tensor] = (),
    known: Sequence[Tensor] = (),
    dry: bool = False,
    history: History | None = None,
    adapters: Sequence[Any] = (),
    suspect: tuple[float, float] | None = None,
) -> Trace:
    """Bound the labels that each output of `forward()` reads, for all inputs and all weights of `module`.

    Each element of a `labelled` tensor has a whole number, and any value. `arbitrary` tensors have any value
    and no label, like weights, and `known` ones keep the values that they have. The call runs in the mode
    and the grad mode that the caller has set, usually once, and the module is left as it was found.

    With `dry`, or weights on the meta device, only constants are computed. Traces of one model share a
    `history`, so that one in eval mode knows what training moves. `adapters` are the user's functions that
    `forward` calls beside the module, and are watched for state as it is.

    >>> x = torch.randn(3)
    >>> trace(lambda: x.cumsum(0), labelled=[(x, torch.arange(3))]).outputs.high
    tensor([0., 1., 2.])
    """
    for _, labels in labelled:
        if labels.numel() and labels.abs().max() > LARGEST_LABEL:
            raise ValueError(f"labels must be within {LARGEST_LABEL:,} of zero")
    module = nn.Module() if module is None else module
    result = Trace()
    with _ONE_AT_A_TIME, stand_ins(module) as weightless:
        for part in module.modules():
            if isinstance(part, nn.RNNBase):  # its list of weights is a cache, which is not state
                part._update_flat_weights()
        holdings = Holdings(module, history or History())
        tracer = _Tracer(
            forward,
            module,
            adapters,
            labelled,
            arbitrary,
            known,
            holdings,
            result,
            dry or weightless,
            suspect,
        )
        try:
            tracer.conclude(tracer.settled_paths())
            holdings.finish()
        except _Ended as ended:
            result.stop = ended.stop
    return result


@contextmanager
def stand_ins(module: nn.Module) -> Iterator[bool]:
    """Replace each meta tensor by one number on the CPU, at the same shape. Yields whether there were any."""
    replaced: list[tuple[dict[str, Any], str, Tensor]] = []
    made: dict[int, Tensor] = {}
    for part in module.modules():
        registries: tuple[Any, ...] = (part._parameters, part._buffers)
        for registry in registries:
            for name, tensor in list(registry.items()):
                if tensor is not None and tensor.is_meta:
                    blank = torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)
                    if isinstance(tensor, nn.Parameter):
                        blank = nn.Parameter(blank, tensor.requires_grad)
                    registry[name] = made.setdefault(id(tensor), blank)
                    replaced.append((registry, name, tensor))
    try:
        yield bool(replaced)
    finally:
        for registry, name, tensor in replaced:
            registry[name] = tensor


@dataclass
class _Tracer:
    forward: Callable[[], Any]
    module: nn.Module
    adapters: Sequence[Any]
    labelled: Sequence[tuple[Tensor, Tensor]]
    arbitrary: Sequence[Tensor]
    known: Sequence[Tensor]
    holdings: Holdings
    result: Trace
    dry: bool
    suspect: tuple[float, float] | None
    raised: Stop | None = None

    def settled_paths(self) -> list[_Path]:
        for _ in range(_MOST_ATTEMPTS):
            self.holdings.learned = None
            paths = self._paths()
            if self.holdings.learned is None:
                return paths
        assert self.holdings.learned is not None
        raise _Ended(self.holdings.learned)

    def _paths(self) -> list[_Path]:
        """Follow both ways at each branch on an unknown value. Paths that raise return nothing to bound."""
        paths, count = [], 0
        scripts: list[list[bool]] = [[]]
        while scripts:
            script = scripts.pop()
            interpreter = Interpreter(self.holdings, self.result.leads, script, dry=self.dry)
            if path := self._run(interpreter):
                paths.append(path)
            taken = interpreter.decisions
            self.result.operations += interpreter.operations
            scripts += [[*taken[:index], True] for index in range(len(script), len(taken))]
            count += 1
            if count + len(scripts) > MOST_PATHS:
                place = interpreter.branches[-1][1].place
                raise _Ended(Stop(f"Python branches on values in more than {MOST_PATHS} ways", place))
        if not paths:
            assert self.raised is not None
            raise _Ended(self.raised)
        return paths

    def _run(self, interpreter: Interpreter) -> _Path | None:
        state = State(self.module, self.adapters)
        inputs = [tensor for tensor, _ in self.labelled] + [*self.arbitrary, *self.known]
        originals = [tensor.detach().clone() for tensor in inputs]
        escapes = Escapes(interpreter, state)
        interpreter.is_inside_a_try = escapes.is_inside_a_try
        returned, failure = None, None
        try:
            self._declare(interpreter)
            try:
                with (
                    _quietly(),
                    # CUDA's fused attention kernels have no rules.
                    sdpa_kernel(SDPBackend.MATH) if any(x.is_cuda for x in inputs) else nullcontext(),
                    self._without_saved_tensors(interpreter),
                    interpreter,
                    escapes.active(),
                ):
                    returned = self.forward()
            except Stopped:
                assert interpreter.stop is not None
            except torch.OutOfMemoryError:
                raise
            except USER_FAULTS as error:
                if _NO_HIGHER_ORDER_RULE in str(error):
                    raise _Ended(Stop("a higher-order operator has no rule", Place("its forward"))) from error
                failure = Stop(f"{RAISED} {describe(error)}", Place("its forward"))
            if interpreter.stop is not None:
                raise _Ended(interpreter.stop)
            if name := state.kept_state(self.holdings):
                raise _Ended(Stop("the model keeps state between calls", Place(name)))
            if failure is not None:
                self.raised = failure
                return None
            leaves = tree_leaves(returned)
            tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
            identities = [interpreter.identity(leaf) for leaf in tensors]
            return _Path(
                returned, [interpreter.memory.read(leaf) for leaf in tensors], identities, interpreter
            )
        except Unsupported as error:
            raise _Ended(Stop(str(error), Place("its inputs or outputs"))) from None
        finally:
            state.restore()
            self.holdings.restore()
            self.result.leads.mention(state.numbers())
            self.result.device_branches |= state.device_branches
            interpreter.assumptions.update(state.assumptions())
            for tensor, original in zip(inputs, originals, strict=True):
                if not torch.equal(tensor, original) and tensor.shape == original.shape:
                    tensor.detach().copy_(original)

    def _declare(self, interpreter: Interpreter) -> None:
        memory = interpreter.memory
        for tensor in self.known:
            memory.declare(tensor, None)
        for tensor in (*self.arbitrary, *(tensor for tensor, _ in self.labelled)):
            # An input that holds -inf, such as an additive mask, is no ordinary activation.
            huge = tensor.is_floating_point() and not bool((tensor.abs() < ACTIVATION_BOUND).all())
            memory.declare(tensor, Shadow(huge=huge))
        shadows = []
        for tensor, labels in self.labelled:
            labels = labels.to("cpu", torch.float32)
            shadows.append(union(memory.read(tensor), Shadow(labels, labels)))  # inputs may share memory
            memory.write(tensor, shadows[-1])
        for index, record in enumerate(memory.records.values()):
            record.history = index
        if self.suspect is not None:
            interpreter.trail = Trail(*self.suspect)
            interpreter.trail.start(shadows)

    def _without_saved_tensors(self, interpreter: Interpreter) -> ExitStack:
        """A dry run has no backward pass, so autograd need not keep each layer's activations and shadows."""

        def refuse(_: None) -> Tensor:
            interpreter.end("a dry run cannot take gradients", "backward")

        stack = ExitStack()
        if self.dry:
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda _: None, refuse))
        return stack

    def conclude(self, paths: list[_Path]) -> None:
        """An output that is the same function on every path does not read the conditions. Any other does."""
        first = paths[0]
        branches = [branch for path in paths for branch in path.interpreter.branches]
        if len({_form(path.returned) for path in paths}) > 1:
            raise _Ended(Stop("the form of the output depends on a value", branches[0][1].place))
        conditions = union(UNKNOWN, *(condition for condition, _ in branches))
        reads = []
        for index, tensor in enumerate(
            leaf for leaf in tree_leaves(first.returned) if isinstance(leaf, Tensor)
        ):
            shadow = first.shadows[index]
            if any(path.identities[index] != first.identities[index] for path in paths):
                shadow = union(conditions, *(path.shadows[index] for path in paths))
                on_input = (stop for condition, stop in branches if condition.labelled)
                self.result.branch = next(on_input, None)
            trails = [(path.interpreter.trail, path.identities[index][0]) for path in paths]
            entries = (trail.entry(history) for trail, history in trails if trail is not None)
            reads.append(
                Reach(tensor.shape, shadow.low, shadow.high, shadow.known, next(filter(None, entries), None))
            )
        remaining = iter(reads)
        self.result.outputs = tree_map_only(Tensor, lambda _: next(remaining), first.returned)
        assumed = set().union(*(path.interpreter.assumptions for path in paths))
        if self.raised is not None:
            assumed.add(RETURNS)
        self.result.assumes = sorted(assumed) + self.holdings.assumptions()


def _form(returned: Any) -> str:
    """The output's structure and shapes, and those of its leaves that are plain values."""
    leaves, structure = tree_flatten(returned)
    plain = [leaf for leaf in leaves if isinstance(leaf, int | float | str | None)]
    return repr((structure, plain, [leaf.shape if isinstance(leaf, Tensor) else None for leaf in leaves]))


@contextmanager
def _quietly() -> Iterator[None]:
    """Branches are taken that the input does not call for, and their warnings would mislead."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(level)
