"""Inputs whose entries fill the placeholders among the tokens, as a vision-language model's images do.

Such an input has no batch or time axis, since its entries lie end to end. They come in items, such as images:
an item has some entries and fills some places. It is moved and dropped whole, and belongs to the row and the
position of its first place. New inputs hold items of the sizes that the example's have, at other places.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from compnets._support.errors import CompnetsError
from compnets.subjects import conventions
from compnets.subjects.domains import Domain, Drawing, Leaf
from compnets.subjects.leaves import Tensors

MOST_ITEMS, MOST_SINGLES = 3, 6  # in a drawn row: of items with several places, and of those with one

Key = tuple[float, ...]  # an item's row of the input that tells its size


@dataclass(frozen=True)
class Marks(Domain):
    """Flags that say where the placeholders are. They are set when those are placed."""

    def draw(self, leaf: Leaf, drawing: Drawing) -> Tensor:
        return torch.zeros(leaf.shape(drawing.sizes))


@dataclass(frozen=True, eq=False)
class Item:
    places: int
    parts: Tensors  # its entries of each input, as the example has them


@dataclass(frozen=True, eq=False)
class Slots:
    """The inputs that fill the places of one token."""

    host: str  # the tokens, [rows, positions] or [positions]
    token: int
    filler: int  # an ordinary token
    data: tuple[str, ...]
    sizes: tuple[str, ...]  # inputs with a row for each item, which tell its size and are not drawn
    marks: Mapping[str, int]  # inputs that hold this number at the places, and zero at ordinary tokens
    items: Mapping[Key, Item]
    per_row: int | None = None  # so many items, for a model that needs as many in each row

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.data, *self.sizes)

    def items_in(self, values: Mapping[str, Tensor]) -> list[Item] | None:
        """None if the entries do not fit the placeholders."""
        first, rows = next(iter(self.items.values())), self._flags(values).nonzero()[:, 0]
        keys = _keys(values[self.sizes[0]]) if self.sizes else [()] * (len(rows) // first.places)
        found = [self.items[key] for key in keys if key in self.items]
        if len(found) < len(keys) or sum(each.places for each in found) != len(rows):
            return None
        if any(sum(len(each.parts[name]) for each in found) != len(values[name]) for name in self.names):
            return None
        is_in_one_row = all(each[0] == each[-1] for each in rows.split([each.places for each in found]))
        return found if is_in_one_row else None

    def misfit(self, values: Mapping[str, Tensor]) -> str | None:
        if (items := self.items_in(values)) is None:
            return f"{self.data[0]} does not fit its placeholders"
        counts = (self._starts(values, items) >= 0).sum(-1)
        if self.per_row is not None and bool((counts != self.per_row).any()):
            return f"the model needs as many entries of {self.data[0]} in each row"
        return None

    def places_of(self, name: str, values: Tensors) -> Tensor:
        """For each entry of an input, where its item starts among the flattened tokens."""
        items = self.items_in(values) or []
        starts = (self._starts(values, items).flatten() >= 0).nonzero()[:, 0]
        return torch.repeat_interleave(
            starts, torch.tensor([len(each.parts[name]) for each in items], dtype=torch.long)
        )

    def taken(self, values: Tensors, select: Callable[[Tensor], Tensor]) -> Tensors:
        """The items whose first place is left, when `select` picks from the tokens."""
        if (items := self.items_in(values)) is None:
            return {}
        numbers = select(self._starts(values, items))
        kept, taken = numbers[numbers >= 0].tolist(), {}
        for name in self.names:
            parts = values[name].split([len(each.parts[name]) for each in items]) if items else ()
            taken[name] = torch.cat([values[name][:0], *(parts[number] for number in kept)])
        return taken

    def cleared(self, values: Tensors) -> Tensors:
        """Without a placeholder or an entry."""
        empty = {name: values[name][:0] for name in self.names}
        return self._with_places(values, torch.zeros_like(values[self.host], dtype=torch.bool)) | empty

    def like(self, model: Tensors, values: Tensors) -> Tensors:
        """`values`, with the placeholders where `model` has them."""
        return self._with_places(values, model[self.host] == self.token) | {n: model[n] for n in self.sizes}

    def placed(self, values: Tensors, free: Tensor, drawing: Drawing) -> Tensors:
        """With the example's items at random places. `free` says where there is room, and is updated."""
        kinds, flags = list(self.items.values()), torch.zeros_like(free)
        margin = int(bool(self.sizes) or kinds[0].places > 1)  # or two images would read as one
        counts = drawing.integers(0, 1 + (MOST_ITEMS if margin else MOST_SINGLES), (len(free),))
        counts[counts.argmax()] = counts.max().clamp(min=1)
        items = []
        for row, count in enumerate(counts.tolist()):
            starts = {}
            for _ in range(self.per_row or count):
                item = kinds[int(drawing.integers(0, len(kinds)))]
                if (start := _room(free[row], item.places, drawing)) is not None:
                    starts[start] = item
                    flags[row, start : start + item.places] = True
                    free[row, max(start - margin, 0) : start + item.places + margin] = False
            items += [starts[start] for start in sorted(starts)]
        parts = {n: torch.cat([values[n][:0], *(each.parts[n] for each in items)]) for n in self.names}
        return self._with_places(values, flags.view_as(values[self.host])) | parts

    def _flags(self, values: Mapping[str, Tensor]) -> Tensor:
        return (values[self.host].cpu() == self.token).reshape(-1, values[self.host].shape[-1])

    def _starts(self, values: Mapping[str, Tensor], items: list[Item]) -> Tensor:
        """In the shape of the tokens: each item's number at its first place, and -1 elsewhere."""
        places, starts = (
            self._flags(values).flatten().nonzero()[:, 0],
            torch.full(values[self.host].shape, -1),
        )
        firsts = list(accumulate((each.places for each in items), initial=0))[:-1]
        starts.view(-1)[places[firsts]] = torch.arange(len(items))
        return starts

    def _with_places(self, values: Tensors, flags: Tensor) -> Tensors:
        tokens = values[self.host]
        made = {
            self.host: tokens.masked_fill(tokens == self.token, self.filler).masked_fill(flags, self.token)
        }
        for name, mark in self.marks.items():
            made[name] = values[name].masked_fill(values[name] == mark, 0).masked_fill(flags, mark)
        return values | made


def with_entries_drawn(
    slots: Slots, leaves: Mapping[str, Leaf], values: Tensors, drawing: Drawing
) -> Tensors:
    """As many as `values` has."""
    for name in slots.data:
        leaf = replace(leaves[name], example=values[name])
        values = values | {name: leaf.domain.draw(leaf, drawing).to(values[name].dtype).contiguous()}
    return values


def _room(free: Tensor, size: int, drawing: Drawing) -> int | None:
    """The start of a random stretch that is free."""
    starts = free.unfold(0, size, 1).all(1).nonzero()[:, 0] if size <= len(free) else ()
    return int(starts[int(drawing.integers(0, len(starts)))]) if len(starts) else None


def _keys(sizes: Tensor) -> list[Key]:
    return [tuple(row.flatten().tolist()) for row in sizes]


# Reading them from the examples


def require_slots(slots: object) -> None:
    usage = 'slots says which placeholders an input fills, as in {"image_features": ("input_ids", 999)}'
    if not isinstance(slots, Mapping):
        raise CompnetsError(usage)
    for place in slots.values():
        is_pair = isinstance(place, tuple | list) and len(place) == 2
        if not (is_pair and isinstance(place[0], str) and type(place[1]) is int):
            raise CompnetsError(f"{usage}, and {place!r} is no such pair")


def read_slots(declared: Mapping[str, tuple[str, int]], examples: Sequence[Tensors]) -> list[Slots]:
    found = []
    for host, token in dict.fromkeys(declared.values()):
        names = [name for name, place in declared.items() if place == (host, token)]
        tokens = [own for other, own in declared.values() if other == host]
        found.append(_slots_of(names, host, token, tokens, examples))
    return found


def _slots_of(
    names: list[str], host: str, token: int, tokens: list[int], examples: Sequence[Tensors]
) -> Slots:
    example, ids = examples[0], examples[0][host]
    if ids.ndim not in (1, 2) or ids.is_floating_point() or host in names:
        raise CompnetsError(
            f"{names[0]} cannot fill {host}, which must be another input, of [batch, time] ids"
        )
    flags, is_ordinary = ids == token, ~torch.isin(ids, torch.tensor(tokens))
    if not (flags.any() and is_ordinary.any()):
        raise CompnetsError(f"the example's {host} must hold the placeholder {token}, and other tokens too")
    sizes = [each for name in names for each in conventions.sizes_of_items(name, example)]
    data = [name for name in names if name not in sizes]
    marks = {
        name: int(value[flags][0])
        for name, value in example.items()
        if conventions.MARKS.fullmatch(conventions.last_name(name))
        and value.shape == ids.shape
        and not value[is_ordinary].any()
        and value[flags].unique().tolist() in ([1], [2], [3])
    }
    slots = Slots(host, token, int(ids[is_ordinary][0]), tuple(data), tuple(sizes), marks, {})
    return replace(slots, items={key: item for each in examples for key, item in _items(slots, each)})


def _items(slots: Slots, example: Tensors) -> list[tuple[Key, Item]]:
    flags = torch.atleast_2d(example[slots.host] == slots.token)
    total, lengths = int(flags.sum()), {name: len(torch.atleast_1d(example[name])) for name in slots.names}
    count = lengths[slots.sizes[0]] if slots.sizes else min(total, *lengths.values())
    # A grid of patches gives each item its share. Without one, items are alike, or each is one run of places.
    grids = [example[name] for name in slots.sizes if name.endswith(conventions.GRID)]
    shares = grids[0].prod(1).tolist() if grids else [1] * count
    edges = torch.nn.functional.pad(flags.long(), (1, 1)).diff().nonzero()[:, 1]
    runs = (edges[1::2] - edges[0::2]).tolist()
    places = runs if slots.sizes and len(runs) == count else _dealt(total, shares)
    entries = {name: [1] * count if n == count else _dealt(n, shares) for name, n in lengths.items()}
    if not (places and all(entries.values()) and all(example[name].ndim for name in slots.names)):
        raise CompnetsError(
            f"{slots.data[0]} has {lengths[slots.data[0]]} entries, which cannot fill the {total} places "
            f"where {slots.host} is {slots.token}: one of these numbers must be a multiple of the other"
        )
    parts = {name: example[name].split(own) for name, own in entries.items()}
    keys = _keys(example[slots.sizes[0]]) if slots.sizes else [()] * count
    return [(keys[n], Item(places[n], {name: own[n] for name, own in parts.items()})) for n in range(count)]


def _dealt(total: int, shares: list[int]) -> list[int]:
    """In proportion, or nothing if that does not come out even."""
    whole = sum(shares)
    is_even = total and whole and all(total * share % whole == 0 for share in shares)
    return [total * share // whole for share in shares] if is_even else []
