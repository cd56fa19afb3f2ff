"""Inputs that are tied to others in ways that axes cannot say: placeholders' entries, and block masks.

The model is called only with inputs that respect these ties. An input that seems to be tied to an axis, and
would not follow it, is reported, since a law on that axis would say nothing of it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from compnets._support.errors import CompnetsError
from compnets.engine.sandbox.calling import Caller, Misfit
from compnets.subjects import conventions
from compnets.subjects.axes import BATCH, UNNAMED, Axes, names_under
from compnets.subjects.leaves import CACHES, Tensors, tensors_in
from compnets.subjects.signature import Signature
from compnets.subjects.slots import Slots, read_slots

Run = Callable[[Mapping[str, Any]], Tensors | None]  # the outputs, or None if the model raises

LIKELY_TOKENS = 3  # the most frequent, which are tried as placeholders


def slots_of(
    declared: Mapping[str, tuple[str, int]], examples: Sequence[Tensors], config: object
) -> tuple[list[Slots], list[str]]:
    """Those that the user declares or that a transformers configuration names, and the conventions used."""

    def leaves(key: str) -> list[str]:
        return names_under(key, list(examples[0]), "input in slots:")

    own = {name: (leaves(host)[0], token) for key, (host, token) in declared.items() for name in leaves(key)}
    usual = {n: place for n, place in conventions.slots_in(examples[0], config).items() if n not in own}
    found = read_slots(own | usual, examples)
    sentences = [f"{name} fills the places where {host} is {token}" for name, (host, token) in usual.items()]
    sentences += [f"{name} tells the sizes in {each.data[0]}" for each in found for name in each.sizes]
    sentences += dict.fromkeys(f"{name} marks the placeholders" for each in found for name in each.marks)
    return found, sentences


def with_slots(caller: Caller, signature: Signature, run: Run) -> Signature:
    """Finds out whether the model takes a row, or a whole call, without entries."""
    tied, absent, undrawn = [], {}, list(signature.undrawn)
    for slots in signature.slots:
        cleared, name = slots.cleared(signature.example), slots.data[0]
        ways: list[dict[str, Any]] = [dict.fromkeys(slots.names), {}]
        absent[name] = next((way for way in ways if run(cleared | way)), None)
        tied.append(replace(slots, per_row=_needed_in_each_row(slots, signature, run)))
        undrawn.append(f"other sizes of what {name} holds than the example's, and moving its placeholders")
        undrawn += [f"rows with unequal shares of {name}, on which the model raises"] * bool(tied[-1].per_row)
        undrawn += [f"calls without any of {name}, on which the model raises"] * (absent[name] is None)
    if tied:
        caller.ties.append(partial(_fitting_slots, tied, absent))
    return replace(signature, slots=tuple(tied), undrawn=tuple(undrawn))


def _needed_in_each_row(slots: Slots, signature: Signature, run: Run) -> int | None:
    example = signature.example
    counts = torch.atleast_2d(example[slots.host] == slots.token).sum(1)
    if BATCH not in signature.axes[slots.host] or len(counts.unique()) > 1:
        return None
    three = signature.take(example, BATCH, torch.zeros(3, dtype=torch.long))
    two = signature.take(example, BATCH, torch.zeros(2, dtype=torch.long))
    cleared = slots.cleared(three)
    uneven = {name: torch.cat([cleared[name][:1], two[name]]) for name in (slots.host, *slots.marks)}
    if run(three | uneven | {name: two[name] for name in slots.names}):
        return None
    return len(slots.items_in(example) or ()) // len(counts)


def _fitting_slots(
    tied: list[Slots], absent: Mapping[str, Mapping[str, Any] | None], values: Mapping[str, Any]
) -> Mapping[str, Any]:
    given = dict(values)
    for slots in tied:
        if reason := slots.misfit(values):
            raise Misfit(reason)
        if not len(values[slots.data[0]]):
            if (way := absent[slots.data[0]]) is None:
                raise Misfit(f"the model takes no call without any of {slots.data[0]}")
            given |= way
    return given


def with_block_masks(caller: Caller, signature: Signature) -> Signature:
    """One that cannot be made again holds the call to the example's sizes, masks and segments."""
    pinned = {name: mask for name, mask in caller.block_masks.items() if mask.obstacle}
    made = [f"{name} is made again from its mask_mod in each call" for name in caller.block_masks]
    if not pinned:
        return replace(signature, conventions=(*signature.conventions, *made))
    takes_any_batch = not any(mask.has_rows for mask in pinned.values())
    sizes = {axis: n for axis, n in signature.example_sizes.items() if axis != BATCH or not takes_any_batch}

    def fitting(values: Mapping[str, Any]) -> Mapping[str, Any]:
        if not sizes.items() <= signature.sizes(values).items():
            raise Misfit(f"{next(iter(pinned))} was made for other sizes")
        return values

    caller.ties.insert(0, fitting)
    undrawn = [
        f"inputs of other sizes or structure than the example's: {name} cannot be made again, since "
        f"{mask.obstacle}. Make it in the forward, or in Subject(..., call=...)"
        for name, mask in pinned.items()
    ]
    return replace(signature, given=tuple(caller.examples), undrawn=tuple(undrawn))


def with_longest_segment(caller: Caller, signature: Signature) -> Signature:
    """A kernel that takes offsets is also told the longest segment, and would cut off a longer one."""
    if not signature.offsets:
        return signature
    offsets = signature.offsets[0][0]
    names = [name for name, given in caller.form.longest.items() if given >= offsets.example.diff().max()]
    if names:
        caller.ties.append(
            lambda values: {**values, **dict.fromkeys(names, int(values[offsets.name].diff().max()))}
        )
    sentences = [f"{name} is the length of the longest segment" for name in names]
    return replace(signature, conventions=(*signature.conventions, *sentences))


def require_no_hidden_slots(
    example: Tensors, exempt: Sequence[str], axes: Mapping[str, Axes], run: Run
) -> None:
    """An input that matters only where some token stands belongs to that token's row and position."""
    hosts = [name for name, x in example.items() if x.ndim == 2 and x.dtype in (torch.long, torch.int)]
    loose = [
        name
        for name, x in example.items()
        if x.ndim > 1 and x.is_floating_point() and name not in exempt and axes[name].names[0] != BATCH
    ]
    for name in loose:
        for host in hosts:
            for token in _likely_placeholders(example[host], len(example[name])):
                if _is_read_at(token, name, host, example, run):
                    raise CompnetsError(
                        f"{name} seems to fill the places where {host} is {token}, and verdicts on rows and "
                        f'positions turn on that. Give Subject slots={{"{name}": ("{host}", {token})}}, or '
                        f'give --slot {name}={host},{token}. If it is not so, give {name} the role "data"'
                    )


def _likely_placeholders(ids: torch.Tensor, entries: int) -> list[int]:
    tokens, counts = ids.unique(return_counts=True)
    fits = (counts > 1) & ((counts % entries == 0) | (entries % counts == 0)) & (len(tokens) > 2)
    return list(tokens[fits][counts[fits].argsort(descending=True)][:LIKELY_TOKENS].tolist())


def _is_read_at(token: int, name: str, host: str, example: Tensors, run: Run) -> bool:
    ids, moved = example[host], {name: example[name] + 1}
    without = example | {host: ids.masked_fill(ids == token, int(ids[ids != token][0]))}
    usual, changed, bare, bare_changed = map(run, (example, example | moved, without, without | moved))
    return bool(_moved(usual, changed) - _moved(bare, bare_changed))


def _moved(first: Tensors | None, second: Tensors | None) -> set[str]:
    shared = first.keys() & second.keys() if first and second else set()
    return {name for name in shared if first and second and not torch.equal(first[name], second[name])}


def seem_to_have(axis: str, caller: Caller, signature: Signature, declared: Sequence[str]) -> Iterator[str]:
    """A sentence for each given input that has the axis's size somewhere, and would not follow the axis."""
    size = signature.example_sizes[axis]
    if size == 1 or signature.given or axis in signature.locked:
        return
    for name, value in caller.form.sealed.items():
        is_cache = conventions.last_name(name) in CACHES or type(value).__name__.endswith("Cache")
        has_its_size = any(size in each.shape for each in tensors_in(value, name).values())
        if has_its_size and not (is_cache or name in caller.block_masks):
            yield (
                f"{name} seems to have the axis {axis}, and was never varied. Put it in the example as a "
                "tensor, and convert it in Subject(..., call=...)"
            )
    tied = [name for slots in signature.slots for name in slots.names]
    for name, leaf in signature.leaves.items():
        has_its_size = any(leaf.example.shape[dim] == size for dim in leaf.axes.dims(UNNAMED))
        if has_its_size and leaf.domain.free and axis not in leaf.axes and name not in (*declared, *tied):
            yield f"{name} seems to have the axis {axis}, and did not follow it. Name its axes in axes="
