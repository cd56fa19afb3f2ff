"""Which laws to check: those that are named, those that a subject declares, or those that apply to it."""

import inspect
import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from compnets._support.errors import CompnetsError, unknown
from compnets._support.references import resolve
from compnets.algebra import Group
from compnets.engine.law import Law
from compnets.laws.catalogue import LAWS
from compnets.laws.shipping.equivalent import in_parallel
from compnets.laws.structure.tracking import TrackingLaw
from compnets.subjects.modules import parameters_of
from compnets.subjects.subject import Subject

Laws = Iterable[Law | str] | Law | str

# What may stand before the arguments in NAME=VALUE,OPTION=VALUE.
_WRITTEN: dict[str, Callable[..., Law]] = {**LAWS, "parallel": in_parallel}


def named_laws(subject: Subject, laws: Laws | None) -> list[Law] | None:
    """Those that are named, or else those that the subject declares. None leaves it to the defaults."""
    if not isinstance(subject, Subject):
        raise CompnetsError(f"expected compnets.Subject(model, example=...), not {type(subject).__name__}")
    chosen = laws_named(subject, [as_law(law) for law in _listed(subject.laws)] if laws is None else laws)
    return None if laws is None and not chosen else chosen


def laws_named(subject: Subject, laws: Laws) -> list[Law]:
    declared = [as_law(law) for law in _listed(subject.laws)]
    chosen = [each for law in _listed(laws) for each in _as_declared(law, declared)]
    known = [*LAWS, *(law.name for law in (*declared, *chosen) if law.name not in LAWS)]
    if strangers := [name for name in subject.expected_failures if name not in known]:
        raise unknown("law among the expected failures:", strangers[0], known)
    return chosen


def as_law(law: object, group: Group | None = None) -> Law:
    found = law
    if isinstance(law, str):
        if _has_arguments(law):
            return _with_arguments(law)
        if ":" not in law and law not in LAWS:
            raise unknown("law", law, LAWS)
        found = LAWS.get(law) or resolve(law)
    if isinstance(found, type) and issubclass(found, TrackingLaw):
        if group is None:
            raise CompnetsError(f'{found.name} needs a group: give --group, or use {found.__name__}("S3xS3")')
        return found(group)
    if isinstance(found, type) and issubclass(found, Law):
        if any(p.default is p.empty for p in _parameters(found).values()):
            raise CompnetsError(
                f"{found.name} needs arguments: give one as {found.name}=VALUE, declare "
                f"{found.__name__}(...) in the subject's laws, or name one as --law file.py:name"
            )
        return found()
    if not isinstance(found, Law):
        raise CompnetsError(f"{law!r} is not a law. State one with the decorator @compnets.law(...)")
    return found


def _parameters(kind: Callable[..., Law]) -> dict[str, inspect.Parameter]:
    if isinstance(kind, type):
        return dict(list(parameters_of(kind.__init__).items())[1:])  # type: ignore[misc]
    return parameters_of(kind)


def _has_arguments(text: str) -> bool:
    name, *arguments = re.split("[=,]", text)
    return name in _WRITTEN and any(arguments)


def _with_arguments(text: str) -> Law:
    """`local=3,axis=width` is `Local(3, axis="width")`."""
    head, *options = re.split(r",\s*(?=\w+=)", text)
    name, _, first = head.partition("=")
    if name not in _WRITTEN:
        raise CompnetsError(f"{text!r} should be NAME, NAME=VALUE or NAME=VALUE,OPTION=VALUE")
    kind = _WRITTEN[name]
    keywords = {key: _value(value) for key, _, value in (option.partition("=") for option in options)}
    if strangers := [key for key in keywords if key not in _parameters(kind)]:
        raise unknown(f"option of {name}:", strangers[0], _parameters(kind))
    try:
        return kind(_value(first), **keywords) if first else kind(**keywords)
    except TypeError as error:
        raise CompnetsError(
            f"this law cannot be made from {text!r} alone; declare it in a Subject"
        ) from error


def _value(text: str) -> Any:
    """A number, `true` or `false`, or else the text itself."""
    try:
        return json.loads(text)
    except ValueError:
        return text


def _as_declared(law: Law | str, declared: list[Law]) -> list[Law]:
    """A law asked for by name keeps the options with which the subject declares it."""
    if own := [each for each in declared if each.name == law]:
        return own
    if isinstance(law, str) and ":" not in law and law not in LAWS and not _has_arguments(law):
        raise unknown("law", law, dict.fromkeys([*LAWS, *(each.name for each in declared)]))
    return [as_law(law)]


def _listed(laws: Laws) -> list[Law | str]:
    return list(laws) if isinstance(laws, Iterable) and not isinstance(laws, str) else [laws]
