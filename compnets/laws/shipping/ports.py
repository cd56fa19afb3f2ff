"""A second implementation of a model, with a map between the two sets of weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torch import Tensor, nn

from compnets._support.errors import CompnetsError

State = dict[str, Tensor]


@dataclass(frozen=True, eq=False)
class Port:
    """A transform for `Equivalent`: it builds another implementation, and gives it the model's weights.

    >>> import compnets, torch
    >>> from collections import OrderedDict
    >>> ours = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU())
    >>> def theirs():
    ...     return torch.nn.Sequential(OrderedDict(fc=torch.nn.Linear(4, 4), act=torch.nn.GELU("tanh")))
    >>> port = compnets.Port(theirs, names={"0": "fc", "1": "act"})
    >>> subject = compnets.Subject(ours, example=torch.randn(3, 4))
    >>> report = compnets.check(subject, [compnets.Equivalent(port)])
    >>> report.results[0].counterexample.submodule
    '1'

    Args:
        factory: Makes the other implementation. It is called as the subject's model is.
        names: From paths of the model's submodules or tensors to the other's. The longest that fits renames a
            tensor, and submodules that it pairs are compared to find where the two part.
        convert: Changes the renamed state dictionary further, as by transposing or joining tensors. Written
            with torch's operators, it also tells how the gradients of the two correspond.
    """

    factory: Callable[[], nn.Module]
    names: Mapping[str, str] = field(default_factory=dict)
    convert: Callable[[State], State] | None = None

    def __call__(self, model: nn.Module) -> nn.Module:
        state, other = model.state_dict(), self.factory()
        device = next((value.device for value in state.values()), None)
        keys = other.to(device).load_state_dict(self.converted(state), strict=False)
        if keys.missing_keys:
            spare = f"; {', '.join(keys.unexpected_keys)} found no place" if keys.unexpected_keys else ""
            raise CompnetsError(f"the map gives no weight to {', '.join(keys.missing_keys)}{spare}")
        return other.train(model.training)

    def converted(self, state: State) -> State:
        """The model's state dictionary as the other takes it."""
        renamed = {_renamed(name, self.names): value for name, value in state.items()}
        return self.convert(renamed) if self.convert else renamed

    def counterparts(self, other: nn.Module) -> dict[str, nn.Module]:
        """The other's submodules, under the model's paths."""
        back = {theirs: ours for ours, theirs in self.names.items()}
        return {_renamed(path, back): part for path, part in other.named_modules()}


def _renamed(path: str, names: Mapping[str, str]) -> str:
    fitting = [old for old in names if path == old or path.startswith(f"{old}.")]
    if not fitting:
        return path
    old = max(fitting, key=len)
    return (names[old] + path.removeprefix(old)).lstrip(".")
