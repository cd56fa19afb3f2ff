"""A model gives the same answers in one pass, in chunks and step by step."""

from collections.abc import Callable
from functools import partial
from typing import Any

from compnets.engine.judge.cases import Via
from compnets.engine.judge.gradient import (
    differentiating,
    flat_row,
    flattened,
    gradients_of,
    linear_loss,
    owner_at,
    real_inputs,
)
from compnets.engine.law import (
    Case,
    Clause,
    Equation,
    Hints,
    Law,
    Model,
    Modes,
    Profile,
    Remarks,
    Scope,
    Tensors,
    checked_name,
)
from compnets.engine.sandbox.sandbox import Setting
from compnets.laws.shipping.streams import Stream, state_tensors
from compnets.subjects.axes import TIME

PARTS = ("chunked", "step", "state", "gradients")
SINGLE_STEPS = 12  # round the cut; every step of a long input would cost a forward each

Pieces = Callable[[Case], list[int]]


class Streaming(Law):
    """In eval mode, feeding an input in pieces, with a state between them, agrees with the forward.

    The pieces go to the module's method `stream(..., state) -> (y, state)`, to the subject's adapter of that
    name, or else to the forward with its cache argument, such as `past_key_values`. The first state is None.
    Outputs, final states and gradients are compared. `gradients=False` suits a state that is detached,
    and `state=False` one whose layout depends on the pieces.

    >>> import compnets, torch
    >>> gru = torch.nn.GRU(2, 3, batch_first=True)
    >>> subject = compnets.Subject(
    ...     gru, compnets.features(2, max_len=8), output=lambda y: y[0], stream=lambda gru, x, h: gru(x, h)
    ... )
    >>> compnets.check(subject, [compnets.Streaming()], effort=0.1).outcome
    'passed'
    """

    name = "streaming"
    _usual_modes = ("eval",)
    _parts = PARTS

    def __init__(
        self, *, state: bool = True, gradients: bool = True, axis: str = TIME, modes: Modes = None
    ) -> None:
        super().__init__(modes=modes)
        self._state, self._gradients, self._axis = bool(state), bool(gradients), checked_name("axis", axis)

    def _hints(self) -> Hints:
        return Hints(axis=self._axis)

    def _clauses(self, profile: Profile) -> list[Clause]:
        profile.require_output_axis(self._axis)
        forms = _Forms(profile, self._axis)

        def clause(
            name: str, equation: str, sides: Any, pieces: Pieces = forms.chunks, **remarks: Any
        ) -> Clause:
            return Equation(
                name,
                equation,
                partial(sides, pieces),
                remarks=Remarks(detail=lambda case: f"streamed in pieces of {pieces(case)}", **remarks),
                scope=Scope(
                    axis=self._axis,
                    cut="pieces",
                    modes=self._modes,
                    least_length=2,
                    padded=False,
                    effort=1 / len(PARTS),
                ),
            )

        clauses = [
            clause("chunked", "f(x) = stream over x in chunks", forms.outputs),
            clause("step", "f(x) = stream over x in single steps", forms.outputs, forms.steps),
        ]
        # A cache's layout depends on how it was filled, and it is not made to carry gradients.
        has_state, has_gradients = (False, False) if forms.stream.cache_argument else forms.probe()
        if has_state and self._state:
            hint = (
                "each state is flattened. If its layout may depend on the pieces, use Streaming(state=False)"
            )
            equation = "the state after stream(x) = the state after streaming x in chunks"
            clauses.append(clause("state", equation, forms.states, hint=hint, locatable=False))
        if has_gradients and self._gradients:
            hint = "if the state is detached on purpose, use Streaming(gradients=False)"
            equation = "the gradients through f(x) = the gradients through stream, in chunks"
            clauses.append(
                clause("gradients", equation, forms.gradients, hint=hint, owner=forms.owner, locatable=False)
            )
        return clauses


class _Forms:
    def __init__(self, profile: Profile, axis: str) -> None:
        self._profile, self._sandbox, self._axis = profile, profile.sandbox, axis
        self._lengths = profile.sizes[axis]
        self.stream = Stream(profile, axis)
        self._streamed_names: list[str] = []  # the outputs that the stream has too; the probe finds them

    def chunks(self, case: Case) -> list[int]:
        rest = self._length(case) - case.cut
        halves = [rest // 2, rest - rest // 2]
        return [case.cut, *(halves if rest > 2 and all(n in self._lengths for n in halves) else [rest])]

    def steps(self, case: Case) -> list[int]:
        """The shortest pieces that the model takes, from just before the cut, between two chunks."""
        unit, length = self._lengths[0], self._length(case)
        before = max(case.cut // unit - SINGLE_STEPS // 2, 0) * unit
        singles = [unit] * min((length - before) // unit, SINGLE_STEPS)
        sizes = [n for n in (before, *singles, length - before - sum(singles)) if n]
        return sizes if all(n in self._lengths for n in sizes) else self.chunks(case)

    def outputs(self, pieces: Pieces, model: Model, case: Case) -> tuple[Tensors, Tensors]:
        whole, streamed = model(case.x), model(case.x, self._streamed(pieces(case)))
        return {name: whole[name] for name in streamed}, streamed

    def states(self, pieces: Pieces, model: Model, case: Case) -> tuple[Tensors, Tensors]:
        def state(sizes: list[int], values: Tensors) -> Tensors:
            return {"state": flat_row(state_tensors(self.stream.run(values, sizes)[1]))}

        return model(case.x, partial(state, [self._length(case)])), model(
            case.x, partial(state, pieces(case))
        )

    def gradients(self, pieces: Pieces, model: Model, case: Case) -> tuple[Tensors, Tensors]:
        forms = (self._forward, self._streamed(pieces(case)))
        left, right = (model(case.x, partial(self._gradient, form)) for form in forms)
        return left, right

    def owner(self, position: tuple[int, ...]) -> str:
        return f"the gradient of {owner_at(position, self._sandbox.trainable)}"

    def probe(self) -> tuple[bool, bool]:
        """Whether the state holds tensors, and whether both forms can be differentiated."""
        sandbox, unit = self._sandbox, self._lengths[0]
        sizes = [unit, unit] if 2 * unit in self._lengths else [unit]

        def look(values: Tensors) -> tuple[bool, bool]:
            with differentiating():
                real_inputs(self._profile.signature, values)
                outputs, state = self.stream.run(values, sizes)
                self._streamed_names = list(outputs)
                has_state = bool(state_tensors(state))
                if not (
                    linear_loss(outputs).requires_grad and linear_loss(self._forward(values)).requires_grad
                ):
                    return has_state, False
            try:
                self._gradient(self._streamed(sizes), values)
            except RuntimeError as error:  # a cache that is written in place has no backward
                if "inplace" not in str(error):
                    raise
                return has_state, False
            return has_state, True

        sandbox.load(Setting())
        return sandbox.run(look, sandbox.prepare(self._profile.resizer.sample({self._axis: sum(sizes)})))

    def _length(self, case: Case) -> int:
        return self._profile.signature.sizes(case.x)[self._axis]

    def _forward(self, values: Tensors) -> Tensors:
        outputs = self._sandbox.call(values)
        return {name: outputs[name] for name in self._streamed_names}

    def _streamed(self, sizes: list[int]) -> Via:
        return lambda values: self.stream.run(values, sizes)[0]

    def _gradient(self, form: Via, values: Tensors) -> Tensors:
        with differentiating():
            sources = self._sandbox.trainable | real_inputs(self._profile.signature, values)
            return flattened(gradients_of(linear_loss(form(values)), sources), sources)
