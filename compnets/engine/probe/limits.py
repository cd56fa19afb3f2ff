"""Finding the sizes that a model accepts along one axis, by trying it."""

import re
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from compnets._support.errors import CompnetsError

Refusal = Callable[[int], Exception | None]  # what the model raises at a size, if anything

LARGEST_STEP = 64  # between accepted sizes that is looked for, beside the example's own size
SPECIAL_ROWS = 2  # position tables often keep a row or two for padding and special tokens
LIMIT_NAME = re.compile(
    r"max_\w*(len|length|positions?|position_embeddings)|n_positions|n_ctx|context_len(gth)?"
)
CHUNK_NAME = re.compile(r"\w*(chunk|block|window|segment|seq)\w*", re.IGNORECASE)
# Long RoPE switches at `original_max_position_embeddings`, which is no limit.
THRESHOLD_NAME = re.compile(rf"\w*({LIMIT_NAME.pattern}|{CHUNK_NAME.pattern})", re.IGNORECASE)
_MAYBE_A_LIMIT = re.compile(r"len|pos|block|ctx|context|seq|window|limit|max|time|step|chunk|^_?[TLN]$")


@dataclass(frozen=True)
class Bounds:
    """What is known before trying."""

    accepted: int
    top: int  # sizes above it are of no interest
    lowest: int = 1
    step: int | None = None


def accepted_sizes(refusal: Refusal, bounds: Bounds) -> range:
    """Evenly spaced sizes round one that is accepted. Whether all between the ends work, the search finds."""
    step = bounds.step or _step(refusal, bounds)
    if step is None:
        return range(bounds.accepted, bounds.accepted + 1)
    downwards = range(bounds.accepted, bounds.lowest - 1, -step)
    upwards = range(bounds.accepted, max(bounds.top, bounds.accepted) + 1, step)
    lowest, highest = (sizes[count_accepted(sizes, refusal) - 1] for sizes in (downwards, upwards))
    return range(lowest, highest + 1, step)


def count_accepted(sizes: range, refusal: Refusal) -> int:
    """How many of `sizes` come before the first that is refused."""
    if refusal(sizes[-1]) is None:
        return len(sizes)
    return max(1, bisect_left(sizes, True, key=lambda size: refusal(size) is not None))


def require_declared_limit(sizes: range, refusal: Refusal, declared: set[int]) -> None:
    """A crash on long inputs is a limit only if the model holds or names that number."""
    limit = sizes[-1]
    error = refusal(limit + sizes.step)
    is_named = error is not None and re.search(rf"(?<![\d.]){limit}(?!\d)", str(error.__cause__))
    if error and not is_named and declared.isdisjoint(range(limit, limit + sizes.step + SPECIAL_ROWS)):
        raise CompnetsError(
            f"{error}. If {limit} is its limit, say so with --max-len {limit}, or with max_len or limits"
        )


def named_lengths(module: nn.Module, names: re.Pattern[str], *, in_groups: bool = False) -> set[int]:
    """The settings, of the modules and of their configurations, that are named like a limit or a chunk."""
    holders = [
        each for part in module.modules() for each in (part, *map(vars(part).get, ("config", "cfg", "args")))
    ]
    settings = [each for holder in holders for each in getattr(holder, "__dict__", {}).items()]
    if in_groups:  # of settings, such as `rope_parameters`
        settings += [each for _, group in settings if type(group) is dict for each in group.items()]
    return {value for name, value in settings if type(value) is int and names.fullmatch(str(name))}


def declared_sizes(module: nn.Module) -> set[int]:
    """Numbers that could be a length limit or a block size: table rows, own tensors and named settings."""
    sizes: set[int] = set()
    for part in module.modules():
        if isinstance(part, nn.Embedding):
            sizes.add(part.num_embeddings)
        elif not type(part).__module__.startswith("torch.nn."):
            own = {**vars(type(part)), **vars(part), **part._parameters, **part._buffers}
            for holder in (own.get("config"), own.get("cfg"), own.get("args")):
                own |= getattr(holder, "__dict__", {})
            for name, value in own.items():
                if isinstance(value, Tensor):
                    sizes.update(value.shape)
                elif type(value) is int and _MAYBE_A_LIMIT.search(name):
                    sizes.add(value)
    return sizes


def _step(refusal: Refusal, bounds: Bounds) -> int | None:
    """The smallest distance to another accepted size, preferring one that holds twice in a row."""

    def accepts(size: int) -> bool:
        return bounds.lowest <= size <= bounds.top and refusal(size) is None

    start, held_once = bounds.accepted, None
    for step in dict.fromkeys((*range(1, min(start, LARGEST_STEP) + 1), start // 2 or 1, start)):
        for sign in (-1, 1):
            if accepts(start + sign * step):
                if accepts(start + 2 * sign * step):
                    return step
                held_once = held_once or step
    return held_once
