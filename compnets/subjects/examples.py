"""The examples of a subject: one call, a list of calls, or those that a Hypothesis strategy draws."""

import random
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import hypothesis
from hypothesis.errors import NoSuchExample
from hypothesis.strategies import SearchStrategy
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from compnets._support.errors import CompnetsError
from compnets.subjects.leaves import CallForm, Tensors, parts_of, read_call
from compnets.subjects.modules import parameters_of, positional_names

DRAWN_EXAMPLES = 60  # a search tries each with several weights and cuts


def is_collection(example: Any) -> bool:
    """Whether the user supplies every input, so that none may be made up."""
    return isinstance(example, list | SearchStrategy)


def read_examples(
    example: Any, function: Callable[..., Any], skipped: int, seed: int
) -> tuple[CallForm, list[Tensors]]:
    """All share the first one's form. They are returned largest first, which tells most about the axes.

    `function` is what they are given to, after `skipped` arguments of its own.
    """
    calls = example if isinstance(example, list) else [example]
    if isinstance(example, SearchStrategy):
        calls = drawn(example, DRAWN_EXAMPLES, seed)
    read = [_as_called(call, function, skipped) for call in calls]
    form, first = read[0]
    for number, (_, values) in enumerate(read):
        if {name: value.ndim for name, value in values.items()} != {n: v.ndim for n, v in first.items()}:
            raise CompnetsError(
                f"example {number} has other tensors, or other numbers of dimensions, than the first"
            )
    for name, value in form.sealed.items():
        if isinstance(value, BlockMask) and any(other.sealed.get(name) is not value for other, _ in read):
            raise CompnetsError(f"{name} is a BlockMask, which fits one call alone, so give one example")
    examples = [values for _, values in read]
    return form, sorted(examples, key=lambda values: -sum(value.numel() for value in values.values()))


def _as_called(example: Any, function: Callable[..., Any], skipped: int) -> tuple[CallForm, Tensors]:
    """A data loader's batch is the forward's keyword arguments or its one argument, as its names tell."""
    parameters, positional = parameters_of(function), positional_names(function)[skipped:]
    required = [name for name in positional if parameters[name].default is parameters[name].empty]
    opened = None if type(example) is tuple or isinstance(example, Tensor) else parts_of(example)
    fields = opened[0] if opened else {}
    if fields and len(required) == 1 and required[0] not in fields:
        fits_in_order = isinstance(example, tuple) and len(fields) <= len(positional)
        return read_call(example, positional, bare=not fits_in_order)
    if fields and not isinstance(example, Mapping) and not fields.keys().isdisjoint(parameters):
        is_in_order = isinstance(example, tuple) and list(fields) == positional[: len(fields)]
        return read_call(example if is_in_order else fields, positional)
    return read_call(example, positional)


def drawn(strategy: SearchStrategy[Any], count: int, seed: int) -> list[Any]:
    """Values of a strategy, the same for a seed on every machine."""
    values: list[Any] = []

    def keep(value: Any) -> bool:
        values.append(value)
        return False

    # Each setting is given, because Hypothesis changes its defaults when it sees a CI machine.
    settings = hypothesis.settings(
        max_examples=count,
        deadline=None,
        derandomize=False,
        database=None,
        phases=[hypothesis.Phase.generate],
        verbosity=hypothesis.Verbosity.quiet,
        print_blob=False,
        backend="hypothesis",
    )
    find = partial(hypothesis.find, strategy, keep, settings=settings, random=random.Random(seed))
    with ThreadPoolExecutor(1) as thread, suppress(NoSuchExample):
        # Hypothesis refuses to run inside a caller's own @given test, and a new thread costs it a collection.
        if hypothesis.currently_in_test_context():
            thread.submit(find).result()
        else:
            find()
    return values
