"""Runs a forward pass one ATen operator at a time, and keeps a shadow of everything that it computes."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from compnets.engine.proof.trusted.concrete import kernels, nested
from compnets.engine.proof.trusted.concrete.call import Call, by_name, name_of, tensors_in, written_arguments
from compnets.engine.proof.trusted.concrete.leads import Leads, Trail
from compnets.engine.proof.trusted.concrete.memory import Record, ShadowMemory, fills_storage
from compnets.engine.proof.trusted.concrete.refusals import is_random, may_raise, refuse
from compnets.engine.proof.trusted.concrete.repeats import Repeats
from compnets.engine.proof.trusted.concrete.routing import Routing
from compnets.engine.proof.trusted.concrete.rules import rule_for, sources
from compnets.engine.proof.trusted.concrete.shadow import UNINITIALISED, UNKNOWN, Shadow
from compnets.engine.proof.trusted.holdings import Holdings, is_plain
from compnets.engine.proof.trusted.stops import (
    FINITE,
    RAISED,
    RANDOM,
    RETURNS,
    Stop,
    Stopped,
    Unsupported,
    here,
)

aten = torch.ops.aten

# Enough for a check that raises in each of some layers, or for four independent branches.
MOST_PATHS = 16

_SHADOWS = {"constant": None, "arbitrary": UNKNOWN, "huge": Shadow(huge=True)}
_ASSERTIONS = frozenset({"_assert_async", "_assert_tensor_metadata"})
_REPLACES_MEMORY = frozenset({"resize", "resize_as", "set", "_resize_output"})
_ALIASES = frozenset({"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"})  # views that do not say so


class Interpreter(TorchDispatchMode):
    """One run of the forward. At each branch on an unknown value it takes the next of `script`, or False."""

    supports_higher_order_operators = True  # or torch would raise, and that path would be taken to fail

    def __init__(self, holdings: Holdings, leads: Leads, script: Sequence[bool], *, dry: bool) -> None:
        super().__init__()
        self.memory, self.routing = ShadowMemory(), Routing()
        self._nested, self._repeats = nested.Nested(), Repeats()
        self.holdings, self.leads, self.dry = holdings, leads, dry
        self.assumptions: set[str] = set()
        self.stop: Stop | None = None
        self.trail: Trail | None = None
        self.decisions = list(script)
        self.branches: list[tuple[Shadow, Stop]] = []  # each condition, and where it was asked
        self.is_inside_a_try: Callable[[], bool] = lambda: False
        self.operations = 0
        self.busy = False  # the prover's own code is running
        self._thread, self._draws = threading.get_ident(), 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # compiled code ends the proof, so torch need not import its compiler to guard this

    def end(self, reason: str, operator: str) -> NoReturn:
        """End the proof. It stays ended even if the model catches the exception."""
        self.stop = self.stop or Stop(reason, here(operator))
        raise Stopped

    @contextmanager
    def working(self) -> Iterator[None]:
        """Lift the watch on escapes while the prover itself uses tensors."""
        watcher, was_busy, self.busy = sys.getprofile(), self.busy, True
        sys.setprofile(None)
        try:
            yield
        finally:
            self.busy = was_busy
            sys.setprofile(watcher)

    def record(self, tensor: Tensor) -> Record:
        """The record of a tensor's storage. One that no operator made is held from before the call."""
        if not is_plain(tensor):
            raise Unsupported("a sparse, nested, quantised or wrapped tensor has no shadow")
        if tensor not in self.memory:
            shadow = _SHADOWS[self.holdings.kind_of(tensor)]
            self.memory.declare(tensor, shadow).history = id(tensor.untyped_storage())
        return self.memory[tensor]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.stop is not None:
            raise Stopped
        if threading.get_ident() != self._thread:
            self.end("the model computes in another thread", str(func))
        if not isinstance(func, OpOverload):
            self.end("an operator that takes a function has no rule", str(func))
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        if _is_composite(func):  # in inference mode these arrive whole
            with self:
                return func._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        self.operations += 1
        with self.working():
            try:
                return self._interpret(func, args, kwargs)
            except Unsupported as error:
                self.end(str(error), str(func))
            except Exception as error:
                # The model may catch it, and whether a kernel fails can depend on values.
                self.end(_in_brief(error), str(func))

    def _interpret(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.namespace != "aten":
            raise Unsupported("a custom operator has no rule")
        if func is aten.lift_fresh.default and args[0] not in self.memory:  # made from Python's numbers
            record = self.memory.declare(args[0], None)
            record.history = hash(repr((args[0].dtype, args[0].tolist())))
            record.exposed = not args[0].untyped_storage().resizable()  # it is an array's memory
        name, arguments = name_of(func), by_name(func, args, kwargs)
        tensors = list(tensors_in(list(arguments.values())))
        if name in nested.OPERATORS or any(tensor.is_nested for tensor in tensors):
            return self._run_nested(
                Call(func, arguments, {}, [], self.assumptions), lambda: func(*args, **kwargs)
            )
        records = [self.record(tensor) for tensor in tensors]
        known = all(record.shadow is None for record in records)
        if name in _REPLACES_MEMORY:
            raise Unsupported("a tensor is given other memory")
        if func.is_view or name in _ALIASES or torch.Tag.inplace_view in func.tags:
            if func is aten.view.dtype and FINITE in self.assumptions and not known:
                raise Unsupported("it reads a number's bits, which a mask does not hide")
            with _refused_by_torch():
                return func(*args, **kwargs)
        written = _written(func, arguments)
        for tensor in written:
            self.holdings.will_write(tensor)
        call = Call(func, arguments, {}, [], self.assumptions)
        history = self._history(call)
        exact = known or (name in sources.SHAPE_ONLY and len(tensors) == 1)
        if exact and name not in sources.EMPTY and not is_random(call):
            with _refused_by_torch():
                constant = func(*args, **kwargs)
            return self._run_on_constants(constant, written, history)
        call.shadows = {id(tensor): self.memory.read(tensor) for tensor in tensors}
        if self.is_inside_a_try() and may_raise(call):
            raise Unsupported("whether it raises depends on values, and the model catches errors round it")
        if name in _ASSERTIONS:
            self.assumptions.add(RETURNS)
            return None
        if func in (aten._local_scalar_dense.default, aten.equal.default, aten.allclose.default):
            return self._to_python(call)
        refuse(call, written)
        if is_random(call):
            self.assumptions.add(RANDOM)
        for tensor in written:
            if self.memory[tensor].exposed or not self.holdings.owns_memory(tensor):
                raise Unsupported("it writes to memory that NumPy or a pointer can read")
            self.memory.prepare(tensor)
        with _refused_by_torch():
            result = kernels.run(call, args, kwargs, dry=self.dry)
        call.outputs = list(tensors_in(result))
        self._apply_rule(call, written, history)
        return result

    def _run_nested(self, call: Call, run: Callable[[], Any]) -> Any:
        history = self._history(call)
        for tensor in call.operands:
            call.shadows[id(tensor)] = (
                self._nested.recall(tensor)[0] if tensor.is_nested else self.memory.read(tensor)
            )
        result, shadow = self._nested.follow(call, run, history)
        if shadow is not None:
            self.memory.declare(result, UNINITIALISED).history = history
            self.memory.write(result, shadow)
        return result

    def _history(self, call: Call) -> int:
        def described(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [described(item) for item in value]
            return self.identity(value) if isinstance(value, Tensor) else value

        self._draws += is_random(call)
        draws = self._draws if is_random(call) else 0
        return hash(repr((call.operator, draws, described(list(call.arguments.values())))))

    def identity(self, tensor: Tensor) -> tuple[Any, ...]:
        """Equal in two runs only if the tensor is the same function of the inputs in both."""
        if tensor.is_nested:
            return (self._nested.recall(tensor)[1],)
        record = self.record(tensor)
        contents = tensor.tolist() if record.exposed else None  # NumPy may have written to it
        flags = (tensor.dtype, tensor.is_conj(), tensor.is_neg())
        return record.history, tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), flags, contents

    def _run_on_constants(self, result: Any, written: list[Tensor], history: int) -> Any:
        for index, tensor in enumerate([*tensors_in(result), *written]):
            if tensor.layout != torch.strided or tensor.is_nested:
                raise Unsupported("a sparse or nested tensor has no shadow")
            if tensor not in self.memory:
                self.memory.declare(tensor, UNKNOWN if tensor.is_meta else None)
            self.memory[tensor].history = hash((history, index))
            self.routing.forget(tensor)
        return result

    def _to_python(self, call: Call) -> Any:
        """A truth value may reach Python, since both ways are then followed. No other unknown value may."""
        shadow = call.of(call.first)
        self.leads.notice(call, values_are_real=not self.dry)
        if call.name == "_local_scalar_dense":
            if shadow.known.all():
                return shadow.least.to(call.first.dtype).item()
            if call.first.dtype != torch.bool:
                raise Unsupported("a value that is not constant reaches Python")
        self.branches.append((call.others(), Stop("Python branches on a value", here(str(call.operator)))))
        if len(self.branches) >= MOST_PATHS:  # a loop that waits for a value would never end
            raise Unsupported(f"Python branches on values in more than {MOST_PATHS} ways")
        if len(self.decisions) < len(self.branches):
            self.decisions.append(False)
        return self.decisions[len(self.branches) - 1]

    def _apply_rule(self, call: Call, written: list[Tensor], history: int) -> None:
        if not call.outputs and not written:
            raise Unsupported("it has no result, so it may raise an error that depends on values")
        shadows = self._repeats.results(call, self._results)
        if restored := self.routing.follow(call, written) if call.outputs else None:
            shadows = [restored]
        self.leads.notice(call, values_are_real=not self.dry)
        unlisted = [tensor for tensor in written if not any(tensor is output for output in call.outputs)]
        shadows += [call.others() for _ in unlisted]
        origins = [self.memory[tensor].history for tensor in call.operands] if self.trail else []
        for index, (tensor, shadow) in enumerate(zip([*call.outputs, *unlisted], shadows, strict=True)):
            if tensor not in self.memory:
                self.memory.declare(tensor, UNINITIALISED)
            elif not any(tensor.untyped_storage() is each.untyped_storage() for each in written):
                raise Unsupported("its result shares memory with an operand, and it is not a view")
            self.record(tensor).history = hash((history, index))
            self.memory.write(tensor, shadow)
            self._keep_if_known(tensor)
            if self.trail:
                self.trail.step(str(call.operator), origins, hash((history, index)), shadow)
        for tensor in written:
            if not any(tensor is output for output in call.outputs):
                self.routing.forget(tensor)

    def _results(self, call: Call) -> list[Shadow]:
        rule = rule_for(call.operator)
        empty = any(tensor.numel() == 0 for tensor in (*call.operands, *call.outputs[:1]))
        result = None
        if rule and call.outputs and (not empty or (call.name == "cat" and call.output.numel())):
            result = rule(call)
        elif empty and call.name in _KEEPS_WHEN_EMPTY and call.get("self") is not None:
            result = call.of(call["self"])
        if result is None:
            result = call.others()
        return [result] * len(call.outputs) if isinstance(result, Shadow) else list(result)

    def _keep_if_known(self, tensor: Tensor) -> None:
        """A result that turns out to be known throughout becomes a constant, which any operator can take."""
        record = self.memory[tensor]
        shadow = record.shadow
        if shadow is None or not shadow.bounded or record.flat or not fills_storage(tensor) or tensor.is_meta:
            return
        if FINITE in self.assumptions and tensor.is_floating_point() and shadow.zero.any():
            return  # the signs of those zeros are not known
        if shadow.known.all() and not self.holdings.holds(tensor):
            if self.dry:
                tensor.detach().copy_(shadow.least)
            elif not (tensor == shadow.least.to(tensor.device)).all():
                raise Unsupported("a value that a mask should fix is not finite")
            record.shadow = None


# With no index, these leave their first operand as it is.
_KEEPS_WHEN_EMPTY = frozenset(
    {"index_add", "index_put", "index_copy", "scatter", "scatter_add", "scatter_reduce"}
)


@contextmanager
def _refused_by_torch() -> Iterator[None]:
    """Such as shapes that do not fit. That ends the proof too, but it is no limit of the prover."""
    try:
        yield
    except (NotImplementedError, torch.OutOfMemoryError):
        raise
    except (RuntimeError, IndexError) as error:
        raise Unsupported(f"{RAISED} {_in_brief(error)}") from error


def _in_brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


@cache
def _is_composite(func: OpOverload) -> bool:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    if func.namespace != "aten" or not torch._C._dispatch_has_kernel(func.name()):
        return False
    return has_kernel(func.name(), "CompositeImplicitAutograd") and not has_kernel(func.name(), "CPU")


def _written(func: OpOverload, arguments: dict[str, Any]) -> list[Tensor]:
    names = written_arguments(func)
    if arguments.get("training") and "running_mean" in arguments:  # batch norm's schema does not say so
        names = (*names, "running_mean", "running_var")
    return list(tensors_in([arguments[name] for name in dict.fromkeys(names)]))
