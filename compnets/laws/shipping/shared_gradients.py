"""The gradients that a model and what a transform makes of it have in common."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from compnets._support.errors import CompnetsError
from compnets._support.wording import some_of
from compnets.engine.judge.cases import Via
from compnets.engine.judge.gradient import (
    GRADIENTS,
    INPUT,
    differentiating,
    flattened,
    gradients_of,
    linear_loss,
    owner_at,
    real_inputs,
)
from compnets.engine.law import Case, Inapplicable, Judgement, Mode, Model, Profile, Tensors, Trial
from compnets.engine.sandbox.places import definition_of
from compnets.laws.shipping.exporting import usual_input
from compnets.laws.shipping.pairing import Pairing
from compnets.laws.shipping.transformed import Transformed

NOTICEABLE = 0.01  # of the worst gap; a parameter whose gradient is further off than this is wrong too


class SharedGradients:
    """Those of the inputs, and of the parameters that can be paired. False if there are none."""

    def __init__(self, profile: Profile, second: Transformed, mode: Mode) -> None:
        self._profile, self._sandbox, self._second = profile, profile.sandbox, second
        self._names: list[str] = []
        self._inputs: list[str] = []
        made = second.probe(mode)
        try:
            values = self._sandbox.prepare(usual_input(profile))
            ours = self._sandbox.run(partial(self._raw, self._sandbox.call, Pairing({})), values)
            theirs = self._sandbox.run(partial(self._raw, second.ready(), made.pairing), values)
        except (CompnetsError, Inapplicable) as error:
            profile.leave_out(f"gradients, since {error}")
            return
        reached = {name for name, gradient in theirs.items() if gradient is not None}
        # In a model that is otherwise the same, a tensor that has lost its gradient is a fault.
        wanted = theirs.keys() if made.is_whole and reached else reached
        self._names = [name for name in made.pairing.names if name in wanted]
        self._inputs = [name for name in theirs if name in wanted and name.startswith(INPUT)]
        compared = {*self._names, *self._inputs}
        if lacking := [name for name, each in ours.items() if each is not None and name not in compared]:
            profile.leave_out(
                f"the gradients of {some_of(lacking)}, which have no counterpart in the second model"
            )

    def __bool__(self) -> bool:
        return bool(self._names or self._inputs)

    def left(self, model: Model, case: Case) -> Tensors:
        return model(case.x, partial(self._row, self._sandbox.call, Pairing({})))

    def sides(self, model: Model, case: Case) -> tuple[Tensors, Tensors]:
        forward, pairing = self._second.ready(), self._second.current().pairing
        if not set(self._names) <= set(pairing.names):
            self._profile.leave_out(
                "gradients at those weights at which the transform changes the parameters"
            )
            raise Inapplicable("at these weights the transform changes the parameters")
        return self.left(model, case), model(case.x, partial(self._row, forward, pairing))

    def owner(self, position: tuple[int, ...]) -> str:
        return f"the gradient of {owner_at(position, self._parameters)}"

    def explain(self, trial: Trial, judgement: Judgement) -> Judgement:
        """Backward starts at the last parameter, so the last that is wrong is nearest the fault."""
        if judgement.place or not (judgement.comparison and judgement.position):
            return judgement
        pair, parameters = judgement.comparison.pairs[GRADIENTS], self._parameters
        count = sum(each.numel() * (1 + each.is_complex()) for each in parameters.values())
        wrong = (pair.gap[0, :count].abs() > NOTICEABLE * pair.error).nonzero()
        if not len(wrong):
            return judgement
        path = owner_at((0, int(wrong[-1])), parameters).rpartition(".")[0]
        return replace(judgement, place=definition_of(self._sandbox.module, path))

    @property
    def _parameters(self) -> Tensors:
        return {name: self._sandbox.trainable[name] for name in self._names}

    def _row(self, forward: Via, pairing: Pairing, values: Tensors) -> Tensors:
        found = self._raw(forward, pairing, values)
        sources = self._parameters | {name: values[name.removeprefix(INPUT)] for name in self._inputs}
        return flattened({name: found[name] for name in sources}, sources)

    def _raw(self, forward: Via, pairing: Pairing, values: Tensors) -> dict[str, Tensor | None]:
        theirs = {f"their parameter {index}": each for index, each in enumerate(pairing.theirs)}
        with differentiating():
            inputs = {INPUT + name: x for name, x in real_inputs(self._profile.signature, values).items()}
            outputs = forward({name: x.clone() for name, x in values.items()})
            loss = linear_loss(self._second.at_real_positions(self._profile, values, outputs))
            found = gradients_of(loss, self._sandbox.trainable | inputs | theirs)
        # A lambda or a hook in the copy may still use the original's parameter, so both can have a share.
        for name, share in pairing.pulled_back([found.pop(key) for key in theirs]).items():
            own = found[name]
            found[name] = share if own is None else torch.add(share, own)
        return found
