"""Finding how a model that takes `tokens` or `features` is told which positions are padding."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from compnets._support.errors import CompnetsError
from compnets._support.tensors import is_finite
from compnets.engine.judge.comparison import Pair
from compnets.engine.sandbox.calling import Masked
from compnets.engine.sandbox.sandbox import Sandbox, Setting
from compnets.subjects.inputs import INPUT, Inputs
from compnets.subjects.modules import forward_of, parameters_of

PROBE_LENGTH = 8
DIGITS = 4  # of a leak's share that are more than rounding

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


def needs_mask(sandbox: Sandbox) -> bool:
    """Whether even an input without padding must come with a mask."""
    argument = _mask_argument(sandbox.module)
    required = argument is not None and argument.default is argument.empty
    return not sandbox.subject.call and (required or sandbox.subject.masked is not None)


def masked_call(sandbox: Sandbox) -> Masked | None:
    """The subject's `masked`, or else a call through the forward's own mask or lengths argument."""
    subject, argument = sandbox.subject, _mask_argument(sandbox.module)
    if known := sandbox.caller.masked or subject.masked:
        return known
    if subject.call or argument is None or subject.inputs is None:
        return None
    if argument.name in _LENGTHS:
        packs = any(isinstance(part, nn.RNNBase) for part in sandbox.module.modules())
        way = partial(_call_with_lengths, argument.name, packs)  # packing wants its lengths on the CPU
        works = argument.default is argument.empty or _leak(sandbox, subject.inputs, way) is not None
        return way if works else None
    senses = _MASKS.get(argument.name, (True, False))
    dtypes = (torch.long,) if argument.name == "attention_mask" else (torch.bool, torch.long)
    for dtype in dtypes:
        ways = [partial(_call, argument.name, real, dtype) for real in senses]
        leaks = [_leak(sandbox, subject.inputs, way) for way in ways]
        if any(leak is not None for leak in leaks):
            break
    else:  # it takes some other kind of mask; if it must have one, the search reports what it raises
        return ways[0] if argument.default is argument.empty else None
    # The usual sense of the name stands, unless the other works where it does not.
    usual, other = (torch.inf if leak is None else leak for leak in (leaks[0], leaks[-1]))
    only_other_works = other < usual and (other == 0 or usual == torch.inf)
    return ways[-1] if only_other_works else ways[0]


def _mask_argument(module: nn.Module) -> inspect.Parameter | None:
    later = list(parameters_of(forward_of(module)).values())[1:]
    known = [each for name in (*_LENGTHS, *_MASKS) for each in later if each.name == name]
    return next(iter(known + [each for each in later if "mask" in each.name]), None)


def _call(name: str, real: bool, dtype: torch.dtype, module: nn.Module, x: Tensor, mask: Tensor) -> Any:
    return module(x, **{name: (mask == real).to(dtype)})


def _call_with_lengths(name: str, on_cpu: bool, module: nn.Module, x: Tensor, mask: Tensor) -> Any:
    return module(x, **{name: mask.sum(1).cpu() if on_cpu else mask.sum(1)})


def _leak(sandbox: Sandbox, inputs: Inputs, way: Masked) -> float | None:
    """How much the first row's output changes with one padded position, as a share of its change with all."""
    length = inputs.shortest * -(-PROBE_LENGTH // inputs.shortest)
    length = min(length, inputs.max_len or length)
    x, other = inputs.draw(3, length, seed=0)
    mask = (torch.arange(length, device=sandbox.device) < max(length - 1, 1)).repeat(3, 1)
    mask[1] = True

    def first_output(values: dict[str, Tensor]) -> Tensor:
        returned = sandbox.caller.adapted(way(sandbox.module, values[INPUT], mask))
        return next(iter(sandbox.caller.outputs(returned).values()))

    sandbox.load(Setting())
    last_changed = torch.cat([x[:, :-1], other[:, -1:]], dim=1)
    try:
        outputs = [
            sandbox.run(first_output, sandbox.prepare({INPUT: each})) for each in (x, last_changed, other)
        ]
    except CompnetsError:
        return None
    if not all(map(is_finite, outputs)):
        return torch.inf
    base, padded, changed = map(_first_row_without_padding, outputs)
    response = Pair(base, changed).error
    return round(Pair(base, padded).error / response, DIGITS) if response else torch.inf


def _first_row_without_padding(y: Tensor) -> Tensor:
    return y[:1, :-1] if y.ndim > 2 and y.shape[1] > 1 else torch.atleast_1d(y)[:1]
