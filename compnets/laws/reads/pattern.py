"""The one law about which positions an output may read. `causal`, `local` and others are patterns on it."""

import inspect
from collections.abc import Callable

import torch
from torch import Tensor

from compnets._support.errors import CompnetsError
from compnets._support.references import resolve
from compnets.engine.judge.access import ByPosition
from compnets.engine.law import Clause, Hints, Law, Modes, Pattern, Profile, Remarks, Scope, checked_name
from compnets.laws.reads.alignment import Alignment
from compnets.laws.reads.exactly import every_pair_is_read
from compnets.subjects.axes import TIME, names_under

LONGEST_LOOKED_AT = 4096  # for the first pair that a pattern bars
_FLEX = ("b", "h")  # the first parameters of a `mask_mod`, which has no use for them here


class Reads(Law):
    """The output at position q reads the input at position k only if `pattern(q, k)`.

    Write the pattern with tensor operators, as for `flex_attention`. Each further parameter names an input,
    and gets one row of it. With `exactly`, every pair that it allows must really be read.

    >>> import compnets, torch
    >>> def in_pairs(x):
    ...     return x + x.unflatten(1, (-1, 2)).flip(2).flatten(1, 2)
    >>> subject = compnets.Subject(in_pairs, compnets.features(4, multiple_of=2))
    >>> laws = ["causal", compnets.Reads(lambda q, k: k // 2 == q // 2)]
    >>> [each.evidence for each in compnets.check(subject, laws).results]
    ['counterexample', 'proved']
    """

    name = "reads"
    _provable = _tries_optional_mask = True
    _reach = 0  # no pair is barred within so many positions, so shorter inputs say nothing

    def __init__(
        self,
        pattern: Callable[..., Tensor] | str,
        axis: str = TIME,
        *,
        exactly: bool = False,
        modes: Modes = None,
    ) -> None:
        super().__init__(modes=modes)
        function = resolve(pattern) if isinstance(pattern, str) else pattern
        parameters = inspect.signature(function).parameters.values() if callable(function) else ()
        names = [each.name for each in parameters if each.default is each.empty]
        if len(names) < 2 or not isinstance(exactly, bool):
            raise CompnetsError(
                "Reads takes a function of two positions, such as lambda q, k: k <= q, and exactly=True or "
                "False"
            )
        skipped = len(_FLEX) * (tuple(names[:2]) == _FLEX and len(names) >= 4)
        self._pattern: Callable[..., Tensor] = lambda *given: function(*[None] * skipped, *given)
        self._uses, self._axis, self._exactly = names[skipped + 2 :], checked_name("axis", axis), exactly

    def _hints(self) -> Hints:
        return Hints(axis=self._axis, reach=self._reach)

    def _statement(self) -> str:
        return f"f(x) = f(x') at each position along {self._axis} that may read only where x = x'"

    def _alignments(self, profile: Profile) -> list[Alignment]:
        """A pattern's q counts the output's own positions, however many there are."""
        names = profile.require_output_axis(self._axis)
        return [
            Alignment({name: torch.clone for name in names if self._axis in profile.outputs[name].strided})
        ]

    def _advice(self, profile: Profile) -> str:
        return ""

    def _clauses(self, profile: Profile) -> list[Clause]:
        inputs, clauses = list(profile.signature.leaves), list[Clause]()
        held = tuple(names_under(name, inputs, "input in the pattern:")[0] for name in self._uses)
        for alignment in self._alignments(profile):
            access = ByPosition(self._axis, self._pattern, held, alignment.last_reads)
            scope = Scope(
                axis=self._axis,
                cut="anywhere",
                least_length=self._least_length(profile, access),
                modes=self._modes,
            )
            remarks = Remarks(
                hint=alignment.hint, doubtful=alignment.doubtful, advice=lambda _: self._advice(profile)
            )
            name = "alignment" if alignment.doubtful else self.name
            clauses.append(
                Pattern(name, self._statement(), access.sides, access=access, scope=scope, remarks=remarks)
            )
        profile.leave_out_outputs_without(self._axis)
        return (
            clauses + [every_pair_is_read(profile, access, self._chosen_modes or ("eval",))] * self._exactly
        )

    def _least_length(self, profile: Profile, access: ByPosition) -> int:
        if self._reach or access.held or access.aligned:
            return self._reach + 2
        positions = torch.arange(min(profile.sizes[self._axis][-1], LONGEST_LOOKED_AT))
        barred = (~access.flags(positions, positions)).nonzero()
        if not len(barred) and len(positions) > 1 and not self._exactly:
            raise CompnetsError(
                f"the pattern allows every pair up to a {self._axis} of {len(positions)}, so there is "
                f"nothing to check"
            )
        return max(int(barred.amax(1).min()) + 1, 2) if len(barred) else 2
