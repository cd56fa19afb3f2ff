"""Draws that failed before, kept in a Hypothesis database so that a rare fault is not lost with its seed."""

import json
from contextlib import suppress
from dataclasses import asdict

from hypothesis.database import DirectoryBasedExampleDatabase

from compnets._support.files import home
from compnets.engine.search.shapes import Draw
from compnets.subjects.subject import Subject, target_of

KEPT = 4  # for each clause of each subject, so that old failures never slow a search much


class Memory:
    """A cache: if it cannot be read or written, the search goes on without it."""

    def __init__(self, subject: Subject, law: str, part: str) -> None:
        self._database = DirectoryBasedExampleDatabase(home() / "hypothesis")
        self._key = json.dumps([target_of(subject), subject.name, law, part]).encode()

    def draws(self) -> list[Draw]:
        draws = []
        with suppress(OSError, ValueError, TypeError):
            draws = [Draw(**json.loads(value)) for value in sorted(self._database.fetch(self._key))]
        return draws

    def add(self, draw: Draw) -> None:
        with suppress(OSError):
            for old in sorted(self._database.fetch(self._key))[KEPT - 1 :]:
                self._database.delete(self._key, old)
            self._database.save(self._key, json.dumps(asdict(draw)).encode())
