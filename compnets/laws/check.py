"""Checking laws on a subject, out of harm's way.

The model runs in a forked copy of this process wherever that is possible. Nothing that it does there can
reach the caller's model, and if it ends the process, that is one law's error. The other laws go on in a new
copy. Elsewhere, as on a machine with a GPU, it runs here, and a snapshot puts back what it has reached.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from compnets._support.workers import Died, can_fork, in_worker, is_worker
from compnets.engine.decide import decide
from compnets.engine.law import Law
from compnets.engine.results.result import Report, Result
from compnets.engine.sandbox.options import DEFAULT_TIMEOUT, Options, RequiredProof, checked_options
from compnets.engine.sandbox.snapshot import Snapshot
from compnets.engine.session import Session
from compnets.laws.choice import Laws, named_laws
from compnets.laws.defaults import BASIC_LAWS, default_laws, usual_law
from compnets.subjects.subject import Subject, adapters_of


@dataclass(frozen=True)
class Planned:
    """The laws that are about to be checked, and those that do not apply, each with the reason."""

    names: list[str]
    skipped: dict[str, str] = field(default_factory=dict)


Work = Callable[[int], Iterator[Planned | Result]]  # from the number of laws that are done already


def check(
    subject: Subject,
    laws: Laws | None = None,
    *,
    seed: int | None = None,
    effort: float = 1.0,
    timeout: float = DEFAULT_TIMEOUT,
    device: torch.device | str | None = None,
    require_proof: RequiredProof = False,
) -> Report:
    """Judge each law. The model, whatever it reaches, and the random streams are left as they were.

    A model that raises gives the outcome `error`.

    Args:
        subject: The model and its example call.
        laws: Law objects or names. Without them, the subject's own, or else those that apply to it.
        seed: Of the search. It defaults to `COMPNETS_SEED`, or 0.
        effort: Scales the number of cases.
        timeout: Seconds for one forward pass.
        device: Where to run. By default, where the model is.
        require_proof: With True, a pass that is not `proved` is inconclusive. "bounded" accepts that too.

    >>> import compnets, torch
    >>> subject = compnets.Subject(torch.nn.Linear(4, 2), example=torch.randn(3, 4))
    >>> [result.law for result in compnets.check(subject, effort=0.1).results]
    ['batch-independent', 'live', 'deterministic']
    """
    options = checked_options(seed, effort, timeout, device, require_proof)
    chosen = named_laws(subject, laws)
    names = BASIC_LAWS if chosen is None else [law.name for law in chosen]
    events = isolated(partial(results, subject, chosen, options), subject, chosen or (), names, options)
    return Report(tuple(each for each in events if isinstance(each, Result)))


def results(
    subject: Subject, laws: Sequence[Law] | None, options: Options, done: int = 0
) -> Iterator[Planned | Result]:
    """In this process. Without `laws`, those that apply to the subject."""
    with Session(subject, options) as session:
        skipped = {}
        if laws is None:
            defaults = default_laws(session)
            laws, skipped = [usual_law(name, subject) for name in defaults.names], defaults.skipped
        yield Planned([law.name for law in laws], skipped)
        for law in laws[done:]:
            yield session.check(law, partial(decide, law))


def applicable_laws(subject: Subject, options: Options) -> list[str]:
    """The names of the default laws, for a caller that makes a test of each."""

    def plan(done: int) -> Iterator[Planned | Result]:
        with Session(subject, options) as session:
            yield Planned(default_laws(session).names)

    events = list(isolated(plan, subject, (), (), options))
    return next((each.names for each in events if isinstance(each, Planned)), list(BASIC_LAWS))


def isolated(
    work: Work, subject: Subject, laws: Sequence[Law], names: Sequence[str], options: Options
) -> Iterator[Any]:
    """In a forked process if that is possible, and not done already. A debugger needs the model here."""
    if is_worker() or not can_fork() or os.environ.get("COMPNETS_TRACEBACK"):
        return work(0)
    # A forked process has only the one thread, so a model that waits for another would hang there.
    if Snapshot(subject.model, [*adapters_of(subject), *(law._given for law in laws)]).meets_threads:
        return work(0)
    return supervised(work, subject.name, names, options.seed)


def supervised(work: Work, subject: str, names: Sequence[str], seed: int) -> Iterator[Any]:
    """The events of `work` from a worker. `names` stand for the laws until it has named its own."""
    done, is_planned = 0, False
    while True:
        cause = None
        try:
            for event in in_worker(partial(work, done)):
                if isinstance(event, Died):
                    cause = event.cause
                elif not (isinstance(event, Planned) and is_planned):
                    if isinstance(event, Planned):
                        names, is_planned = event.names, True
                    done += isinstance(event, Result)
                    yield event
        except KeyboardInterrupt as interruption:
            notes = getattr(interruption, "__notes__", [])
            if done < len(names) and not any(note.startswith("while checking") for note in notes):
                interruption.add_note(f"while checking {names[done]} of {subject}")
            raise
        if cause is None:
            return
        # A worker that died before its first law would die there again.
        for name in names[done : done + 1] if is_planned else names:
            yield Result(subject, name, "error", cause, seed=seed)
            done += 1
        if done >= len(names):
            return
