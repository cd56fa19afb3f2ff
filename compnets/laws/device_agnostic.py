"""A model makes its tensors on the device that it was moved to."""

from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor

from compnets._support.errors import CompnetsError, describe
from compnets.engine.bench import MODES, Inapplicable, Mode, ModelRaised, Setting
from compnets.engine.elsewhere import ELSEWHERE, Elsewhere, WrongDevice
from compnets.engine.law import HOLDS_NOW, Evidence, Law, Search, Verdict
from compnets.engine.result import Counterexample
from compnets.engine.survey import Survey
from compnets.report.laws import show_input
from compnets.subjects.inputs import Style

_EQUATION = "f.to(device)(x.to(device)) runs, and its output is on that device"
_SHAPES = ((1, 1), (1, 2), (3, 3), (2, 9), (5, 33), (2, 130), (1, 2**20))
_STYLES: tuple[Style, ...] = ("plain", "skewed")
_HINT = "Pass device=x.device where it is made, or register it as a buffer"


class DeviceAgnostic(Law):
    """Moved to a pretend accelerator, the model never mixes it with the CPU. This needs no GPU."""

    name = "device-agnostic"

    def _search(self, survey: Survey, search: Search) -> Verdict:
        ran = []
        for x, mode in product(self._inputs(survey, search.seed), MODES):
            try:
                if failure := self._try(survey, x, mode):
                    return failure
            except Inapplicable:
                continue
            ran.append((*x.shape[:2], mode))
        batches, lengths, modes = (sorted(set(column)) for column in zip(*ran, strict=True))
        return Verdict(
            "passed",
            searched={
                "cases": len(ran),
                "lengths": lengths,
                "batch_sizes": batches,
                "modes": modes,
                "weights": ["initial"],
            },
        )

    def _replay(self, survey: Survey, search: Search, evidence: Evidence) -> Verdict:
        return self._try(survey, evidence.tensors["x"], evidence.details["mode"]) or Verdict(
            "passed", HOLDS_NOW
        )

    def _inputs(self, survey: Survey, seed: int) -> Iterator[Tensor]:
        for (batch, wanted), style in product(_SHAPES, _STYLES):
            yield survey.bench.subject.inputs.draw(batch, survey.length_from(wanted), seed, style)[0]

    def _try(self, survey: Survey, x: Tensor, mode: Mode) -> Verdict | None:
        bench, elsewhere = survey.bench, Elsewhere()
        if bench.device.type != "cpu":
            raise CompnetsError("device-agnostic needs the model on the CPU")

        def moved(x: Tensor) -> Tensor:
            # The real `to`, so that a model which overrides it to move its own tensors is credited.
            with elsewhere, torch.no_grad():
                bench.module.to(ELSEWHERE)
            with elsewhere:
                y: Tensor = bench.call(x.to(ELSEWHERE))
            if isinstance(y, Tensor) and not elsewhere.holds(y):
                raise WrongDevice("the output is on the CPU")
            return y

        bench.load(Setting(mode=mode), {})
        try:
            bench.forward(bench.prepare(x), via=moved)
        except ModelRaised as error:
            if not isinstance(error.__cause__, WrongDevice):
                raise
            found = Counterexample(
                self.name,
                _EQUATION,
                x.shape[1],
                len(x),
                mode,
                "initial",
                bench.precision,
                None,
                None,
                [show_input(x)],
            )
            message = f"{describe(error.__cause__).removeprefix('WrongDevice: ')}. {_HINT}"
            return Verdict("falsified", message, found, Evidence({"x": x}, {"part": self.name, "mode": mode}))
        return None
