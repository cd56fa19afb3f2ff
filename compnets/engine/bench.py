"""The bench runs a model at chosen weights, mode and precision, and leaves it as it found it.

It works on the module itself, with each tensor's storage swapped for a copy. A deep copy would not do:
lambdas, hooks and adapters that close over the original would go on using the original's weights.
"""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from compnets._support.errors import USER_FAULTS, CompnetsError, describe
from compnets._support.randomness import seed_everything, seeded
from compnets.engine.interceptors import FLOAT32_EPS, Rewriter, is_real_or_complex, widened
from compnets.engine.snapshot import Snapshot
from compnets.engine.weights import Weights, jittered, unit
from compnets.subjects.subject import Subject

Mode = Literal["eval", "train"]
MODES: tuple[Mode, ...] = ("eval", "train")
Masked = Callable[[Any, Tensor, Tensor], Any]

_LARGE = 4_000_000  # parameters; above this, copying all weights before each forward costs too much


class ModelRaised(CompnetsError):
    """The model's own code raised on an input."""


class Inapplicable(Exception):
    """The trial says nothing about the law, for a reason that is no fault of the model."""


@dataclass(frozen=True)
class Setting:
    weights: Weights = Weights()  # noqa: RUF009 (frozen)
    mode: Mode = "eval"
    precision: torch.dtype | None = None  # narrower floats are widened to this
    jitter: float = 0.0
    jitter_seed: int = 0
    warm_up: int = 0


class Bench:
    def __init__(self, subject: Subject, module: nn.Module) -> None:
        self.subject = subject
        self.module = module
        self._pristine = Snapshot(module)
        self.trainable = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self.initial = {name: self._pristine.data[name] for name in self.trainable}
        self.large = sum(p.numel() for p in module.parameters()) > _LARGE
        tensors = list(self._pristine.data.values())
        self.device = tensors[0].device if tensors else torch.device("cpu")
        self.dtype = next((t.dtype for t in tensors if t.is_floating_point()), torch.get_default_dtype())
        self.precision = str(self.dtype).removeprefix("torch.")
        self.masked: Masked | None = None  # set for a model that cannot be called without a mask
        self._current = Setting()
        self._setting: Setting | None = None
        self._loaded: Snapshot = self._pristine
        self._resets: dict[str, Tensor] = {}
        self._untouched = False
        self._by_mode: dict[Mode, Snapshot] = {}
        self._own_train = any(
            getattr(part.train, "__func__", None) is not nn.Module.train for part in module.modules()
        )
        self._units = {name: unit(value) for name, value in self.initial.items()}
        self._values: tuple[Weights, dict[str, Tensor]] = Weights(), self.initial

    def values(self, weights: Weights) -> dict[str, Tensor]:
        if not _same(weights, self._values[0]):
            self._values = weights, weights.values(self.initial, self._units)
        return self._values[1]

    def load(self, setting: Setting, overrides: Mapping[str, Tensor] | None = None) -> None:
        """Put the model in a setting. `overrides` replaces tensors by name, as training would."""
        if overrides is None and self._setting and _same_setting(setting, self._setting):
            return
        values = {**self._pristine.data, **self.values(setting.weights), **(overrides or {})}
        if setting.precision or setting.jitter:
            generator = torch.Generator().manual_seed(setting.jitter_seed)
            values = {name: _rounded(value, setting, generator) for name, value in values.items()}
        self._setting, self._current = None, setting
        if known := self._by_mode.get(setting.mode):
            self._start_from(known, values)
        else:
            self._pristine.restore({name: value.clone() for name, value in values.items()})
            self.module.train(setting.mode == "train")
            self._remember()
            if not self._own_train:  # a `train` of the model's own may compute from the weights
                self._by_mode[setting.mode] = self._loaded
        if setting.warm_up:
            x, _ = self.subject.inputs.draw(1, setting.warm_up, seed=1)
            self.forward(
                self.prepare(x), watcher=Rewriter(setting.precision, None) if setting.precision else None
            )
            self._remember()
        self._setting, self._untouched = setting if overrides is None else None, True

    def _remember(self) -> None:
        """Make the present state the one from which each forward starts."""
        self._loaded = snapshot = Snapshot(self.module)
        self._resets = {
            n: data.clone() for n, data in snapshot.data.items() if self._is_reset(snapshot.tensors[n])
        }

    def _start_from(self, snapshot: Snapshot, values: Mapping[str, Tensor]) -> None:
        """The same for a module whose structure is known, without walking it again."""
        self._loaded, self._resets = snapshot, {}
        for name, value in values.items():
            if self._is_reset(snapshot.tensors[name]):
                self._resets[name] = value
            snapshot.data[name] = value.clone()
        snapshot.restore()

    def _is_reset(self, tensor: Tensor) -> bool:
        return not (self.large and isinstance(tensor, nn.Parameter))

    def left_traces(self) -> bool:
        """Whether the last forward changed the module, as a cache or a counter does."""
        same = (torch.equal(self._loaded.data[name], value) for name, value in self._resets.items())
        return self._loaded.outdated() or not all(same)

    def state(self) -> dict[str, Tensor]:
        """The tensors as the last forward left them, where their shapes stayed the same."""
        now, before = Snapshot(self.module).data, self._pristine.data
        return {name: now[name] for name in before if name in now and now[name].shape == before[name].shape}

    def prepare(self, x: Tensor) -> Tensor:
        """An input on the model's device, in the precision of the current setting."""
        if not x.is_floating_point():
            return x.to(self.device)
        setting = self._current
        x = x.to(self.device, self.dtype).to(widened(self.dtype, setting.precision))
        if not setting.jitter:
            return x
        # One seed for all inputs: values that two inputs share stay shared.
        size = max(setting.jitter, FLOAT32_EPS)
        return jittered(x, size, torch.Generator().manual_seed(setting.jitter_seed))

    def call(self, x: Tensor) -> Any:
        """The model's bare forward, through the subject's adapters."""
        subject = self.subject
        if self.masked:
            y = self.masked(self.module, x, torch.ones(x.shape[:2], dtype=torch.bool, device=x.device))
        else:
            y = subject.call(self.module, x) if subject.call else self.module(x)
        return subject.output(y) if subject.output else y

    def call_masked(self, masked: Masked, x: Tensor, mask: Tensor) -> Tensor:
        return self.picked(masked(self.module, x, mask), x)

    def picked(self, returned: Any, x: Tensor) -> Tensor:
        """The tensor to check, from what the module or a stand-in for it returned."""
        adapter = self.subject.output
        return checked(adapter(returned) if adapter else returned, x)

    def forward(
        self,
        x: Tensor,
        seed: int = 0,
        watcher: AbstractContextManager[Any] | None = None,
        via: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """The output for `x`, from the loaded state and with seeded randomness, whatever ran before.

        `via` runs in place of `call`, for a law that uses the module in another way.
        """
        if not self._untouched:
            self._loaded.restore()
            if self._resets:
                torch._foreach_copy_(
                    [self._loaded.data[name] for name in self._resets], [*self._resets.values()]
                )
        self._untouched = False
        seed_everything(seed)
        mode = self._current.mode
        try:
            # Eval without gradients and train with them, as in use: the two take different kernels.
            with _default_dtype(self._current.precision), torch.set_grad_enabled(mode == "train"):
                argument = x.clone()
                with watcher or nullcontext():
                    y = (via or self.call)(argument)
        except CompnetsError:
            raise
        except USER_FAULTS as error:
            if mode == "train" and str(error).startswith("Expected more than 1 "):
                raise Inapplicable("a norm layer cannot train on a single value") from error
            raise ModelRaised(
                f"the model raised on an input of shape {list(x.shape)} in {mode} mode: {describe(error)}"
            ) from error
        return y if via else checked(y, x)


@contextmanager
def open_bench(subject: Subject, seed: int) -> Iterator[Bench]:
    with ExitStack() as undo:
        undo.enter_context(seeded(seed))
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        module = _build(subject)
        bench = Bench(subject, module)
        for part in module.modules():  # scripted modules keep the flag outside their attributes
            undo.callback(setattr, part, "training", part.training)
        for parameter in module.parameters():
            undo.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        undo.callback(bench._pristine.restore)
        if not bench.large:  # threads only slow small operations, badly so beside other test workers
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        yield bench


def _build(subject: Subject) -> nn.Module:
    try:
        module = subject.model if isinstance(subject.model, nn.Module) else subject.model()
    except CompnetsError:
        raise
    except USER_FAULTS as error:
        raise CompnetsError(f"building the model without arguments failed with {describe(error)}") from error
    if not isinstance(module, nn.Module):
        raise CompnetsError(f"the factory returned {type(module).__name__}, not a torch.nn.Module")
    if any(is_lazy(tensor) for tensor in (*module.parameters(), *module.buffers())):
        module = copy.deepcopy(module) if module is subject.model else module
        _materialise(subject, module)
    return module


def _materialise(subject: Subject, module: nn.Module) -> None:
    """Lazy layers make their weights in their first forward."""
    inputs = subject.inputs
    x, _ = inputs.draw(2, inputs.max_len or inputs.shortest * 16, seed=0)
    try:
        subject.call(module, x) if subject.call else module(x)
    except USER_FAULTS as error:
        raise ModelRaised(f"the model raised in its first forward: {describe(error)}") from error


def checked(y: object, x: Tensor) -> Tensor:
    if not isinstance(y, Tensor):
        raise CompnetsError(
            f"the output has the wrong shape: it is {type(y).__name__}, not a [batch, time, ...] tensor. "
            "Pick the tensor with Subject(..., output=lambda returned: ...)"
        )
    if y.ndim == 0 or len(y) != len(x):
        raise CompnetsError(
            f"the output has the wrong shape: an input of shape {list(x.shape)} gave {list(y.shape)}, "
            f"but axis 0 must be the batch of {len(x)}. Rearrange it with Subject(..., output=...)"
        )
    return torch.view_as_real(y.resolve_conj()) if y.is_complex() else y.clone()


@contextmanager
def _default_dtype(dtype: torch.dtype | None) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype or before)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def _rounded(value: Tensor, setting: Setting, generator: torch.Generator) -> Tensor:
    wide = value.to(widened(value.dtype, setting.precision))
    if not (setting.jitter and is_real_or_complex(value.dtype)):
        return wide
    return jittered(wide, max(setting.jitter, torch.finfo(value.dtype).eps), generator)


def _same(a: Weights, b: Weights) -> bool:
    return a is b or (not a.saved and not b.saved and a == b)


def _same_setting(a: Setting, b: Setting) -> bool:
    rest = ("mode", "precision", "jitter", "jitter_seed", "warm_up")
    return _same(a.weights, b.weights) and all(getattr(a, name) == getattr(b, name) for name in rest)
