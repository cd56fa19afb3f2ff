"""Python's collector, which walks every object again and again while a proof builds its many small ones."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

THRESHOLDS = (200_000, 20, 100)  # the usual ones spend a third of a large model's proof on collections


@contextmanager
def rarely_collecting() -> Iterator[None]:
    before = gc.get_threshold()
    gc.set_threshold(*THRESHOLDS)
    try:
        yield
    finally:
        gc.set_threshold(*before)
