"""A model gives the same answers in one pass, in chunks and step by step."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from compnets._support.errors import CompnetsError
from compnets.engine.bench import Bench, Setting
from compnets.engine.clause import Clause, Example, Model, Sides
from compnets.engine.equation import EquationLaw
from compnets.engine.law import Search, Verdict
from compnets.engine.survey import Survey

_PARTS = ("chunked", "step", "state", "gradients")
_SINGLE_STEPS = 12


class Streaming(EquationLaw):
    """In eval mode, `stream(x, state) -> (y, state)` over pieces of an input agrees with the forward.

    `stream` is the module's method, or the subject's adapter `stream(module, x, state)`. The first state is
    None. Outputs, final states and gradients are compared. `gradients=False` suits a state that is detached,
    and `state=False` one whose layout depends on the pieces.
    """

    name = "streaming"

    def __init__(self, *, state: bool = True, gradients: bool = True) -> None:
        self._state, self._gradients = bool(state), bool(gradients)

    def _options(self) -> dict[str, Any]:
        return {} if self._state and self._gradients else {"state": self._state, "gradients": self._gradients}

    def _search(self, survey: Survey, search: Search) -> Verdict:
        verdict = super()._search(survey, replace(search, effort=search.effort / 4))
        return replace(verdict, parts=dict.fromkeys(_PARTS, "not checked") | dict(verdict.parts))

    def _clauses(self, survey: Survey) -> list[Clause]:
        survey.require_time_axis()
        forms = _Forms(survey.bench, survey.lengths)

        def clause(
            name: str, equation: str, sides: Sides, pieces: Callable[[Example], list[int]], **options: Any
        ) -> Clause:
            def detail(example: Example) -> str:
                return f"streamed in pieces of {pieces(example)}"

            return Clause(
                name,
                equation,
                sides,
                ("eval",),
                least_length=2,
                uses_cut=True,
                splits=True,
                detail=detail,
                **options,
            )

        clauses = []
        for name, how, pieces in (("chunked", "chunks", forms.chunks), ("step", "single steps", forms.steps)):
            sides = partial(forms.outputs, pieces)
            clauses.append(clause(name, f"f(x) = stream over x in {how}", sides, pieces, inner=sides))
        has_state, has_gradients = forms.probe()
        if has_state and self._state:
            hint = (
                "each state is flattened. If its layout may depend on the pieces, use Streaming(state=False)"
            )
            equation = "the state after stream(x) = the state after streaming x in chunks"
            clauses.append(clause("state", equation, forms.states, forms.chunks, hint=hint))
        if has_gradients and self._gradients:
            hint = "if the state is detached on purpose, use Streaming(gradients=False)"
            equation = "the gradients through f(x) = the gradients through stream, in chunks"
            clauses.append(
                clause("gradients", equation, forms.gradients, forms.chunks, hint=hint, locate=forms.owner)
            )
        return clauses


class _Forms:
    def __init__(self, bench: Bench, lengths: range) -> None:
        self._bench, self._lengths = bench, lengths
        if not bench.subject.stream and not callable(getattr(bench.module, "stream", None)):
            raise CompnetsError(
                "streaming needs a method stream(x, state) that returns (y, state), or "
                "Subject(..., stream=...)"
            )

    def chunks(self, example: Example) -> list[int]:
        rest = example.length - example.cut
        halves = [rest // 2, rest - rest // 2]
        return [example.cut, *(halves if rest > 2 and all(n in self._lengths for n in halves) else [rest])]

    def steps(self, example: Example) -> list[int]:
        """The shortest pieces that the model takes, from just before the cut, between two chunks."""
        unit = self._lengths[0]
        before = max(example.cut // unit - _SINGLE_STEPS // 2, 0) * unit
        singles = [unit] * min((example.length - before) // unit, _SINGLE_STEPS)
        sizes = [n for n in (before, *singles, example.length - before - sum(singles)) if n]
        return sizes if all(n in self._lengths for n in sizes) else self.chunks(example)

    def outputs(
        self, pieces: Callable[[Example], list[int]], model: Model, example: Example
    ) -> tuple[Tensor, Tensor]:
        return model(example.x), model(example.x, lambda x: self._run(x, pieces(example))[0])

    def states(self, model: Model, example: Example) -> tuple[Tensor, Tensor]:
        def state(sizes: list[int], x: Tensor) -> Tensor:
            return _flat(_tensors(self._run(x, sizes)[1]))

        return model(example.x, partial(state, [example.length])), model(
            example.x, partial(state, self.chunks(example))
        )

    def gradients(self, model: Model, example: Example) -> tuple[Tensor, Tensor]:
        def streamed(x: Tensor) -> Tensor:
            return self._run(x, self.chunks(example))[0]

        return model(example.x, partial(self._gradient, self._bench.call)), model(
            example.x, partial(self._gradient, streamed)
        )

    def owner(self, position: tuple[int, ...]) -> str:
        """Whose gradient stands at a position of the flattened gradients."""
        trainable = self._bench.trainable
        ends = accumulate(p.numel() * (1 + p.is_complex()) for p in trainable.values())
        return "the gradient of " + next(
            (n for n, end in zip(trainable, ends, strict=True) if position[1] < end), "the input"
        )

    def probe(self) -> tuple[bool, bool]:
        """Whether the state holds tensors, and whether both forms can be differentiated."""
        bench = self._bench
        found: list[bool] = []

        def look(x: Tensor) -> Tensor:
            with torch.enable_grad():
                y, state = self._run(x.requires_grad_(x.is_floating_point()), [unit] * (x.shape[1] // unit))
                found.extend((bool(_tensors(state)), y.requires_grad and bench.call(x).requires_grad))
            if found[1]:
                try:
                    self._gradient(lambda x: self._run(x, [unit] * (x.shape[1] // unit))[0], x)
                except RuntimeError as error:  # a cache that is written in place has no backward
                    if "inplace" not in str(error):
                        raise
                    found[1] = False
            return y

        unit = self._lengths[0]
        bench.load(Setting())
        x, _ = bench.subject.inputs.draw(2, 2 * unit if 2 * unit in self._lengths else unit, seed=0)
        bench.forward(bench.prepare(x), via=look)
        return found[0], found[1]

    def _run(self, x: Tensor, sizes: list[int]) -> tuple[Tensor, Any]:
        module: Any = self._bench.module
        adapter, state, outputs = self._bench.subject.stream, None, []
        for piece in x.split(sizes, dim=1):
            returned = (partial(adapter, module) if adapter else module.stream)(piece.contiguous(), state)
            if not (
                isinstance(returned, tuple | list) and len(returned) == 2 and isinstance(returned[0], Tensor)
            ):
                raise CompnetsError("stream must return a pair: the [batch, time, ...] output, and the state")
            outputs.append(returned[0].clone())
            state = returned[1]
        return torch.cat(outputs, dim=1), state

    def _gradient(self, form: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        sources = [*self._bench.trainable.values(), *([x.requires_grad_()] if x.is_floating_point() else [])]
        # cuDNN's recurrent layers have no backward in eval mode.
        with torch.enable_grad(), torch.backends.cudnn.flags(enabled=False):
            y = _flat([form(x)])
            direction = torch.arange(y.numel(), device=y.device).to(y.dtype).mul(2.4).cos() * y.isfinite()
            return _flat(list(torch.autograd.grad(y, sources, direction, materialize_grads=True)))


def _tensors(state: Any) -> list[Tensor]:
    """The tensors of a state, which may be a plain object such as a cache."""
    leaves = [
        part
        for leaf in tree_leaves(state)
        for part in ([leaf] if isinstance(leaf, Tensor) else tree_leaves(getattr(leaf, "__dict__", None)))
    ]
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.numel()]


def _flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat(
        [
            (torch.view_as_real(t.resolve_conj()) if t.is_complex() else t.to_dense()).flatten()
            for t in tensors
        ]
    )[None]
