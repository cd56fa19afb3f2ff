"""No output reads a later input."""

from compnets.engine.judge.reads import UNBOUNDED, Reads, by_position
from compnets.engine.law import Clause, Hints, Law, Modes, Pattern, Profile, Remarks, Scope, checked_name
from compnets.laws.reads.alignment import alignments
from compnets.subjects.axes import TIME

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

    def __init__(self, axis: str = TIME, *, modes: Modes = None) -> None:
        super().__init__(modes=modes)
        self._axis = checked_name("axis", axis)

    def _hints(self) -> Hints:
        return Hints(axis=self._axis)

    def _clauses(self, profile: Profile) -> list[Clause]:
        clauses = []
        for alignment in alignments(profile, self._axis):
            equation = STRIDED if alignment.last_reads else ALIGNED
            if not profile.subject.inputs:
                equation = f"f(x) = f(x') before cut, if x = x' before cut along {self._axis}"
            clause = Pattern(
                "alignment" if alignment.doubtful else self.name,
                equation,
                (
                    reads := Reads(
                        by_position(self._axis), before=UNBOUNDED, after=0, last_reads=alignment.last_reads
                    )
                ).sides,
                reads=reads,
                scope=Scope(axis=self._axis, cut="anywhere", least_length=2),
                remarks=Remarks(hint=alignment.hint, doubtful=alignment.doubtful),
            )
            clauses.append(clause)
        return clauses
