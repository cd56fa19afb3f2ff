"""Every way through a model's Python, with the sizes and masks that take each.

A trace follows one answer at each branch. The other answer starts a new trace, until none is left. So the
regions cover every size: each is traced, or refused by the model, or has a reason why it was not followed.
"""

import dis
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from compnets._support.errors import USER_FAULTS, describe
from compnets.engine.proof.trusted.holdings import History, Holdings
from compnets.engine.proof.trusted.state import State
from compnets.engine.proof.trusted.stops import Place, Stop, Stopped, Unsupported
from compnets.engine.proof.trusted.symbolic.calls import Made
from compnets.engine.proof.trusted.symbolic.graph import Node
from compnets.engine.proof.trusted.symbolic.path import CURRENT, Path
from compnets.engine.proof.trusted.symbolic.rules.moves import Refused
from compnets.engine.proof.trusted.symbolic.tracer import Tracer
from compnets.engine.proof.trusted.watch import Watch
from compnets.subjects.leaves import Tensors

MOST_REGIONS = 32


@dataclass
class Region:
    path: Path
    outputs: Mapping[str, Node] = field(default_factory=dict)
    calls: Sequence[Made] = ()
    refusal: str = ""  # what the model raises there
    is_deliberate: bool = False  # it is an `assert`, a `raise`, or a mismatch of shapes
    device_branches: set[str] = field(default_factory=set)  # the functions that may have one
    asks_for_gradients: bool = False


@dataclass(frozen=True)
class Forward:
    """One call of a model, in one setting."""

    run: Callable[[Callable[[Callable[[Tensors], Tensors], Tensors], Region]], Region]
    module: nn.Module
    adapters: Sequence[Any]
    device: torch.device
    cast: torch.dtype | None = None


def explore(
    forward: Forward, inputs: Mapping[str, Node], history: History, facts: Sequence[Any] = ()
) -> list[Region]:
    """`forward.run(traced)` resets the model, and calls `traced(call, the inputs that keep their values)`."""
    regions: list[Region] = []
    scripts: list[list[bool]] = [[]]
    while scripts:
        script, changing = scripts.pop(), len(history.changing)
        path = Path(forward.device, script, facts=facts)
        region = forward.run(partial(_trace, forward, path, history, inputs))
        if len(history.changing) > changing:  # a tensor that was taken for a constant may be none
            regions, scripts = [], [[]]
            continue
        regions.append(region)
        scripts += [[*path.answers[:place], True] for place in range(len(script), len(path.answers))]
        if len(regions) + len(scripts) > MOST_REGIONS:
            stop = Stop(f"Python branches in more than {MOST_REGIONS} ways", path.places[-1])
            return [*regions, Region(Path(forward.device, stop=stop))]
    return regions


def _trace(
    forward: Forward,
    path: Path,
    history: History,
    inputs: Mapping[str, Node],
    call: Callable[[Tensors], Tensors],
    fixed: Tensors,
) -> Region:
    holdings, state = Holdings(forward.module, history), State(forward.module, forward.adapters)
    watch = Watch(path.end, state)
    tracer, region = Tracer(path, forward.module, holdings, watch, forward.cast), Region(path)
    token = CURRENT.set(path)
    try:
        with suppress(Stopped):
            blanks = fixed | {name: tracer.blank(node) for name, node in inputs.items()}
            try:
                with watch.active(), tracer:
                    outputs = call(blanks)
                region.outputs, region.calls = (
                    {name: tracer.node(y) for name, y in outputs.items()},
                    tracer.calls,
                )
                path.stop = path.stop or path.printed
            except Unsupported as error:
                path.end(str(error), "its outputs")
            except USER_FAULTS as error:
                region.refusal, region.is_deliberate = describe(error), _is_deliberate(error)
                path.stop = path.stop or (None if region.is_deliberate else path.hashed)
            if not path.stop and (name := state.kept_state(holdings)):
                path.stop = Stop("the model keeps state between calls", Place(name))
        path.assumes |= {*holdings.assumptions(), *state.assumptions()}
        region.device_branches, region.asks_for_gradients = state.device_branches, watch.asks_for_gradients
    finally:
        CURRENT.reset(token)
        state.restore()
    return region


def _is_deliberate(error: BaseException) -> bool:
    """Any other error may be our own doing, since a blank is not quite a tensor, nor a `Whole` a number."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if isinstance(error, Refused) or last is None:
        return isinstance(error, Refused)
    is_ours = str(last.tb_frame.f_globals.get("__name__")).startswith("compnets.engine")
    is_raise = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return is_raise and not is_ours and not isinstance(error, TypeError)
