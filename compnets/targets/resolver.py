"""From a TARGET to a subject."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from torch import nn

from compnets._support.errors import USER_FAULTS, CompnetsError, describe, unknown
from compnets._support.randomness import seeded
from compnets._support.references import anchored, is_reference, resolve
from compnets._support.tensor_files import load_weights, read_weights
from compnets.engine.sandbox.options import DEFAULT_TIMEOUT
from compnets.models import CCT, LoopDecoder
from compnets.models.cct.files import checkpoint_in
from compnets.models.loop_files import DECODER_FILE
from compnets.subjects.inputs import Inputs
from compnets.subjects.modules import build, parameters_of
from compnets.subjects.subject import LONGEST, Subject
from compnets.targets.built_ins import BUILT_INS, cct_subject, compiled_subject
from compnets.targets.hf import hf_subject
from compnets.targets.script.subject import PREFIX as SCRIPT
from compnets.targets.script.subject import script_subject
from compnets.targets.timm import timm_subject

_LOADERS: dict[str, Callable[[str], Subject]] = {
    "hf": hf_subject,
    "timm": timm_subject,
    "cct": lambda name: cct_subject(CCT.pretrained(name)),
}
_PREFIXES = tuple(f"{kind}:" for kind in _LOADERS)


def load(
    target: str, inputs: Inputs | None = None, *, model: str | None = None, timeout: float = DEFAULT_TIMEOUT
) -> Subject:
    """The subject for `file.py:name`, `module:name`, `hf:ID`, `timm:NAME`, `cct:ID`, a built-in or a file.

    `inputs` is needed, and used, only when the name is a bare module, class, factory or function.

    `"script:train.py --its --arguments"` runs that script in this process, as far as its first backward pass
    and for at most `timeout` seconds. `model` picks one of several models that it trains.

    >>> import compnets
    >>> compnets.load("cct-tiny").name
    'cct-tiny'
    """
    with seeded(0):  # a module made at import has the same weights in the check and in its replay
        if target.startswith(SCRIPT):
            subject = script_subject(target.removeprefix(SCRIPT), model, timeout)
        elif model is not None:
            raise CompnetsError(f"--model picks one of the models of a script: target, and {target} is none")
        else:
            subject = _as_subject(target, find(target), inputs)
    return replace(subject, name=target, _target=_from_anywhere(target))


def find(target: str) -> object:
    """What a target names: a subject, or whatever the user's code has under that name."""
    kind, _, name = target.partition(":")
    if target.startswith(SCRIPT):
        raise CompnetsError("a script: target goes with check, replay and depends. Here, name file.py:name")
    if is_users(target):
        return resolve(target)
    if target.startswith(_PREFIXES):
        return _LOADERS[kind](name)
    if target in BUILT_INS:
        return BUILT_INS[target]
    if (Path(target) / DECODER_FILE).is_file():
        return compiled_subject(LoopDecoder.load(target))
    if target.endswith(".py"):
        exists = Path(target).is_file()
        raise CompnetsError(
            f"name the model too, as {target}:name, or run it as script:{target}"
            if exists
            else f"no such file: {target}"
        )
    if checkpoint_in(Path(target)):
        return cct_subject(CCT.load(target), fresh=False)
    forms = (
        "Other targets are written script:train.py, file.py:name, package.module:name, hf:ID, timm:NAME or "
        "cct:ID."
    )
    raise CompnetsError(f"{unknown('built-in model', target, BUILT_INS)} {forms}")


def is_users(target: str) -> bool:
    """Whether it names the user's code. A folder may have a colon in its name too."""
    return is_reference(target) and not target.startswith((*_PREFIXES, SCRIPT)) and not Path(target).exists()


def _from_anywhere(target: str) -> str:
    """The same target, valid from any working folder."""
    kind, _, name = target.partition(":")
    if target.startswith(SCRIPT):  # its arguments may name files too
        return target
    if is_users(target):
        return anchored(target)
    if target.startswith(_PREFIXES):
        return f"{kind}:{Path(name).resolve()}" if kind != "timm" and Path(name).is_dir() else target
    return target if target in BUILT_INS else str(Path(target).resolve())


def with_weights(subject: Subject, file: Path) -> Subject:
    """The subject with a checkpoint's weights in the place of its initial ones."""
    state = read_weights(file)

    def loaded() -> nn.Module:
        model = build(subject.model)
        load_weights(model, state, file)
        return model

    return replace(subject, model=loaded, _weights=str(file.resolve()))


def with_longest(subject: Subject, length: int) -> Subject:
    """Searched up to this length."""
    if subject.inputs:
        return replace(subject, inputs=replace(subject.inputs, max_len=length))
    return replace(subject, limits={**subject.limits, LONGEST: length})


def _as_subject(target: str, found: object, inputs: Inputs | None) -> Subject:
    if isinstance(found, Subject):
        return found
    if not callable(found):
        raise CompnetsError(
            f"{target} is {type(found).__name__}, not a Subject, a module, a class or a factory"
        )
    is_function = any(
        each.default is each.empty and each.kind < each.VAR_POSITIONAL
        for each in parameters_of(found).values()
    )
    if not (isinstance(found, nn.Module | type) or is_function):
        try:
            made = found()
        except USER_FAULTS as error:
            raise CompnetsError(
                f"calling {target} without arguments failed with {describe(error)}"
            ) from error
        if isinstance(made, Subject):
            return made
    if inputs is None:
        raise CompnetsError(
            f"say what {target} takes, with --tokens VOCAB or --features DIM, or name a compnets.Subject"
        )
    return Subject(found, inputs)
