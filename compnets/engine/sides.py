"""Computing the two sides of an equation for one trial, in a chosen arithmetic."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from compnets._support.errors import USER_FAULTS, CompnetsError, describe
from compnets._support.randomness import seed_everything, stream_positions
from compnets.engine.bench import Bench, Inapplicable, Setting
from compnets.engine.clause import Clause, Example, Trial
from compnets.engine.comparison import Comparison
from compnets.engine.interceptors import Rewriter


@dataclass(frozen=True)
class Arithmetic:
    wide: bool = False  # float64
    quantile: float | None = None  # with one, draws are frozen there and, if wide, casts are overridden
    jitter: float = 0.0
    jitter_seed: int = 0


def compare(bench: Bench, clause: Clause, trial: Trial, arithmetic: Arithmetic) -> Comparison:
    precision = torch.float64 if arithmetic.wide else None
    bench.load(
        Setting(
            trial.weights, trial.mode, precision, arithmetic.jitter, arithmetic.jitter_seed, trial.warm_up
        )
    )
    rewriter = Rewriter(precision, arithmetic.quantile) if arithmetic.quantile else None
    calls: list[tuple[Tensor, Tensor]] = []
    streams: list[object] = []

    def model(x: Tensor, via: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        y = bench.forward(x, trial.seed, rewriter, via).detach()
        calls.append((x, y))
        streams.append(stream_positions())
        return y

    x, other = (bench.prepare(t).clone() for t in (trial.example.x, trial.example.other))
    seed_everything(trial.seed)
    untouched = stream_positions()
    try:
        sides = clause.sides(model, Example(x, other, trial.example.cut))
    except (CompnetsError, Inapplicable):
        raise
    except USER_FAULTS as error:
        raise CompnetsError(
            f"the law raised on an input of shape {list(x.shape)}: {describe(error)}"
        ) from error
    if not (
        isinstance(sides, tuple | list) and len(sides) == 2 and all(isinstance(s, Tensor) for s in sides)
    ):
        raise CompnetsError("a law must return two tensors, the sides of its equation")
    if not calls:
        raise Inapplicable("the law never ran the model")
    left, right = (torch.view_as_real(s.resolve_conj()) if s.is_complex() else s for s in sides)
    return Comparison(
        left,
        right,
        calls,
        drew_noise=any(stream != untouched for stream in streams) or bool(rewriter and rewriter.frozen),
        noise_aligned=all(stream == streams[0] for stream in streams),
        coarsest_eps=rewriter.coarsest_eps if rewriter else 0.0,
        used_quantile=bool(rewriter and rewriter.frozen - {"bernoulli", "native_dropout"}),
    )
