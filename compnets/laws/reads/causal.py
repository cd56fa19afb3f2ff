"""No output reads a later input."""

from typing import Any

from compnets.engine.judge.clause import Clause
from compnets.engine.judge.reads import UNBOUNDED, Reads, by_position
from compnets.engine.law import Law, checked_name
from compnets.engine.probe.profile import Profile
from compnets.laws.reads.alignment import alignments
from compnets.subjects.axes import TIME
from compnets.subjects.roles import Hints

ALIGNED = "f(x)[:, :cut] = f(x')[:, :cut] if x[:, :cut] = x'[:, :cut]"
STRIDED = "f(x) = f(x') at the outputs due before cut, if x[:, :cut] = x'[:, :cut]"


class Causal(Law):
    """An output reads no later position of any input that has the axis, in either mode.

    >>> import compnets, torch
    >>> conv = torch.nn.Conv1d(2, 2, kernel_size=3, padding=1)
    >>> subject = compnets.Subject(conv, example=torch.randn(1, 2, 9), axes={"input": "batch _ time"})
    >>> compnets.check(subject, [compnets.Causal()]).outcome
    'falsified'
    """

    name = "causal"
    _provable = True

    def __init__(self, axis: str = TIME) -> None:
        self._axis = checked_name("axis", axis)

    def _options(self) -> dict[str, Any]:
        return {} if self._axis == TIME else {"axis": self._axis}

    def _hints(self) -> Hints:
        return Hints(axis=self._axis)

    def _clauses(self, profile: Profile) -> list[Clause]:
        clauses = []
        for alignment in alignments(profile, self._axis):
            equation = STRIDED if alignment.last_reads else ALIGNED
            if not profile.subject.inputs:
                equation = f"f(x) = f(x') before cut, if x = x' before cut along {self._axis}"
            clause = Clause(
                "alignment" if alignment.doubtful else self.name,
                equation,
                reads=Reads(
                    by_position(self._axis), before=UNBOUNDED, after=0, last_reads=alignment.last_reads
                ),
                axis=self._axis,
                cut="anywhere",
                least_length=2,
                hint=alignment.hint,
                doubtful=alignment.doubtful,
            )
            clauses.append(clause)
        return clauses
