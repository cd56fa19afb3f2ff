"""An output reads only what is near it."""

from compnets._support.errors import CompnetsError, require_count
from compnets.engine.judge.reads import Reads, by_position
from compnets.engine.law import Clause, Hints, Law, Modes, Pattern, Profile, Scope, checked_name
from compnets.subjects.axes import TIME
from compnets.subjects.inputs import LENGTH_LIMIT


class Local(Law):
    """An output reads no position further away than `radius`, in either mode.

    >>> import compnets, torch
    >>> conv = torch.nn.Conv1d(2, 2, kernel_size=5, padding=2)
    >>> subject = compnets.Subject(conv, example=torch.randn(1, 2, 9), axes={"input": "batch _ time"})
    >>> [compnets.check(subject, compnets.Local(radius), effort=0.1).outcome for radius in (1, 2)]
    ['falsified', 'passed']
    """

    name = "local"
    _provable = True

    def __init__(self, radius: int, axis: str = TIME, *, modes: Modes = None) -> None:
        super().__init__(modes=modes)
        require_count("radius", radius, 0, LENGTH_LIMIT)
        self._radius, self._axis = radius, checked_name("axis", axis)

    def _hints(self) -> Hints:
        return Hints(axis=self._axis, reach=self._radius)

    def _clauses(self, profile: Profile) -> list[Clause]:
        axis, radius = self._axis, self._radius
        for name in profile.require_output_axis(axis):
            if axis in profile.outputs[name].strided:
                raise CompnetsError(
                    f"local needs one output for each position, and {name} has another {axis}"
                )
        if axis in profile.signature.edge_axes.values():
            raise CompnetsError(f"local does not apply to {axis}: a graph's nodes have no positions in a row")
        equation = f"f(x) = f(x') at each position within {radius} of which x = x' along {axis}"
        reads = Reads(by_position(axis), before=radius, after=radius)
        return [
            Pattern(
                self.name,
                equation,
                reads.sides,
                reads=reads,
                scope=Scope(axis=axis, cut="anywhere", least_length=radius + 2),
            )
        ]
