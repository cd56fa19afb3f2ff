"""Which laws to check: those that are named, those that a subject declares, or those that apply to it."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import suppress

import compnets.laws
from compnets._support.errors import USER_FAULTS, CompnetsError, unknown
from compnets._support.references import method, resolve
from compnets.algebra import Group
from compnets.engine.bench import open_bench
from compnets.engine.law import Law
from compnets.engine.masks import masked_call
from compnets.engine.survey import Survey, survey
from compnets.laws.tracking import TrackingLaw
from compnets.subjects.subject import Subject

LAWS: dict[str, type[Law]] = {
    kind.name: kind
    for kind in (getattr(compnets.laws, name) for name in compnets.laws.__all__)
    if issubclass(kind, Law)
}
BASIC_LAWS = ("causal", "batch-independent", "live")  # under which a model that does not run is reported

Laws = Iterable[Law | str] | Law | str


def laws_for(subject: Subject, laws: Laws | None) -> list[Law]:
    if not isinstance(subject, Subject):
        raise CompnetsError(f"expected compnets.Subject(model, inputs=...), not {type(subject).__name__}")
    declared = [as_law(law) for law in _listed(subject.laws)]
    # A law asked for by name keeps the options, such as a group action, with which the subject declares it.
    by_name = {law.name: [each for each in declared if each.name == law.name] for law in declared}
    for law in () if laws is None else (laws := _listed(laws)):
        if isinstance(law, str) and ":" not in law and law not in LAWS | by_name:
            raise unknown("law", law, LAWS | by_name)
    if laws is None:
        chosen = declared or [as_law(name) for name in _applicable(subject)]
    else:
        chosen = [
            each
            for law in _listed(laws)
            for each in (isinstance(law, str) and by_name.get(law)) or [as_law(law)]
        ]
    known = [*LAWS, *(law.name for law in (*declared, *chosen) if law.name not in LAWS)]
    if strangers := [name for name in subject.expected_failures if name not in known]:
        raise unknown("law among the expected failures:", strangers[0], known)
    return chosen


def _applicable(subject: Subject) -> list[str]:
    with suppress(*USER_FAULTS), open_bench(subject, 0) as bench:
        return list(_applicable_to(survey(bench)))
    return list(BASIC_LAWS)


def _applicable_to(found: Survey) -> Iterator[str]:
    bench, subject = found.bench, found.bench.subject
    masked = subject.pad is not None or (bench.masked or masked_call(bench)) is not None
    # Time on the wrong axis is a mistake for `causal` to report, and no reason to leave it out.
    ends = [found.output_shape(length) for length in (found.lengths[0], found.lengths[-1])]
    yield from ["causal"] * bool(
        subject.time_map or ends[0] != ends[1] or (len(found.lengths) == 1 and len(ends[0]) > 1)
    )
    yield "batch-independent"
    yield from ["live"] * bool(bench.trainable)
    yield "deterministic"
    yield from ["padding-invariant"] * masked
    yield from ["streaming"] * bool(subject.stream or method(bench.module, "stream"))
    yield from ["channels-alive"] * bool(subject.channels)


def _listed(laws: Laws) -> list[Law | str]:
    return list(laws) if isinstance(laws, Iterable) and not isinstance(laws, str) else [laws]


def as_law(law: object, group: Group | None = None) -> Law:
    found = law
    if isinstance(law, str):
        if ":" not in law and law not in LAWS:
            raise unknown("law", law, LAWS)
        found = LAWS.get(law) or resolve(law)
    if isinstance(found, type) and issubclass(found, TrackingLaw):
        if group is None:
            raise CompnetsError(f'{found.name} needs a group: give --group, or use {found.__name__}("S3xS3")')
        return found(group)
    if isinstance(found, type) and issubclass(found, Law):
        if any(p.default is p.empty for p in inspect.signature(found).parameters.values()):
            raise CompnetsError(
                f"{found.name} needs arguments: declare {found.__name__}(...) in the subject's laws, "
                "or name one as --law file.py:name"
            )
        return found()
    if not isinstance(found, Law):
        raise CompnetsError(f"{law!r} is not a law. State one with the decorator @compnets.law(...)")
    return found
