"""Padding changes nothing at the real positions."""

from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from compnets._support.errors import CompnetsError
from compnets.engine.bench import Bench, Masked
from compnets.engine.clause import Clause, Example, Model
from compnets.engine.equation import EquationLaw
from compnets.engine.masks import masked_call
from compnets.engine.survey import Survey

Layout = Literal["aligned", "strided", "pooled"]  # of the output's axis 1


class PaddingInvariant(EquationLaw):
    """In both modes, neither the amount of padding nor what it holds changes the real positions' outputs.

    The model learns of the padding from its mask or lengths argument, the subject's `masked` adapter, or
    the subject's `pad` token.
    """

    name = "padding-invariant"

    def __init__(self, side: Literal["right", "left"] = "right") -> None:
        if side not in ("right", "left"):
            raise CompnetsError(f'side is "right" or "left", not {side!r}')
        self._side = side

    def _options(self) -> dict[str, Any]:
        return {"side": self._side}

    def _clauses(self, survey: Survey) -> list[Clause]:
        bench = survey.bench
        masked = bench.masked or masked_call(bench)
        if masked is None and bench.subject.pad is None:
            raise CompnetsError(
                "padding-invariant must tell the model what is padding. Its forward takes no [batch, "
                "time] mask "
                "or lengths, so give --pad TOKEN, or Subject(..., masked=lambda model, x, mask: ...)"
            )
        ends = survey.lengths[0], survey.lengths[-1]
        sizes = [survey.output_shape(n)[:1] for n in ends]
        aligned = sizes == [(n,) for n in ends]
        layout: Layout = "aligned" if aligned else "pooled" if sizes[0] == sizes[1] else "strided"
        padding = _Padding(
            bench, masked, survey.lengths, left=self._side == "left", ragged=layout != "strided"
        )
        parts = {"amount": ("f(x, then padding) = f(x) at the real positions", padding.amount)}
        if masked:
            parts["content"] = (
                "f(x, then padding) = f(x, then other padding) at the real positions",
                padding.content,
            )
        return [
            Clause(
                name,
                equation,
                partial(sides, layout),
                least_length=2,
                uses_cut=True,
                splits=True,
                detail=padding.detail,
                inner=partial(sides, "aligned"),
                pooled=partial(sides, "pooled"),
            )
            for name, (equation, sides) in parts.items()
        ]


class _Padding:
    """Row 0 has `cut` real positions, and the other rows have as many or fewer."""

    def __init__(
        self, bench: Bench, masked: Masked | None, lengths: range, *, left: bool, ragged: bool
    ) -> None:
        self._bench, self._masked, self._lengths, self._left, self._ragged = (
            bench,
            masked,
            lengths,
            left,
            ragged,
        )

    def detail(self, example: Example) -> str:
        return (
            f"the rows' real lengths are {self._real(example)[:12]}, "
            f"padded on the {'left' if self._left else 'right'}"
        )

    def amount(self, layout: Layout, model: Model, example: Example) -> tuple[Tensor, Tensor]:
        x, mask = self._padded(example)
        short = self._run(model, x[:, : example.cut], mask[:, : example.cut])
        return self._at_real(layout, self._run(model, x, mask), short, mask[:, : example.cut])

    def content(self, layout: Layout, model: Model, example: Example) -> tuple[Tensor, Tensor]:
        x, mask = self._padded(example)
        plain, filled = (
            self._run(model, x, mask),
            self._run(model, torch.where(_like(mask, x), x, example.other), mask),
        )
        short = (
            self._run(model, x[:, : example.cut], mask[:, : example.cut]) if layout == "strided" else plain
        )
        left, right = (self._at_real(layout, y, short, mask)[0] for y in (plain, filled))
        return left, right

    def _real(self, example: Example) -> list[int]:
        choices = range(example.cut, self._lengths[0] - 1, -self._lengths.step)
        return [choices[row * 3 // 2 % len(choices) if self._ragged else 0] for row in range(example.batch)]

    def _padded(self, example: Example) -> tuple[Tensor, Tensor]:
        x, pad = example.x, self._bench.subject.pad
        mask = (torch.arange(example.length) < torch.tensor(self._real(example))[:, None]).to(x.device)
        if pad is not None and not x.is_floating_point():
            x = torch.where(x == pad, (pad + 1) % self._bench.subject.inputs.size, x)
        return x.masked_fill(~_like(mask, x), pad or 0), mask

    def _run(self, model: Model, x: Tensor, mask: Tensor) -> Tensor:
        x, mask = (t.flip(1) if self._left else t.contiguous() for t in (x, mask))
        masked = self._masked
        return model(x, (lambda x: self._bench.call_masked(masked, x, mask.clone())) if masked else None)

    def _at_real(self, layout: Layout, long: Tensor, short: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        if layout == "pooled":
            return long, short
        long, short = (y.flip(1) if self._left else y for y in (long, short))
        size = min(long.shape[1], short.shape[1])  # a model may drop the columns that are all padding
        long, short = long[:, :size], short[:, :size]
        if layout == "strided":
            return long, short
        unreal = ~_like(mask[:, :size], long)
        return long.masked_fill(unreal, 0), short.masked_fill(unreal, 0)


def _like(mask: Tensor, values: Tensor) -> Tensor:
    return mask.view(*mask.shape, *[1] * (values.ndim - 2))
