"""When a model reads ahead in a plain way, the form of `Causal` that it does obey."""

from contextlib import suppress

import torch
from torch import Tensor

from compnets._support.errors import CompnetsError
from compnets.engine.judge.access import ByRow
from compnets.engine.law import Inapplicable, Mode, Profile
from compnets.engine.proof.tracer import Labelled, Tracer
from compnets.subjects.axes import TIME

FIRST_LENGTH = 67
MOST_OPERATIONS = 3000  # at that length; a model with more loops over its positions, and gets no longer trace


def law_that_holds(profile: Profile, axis: str, modes: tuple[Mode, ...]) -> str:
    """It rests on a proof at one length, so it is only advice."""
    for length in dict.fromkeys((profile.resizer.nearest(axis, FIRST_LENGTH), profile.sizes[axis][-1])):
        last, operations = None, 0
        with suppress(CompnetsError, Inapplicable):
            last, operations = _last_read(profile, axis, length, modes)
        if last is not None and (found := _shape_of(last)):
            option, value, words = found
            law = f"Causal({'' if axis == TIME else f'{axis!r}, '}{option}={value})"
            flag = f"--law causal{'' if axis == TIME else f'={axis}'},{option}={value}"
            return f"at {axis} {length}, each output reads {words}. If that is meant, check {law}, or {flag}"
        if last is None or operations > MOST_OPERATIONS:
            break
    return ""


def _last_read(
    profile: Profile, axis: str, length: int, modes: tuple[Mode, ...]
) -> tuple[Tensor | None, int]:
    """For each output position, the last input position that it may read."""
    values, last, operations = profile.sample({axis: length}), torch.arange(length), 0
    for mode in modes:
        trace = Tracer(profile)(
            Labelled(values, ByRow(axis).input_labels(profile.signature, values)),
            mode,
            dry=profile.sandbox.large,
        )
        for name in profile.outputs_with(axis):
            if trace.stop or axis in profile.outputs[name].strided or name not in trace.outputs:
                return None, 0
            high = trace.outputs[name].high.clamp(min=0)
            high = high.reshape((1,) * (len(profile.outputs[name].names) - high.ndim) + high.shape)
            high = high.movedim(profile.outputs[name].dims(axis)[0], 0)[..., None].flatten(1).amax(1)
            last, operations = torch.maximum(last, high.long()), trace.operations
    return last, operations


def _shape_of(last: Tensor) -> tuple[str, int, str] | None:
    positions, first = torch.arange(len(last)), int(last[0]) + 1
    shapes = [
        ("lookahead", first - 1, f"up to {first - 1} ahead", positions + first - 1),
        ("chunk", first, f"to the end of its chunk of {first}", (positions // first + 1) * first - 1),
        ("prefix", first, f"the first {first} positions whole", positions.clamp(min=first - 1)),
    ]
    fitting = [shape[:3] for shape in shapes if torch.equal(shape[3].clamp(max=len(last) - 1), last)]
    return fitting[0] if len(fitting) == 1 and first > 1 else None
