"""No output reads a later input."""

from torch import Tensor

from compnets._support.errors import CompnetsError, require_count
from compnets.engine.law import Modes, Profile
from compnets.laws.reads.alignment import Alignment, alignments
from compnets.laws.reads.leak_shape import law_that_holds
from compnets.laws.reads.pattern import Reads
from compnets.subjects.axes import TIME
from compnets.subjects.inputs import LENGTH_LIMIT


class Causal(Reads):
    """An output reads no later position of any input that has the axis, in either mode.

    It may also read `lookahead` more positions, the rest of its own `chunk`, and the first `prefix`
    positions. With `strict`, it may not read its own position, or its own chunk.

    >>> import compnets, torch
    >>> conv = torch.nn.Conv1d(2, 2, kernel_size=3, padding=1)
    >>> subject = compnets.Subject(conv, example=torch.randn(1, 2, 9), axes={"input": "batch _ time"})
    >>> [compnets.check(subject, compnets.Causal(lookahead=steps)).outcome for steps in (0, 1)]
    ['falsified', 'passed']
    """

    name = "causal"

    def __init__(
        self,
        axis: str = TIME,
        *,
        lookahead: int = 0,
        chunk: int = 1,
        prefix: int = 0,
        strict: bool = False,
        exactly: bool = False,
        modes: Modes = None,
    ) -> None:
        for name, value, least in (("lookahead", lookahead, 0), ("chunk", chunk, 1), ("prefix", prefix, 0)):
            require_count(name, value, least, LENGTH_LIMIT)
        if not isinstance(strict, bool) or (strict and lookahead):
            raise CompnetsError("strict is true or false, and does not go with a lookahead")

        def pattern(q: Tensor, k: Tensor) -> Tensor:
            end = (q // chunk + (not strict)) * chunk + lookahead
            return (k < end) | (k < prefix) if prefix else k < end

        super().__init__(pattern, axis, exactly=exactly, modes=modes)
        self._reach = max((not strict) * chunk + lookahead, prefix, 1) - 1
        usual = {"lookahead": lookahead, "chunk": chunk * (chunk > 1), "prefix": prefix, "strict": strict}
        self._differences = ", ".join(f"{name}={value}" for name, value in usual.items() if value)

    def _variant(self, profile: Profile) -> str:
        return self._differences

    def _statement(self) -> str:
        if self._differences:
            return super()._statement()
        return f"f(x) = f(x') before cut, if x = x' before cut along {self._axis}"

    def _alignments(self, profile: Profile) -> list[Alignment]:
        return alignments(profile, self._axis)

    def _advice(self, profile: Profile) -> str:
        return law_that_holds(profile, self._axis, self._modes)
