"""Laws on the relations between a model's channels, and what all laws on channels share."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

from torch import Tensor

from compnets._support.errors import CompnetsError
from compnets.engine.law import HOLDS_NOW, Evidence, Law, Search, Verdict
from compnets.engine.result import Counterexample
from compnets.engine.survey import Survey
from compnets.engine.taps import Channel, Heard, Probe, Taps, flat
from compnets.report.laws import show_input

_SKEW = 1e-4  # a cosine below this is what projectors built in float32 leave


class ChannelLaw(Law):
    equation: str

    @abstractmethod
    def _judge(self, taps: Taps) -> Verdict: ...

    def _search(self, survey: Survey, search: Search) -> Verdict:
        taps = Taps(survey, search)
        try:
            return replace(self._judge(taps), searched=taps.searched())
        except FloatingPointError as error:
            return Verdict("inconclusive", f"{error} at the model's own weights")

    def _replay(self, survey: Survey, search: Search, evidence: Evidence) -> Verdict:
        verdict = self._search(survey, search)  # its few cases all follow from the saved seed
        return replace(verdict, message=HOLDS_NOW) if verdict.outcome == "passed" else verdict

    def _accuse(
        self, taps: Taps, probe: Probe, faults: dict[Channel, str], message: str, size: float, noise: float
    ) -> Verdict:
        x, setting = probe.x, probe.setting
        found = Counterexample(
            self.name,
            self.equation,
            x.shape[1],
            len(x),
            setting.mode,
            setting.weights.kind,
            taps.bench.precision,
            size,
            noise,
            [show_input(x)],
            channels={channel.path: fault for channel, fault in faults.items()},
        )
        return Verdict("falsified", message, found, Evidence({"x": x}, {"part": self.name}))


class ChannelsOrthogonal(ChannelLaw):
    """Within a layer, any two channels' outputs have inner product zero, for every input and weight."""

    name = "channels-orthogonal"
    equation = "<output of a, output of b> = 0, for any two channels of a layer"

    def _judge(self, taps: Taps) -> Verdict:
        silent, least = set(taps.channels), taps.jitter**-0.5
        for probe, heard in _everywhere(taps):
            again = _jittered(taps, probe)
            loud = {each for each in taps.channels if _clarity(heard.made[each], again.made[each]) > least}
            silent -= loud
            skew = {}
            for a, b in _pairs(taps):
                if a in loud and b in loud:
                    cosine = _cosine(a, b, heard)
                    noise = abs(_cosine(a, b, again) - cosine)
                    if abs(cosine) > max(_SKEW, 4 * taps.jitter, 8 * noise):
                        skew[a, b] = cosine, noise
            if skew:
                faults = {each: "not orthogonal" for pair in skew for each in pair}
                named = [f"{a} and {b} are not orthogonal: cosine {c:.3g}" for (a, b), (c, _) in skew.items()]
                cosine, noise = max(skew.values(), key=lambda each: abs(each[0]))
                return self._accuse(taps, probe, faults, _listed(named), abs(cosine), noise)
        if silent:
            names = _listed([str(each) for each in taps.channels if each in silent])
            return Verdict("inconclusive", f"a channel that is zero is orthogonal to anything: {names}")
        return Verdict("passed")


class ChannelsSeparate(ChannelLaw):
    """Within a layer, no two channels are always given the same tensor."""

    name = "channels-separate"
    equation = "the input of a differs from the input of b, for any two channels of a layer"

    def _judge(self, taps: Taps) -> Verdict:
        shared, fed = _pairs(taps), set()
        for _, heard in _everywhere(taps):
            given = {each: flat(heard.given[each]) for each in taps.channels}
            fed |= {(a, b) for a, b in shared if given[a].any() and given[b].any()}
            shared = [
                (a, b) for a, b in shared if (a, b) not in fed or _same(given[a], given[b], taps.jitter)
            ]
        if sharing := [pair for pair in shared if pair in fed]:
            faults = {each: "shared input" for pair in sharing for each in pair}
            message = _listed([f"{a} and {b} share one input, at every weight" for a, b in sharing])
            return self._accuse(taps, taps.done[0], faults, message, 0.0, 0.0)
        if shared:
            return Verdict("inconclusive", "{} and {} were never both given a real tensor".format(*shared[0]))
        return Verdict("passed")


def _everywhere(taps: Taps) -> Iterator[tuple[Probe, Heard]]:
    yield from taps.probes(perturbed=False)
    yield from taps.probes(perturbed=True)


def _jittered(taps: Taps, probe: Probe) -> Heard:
    try:
        return taps.listen(probe, jitter=True)
    except FloatingPointError:
        return Heard()


def _pairs(taps: Taps) -> list[tuple[Channel, Channel]]:
    pairs = [(a, b) for a, b in combinations(taps.channels, 2) if a.layer == b.layer]
    if alone := [each for each in taps.channels if not any(each in pair for pair in pairs)]:
        raise CompnetsError(f"this law compares channels, and {alone[0]} has no other in its layer")
    return pairs


def _clarity(made: list[Tensor], again: list[Tensor]) -> float:
    """An output's size over its rounding noise."""
    first, second = flat(made), flat(again)
    return float(first.norm() / ((first - second).norm() + 1e-300)) if first.shape == second.shape else 0.0


def _cosine(a: Channel, b: Channel, heard: Heard) -> float:
    first, second = ([list(tensor.shape) for tensor in heard.made[each]] for each in (a, b))
    if first != second:
        raise CompnetsError(f"{a} gives {first} and {b} gives {second}, so they lie in different spaces")
    x, y = flat(heard.made[a]), flat(heard.made[b])
    return float(x @ y / (x.norm() * y.norm()))


def _same(a: Tensor, b: Tensor, eps: float) -> bool:
    return a.shape == b.shape and bool((a - b).norm() <= 4 * eps * a.norm())


def _listed(sentences: list[str]) -> str:
    return "; ".join(sentences[:4]) + (f"; and {len(sentences) - 4} more" if len(sentences) > 4 else "")
