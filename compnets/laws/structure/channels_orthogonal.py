"""Within a layer, the channels' outputs are orthogonal."""

from functools import partial

from torch import Tensor

from compnets._support.errors import CompnetsError
from compnets.engine.judge.judge import MARGIN
from compnets.engine.law import Clause, Judgement, Law, Predicate, Profile, Scope, Trial
from compnets.laws.structure.taps import Channel, Heard, Taps, flat, listed

SKEW = 1e-4  # a cosine below this is what projectors built in float32 leave
EFFORT = 0.1  # a skew channel is skew on almost every input


class ChannelsOrthogonal(Law):
    """Within a layer, any two channels' outputs have inner product zero, for every input and weight.

    >>> import compnets, torch
    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    >>> subject = compnets.Subject(model, compnets.features(4), channels=["0", "1"])
    >>> compnets.check(subject, [compnets.ChannelsOrthogonal()]).outcome
    'falsified'
    """

    name = "channels-orthogonal"

    def _clauses(self, profile: Profile) -> list[Clause]:
        taps, compared = Taps(profile), set[tuple[Channel, Channel]]()

        def vacuous() -> str | None:
            apart = [
                f"{a} and {b} never both have a signal" for a, b in taps.pairs() if (a, b) not in compared
            ]
            return f"a channel that is zero is orthogonal to anything: {listed(apart)}" if apart else None

        statement = "<output of a, output of b> = 0, for any two channels of a layer"
        scope = Scope(effort=EFFORT, second_calls=False, modes=self._modes)
        profile.searched["channels"] = [each.path for each in taps.channels]
        return [Predicate(self.name, statement, partial(_test, taps, compared), scope=scope, vacuous=vacuous)]


def _test(taps: Taps, compared: set[tuple[Channel, Channel]], trial: Trial) -> Judgement:
    pairs = taps.pairs()
    try:
        heard, again = taps.listen(trial), taps.listen(trial, jitter=True)
    except FloatingPointError:
        return Judgement("not finite")
    # Halfway, in digits, between a real output and one that is only rounding.
    loud = {
        each for each in taps.channels if _clarity(heard.made[each], again.made[each]) > taps.jitter**-0.5
    }
    skew = {}
    for a, b in pairs:
        if a in loud and b in loud:
            compared.add((a, b))
            cosine = _cosine(a, b, heard)
            noise = abs(_cosine(a, b, again) - cosine)
            if abs(cosine) > max(SKEW, 4 * taps.jitter, MARGIN * noise):
                skew[a, b] = cosine, noise
    if not skew:
        return Judgement("held")
    sentences = [
        f"{a} and {b} are not orthogonal: cosine {cosine:.3g}" for (a, b), (cosine, _) in skew.items()
    ]
    cosine, noise = max(skew.values(), key=lambda each: abs(each[0]))
    faults = {each: "not orthogonal" for pair in skew for each in pair}
    return taps.fault(faults, listed(sentences), abs(cosine), noise)


def _clarity(made: list[Tensor], again: list[Tensor]) -> float:
    """An output's size over its rounding noise."""
    first, second = flat(made), flat(again)
    return (
        float((first.norm() / (first - second).norm()).nan_to_num()) if first.shape == second.shape else 0.0
    )


def _cosine(a: Channel, b: Channel, heard: Heard) -> float:
    first, second = ([list(tensor.shape) for tensor in heard.made[each]] for each in (a, b))
    if first != second:
        raise CompnetsError(f"{a} gives {first} and {b} gives {second}, so they lie in different spaces")
    x, y = flat(heard.made[a]), flat(heard.made[b])
    return float(x @ y / (x.norm() * y.norm()))
