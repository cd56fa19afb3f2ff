"""A law is a list of clauses. The engine proves, searches, shrinks, locates and replays each of them.

A law's file needs this module alone: it subclasses `Law`, and returns clauses of the kinds that are listed
here. `laws/reads/local.py` is a short one.
"""

import inspect
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, Self

from compnets._support.errors import CompnetsError
from compnets._support.references import anchored, caller_globals, reference_to
from compnets.engine.existence import Trials, existence
from compnets.engine.judge.cases import Case, Model, Trial, variant
from compnets.engine.judge.clause import (
    STRENGTHS,
    Clause,
    Equation,
    Existence,
    Pattern,
    Predicate,
    Remarks,
    Scope,
    SecondModel,
    Tolerance,
)
from compnets.engine.judge.judgement import Judgement
from compnets.engine.probe.profile import Profile
from compnets.engine.results.verdict import Verdict
from compnets.engine.sandbox.sandbox import MODES, Inapplicable, Mode
from compnets.subjects.leaves import Tensors
from compnets.subjects.roles import Hints

__all__ = [
    "MODES",
    "STRENGTHS",
    "Case",
    "Clause",
    "Equation",
    "Existence",
    "Hints",
    "Inapplicable",
    "Judgement",
    "Law",
    "Mode",
    "Model",
    "Modes",
    "Pattern",
    "Predicate",
    "Profile",
    "Remarks",
    "Scope",
    "SecondModel",
    "Tensors",
    "Tolerance",
    "Trial",
    "Trials",
    "Verdict",
    "checked_modes",
    "checked_name",
    "existence",
    "variant",
]

Modes = Iterable[Mode] | Mode | None


class Law(ABC):
    """What must hold of a model. State one of your own with `compnets.law`, not by subclassing.

    Every law takes `modes`, which is `["eval"]`, `["train"]` or both.

    >>> import compnets
    >>> isinstance(compnets.Causal(), compnets.Law), compnets.Causal().name
    (True, 'causal')
    """

    name: str
    _usual_modes: tuple[Mode, ...] = MODES
    _parts: tuple[str, ...] = ()  # clauses that a result lists even if this model does not get them
    _judges_every_part = False  # even after one has failed
    _provable = False  # its clauses are patterns, so it can be checked without weights
    _tries_optional_mask = False  # it is checked with the forward's optional mask too
    _needs_the_sense = False  # it is about the mask, so it needs one, and must know which way it is true
    _simulates_device = False  # so the model is not moved to a real one
    _runs_compiled = False  # every other law runs a compiled model eagerly
    _sets_the_kernel = False  # of flex_attention; every other law is judged under each

    _given: tuple[tuple[Any, ...], dict[str, Any]]
    _namespace: Mapping[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """A saved counterexample must make its law again, so the arguments are kept."""
        law = super().__new__(cls)
        law._given, law._namespace = (args, kwargs), caller_globals()
        return law

    def __init__(self, *, modes: Modes = None) -> None:
        self._chosen_modes = None if modes is None else checked_modes(modes)

    @property
    def _modes(self) -> tuple[Mode, ...]:
        return self._chosen_modes or self._usual_modes

    @abstractmethod
    def _clauses(self, profile: Profile) -> list[Clause]:
        """What must hold of this model. The first to fail decides."""

    def _hints(self) -> Hints:
        return Hints()

    def _variant(self, profile: Profile) -> str:
        """What a reader must know beside the law's name, on the verdict's first line."""
        return ""

    def _options(self) -> dict[str, Any] | None:
        """The arguments that make this law again, or None if JSON cannot hold them."""
        args, kwargs = self._given
        options = inspect.signature(self.__init__).bind(*args, **kwargs).arguments  # type: ignore[misc]
        try:
            json.dumps(options)
        except (TypeError, ValueError):
            return None
        return {key: anchored(value) if _names_a_file(value) else value for key, value in options.items()}

    @classmethod
    def _from_options(cls, options: dict[str, Any]) -> "Law":
        return cls(**options)

    def _reference(self) -> str | None:
        """The name by which another process finds this law: its kind's, or else its own global name."""
        if self._options() is None:
            return reference_to(self, self._namespace)
        return type(self).name


def _names_a_file(value: object) -> bool:
    return isinstance(value, str) and ".py:" in value


def checked_modes(modes: Iterable[Mode] | Mode) -> tuple[Mode, ...]:
    """On the command line, both are written `eval+train`."""
    wanted = set(modes.split("+")) if isinstance(modes, str) else set(modes)
    if not wanted or not wanted <= set(MODES):
        raise CompnetsError(f"modes must be among {MODES}, not {modes!r}")
    return tuple(mode for mode in MODES if mode in wanted)


def checked_name(what: str, name: object) -> str:
    if not isinstance(name, str) or not name:
        raise CompnetsError(f"{what} must be a name, not {name!r}")
    return name
