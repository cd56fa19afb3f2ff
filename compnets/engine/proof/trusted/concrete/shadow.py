"""What is known of each element of a tensor, for every input and every weight.

A shadow has four fields. Each is a tensor that broadcasts to the real one: an axis along which a field is
constant has size 1, and a field that is the same everywhere has no axes. That is why a proof is cheap:
nothing that matters varies along features or heads.
"""

import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import torch
from torch import Tensor

from compnets.engine.proof.trusted.stops import ACTIVATION_BOUND

# Labels are kept in float32 and values in float64, which hold whole numbers exactly up to these.
LARGEST_LABEL = 2**24
LARGEST_INTEGER = 2**53 - 1

Field = Tensor
Mover = Callable[[Field], Field]

_ABOVE = torch.tensor(math.inf, dtype=torch.float32, device="cpu")
_BELOW = -_ABOVE
_NO_LEAST, _NO_MOST = _BELOW.double(), _ABOVE.double()


@dataclass(frozen=True)
class Shadow:
    """The element reads only labels from `low` to `high`, and its value is from `least` to `most`.

    The default reads no label and has any value, as a weight does. Where `least == most` the element is
    known. `huge` says that an element which is not known may hold a mask's value, such as -inf, by design.
    """

    low: Field = _ABOVE
    high: Field = _BELOW
    least: Field = _NO_LEAST
    most: Field = _NO_MOST
    huge: bool = False

    @property
    def fields(self) -> tuple[Field, Field, Field, Field]:
        return self.low, self.high, self.least, self.most

    @cached_property
    def labelled(self) -> bool:
        return self.high.ndim > 0 or self.high.item() > -math.inf

    @cached_property
    def bounded(self) -> bool:
        """Whether anything is known about any value."""
        if self.least is _NO_LEAST and self.most is _NO_MOST:
            return False
        return bool((self.least > -math.inf).any() or (self.most < math.inf).any())

    @cached_property
    def known(self) -> Tensor:
        return self.least == self.most

    @cached_property
    def zero(self) -> Tensor:
        return (self.least == 0) & (self.most == 0)

    @cached_property
    def extreme(self) -> Tensor:
        """Where the value is surely beyond any activation."""
        return (self.most < -ACTIVATION_BOUND) | (self.least > ACTIVATION_BOUND)

    @cached_property
    def holds_huge(self) -> bool:
        return self.huge or (self.bounded and bool(self.extreme.any()))

    @cached_property
    def digest(self) -> object:
        """Equal only for equal shadows."""
        return self.huge, *(_digest(field) for field in self.fields)

    @cached_property
    def derived(self) -> dict[object, "Shadow"]:
        """Where `Memory` keeps this shadow's other layouts."""
        return {}

    def labels(self) -> "Shadow":
        """The shadow of an unknown function of each element."""
        return Shadow(self.low, self.high, huge=self.holds_huge)

    def each(self, change: Mover) -> "Shadow":
        """Apply a change of shape to each field that has axes."""
        low, high, least, most = (change(field) if field.ndim else field for field in self.fields)
        return Shadow(low, high, least, most, self.huge)

    def chosen(self, largest: Mover) -> "Shadow":
        """Each result is one of several elements. `largest` takes a field's maximum over them."""
        low, high = _both_ends(self.low, self.high, largest)
        least, most = _both_ends(self.least, self.most, largest)
        return Shadow(low, high, least, most, self.holds_huge)

    def mixed(self, largest: Mover) -> "Shadow":
        """Each result is a function of several elements. `largest` takes a field's maximum over them."""
        return Shadow(*_both_ends(self.low, self.high, largest), huge=self.holds_huge)

    def along(self, dims: Iterable[int]) -> "Shadow":
        """Each result is a function of all elements along `dims`, which are kept with size 1."""
        listed = list(dims)
        return self.mixed(lambda field: field.amax(listed, keepdim=True) if listed else field)

    def whole(self) -> "Shadow":
        """Each result is a function of all elements."""
        return self.mixed(torch.amax)

    def without(self, hidden: Tensor) -> "Shadow":
        """The labels, less those of the elements that are `hidden`."""
        low, high = torch.where(hidden, _ABOVE, self.low), torch.where(hidden, _BELOW, self.high)
        return Shadow(low, high, huge=self.huge)

    def fixed(self, where: Tensor, value: Tensor | float) -> "Shadow":
        """With the elements at `where` known to be `value`."""
        if not where.any():
            return self
        value = torch.as_tensor(value, dtype=torch.float64)
        least, most = torch.where(where, value, self.least), torch.where(where, value, self.most)
        return replace(self.without(where), least=least, most=most)

    def between(self, least: Tensor | float, most: Tensor | float) -> "Shadow":
        least, most = (torch.as_tensor(end, dtype=torch.float64) for end in (least, most))
        return replace(self, least=least, most=most)

    def reading(self, other: "Shadow") -> "Shadow":
        """With the labels of `other` too, and the same bounds."""
        both = union(self, other)
        return replace(self, low=both.low, high=both.high)


UNKNOWN = Shadow()
# Fresh memory may hold what an earlier operator left there, whatever that read.
UNINITIALISED = Shadow(_BELOW, _ABOVE)


def _digest(field: Field) -> object:
    if not field.ndim:
        return repr(field.item()), field.dtype
    return field.shape, field.dtype, hashlib.sha256(field.contiguous().numpy().data).digest()


def _both_ends(lower: Field, upper: Field, largest: Mover) -> tuple[Field, Field]:
    if lower.ndim:
        lower = -largest(-lower)
    if upper.ndim:
        upper = largest(upper)
    return lower, upper


def union(*shadows: Shadow) -> Shadow:
    """The shadow of an unknown function of these, element by element."""
    huge = any(shadow.holds_huge for shadow in shadows)
    labelled = [shadow for shadow in shadows if shadow.high is not _BELOW]
    if not labelled:
        return Shadow(huge=huge)
    low = reduce(torch.minimum, [shadow.low for shadow in labelled])
    high = reduce(torch.maximum, [shadow.high for shadow in labelled])
    return Shadow(low, high, huge=huge)


def either(first: Shadow, second: Shadow) -> Shadow:
    """The shadow of an element that is one of the two."""
    least, most = torch.minimum(first.least, second.least), torch.maximum(first.most, second.most)
    return union(first, second).between(least, most)


def select(condition: Tensor, first: Shadow, second: Shadow) -> Shadow:
    """`first` where the condition holds, and `second` elsewhere."""
    low, high, least, most = (
        one if one is other else torch.where(condition, one, other)
        for one, other in zip(first.fields, second.fields, strict=True)
    )
    return Shadow(low, high, least, most, first.huge or second.huge)


def constant(values: Tensor | complex) -> Shadow:
    """The shadow of known values. Those that float64 cannot hold, and NaN, are treated as unknown."""
    if isinstance(values, complex) or (isinstance(values, Tensor) and values.is_complex()):
        return UNKNOWN
    if isinstance(values, Tensor):
        whole = not values.is_floating_point()
        for dim, stride in enumerate(values.stride()):
            if stride == 0:
                values = values.narrow(dim, 0, 1)
        exact = compact(values.detach()).to("cpu", torch.float64, copy=True)
    else:
        whole = isinstance(values, int)
        exact = torch.tensor(float(values), dtype=torch.float64, device="cpu")
    lost = exact.abs() > LARGEST_INTEGER if whole else exact.isnan()
    if lost.any():
        return Shadow(huge=not whole).fixed(~lost, exact)
    return Shadow(least=exact, most=exact)


def converted(shadow: Shadow, dtype: torch.dtype) -> Shadow:
    """The shadow after a cast. Rounding keeps order, so bounds are cast too."""
    if not shadow.bounded:
        return shadow
    if dtype.is_complex or (dtype.is_floating_point and dtype.itemsize == 1):  # float8 has no infinity
        return shadow.labels()
    if dtype.is_floating_point:
        return shadow.between(shadow.least.to(dtype), shadow.most.to(dtype))
    if dtype == torch.bool:
        return shadow.labels().fixed(shadow.known, shadow.least != 0)
    return within_range(shadow.between(shadow.least.trunc(), shadow.most.trunc()), dtype)


def within_range(shadow: Shadow, dtype: torch.dtype) -> Shadow:
    """Forget the bounds of integers that may have wrapped round."""
    limits = torch.iinfo(dtype)
    fits = shadow.least >= max(limits.min, -LARGEST_INTEGER)
    fits = fits & (shadow.most <= min(limits.max, LARGEST_INTEGER))
    return select(fits, shadow, shadow.labels())


def compact(field: Field) -> Field:
    """Shrink each axis along which the field is constant."""
    for dim, size in enumerate(field.shape):
        if size > 1:
            first = field.narrow(dim, 0, 1)
            if torch.equal(field, first.expand_as(field)):
                field = first
    if field.ndim and field.numel() == 1:
        return field.reshape(())
    return field


def with_rank(field: Field, rank: int) -> Field:
    """Add the leading axes that broadcasting would."""
    if field.ndim == rank:
        return field
    return field.reshape((1,) * (rank - field.ndim) + tuple(field.shape))


def settled(shadow: Shadow, shape: Sequence[int]) -> Shadow:
    """The form in which a shadow is stored: compact, of the tensor's rank, with no labels on known values."""
    if shadow.bounded:
        shadow = shadow.each(compact)
        shadow = shadow.fixed(shadow.known, shadow.least)
    else:
        shadow = Shadow(shadow.low, shadow.high, huge=shadow.huge)

    def stored(field: Field) -> Field:
        field = with_rank(field, len(shape))
        if any(size not in (1, full) for size, full in zip(field.shape, shape, strict=True)):
            raise ValueError(f"a shadow of shape {tuple(field.shape)} does not fit {tuple(shape)}")
        smaller = compact(field)
        return smaller.clone() if smaller.numel() < field.numel() else smaller  # frees the larger one

    return shadow.each(stored)
