"""Checking one target as its settings say. `compnets check` and the pytest plugin both run this."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from compnets._support.errors import USER_FAULTS, CompnetsError, describe, require_count
from compnets.algebra import Group
from compnets.engine.law import Law
from compnets.engine.results.result import Result
from compnets.engine.sandbox.options import DEFAULT_TIMEOUT, checked_options
from compnets.laws import Passthrough
from compnets.laws.catalogue import LAWS
from compnets.laws.check import Planned, results
from compnets.laws.choice import as_law, named_laws
from compnets.laws.defaults import BASIC_LAWS
from compnets.laws.structure.tracking import TrackingLaw
from compnets.subjects.inputs import LENGTH_LIMIT, Inputs, features, tokens
from compnets.subjects.subject import Subject
from compnets.targets.resolver import load, with_longest, with_weights
from compnets.targets.weightless import without_weights
from compnets.testing.settings import Settings, pair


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
        self.options = checked_options(
            settings.seed, settings.effort, timeout, device, settings.require_proof
        )
        if settings.max_len is not None:
            require_count("--max-len", settings.max_len, 1, LENGTH_LIMIT)
        self._inputs = _inputs(settings, group)

    def results(self, done: int = 0) -> Iterator[Planned | Result]:
        """Load the target and check it, in this process. So many laws are `done` already."""
        try:
            subject = self.subject()
            laws = self.laws_of(subject)
        except USER_FAULTS as error:
            yield from (self.error(name, error) for name in self.names[done:])
            return
        for event in results(subject, laws, self.options, done):
            if isinstance(event, Planned):
                for name in self.settings.expected_failures:
                    if name not in event.names:
                        unmet = CompnetsError(
                            f"{name} is expected to fail, but is not checked; add --law {name}"
                        )
                        yield from (self.error(each, unmet) for each in event.names)
                        return
            yield event

    @property
    def names(self) -> list[str]:
        """Under which a target that does not load is reported."""
        return [name_of(law) for law in self.laws or BASIC_LAWS]

    def laws_of(self, subject: Subject) -> list[Law] | None:
        return named_laws(subject, self.laws or None)

    def error(self, law: str, error: BaseException) -> Result:
        return Result(self.settings.target, law, "error", describe(error), seed=self.options.seed)

    def _law(self, name: str, group: Group | None) -> Law | str:
        """A name stays a name, so that each subject can supply the law or the options that it declares."""
        if name == "passthrough" and self.settings.branches:
            branches: dict[str, Any] = dict(pair(text, "zero") for text in self.settings.branches)
            return Passthrough(branches)
        tracks = group and name in LAWS and issubclass(LAWS[name], TrackingLaw)
        return as_law(name, group) if ":" in name or "=" in name or tracks else name

    def subject(self) -> Subject:
        settings = self.settings
        if settings.no_weights:
            subject = without_weights(settings.target, settings.max_len)
        else:
            subject = load(settings.target, self._inputs, model=settings.model, timeout=self.options.timeout)
        if settings.weights:
            subject = with_weights(subject, settings.weights)
        if settings.max_len:
            subject = with_longest(subject, settings.max_len)
        return replace(
            subject,
            channels=list(settings.channels) or subject.channels,
            axes={**(subject.axes or {}), **settings.axes} or None,
            roles={**subject.roles, **settings.roles},
            ranges={**subject.ranges, **settings.ranges},
            slots={**subject.slots, **settings.slots},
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


def results_of(settings: Settings, done: int) -> Iterator[Planned | Result]:
    """For a worker, which may be a new interpreter that has only the settings."""
    return Gate(settings).results(done)
