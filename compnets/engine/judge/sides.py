"""Computing the two sides of an equation for one trial, in a chosen arithmetic."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import torch

from compnets._support.errors import USER_FAULTS, CompnetsError, describe
from compnets._support.randomness import seed_everything, stream_positions
from compnets.engine.judge.cases import VARIANT, Case, Trial, Via
from compnets.engine.judge.clause import Equation
from compnets.engine.judge.comparison import Call, Comparison, Pair
from compnets.engine.judge.judgement import Arithmetic
from compnets.engine.probe.profile import Profile
from compnets.engine.sandbox.frozen_draws import DROPOUTS
from compnets.engine.sandbox.rewriter import Rewriter
from compnets.engine.sandbox.sandbox import Inapplicable, Setting, Watcher
from compnets.subjects.axes import Axes
from compnets.subjects.display import show_shapes
from compnets.subjects.leaves import Tensors


class Recorded:
    """The model in the loaded setting. It keeps each call, and where that left the random streams."""

    def __init__(
        self, profile: Profile, clause: Equation, seed: int, watcher: Callable[[], Watcher | None]
    ) -> None:
        self._sandbox, self._clause, self._seed, self._watcher = profile.sandbox, clause, seed, watcher
        self.signature = profile.signature
        self.outputs: Mapping[str, Axes] = profile.outputs | profile.train_outputs
        self.elements: dict[str, str] = {}
        self.calls: list[Call] = []
        self.streams: list[object] = []

    def __call__(self, values: Tensors, via: Via | None = None) -> Tensors:
        found = self._sandbox.run(via or self._sandbox.call, values, self._seed, self._watcher())
        wanted = self._clause.outputs
        outputs = {name: y.detach() for name, y in found.items() if wanted is None or name in wanted}
        self.calls.append(Call(values, outputs))
        self.streams.append(stream_positions())
        return outputs


def load_trial(profile: Profile, clause: Equation, trial: Trial, arithmetic: Arithmetic) -> Case:
    """Put the model in the trial's setting. Returns the case in the law's terms, ready for the model."""
    sandbox, case = profile.sandbox, clause.scope.prepared(trial.case)
    precision = torch.float64 if arithmetic.wide else None
    jitter = arithmetic.jitter, arithmetic.jitter_seed
    sandbox.load(
        Setting(
            trial.weights, trial.mode, precision, *jitter, trial.warm_up, clause.scope.history, trial.half
        )
    )
    return replace(case, x=sandbox.prepare(case.x), other=sandbox.prepare(case.other))


def compare(
    profile: Profile,
    clause: Equation,
    trial: Trial,
    arithmetic: Arithmetic,
    watcher: Callable[[], Watcher] | None = None,
) -> Comparison:
    """`watcher` makes one for each call of the model, in the place of the arithmetic's own."""
    case = load_trial(profile, clause, trial, arithmetic)
    rewriter = None
    if arithmetic.rewritten:
        rewriter = Rewriter(
            profile.sandbox.setting.precision,
            arithmetic.quantile,
            clause.tolerance.no_dropout,
            arithmetic.spared,
        )
    model = Recorded(profile, clause, case.seed, watcher or (lambda: rewriter))
    seed_everything(case.seed)
    untouched = stream_positions()
    try:
        left, right = clause.sides(model, case)
    except (CompnetsError, Inapplicable):
        raise
    except USER_FAULTS as error:
        raise CompnetsError(f"the law raised on {show_shapes(case.x)}: {describe(error)}") from error
    if not model.calls:
        raise Inapplicable("the law never ran the model")
    if left.keys() != right.keys():
        raise CompnetsError(f"one side has the outputs {', '.join(left)}, and the other {', '.join(right)}")
    has_missing = any(
        x.is_floating_point() and bool(x.isnan().any()) for x in (*case.x.values(), *case.other.values())
    )
    if has_missing:
        left, right = _where_both_are_numbers(left, right)
    frozen = rewriter.frozen if rewriter else set()
    return Comparison(
        {name: _pair(profile, clause, name, left, right, model.calls[0].outputs) for name in left},
        model.calls,
        model.elements,
        drew_noise=bool(frozen) or any(stream != untouched for stream in model.streams),
        noise_aligned=all(stream == model.streams[0] for stream in model.streams)
        and (rewriter is None or rewriter.froze_all),
        coarsest_eps=rewriter.coarsest_eps if rewriter else 0.0,
        used_quantile=bool(frozen - DROPOUTS),
        has_missing=has_missing,
        drew_in_backward=bool(rewriter and rewriter.drew_in_backward),
    )


def _where_both_are_numbers(left: Tensors, right: Tensors) -> tuple[Tensors, Tensors]:
    """A missing input makes NaN wherever it is read, and also wherever it is multiplied by a mask's zero."""
    gaps = {n: y.isnan() | right[n].isnan() for n, y in left.items() if y.shape == right[n].shape}
    if gaps and all(flags.all() for flags in gaps.values()):
        raise Inapplicable("every output is missing")
    left, right = (
        {n: y.masked_fill(gaps[n], 0) if n in gaps else y for n, y in side.items()} for side in (left, right)
    )
    return left, right


def _pair(
    profile: Profile, clause: Equation, name: str, left: Tensors, right: Tensors, first: Tensors
) -> Pair:
    output = name.partition(VARIANT)[0]
    axes = profile.outputs.get(output)
    time_dims = axes.dims(clause.scope.axis or profile.main_axis) if axes else []
    has_layout = axes is not None and len(axes.names) == left[name].ndim
    return Pair(
        left[name], right[name], first.get(output), time_dims[0] if time_dims and has_layout else None
    )
