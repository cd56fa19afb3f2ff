"""The examples of a subject: one call, a list of calls, or those that a Hypothesis strategy draws."""

import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import hypothesis
from hypothesis.errors import NoSuchExample
from hypothesis.strategies import SearchStrategy

from compnets._support.errors import CompnetsError
from compnets.subjects.leaves import CallForm, Tensors, read_call

DRAWN_EXAMPLES = 60  # a search tries each with several weights and cuts


def is_collection(example: Any) -> bool:
    """Whether the user supplies every input, so that none may be made up."""
    return isinstance(example, list | SearchStrategy)


def read_examples(example: Any, parameters: Sequence[str], seed: int) -> tuple[CallForm, list[Tensors]]:
    """All share the first one's form. They are returned largest first, which tells most about the axes."""
    calls = example if isinstance(example, list) else [example]
    if isinstance(example, SearchStrategy):
        calls = drawn(example, DRAWN_EXAMPLES, seed)
    read = [read_call(call, parameters) for call in calls]
    form, first = read[0]
    for number, (_, values) in enumerate(read):
        if {name: value.ndim for name, value in values.items()} != {n: v.ndim for n, v in first.items()}:
            raise CompnetsError(
                f"example {number} has other tensors, or other numbers of dimensions, than the first"
            )
    examples = [{name: value.detach().cpu() for name, value in values.items()} for _, values in read]
    return form, sorted(examples, key=lambda values: -sum(value.numel() for value in values.values()))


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
