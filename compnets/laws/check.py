"""Checking laws on a subject, and running a saved counterexample again."""

import os
import shlex
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from compnets._support.errors import USER_FAULTS, CompnetsError, describe
from compnets.engine.counterexample import storage
from compnets.engine.law import Law
from compnets.engine.probe.profile import Profile
from compnets.engine.proof.weightless import NEEDS_WEIGHTS, Unfollowed, is_weightless, open_weightless
from compnets.engine.results.result import Report, Result
from compnets.engine.results.verdict import Verdict
from compnets.engine.sandbox.options import DEFAULT_TIMEOUT, Options, checked_options
from compnets.engine.sandbox.quiet import HIDDEN, quiet
from compnets.engine.sandbox.sandbox import TimedOut, open_sandbox
from compnets.laws.catalogue import LAWS
from compnets.laws.choice import Laws, laws_for
from compnets.subjects.subject import Subject, target_of

ONLY_SEARCHED = "a proof was required, and the search that found no counterexample is none"


def check(
    subject: Subject,
    laws: Laws | None = None,
    *,
    seed: int | None = None,
    effort: float = 1.0,
    timeout: float = DEFAULT_TIMEOUT,
    device: torch.device | str | None = None,
    require_proof: bool = False,
) -> Report:
    """Judge each law. The model and the random streams are left as they were.

    A model that raises gives the outcome `error`.

    Args:
        subject: The model and its example call.
        laws: Law objects or names. Without them, the subject's own, or else those that apply to it.
        seed: Of the search. It defaults to `COMPNETS_SEED`, or 0.
        effort: Scales the number of cases.
        timeout: Seconds for one forward pass.
        device: Where to run. By default, where the model is.
        require_proof: Whether a law that was only searched is inconclusive.

    >>> import compnets, torch
    >>> subject = compnets.Subject(torch.nn.Linear(4, 2), example=torch.randn(3, 4))
    >>> [result.law for result in compnets.check(subject, effort=0.1).results]
    ['batch-independent', 'live', 'deterministic']
    """
    options = checked_options(seed, effort, timeout, device, require_proof)
    return Report(tuple(check_one(subject, law, options) for law in laws_for(subject, laws, options)))


def check_one(subject: Subject, law: Law, options: Options) -> Result:
    verdict = _verdict(subject, law, options, law._search)
    if options.require_proof and verdict.evidence == "searched":
        verdict = replace(verdict, outcome="inconclusive", message=ONLY_SEARCHED)
    return _result(subject, law, options, _with_saved_file(subject, law, options, verdict))


def replay_saved(path: Path, saved: storage.Saved, subject: Subject, law: Law | None) -> Report:
    law = law or _saved_law(path, saved, subject)
    pad = subject.pad if saved.pad is None else saved.pad
    subject = replace(
        subject,
        channels=saved.channels or subject.channels,
        limits=saved.limits or subject.limits,
        pad=pad,
        expected_failures={},
    )
    verdict = _verdict(subject, law, saved.search, partial(law._replay, witness=saved.evidence))
    if verdict.counterexample:
        verdict = replace(verdict, counterexample=replace(verdict.counterexample, file=str(path)))
    return Report((_result(subject, law, saved.search, verdict),))


def _saved_law(path: Path, saved: storage.Saved, subject: Subject) -> Law:
    if saved.law_reference is None:
        raise CompnetsError(f"the law {saved.law!r} has no global name: call compnets.replay(file, law=...)")
    try:
        if saved.law_options and saved.law_reference in LAWS:
            return LAWS[saved.law_reference]._from_options(saved.law_options)
        return laws_for(subject, saved.law_reference)[0]
    except (KeyError, TypeError) as error:
        raise CompnetsError(f"{path} is damaged: {error}") from error


def _with_saved_file(subject: Subject, law: Law, options: Options, verdict: Verdict) -> Verdict:
    if not (verdict.counterexample and verdict.witness):
        return verdict
    target = target_of(subject)
    is_declared = any(law is each for each in subject.laws)
    reference = law._reference() or (law.name if is_declared else None)
    channels = [subject.channels] if isinstance(subject.channels, str) else subject.channels
    saved = storage.Saved(
        subject=subject.name,
        target=target,
        inputs=subject.inputs,
        law=law.name,
        law_reference=reference,
        law_options=law._options(),
        search=options,
        evidence=verdict.witness,
        channels=dict(channels) if isinstance(channels, Mapping) else list(channels),
        pad=subject.pad,
        weights=subject._weights,
        limits=dict(subject.limits),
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


def _verdict(
    subject: Subject, law: Law, options: Options, work: Callable[[Profile, Options], Verdict]
) -> Verdict:
    if law._simulates_device:
        options = replace(options, device=None)
    weightless = is_weightless(subject.model)
    if weightless and not law._provable:
        return Verdict("inconclusive", NEEDS_WEIGHTS)
    try:
        with (
            quiet() as printed,
            (open_weightless if weightless else open_sandbox)(subject, options) as sandbox,
        ):
            profile = Profile(sandbox, law._hints())
            verdict = work(profile, options)
    except KeyboardInterrupt as interruption:
        interruption.add_note(f"while checking {law.name} of {subject.name}")
        raise
    except Unfollowed as error:
        return Verdict("inconclusive", str(error))
    except TimedOut as error:
        return Verdict("error", f"in {law.name}, {error}")
    except USER_FAULTS as error:
        if os.environ.get("COMPNETS_TRACEBACK"):
            raise
        return Verdict("error", describe(error))
    return replace(verdict, notes=(*profile.notes, *verdict.notes, *[HIDDEN] * printed.was_used))


def _result(subject: Subject, law: Law, options: Options, verdict: Verdict) -> Result:
    return Result(
        subject.name,
        law.name,
        verdict.outcome,
        verdict.message,
        verdict.counterexample,
        verdict.parts,
        verdict.searched,
        verdict.notes,
        options.seed,
        subject.expected_failures.get(law.name),
        verdict.evidence,
        verdict.proof if verdict.evidence == "proved" else None,
    )
