"""From a script's first training step to a subject."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from compnets._support.errors import CompnetsError, to_paste, unknown
from compnets._support.files import protect
from compnets.engine.sandbox.eager import RAN_EAGERLY
from compnets.engine.sandbox.options import DEFAULT_TIMEOUT
from compnets.subjects.modules import positional_names
from compnets.subjects.subject import Subject
from compnets.targets.script.calls import Call, Step, unwrapped
from compnets.targets.script.running import first_step

PREFIX = "script:"


def script_subject(command: str, model: str | None = None, timeout: float = DEFAULT_TIMEOUT) -> Subject:
    try:
        script, *arguments = shlex.split(command)
    except ValueError:
        raise CompnetsError(
            f'a script is named as "script:train.py --its --arguments", not as {command!r}'
        ) from None
    if not Path(script).is_file():
        raise CompnetsError(f"no such file: {script}")
    protect(Path(script))
    step = first_step(Path(script), arguments, timeout)
    names = _names(step)
    call = _chosen(step, names, model, script)
    for part in call.module.modules():  # Lightning's, which is held in the middle of a step
        if vars(part).get("_trainer") is not None:
            part._trainer = None  # type: ignore[assignment]
    function = getattr(type(call.module), call.method)
    return Subject(
        call.module,
        example=_example(call, positional_names(function)[1:], script),
        call=None if call.method == "forward" else function,
        _left_out=list(_left_out(step, names, call)),
        _targets=call.targets,
        _is_from_a_script=True,
        _model=model,
    )


def _chosen(step: Step, names: dict[nn.Module, str], wanted: str | None, script: str) -> Call:
    firsts = {call.module: call for call in reversed(step.calls)}
    candidates = list(firsts.values())
    if whole := _whole_of(step):
        candidates = [whole]
    parts = {part for call in candidates for part in call.module.modules()}
    others = [call for call in step.others if parts.isdisjoint(call.module.modules())]
    if wanted is not None:
        known = {names[call.module]: call for call in (*others, *firsts.values(), *candidates)}
        if wanted not in known:
            raise unknown(f"model of {script}:", wanted, known)
        return known[wanted]
    candidates += [call for call in others if call.with_gradients]
    if len(candidates) > 1:
        listed = sorted((names[call.module], type(call.module).__name__) for call in candidates)
        raise CompnetsError(
            f"{script} trains several models: {', '.join(f'{name} ({kind})' for name, kind in listed)}"
            + to_paste([["--model", name] for name, _ in listed])
        )
    return candidates[0]


def _whole_of(step: Step) -> Call | None:
    """The method that made all the calls, if no one of them is the whole model, as in a `training_step`."""
    own = {id(each) for each in step.calls[0].module.parameters()}
    if len(step.calls) == 1 and all(id(each) in own for each in step.weights):
        return None
    for frame, method in step.calls[0].within.items():
        # One that is still running is the training loop itself.
        if frame not in step.frames and all(frame in call.within for call in step.calls):
            return method
    return None


def _names(step: Step) -> dict[nn.Module, str]:
    """Each module under a variable's name, or else under its class's."""
    calls = [*step.calls, *step.others]
    modules = list(dict.fromkeys(each.module for call in calls for each in (call, *call.within.values())))
    variables = [
        (name, unwrapped(value))
        for frame in reversed(step.frames)
        for name, value in list(frame.f_locals.items())
        if isinstance(value, nn.Module)
        and name != "self"
        and not frame.f_globals["__name__"].startswith("compnets.")
    ]
    paths = [(f"{name}.{path}", part) for name, value in variables for path, part in value.named_modules()]
    names: dict[nn.Module, str] = {}
    for module in modules:
        name = next((name for name, value in (*variables, *paths) if value is module), type(module).__name__)
        names[module] = f"{name}-{len(names) + 1}" if name in names.values() else name
    return names


def _left_out(step: Step, names: dict[nn.Module, str], call: Call) -> Iterator[str]:
    parts = set(call.module.modules())
    modules = dict.fromkeys(each.module for each in (*step.calls, *step.others))
    if others := [names[each] for each in modules if parts.isdisjoint(each.modules())]:
        yield f"the script's other models, which --model picks: {', '.join(others)}"
    if any(each.is_compiled for each in step.calls if each.module in parts):
        yield RAN_EAGERLY


def _example(call: Call, parameters: list[str], script: str) -> Any:
    if not call.kwargs:
        return call.args
    if len(call.args) > len(parameters):
        raise CompnetsError(
            f"{script} calls {type(call.module).__name__} with arguments that have no names, beside some "
            "that have. Give it an example in a compnets.Subject"
        )
    return dict(zip(parameters, call.args, strict=False)) | call.kwargs
