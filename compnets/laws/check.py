"""Checking laws on a subject, and running a saved counterexample again."""

import math
import os
import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from compnets._support.errors import USER_FAULTS, CompnetsError, describe, require_count
from compnets.engine import storage
from compnets.engine.bench import open_bench
from compnets.engine.law import Law, Search, Verdict
from compnets.engine.result import Report, Result
from compnets.engine.survey import Survey, survey
from compnets.laws.choice import LAWS, Laws, laws_for
from compnets.subjects.subject import Subject, target_of


def check(
    subject: Subject, laws: Laws | None = None, *, seed: int | None = None, effort: float = 1.0
) -> Report:
    """Search for a counterexample to each law. The model and the random streams are left as they were.

    `laws` are law objects or names; without them, the subject's own, or else those that apply to it.
    `seed` defaults to `COMPNETS_SEED`, or 0. `effort` scales the number of cases.
    A model that raises gives the outcome `error`.
    """
    search = make_search(seed, effort)
    return Report(tuple(_check_one(subject, law, search) for law in laws_for(subject, laws)))


def make_search(seed: int | None, effort: float) -> Search:
    if seed is None:
        text = os.environ.get("COMPNETS_SEED") or "0"
        if not text.isdecimal():
            raise CompnetsError(f"COMPNETS_SEED must be a whole number, not {text!r}")
        seed = int(text)
    require_count("the seed", seed, 0, 2**63 - 1)
    if not (isinstance(effort, int | float) and math.isfinite(effort) and 0 < effort <= 1000):
        raise CompnetsError(f"effort must be above 0 and at most 1000, not {effort!r}")
    return Search(seed, effort)


def replay_saved(path: Path, saved: storage.Saved, subject: Subject, law: Law | None) -> Report:
    if law is None:
        if saved.law_reference is None:
            raise CompnetsError(
                f"the law {saved.law!r} has no global name: call compnets.replay(file, law=...)"
            )
        built_in = LAWS.get(saved.law_reference) if saved.law_options else None
        try:
            law = (
                built_in._from_options(saved.law_options)
                if built_in
                else laws_for(subject, saved.law_reference)[0]
            )
        except (KeyError, TypeError) as error:
            raise CompnetsError(f"{path} is damaged: {error}") from error
    pad = subject.pad if saved.pad is None else saved.pad
    subject = replace(subject, channels=saved.channels or subject.channels, pad=pad, expected_failures={})
    verdict = _verdict(subject, saved.search, partial(law._replay, evidence=saved.evidence))
    if verdict.counterexample:
        verdict = replace(verdict, counterexample=replace(verdict.counterexample, file=str(path)))
    return Report((_result(subject, law, saved.search, verdict),))


def _check_one(subject: Subject, law: Law, search: Search) -> Result:
    return _result(
        subject, law, search, _with_saved_file(subject, law, search, _verdict(subject, search, law._search))
    )


def _with_saved_file(subject: Subject, law: Law, search: Search, verdict: Verdict) -> Verdict:
    if not (verdict.counterexample and verdict.evidence):
        return verdict
    target = target_of(subject)
    reference = law._reference() or (law.name if any(law is each for each in subject.laws) else None)
    channels = dict(subject.channels) if isinstance(subject.channels, Mapping) else _paths(subject.channels)
    saved = storage.Saved(
        subject.name,
        target,
        subject.inputs,
        law.name,
        reference,
        law._options(),
        search,
        verdict.evidence,
        channels,
        subject.pad,
        subject._weights,
    )
    try:
        file = str(storage.save(saved))
    except (CompnetsError, KeyError, ValueError) as error:  # a full disk, or a dtype that safetensors lacks
        return replace(
            verdict, notes=(*verdict.notes, f"the counterexample was not saved: {describe(error)}")
        )
    command = f"compnets replay {shlex.quote(file)}"
    if not (target and reference):
        command = f"compnets.replay({file!r}, subject{'' if reference else ', law=law'})"
    return replace(verdict, counterexample=replace(verdict.counterexample, file=file, replay=command))


def _paths(channels: Iterable[str]) -> list[str]:
    return [channels] if isinstance(channels, str) else list(channels)


def _verdict(subject: Subject, search: Search, work: Callable[[Survey, Search], Verdict]) -> Verdict:
    try:
        with open_bench(subject, search.seed) as bench:
            found = survey(bench)
            verdict = work(found, search)
            return replace(verdict, notes=(*found.notes, *verdict.notes))
    except USER_FAULTS as error:
        if os.environ.get("COMPNETS_TRACEBACK"):
            raise
        return Verdict("error", describe(error))


def _result(subject: Subject, law: Law, search: Search, verdict: Verdict) -> Result:
    return Result(
        subject.name,
        law.name,
        verdict.outcome,
        verdict.message,
        verdict.counterexample,
        verdict.parts,
        verdict.searched,
        verdict.notes,
        search.seed,
        subject.expected_failures.get(law.name),
    )
