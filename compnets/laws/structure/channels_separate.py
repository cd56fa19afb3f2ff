"""Within a layer, each channel has an input of its own."""

from itertools import chain

from torch import Tensor

from compnets.engine.law import Clause, Law, Mode, Profile, Trials, Verdict
from compnets.laws.structure.taps import Channel, Taps, flat, listed


class ChannelsSeparate(Law):
    """Within a layer, no two channels are always given the same tensor as their first real argument.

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
    """Each mode is judged apart, since dropout alone would part two inputs in training."""
    pairs = taps.pairs()
    fed: dict[Mode, set[tuple[Channel, Channel]]] = {mode: set() for mode in trials.modes}
    parted: dict[Mode, set[tuple[Channel, Channel]]] = {mode: set() for mode in trials.modes}
    for trial, heard in chain(*(taps.sample(trials, effort, perturbed=each) for each in (False, True))):
        given = {each: flat(heard.given[each]) for each in taps.channels}
        both = [(a, b) for a, b in pairs if given[a].any() and given[b].any()]
        fed[trial.mode].update(both)
        parted[trial.mode].update((a, b) for a, b in both if not _same(given[a], given[b], taps.jitter))
    for mode in trials.modes:
        if sharing := [pair for pair in pairs if pair in fed[mode] - parted[mode]]:
            faults = {each: "shared input" for pair in sharing for each in pair}
            message = listed([f"{a} and {b} share one input, at every weight" for a, b in sharing])
            return trials.accusation(mode, taps.fault(faults, message, 0.0, 0.0))
    for a, b in pairs:
        unfed = [mode for mode in trials.modes if (a, b) not in fed[mode]]
        if len(unfed) == len(trials.modes):
            return Verdict("inconclusive", f"{a} and {b} were never both given a real tensor")
        for mode in unfed:
            taps.profile.leave_out(
                f"{a} and {b} in {mode} mode, where they are never both given a real tensor"
            )
    return Verdict("passed")


def _same(a: Tensor, b: Tensor, eps: float) -> bool:
    return a.shape == b.shape and bool((a - b).norm() <= 4 * eps * a.norm())
