"""Holding a trace against the real forward.

A library may go another way when it is traced, and a rule may be wrong about a shape or about what torch
refuses. So in each region the model is really run, and must make the very calls that the trace made.
"""

from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

from torch.overrides import TorchFunctionMode

from compnets.engine.probe.profile import Profile
from compnets.engine.proof.survey import Survey, described, fits_in_memory, structure_at, visits
from compnets.engine.proof.trusted.stops import RETURNS, Unsupported
from compnets.engine.proof.trusted.symbolic import solver, terms
from compnets.engine.proof.trusted.symbolic.calls import Made, is_recorded, made, name_of
from compnets.engine.proof.trusted.symbolic.inputs import DATA
from compnets.engine.proof.trusted.symbolic.regions import Region
from compnets.engine.proof.trusted.symbolic.tracer import UNKNOWN_BRANCH
from compnets.engine.proof.trusted.watch import unwatched
from compnets.engine.sandbox.index_guard import IndexGuard
from compnets.engine.sandbox.sandbox import Inapplicable, ModelRaised, Setting
from compnets.engine.search.shapes import Shapes
from compnets.subjects.signature import Sizes

MOST_SECONDS = 5.0  # estimated, for one region's forward


@dataclass
class Held:
    visited: list[Sizes] = field(default_factory=list)  # in each region, where the real forward agreed
    assumes: list[str] = field(default_factory=list)


def hold(profile: Profile, survey: Survey, shapes: Shapes) -> Held:
    """Raises `Unsupported` where the two disagree."""
    key = (Held, id(survey))
    if key not in profile.shared:
        profile.shared[key] = _held(profile, survey, shapes)
    return profile.shared[key]  # type: ignore[no-any-return]


def _held(profile: Profile, survey: Survey, shapes: Shapes) -> Held:
    held, left = Held(), {id(region): region for region in survey.regions}
    for region, example, sizes in visits(profile, survey, survey.regions):
        if region.is_deliberate:
            held.assumes += [RETURNS]
        is_cheap = shapes.is_usual(sizes) or shapes.seconds(*shapes.of(sizes)) <= MOST_SECONDS
        # Where one piece stood for many, the real forward makes more calls.
        if region.path.has_pieces or not (is_cheap and fits_in_memory(profile, survey, sizes)):
            if region.outputs:
                held.assumes.append(
                    f"the real forward, which was not run there, goes as traced at {described(sizes)}"
                )
            continue
        real = _real_calls(profile, survey, example, sizes)
        del left[id(region)]
        if isinstance(real, Exception):  # a rule may be silent about what torch refuses
            held.assumes += [RETURNS]
        elif any(_agrees(each, real, example) for each in _candidates(survey, region)):
            held.visited.append(sizes)
        else:
            raise Unsupported(f"at {described(sizes)} {_disagreement(region, real, example)}")
    for region in left.values():
        if region.refusal and not region.is_deliberate:
            raise Unsupported(f"when it is traced, the model raises {region.refusal}")
    return held


def _real_calls(
    profile: Profile, survey: Survey, example: solver.Example, sizes: Sizes
) -> list[Made] | Exception:
    sandbox, recorder = profile.sandbox, _Recorder()
    values = profile.signature.draw(sizes, seed=0)[0] | structure_at(survey.inputs, example)
    sandbox.load(Setting(mode=survey.mode, half=survey.half))
    try:
        with IndexGuard() if sandbox.device.type != "cpu" else nullcontext():
            sandbox.forward(sandbox.prepare(values), watcher=recorder)
    except (ModelRaised, Inapplicable) as error:
        return error
    return recorder.calls


def _candidates(survey: Survey, region: Region) -> list[Region]:
    """No input can be made to order for a branch on values, so the real call may go the other way."""
    names = {name for guard in region.path.guards for name in terms.functions_in(guard)}
    return survey.returning if any(name.startswith((UNKNOWN_BRANCH, DATA)) for name in names) else [region]


def _at(call: Made, example: solver.Example) -> Made:
    return call._replace(
        results=tuple((tuple(example[n] for n in shape), dtype) for shape, dtype in call.results)
    )


def _agrees(region: Region, real: list[Made], example: solver.Example) -> bool:
    pairs = dict.fromkeys(zip(region.calls, real, strict=False))
    return (
        bool(region.outputs)
        and len(region.calls) == len(real)
        and all(_at(a, example) == b for a, b in pairs)
    )


def _disagreement(region: Region, real: list[Made], example: solver.Example) -> str:
    if region.refusal:
        return f"the real forward returns, and its trace raises {region.refusal}"
    pairs = zip(region.calls, real, strict=False)
    traced, own = next(
        ((_at(a, example), b) for a, b in pairs if _at(a, example) != b), ("no more", "no more")
    )
    return f"the real forward goes another way than its trace: it calls {own}, and the trace {traced}"


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Made] = []

    def __enter__(self) -> "_Recorder":
        self.calls = []  # a model without weights may be run more than once
        return super().__enter__()  # type: ignore[no-any-return]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if is_recorded(name := name_of(func)):
            with unwatched():
                self.calls.append(made(name, args, kwargs or {}, result, lambda tensor: tuple(tensor.shape)))
        return result
