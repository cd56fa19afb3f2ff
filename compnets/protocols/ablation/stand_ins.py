"""The parameter-matched control: plain MLPs in the place of a model's components."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from compnets._support.components import Component, bypass_of, find, keep_off_fast_paths
from compnets._support.errors import CompnetsError


class _WithStandIns(nn.Module):
    def __init__(self, model: nn.Module, stand_ins: nn.ModuleList) -> None:
        super().__init__()
        self.model, self.stand_ins = model, stand_ins

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)


def with_stand_ins(
    model: nn.Module, components: Iterable[Component], run: Callable[[], Any], *, wrap: bool
) -> nn.Module:
    """Replace each component by its bypass plus a plain per-position MLP with as many parameters.

    `run` calls the model once. The MLPs belong to a wrapper around the model, or without `wrap` to itself.
    """
    stand_ins = nn.ModuleList()
    found = [(part, component) for component in components for part in find(model, component)]
    seen: dict[nn.Module, tuple[Any, Any]] = {}
    with ExitStack() as hooks, torch.no_grad():
        for part, _ in found:
            hooks.enter_context(
                part.register_forward_hook(lambda m, args, out: seen.update({m: (args, out)}))
            )
        model.eval()
        run()
    for part, component in found:
        args, output = seen.get(part, ((), None))
        given, made = args[0] if args else None, output[0] if isinstance(output, tuple) else output
        if not (
            isinstance(given, Tensor)
            and given.is_floating_point()
            and isinstance(made, Tensor)
            and given.shape[:-1] == made.shape[:-1]
        ):
            raise CompnetsError(
                f"no MLP can stand in for {component.path}; give control= a factory of your own"
            )
        wide, narrow = given.shape[-1], made.shape[-1]
        hidden = max(
            1,
            round(
                (sum(p.numel() for p in part.parameters() if p.requires_grad) - narrow) / (wide + narrow + 1)
            ),
        )
        mlp = nn.Sequential(nn.Linear(wide, hidden), nn.GELU(), nn.Linear(hidden, narrow)).to(given.dtype)
        stand_ins.append(mlp)
        keep_off_fast_paths(part)
        vars(part)["forward"] = partial(_stand_in, bypass_of(part, component), mlp)
    if wrap:
        return _WithStandIns(model, stand_ins)
    model.add_module("stand_ins", stand_ins)
    return model


def _stand_in(bypass: Callable[..., Any], mlp: nn.Module, *args: Any, **kwargs: Any) -> Any:
    output = bypass(*args, **kwargs)
    return (output[0] + mlp(args[0]), *output[1:]) if isinstance(output, tuple) else output + mlp(args[0])
