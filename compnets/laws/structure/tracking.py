"""Laws of a state tracker, which maps [B, T] tokens to [B, T, elements] logits.

They judge the model at its own weights, in eval mode. One that declares its automaton gets a certificate
or a shortest counterexample. Any other is searched, and is never called certified.
"""

from abc import abstractmethod
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from compnets._support.errors import CompnetsError
from compnets._support.wording import some_of
from compnets.algebra import Group
from compnets.algebra.automata import declared_transitions, require_agreement
from compnets.algebra.factors import Ints
from compnets.algebra.groups import as_group
from compnets.algebra.word_search import (
    Predict,
    Test,
    WordSearch,
    run_automaton,
    search_automaton,
    search_black_box,
    wrong_product,
)
from compnets.engine.counterexample.accusation import accusation
from compnets.engine.law import (
    Case,
    Clause,
    Judgement,
    Law,
    Modes,
    Predicate,
    Profile,
    Scope,
    Tensors,
    Trial,
    Verdict,
)
from compnets.engine.sandbox.sandbox import Setting
from compnets.engine.sandbox.weights import Weights
from compnets.engine.search.shapes import Shapes
from compnets.subjects.axes import BATCH, TIME
from compnets.subjects.display import show_tensor
from compnets.subjects.domains import Tokens

SAMPLE = (256, 5)  # words, and their length, on which a tracker must give more than one answer
LEAST_WORDS, MOST_WORDS, WORDS_SECONDS = 256, 4096, 20  # of one length, for a black box
MOST_LOGITS = 2**22  # in one batch


class _NotFinite(Exception):
    pass


class TrackingLaw(Law):
    _equation: str
    _lookback = 0
    _usual_modes = ("eval",)

    def __init__(self, group: Group | str, *, modes: Modes = None) -> None:
        super().__init__(modes=modes)
        if self._modes != self._usual_modes:
            raise CompnetsError(
                f"{self.name} is about the answers of a trained model, so it is for eval mode alone"
            )
        self._group = as_group(group)

    @abstractmethod
    def _test(self, predict: Predict) -> Test: ...

    @abstractmethod
    def _explain(self, word: Ints, predict: Predict) -> tuple[list[Ints], str]:
        """The words to show for a failing one, and what went wrong."""

    def _options(self) -> dict[str, Any]:
        return {"group": self._group._recipe}

    @classmethod
    def _from_options(cls, options: dict[str, Any]) -> Law:
        return cls(Group._from_recipe(options["group"]))

    def _clauses(self, profile: Profile) -> list[Clause]:
        tracker = _Tracker(profile, self._group)
        scope = Scope(axis=TIME, modes=self._modes, strengths=())
        clause = Predicate(self.name, self._equation, partial(self._judge, tracker), scope=scope)
        return [replace(clause, find=partial(self._find, profile, clause, tracker))]

    def _find(self, profile: Profile, clause: Clause, tracker: "_Tracker") -> Verdict:
        """The group's own algebra proposes the words, since it can try all of them, shortest first."""
        shape = SAMPLE[0], profile.resizer.nearest(TIME, SAMPLE[1])
        try:
            answers = tracker.predict(
                np.random.default_rng(profile.options.seed).integers(tracker.vocab, size=shape)
            )
            found = self._search_words(profile, tracker, Shapes(profile, clause.scope))
        except _NotFinite as error:
            return Verdict("inconclusive", str(error))
        searched = {
            "method": found.method,
            "certified": found.certified,
            "words": found.tried,
            "exhaustive_up_to": found.exhaustive_up_to,
        }
        if found.word:
            values = tracker.inputs(torch.tensor([found.word]))
            trial = Trial(Case(values, values), "eval", Weights())
            verdict = accusation(profile, clause, trial, self._fault(tracker, np.array([found.word])))
            return replace(verdict, searched=searched, notes=(found.describe(),))
        if vacuous := self._vacuous(answers, profile.sizes[TIME]):
            return Verdict("inconclusive", vacuous, searched=searched)
        if tracker.rivals:
            doubt = f"{tracker.rivals[0]} could be the logits too. Pick them with Subject(..., output=...)"
            return Verdict("inconclusive", doubt, searched=searched)
        return Verdict("passed", found.describe(), searched=searched)

    def _search_words(self, profile: Profile, tracker: "_Tracker", shapes: Shapes) -> WordSearch:
        group, lengths = self._group, profile.sizes[TIME]
        table = declared_transitions(profile.sandbox.module, group)
        if table is not None:
            require_agreement(group, table, tracker.predict, lengths)
            test = self._test(partial(run_automaton, table, group.identity))
            return search_automaton(group, table, test, self._lookback)
        affordable = WORDS_SECONDS / shapes.seconds(LEAST_WORDS, 8)
        words = int(profile.options.effort * min(MOST_WORDS, max(LEAST_WORDS, affordable)))
        rng = np.random.default_rng(profile.options.seed)
        return search_black_box(tracker.vocab, self._test(tracker.predict), lengths, rng, words)

    def _judge(self, tracker: "_Tracker", trial: Trial) -> Judgement:
        word = trial.case.x[tracker.leaf].numpy()[:1]
        try:
            return self._fault(tracker, word) if self._test(tracker.predict)(word)[0] else Judgement("held")
        except _NotFinite as error:
            return Judgement("not finite", message=str(error))

    def _fault(self, tracker: "_Tracker", word: Ints) -> Judgement:
        shown, message = self._explain(word, tracker.predict)
        fields = {"inputs": [show_tensor(each) for each in shown], "word": word[0].tolist()}
        return Judgement("violated", message=message, fields=fields)

    def _vacuous(self, answers: Ints, lengths: range) -> str | None:
        is_constant = len(set(answers.tolist())) < 2
        return "the answer does not depend on the word, so nothing was tested" if is_constant else None


class Homomorphism(TrackingLaw):
    """The label after each word is the word's product in the group.

    >>> import compnets, torch
    >>> constant = compnets.Subject(lambda x: torch.eye(6)[0 * x], compnets.tokens(2, max_len=8))
    >>> compnets.check(constant, [compnets.Homomorphism("S3")]).outcome
    'falsified'
    """

    name = "homomorphism"
    _equation = "label(w) = w[0] * w[1] * ... * w[-1]"

    def _test(self, predict: Predict) -> Test:
        return wrong_product(self._group, predict)

    def _explain(self, word: Ints, predict: Predict) -> tuple[list[Ints], str]:
        return [
            word
        ], f"the model answers {predict(word)[0]}, and the product is {self._group._product(word)[0]}"

    def _vacuous(self, answers: Ints, lengths: range) -> str | None:
        return None  # every answer was compared with the truth


class Relations(TrackingLaw):
    """Words that are equal in the group get one label, however the model numbers its labels.

    >>> import compnets, torch
    >>> last_letter = compnets.Subject(lambda x: torch.eye(6)[x], compnets.tokens(2, max_len=8))
    >>> compnets.check(last_letter, [compnets.Relations("S3")]).outcome
    'falsified'
    """

    name = "relations"
    _equation = "label(u) = label(v) if u = v in the group"

    def _test(self, predict: Predict) -> Test:
        labels: dict[int, int] = {}

        def test(words: Ints) -> Ints:
            products = self._group._product(words).tolist()
            for element in set(products) - labels.keys():
                labels[element] = int(predict(self._shortest(element))[0])
            return np.asarray(predict(words) != [labels[element] for element in products])

        return test

    def _shortest(self, element: int) -> Ints:
        return np.array([self._group._spell(element) or (0, *self._group._spell_inverse(0))])

    def _explain(self, word: Ints, predict: Predict) -> tuple[list[Ints], str]:
        other = self._shortest(int(self._group._product(word)[0]))
        return (
            [word, other],
            f"these words are equal in the group, and get the labels {predict(word)[0]} "
            f"and {predict(other)[0]}",
        )


class Commutators(TrackingLaw):
    """Swapping two last letters that do not commute changes the label.

    >>> import compnets, torch
    >>> constant = compnets.Subject(lambda x: torch.eye(6)[0 * x], compnets.tokens(2, max_len=8))
    >>> compnets.check(constant, [compnets.Commutators("S3")]).outcome
    'falsified'
    """

    name = "commutators"
    _equation = "label(u a b) != label(u b a) if a b != b a in the group"
    _lookback = 1

    def _test(self, predict: Predict) -> Test:
        def test(words: Ints) -> Ints:
            broken = np.zeros(len(words), bool)
            if (
                words.shape[1] > 1
                and (
                    clash := self._group._product(words[:, -2:])
                    != self._group._product(_swapped(words)[:, -2:])
                ).any()
            ):
                broken[clash] = predict(words[clash]) == predict(_swapped(words[clash]))
            return broken

        return test

    def _explain(self, word: Ints, predict: Predict) -> tuple[list[Ints], str]:
        return [
            word,
            _swapped(word),
        ], f"these words differ in the group, and both get the label {predict(word)[0]}"

    def _vacuous(self, answers: Ints, lengths: range) -> str | None:
        if not len(self._group._clashes):
            return f"all letters of {self._group.name} commute, so there is nothing to separate"
        return "the model takes no word of two letters" if lengths[-1] < 2 else None


def _swapped(words: Ints) -> Ints:
    return np.column_stack([words[:, :-2], words[:, -1], words[:, -2]])


class _Tracker:
    """A subject as a function from words to the labels after their last letters."""

    def __init__(self, profile: Profile, group: Group) -> None:
        self._profile, self._classes, self.vocab = profile, len(group), len(group.letters)
        profile.require_axis(TIME)
        words = [
            (leaf, ids) for leaf, ids in profile.signature.of_kind(Tokens) if leaf.axes.names == (BATCH, TIME)
        ]
        if not words or words[0][1].size < self.vocab:
            takes = f"{words[0][1].size} tokens" if words else "no [batch, time] tokens"
            raise CompnetsError(f"{group.name} has {self.vocab} letters, but the subject takes {takes}")
        self.leaf, longest = words[0][0].name, profile.sizes[TIME][-1]
        seen = profile.resizer.at(TIME, longest)
        wanted = (seen.sizes[BATCH], longest, len(group))
        fitting = [name for name in profile.outputs if seen.shapes[name] == wanted]
        if not fitting:
            raise CompnetsError(
                f"the output has the wrong shape: length {longest} needs logits {list(wanted)}, "
                f"not {list(seen.shapes[next(iter(profile.outputs))])}"
            )
        self._output, self.rivals = fitting[0], fitting[1:]
        if others := [name for name in profile.outputs if name != self._output]:
            profile.leave_out(f"{some_of(others)}, since the labels were read from {self._output}")
        if words[0][1].size > self.vocab:
            profile.leave_out(f"the tokens from {self.vocab} on, which are no letters of {group.name}")
        self._largest_batch = Shapes(profile, Scope(axis=TIME)).batches[-1]

    def inputs(self, words: torch.Tensor) -> Tensors:
        profile = self._profile
        if len(profile.signature.leaves) == 1:
            return {self.leaf: words}
        return profile.resizer.sample({BATCH: len(words), TIME: words.shape[1]}) | {self.leaf: words}

    def predict(self, words: Ints) -> Ints:
        sandbox, labels = self._profile.sandbox, []
        sandbox.load(Setting())
        batch = max(1, min(self._largest_batch, MOST_LOGITS // (words.shape[1] * self._classes)))
        for rows in torch.from_numpy(words.astype(np.int64)).split(batch):
            logits = sandbox.forward(sandbox.prepare(self.inputs(rows)))[self._output][:, -1].cpu()
            if (bad := logits.isnan().any(-1)).any():
                raise _NotFinite(f"the output is NaN on {show_tensor(rows[bad][:1])}")
            labels.append(logits.argmax(-1).numpy())
        return np.concatenate(labels)
