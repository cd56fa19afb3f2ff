"""The sandbox runs a model at chosen weights, mode and precision, and leaves it as it found it.

It works on the module itself, with each tensor's storage swapped for a copy. A deep copy would not do:
lambdas, hooks and adapters that close over the original would go on using the original's weights.
"""

import copy
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parameter import is_lazy

from compnets._support.devices import without_tf32
from compnets._support.errors import USER_FAULTS, CompnetsError, describe
from compnets._support.randomness import seed_everything, seeded
from compnets._support.workers import overdue
from compnets.engine.sandbox.calling import Caller, Misfit
from compnets.engine.sandbox.options import Options
from compnets.engine.sandbox.rewriter import FLOAT32_EPS, Rewriter, is_real_or_complex, widened
from compnets.engine.sandbox.snapshot import Snapshot
from compnets.engine.sandbox.watchdog import Overdue, Watchdog
from compnets.engine.sandbox.weights import OPEN, Weights, jittered, unit
from compnets.engine.sandbox.working_copy import WorkingCopy
from compnets.subjects.display import show_shapes
from compnets.subjects.leaves import Tensors
from compnets.subjects.modules import build
from compnets.subjects.subject import Subject, adapters_of

Mode = Literal["eval", "train"]
MODES: tuple[Mode, ...] = ("eval", "train")
# People train and serve in half precision in two ways: the model is cast, or it runs under autocast.
Half = Literal["", "bfloat16", "autocast"]
HALVES: tuple[Half, ...] = ("bfloat16", "autocast")
Returned = TypeVar("Returned")
Watcher = AbstractContextManager[Any]

LARGE = 4_000_000  # parameters; above this, copying all weights before each forward costs too much
_WITHOUT_FLOAT64 = ("mps",)
_HIGHER_ORDER = re.compile(r"no rule registered for (?:HOP|HigherOrderOperator) (\w+) and mode <compnets")


class ModelRaised(CompnetsError):
    """The model's own code raised on an input."""


class Inapplicable(Exception):
    """The trial says nothing about the law, for a reason that is no fault of the model."""


class TimedOut(BaseException):
    """It ends the whole check, so it passes every handler that goes on after a crash."""


class OutOfMemory(BaseException):
    """It ends the check too. Taken for the model's own limit, it would tie a verdict to what was free."""


@dataclass(frozen=True)
class Setting:
    weights: Weights = Weights()  # noqa: RUF009 (frozen)
    mode: Mode = "eval"
    precision: torch.dtype | None = None  # narrower floats are widened to this
    jitter: float = 0.0
    jitter_seed: int = 0
    warm_up: int = 0  # the length of an earlier call whose traces stay in the model
    history: Callable[[], None] | None = None  # runs once the weights are in place, and its traces stay
    half: Half = ""

    def same_as(self, other: "Setting") -> bool:
        rest = replace(self, weights=Weights()) == replace(other, weights=Weights())
        return rest and self.weights.same_as(other.weights)


class Sandbox:
    is_weightless = False

    def __init__(self, subject: Subject, module: nn.Module, caller: Caller, options: Options) -> None:
        self.subject, self.module, self.caller = subject, module, caller
        self.options, self.watchdog = options, Watchdog(options.timeout)
        self._reached = [*adapters_of(subject), *(subject.example,) * bool(caller.form.sealed)]
        self.pristine = Snapshot(module, self._reached)
        learned = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self.trainable = {name: p for name, p in learned.items() if p.layout == torch.strided}
        self.sparse = [name for name in learned if name not in self.trainable]  # these are never moved
        self.initial = {name: self.pristine.data[name] for name in self.trainable}
        self.movable = self.initial | {name: self.pristine.data[name] for name in _running_statistics(module)}
        self.large = sum(p.numel() for p in module.parameters()) > LARGE
        tensors = list(self.pristine.data.values())
        self.device = options.device or next((t.device for t in tensors), caller.device)
        self.dtype = next((t.dtype for t in tensors if t.is_floating_point()), caller.dtype)
        self.precision = str(self.dtype).removeprefix("torch.")
        self.has_float64 = self.device.type not in _WITHOUT_FLOAT64
        self.earlier_input: Callable[[int], Tensors] | None = None  # for a warm-up; the profile sets it
        self.setting = Setting()
        self._is_loaded = False
        self._start = self.pristine  # from which each forward starts
        self._resets: dict[str, Tensor] = {}
        self._working = WorkingCopy({**self.trainable} if self.large else {})
        self._others: dict[str, Tensor] = {}  # the loaded values of all other tensors
        self._untouched = False
        self._start_by_mode: dict[Mode, Snapshot] = {}
        self._has_own_train = any(map(_has_own_train, module.modules()))
        self.units = {name: unit(value) for name, value in self.movable.items()}
        self._values: tuple[Weights, dict[str, Tensor]] = Weights(), self.movable

    # Putting the model in a setting

    def values(self, weights: Weights) -> dict[str, Tensor]:
        if not weights.same_as(self._values[0]):
            self._values = weights, dict(weights.values(self.movable, self.units))
        return self._values[1]

    def load(self, setting: Setting, overrides: Mapping[str, Tensor] | None = None) -> None:
        """`overrides` replaces tensors by name, as training would."""
        if overrides is None and self._is_loaded and setting.same_as(self.setting):
            return
        is_filled = (
            self._is_loaded
            and overrides is None
            and setting.same_as(replace(self.setting, mode=setting.mode))
        )
        self._is_loaded, self.setting = False, setting
        if not (is_filled and self._working.is_as_filled()):
            self._others = self._working.fill(self._tensors_of(setting, overrides or {}))
        data = {name: value.clone() for name, value in self._others.items()} | self._working.tensors
        if known := self._start_by_mode.get(
            setting.mode
        ):  # its structure is known, so it is not walked again
            self._start, known.data = known, known.data | data
            self._resets = {n: value for n, value in self._others.items() if self._is_reset(known.tensors[n])}
            known.restore()
        else:
            self.pristine.restore(data)
            self.module.train(setting.mode == "train")
            self._start_from_here()
            if not self._has_own_train:  # a `train` of the model's own may compute from the weights
                self._start_by_mode[setting.mode] = self._start
                self._start.data |= self._working.tensors
        if setting.weights.gates:
            self._open(setting.weights.gates)
        self._untouched = True
        if setting.warm_up and self.earlier_input:
            watcher = Rewriter(setting.precision) if setting.precision else None
            self.forward(self.prepare(self.earlier_input(setting.warm_up)), watcher=watcher)
            self._start_from_here()
        if setting.history:
            with default_dtype(setting.precision):
                setting.history()
            self.module.train(setting.mode == "train")
            self._start_from_here()
        self._is_loaded, self._untouched = overrides is None, True

    def reset(self, seed: int) -> None:
        """Undo whatever ran since the setting was loaded, and seed the random streams."""
        if not self._untouched:
            self._start.restore()
            if self._resets:
                torch._foreach_copy_(
                    [self._start.data[name] for name in self._resets], [*self._resets.values()]
                )
        self._untouched = False
        seed_everything(seed)

    def _open(self, gates: tuple[str, ...]) -> None:
        for gate in gates:
            path, _, name = gate.rpartition(".")
            with suppress(AttributeError):  # a saved case may name one that is gone
                part = self.module.get_submodule(path)
                if isinstance(zero := getattr(part, name), Tensor):
                    zero.data = torch.full_like(zero, OPEN)
                elif isinstance(zero, float):
                    setattr(part, name, OPEN)
        self._start_from_here()

    def _start_from_here(self) -> None:
        self._start = start = Snapshot(self.module, self._reached)
        self._resets = {n: data.clone() for n, data in start.data.items() if self._is_reset(start.tensors[n])}

    def _tensors_of(self, setting: Setting, overrides: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        moved = (
            setting.weights.values(self.movable, self.units)
            if self.large
            else self.values(setting.weights).items()
        )
        fixed = ((name, value) for name, value in self.pristine.data.items() if name not in self.movable)
        generator = torch.Generator().manual_seed(setting.jitter_seed)
        is_rounded = setting.precision or setting.jitter or setting.half == "bfloat16"
        for name, value in chain(moved, fixed):
            value = overrides.get(name, value)
            yield name, _rounded(value, setting, generator) if is_rounded else value

    def _is_reset(self, tensor: Tensor) -> bool:
        return tensor.layout == torch.strided and not (self.large and isinstance(tensor, nn.Parameter))

    # Running it

    def prepare(self, values: Tensors) -> Tensors:
        """Inputs on the model's device, in the precision of the current setting."""
        return {name: self._prepared(name, value) for name, value in values.items()}

    def _prepared(self, name: str, x: Tensor) -> Tensor:
        if not is_real_or_complex(x.dtype):
            return x if name in self.caller.stay_on_cpu else x.to(self.device)
        own = self.caller.dtypes.get(name, self.dtype)
        x = x.to(self.device, _halved(own, self.setting)).to(widened(own, self.setting.precision))
        if not self.setting.jitter:
            return x
        # One seed for all inputs: values that two inputs share stay shared.
        generator = torch.Generator().manual_seed(self.setting.jitter_seed)
        return jittered(x, max(self.setting.jitter, FLOAT32_EPS), generator)

    def call(self, values: Tensors) -> Tensors:
        """The bare forward, from whatever state the module is in."""
        return self.caller.outputs(self.caller.returned(self.module, values))

    def forward(self, values: Tensors, seed: int = 0, watcher: Watcher | None = None) -> Tensors:
        """The outputs, from the loaded state and with seeded randomness, whatever ran before."""
        return self.run(self.call, values, seed, watcher)

    def returned(self, values: Tensors) -> Any:
        """Like `forward`, in the form in which the model returns it."""
        return self.run(partial(self.caller.returned, self.module), values)

    def run(
        self,
        function: Callable[[Tensors], Returned],
        values: Tensors,
        seed: int = 0,
        watcher: Watcher | None = None,
    ) -> Returned:
        """Like `forward`, for a law that uses the module in another way."""
        self.reset(seed)
        mode = self.setting.mode
        arguments = {name: value.clone() for name, value in values.items()}
        # Eval without gradients and train with them, as in use: the two take different kernels.
        with (
            default_dtype(self.setting.precision),
            torch.set_grad_enabled(mode == "train"),
            self.autocast(),
            self.guarded(values),
            watcher or nullcontext(),
        ):
            return function(arguments)

    def autocast(self) -> Watcher:
        if self.setting.half != "autocast":
            return nullcontext()
        return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False)

    @contextmanager
    def guarded(self, values: Tensors) -> Iterator[None]:
        """Round the model's own code: whatever ends it comes out with the shapes that it was given."""
        case = f"on {show_shapes(values)} in {self.setting.mode} mode"
        try:
            self.watchdog.start(case)
            try:
                yield
            finally:
                self.watchdog.stop()
        except Overdue:
            raise TimedOut(overdue(self.watchdog.seconds, case)) from None
        except KeyboardInterrupt as interruption:
            interruption.add_note(case)
            raise
        except (CompnetsError, Inapplicable):
            raise
        except Misfit as error:
            raise Inapplicable(str(error)) from None
        except torch.OutOfMemoryError:
            raise OutOfMemory(f"the device ran out of memory {case}. Free some, or give --max-len") from None
        except USER_FAULTS as error:
            if str(error).startswith("Expected more than 1 "):
                raise Inapplicable("a norm layer cannot take the statistics of a single value") from error
            if found := _HIGHER_ORDER.search(str(error)):
                raise CompnetsError(
                    f"the model calls {found[1]}, an operator that takes a function, which compnets cannot "
                    "follow. Check a form of it without that, such as one with a Python loop"
                ) from error
            raise ModelRaised(f"the model raised {case}: {describe(error)}") from error

    # Looking at it

    def held(self) -> Mapping[str, Tensor]:
        """By path, the tensors that the model can reach as a forward starts."""
        return self._start.tensors

    def left_traces(self) -> bool:
        """Whether the last forward changed the module, as a cache or a counter does."""
        same = (torch.equal(self._start.data[name], value) for name, value in self._resets.items())
        return self._start.outdated() or not all(same)

    def state(self) -> dict[str, Tensor]:
        """The tensors as the last forward left them, where their shapes stayed the same."""
        now, before = Snapshot(self.module).data, self.pristine.data
        return {name: now[name] for name in before if name in now and now[name].shape == before[name].shape}

    def clear_gradients(self) -> None:
        for parameter in self.trainable.values():
            parameter.grad = None


@contextmanager
def open_sandbox(subject: Subject, options: Options) -> Iterator[Sandbox]:
    with ExitStack() as undo:
        undo.enter_context(seeded(options.seed))
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(without_tf32())
        module = build(subject.model)
        caller = Caller(subject, module, options.seed)
        if any(is_lazy(tensor) for tensor in (*module.parameters(), *module.buffers())):
            module = copy.deepcopy(module) if module is subject.model else module
            _materialise(module, caller)
        for part in module.modules():  # scripted modules keep the flag outside their attributes
            undo.callback(setattr, part, "training", part.training)
        for parameter in module.parameters():
            undo.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
            # These run once a gradient is complete. An optimiser that steps there would also clear it.
            if hooks := parameter._post_accumulate_grad_hooks:
                undo.callback(hooks.update, dict(hooks))
                hooks.clear()
        if options.device:
            undo.callback(Snapshot(module).restore)
            module.to(options.device)
        sandbox = Sandbox(subject, module, caller, options)
        undo.callback(sandbox.pristine.restore)
        if not sandbox.large:  # threads only slow small operations, badly so beside other test workers
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        undo.enter_context(sandbox.watchdog.watching())
        yield sandbox


def _materialise(module: nn.Module, caller: Caller) -> None:
    """Lazy layers make their weights in their first forward."""
    try:
        caller.returned(module, caller.first_call())
    except USER_FAULTS as error:
        raise ModelRaised(f"the model raised in its first forward: {describe(error)}") from error


def _has_own_train(part: nn.Module) -> bool:
    """That of transformers only switches between kernels from the hub, if the model uses any."""
    own = getattr(part.train, "__func__", None)
    is_plain = getattr(own, "__qualname__", "") == "PreTrainedModel.train" and not getattr(
        part, "use_kernels", 0
    )
    return own is not nn.Module.train and not is_plain


def _running_statistics(module: nn.Module) -> Iterator[str]:
    """Training moves these as it moves the weights, and at 0 and 1 they hide a wrong formula."""
    for path, part in module.named_modules():
        if isinstance(part, _NormBase) and part.running_mean is not None:
            yield from (f"{path}.{name}".lstrip(".") for name in ("running_mean", "running_var"))


@contextmanager
def default_dtype(dtype: torch.dtype | None) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype or before)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def _halved(dtype: torch.dtype, setting: Setting) -> torch.dtype:
    return torch.bfloat16 if setting.half == "bfloat16" and dtype.is_floating_point else dtype


def _rounded(value: Tensor, setting: Setting, generator: torch.Generator) -> Tensor:
    value = value.to(_halved(value.dtype, setting))
    wide = value.to(widened(value.dtype, setting.precision))
    if not (setting.jitter and is_real_or_complex(value.dtype) and value.layout == torch.strided):
        return wide
    return jittered(wide, max(setting.jitter, torch.finfo(value.dtype).eps), generator)
