"""Within a layer, each channel has an input of its own."""

from itertools import chain

from torch import Tensor

from compnets.engine.law import Clause, Law, Profile, Trials, Verdict
from compnets.laws.structure.taps import Taps, flat, listed


class ChannelsSeparate(Law):
    """Within a layer, no two channels are always given the same tensor.

    >>> import compnets, torch
    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    >>> subject = compnets.Subject(model, compnets.features(4), channels=["0", "1"])
    >>> compnets.check(subject, [compnets.ChannelsSeparate()]).outcome
    'passed'
    """

    name = "channels-separate"

    def _clauses(self, profile: Profile) -> list[Clause]:
        statement = "the input of a differs from the input of b, for any two channels of a layer"
        return [Taps(profile).clause(self.name, statement, _judge, self._modes)]


def _judge(taps: Taps, trials: Trials, effort: float) -> Verdict:
    shared, fed = taps.pairs(), set()
    for _, heard in chain(*(taps.sample(trials, effort, perturbed=each) for each in (False, True))):
        given = {each: flat(heard.given[each]) for each in taps.channels}
        fed |= {(a, b) for a, b in shared if given[a].any() and given[b].any()}
        shared = [(a, b) for a, b in shared if (a, b) not in fed or _same(given[a], given[b], taps.jitter)]
    if sharing := [pair for pair in shared if pair in fed]:
        faults = {each: "shared input" for pair in sharing for each in pair}
        message = listed([f"{a} and {b} share one input, at every weight" for a, b in sharing])
        return trials.accusation("eval", taps.fault(faults, message, 0.0, 0.0))
    if shared:
        return Verdict("inconclusive", "{} and {} were never both given a real tensor".format(*shared[0]))
    return Verdict("passed")


def _same(a: Tensor, b: Tensor, eps: float) -> bool:
    return a.shape == b.shape and bool((a - b).norm() <= 4 * eps * a.norm())
