"""A simulated accelerator, for finding tensors made on the wrong device on a machine that has none.

The tensors stay on the CPU and keep their values, so branches on data work, as they would not on torch's
meta device. Those "on the accelerator" are only marked, and say that their device is `cpu:1`.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

SIMULATED = torch.device("cpu", 1)

# These take a CPU tensor beside one on an accelerator: for its shape, as a count, or to copy it.
_MAY_MIX = {
    "copy_",
    "_foreach_copy_",
    "view_as",
    "reshape_as",
    "expand_as",
    "resize_as_",
    "new_tensor",
    "tensor_split",
    "ctc_loss",
    "_has_compatible_shallow_copy_type",
    "is_same_size",
    "lstm",
    "gru",
    "rnn_tanh",
    "rnn_relu",
}
_INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
_PACKING = {"_pack_padded_sequence", "_pad_packed_sequence"}  # their lengths stay on the CPU


class WrongDevice(RuntimeError):
    """What an accelerator would refuse."""


class SimulatedDevice(TorchFunctionMode):
    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        super().__init__()
        self._marked = WeakIdKeyDictionary()
        self.mark(list(tensors))

    def mark(self, value: Any) -> None:
        for tensor in _tensors(value):
            self._marked[tensor] = True

    def holds(self, tensor: Tensor) -> bool:
        return tensor in self._marked

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        attribute = (
            getattr(getattr(func, "__self__", None), "__name__", "")
            if name in ("__get__", "__set__")
            else None
        )
        tensors = _tensors((args, kwargs))
        there = any(map(self.holds, tensors))
        if attribute == "device" and there:
            return SIMULATED
        if name in ("numpy", "__array__") and there:
            raise WrongDevice("a tensor on the model's device is turned into a NumPy array without .cpu()")
        if name == "cuda":
            raise WrongDevice(".cuda() ties the model to one kind of device")
        asked = self._device_asked(name, args, kwargs)
        if asked is None and there and attribute is None and name not in _MAY_MIX | _PACKING:
            self._require_one_device(name, args, tensors)
        result = func(*args, **kwargs)
        if attribute == "data" and name == "__set__" and self.holds(args[1]):
            self.mark(args[0])
        if asked is not None:
            # A move is a copy, so that the tensor it came from stays where it was.
            result = tree_map_only(
                Tensor,
                lambda t: t.clone() if any(t is s for s in tensors) and self.holds(t) != asked else t,
                result,
            )
        if there if asked is None else asked:
            fresh = [
                t
                for t in _tensors(result[0] if name in _PACKING else result)
                if not any(t is s for s in tensors)
            ]
            self.mark(fresh)
        return result

    def _device_asked(self, name: str, args: Any, kwargs: dict[str, Any]) -> bool | None:
        """True if the call asks for the accelerator, False if for the CPU, and None if it does not say."""
        if name == "cpu" or (name == "type" and len(args) > 1 and not isinstance(args[1], torch.dtype)):
            return False
        if name == "_parse_to":
            return None
        wanted = [kwargs.get("device"), *(args[1:2] if name in ("to", "type_as") else ())]
        for device in wanted:
            if isinstance(device, Tensor):
                return self.holds(device)
            if isinstance(device, torch.device | str):
                return torch.device(device) == SIMULATED
        return None

    def _require_one_device(self, name: str, args: Any, tensors: list[Tensor]) -> None:
        if name in _INDEXING and self.holds(
            args[0]
        ):  # indices may be on the CPU, and so may values copied into a slice
            tensors = _tensors(args[2:]) if _tensors(args[1]) else []
        elif name == "__setitem__":
            tensors = [args[0], *_tensors(args[1])] if any(map(self.holds, _tensors(args[1]))) else []
        if stray := [t for t in tensors if t.ndim and not self.holds(t)]:
            raise WrongDevice(
                f"{name.strip('_')} mixes the model's device with a CPU tensor of shape "
                f"{list(stray[0].shape)}"
            )


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]
