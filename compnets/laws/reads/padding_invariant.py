"""Padding changes nothing at the real positions."""

from dataclasses import replace

from compnets._support.errors import CompnetsError
from compnets.engine.law import (
    Clause,
    Equation,
    Hints,
    Law,
    Modes,
    Pattern,
    Profile,
    Remarks,
    Scope,
    checked_name,
)
from compnets.laws.reads.padding import Padder, padders
from compnets.subjects.axes import BATCH
from compnets.subjects.domains import Side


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

    def __init__(self, side: Side | None = None, mask: str | None = None, *, modes: Modes = None) -> None:
        super().__init__(modes=modes)
        if side not in (None, "right", "left"):
            raise CompnetsError(f'side is "right" or "left", not {side!r}')
        self._side, self._mask = side, None if mask is None else checked_name("mask", mask)

    def _hints(self) -> Hints:
        return Hints(mask=self._mask)

    def _clauses(self, profile: Profile) -> list[Clause]:
        found = padders(profile, self._side, self._mask)
        return [clause for each in found for clause in _clauses_of(profile, each, named=len(found) > 1)]


def _clauses_of(profile: Profile, padder: Padder, *, named: bool) -> list[Clause]:
    suffix = f" in {padder.axis}" if named else ""
    amount = Equation(
        f"amount{suffix}",
        "f(x with padding) = f(x) at the real positions",
        padder.amount,
        outputs=tuple(profile.outputs_with(BATCH) or profile.outputs),
        scope=Scope(prepare=padder.padded, axis=padder.axis, cut="pieces", least_length=2),
        remarks=Remarks(detail=padder.detail),
    )
    if not padder.masks:
        return [amount]
    equation = "f(x with padding) = f(x with other padding) at the real positions"
    return [
        amount,
        Pattern(
            f"content{suffix}",
            equation,
            padder.content,
            reads=padder.reads,
            scope=amount.scope,
            remarks=amount.remarks,
            outputs=amount.outputs,
        )
        if padder.reads
        else replace(amount, name="content", statement=equation, sides=padder.content),
    ]
