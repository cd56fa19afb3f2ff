"""A user's way to parallelise a model, and the part of a batch that each rank gets under it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from compnets._support.errors import CompnetsError, require_count
from compnets._support.references import anchored, caller_globals, is_reference, reference_to, resolve

MOST_RANKS = 16  # each is a process with a copy of the model
NO_SPLIT = "none"  # on the command line, for a dimension of the mesh whose ranks all get the same input


@dataclass(frozen=True)
class Share:
    """The positions of one axis of the input that a rank gets."""

    start: int
    stop: int
    size: int  # of the whole axis
    mesh_dims: tuple[int, ...]  # over which the axis is dealt out


class Parallel:
    """A transform for `Equivalent`: spread over processes, the model must train as the single one does.

    The ranks are real processes on this machine. They use NCCL if the check runs on CUDA and there is a card
    for each, and otherwise gloo on the CPU. Outputs, every parameter's gradient and the weights after a step
    are compared on every rank.

    >>> import compnets, torch
    >>> def never_reduced(model, mesh):
    ...     return model
    >>> subject = compnets.Subject(torch.nn.Linear(4, 2), example=torch.randn(6, 4))
    >>> law = compnets.Equivalent(compnets.Parallel(never_reduced, ranks=2, split="batch"))
    >>> compnets.check(subject, [law], effort=0.1).results[0].counterexample.part
    'gradients'

    Args:
        plan: `plan(model, mesh)` returns the parallel model. Each rank calls it for each case, with a fresh
            copy of the whole model and a `DeviceMesh`. It may be named as `file.py:name`.
        ranks: How many there are. A pair such as `(2, 2)` makes a mesh with the dimensions "dp" and "tp",
            and a dictionary such as `{"dp": 2, "cp": 2}` names them itself.
        split: The axis of the input that is dealt out along the mesh's first dimension. A sequence names an
            axis, or None, for each dimension. Without it every rank gets the whole input.
        step: `step(model, batch)` is one step of your training: the loss, the backward pass, clipping and
            the update. It runs on the single model and on each rank, with a batch in the form of the
            subject's example. Without it, the law supplies a loss for which averaging over the ranks is
            right, also on uneven shards, and a step of gradient descent.
    """

    def __init__(
        self,
        plan: Callable[[Any, Any], Any] | str,
        ranks: int | Sequence[int] | Mapping[str, int] | str = 2,
        split: str | Sequence[str | None] | None = None,
        step: Callable[[Any, Any], object] | str | None = None,
    ) -> None:
        self.plan = _function("plan(model, mesh)", plan)
        self.step = None if step is None else _function("step(model, batch)", step)
        self.mesh = _mesh(ranks, is_split=split is not None)
        self.split = _split(split, len(self.mesh))
        self.ranks = math.prod(self.mesh.values())
        require_count("the number of ranks", self.ranks, 2, MOST_RANKS)
        names = caller_globals()
        self._references = {
            key: anchored(given) if isinstance(given, str) else reference_to(given, names)
            for key, given in (("plan", plan), ("step", step))
            if given is not None
        }

    def _options(self) -> dict[str, Any] | None:
        """The arguments that make it again, if another process can find its functions."""
        if None in self._references.values():
            return None
        return {**self._references, "ranks": self.mesh, "split": self.split}

    def _parts_of(self, axis: str) -> int:
        return math.prod(
            size for size, each in zip(self.mesh.values(), self.split, strict=True) if each == axis
        )

    def _coordinates(self, rank: int) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(rank, tuple(self.mesh.values()))))

    def _shares(self, rank: int, sizes: Mapping[str, int]) -> dict[str, Share]:
        """As even as they can be, with the longer ones first."""
        shares: dict[str, Share] = {}
        places = zip(self.split, self.mesh.values(), self._coordinates(rank), strict=True)
        for dim, (axis, count, place) in enumerate(places):
            if axis is not None:
                within = shares.get(axis, Share(0, sizes[axis], sizes[axis], ()))
                size, longer = divmod(within.stop - within.start, count)
                start = within.start + place * size + min(place, longer)
                shares[axis] = Share(
                    start, start + size + (place < longer), within.size, (*within.mesh_dims, dim)
                )
        return shares


def _function(form: str, given: object) -> Callable[[Any, Any], Any]:
    found: object = resolve(given) if isinstance(given, str) and is_reference(given) else given
    if not callable(found):
        raise CompnetsError(f"Parallel needs a function {form}, or its name as file.py:name, not {given!r}")
    return found


def _mesh(ranks: Any, *, is_split: bool) -> dict[str, int]:
    """On the command line, a pair is written `2x2`."""
    if isinstance(ranks, str):
        ranks = [int(size) if size.isdecimal() else size for size in ranks.split("x")]
    if not isinstance(ranks, Mapping):
        sizes = ranks if isinstance(ranks, Sequence) else [ranks]
        if len(sizes) not in (1, 2):
            raise CompnetsError('name the dimensions of such a mesh, as in ranks={"dp": 2, "cp": 2, "tp": 2}')
        ranks = dict(zip(("dp", "tp") if is_split or sizes[1:] else ("tp",), sizes, strict=False))
    for size in ranks.values():
        require_count("the number of ranks", size, 1, MOST_RANKS)
    return {str(name): size for name, size in ranks.items()}


def _split(split: object, dims: int) -> tuple[str | None, ...]:
    """On the command line, two axes are written `batch+time`."""
    axes = split.split("+") if isinstance(split, str) else split
    axes = () if axes is None else axes
    if not isinstance(axes, Sequence) or not all(isinstance(each, str | None) for each in axes):
        raise CompnetsError(f'split names an axis of the input, such as "batch" or "time", not {split!r}')
    if len(axes) > dims:
        raise CompnetsError(f"split names {len(axes)} axes, and the mesh has only {dims} to deal them along")
    return tuple(None if each == NO_SPLIT else each for each in (*axes, *[None] * (dims - len(axes))))
