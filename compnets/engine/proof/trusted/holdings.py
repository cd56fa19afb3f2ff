"""The tensors that a model holds from before the call: which are constants, and which may be anything."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, UntypedStorage, nn

from compnets.engine.proof.trusted.stops import ACTIVATION_BOUND, Place, Stop, here
from compnets.engine.sandbox.flex.blocks import is_a_block_list
from compnets.engine.sandbox.snapshot import Snapshot

REGISTRIES = ("_parameters", "_buffers", "_modules")
_OUTSIDE = "tensors held outside the module"
_NAMES_SHOWN = 4

Held = str | UntypedStorage  # an attribute's path, or the memory of a tensor that is no attribute


@dataclass
class History:
    """What a model's traces share. A call in one mode or at one shape can change what another reads."""

    changing: set[Held] = field(default_factory=set)  # tensors that were seen to change
    constants: set[Held] = field(default_factory=set)  # tensors that a finished trace took for constants
    read: set[str] = field(default_factory=set)  # attributes, as an earlier call left them
    written: set[str] = field(default_factory=set)
    # All that the module holds as a call starts, if that is known without walking it again.
    held: Callable[[], Mapping[str, Tensor]] | None = None

    def switch_modes(self, module: nn.Module) -> None:
        """A `train` of the model's own may compute tensors from the weights, and those are no constants."""
        before = {name: (tensor, _version(tensor)) for name, tensor in _tensors(module).items()}
        module.train(not module.training)
        module.train(not module.training)
        for name, tensor in _tensors(module).items():
            was, version = before.get(name, (None, None))
            if tensor is not was or _version(tensor) != version:
                self.changing.add(name)


class Holdings:
    """Decides which held tensors are constants. It is shared by the runs of one trace, and learns from them.

    Parameters are arbitrary, even when zero or frozen. So is a tensor that a call changes, and one with the
    same value throughout, which is a gate, a counter or a statistic that has not moved yet. The rest are
    masks and tables: constants, which the proof names among its assumptions.
    """

    def __init__(self, module: nn.Module, history: History) -> None:
        self.history = history
        self.learned: Stop | None = None  # the last run took for a constant what may not be one
        self.contradicted: str | None = None  # so did an earlier trace, which cannot be taken back
        self._weights = {
            parameter.untyped_storage() for parameter in module.parameters() if is_plain(parameter)
        }
        self._names: dict[UntypedStorage, str] = {}
        for name, tensor in _tensors(module, history.held).items():
            self._names.setdefault(tensor.untyped_storage(), name)
        self._constants: set[UntypedStorage] = set()
        self._originals: dict[UntypedStorage, UntypedStorage] = {}

    def holds(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._names or tensor.untyped_storage() in self._weights

    def owns_memory(self, tensor: Tensor) -> bool:
        """Memory that is shared with NumPy cannot be resized. Nor can weights that are mapped from a file."""
        storage = tensor.untyped_storage()
        return storage.resizable() or (self.holds(tensor) and self._names.get(storage) != _OUTSIDE)

    def kind_of(self, tensor: Tensor) -> Literal["constant", "arbitrary", "huge"]:
        """A huge one is arbitrary too, and may hold a mask's value."""
        storage = tensor.untyped_storage()
        if storage in self._constants:
            return "constant"
        if not self.holds(tensor):
            # It may be a global, or the result of code that the prover did not see. A second run tells.
            self._names[storage] = _OUTSIDE
            self.learned = Stop("a tensor appears that no operator was seen to make", here("its first use"))
        base = tensor._base if tensor._base is not None else tensor
        if isinstance(base, nn.Parameter) or base.requires_grad or tensor.is_meta:
            self._weights.add(storage)
        if storage in self._weights:
            return "arbitrary"
        values = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storage)
        extreme = values.is_floating_point() and not bool((values.abs() < ACTIVATION_BOUND).all())
        uniform = bool((values == values[:1]).all()) and not is_a_block_list(storage)
        if self._key(storage) in self.history.changing or (uniform and not extreme and len(values)):
            return "huge" if extreme else "arbitrary"
        self._constants.add(storage)
        return "constant"

    def will_write(self, tensor: Tensor) -> None:
        if self.holds(tensor):
            storage = tensor.untyped_storage()
            if storage not in self._originals and not tensor.is_meta:
                self._originals[storage] = storage.clone()
            self.changes(tensor)

    def changes(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage in self._constants:
            self._constants.remove(storage)
            self.learned = Stop("the model keeps changing its tensors", Place(self._names[storage]))
        if self._key(storage) in self.history.constants:
            self.contradicted = self._names.get(storage, _OUTSIDE)
        self.history.changing.add(self._key(storage))

    def _key(self, storage: UntypedStorage) -> Held:
        name = self._names.get(storage, _OUTSIDE)
        return storage if name == _OUTSIDE else name

    def finish(self) -> None:
        self.history.constants |= set(map(self._key, self._constants))

    def restore(self) -> None:
        while self._originals:
            storage, original = self._originals.popitem()
            if storage.nbytes() == original.nbytes():
                storage.copy_(original)

    def assumptions(self) -> list[str]:
        names = sorted({re.sub(r"\.\d+\.", ".*.", self._names[storage]) for storage in self._constants})
        if not names:
            return []
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        return [f"these are constants, not weights: {', '.join(names[:_NAMES_SHOWN])}{more}"]


def is_plain(tensor: Tensor) -> bool:
    wrapped = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return tensor.layout == torch.strided and not (
        wrapped or tensor.is_nested or tensor.is_quantized or nn.parameter.is_lazy(tensor)
    )


def attributes(module: nn.Module) -> dict[str, Any]:
    own = dict(object.__getattribute__(module, "__dict__"))
    for registry in REGISTRIES:
        own.update(own.pop(registry).items())
    return own


def _tensors(module: nn.Module, held: Callable[[], Mapping[str, Tensor]] | None = None) -> dict[str, Tensor]:
    """By path: the attributes, and what lies within lists and caches."""
    direct = {
        f"{prefix}.{name}".lstrip("."): value
        for prefix, part in module.named_modules()
        for name, value in attributes(part).items()
        if isinstance(value, Tensor)
    }
    nested = held() if held else Snapshot(module).tensors
    return {name: value for name, value in (direct | dict(nested)).items() if is_plain(value)}


def _version(tensor: Tensor) -> tuple[int, int]:
    return id(tensor.untyped_storage()), 0 if tensor.is_inference() else tensor._version
