"""Padding changes nothing at the real positions."""

from dataclasses import replace
from typing import Any

from compnets._support.errors import CompnetsError
from compnets.engine.judge.clause import Clause
from compnets.engine.law import Law, checked_name
from compnets.engine.probe.profile import Profile
from compnets.engine.results.verdict import Verdict
from compnets.engine.sandbox.options import Options
from compnets.laws.reads.padding import Padder, padders
from compnets.subjects.axes import BATCH
from compnets.subjects.domains import Side
from compnets.subjects.roles import Hints


class PaddingInvariant(Law):
    """In both modes, neither the amount of padding nor what it holds changes a real output.

    `mask` names the argument that marks the padding, or holds the rows' lengths; without it, each such
    argument is checked. Without `side`, the law pads where the example does, or else on the right.

    >>> import compnets, torch
    >>> subject = compnets.Subject(
    ...     lambda x, mask: (x * mask).mean(1),
    ...     example={"x": torch.randn(2, 3), "mask": torch.tensor([[1, 1, 1], [1, 0, 0]])},
    ...     axes={"x": "batch time", "mask": "batch time"},
    ... )
    >>> compnets.check(subject, [compnets.PaddingInvariant(mask="mask")]).outcome
    'falsified'
    """

    name = "padding-invariant"
    _provable = True

    def __init__(self, side: Side | None = None, mask: str | None = None) -> None:
        if side not in (None, "right", "left"):
            raise CompnetsError(f'side is "right" or "left", not {side!r}')
        self._side, self._mask = side, None if mask is None else checked_name("mask", mask)

    def _options(self) -> dict[str, Any]:
        return {"side": self._side, "mask": self._mask}

    def _hints(self) -> Hints:
        return Hints(mask=self._mask)

    def _clauses(self, profile: Profile) -> list[Clause]:
        found = padders(profile, self._side, self._mask)
        return [clause for each in found for clause in _clauses_of(profile, each, named=len(found) > 1)]

    def _search(self, profile: Profile, options: Options) -> Verdict:
        verdict = super()._search(profile, options)
        if verdict.outcome != "passed":
            return verdict
        sides = [
            f"{each.axis} was padded on the {each.side} only; side={each.other_side!r} tries the other"
            for each in padders(profile, self._side, self._mask)
        ]
        return replace(verdict, notes=(*verdict.notes, *sides))


def _clauses_of(profile: Profile, padder: Padder, *, named: bool) -> list[Clause]:
    suffix = f" in {padder.axis}" if named else ""
    amount = Clause(
        f"amount{suffix}",
        "f(x with padding) = f(x) at the real positions",
        padder.amount,
        prepare=padder.padded,
        # A loss over the whole batch may rightly count a position that follows the padding.
        outputs=tuple(profile.outputs_with(BATCH) or profile.outputs),
        axis=padder.axis,
        cut="pieces",
        least_length=2,
        detail=padder.detail,
    )
    if not padder.masks:
        return [amount]
    equation = "f(x with padding) = f(x with other padding) at the real positions"
    return [
        amount,
        replace(amount, name=f"content{suffix}", equation=equation, sides=padder.content, reads=padder.reads),
    ]
