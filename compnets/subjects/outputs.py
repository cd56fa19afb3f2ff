"""The axes of a model's outputs, read from how their shapes follow the sizes of the inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from compnets._support.errors import CompnetsError
from compnets.subjects.axes import UNNAMED, XYZ, Axes

MERGED = "*"  # joins the names of axes that an output has flattened into one


@dataclass(frozen=True)
class Observation:
    """One call of the model."""

    resized: str | None  # the axis that was made to differ from the first call's
    sizes: Mapping[str, int]
    shapes: Mapping[str, tuple[int, ...]]


def observed_axes(name: str, calls: Sequence[Observation]) -> Axes:
    shapes = [call.shapes.get(name) for call in calls]
    first = calls[0].shapes[name]
    usable = [call for call, shape in zip(calls, shapes, strict=True) if shape and len(shape) == len(first)]
    names, strided = [], set()
    for dim, size in enumerate(first):
        causes = list(dict.fromkeys(str(call.resized) for call in usable if call.shapes[name][dim] != size))
        equal = [a for a in calls[0].sizes if all(call.shapes[name][dim] == call.sizes[a] for call in usable)]
        if not causes:
            names.append(UNNAMED)
        elif equal:
            names.append(equal[0])
        else:
            names.append(MERGED.join(causes))
            strided.add(names[-1])
    return Axes(tuple(names), strided=frozenset(strided))


def confirmed_axes(name: str, declared: Axes, calls: Sequence[Observation]) -> Axes:
    """The user's axes of an output, checked against what was observed and completed by it."""
    observed, first = observed_axes(name, calls), calls[0]
    resized = {axis for axis, size in first.sizes.items() if any(call.sizes[axis] != size for call in calls)}
    names, strided = [], set(observed.strided)
    for dim, (said, seen) in enumerate(zip(declared.names, observed.names, strict=True)):
        is_known = said in first.sizes or said == XYZ
        contradicts = seen != said and (said in resized or (seen != UNNAMED and is_known))
        is_misnamed = seen not in (said, UNNAMED, *observed.strided) and said != UNNAMED
        if contradicts or is_misnamed:
            follows = "keeps its size" if seen == UNNAMED else f"follows {seen}"
            raise CompnetsError(
                f"the axes {str(declared)!r} do not fit {name}: when the inputs are resized, its dimension "
                f"{dim} {follows}. Its axes look like {str(observed)!r}"
            )
        names.append(said if is_known else seen)
        if said in first.sizes and first.shapes[name][dim] != first.sizes[said]:
            strided.add(said)
    return replace(declared, names=tuple(names), strided=frozenset(strided))
