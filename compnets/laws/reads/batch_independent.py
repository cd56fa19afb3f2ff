"""A row's output does not depend on the rest of its batch."""

import torch

from compnets.engine.judge.access import ByRow
from compnets.engine.law import (
    Case,
    Clause,
    Law,
    Model,
    Modes,
    Pattern,
    Profile,
    Scope,
    Tensors,
    checked_name,
)
from compnets.laws.real_positions import at_real_positions
from compnets.subjects.axes import BATCH
from compnets.subjects.structure import Padding


class BatchIndependent(Law):
    """In eval mode, a batch gives the outputs that its even and its odd rows give apart.

    Halving again and again ends at single rows, so this holds for every batch only if each row's output
    is what it would be alone. One split tests all rows at once.

    >>> import compnets, torch
    >>> norm = torch.nn.BatchNorm1d(4, track_running_stats=False)
    >>> subject = compnets.Subject(norm, example=torch.randn(8, 4), axes={"input": "batch _"})
    >>> compnets.check(subject, [compnets.BatchIndependent()]).outcome
    'falsified'
    """

    name = "batch-independent"
    _provable = _tries_optional_mask = True
    _usual_modes = ("eval",)

    def __init__(self, axis: str = BATCH, *, modes: Modes = None) -> None:
        super().__init__(modes=modes)
        self._axis = checked_name("axis", axis)

    def _clauses(self, profile: Profile) -> list[Clause]:
        clause = Pattern(
            self.name,
            "f(x)[0::2] = f(x[0::2]) and f(x)[1::2] = f(x[1::2])",
            self._sides,
            access=ByRow(self._axis),
            across_sizes="the size of the batch, and a row's place in it, change no output",
            outputs=tuple(profile.require_output_axis(self._axis)),
            scope=Scope(batch_axis=self._axis, modes=self._modes, least_batch=2),
        )
        profile.leave_out_outputs_without(self._axis)
        if profile.signature.slots and profile.signature.of_kind(Padding):
            profile.leave_out("outputs at padded positions")
        return [clause]

    def _sides(self, model: Model, case: Case) -> tuple[Tensors, Tensors]:
        signature = model.signature
        rows, padded = torch.arange(signature.sizes(case.x)[self._axis]), signature.real_positions(case.x)
        whole = {name: y for name, y in model(case.x).items() if self._axis in model.outputs[name]}
        joined = {name: y.clone() for name, y in whole.items()}
        for first in (0, 1):
            apart = model(signature.take(case.x, self._axis, rows[first::2]))
            for name, y in joined.items():
                # A model may drop the columns that are padding in every row that it is given.
                window = tuple(
                    slice(first, None, 2) if axis == self._axis else slice(size if axis in padded else None)
                    for axis, size in zip(model.outputs[name].names, apart[name].shape, strict=False)
                )
                if y[window].shape != apart[name].shape:
                    return {name: whole[name][window]}, {name: apart[name]}
                y[window] = apart[name]
        if signature.slots:  # a call without images may number its padding otherwise
            whole, joined = (at_real_positions(signature, model.outputs, case.x, y) for y in (whole, joined))
        return whole, joined
