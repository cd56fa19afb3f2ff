"""Padding changes nothing at the real positions."""

from collections.abc import Callable
from functools import partial

from compnets._support.errors import CompnetsError
from compnets.engine.judge.access import ByPadding
from compnets.engine.law import (
    Clause,
    Equation,
    Hints,
    Law,
    Mode,
    Modes,
    Pattern,
    Profile,
    Remarks,
    Scope,
    checked_name,
)
from compnets.laws.reads.padding import Padder, padders
from compnets.subjects.axes import BATCH
from compnets.subjects.roles import MASK
from compnets.subjects.structure import Side


class PaddingInvariant(Law):
    """In both modes, neither the amount of padding nor what it holds changes a real output.

    `mask` names the argument that marks the padding, or holds the rows' lengths; without it, each such
    argument is checked. Without `side`, the law pads where the example does, or else on the right.
    `side="any"` is both sides, and holes between real positions.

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
    _provable = _needs_the_sense = True

    def __init__(self, side: Side | None = None, mask: str | None = None, *, modes: Modes = None) -> None:
        super().__init__(modes=modes)
        if side not in (None, "right", "left", "any"):
            raise CompnetsError(f'side is "right", "left" or "any", not {side!r}')
        self._side, self._mask = side, None if mask is None else checked_name("mask", mask)

    def _hints(self) -> Hints:
        return Hints(roles=((self._mask, MASK),) if self._mask else ())

    def _variant(self, profile: Profile) -> str:
        sides = {each.side for each in padders(profile.with_mask() or profile, self._side, self._mask)}
        return (
            "padded on either side, and with holes"
            if "any" in sides
            else f"padded on the {' and the '.join(sorted(sides))}"
        )

    def _clauses(self, profile: Profile) -> list[Clause]:
        found, clauses = padders(profile, self._side, self._mask), []
        for each in found:
            suffix = f" in {each.axis}" * any(other.axis != each.axis for other in found)
            suffix += f", {each.manner}" * any(other.side == "any" for other in found)
            clauses += _clauses_of(profile, each, suffix, self._modes)
        if profile.outputs_with(BATCH):
            profile.leave_out_outputs_without(BATCH)
        return clauses


def _clauses_of(profile: Profile, padder: Padder, suffix: str, modes: tuple[Mode, ...]) -> list[Clause]:
    parts = [("amount", "f(x with padding) = f(x) at the real positions", padder.amount)]
    if padder.masks:
        parts.append(
            ("content", "f(x with padding) = f(x with other padding) at the real positions", padder.content)
        )
    kind: Callable[..., Clause] = Equation
    if padder.is_ragged:  # one proof covers both parts
        kind = partial(
            Pattern,
            access=ByPadding(padder.axis, padder.side),
            across_sizes="the amount of padding changes no output",
        )
    return [
        kind(
            name + suffix,
            statement,
            sides,
            outputs=tuple(profile.outputs_with(BATCH) or profile.outputs),
            scope=Scope(prepare=padder.padded, axis=padder.axis, cut="pieces", least_length=2, modes=modes),
            remarks=Remarks(detail=padder.detail),
        )
        for name, statement, sides in parts
    ]
