"""Each channel carries a signal, and that signal reaches the output."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice

import torch
from torch import Tensor

from compnets._support.errors import CompnetsError
from compnets._support.randomness import seeded
from compnets._support.wording import some_of
from compnets.engine.judge.gradient import gradients_of, linear_loss
from compnets.engine.law import (
    Clause,
    Inapplicable,
    Law,
    Mode,
    Modes,
    Profile,
    Trial,
    Trials,
    Verdict,
)
from compnets.engine.sandbox.sandbox import ModelRaised, Sandbox, Setting
from compnets.engine.sandbox.weights import Weights, unit
from compnets.laws.structure.taps import STRENGTHS, Channel, Heard, Taps, flat
from compnets.subjects.modules import build, is_factory_of

REACH = 30  # a channel reaches the output if swapping it moves that by this many times the rounding
FAINT = 1e-300  # a signal that counts as one, and is never the larger of two
WAKING_STEPS, WAKING_RATE = 4, 0.1
ANOTHER_SEED = 2**40 + 1
MOST_NAMED = 3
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
    modes: set[Mode] = field(default_factory=set)  # in which it had a signal
    signal: float = 0.0  # the root mean square, where it stood clear of rounding
    effect: float = 0.0  # on the model's output, likewise
    loudest: float = 0.0
    noise: float = 0.0


class ChannelsAlive(Law):
    """Tells a dead channel from one that collapsed in training and from one that never reaches the output.

    A channel of a `trained` model has collapsed if it is below `tolerance` times what other weights give it.
    In an untrained model a channel may start at zero if training wakes it. By default a model counts as
    untrained if its factory gives new weights each time.

    >>> import compnets
    >>> found = compnets.check(compnets.load("cformer-v1"), "channels-alive", effort=0.1).results[0]
    >>> found.counterexample.channels["layers.0.cycle"]
    'dead'
    """

    name = "channels-alive"

    def __init__(self, *, trained: bool | None = None, tolerance: float = 1e-3, modes: Modes = None) -> None:
        super().__init__(modes=modes)
        if not 0 <= tolerance < 1:
            raise CompnetsError(f"tolerance must be at least 0 and below 1, not {tolerance!r}")
        self._trained, self._tolerance = trained, tolerance

    def _clauses(self, profile: Profile) -> list[Clause]:
        statement = "each channel's output changes with the input, and the model's output changes with it"
        return [Taps(profile).clause(self.name, statement, self._judge, self._modes)]

    def _judge(self, taps: Taps, trials: Trials, effort: float) -> Verdict:
        own, moved = ({each: _Reading() for each in taps.channels} for _ in range(2))
        for readings, perturbed in ((own, False), (moved, True)):
            for trial, heard in taps.sample(trials, effort, perturbed=perturbed):
                _measure(taps, trial, heard, readings, far=trial.weights.strength > STRENGTHS[0])
        if "perturbed" not in (weights for *_, weights in trials.used):
            return Verdict("inconclusive", "the model is not finite at any perturbed weights")
        trained = not _is_fresh(taps.sandbox) if self._trained is None else self._trained
        faults = {each: fault for each in own if (fault := self._fault(own[each], moved[each], trained))}
        woken = _woken(taps, trials, [each for each in faults if faults[each] == "stuck"])
        faults = {each: fault for each, fault in faults.items() if each not in woken}
        if not faults:
            for mode in trials.modes:  # such as an auxiliary head, which only training calls
                if silent := [each for each in own if mode not in own[each].modes | moved[each].modes]:
                    taps.profile.leave_out(
                        f"{some_of(map(str, silent))} in {mode} mode, where there is no signal"
                    )
            note = f"silent at first, and woken by training: {', '.join(map(str, woken))}"
            return Verdict("passed", notes=(note,) if woken else ())
        kinds = {fault: [each for each in faults if faults[each] == fault] for fault in faults.values()}
        message = "; ".join(f"{_named(channels)} {_STORIES[fault]}" for fault, channels in kinds.items())
        if self._trained is None and {"collapsed", "cut off"} & kinds.keys():
            message += ". If these are initial weights, say so with ChannelsAlive(trained=False)"
        first = own[next(iter(faults))]
        return trials.accusation(trials.modes[0], taps.fault(faults, message, first.loudest, first.noise))

    def _fault(self, own: _Reading, moved: _Reading, trained: bool) -> str | None:
        if not (own.called or moved.called):
            return "never called"
        if not (own.signal or moved.signal):
            return "dead"
        if trained and own.signal <= self._tolerance * moved.signal:
            return "collapsed"
        if own.effect:
            return None
        if not moved.effect:
            return "unused"
        return "cut off" if trained else "stuck"


def _measure(taps: Taps, trial: Trial, heard: Heard, readings: dict[Channel, _Reading], *, far: bool) -> None:
    """Far from the model's weights sizes mean little, so there they count only if nothing else was heard."""
    with suppress(ModelRaised, Inapplicable, FloatingPointError):
        other, again = taps.listen(trial, other=True), taps.listen(trial, jitter=True)
        rounding = _distance(heard.outputs, again.outputs)
        for channel, reading in readings.items():
            made = heard.made[channel]
            signal, noise = _distance(made, other.made[channel]), _distance(made, again.made[channel])
            reading.called |= bool(made)
            reading.loudest, reading.noise = max((reading.loudest, reading.noise), (signal, noise))
            # Halfway, in digits, between a real signal and rounding that has been normalised or amplified.
            if not signal > noise * taps.jitter**-0.5:
                continue
            reading.modes.add(trial.mode)
            reading.signal = max(reading.signal, min(signal, FAINT) if far else signal)
            if not reading.effect:
                effect = _distance(heard.outputs, taps.listen(trial, swap=(channel, other)).outputs)
                reading.effect = effect if effect > min(REACH, taps.jitter**-0.5 / 4) * rounding else 0.0


def _distance(first: Sequence[Tensor], second: Sequence[Tensor]) -> float:
    a, b = flat(first), flat(second)
    gap = a - b if a.shape == b.shape else torch.cat([a, b])  # as when an expert is given other tokens
    return float(gap.square().mean().sqrt()) if len(gap) else 0.0


def _is_fresh(sandbox: Sandbox) -> bool:
    if not is_factory_of(sandbox.subject.model, sandbox.module):
        return False
    with seeded(ANOTHER_SEED):
        twin = dict(build(sandbox.subject.model).named_parameters())
    return any(
        n not in twin or not torch.equal(twin[n].cpu(), value.cpu()) for n, value in sandbox.initial.items()
    )


def _woken(taps: Taps, trials: Trials, channels: list[Channel]) -> list[Channel]:
    """Those that carry a signal to the output after a few steps on a generic loss, or on its negative."""
    sandbox, readings = taps.sandbox, {each: _Reading() for each in channels}
    batches = list(islice(trials.varied("train"), WAKING_STEPS if channels else 0))
    for sign in (1, -1):
        state = dict(sandbox.initial)
        for trial in batches:
            with suppress(ModelRaised, Inapplicable, FloatingPointError):
                sandbox.load(Setting(Weights(saved=tuple(state.items())), "train"))
                outputs = sandbox.forward(sandbox.prepare(trial.case.x), trial.case.seed)
                for name, gradient in gradients_of(sign * linear_loss(outputs), sandbox.trainable).items():
                    if gradient is not None:
                        state[name] = (
                            state[name] - WAKING_RATE * unit(state[name]) * gradient.to_dense().sgn()
                        )
                stepped = replace(trial, weights=Weights(saved=tuple(state.items())))
                _measure(taps, stepped, taps.listen(stepped), readings, far=False)
    return [each for each in channels if readings[each].effect]


def _named(channels: list[Channel]) -> str:
    names = ", ".join(map(str, channels[:MOST_NAMED]))
    if len(channels) > MOST_NAMED:
        names += f", like {len(channels) - MOST_NAMED} more,"
    return f"each of {names}" if len(channels) > 1 else names
