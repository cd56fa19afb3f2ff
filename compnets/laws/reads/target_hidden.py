"""No logit reads the token that it is scored against."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from compnets._support.errors import CompnetsError
from compnets.engine.judge.access import ByPosition
from compnets.engine.law import (
    Case,
    Clause,
    Equation,
    Inapplicable,
    Law,
    Model,
    Pattern,
    Profile,
    Remarks,
    Scope,
    Tensors,
    variant,
)
from compnets.laws.reads.losses import Scoring, Text, reads_no_later_input, rescored, texts_of, token_leaves
from compnets.subjects.axes import BATCH, SOURCE, TIME
from compnets.subjects.labels import shift_between

EFFORT = 0.5  # each case runs the model three times
_STATEMENT = "a logit is the same whatever the token that it is scored against"
_SHIFTED = "each logit is scored against a later token, so the model reads ahead"
_UNSHIFTED = (
    "the logits at a position should be scored against the next token: see how the labels are shifted"
)
_NOT_PREDICTED = "this is no next-token loss, and a masked or a denoising one may see its targets by design"


class TargetHidden(Law):
    """No logit reads the token that the loss scores it against.

    A causal model still sees its answer if the labels are not shifted, or are shifted the wrong way. The law
    finds the cross-entropy in the forward, in `call=`, or in a script's training step. The example must be a
    real batch, since it shows which inputs hold the labels' tokens, and where.

    >>> import compnets, torch
    >>> table, text = torch.nn.Embedding(9, 9), torch.tensor([[3, 1, 4, 1, 5, 2, 6]])
    >>> def loss(ids, labels):
    ...     return torch.nn.functional.cross_entropy(table(ids).cumsum(1).mT, labels)
    >>> for labels in (text[:, 1:], text[:, :-1]):
    ...     subject = compnets.Subject(loss, example=(text[:, :-1], labels), limits={"time": 16})
    ...     print(compnets.check(subject, [compnets.TargetHidden()], effort=0.1).outcome)
    passed
    falsified
    """

    name = "target-hidden"

    def _clauses(self, profile: Profile) -> list[Clause]:
        profile.require_axis(TIME)
        texts, outside = texts_of(profile), list(_scored_outside(profile))
        if not (texts or outside):
            raise CompnetsError(
                "this law does not apply: it found no cross-entropy against an input's tokens. Put the "
                "labels in the example, or compute the loss in Subject(..., call=...), or check a script"
            )
        # The law is about a loss that predicts tokens. Another is judged only if there is none such.
        clauses = [self._in_the_forward(profile, each) for each in texts if each.is_predicted]
        clauses = clauses or [self._in_the_step(profile, own) for own in outside if own.is_predicted]
        clauses = clauses or [self._in_the_forward(profile, each) for each in texts]
        return clauses or [self._in_the_step(profile, each) for each in outside]

    def _in_the_forward(self, profile: Profile, text: Text) -> Clause:
        labels = text.labels.name
        profile.notes += [f"in the example, {_lined_up(labels, *each)}" for each in text.copies.items()]
        modes = tuple(mode for mode in self._modes if mode in text.modes) or self._modes
        unseen = f"{labels} reaches no logit and is no copy of an input in the example, so nothing was tested"
        remarks = _remarks(text.is_predicted, text.lies_ahead)
        return Equation(
            self.name if len(texts_of(profile)) == 1 else labels,
            _STATEMENT,
            partial(_sides, Scoring(profile.sandbox), text),
            scope=Scope(
                axis=TIME,
                cut="anywhere",
                least_length=2,
                modes=modes,
                padded=False,
                effort=EFFORT,
                prepare=text.consistent,
            ),
            remarks=replace(
                remarks, locatable=False, explain=lambda _, found: replace(found, place=text.place)
            ),
            vacuous=lambda: None if text.feeds_the_logits else unseen,
        )

    def _in_the_step(self, profile: Profile, scored: "_Scored") -> Clause:
        """The logits are an output, and their targets are known, so this is a pattern that can be proved."""
        shift = scored.shift
        profile.notes.append(
            f"in the script, {_lined_up(f'the target of {scored.output}', scored.input, shift)}"
        )
        access = ByPosition(TIME, lambda q, k: k != q + shift)
        return Pattern(
            self.name,
            _STATEMENT,
            access.sides,
            access=access,
            outputs=(scored.output,),
            scope=Scope(axis=TIME, cut="anywhere", least_length=abs(shift) + 2, modes=self._modes),
            remarks=_remarks(scored.is_predicted, shift > 0),
        )


def predicts_tokens(profile: Profile) -> bool:
    """Whether the model has a next-token loss, rightly shifted or not."""
    if TIME not in profile.sizes:
        return False
    in_the_forward = any(each.is_predicted for each in texts_of(profile))
    return in_the_forward or any(each.is_predicted for each in _scored_outside(profile))


def _sides(scoring: Scoring, text: Text, model: Model, case: Case) -> tuple[Tensors, Tensors]:
    """For the tokens on both sides of the cut, in one row."""
    row = case.seed % model.signature.sizes(case.x).get(BATCH, 1)
    usual, left, right = model(case.x, scoring.run), Tensors(), Tensors()
    for position in (case.cut - 1, case.cut):
        try:
            after = model(text.changed(case, row, position), scoring.run)
        except Inapplicable:  # it is a placeholder
            continue
        rows = {name: flags for name, flags in rescored(usual, after).items() if flags.any()}
        left |= variant({name: usual[name][flags] for name, flags in rows.items()}, position)
        right |= variant({name: after[name][flags] for name, flags in rows.items()}, position)
    if not left:
        raise Inapplicable("no logit is scored against the changed tokens")
    return left, right


@dataclass(frozen=True)
class _Scored:
    """Position t of an output is scored against position t + shift of an input."""

    output: str
    input: str
    shift: int
    is_predicted: bool


def _scored_outside(profile: Profile) -> Iterator[_Scored]:
    for output, labels in profile.subject._targets.items():
        for leaf in token_leaves(profile) if output in profile.outputs_with(TIME) else ():
            if labels.numel() == leaf.example.numel():
                shift = shift_between(
                    labels.reshape(leaf.example.shape), leaf.example, leaf.axes.dims(TIME)[0]
                )
                if shift is not None:
                    is_decoder = (
                        shift > 0 or SOURCE in profile.sizes or reads_no_later_input(profile, [output])
                    )
                    yield _Scored(output, leaf.name, shift, is_decoder)


def _remarks(is_predicted: bool, lies_ahead: bool) -> Remarks:
    if not is_predicted:
        return Remarks(hint=_NOT_PREDICTED, doubtful=True)
    return Remarks(hint=_SHIFTED if lies_ahead else _UNSHIFTED)


def _lined_up(labels: str, name: str, shift: int) -> str:
    offset = f" {'+' if shift > 0 else '-'} {abs(shift)}" * bool(shift)
    return f"{labels} at t is {name} at t{offset}"
