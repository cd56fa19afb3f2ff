"""A model commutes with a group's action."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from compnets._support.errors import CompnetsError
from compnets._support.references import caller_globals, reference_to
from compnets.engine.bench import MODES, Bench, Mode
from compnets.engine.clause import Clause, Example, Model
from compnets.engine.equation import EquationLaw, checked_modes
from compnets.engine.law import Search, Verdict
from compnets.engine.survey import Survey

Action = Callable[[Tensor, Any], Tensor]

_AT_ONCE = 4  # elements that one case tries
_FLOOR = 2e-5  # a rotation written in float32 is no truer than this


class Equivariant(EquationLaw):
    """f(on_input(x, g)) = on_output(f(x), g). Without `on_output`, the output must not change at all.

    `elements` lists the g to try, for which generators suffice, or is a function that draws one with torch.
    """

    name = "equivariant"

    def __init__(
        self,
        on_input: Action,
        on_output: Action | None = None,
        *,
        elements: Iterable[Any] | Callable[[], Any],
        modes: Iterable[Mode] = MODES,
    ) -> None:
        self._elements = elements if callable(elements) else list(elements)
        if not (callable(on_input) and self._elements):
            raise CompnetsError("Equivariant needs a function on_input(x, g) and at least one element g")
        self._on_input, self._on_output, self._modes = on_input, on_output, checked_modes(modes)
        self._namespace = caller_globals()

    def _reference(self) -> str | None:
        return reference_to(self, self._namespace)

    def _clauses(self, survey: Survey) -> list[Clause]:
        equation = "f(g x) = g f(x)" if self._on_output else "f(g x) = f(x)"
        groups = {"drawn": self._elements} if callable(self._elements) else _in_groups(self._elements)
        return [
            Clause(
                name,
                equation,
                partial(self._sides, survey.bench, each),
                self._modes,
                floor=_FLOOR,
                locate=_element,
            )
            for name, each in groups.items()
        ]

    def _search(self, survey: Survey, search: Search) -> Verdict:
        clauses = self._clauses(survey)
        verdict = super()._search(survey, replace(search, effort=search.effort / (2 * len(clauses))))
        if verdict.outcome == "passed" and not self._moves_inputs(survey):
            return Verdict("inconclusive", "the action leaves every input as it is, so nothing was tested")
        return verdict

    def _sides(self, bench: Bench, elements: Any, model: Model, example: Example) -> tuple[Tensor, Tensor]:
        chosen = [elements() for _ in range(2)] if callable(elements) else elements
        x, y = example.x, model(example.x)
        # Rounding the moved input again keeps the action's own rounding from looking like a steady fault.
        left = [model(bench.prepare(self._on_input(x.clone(), _beside(g, x))).contiguous()) for g in chosen]
        right = [self._on_output(y.clone(), _beside(g, y)) if self._on_output else y for g in chosen]
        odd = next(((a, b) for a, b in zip(left, right, strict=True) if a.shape != b.shape), None)
        if odd or len({each.shape for each in left}) == 1:
            return odd or (torch.stack(left, dim=-1), torch.stack(right, dim=-1))
        longest = max(each[0].numel() for each in left)  # as when the action shifts and crops
        padded = [
            [torch.nn.functional.pad(t.flatten(1), (0, longest - t[0].numel())) for t in s]
            for s in (left, right)
        ]
        return torch.stack(padded[0], dim=-1), torch.stack(padded[1], dim=-1)

    def _moves_inputs(self, survey: Survey) -> bool:
        x, _ = survey.bench.subject.inputs.draw(4, survey.length_from(19), seed=0)
        chosen = [self._elements() for _ in range(16)] if callable(self._elements) else self._elements
        return not all(torch.equal(x, self._on_input(x.clone(), _beside(g, x))) for g in chosen)


def _in_groups(elements: list[Any]) -> dict[str, Any]:
    starts = range(0, len(elements), _AT_ONCE)
    return {f"elements from {start}": elements[start : start + _AT_ONCE] for start in starts}


def _beside(element: Any, value: Tensor) -> Any:
    """A matrix in the precision of what it acts on."""
    real = value.is_floating_point()
    return tree_map_only(
        Tensor, lambda t: t.to(value if real and t.is_floating_point() else value.device), element
    )


def _element(position: tuple[int, ...]) -> str:
    return f"element {position[-1]} of those tried, which the last index counts"
