"""Finding how a model is told which positions are padding."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from compnets._support.errors import CompnetsError
from compnets.engine.bench import Bench, Masked, Setting
from compnets.engine.comparison import Comparison, is_finite

_LENGTHS = ("lengths", "length", "lens", "seq_lens", "seq_lengths", "input_lengths")
# Whether True marks a real position. People use the names with two entries in both ways.
_MASKS = {
    "attention_mask": (True,),
    "key_padding_mask": (False,),
    "src_key_padding_mask": (False,),
    "padding_mask": (False, True),
    "pad_mask": (False, True),
    "mask": (True, False),
}


def mask_argument(module: nn.Module) -> inspect.Parameter | None:
    try:
        later = list(inspect.signature(module.forward).parameters.values())[1:]
    except (TypeError, ValueError):  # a scripted forward has no signature
        return None
    known = [each for name in (*_LENGTHS, *_MASKS) for each in later if each.name == name]
    return next(iter(known + [each for each in later if "mask" in each.name]), None)


def needs_mask(bench: Bench) -> bool:
    """Whether even an input without padding must come with a mask."""
    argument = mask_argument(bench.module)
    required = argument is not None and argument.default is argument.empty
    return not bench.subject.call and (required or bench.subject.masked is not None)


def masked_call(bench: Bench) -> Masked | None:
    """The subject's `masked`, or else a call through the forward's own mask or lengths argument."""
    if bench.subject.masked:
        return bench.subject.masked
    if bench.subject.call or (argument := mask_argument(bench.module)) is None:
        return None
    senses = (True,) if argument.name in _LENGTHS else _MASKS.get(argument.name, (True, False))
    for dtype in (torch.long,) if argument.name == "attention_mask" else (torch.bool, torch.long):
        ways = [partial(_call, argument.name, real, dtype) for real in senses]
        leaks = [_leak(bench, way) for way in ways]
        if any(leak is not None for leak in leaks):
            break
    else:  # it takes some other kind of mask; if it must have one, the search reports what it raises
        return ways[0] if argument.default is argument.empty else None
    # The usual sense of the name stands, unless the other works where it does not.
    usual, other = (torch.inf if leak is None else leak for leak in (leaks[0], leaks[-1]))
    return ways[-1] if other < usual and (other == 0 or usual == torch.inf) else ways[0]


def _call(name: str, real: bool, dtype: torch.dtype, module: nn.Module, x: Tensor, mask: Tensor) -> Any:
    return module(x, **{name: mask.sum(1).cpu() if name in _LENGTHS else (mask == real).to(dtype)})


def _leak(bench: Bench, way: Masked) -> float | None:
    """How much the first output changes with one padded position, as a share of its change with all."""
    inputs = bench.subject.inputs
    length = min(inputs.shortest * -(-8 // inputs.shortest), inputs.max_len or 2**31)
    bench.load(Setting())
    x, other = map(bench.prepare, inputs.draw(3, length, seed=0))
    mask = (torch.arange(length, device=x.device) < max(length - 1, 1)).repeat(3, 1)
    mask[1] = True
    try:
        base, padded, changed = (
            bench.forward(each, via=lambda x: bench.call_masked(way, x, mask))
            for each in (x, torch.cat([x[:, :-1], other[:, -1:]], dim=1), other)
        )
    except CompnetsError:
        return None
    if not all(map(is_finite, (base, padded, changed))):
        return torch.inf
    base, padded, changed = (y[:1] for y in (base, padded, changed))
    if base.ndim > 2:
        base, padded, changed = (y[:, :-1] if y.shape[1] > 1 else y for y in (base, padded, changed))
    response = Comparison(base, changed, [])
    if not response.error:
        return torch.inf
    return round(Comparison(base, padded, []).error / response.error, 4)
