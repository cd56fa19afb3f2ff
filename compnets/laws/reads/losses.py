"""Finding a model's cross-entropy, and the tokens that it scores the logits against.

Nothing is assumed of how the forward shifts, flattens or selects them. A token is changed in the labels, and
in each input that the example shows to be a copy of them. The rows of the cross-entropy whose target then
changes are those that are scored against that token.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from compnets._support.tensors import typical
from compnets.engine.judge.access import ByPosition
from compnets.engine.judge.comparison import Pair
from compnets.engine.law import MODES, Case, Inapplicable, Mode, Profile, Tensors
from compnets.engine.probe.reading import AWAKE
from compnets.engine.sandbox.places import Place, current_place, module_paths
from compnets.engine.sandbox.sandbox import ModelRaised, Sandbox, Setting
from compnets.subjects.axes import BATCH, SOURCE, TIME
from compnets.subjects.domains import IGNORED_LABEL, Choice, Leaf, Tokens
from compnets.subjects.labels import shift_between, shifted

PROBED_LENGTH = 6
ALIKE = 2e-6  # outputs that are so near, as a share of their size, differ by rounding alone
LOGITS, TARGETS = "logits", "targets"


class Scoring(TorchFunctionMode):
    """Records each cross-entropy as logits [rows, classes] and targets [rows, ...], with -1 for ignored."""

    def __init__(self, sandbox: Sandbox) -> None:
        super().__init__()
        self._sandbox, self._logarithms = sandbox, list[Tensor]()
        self.found: Tensors = {}
        self.place: Place | None = None

    def run(self, values: Tensors) -> Tensors:
        self.found, self._logarithms = {}, []
        with self:
            self._sandbox.call(values)
        return self.found

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        result = func(*args, **kwargs)
        is_logarithm = bool(args) and any(args[0] is each for each in self._logarithms)
        if name == "log_softmax" or (is_logarithm and name in ("neg", "__neg__", "float", "to")):
            self._logarithms.append(result)
        elif name in ("cross_entropy", "nll_loss"):
            logits, targets = args[0], args[1]
            if logits.ndim > 1:
                targets = targets.movedim(1, -1) if targets.is_floating_point() else targets
                self._add(logits.movedim(1, -1), targets, kwargs.get("ignore_index", IGNORED_LABEL))
        elif name == "linear_cross_entropy":  # the logits are a function of each row's features
            self._add(args[0], args[2], kwargs.get("ignore_index") or IGNORED_LABEL)
        elif name in ("gather", "take_along_dim") and is_logarithm:
            index = next(each for each in (*args[1:], *kwargs.values()) if isinstance(each, Tensor))
            if index.shape == (*args[0].shape[:-1], 1):
                self._add(args[0], index, IGNORED_LABEL)
        return result

    def _add(self, logits: Tensor, targets: Tensor, ignored: int) -> None:
        suffix = f" of loss {len(self.found) // 2 + 1}" * bool(self.found)
        rows = logits.reshape(-1, logits.shape[-1])
        targets = (
            targets if targets.is_floating_point() else targets.long().masked_fill(targets == ignored, -1)
        )
        if len(rows):
            self.found |= {LOGITS + suffix: rows.clone(), TARGETS + suffix: targets.reshape(len(rows), -1)}
            self.place = self.place or current_place(module_paths(self._sandbox.module))


def rescored(before: Tensors, after: Tensors) -> dict[str, Tensor]:
    """For the logits of each loss, flags at the rows whose target has changed."""
    if {n: y.shape for n, y in before.items()} != {n: y.shape for n, y in after.items()}:
        return {}
    return {
        name.replace(TARGETS, LOGITS): ((old != after[name]) & (old >= 0) & (after[name] >= 0)).any(1)
        for name, old in before.items()
        if name.startswith(TARGETS)
    }


@dataclass(frozen=True)
class Text:
    """The tokens that a loss in the forward is about."""

    labels: Leaf
    copies: Mapping[str, int]  # the inputs that hold label t at position t + shift
    size: int  # every one of them takes the tokens below this
    modes: tuple[Mode, ...] = MODES  # in which the forward computes the loss
    feeds_the_logits: bool = False
    lies_ahead: bool = False  # of the position of the logits that are scored against it
    is_predicted: bool = False  # token by token, as opposed to restored from a corrupted copy
    place: Place | None = None

    def consistent(self, case: Case) -> Case:
        """With labels that follow the inputs as the example's do."""
        x, name = dict(case.x), self.labels.name
        for copy, shift in list(self.copies.items())[:1]:
            ahead = shifted(x[copy], shift, self._dim)
            x[name] = torch.where((ahead >= 0) & (ahead < self.size), ahead.to(x[name].dtype), x[name])
        return replace(case, x=x)

    def changed(self, case: Case, row: int, position: int) -> Tensors:
        """With another token in the place of one label."""
        length, values = case.x[self.labels.name].shape[self._dim], dict(case.x)
        places = {self.labels.name: position} | {
            name: position + shift for name, shift in self.copies.items()
        }
        indices = {name: self._index(row, place) for name, place in places.items() if 0 <= place < length}
        source = [*indices][-1]
        token = case.other[source][indices[source]].clamp(min=0) % self.size
        token = torch.where(token == case.x[source][indices[source]], (token + 1) % self.size, token)
        for name, index in indices.items():
            values[name] = values[name].clone()
            values[name][index] = token.to(values[name].dtype)
        return values

    @property
    def _dim(self) -> int:
        return self.labels.axes.dims(TIME)[0]

    def _index(self, row: int, position: int) -> tuple[Any, ...]:
        return tuple({BATCH: row, TIME: position}.get(axis, slice(None)) for axis in self.labels.axes.names)


def texts_of(profile: Profile) -> list[Text]:
    """One for each input from which the targets of a cross-entropy come."""
    if Text not in profile.shared:
        profile.shared[Text] = [] if profile.sandbox.is_weightless else list(_texts(profile))
    return list(profile.shared[Text])


def token_leaves(profile: Profile) -> list[Leaf]:
    """An encoder's input has another axis, and so is never taken for a copy of the decoder's labels."""
    return [
        leaf
        for leaf in profile.signature.leaves.values()
        if isinstance(leaf.domain, Tokens | Choice) and len(leaf.axes.dims(TIME)) == 1
        if not (leaf.example.is_floating_point() or leaf.example.dtype == torch.bool)
    ]


def _texts(profile: Profile) -> Iterator[Text]:
    leaves = token_leaves(profile)
    if not leaves:
        return
    scoring, case = Scoring(profile.sandbox), _probe(profile, leaves)
    modes = tuple(mode for mode in MODES if _scored(profile, scoring, case.x, mode))
    for leaf in leaves if modes else ():
        before, after = (
            _scored(profile, scoring, case.x | {leaf.name: x[leaf.name]}, modes[0])
            for x in (case.x, case.other)
        )
        if any(flags.any() for flags in rescored(before, after).values()):
            dim = leaf.axes.dims(TIME)[0]
            others = [each for each in leaves if each is not leaf and each.axes == leaf.axes]
            shifts = {each: shift_between(leaf.example, each.example, dim) for each in others}
            copies = {each: shift for each, shift in shifts.items() if shift is not None}
            size = min(map(_size, (leaf, *copies)))
            text = Text(leaf, {each.name: s for each, s in copies.items()}, size, modes, place=scoring.place)
            yield _with_its_kind(profile, scoring, text, case)


def _with_its_kind(profile: Profile, scoring: Scoring, text: Text, case: Case) -> Text:
    """Changes each token in turn, and sees which logits move and which are scored against it."""
    case = text.consistent(case)
    usual, length = _scored(profile, scoring, case.x, text.modes[0]), profile.signature.sizes(case.x)[TIME]
    case = replace(case, other={name: case.x[name] + 1 for name in (text.labels.name, *text.copies)})
    scored, moved = [], []
    for position in dict.fromkeys([*range(min(length, PROBED_LENGTH)), length - 1]):
        after = _scored(profile, scoring, text.changed(case, 0, position), text.modes[0])
        if flags := rescored(usual, after):
            scored.append(torch.cat(list(flags.values())))
            gaps = [(usual[n] - after[n]).nan_to_num().abs().amax(1) / typical(usual[n]) for n in flags]
            moved.append(torch.cat(gaps) > ALIKE)
    feeds, is_scored = any(each.any() for each in moved), [bool(each.any()) for each in scored]
    # A forward that shifts the labels itself scores nothing against the first.
    is_shifted = len(is_scored) > 1 and not is_scored[0] and all(is_scored[1:])
    lies_ahead = is_shifted or any(shift > 0 for shift in text.copies.values())
    # Under a shift the wrong way, which scores nothing against the last token, logits stand one further on.
    is_backwards = any(shift < 0 for shift in text.copies.values()) or not any(is_scored[-1:])
    past = [
        (own, later) for t, own in enumerate(scored) if own.any() for later in moved[t + 1 + is_backwards :]
    ]
    is_causal = bool(past) and not any((own & later).any() for own, later in past)
    is_decoder = SOURCE in profile.sizes
    is_predicted = feeds and (lies_ahead or is_causal or is_decoder)
    return replace(text, feeds_the_logits=feeds, lies_ahead=lies_ahead, is_predicted=is_predicted)


def _probe(profile: Profile, leaves: list[Leaf]) -> Case:
    """A short input in which nothing is padded or ignored, and one with other tokens."""
    signature = profile.signature
    x = signature.unpadded(profile.resizer.sample({TIME: profile.resizer.nearest(TIME, PROBED_LENGTH)}))
    x |= {leaf.name: x[leaf.name].clamp(min=0) for leaf in leaves}
    return Case(x, x | {leaf.name: (x[leaf.name] + 1) % _size(leaf) for leaf in leaves})


def _scored(profile: Profile, scoring: Scoring, values: Tensors, mode: Mode) -> Tensors:
    sandbox = profile.sandbox
    sandbox.load(Setting(AWAKE, mode))
    with suppress(ModelRaised, Inapplicable):
        return sandbox.run(scoring.run, sandbox.prepare(values))
    return {}


def _size(leaf: Leaf) -> int:
    return leaf.domain.size if isinstance(leaf.domain, Tokens) else max(int(leaf.example.max()) + 1, 2)


def reads_no_later_input(profile: Profile, outputs: list[str]) -> bool:
    """On one short input. It tells a decoder from an encoder, and is no verdict."""
    sandbox, signature = profile.sandbox, profile.signature
    x = profile.resizer.sample({TIME: profile.resizer.nearest(TIME, PROBED_LENGTH)})
    kept = torch.arange(signature.sizes(x)[TIME]) < signature.sizes(x)[TIME] // 2
    changed = ByPosition(TIME, torch.ge).changed(signature, Case(*signature.with_other(x, seed=0)), kept)
    sandbox.load(Setting(AWAKE))
    with suppress(ModelRaised, Inapplicable):
        before, after = (sandbox.forward(sandbox.prepare(each)) for each in (x, changed))
        ends = torch.tensor([0, max(int(kept.sum()) - 1, 0)])
        for name in outputs:
            axes = profile.outputs[name]
            first = ends[:1] if TIME in axes.strided else ends
            if Pair(axes.select(before[name], TIME, first), axes.select(after[name], TIME, first)).exceeds(
                ALIKE
            ):
                return False
        return True
    return False
