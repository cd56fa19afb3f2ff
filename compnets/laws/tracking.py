"""Laws of a state tracker, which maps [B, T] tokens to [B, T, elements] logits.

They judge the model at its own weights, in eval mode. One that declares its automaton gets a certificate
or a shortest counterexample. Any other is searched, and is never called certified.
"""

from abc import abstractmethod
from typing import Any

import numpy as np
import torch

from compnets._support.errors import CompnetsError
from compnets.algebra import Group
from compnets.algebra.automata import declared_transitions, require_agreement
from compnets.algebra.factors import Ints
from compnets.algebra.groups import as_group
from compnets.algebra.word_search import (
    Predict,
    Test,
    run_automaton,
    search_automaton,
    search_black_box,
    wrong_product,
)
from compnets.engine.bench import Setting
from compnets.engine.law import HOLDS_NOW, Evidence, Law, Search, Verdict
from compnets.engine.result import Counterexample
from compnets.engine.survey import Survey
from compnets.report.laws import show_input


class _NotFinite(Exception):
    pass


class TrackingLaw(Law):
    _equation: str
    _lookback = 0

    def __init__(self, group: Group | str) -> None:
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

    def _search(self, survey: Survey, search: Search) -> Verdict:
        group, predict, lengths = self._group, _predictor(survey, self._group), survey.lengths
        vocab = len(group.letters)
        try:
            answers = predict(
                np.random.default_rng(search.seed).integers(vocab, size=(256, survey.length_from(5)))
            )
            if (table := declared_transitions(survey.bench.module, group)) is not None:
                require_agreement(group, table, predict, lengths)
                found = search_automaton(
                    group,
                    table,
                    self._test(lambda w: run_automaton(table, group.identity, w)),
                    self._lookback,
                )
            else:
                words = int(search.effort * min(4096, max(256, 20 / survey.seconds(256, 8))))
                found = search_black_box(
                    vocab, self._test(predict), lengths, np.random.default_rng(search.seed), words
                )
            searched = {
                "method": found.method,
                "certified": found.certified,
                "words": found.tried,
                "exhaustive_up_to": found.exhaustive_up_to,
            }
            if found.word:
                return self._accusation(survey, np.array([found.word]), predict, found.describe(), searched)
        except _NotFinite as error:
            return Verdict("inconclusive", str(error))
        if vacuous := self._vacuous(answers, lengths):
            return Verdict("inconclusive", vacuous, searched=searched)
        return Verdict("passed", found.describe(), searched=searched)

    def _vacuous(self, answers: Ints, lengths: range) -> str | None:
        return (
            "the answer does not depend on the word, so nothing was tested"
            if len(set(answers.tolist())) < 2
            else None
        )

    def _replay(self, survey: Survey, search: Search, evidence: Evidence) -> Verdict:
        word, predict = evidence.tensors["x"].numpy(), _predictor(survey, self._group)
        try:
            if self._test(predict)(word)[0]:
                return self._accusation(
                    survey, word, predict, "the saved word, on the model's own weights", {}
                )
        except _NotFinite as error:
            return Verdict("inconclusive", str(error))
        return Verdict("passed", HOLDS_NOW)

    def _accusation(
        self, survey: Survey, word: Ints, predict: Predict, how: str, searched: dict[str, Any]
    ) -> Verdict:
        shown, message = self._explain(word, predict)
        found = Counterexample(
            self.name,
            self._equation,
            word.shape[1],
            1,
            "eval",
            "initial",
            survey.bench.precision,
            None,
            None,
            [show_input(each) for each in shown],
            word=word[0].tolist(),
        )
        return Verdict(
            "falsified",
            message,
            found,
            Evidence({"x": torch.from_numpy(word)}, {"part": self.name}),
            searched=searched,
            notes=(how,),
        )


class Homomorphism(TrackingLaw):
    """The label after each word is the word's product in the group."""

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
    """Words that are equal in the group get one label, however the model numbers its labels."""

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
    """Swapping two last letters that do not commute changes the label."""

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


def _predictor(survey: Survey, group: Group) -> Predict:
    bench, inputs = survey.bench, survey.bench.subject.inputs
    if inputs.kind != "tokens" or inputs.size < len(group.letters):
        raise CompnetsError(
            f"{group.name} has {len(group.letters)} letters, but the subject takes "
            f"{inputs.size} {inputs.kind}"
        )
    longest = survey.lengths[-1]
    if (shape := survey.output_shape(longest)) != (longest, len(group)):
        raise CompnetsError(
            f"the output has the wrong shape: length {longest} needs logits "
            f"{[2, longest, len(group)]}, not {[2, *shape]}"
        )
    bench.load(Setting())

    def predict(words: Ints) -> Ints:
        batch = max(1, min(survey.largest_batch, 2**22 // (words.shape[1] * len(group))))
        labels = []
        for rows in torch.from_numpy(words.astype(np.int64)).split(batch):
            logits = bench.forward(bench.prepare(rows))[:, -1]
            if (bad := logits.isnan().any(-1)).any():
                raise _NotFinite(f"the output is NaN on {show_input(rows[bad.cpu()][:1])}")
            labels.append(logits.argmax(-1).cpu().numpy())
        return np.concatenate(labels)

    return predict
