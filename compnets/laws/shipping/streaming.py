"""A model gives the same answers in one pass, in chunks and step by step."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from compnets._support.wording import some_of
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
    Inapplicable,
    Law,
    Model,
    Modes,
    Profile,
    Remarks,
    Scope,
    Tensors,
    checked_name,
)
from compnets.engine.sandbox.sandbox import ModelRaised, Setting
from compnets.laws.real_positions import at_real_positions
from compnets.laws.shipping.streams import Stream, state_tensors
from compnets.subjects.axes import TIME
from compnets.subjects.structure import Lengths, Padding

PARTS = ("chunked", "step", "state", "gradients")
SINGLE_STEPS = 12  # round the cut; every step of a long input would cost a forward each

_OTHER_SIDE = {"left": "right", "right": "left"}

Pieces = Callable[[Case], list[int]]


class Streaming(Law):
    """In eval mode, feeding an input in pieces, with a state between them, agrees with the forward.

    The pieces go to the module's method `stream(..., state) -> (y, state)`, or to the subject's adapter of
    that name. Either takes the inputs by name, in their order, or as one `x` in the form of the example.
    Otherwise they go to the forward with its cache argument, such as `past_key_values` or `cache`, and the
    cache is looked for in what the forward returns. The first state is None.

    If the example has a mask, rows are padded on the example's side and compared at their real positions.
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

        profile.leave_out_outputs_without(self._axis)
        # Other laws leave the cache to this one, which says below what it leaves out of that.
        states = tuple(f"{name.rstrip('.')}," for name in profile.sandbox.caller.state)
        profile.not_checked[:] = [each for each in profile.not_checked if not each.startswith(states)]
        scope = Scope(axis=self._axis, cut="pieces", modes=self._modes, least_length=2, effort=1 / len(PARTS))

        def clause(name: str, equation: str, sides: Any, pieces: Pieces, scope: Scope, **more: Any) -> Clause:
            remarks = Remarks(detail=lambda case: f"streamed in pieces of {pieces(case)}", **more)
            return Equation(name, equation, partial(sides, pieces), remarks=remarks, scope=scope)

        clauses = [
            clause("chunked", "f(x) = stream over x in chunks", forms.outputs, forms.chunks, scope),
            clause("step", "f(x) = stream over x in single steps", forms.outputs, forms.steps, scope),
        ]
        no_state, no_gradients = forms.obstacles()
        # What a state holds at a padded position is anybody's guess, and NaN there would spoil a gradient.
        unpadded = partial(clause, pieces=forms.chunks, scope=replace(scope, padded=False), locatable=False)
        if no_state or not self._state:
            profile.leave_out(f"the final state{no_state}")
        else:
            hint = (
                "each state is flattened. If its layout may depend on the pieces, use Streaming(state=False)"
            )
            equation = "the state after stream(x) = the state after streaming x in chunks"
            clauses.append(unpadded("state", equation, forms.states, hint=hint))
        if no_gradients or not self._gradients:
            profile.leave_out(f"gradients{no_gradients}")
        else:
            hint = "if the state is detached on purpose, use Streaming(gradients=False)"
            equation = "the gradients through f(x) = the gradients through stream, in chunks"
            clauses.append(unpadded("gradients", equation, forms.gradients, hint=hint, owner=forms.owner))
        for leaf, mask in profile.signature.of_kind(Padding):
            if mask.axis(leaf) == self._axis and mask.side != "any" and not isinstance(mask, Lengths):
                profile.leave_out(
                    f"padding on the {_OTHER_SIDE[mask.side]}; the example's mask sets the side"
                )
            if clauses[2:]:
                profile.leave_out("the state and the gradients of padded rows")
        return [*clauses[:-1], replace(clauses[-1], vacuous=forms.unstreamed)]


class _Forms:
    def __init__(self, profile: Profile, axis: str) -> None:
        self._profile, self._sandbox, self._axis = profile, profile.sandbox, axis
        self._lengths = profile.sizes[axis]
        self.stream = Stream(profile, axis)
        self._streamed_names: list[str] = []  # the outputs that the stream has too; the probe finds them
        self._lacking: dict[str, None] = {}  # outputs that have the axis, and that the stream did not give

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
        sizes, signature = pieces(case), self._profile.signature

        def at_real(form: Via) -> Tensors:
            # Within the call, so that NaN at padding counts for nothing, and after it, for inner values.
            masked = partial(at_real_positions, signature, model.outputs, case.x)
            return masked(model(case.x, lambda values: masked(form(values))))

        whole = at_real(self._sandbox.call)
        try:
            streamed = at_real(self._streamed(sizes))
        except ModelRaised as error:
            real = signature.real_positions(case.x).get(self._axis)
            if real is None or self.stream.cached or all(each.any(1).all() for each in real.split(sizes, 1)):
                raise
            self._profile.leave_out("pieces in which a row is all padding, on which the stream raises")
            raise Inapplicable("a row of a piece is all padding") from error
        timed = [name for name in whole if self._axis in model.outputs[name] and name not in streamed]
        self._lacking |= {
            n: None for n in timed if not (self.stream.cached and self.stream.cached.is_cache(n))
        }
        return {name: whole[name] for name in streamed}, streamed

    def unstreamed(self) -> str | None:
        if not self._lacking:
            return None
        self._profile.leave_out(names := some_of(self._lacking))
        return (
            f"the pieces cannot be joined to give {names}, which has the axis {self._axis}. Return it from "
            "the stream too, or pick the outputs to check with Subject(..., output=...)"
        )

    def states(self, pieces: Pieces, model: Model, case: Case) -> tuple[Tensors, Tensors]:
        def state(sizes: list[int], values: Tensors) -> Tensors:
            return {"state": flat_row(state_tensors(self.stream.run(values, sizes)[1]))}

        return model(case.x, partial(state, [self._length(case)])), model(
            case.x, partial(state, pieces(case))
        )

    def gradients(self, pieces: Pieces, model: Model, case: Case) -> tuple[Tensors, Tensors]:
        forms = (self._sandbox.call, self._streamed(pieces(case)))
        left, right = (model(case.x, partial(self._gradient, form)) for form in forms)
        return left, right

    def owner(self, position: tuple[int, ...]) -> str:
        return f"the gradient of {owner_at(position, self._sandbox.trainable)}"

    def obstacles(self) -> tuple[str, str]:
        """Why the final state cannot be compared, and why gradients cannot. Empty where they can."""
        if self.stream.cached:
            return ", since a cache's layout depends on how it was filled", " through a cache"
        sandbox, unit = self._sandbox, self._lengths[0]
        sizes = [unit, unit] if 2 * unit in self._lengths else [unit]

        def look(values: Tensors) -> tuple[str, str]:
            with differentiating():
                real_inputs(self._profile.signature, values)
                outputs, state = self.stream.run(values, sizes)
                self._streamed_names = list(outputs)
                no_state = "" if state_tensors(state) else ", which holds no tensor"
                if not all(
                    linear_loss(each).requires_grad for each in (outputs, self._shared(sandbox.call(values)))
                ):
                    return no_state, ", since the forward or the stream has none"
            try:
                self._gradient(self._streamed(sizes), values)
            except RuntimeError as error:
                if "inplace" not in str(error):
                    raise
                return no_state, ", since the stream writes its state in place, and so has no backward"
            return no_state, ""

        sandbox.load(Setting())
        return sandbox.run(look, sandbox.prepare(self._profile.resizer.sample({self._axis: sum(sizes)})))

    def _length(self, case: Case) -> int:
        return self._profile.signature.sizes(case.x)[self._axis]

    def _shared(self, outputs: Tensors) -> Tensors:
        return {name: outputs[name] for name in self._streamed_names}

    def _streamed(self, sizes: list[int]) -> Via:
        return lambda values: self.stream.run(values, sizes)[0]

    def _gradient(self, form: Via, values: Tensors) -> Tensors:
        with differentiating():
            sources = self._sandbox.trainable | real_inputs(self._profile.signature, values)
            return flattened(gradients_of(linear_loss(self._shared(form(values))), sources), sources)
