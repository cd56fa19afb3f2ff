"""Each channel carries a signal, and that signal reaches the output."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from compnets._support.errors import CompnetsError
from compnets._support.randomness import seeded
from compnets.engine.bench import Bench, Inapplicable, ModelRaised, Setting
from compnets.engine.law import Verdict
from compnets.engine.taps import Channel, Heard, Probe, Taps, flat
from compnets.engine.weights import Weights, normal_like, unit
from compnets.laws.channels import ChannelLaw

_REACH = 30  # a channel reaches the output if swapping it moves that by this many times the rounding
_STORIES = {
    "dead": "is dead: it is zero or constant for all weights, which is a bug",
    "never called": "is never called by the forward",
    "unused": "carries a signal that never reaches the output, at any weights",
    "collapsed": "has collapsed: other weights would give it a signal, so its prior may not fit the data",
    "cut off": "carries a signal, but these weights have cut it off from the output",
    "stuck": "starts silent or cut off, and training steps do not wake it",
}


@dataclass
class _Reading:
    """The most that a channel was seen to do. A signal is how much its output changes with the input."""

    called: bool = False
    signal: float = 0.0  # the root mean square, where it stood clear of rounding
    effect: float = 0.0  # on the model's output, likewise
    loudest: float = 0.0
    noise: float = 0.0


class ChannelsAlive(ChannelLaw):
    """Tells a dead channel from one that collapsed in training and from one that never reaches the output.

    A channel of a `trained` model has collapsed if it is below `tolerance` times what other weights give it.
    In an untrained model a channel may start at zero if training wakes it. By default a model counts as
    untrained if its factory gives new weights each time.
    """

    name = "channels-alive"
    equation = "each channel's output changes with the input, and the model's output changes with it"

    def __init__(self, *, trained: bool | None = None, tolerance: float = 1e-3) -> None:
        if not 0 <= tolerance < 1:
            raise CompnetsError(f"tolerance must be at least 0 and below 1, not {tolerance!r}")
        self._trained, self._tolerance = trained, tolerance

    def _options(self) -> dict[str, Any]:
        return {"trained": self._trained, "tolerance": self._tolerance}

    def _judge(self, taps: Taps) -> Verdict:
        own, moved = ({each: _Reading() for each in taps.channels} for _ in range(2))
        for readings, perturbed in ((own, False), (moved, True)):
            for probe, heard in taps.probes(perturbed=perturbed):
                _measure(taps, probe, heard, readings, far=probe.setting.weights.strength > 0.5)
        if not any(probe.setting.weights.strength for probe in taps.done):
            return Verdict("inconclusive", "the model is not finite at any perturbed weights")
        trained = not _is_fresh(taps.bench) if self._trained is None else self._trained
        faults = {each: fault for each in own if (fault := self._fault(own[each], moved[each], trained))}
        woken = [] if trained else _woken(taps, [each for each in faults if faults[each] == "stuck"])
        faults = {each: fault for each, fault in faults.items() if each not in woken}
        if not faults:
            notes = (
                (f"silent at first, and woken by training: {', '.join(map(str, woken))}",) if woken else ()
            )
            return Verdict("passed", notes=notes)
        kinds = {fault: [each for each in faults if faults[each] == fault] for fault in faults.values()}
        message = "; ".join(f"{_named(channels)} {_STORIES[fault]}" for fault, channels in kinds.items())
        if self._trained is None and {"collapsed", "cut off"} & kinds.keys():
            message += ". If these are initial weights, say so with ChannelsAlive(trained=False)"
        first = own[next(iter(faults))]
        return self._accuse(taps, taps.done[0], faults, message, first.loudest, first.noise)

    def _fault(self, own: _Reading, moved: _Reading, trained: bool) -> str | None:
        if not (own.called or moved.called):
            return "never called"
        if not (own.signal or moved.signal):
            return "dead"
        if trained and own.signal <= self._tolerance * moved.signal:
            return "collapsed"
        if own.effect:
            return None
        return "unused" if not moved.effect else "cut off" if trained else "stuck"


def _measure(taps: Taps, probe: Probe, heard: Heard, readings: dict[Channel, _Reading], *, far: bool) -> None:
    """Far from the model's weights sizes mean little, so there they count only if nothing else was heard."""
    with suppress(ModelRaised, Inapplicable, FloatingPointError):
        other, again = taps.listen(probe, other=True), taps.listen(probe, jitter=True)
        rounding = _distance([heard.output], [again.output])
        for channel, reading in readings.items():
            made = heard.made[channel]
            signal, noise = _distance(made, other.made[channel]), _distance(made, again.made[channel])
            reading.called |= bool(made)
            reading.loudest, reading.noise = max((reading.loudest, reading.noise), (signal, noise))
            # Halfway, in digits, between a real signal and rounding that has been normalised or amplified.
            if not signal > noise * taps.jitter**-0.5:
                continue
            reading.signal = max(reading.signal, min(signal, 1e-300) if far else signal)
            if not reading.effect:
                effect = _distance([heard.output], [taps.listen(probe, swap=(channel, other)).output])
                reading.effect = effect if effect > min(_REACH, taps.jitter**-0.5 / 4) * rounding else 0.0


def _distance(first: Sequence[Tensor], second: Sequence[Tensor]) -> float:
    a, b = flat(first), flat(second)
    gap = a - b if a.shape == b.shape else torch.cat([a, b])  # as when an expert is given other tokens
    return float(gap.square().mean().sqrt()) if len(gap) else 0.0


def _is_fresh(bench: Bench) -> bool:
    if isinstance(bench.subject.model, nn.Module):
        return False
    with seeded(2**40 + 1):
        twin = dict(bench.subject.model().named_parameters())
    return any(
        name not in twin or not torch.equal(twin[name], value) for name, value in bench.initial.items()
    )


def _woken(taps: Taps, channels: list[Channel]) -> list[Channel]:
    """Those that carry a signal to the output after a few steps on a random loss, or its negative."""
    bench, readings = taps.bench, {each: _Reading() for each in channels}
    start = [
        probe for probe in taps.done if probe.setting.mode == "train" and not probe.setting.weights.strength
    ]
    for sign in (1, -1) if channels else ():
        state = dict(bench.initial)
        for probe in start[-5:-1]:
            with suppress(ModelRaised, Inapplicable, FloatingPointError):
                bench.load(Setting(Weights(saved=tuple(state.items())), "train"))
                y = bench.forward(bench.prepare(probe.x), probe.seed)
                if not y.requires_grad:
                    return []
                direction = sign * normal_like(y.detach(), torch.Generator().manual_seed(probe.seed))
                gradients = torch.autograd.grad(
                    y, list(bench.trainable.values()), direction, materialize_grads=True
                )
                for name, gradient in zip(bench.trainable, gradients, strict=True):
                    state[name] = state[name] - 0.1 * unit(state[name]) * gradient.to_dense().sgn()
                stepped = Probe(
                    Setting(Weights(saved=tuple(state.items())), "train"), probe.x, probe.other, probe.seed
                )
                _measure(taps, stepped, taps.listen(stepped), readings, far=False)
    return [each for each in channels if readings[each].effect]


def _named(channels: list[Channel]) -> str:
    more = f", like {len(channels) - 3} more," if len(channels) > 3 else ""
    return f"{'each of ' * (len(channels) > 1)}{', '.join(map(str, channels[:3]))}{more}"
