"""Checking one target as its settings say. `compnets check` and the pytest plugin both run this."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from compnets._support.errors import USER_FAULTS, CompnetsError, describe, require_count
from compnets.algebra import Group
from compnets.engine.law import Law
from compnets.engine.results.result import Result
from compnets.engine.sandbox.options import DEFAULT_TIMEOUT, Options, checked_options
from compnets.laws import Passthrough
from compnets.laws.catalogue import LAWS
from compnets.laws.check import check_one
from compnets.laws.choice import as_law, laws_for
from compnets.laws.defaults import BASIC_LAWS, default_laws
from compnets.laws.structure.tracking import TrackingLaw
from compnets.subjects.inputs import LENGTH_LIMIT, Inputs, features, tokens
from compnets.subjects.subject import Subject
from compnets.targets.resolver import load, with_longest, with_weights
from compnets.targets.weightless import without_weights
from compnets.testing.settings import Settings, pair


@dataclass(frozen=True)
class Loaded:
    """A target's subject and the laws to check. One that could not be loaded has the reason instead."""

    target: str
    options: Options
    laws: Sequence[Law | str]
    subject: Subject | None = None
    failure: str = ""
    skipped: dict[str, str] = field(default_factory=dict)  # laws that do not apply, with the reason

    def check(self, only: str | None = None) -> Iterator[Result]:
        """Every law, or those of one name."""
        for law in self.laws:
            if only not in (None, name_of(law)):
                continue
            try:
                if self.subject is None:
                    raise CompnetsError(self.failure)
                for each in laws_for(self.subject, [law]):
                    yield check_one(self.subject, each, self.options)
            except CompnetsError as error:
                yield Result(self.target, name_of(law), "error", describe(error), seed=self.options.seed)


class Gate:
    """Bad settings raise at once, before any model is loaded. What a model raises becomes a result."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        group = Group(settings.group, settings.alphabet or "generators") if settings.group else None
        self.laws = [self._law(name, group) for name in settings.named_laws]
        if settings.no_weights and (settings.weights or settings.gpu):
            raise CompnetsError("--no-weights runs no kernels, so it goes with neither --weights nor --gpu")
        timeout = DEFAULT_TIMEOUT if settings.timeout is None else settings.timeout
        device = "cuda" if settings.gpu else None
        self._options = checked_options(
            settings.seed, settings.effort, timeout, device, settings.require_proof
        )
        if settings.max_len is not None:
            require_count("--max-len", settings.max_len, 1, LENGTH_LIMIT)
        self._inputs = _inputs(settings, group)

    def load(self) -> Loaded:
        target, skipped = self.settings.target, {}
        try:
            subject = self._subject()
            laws: Sequence[Law | str] = self.laws or (subject.laws and laws_for(subject, None))
            if not laws:
                defaults = default_laws(subject, self._options)
                laws, skipped = defaults.names, defaults.skipped
            for name in self.settings.expected_failures:
                if name not in map(name_of, laws):
                    raise CompnetsError(f"{name} is expected to fail, but is not checked; add --law {name}")
        except USER_FAULTS as error:
            return Loaded(target, self._options, self.laws or BASIC_LAWS, failure=describe(error))
        return Loaded(target, self._options, laws, subject, skipped=skipped)

    def _law(self, name: str, group: Group | None) -> Law | str:
        """A name stays a name, so that each subject can supply the law or the options that it declares."""
        if name == "passthrough" and self.settings.branches:
            branches: dict[str, Any] = dict(pair(text, "zero") for text in self.settings.branches)
            return Passthrough(branches)
        tracks = group and name in LAWS and issubclass(LAWS[name], TrackingLaw)
        return as_law(name, group) if ":" in name or "=" in name or tracks else name

    def _subject(self) -> Subject:
        settings = self.settings
        if settings.no_weights:
            subject = without_weights(settings.target, settings.max_len)
        else:
            subject = load(settings.target, self._inputs)
        if settings.weights:
            subject = with_weights(subject, settings.weights)
        if settings.max_len:
            subject = with_longest(subject, settings.max_len)
        return replace(
            subject,
            channels=list(settings.channels) or subject.channels,
            pad=subject.pad if settings.pad is None else settings.pad,
            expected_failures={**subject.expected_failures, **settings.expected_failures},
        )


def name_of(law: Law | str) -> str:
    return law if isinstance(law, str) else law.name


def _inputs(settings: Settings, group: Group | None) -> Inputs | None:
    """What a bare module takes."""
    if settings.features is not None:
        return features(settings.features)
    if settings.tokens is not None:
        return tokens(settings.tokens)
    return tokens(max(len(group.letters), 2)) if group else None
