"""The mask that a forward takes although the example has none.

Models often run other code once they are given one, so the laws about reading try both calls.
"""

import inspect
from collections.abc import Iterator, Mapping

import torch

from compnets.engine.sandbox.calling import MaskArgument
from compnets.engine.sandbox.sandbox import Sandbox
from compnets.subjects import conventions
from compnets.subjects.axes import BATCH, TIME, Axes
from compnets.subjects.domains import Leaf
from compnets.subjects.modules import parameters_of
from compnets.subjects.roles import MASK
from compnets.subjects.signature import Doubt
from compnets.subjects.structure import Lengths, Padding

MASK_ROLES = ("keep", "pad", "lengths")


def mask_arguments(sandbox: Sandbox, roles: Mapping[str, str]) -> Iterator[tuple[MaskArgument, Doubt | None]]:
    """The ways in which the model might take one, the likeliest first. Only running it can tell."""
    subject = sandbox.subject
    if subject.masked:
        yield _argument("mask", "keep", torch.bool, required=not subject.call, adapter=subject.masked), None
    if subject.masked or subject.call:
        return
    for parameter in sorted(unpassed(sandbox), key=lambda each: _rank(each.name, roles)):
        name, required = parameter.name, parameter.default is parameter.empty
        if conventions.LENGTHS.fullmatch(name) or roles.get(name) == "lengths":
            senses = ["lengths"]
        else:
            senses = ["pad", "keep"] if "pad" in name else ["keep", "pad"]
        if known := (roles.get(name) != MASK and roles.get(name)) or conventions.sense_of(name):
            senses = [known] * (known in MASK_ROLES)
        elif senses != ["lengths"] and MASK not in name and name not in roles:
            continue
        dtypes = (
            (torch.long,) if name == "attention_mask" or senses == ["lengths"] else (torch.bool, torch.long)
        )
        for sense in senses:
            doubt = next((Doubt(name, sense, other) for other in senses if other != sense), None)
            yield from ((_argument(name, sense, dtype, required=required), doubt) for dtype in dtypes)


def unpassed(sandbox: Sandbox) -> list[inspect.Parameter]:
    """The forward's named parameters to which the example gives nothing."""
    caller = sandbox.caller
    parameters = list(parameters_of(caller.function).values())[bool(sandbox.subject.call) :]
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    by_place = [each for each in named if each.kind != each.KEYWORD_ONLY][: len(caller.form.positional)]
    return [each for each in named if each not in by_place and each.name not in caller.form.keywords]


def _rank(name: str, roles: Mapping[str, str]) -> int:
    is_known = (name in roles, conventions.LENGTHS.fullmatch(name), conventions.sense_of(name), True)
    return [bool(each) for each in is_known].index(True)


def _argument(name: str, role: str, dtype: torch.dtype, **options: object) -> MaskArgument:
    padding = Lengths(counts=TIME) if role == "lengths" else Padding(int(role == "keep"), int(role == "pad"))
    axes = Axes((BATCH,) if role == "lengths" else (BATCH, TIME))
    example = torch.full([1] * len(axes.names), padding.real, dtype=dtype)
    return MaskArgument(Leaf(name, axes, example, padding), padding, **options)  # type: ignore[arg-type]
