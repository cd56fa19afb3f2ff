"""Several laws on one subject. The model is built, sandboxed and probed once for them all."""

import os
import shlex
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace

from compnets._support.errors import USER_FAULTS, CompnetsError, describe
from compnets._support.imports import checkouts_kept_apart
from compnets._support.randomness import seed_everything
from compnets.engine.counterexample import storage
from compnets.engine.law import Hints, Law
from compnets.engine.probe.profile import Profile
from compnets.engine.proof.weightless import NEEDS_WEIGHTS, Unfollowed, is_weightless, open_weightless
from compnets.engine.results.result import Result
from compnets.engine.results.verdict import Verdict
from compnets.engine.sandbox.eager import running_eagerly
from compnets.engine.sandbox.options import Options
from compnets.engine.sandbox.quiet import HIDDEN, quiet
from compnets.engine.sandbox.sandbox import Sandbox, TimedOut, open_sandbox
from compnets.subjects.subject import Subject, target_of

Work = Callable[[Profile], Verdict]

_SHORT_OF_A_PROOF = {
    "searched": "a proof was required, and the search that found no counterexample is none",
    "bounded": "a proof for every size and mask was required, and this one is bounded. "
    '--require-proof=bounded, or require_proof="bounded", accepts it',
}


class Session(ExitStack):
    def __init__(self, subject: Subject, options: Options) -> None:
        super().__init__()
        self.subject, self.options = subject, options
        self._open = self.enter_context(ExitStack())
        self._sandbox: Sandbox | None = None
        self._profiles: dict[Hints, Profile] = {}

    def profile(self, hints: Hints, options: Options | None = None) -> Profile:
        """A view of its own for one law, so that no verdict depends on the laws before it."""
        options = options or self.options
        if self._sandbox is None or self._sandbox.options != options:
            self._close_sandbox()
            opened = open_weightless if is_weightless(self.subject.model) else open_sandbox
            self._open.enter_context(checkouts_kept_apart())
            self._sandbox = self._open.enter_context(opened(self.subject, options))
        if hints not in self._profiles:
            with running_eagerly(self._sandbox):
                self._profiles[hints] = Profile(self._sandbox, hints)
        seed_everything(options.seed)
        return self._profiles[hints].for_one_law()

    def check(self, law: Law, work: Work, *, save: bool = True) -> Result:
        verdict = self._verdict(law, work)
        required, evidence = self.options.require_proof, verdict.evidence
        if required and evidence in _SHORT_OF_A_PROOF and evidence != required:
            verdict = replace(verdict, outcome="inconclusive", message=_SHORT_OF_A_PROOF[evidence])
        if save:
            verdict = self._with_saved_file(law, verdict)
        return Result(
            self.subject.name,
            law.name,
            verdict.outcome,
            verdict.message,
            verdict.counterexample,
            verdict.parts,
            verdict.searched,
            verdict.notes,
            self.options.seed,
            self.subject.expected_failures.get(law.name),
            verdict.evidence,
            verdict.proof if verdict.outcome == "passed" else None,
            verdict.not_checked,
        )

    def _close_sandbox(self) -> None:
        self._open.close()
        self._sandbox, self._profiles = None, {}

    def _verdict(self, law: Law, work: Work) -> Verdict:
        if is_weightless(self.subject.model) and not law._provable:
            return Verdict("inconclusive", NEEDS_WEIGHTS)
        try:
            with quiet() as printed:
                verdict = self._run(law, law._hints(), work)
        except KeyboardInterrupt as interruption:
            interruption.add_note(f"while checking {law.name} of {self.subject.name}")
            raise
        except Unfollowed as error:
            return Verdict("inconclusive", str(error))
        except TimedOut as error:
            self._close_sandbox()  # it was interrupted anywhere
            return Verdict("error", f"in {law.name}, {error}")
        except USER_FAULTS as error:
            if os.environ.get("COMPNETS_TRACEBACK"):
                raise
            return Verdict("error", describe(error))
        return replace(verdict, notes=(*verdict.notes, *[HIDDEN] * printed.was_used))

    def _run(self, law: Law, hints: Hints, work: Work) -> Verdict:
        profile = self.profile(hints, replace(self.options, device=None) if law._simulates_device else None)
        with running_eagerly(profile.sandbox, unless=law._runs_compiled) as rewritten:
            verdict = work(profile)
        return replace(
            verdict,
            notes=(*profile.notes, *verdict.notes),
            not_checked=tuple(dict.fromkeys((*verdict.not_checked, *profile.not_checked, *rewritten))),
            searched={**verdict.searched, **profile.searched},
        )

    def _with_saved_file(self, law: Law, verdict: Verdict) -> Verdict:
        if not (verdict.counterexample and verdict.witness):
            return verdict
        subject, target = self.subject, target_of(self.subject)
        is_declared = any(law is each for each in subject.laws)
        reference = law._reference() or (law.name if is_declared else None)
        channels = [subject.channels] if isinstance(subject.channels, str) else subject.channels
        saved = storage.Saved(
            subject=subject.name,
            target=target,
            inputs=subject.inputs,
            law=law.name,
            law_reference=reference,
            law_options=law._options() or {},
            search=self.options,
            evidence=verdict.witness,
            channels=dict(channels) if isinstance(channels, Mapping) else list(channels),
            pad=subject.pad,
            weights=subject._weights,
            limits=dict(subject.limits),
        )
        try:
            file = str(storage.save(saved))
        except (CompnetsError, KeyError, ValueError) as error:  # a full disk, or a dtype that it lacks
            note = f"the counterexample was not saved: {describe(error)}"
            return replace(verdict, notes=(*verdict.notes, note))
        command = f"compnets replay {shlex.quote(file)}"
        if not (target and reference):
            command = f"compnets.replay({file!r}, subject{'' if reference else ', law=law'})"
        return replace(verdict, counterexample=replace(verdict.counterexample, file=file, replay=command))
