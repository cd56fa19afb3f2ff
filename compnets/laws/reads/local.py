"""An output reads only what is near it."""

from compnets._support.errors import CompnetsError, require_count
from compnets.engine.law import Modes, Profile
from compnets.laws.reads.alignment import Alignment, one_to_one
from compnets.laws.reads.pattern import Reads
from compnets.subjects.axes import TIME
from compnets.subjects.inputs import LENGTH_LIMIT


class Local(Reads):
    """An output reads no position further away than `radius`, in either mode.

    >>> import compnets, torch
    >>> conv = torch.nn.Conv1d(2, 2, kernel_size=5, padding=2)
    >>> subject = compnets.Subject(conv, example=torch.randn(1, 2, 9), axes={"input": "batch _ time"})
    >>> [compnets.check(subject, compnets.Local(radius), effort=0.1).outcome for radius in (1, 2)]
    ['falsified', 'passed']
    """

    name = "local"

    def __init__(self, radius: int, axis: str = TIME, *, exactly: bool = False, modes: Modes = None) -> None:
        require_count("radius", radius, 0, LENGTH_LIMIT)
        super().__init__(
            lambda q, k: (q - k <= radius) & (k - q <= radius), axis, exactly=exactly, modes=modes
        )
        self._reach = radius

    def _statement(self) -> str:
        return f"f(x) = f(x') at each position within {self._reach} of which x = x' along {self._axis}"

    def _alignments(self, profile: Profile) -> list[Alignment]:
        if self._axis in profile.signature.edge_axes.values():
            raise CompnetsError(
                f"local does not apply to {self._axis}: a graph's nodes have no positions in a row"
            )
        return one_to_one(profile, self._axis, self.name)
