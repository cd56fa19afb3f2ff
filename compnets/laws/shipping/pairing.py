"""Which parameters of a second model stand for which of the first, so that gradients can be compared.

Each of the second model's parameters is taken as a function of the first's: a copy of one, or what a port's
`convert` makes of several. The chain rule then turns its gradient into theirs.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor, nn

from compnets._support.errors import USER_FAULTS
from compnets.engine.law import Tensors
from compnets.laws.shipping.ports import Port


@dataclass
class Pairing:
    stand_ins: Tensors  # for the first model's trainable parameters, by name
    theirs: list[Tensor] = field(default_factory=list)
    made: list[Tensor] = field(default_factory=list)  # each of `theirs`, as computed from the stand-ins
    partly: list[Tensor] = field(default_factory=list)  # computed from them too, and given no gradient

    @classmethod
    def of(cls, trainable: Mapping[str, Tensor]) -> "Pairing":
        return cls({name: each.detach().clone().requires_grad_() for name, each in trainable.items()})

    def add(self, theirs: Tensor, made: Tensor) -> None:
        if theirs.requires_grad and are_equal(theirs, made):
            self.theirs.append(theirs)
            self.made.append(made)
        else:
            self.partly.append(made)

    @cached_property
    def names(self) -> list[str]:
        """The first model's parameters whose whole gradient can be found from the second's."""
        whole, partly = (self._back(each, each) for each in (self.made, self.partly))
        return [name for name in whole if name not in partly]

    def pulled_back(self, gradients: Sequence[Tensor | None]) -> Tensors:
        """From those of `theirs`. A parameter that none of them reaches is left out."""
        pairs = [(made, each) for made, each in zip(self.made, gradients, strict=True) if each is not None]
        return self._back([made for made, _ in pairs], [each for _, each in pairs])

    def _back(self, made: list[Tensor], gradients: list[Tensor]) -> Tensors:
        if not made:
            return {}
        given = [each.detach().to_dense().to(value) for value, each in zip(made, gradients, strict=True)]
        found = torch.autograd.grad(made, [*self.stand_ins.values()], given, True, allow_unused=True)
        return {name: each for name, each in zip(self.stand_ins, found, strict=True) if each is not None}


def through_port(port: Port, model: nn.Module, trainable: Mapping[str, Tensor], other: nn.Module) -> Pairing:
    """It pairs nothing if `convert` cannot be differentiated."""
    pairing = Pairing.of(trainable)
    stand_ins = {id(trainable[name]): each for name, each in pairing.stand_ins.items()}
    try:
        with torch.enable_grad():
            state = {
                name: stand_ins.get(id(value), value.detach()).clone() if isinstance(value, Tensor) else value
                for name, value in model.state_dict(keep_vars=True).items()
            }
            converted = port.converted(state)
    except USER_FAULTS:
        return pairing
    # Tied parameters have two names, and keep what was loaded last.
    loaded = {
        id(each): (each, converted.get(name)) for name, each in other.state_dict(keep_vars=True).items()
    }
    for theirs, made in loaded.values():
        if isinstance(made, Tensor) and made.requires_grad:
            pairing.add(theirs, made)
    return pairing


def originals(ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> dict[str, str]:
    """For each of their tensors, the name of the one that it copies, at weights where no two are equal.

    Nothing is paired if any was computed. A weight that was folded into another, and is also still in use,
    gets only a part of its gradient.
    """
    found = {}
    for name, value in theirs.items():
        candidates: Iterable[str] = (name, *ours) if name in ours else ours
        original = next((each for each in candidates if are_equal(value, ours[each])), None)
        if original is None:
            return {}
        found[name] = original
    return found


def are_equal(theirs: Tensor, ours: Tensor) -> bool:
    """Also after a cast to a wider type."""
    is_plain = theirs.layout == ours.layout == torch.strided and not (theirs.is_quantized or theirs.is_meta)
    return is_plain and theirs.shape == ours.shape and bool((theirs.to(ours.device) == ours).all())
