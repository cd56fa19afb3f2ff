"""A check runs a model hundreds of times, and what it prints each time would bury the verdict."""

import io
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout

HIDDEN = "what the model printed was hidden; set COMPNETS_TRACEBACK=1 to see it"


class Sink(io.TextIOBase):
    was_used = False

    def write(self, text: str) -> int:
        self.was_used |= bool(text.strip())
        return len(text)


@contextmanager
def quiet() -> Iterator[Sink]:
    sink = Sink()
    with ExitStack() as undo:
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        if not os.environ.get("COMPNETS_TRACEBACK"):
            undo.enter_context(redirect_stdout(sink))
            undo.enter_context(redirect_stderr(sink))
            undo.callback(logging.disable, logging.root.manager.disable)
            logging.disable(logging.CRITICAL)
        yield sink
