"""Several laws on one subject. The model is built, sandboxed and probed once for them all."""

import json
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
from compnets.engine.sandbox.flex.attention import AS_RUN_BY, Kernel
from compnets.engine.sandbox.options import Options
from compnets.engine.sandbox.quiet import HIDDEN, quiet
from compnets.engine.sandbox.sandbox import OutOfMemory, Sandbox, TimedOut, open_sandbox
from compnets.subjects.signature import RoleInDoubt
from compnets.subjects.subject import Subject, target_of

Work = Callable[[Profile], Verdict]

_SHORT_OF_A_PROOF = {
    "searched": "a proof was required, and the search that found no counterexample is none",
    "bounded": "a proof for every size and mask was required, and this one is bounded. "
    '--require-proof=bounded, or require_proof="bounded", accepts it',
}


class Session(ExitStack):
    def __init__(self, subject: Subject, options: Options, *, replays: bool = False) -> None:
        super().__init__()
        self.subject, self.options = subject, options
        self._replays = replays  # a saved case, which is not saved again
        self._open = self.enter_context(ExitStack())
        self._sandbox: Sandbox | None = None
        self._profiles: dict[tuple[Hints, Kernel], Profile] = {}
        self._kernel: Kernel = "fused"  # of flex_attention

    def profile(self, hints: Hints, options: Options | None = None) -> Profile:
        """A view of its own for one law, so that no verdict depends on the laws before it."""
        options = options or self.options
        if self._sandbox is None or self._sandbox.options != options:
            self._close_sandbox()
            opened = open_weightless if is_weightless(self.subject.model) else open_sandbox
            self._open.enter_context(checkouts_kept_apart())
            self._sandbox = self._open.enter_context(opened(self.subject, options))
        self._sandbox.caller.flex.kernel = self._kernel
        if (key := (hints, self._kernel)) not in self._profiles:
            with running_eagerly(self._sandbox):
                self._profiles[key] = Profile(self._sandbox, hints)
        seed_everything(options.seed)
        return self._profiles[key].for_one_law()

    def check(self, law: Law, work: Work) -> Result:
        verdict = self._verdict(law, work)
        required, evidence = self.options.require_proof, verdict.evidence
        if required and evidence in _SHORT_OF_A_PROOF and evidence != required:
            verdict = replace(verdict, outcome="inconclusive", message=_SHORT_OF_A_PROOF[evidence])
        if not self._replays:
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
            verdict.variant,
        )

    def _close_sandbox(self) -> None:
        self._open.close()
        self._sandbox, self._profiles = None, {}

    def _verdict(self, law: Law, work: Work) -> Verdict:
        if is_weightless(self.subject.model) and not law._provable:
            return Verdict("inconclusive", NEEDS_WEIGHTS)
        try:
            with quiet() as printed:
                verdict = self._under_both_kernels(law, work)
        except KeyboardInterrupt as interruption:
            interruption.add_note(f"while checking {law.name} of {self.subject.name}")
            raise
        except Unfollowed as error:
            return Verdict("inconclusive", str(error))
        except (TimedOut, OutOfMemory) as error:
            self._close_sandbox()  # it was interrupted anywhere
            return Verdict("error", f"in {law.name}, {error}")
        except USER_FAULTS as error:
            if os.environ.get("COMPNETS_TRACEBACK"):
                raise
            return Verdict("error", describe(error))
        return replace(verdict, notes=(*verdict.notes, *[HIDDEN] * printed.was_used))

    def _under_both_kernels(self, law: Law, work: Work) -> Verdict:
        """Where flex_attention's block lists may say other than its mask_mod, a law must hold by either."""
        fused = self._despite_doubts(law, work)
        if not (self._sandbox and self._sandbox.caller.flex.kernels_may_differ) or law._sets_the_kernel:
            return fused
        if fused.outcome != "passed":
            return replace(fused, notes=(*fused.notes, AS_RUN_BY["fused"]))
        self._kernel = "eager"
        try:
            eager = self._despite_doubts(law, work)
        finally:
            self._kernel = "fused"
        if eager.outcome != "passed":
            return replace(eager, notes=(*eager.notes, AS_RUN_BY["eager"]))
        weaker = min(
            fused, eager, key=lambda each: ["searched", "bounded", "proved"].index(str(each.evidence))
        )
        return replace(weaker, not_checked=tuple(dict.fromkeys((*fused.not_checked, *eager.not_checked))))

    def _despite_doubts(self, law: Law, work: Work) -> Verdict:
        """An input whose role is in doubt is first read in one way. A verdict that turns on that is none."""
        options, hints = replace(self.options, device=None) if law._simulates_device else None, law._hints()
        profile = self.profile(hints, options)
        verdict = self._run(law, profile, work)
        # As data, an input was held to more than any other role would ask. A mask's two senses are equals.
        senses = [doubt for doubt in profile.doubts if doubt.taken != "data"]
        # A saved case was drawn for the first reading, and says nothing under the other.
        if verdict.outcome == "passed" and (self._replays or not (senses and law._needs_the_sense)):
            taken = [
                f"the other sense of {d.name}, which was taken as {d.taken}; {_asking([d])}" for d in senses
            ]
            return replace(verdict, not_checked=(*verdict.not_checked, *taken))
        if self._replays or not profile.doubts:
            return verdict
        roles = (*hints.roles, *((doubt.name, doubt.other) for doubt in profile.doubts))
        other = self._run(law, self.profile(replace(hints, roles=roles), options), work)
        if "passed" not in (verdict.outcome, other.outcome):
            return verdict
        readings = [f"{d.name} as {d.taken} or as {d.other}" for d in profile.doubts]
        raise CompnetsError(
            f"the verdict turns on whether to take {' and '.join(readings)}: it is {verdict.outcome} in the "
            f"first case and {other.outcome} in the second. To settle it, {_asking(profile.doubts)}"
        )

    def _run(self, law: Law, profile: Profile, work: Work) -> Verdict:
        with profile.at_the_end, running_eagerly(profile.sandbox, unless=law._runs_compiled) as rewritten:
            verdict = work(profile)
        if verdict.outcome == "passed" and profile.undecided:
            verdict = replace(verdict, outcome="inconclusive", message=profile.undecided[0])
        return replace(
            verdict,
            notes=(*profile.notes, *verdict.notes),
            not_checked=tuple(
                dict.fromkeys(
                    (*verdict.not_checked, *profile.not_checked, *profile.never_passed(), *rewritten)
                )
            ),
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
            roles=dict(subject.roles),
            ranges=dict(subject.ranges),
            slots=dict(subject.slots),
            axes={str(name): text for name, text in (subject.axes or {}).items()},
            model=subject._model,
        )
        try:
            file = str(storage.save(saved))
        except (CompnetsError, KeyError, ValueError) as error:  # a full disk, or a dtype that it lacks
            note = f"the counterexample was not saved: {describe(error)}"
            return replace(verdict, notes=(*verdict.notes, note))
        command = f"compnets replay {shlex.quote(file)}"
        if target and subject._is_from_a_script:  # which is never run because a file names it
            command += f" --target {shlex.quote(target)}"
        if not (target and reference):
            command = f"compnets.replay({file!r}, subject{'' if reference else ', law=law'})"
        return replace(verdict, counterexample=replace(verdict.counterexample, file=file, replay=command))


def _asking(doubts: list[RoleInDoubt]) -> str:
    """A line to paste. "keep" is a mask that is true at real positions, and "pad" one true at padding."""
    roles = {doubt.name: doubt.other if doubt.taken == "data" else doubt.taken for doubt in doubts}
    flags = " ".join(f"--role {name}={role}" for name, role in roles.items())
    return (
        f"give Subject roles={json.dumps(roles)}, or give {flags}. "
        'A mask is "keep" if it is true at real positions and "pad" if at padding; other flags are "data"'
    )
