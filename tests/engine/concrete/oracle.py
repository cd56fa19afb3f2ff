"""The truth that the prover is held to: change what it says is not read, and no bit may move."""

import math
import random

import torch
from torch.utils._pytree import tree_leaves

from compnets.engine.proof.trusted.concrete import Reach, trace
from compnets.engine.proof.trusted.concrete.rules import RULES


class Unsound(AssertionError):
    pass


def marks(tensor, rng):
    """Which elements get the label 1: one, a slice, a tail, or any. Slices are what compact shadows hold."""
    hot = torch.zeros(tensor.shape, dtype=torch.bool)
    kind = rng.choice(["one", "slice", "slice", "tail", "some"])
    if not tensor.numel():
        return hot
    if kind == "one" or tensor.ndim == 0:
        hot.view(-1)[rng.randrange(hot.numel())] = True
    elif kind == "some":
        hot = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(rng.randrange(2**30))) < 0.2
    else:
        dim = rng.randrange(tensor.ndim)
        start = rng.randrange(tensor.shape[dim])
        hot.narrow(dim, start, 1 if kind == "slice" else tensor.shape[dim] - start).fill_(True)
    return hot


def redrawn(tensor, hot, rng):
    """Other values at `hot`. Integers stay in their range, so that indices stay valid."""
    generator = torch.Generator().manual_seed(rng.randrange(2**30))
    if not tensor.numel():
        return tensor
    if tensor.dtype == torch.bool:
        other = torch.rand(tensor.shape, generator=generator) < 0.7
        other = other ^ tensor
    elif tensor.is_floating_point() or tensor.is_complex():
        noise = torch.randn(tensor.shape, generator=generator)
        other = (tensor * noise.sigmoid() if rng.random() < 0.3 else noise * rng.choice([1, 20])).to(
            tensor.dtype
        )
    else:
        other = torch.randint(int(tensor.min()), int(tensor.max()) + 1, tensor.shape, generator=generator)
    return torch.where(hot, other.to(tensor.dtype), tensor)


def copy_of(tensor, values=None):
    """A copy with the same strides, where those give each element a place of its own."""
    return torch.empty_like(tensor).copy_(tensor if values is None else values).detach()


def results(function, inputs):
    torch.manual_seed(0)
    returned = function(*map(copy_of, inputs))
    return [leaf for leaf in tree_leaves(returned) if isinstance(leaf, torch.Tensor)]


def moved(before, after):
    """Zeros of either sign are alike. A proof assumes that no NaN arises, so they are left out."""
    return (before != after) & ~before.isnan() & ~after.isnan()


def audit(function, inputs, hot, rng, *, known=(), dry=False, tries=3):
    """Raise `Unsound` if an output moves with inputs that the prover says it does not read.

    Returns the trace, and the number of output elements for which it made such a claim.
    """
    given = [copy_of(tensor) for tensor in inputs]
    open_ones = [index for index in range(len(inputs)) if index not in known]
    sign = rng.choice([1, -1])  # so that both ends of the range are tested
    found = trace(
        lambda: function(*given),
        labelled=[(given[index], sign * hot[index].long()) for index in open_ones],
        known=[given[index] for index in known],
        dry=dry,
    )
    if found.stop:
        return found, 0
    reads = [leaf for leaf in tree_leaves(found.outputs) if isinstance(leaf, Reach)]
    free = [each.within(0, 0).expand(each.shape) for each in reads]
    before = results(function, inputs)
    if [each.shape for each in reads] != [tensor.shape for tensor in before]:
        raise Unsound("the traced shapes are not the real ones")
    for attempt in range(tries):
        everything = attempt == tries - 1  # constants must hold against every input
        changed = [
            tensor if index in known else copy_of(tensor, redrawn(tensor, hot[index] | everything, rng))
            for index, tensor in enumerate(inputs)
        ]
        try:
            after = results(function, changed)
        except (RuntimeError, IndexError, ValueError):
            continue  # outside the operator's domain
        for each, claimed, old, new in zip(reads, free, before, after, strict=True):
            if old.shape != new.shape:
                raise Unsound("a shape depends on values")
            wrong = moved(old, new) & (each.constant if everything else claimed)
            if wrong.any():
                raise Unsound(f"element {wrong.nonzero()[0].tolist()} of {tuple(old.shape)} moved")
    return found, sum(int(claimed.sum()) for claimed in free)


def masked(tensor, rng):
    """A function that puts one of a mask's constants into part of a tensor like this one."""
    if tensor.is_complex() or not tensor.numel():
        return lambda same: same
    value = 0
    if tensor.is_floating_point():
        value = rng.choice([0, 0, 0, 1, -math.inf, math.inf, torch.finfo(tensor.dtype).min])
    elif tensor.dtype == torch.bool:
        value = rng.random() < 0.5
    where = marks(tensor, rng)
    where = (~where if rng.random() < 0.5 else where).tolist()
    return lambda same: same.masked_fill(torch.tensor(where), value)


def seeded(*parts):
    return random.Random(repr(parts))


def _gather_that_forgets_its_index(call, gather=RULES["gather"]):
    index = call.of(call["index"])
    call.shadows[id(call["index"])] = index.without(torch.tensor(True)).between(index.least, index.most)
    return gather(call)


def _tril_off_by_one(call, tril=RULES["tril"]):
    call.arguments["diagonal"] -= 1
    return tril(call)


WRONG_RULES = {
    "cumsum": lambda call: call.of(call.first).labels(),  # as if it worked element by element
    "gather": _gather_that_forgets_its_index,
    "tril": _tril_off_by_one,
}
