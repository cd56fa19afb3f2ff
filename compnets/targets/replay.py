"""Running a saved counterexample again.

The file names its target and its law, and loading either can run code. So a file from outside the user's own
folder of counterexamples may name only what runs none: a built-in model, an `hf:` model, a built-in law.
"""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from compnets._support.errors import CompnetsError
from compnets._support.files import home
from compnets._support.references import is_reference
from compnets.engine import decide
from compnets.engine.counterexample import storage
from compnets.engine.law import Law
from compnets.engine.results.result import Report, Result
from compnets.engine.session import Session
from compnets.laws.catalogue import LAWS
from compnets.laws.check import Planned, isolated
from compnets.laws.choice import laws_named
from compnets.subjects.subject import Subject, target_of
from compnets.targets.built_ins import BUILT_INS
from compnets.targets.resolver import load, with_weights


def replay(
    file: str | os.PathLike[str],
    subject: Subject | None = None,
    *,
    law: Law | None = None,
    trusted: bool = False,
) -> Report:
    """Run a saved counterexample on the model as it is now: falsified while the fault remains.

    Without `subject`, this loads the target that the file names. If that is code, the file must lie in your
    own `.compnets` folder, or be `trusted`.

    >>> import compnets, torch
    >>> leaky, mended = (compnets.Subject(torch.nn.Softmax(dim), compnets.features(4)) for dim in (1, 2))
    >>> file = compnets.check(leaky, "causal").results[0].counterexample.file
    >>> compnets.replay(file, leaky).outcome, compnets.replay(file, mended).outcome
    ('falsified', 'passed')
    """
    path = Path(file)
    saved = storage.read(path)
    trusted = trusted or path.resolve().is_relative_to(home().resolve())
    subject = subject or _saved_subject(path, saved, trusted=trusted)
    law = law or _saved_law(path, saved, subject, trusted=trusted)
    subject = replace(
        subject,
        channels=saved.channels or subject.channels,
        limits=saved.limits or subject.limits,
        pad=subject.pad if saved.pad is None else saved.pad,
        roles={**saved.roles, **subject.roles},
        ranges={**saved.ranges, **subject.ranges},
        axes=subject.axes or (None if subject.inputs else saved.axes or None),
        slots={**saved.slots, **subject.slots},
        expected_failures={},
    )
    events = isolated(partial(_result, path, saved, subject, law), subject, [law], [law.name], saved.search)
    return Report(tuple(each for each in events if isinstance(each, Result)))


def load_as_saved(target: str, saved: storage.Saved) -> Subject:
    """With the limits under which the counterexample was found."""
    subject = load(target, saved.inputs, model=saved.model if target.startswith("script:") else None)
    return replace(subject, inputs=saved.inputs) if subject.inputs and saved.inputs else subject


def _result(
    path: Path, saved: storage.Saved, subject: Subject, law: Law, done: int
) -> Iterator[Planned | Result]:
    with Session(subject, saved.search, replays=True) as session:
        result = session.check(law, partial(decide.replay, law, witness=saved.evidence))
    if result.counterexample:
        result = replace(result, counterexample=replace(result.counterexample, file=str(path)))
    yield result


def _saved_subject(path: Path, saved: storage.Saved, *, trusted: bool) -> Subject:
    target = saved.target
    if target is None:
        raise CompnetsError(
            f"{saved.subject} has no global name: give --target, or call compnets.replay(file, subject)"
        )
    runs_no_code = target in BUILT_INS or target.startswith("hf:")
    if target.startswith("script:") or not (runs_no_code or trusted):
        raise CompnetsError(
            f"{path} names the target {target!r}, and loading that could run any code. If you trust it, "
            "name it with --target, or call compnets.replay(file, subject)"
        )
    # On another machine the path is another, so the target is tried as it was typed.
    file = target.rpartition(":")[0]
    is_moved = not runs_no_code and file.endswith(".py") and not Path(file).exists()
    subject = load_as_saved(saved.subject if is_moved and ".py:" in saved.subject else target, saved)
    subject = replace(subject, name=saved.subject)
    return with_weights(subject, Path(saved.weights)) if saved.weights else subject


def _saved_law(path: Path, saved: storage.Saved, subject: Subject, *, trusted: bool) -> Law:
    reference = saved.law_reference
    if reference is None:
        raise CompnetsError(f"the law {saved.law!r} has no global name: call compnets.replay(file, law=...)")
    own_file = (target_of(subject) or "").rpartition(":")[0]  # it has been imported already
    for text in _texts([reference, saved.law_options]):
        if is_reference(text) and not (trusted or text.rpartition(":")[0] == own_file):
            raise CompnetsError(
                f"the law of {path} names {text!r}, and loading that could run any code. If you trust it, "
                "name the law with --law, or call compnets.replay(file, subject, law=...)"
            )
    try:
        if saved.law_options and reference in LAWS:
            return LAWS[reference]._from_options(saved.law_options)
        return laws_named(subject, reference)[0]
    except (KeyError, TypeError) as error:
        raise CompnetsError(f"{path} is damaged: {error}") from error


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts(each)
