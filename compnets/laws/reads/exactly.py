"""Every pair that a pattern allows is really read, which a mask that is too tight breaks.

One input position is changed, and each output that may read it must move. An output can stay put by chance,
behind a ReLU or a router, so the change is tried again at other values and weights. It can also stay put
because a far influence has faded below rounding. That happens gradually, while a mask cuts off at once. So an
unmoved output is a fault only beside one that moved clearly, or if none moved at all.
"""

from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from compnets.engine.judge.access import ByPosition, Labels
from compnets.engine.law import Inapplicable, Judgement, Mode, Predicate, Profile, Scope, Trial
from compnets.engine.sandbox.sandbox import ModelRaised, Setting
from compnets.engine.sandbox.weights import Weights
from compnets.subjects.axes import BATCH

TRIES = 8
CLEARLY = 100  # times the rounding of an output
FADED = "allowed pairs whose influence has faded below rounding"


def every_pair_is_read(profile: Profile, access: ByPosition, modes: tuple[Mode, ...]) -> Predicate:
    scope = Scope(
        axis=access.axis, cut="anywhere", modes=modes, padded=False, generic=True, second_calls=False
    )
    return Predicate(
        "exactly",
        "each output moves with every input that it may read",
        partial(_test, profile, access),
        scope=scope,
    )


def _test(profile: Profile, access: ByPosition, trial: Trial) -> Judgement:
    signature, case = profile.signature, trial.case
    size = signature.sizes(case.x)[access.axis]
    position = min(case.cut - 1 + case.seed % 2, size - 1)
    moved: dict[str, Tensor] = {}
    for attempt in range(TRIES):
        # Fresh values, since shrinking may have made the two inputs alike.
        other = signature.with_other(case.x, case.seed + attempt)[1]
        x = (
            case.x
            if not attempt
            else access.changed(
                signature,
                replace(case, other=signature.with_other(other, attempt)[1]),
                torch.zeros(size, dtype=torch.bool),
            )
        )
        weights = trial.weights if not attempt else Weights(0.3 if attempt % 2 else 1.0, case.seed + attempt)
        with suppress(ModelRaised) if attempt else nullcontext():
            for name, change in _changes(
                profile,
                access,
                replace(trial, case=replace(case, x=x, other=other), weights=weights),
                position,
            ).items():
                moved[name] = torch.maximum(moved.get(name, change), change)
        unread = {
            name: _allowed(profile, access, trial, name, position, change) & (change == 0)
            for name, change in moved.items()
        }
        # With several outputs, the pair is read if any of them reads it.
        flags = [each for each in unread.values() if each.shape == next(iter(unread.values())).shape]
        missing = torch.stack(flags).all(0)
        if not missing.any():
            return Judgement("held")
    change = torch.stack([each for each in moved.values() if each.shape == missing.shape]).amax(0)
    is_clear = torch.nn.functional.pad(change > CLEARLY, (1, 1))
    is_cut_off = missing & (is_clear[:, :-2] | is_clear[:, 2:] | (change == 0).all(1, keepdim=True))
    if not is_cut_off.any():
        profile.leave_out(FADED)
        return Judgement("held")
    own = int(is_cut_off.nonzero()[0, 1])
    return Judgement(
        "violated",
        message=f"output {own} may read input {position}, and in {TRIES} tries it never moved with it",
    )


def _changes(profile: Profile, access: ByPosition, trial: Trial, position: int) -> dict[str, Tensor]:
    """[rows, positions] of each output: how far it moves, in units of its rounding."""
    sandbox, signature, case = profile.sandbox, profile.signature, trial.case
    kept = torch.arange(signature.sizes(case.x)[access.axis]) != position
    sandbox.load(Setting(trial.weights, trial.mode))
    before, after = (
        sandbox.forward(sandbox.prepare(x), case.seed)
        for x in (case.x, access.changed(signature, case, kept))
    )
    found = {}
    for name in profile.outputs_with(access.axis):
        axes, y = profile.outputs[name], before[name].detach().cpu()
        rounding = (
            torch.finfo(y.dtype).eps * float(y.abs().nan_to_num(0, 0, 0).max())
            if y.is_floating_point()
            else 0
        )
        change = (after[name].detach().cpu().double() - y.double()).abs().nan_to_num(0) / (
            rounding or 1 / (2 * CLEARLY)
        )
        dims = [*axes.dims(BATCH)[:1], axes.dims(access.axis)[0]]
        change = change.movedim(dims, list(range(len(dims))))[..., None].flatten(len(dims)).amax(-1)
        found[name] = torch.atleast_2d(change)
    if not found:
        raise Inapplicable("no output has the axis")
    return found


def _allowed(
    profile: Profile, access: ByPosition, trial: Trial, name: str, position: int, change: Tensor
) -> Tensor:
    own = access.output_labels(Labels((access.axis,), torch.arange(change.shape[1])), name, change.shape[1])
    flags: Tensor = torch.atleast_2d(
        access.may_read(profile.signature, trial.case.x, own, torch.tensor([position])).values[..., 0]
    )
    return flags if len(flags) in (1, len(change)) else flags.any(0, keepdim=True)
