"""One model and one seed: train it, then try to break it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from compnets._support.errors import CompnetsError
from compnets._support.randomness import derive, seeded
from compnets._support.references import method
from compnets.algebra.automata import require_agreement
from compnets.algebra.factors import Ints
from compnets.algebra.groups import Group
from compnets.algebra.scan import GroupScan
from compnets.algebra.word_search import run_automaton, search_automaton, search_black_box, wrong_product
from compnets.protocols.papers.tracking.budgets import Budget
from compnets.protocols.papers.tracking.diagnostics import diagnose
from compnets.protocols.papers.tracking.reading import Reader
from compnets.protocols.runner.experiment import Cell
from compnets.protocols.training.loop import train
from compnets.protocols.training.supervised import cross_entropy
from compnets.tasks.audit import overlap
from compnets.tasks.specificity import specificity
from compnets.tasks.split import Split

Factory = Callable[[int, int], nn.Module]
Labelled = list[tuple[Ints, Ints]]  # words and labels, in groups of one length

VALIDATION_WORDS = 200
WITH_EDGES = ("local", "combined")  # the kinds of supervision that label the edges of the Cayley graph
_RATE = 3e-3
_FORWARD_WORDS = 8  # on which an automaton's forward is compared with its table, at each horizon
_LONGEST_FORWARD, _FORWARD_STATES = 2**14, 2**20  # its scan holds every state's image at every position
_SEARCH_LENGTH = 260  # just past 256, where a counter in a byte would wrap
_SEARCH_WORDS = 4096
_EDGES_AT_ONCE = 4096  # of the Cayley graph, under local supervision
_NEAR_TIES = 0.05  # the share of labels that may round apart between two forms of one model


@dataclass(frozen=True)
class Arm:
    factory: Factory
    split: Split
    budget: Budget
    supervision: str
    horizons: Sequence[int]
    test_words: int
    diagnostics: Sequence[int]
    from_file: tuple[Labelled, Labelled] | None  # for training and for validation

    @property
    def forward_limit(self) -> int:
        """The longest words on which an automaton's own forward is run."""
        return min(_LONGEST_FORWARD, max(_FORWARD_STATES // len(self.split.group) // 2 * 2, _SEARCH_LENGTH))

    def __call__(self, cell: Cell) -> dict[str, Any]:
        group = self.split.group

        def rng(*purpose: object) -> np.random.Generator:
            return np.random.default_rng(derive(cell.seed, *purpose))

        training, validation = self.from_file or (self._draw(self.budget.words, rng("train")), None)
        if validation is None:
            fresh = self.split.training_words(VALIDATION_WORDS, self.budget.length, rng("validation"))
            validation = [(fresh, group.prefix_products(fresh))]
        model = build(self.factory, group, cell.seed).to(cell.device)
        self._train(cell, model, training)
        cell.save_weights(model)

        reader = Reader(model, group, cell.device)
        right = np.concatenate([reader.predict(words) == labels[:, -1] for words, labels in validation])
        lengths = range(1, min(max(self.horizons), _SEARCH_LENGTH) + 1)
        if reader.transitions is None:
            search = search_black_box(
                self.split.vocab, wrong_product(group, reader.predict), lengths, rng("search"), _SEARCH_WORDS
            )
        else:
            table = reader.transitions
            require_agreement(group, table, reader.predict, lengths)
            self._require_forward_at_horizons(reader, rng("forward"))
            search = search_automaton(
                group, table, wrong_product(group, lambda w: run_automaton(table, group.identity, w))
            )
        if reader.method == "stream":
            self._require_stream_is_forward(reader, validation[-1][0])
        counterexample = search.word and {
            "word": list(search.word),
            "expected": int(group._product([search.word])[0]),
            "answered": int(reader.predict(np.array([search.word]))[0]),
        }
        return {
            "validation": [int(right.sum()), len(right)],
            "horizons": [self._test(reader, horizon, rng("test", horizon)) for horizon in self.horizons],
            "evaluated_by": reader.method,
            "certified": search.certified,
            "search": search.describe(),
            "counterexample": counterexample,
            "transitions": reader.transitions,
            "audit": self._audit(training, rng("audit")),
            "specificity": specificity(self.split, rng("specificity")),
            "diagnostics": diagnose(
                model, self.split, cell.device, self.diagnostics, derive(cell.seed, "diagnostics")
            )
            if self.diagnostics
            else [],
        }

    def _draw(self, count: int, rng: np.random.Generator) -> Labelled:
        words = self.split.training_words(count, self.budget.length, rng)
        labels = self.split.group.prefix_products(words)
        if self.supervision == "final":  # words of every length, each padded with more of a training word
            ends = rng.integers(self.budget.length, size=(count, 1))
            labels[np.arange(self.budget.length) != ends] = -100
        return [(words, labels)]

    def _train(self, cell: Cell, model: Any, data: Labelled) -> None:
        if not any(parameter.requires_grad for parameter in model.parameters()):
            return
        steps, group = self.budget.steps, self.split.group
        tensors = [
            (torch.from_numpy(words.astype(np.int64)), torch.from_numpy(labels)) for words, labels in data
        ]
        shares = torch.tensor([float(len(words)) for words, _ in tensors])
        relators = _relators(group) if self.supervision == "combined" else []

        def labelled_words(step: int) -> tuple[Tensor, ...]:
            words, labels = tensors[int(torch.multinomial(shares, 1))]
            if self.budget.name != "paper":
                rows = torch.randperm(len(words))[: self.budget.batch]
                return words[rows], labels[rows]
            epoch, place = divmod(step, math.ceil(len(words) / self.budget.batch))  # it counts whole epochs
            with seeded(derive(cell.seed, "epoch", epoch)):
                rows = torch.randperm(len(words)).split(self.budget.batch)[place]
            return words[rows], labels[rows]

        def batch(step: int) -> dict[str, list[tuple[Tensor, ...]]]:
            words = [] if self.supervision == "local" else [labelled_words(step), *relators]
            return {"words": words, "edges": [_edges(group)] if self.supervision in WITH_EDGES else []}

        def loss(model: Any, data: dict[str, list[tuple[Tensor, ...]]]) -> Tensor:
            own = method(model, "training_loss")
            terms = [own(x, y) if own else cross_entropy(model(x), y) for x, y in data["words"]]
            terms += [model.local_action_loss(*edges) for edges in data["edges"]]
            return torch.stack(terms).sum()

        own_optimizer = method(model, "make_optimizer")
        optimizer = model.make_optimizer() if own_optimizer else torch.optim.AdamW(model.parameters(), _RATE)
        train(
            cell,
            model,
            batch,
            loss,
            steps=steps,
            optimizer=optimizer,
            schedule=lambda step: min(1.0, 2 - 2 * step / steps),
            clip=None if own_optimizer else 1.0,
        )
        if finish := method(model, "finish_training"):
            finish()

    def _test(self, reader: Reader, horizon: int, rng: np.random.Generator) -> dict[str, int]:
        group = self.split.group
        scan, truth = GroupScan(group), np.full(self.test_words, group.identity)

        def chunks() -> Iterator[Ints]:
            nonlocal truth
            for chunk in self.split.test_words(self.test_words, horizon, rng):
                truth = scan.advance(truth, chunk)
                yield chunk

        answers = reader.follow(chunks())
        return {
            "horizon": horizon,
            "correct": int((answers == truth).sum()),
            "total": self.test_words,
            # All that letter counts tell is the class of the product once letters commute.
            "letter_counts": int((group._abelian_classes[truth] == truth).sum()),
        }

    def _require_forward_at_horizons(self, reader: Reader, rng: np.random.Generator) -> None:
        """The horizons are scored on the automaton, so the forward must match it on a few long words."""
        for length in sorted({min(n, self.forward_limit - n % 2) for n in self.horizons}):
            words = rng.integers(self.split.vocab, size=(_FORWARD_WORDS, length))
            if (reader.predict(words) != reader.follow(iter([words]))).any():
                raise CompnetsError(
                    f"the model's forward and its transitions() disagree on a word of {length:,} tokens"
                )

    def _require_stream_is_forward(self, reader: Reader, words: Ints) -> None:
        pieces = (piece for piece in np.array_split(words, 3, axis=1) if piece.size)
        if np.mean(reader.follow(pieces) != reader.predict(words)) > _NEAR_TIES:
            raise CompnetsError(
                "the model's stream and its forward give different labels; the law `streaming` shows where"
            )

    def _audit(self, training: Labelled, rng: np.random.Generator) -> dict[str, int]:
        """Test words here are as long as the training words: between lengths, overlap is trivially zero."""
        patterns, length = self.split.patterns, max(words.shape[1] for words, _ in training)
        length = next(n for n in range(length, length + 257) if self.split.count(n, training=False))
        tests = np.concatenate(list(self.split.test_words(self.test_words, length, rng)), axis=1)
        shared = overlap(
            self.split.group, tests.tolist(), (word for words, _ in training for word in words.tolist())
        )
        return {
            "training words": sum(len(words) for words, _ in training),
            "training words with a held-out pattern": sum(
                int(np.any([p.occurs_in(words) for p in patterns], axis=0).sum()) for words, _ in training
            ),
            "test words at the training length": len(tests),
            "test words without every pattern": int(
                (~np.all([p.occurs_in(tests) for p in patterns], axis=0)).sum()
            ),
            "test words that are training words": shared["verbatim"],
            "test words that reduce to a reduced training word": shared["reduced"],
            "test words that are renamed training words": shared["template"],
        }


def _edges(group: Group) -> tuple[Tensor, ...]:
    """Edges of the Cayley graph: a state, a token, and the state that follows."""
    chosen = torch.randperm(group._edges.size)[:_EDGES_AT_ONCE]
    states, tokens = torch.unravel_index(chosen, group._edges.shape)
    return states, tokens, torch.from_numpy(group._edges).long()[states, tokens]


def letter_cycles(group: Group) -> list[Ints]:
    """For each token, the shortest word of that token alone whose product is the identity."""
    cycles = []
    for token, element in enumerate(group.letters):
        order = 1
        while element != group.identity:
            element, order = int(group._edges[element, token]), order + 1
        cycles.append(np.full(order, token))
    return cycles


def _relators(group: Group) -> list[tuple[Tensor, ...]]:
    """Presentation supervision, as one batch: each letter's cycle, with the identity as its only label."""
    cycles = letter_cycles(group)
    words = torch.arange(len(cycles))[:, None].repeat(1, max(map(len, cycles)))
    labels = torch.full_like(words, -100)
    labels[range(len(cycles)), [len(cycle) - 1 for cycle in cycles]] = group.identity
    return [(words, labels)]


def build(factory: Factory, group: Group, seed: int) -> nn.Module:
    with seeded(derive(seed, "weights")):
        model = factory(len(group.letters), len(group))
    if not isinstance(model, nn.Module):
        raise CompnetsError(f"the factory returned {type(model).__name__}, not a torch.nn.Module")
    if method(model, "transitions") and type(getattr(model, "start", None)) is int:
        vars(model)["start"] = group.identity
    return model
