"""One trace of a subject: its inputs get their labels, and each output says which labels it may read."""

from dataclasses import dataclass

import torch
from torch import Tensor

from compnets.engine.probe.profile import Profile
from compnets.engine.proof.survey import history_of
from compnets.engine.proof.trusted import concrete
from compnets.engine.proof.trusted.concrete import Place, Stop, Trace
from compnets.engine.sandbox.sandbox import Mode, Setting, TimedOut
from compnets.subjects.leaves import Tensors


@dataclass(frozen=True)
class Labelled:
    """The inputs of one call, and a label for each element of those whose influence is followed."""

    values: Tensors
    labels: dict[str, list[Tensor]]  # an entry for a pair of positions has two


class Tracer:
    def __init__(self, profile: Profile) -> None:
        self._profile, self._sandbox = profile, profile.sandbox
        self._history = history_of(profile)
        self.precision: torch.dtype | None = None  # to which narrower floats are widened

    def structure(self, inputs: Labelled) -> list[str]:
        """The inputs that keep their values in a proof: masks, positions, segments and edges."""
        leaves = self._profile.signature.leaves
        unlabelled = [name for name in inputs.values if name not in inputs.labels]
        return [name for name in unlabelled if not (name in leaves and leaves[name].domain.free)]

    def __call__(
        self,
        inputs: Labelled,
        mode: Mode,
        *,
        dry: bool = False,
        suspect: tuple[float, float] | None = None,
        switched: bool = False,
    ) -> Trace:
        """With `switched`, eval mode runs with gradients and train mode without."""
        sandbox, known, labels = self._sandbox, self.structure(inputs), inputs.labels

        def traced(values: Tensors) -> Trace:
            torch.set_grad_enabled(torch.is_grad_enabled() != switched)  # the sandbox puts it back
            return concrete.trace(
                lambda: sandbox.call(values),
                sandbox.module,
                labelled=[(values[name], each) for name, own in labels.items() for each in own],
                arbitrary=[x for name, x in values.items() if name not in labels and name not in known],
                known=[values[name] for name in known],
                dry=dry,
                history=self._history,
                adapters=self._profile.adapters,
                suspect=suspect,
            )

        sandbox.load(Setting(mode=mode, precision=self.precision))
        try:
            return sandbox.run(traced, sandbox.prepare(inputs.values))
        except TimedOut:
            return Trace(stop=Stop("it takes longer than the timeout", Place("its forward")))


def anywhere(flags: Tensor) -> tuple[int, ...] | None:
    """The index of a True near the middle of those that there are."""
    found = torch.atleast_1d(flags).nonzero()
    return tuple(found[len(found) // 2].tolist())[: flags.ndim] if len(found) else None
