"""Planning a held-out pair run, and refusing a bad one before any training."""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from compnets._support.errors import CompnetsError, describe, require_count, unknown
from compnets.algebra.groups import Group, as_group
from compnets.engine.sandbox.index_guard import IndexGuard
from compnets.protocols.papers.tracking.arm import (
    VALIDATION_WORDS,
    WITH_EDGES,
    Arm,
    Factory,
    Labelled,
    build,
    letter_cycles,
)
from compnets.protocols.papers.tracking.budgets import budget_for
from compnets.protocols.papers.tracking.reading import Reader
from compnets.protocols.papers.tracking.summary import summarise
from compnets.protocols.runner.batches import checksum
from compnets.protocols.runner.experiment import CPU, REHEARSAL_DEVICE, Experiment
from compnets.protocols.runner.sources import source_digests
from compnets.protocols.training.supervised import blaming
from compnets.tasks.audit import audit_labels
from compnets.tasks.split import Split, make_split
from compnets.tasks.word_files import read_words

LONGEST_HORIZON = 2**28
_LONGEST_FORWARD = 2**17  # without `stream`, a whole word and its logits are in memory at once
_LONGEST_TRIED = 4097  # before training
_AUTOMATON_HORIZONS = (4096, 65_536, 1_048_576)
_BLACK_BOX_HORIZONS = (64, 1024)
_REGIMES = ("prefix", "final", "local", "combined")


@dataclass(frozen=True)
class HeldOutPair:
    """Tests the claim that each model tracks the group exactly, through patterns held out of its training.

    `models` maps names to factories that are called as `factory(vocab, classes)`.
    docs/state-tracking.md describes every option.

    >>> from compnets.models import TRACKERS
    >>> study = HeldOutPair({"gru": TRACKERS["gru"]}, "S3xS3", forbid=[(0, 2), (2, 0)], horizons=[4096])
    >>> study.seeds  # `falsify(study, folder)` trains and tests each
    5
    """

    models: Mapping[str, Factory]
    group: Group | str = "S3xS3"
    _: KW_ONLY
    forbid: Sequence[str | Sequence[int]] = ()
    horizons: Sequence[int] = ()
    odd_horizons: bool = True
    seeds: int = 5
    first_seed: int = 0
    test_words: int = 50
    supervision: Literal["prefix", "final", "local", "combined"] = "prefix"
    budget: str | None = None
    train_words: int | None = None
    train_length: int | None = None
    steps: int | None = None
    train_file: str | os.PathLike[str] | None = None
    diagnostics: Sequence[int] = ()

    def __post_init__(self) -> None:
        if not (
            isinstance(self.models, Mapping) and self.models and all(map(callable, self.models.values()))
        ):
            raise CompnetsError('models must map names to factories, as in {"mine": MyTracker}')
        if self.supervision not in _REGIMES:
            raise unknown("supervision", self.supervision, _REGIMES)
        for horizon in self.horizons:
            require_count("a horizon", horizon, 1, LONGEST_HORIZON)
        for length in self.diagnostics:
            require_count("a diagnostic length", length, 2, _LONGEST_FORWARD)
        require_count("test_words", self.test_words, 1, 10_000)
        for name, most in (("train_words", 10**6), ("train_length", 4096), ("steps", 10**9)):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name), 1, most)
        if self.train_file and (self.train_words or self.train_length or self.supervision in WITH_EDGES):
            raise CompnetsError(
                "a training file sets the number and length of the words, and has no local labels"
            )

    def _experiment(self) -> Experiment:
        split = make_split(as_group(self.group), self.forbid)
        for length in (*self.horizons, *self.diagnostics):
            split.require_test_length(length)
        if self.supervision == "combined":
            _require_no_pattern_in_cycles(split)
        data, dropped = (
            _read_training_file(Path(self.train_file), split, self.supervision)
            if self.train_file
            else (None, 0)
        )
        arms, models = {}, []
        for name, factory in self.models.items():
            with blaming(f"calling {name}({split.vocab}, {len(split.group)})"):
                models.append(build(factory, split.group, self.first_seed))
            arms[name] = self._arm(name, factory, models[-1], split, data)
        config = {
            **split.group._description(),
            "held_out": [str(pattern) for pattern in split.patterns],
            "supervision": next(iter(arms.values())).supervision,
            "budgets": {name: vars(arm.budget) for name, arm in arms.items()},
            "horizons": {name: arm.horizons for name, arm in arms.items()},
            "test_words": self.test_words,
            "diagnostics": list(self.diagnostics),
            "train_file": data
            and checksum([torch.from_numpy(array) for part in data for each in part for array in each]),
            "parameters": {
                n: sum(p.numel() for p in m.parameters()) for n, m in zip(arms, models, strict=True)
            },
            "source": source_digests({type(part) for model in models for part in model.modules()}),
        }
        return Experiment(
            "held-out-pair",
            arms,
            partial(summarise, arms, dropped),
            seeds=self.seeds,
            first_seed=self.first_seed,
            config=config,
        )

    def _arm(
        self, name: str, factory: Factory, model: Any, split: Split, data: tuple[Labelled, Labelled] | None
    ) -> Arm:
        supervision = (
            "final" if data and any((labels < 0).any() for _, labels in data[0]) else self.supervision
        )
        if supervision in WITH_EDGES and not hasattr(model, "local_action_loss"):
            raise CompnetsError(
                f"{name} cannot take local supervision: it has no local_action_loss(states, tokens, labels)"
            )
        budget = budget_for(self.budget or getattr(model, "default_budget", "standard"), split, supervision)
        sizes = {"words": self.train_words, "length": self.train_length, "steps": self.steps}
        if data:
            sizes |= {"words": sum(len(words) for words, _ in data[0]), "length": data[0][-1][0].shape[1]}
        if given := {key: value for key, value in sizes.items() if value}:
            budget = replace(budget, name="custom", **given)
        with blaming(name):
            device = REHEARSAL_DEVICE.get()
            reader = Reader(model.to(device), split.group, device)
            words = split.training_words(3, budget.length, np.random.default_rng(0))
            reader.predict(words)
            reader.follow(iter([words]))
        horizons = set(
            self.horizons or (_AUTOMATON_HORIZONS if reader.method == "automaton" else _BLACK_BOX_HORIZONS)
        )
        longest = max(horizons)
        if reader.method == "forward" and longest > _LONGEST_FORWARD:
            raise CompnetsError(
                f"past {_LONGEST_FORWARD:,} tokens, {name} needs a method "
                "stream(tokens, state) that returns (logits, state)"
            )
        if refusal := _refusal(reader, longest):
            raise CompnetsError(
                f"{name} cannot take the horizon {longest:,} ({refusal}); give shorter --horizons"
            )
        if self.odd_horizons:  # a model can be right at even lengths alone, by counting positions
            even = [n for n in horizons if n % 2 == 0 and n - 1 not in horizons]
            horizons |= {n - 1 if n == longest and _refusal(reader, n + 1) else n + 1 for n in even}
        return Arm(
            factory,
            split,
            budget,
            supervision,
            sorted(horizons),
            self.test_words,
            list(self.diagnostics),
            data,
        )


def _require_no_pattern_in_cycles(split: Split) -> None:
    for cycle in letter_cycles(split.group):
        for pattern in split.patterns:
            if pattern.occurs_in(cycle[None]).any():
                raise CompnetsError(
                    f"combined supervision trains on the word {cycle.tolist()}, which holds the held-out "
                    f"pattern ({pattern}); hold out another"
                )


def _refusal(reader: Reader, length: int) -> str | None:
    """Why the model cannot take a word of this length, as when its table of positions is shorter."""
    try:
        with nullcontext() if REHEARSAL_DEVICE.get() == CPU else IndexGuard():  # which slows each operator
            reader.follow(iter([np.zeros((1, min(length, _LONGEST_TRIED)), np.uint8)]))
    except Exception as error:
        return describe(error)
    return None


def _read_training_file(path: Path, split: Split, supervision: str) -> tuple[tuple[Labelled, Labelled], int]:
    """The file's rows for training and for validation, and how many were dropped for a held-out pattern."""
    groups = read_words(path, split.group)
    audit = audit_labels(split.group, groups)
    if audit["wrong_labels"]:
        raise CompnetsError(
            f"{path}, line {audit['wrong_rows'][0]['line']}: a label is wrong; "
            "`compnets audit` names them all"
        )
    training, validation, kept = [], [], 0
    for rows in groups:
        clean = ~np.any([pattern.occurs_in(rows.words) for pattern in split.patterns], axis=0)
        kept += int(clean.sum())
        # Distinct words, shuffled, so that no validation word is also trained on.
        order = np.random.default_rng(0).permutation(
            np.unique(rows.words[clean], axis=0, return_index=True)[1]
        )
        words, labels = rows.words[clean][order], rows.labels[clean][order]
        if supervision == "final":
            labels[:, :-1] = -100
        held = min(len(words) // 10, VALIDATION_WORDS)
        training += [(words[held:], labels[held:])] if len(words) else []
        validation += [(words[:held], labels[:held])] if held else []
    if not validation:
        raise CompnetsError(
            f"only {kept} rows of {path} avoid {split}; training needs ten distinct words of one length"
        )
    return (training, validation), audit["rows"] - kept
