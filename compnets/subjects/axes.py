"""Named axes, written as in einops: "batch time _", or "_ edge -> node" for values that index an axis."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from compnets._support.errors import CompnetsError, unknown

UNNAMED = "_"
BATCH, TIME, SOURCE, NODE, EDGE, GRAPH, XYZ = "batch", "time", "source", "node", "edge", "graph", "xyz"
RETURN = "return"


@dataclass(frozen=True)
class Axes:
    """The name of each dimension of one tensor."""

    names: tuple[str, ...]
    indexes: str | None = None  # the axis that the tensor's values point into
    strided: frozenset[str] = frozenset()  # an output's axes that follow an input's, at another length

    def __contains__(self, axis: object) -> bool:
        return axis in self.names

    def __str__(self) -> str:
        return " ".join(self.names) + (f" -> {self.indexes}" if self.indexes else "")

    @property
    def named(self) -> list[str]:
        return [name for name in self.names if name != UNNAMED]

    def dims(self, axis: str | None) -> list[int]:
        """Where an axis stands. An adjacency matrix has `node` twice."""
        return [dim for dim, name in enumerate(self.names) if name == axis]

    def select(self, tensor: Tensor, axis: str, index: Tensor) -> Tensor:
        for dim in self.dims(axis):
            tensor = tensor.index_select(dim, index.to(tensor.device))
        return tensor

    def spread(self, values: Tensor, axes: Sequence[str]) -> list[Tensor]:
        """`values`, which has `axes`, shaped to broadcast here: once for each place of its last axis."""
        if not all(axis in self for axis in axes):
            return []
        placed = []
        for last in self.dims(axes[-1]):
            dims = [*(self.names.index(axis) for axis in axes[:-1]), last]
            padded = values.reshape(*values.shape, *[1] * (len(self.names) - len(dims)))
            placed.append(torch.movedim(padded, tuple(range(len(dims))), tuple(dims)))
        return placed


def split_pattern(key: object, pattern: object) -> tuple[list[str], str | None]:
    """The words of a pattern, and the axis after its arrow."""
    if not isinstance(pattern, str):
        raise CompnetsError(f'the axes of {key} are text such as "batch time _", not {pattern!r}')
    before, arrow, after = pattern.partition("->")
    words, target = before.split(), after.strip()
    for word in words:
        if not (word.isidentifier() or word.isdecimal() or word == "..."):
            raise CompnetsError(
                f"the axes of {key} are {pattern!r}, but {word!r} is no axis: write names, _ or ..., "
                "parted by spaces"
            )
    if words.count("...") > 1:
        raise CompnetsError(f"the axes of {key} are {pattern!r}, but ... may stand only once")
    if arrow and (not target.isidentifier() or target == UNNAMED):
        raise CompnetsError(f'the axes of {key} are {pattern!r}, but -> takes one name: "_ edge -> node"')
    return words, target or None


def parse_axes(key: str, pattern: str, tensor: Tensor) -> Axes:
    words, target = split_pattern(key, pattern)
    if "..." in words and len(words) - 1 <= tensor.ndim:
        gap = words.index("...")
        words[gap : gap + 1] = [UNNAMED] * (tensor.ndim - len(words) + 1)
    sizes_fit = all(int(w) == size for w, size in zip(words, tensor.shape, strict=False) if w.isdecimal())
    if len(words) != tensor.ndim or not sizes_fit:
        raise CompnetsError(f"the axes {pattern!r} do not fit {key}, which has shape {list(tensor.shape)}")
    if target and (tensor.is_floating_point() or tensor.dtype == torch.bool):
        raise CompnetsError(f"the axes {pattern!r} do not fit {key}: {tensor.dtype} cannot index {target}")
    return Axes(tuple(UNNAMED if word.isdecimal() else word for word in words), target)


def declared_axes(patterns: Mapping[str, str], tensors: Mapping[str, Tensor], kind: str) -> dict[str, Axes]:
    """The axes of each tensor that a key names. A key also covers all that is nested under it."""
    found = {}
    for key in sorted(patterns, key=len):  # the longer key is the more exact, and comes last
        for name in names_under(key, list(tensors), f"{kind} in axes:"):
            found[name] = parse_axes(name, patterns[key], tensors[name])
    return {name: found[name] for name in tensors if name in found}


def is_output(key: str) -> bool:
    return key.partition(".")[0] == RETURN


def axes_argument(axes: Mapping[str, Axes]) -> str:
    """As a user would write it."""
    return f"axes={json.dumps({name: str(each) for name, each in axes.items()})}"


def unnamed(ndim: int, leading: Iterable[str] = (), indexes: str | None = None) -> Axes:
    names = tuple(leading)
    return Axes((*names, *[UNNAMED] * (ndim - len(names))), indexes)


def names_under(key: str, names: list[str], kind: str) -> list[str]:
    found = [name for name in names if name == key or name.startswith(f"{key}.")]
    if found:
        return found
    # A batch that is passed whole may be named by its fields alone, as in x for data.x.
    if found := [name for name in names if name.partition(".")[2] == key and not is_output(name)]:
        return found
    # The fields of a named tuple or of a model's output can be counted too, as in return.0.
    parent, _, last = key.rpartition(".")
    prefix = f"{parent}." if parent else ""
    inside = [name.removeprefix(prefix).split(".")[0] for name in names if name.startswith(prefix)]
    children = list(dict.fromkeys(inside))
    if last.isdecimal() and int(last) < len(children) and not any(map(str.isdecimal, children)):
        return names_under(prefix + children[int(last)], names, kind)
    raise unknown(kind, key, names)
