"""Reading a subject's signature: running its example, and settling the axes and the domain of each leaf."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from compnets._support.errors import CompnetsError, unknown
from compnets._support.tensors import all_finite
from compnets.engine.probe.masks import mask_arguments, unpassed
from compnets.engine.probe.missing import with_missing_values
from compnets.engine.probe.ties import (
    require_no_hidden_slots,
    slots_of,
    with_block_masks,
    with_longest_segment,
    with_slots,
)
from compnets.engine.sandbox.calling import MaskArgument
from compnets.engine.sandbox.index_guard import IndexGuard
from compnets.engine.sandbox.sandbox import Inapplicable, ModelRaised, Sandbox, Setting
from compnets.engine.sandbox.weights import Weights
from compnets.subjects.axes import RETURN, Axes, declared_axes, is_output
from compnets.subjects.conventions import LENGTHS, last_name
from compnets.subjects.examples import is_collection
from compnets.subjects.inference import infer_axes
from compnets.subjects.inputs import INPUT, Inputs
from compnets.subjects.leaves import CACHES, Tensors, parts_of, tensors_in
from compnets.subjects.roles import Hints, require_consistent, signature_of
from compnets.subjects.signature import Signature
from compnets.subjects.values import Range, Tries, table_size

DEFAULT_LENGTH = 520  # two whole chunks of 256 and the start of a third
AWAKE = Weights(0.3, keep_signs=True)  # no branch is at zero, and no weight has left its domain


@dataclass(frozen=True)
class Reading:
    signature: Signature
    inferred: bool = False
    doubt: str | None = None  # why the inferred axes may be wrong
    unordered: bool = False  # the axis that was called time is treated as a set
    made_up: bool = False  # we made the example, so its sizes say nothing of what the model takes
    declared: tuple[str, ...] = ()  # the inputs whose axes or role the user gave


def attempt(sandbox: Sandbox, values: Tensors, setting: Setting | None = None) -> Tensors | ModelRaised:
    """The outputs for an input that may be past the model's limits, or else what it raised."""
    sandbox.load(setting or Setting())
    try:
        return sandbox.forward(sandbox.prepare(values), watcher=IndexGuard())
    except ModelRaised as error:
        return error
    except Inapplicable as error:
        return ModelRaised(str(error))


def read_signature(sandbox: Sandbox, hints: Hints) -> Reading:
    roles = {**sandbox.subject.roles, **dict(hints.roles)}
    for name, role in sandbox.subject.roles.items():  # a law's word for a role does not undo the user's
        if roles[name] == "mask" and role in ("keep", "pad", "lengths"):
            roles[name] = role
    forwards = [
        getattr(getattr(part, "function", part.forward), "__code__", None)
        for part in sandbox.module.modules()
    ]
    if any(
        "pack_padded_sequence" in code.co_names and "cpu" not in code.co_names for code in forwards if code
    ):
        names = [*sandbox.caller.dtypes, *(each.name for each in unpassed(sandbox))]
        sandbox.caller.stay_on_cpu = [
            n for n in names if LENGTHS.fullmatch(last_name(n)) or roles.get(n) == "lengths"
        ]
    if inputs := sandbox.subject.inputs:
        reading = Reading(_made_up(sandbox, inputs, roles), made_up=True)
    else:
        reading = _of_the_example(sandbox, roles, hints.space)
    return replace(reading, signature=with_missing_values(sandbox, reading.signature))


def _of_the_example(sandbox: Sandbox, roles: Mapping[str, str], space: str) -> Reading:
    subject, caller, examples = sandbox.subject, sandbox.caller, sandbox.caller.examples
    example, caller.ties = examples[0], []
    declared = _declared_inputs(sandbox, example)
    require_consistent(example, declared)
    if isinstance(refusal := attempt(sandbox, example), ModelRaised):
        raise CompnetsError(f"the model rejects its example: {refusal}")
    _set_state_apart(sandbox, example)
    places = {
        _by_name(sandbox, n): (_by_name(sandbox, host), token) for n, (host, token) in subject.slots.items()
    }
    config = getattr(sandbox.module, "config", None)
    slots, conventions = slots_of(places, examples, config)
    run = partial(_run_awake, sandbox)
    with ExitStack() as stretched:
        for mask in caller.block_masks.values():
            stretched.enter_context(mask.stretched())
        inference = infer_axes(example, declared, run, sandbox.module, slots)
    for each in examples:
        require_consistent(each, inference.axes)
    absent = {each.name for each in unpassed(sandbox)}
    roles = {_by_name(sandbox, name): role for name, role in roles.items() if name not in absent}
    ranges = {_by_name(sandbox, name): ends for name, ends in subject.ranges.items()}
    exempt = [*roles, *(name for each in slots for name in each.names)]
    require_no_hidden_slots(example, exempt, inference.axes, run)
    signature = signature_of(example, inference.axes, roles, ranges, _tries(sandbox, example), space, slots)
    signature = replace(signature, conventions=(*signature.conventions, *conventions))
    if is_collection(subject.example) or signature.loose_offsets:
        signature = replace(signature, given=tuple(examples), undrawn=("inputs unlike the examples",))
    signature = with_block_masks(caller, with_slots(caller, signature, run))
    signature = with_longest_segment(caller, signature)
    named = (*declared, *roles)
    return Reading(
        signature, len(declared) < len(example), inference.doubt, inference.unordered, declared=named
    )


def _run_awake(sandbox: Sandbox, values: Mapping[str, Any]) -> Tensors | None:
    """With moved weights, so that a branch that starts at zero shows. An input that is None is passed so."""
    absent = {name: value for name, value in values.items() if value is None}
    tensors = {name: value for name, value in values.items() if name not in absent}
    sandbox.caller.ties.append(lambda given: {**given, **absent})
    try:
        moved = attempt(sandbox, tensors, Setting(AWAKE))
        if isinstance(moved, ModelRaised) or not all_finite(moved):
            moved = attempt(sandbox, tensors)
    finally:
        sandbox.caller.ties.pop()
    return None if isinstance(moved, ModelRaised) else moved


def top_length(inputs: Inputs) -> int:
    return inputs.max_len or max(DEFAULT_LENGTH, 3 * inputs.shortest)


def _tries(sandbox: Sandbox, example: Tensors) -> Tries:
    usual = attempt(sandbox, example)
    assert not isinstance(usual, ModelRaised)

    def accepts(values: Tensors, *, finite: bool) -> bool:
        found = attempt(sandbox, values)
        if isinstance(found, ModelRaised) or _shapes(found) != _shapes(usual):
            return False
        return not finite or all_finite(found) or not all_finite(values)

    return Tries(partial(accepts, finite=False), partial(accepts, finite=True))


def _by_name(sandbox: Sandbox, key: object) -> str:
    """An argument may be given by its place, as in "0" or "0.mask"."""
    head, dot, rest = str(key).partition(".")
    positional = dict(enumerate(sandbox.caller.form.positional))
    return (positional.get(int(head), head) if head.isdecimal() else head) + dot + rest


def _declared_inputs(sandbox: Sandbox, example: Tensors) -> dict[str, Axes]:
    named = {_by_name(sandbox, key): pattern for key, pattern in (sandbox.subject.axes or {}).items()}
    patterns = {name: pattern for name, pattern in named.items() if not is_output(name)}
    if len(example) == len(patterns) == 1 and sandbox.caller.form.bare:  # no other argument can be meant
        patterns = dict(zip(example, patterns.values(), strict=True))
    return declared_axes(patterns, example, "input")


def _set_state_apart(sandbox: Sandbox, example: Tensors) -> None:
    """What the forward takes back as its cache is state, and no output that is lined up with the input."""
    caller, module = sandbox.caller, sandbox.module
    taken = [each.name for each in unpassed(sandbox) if each.name in CACHES]
    taken += [name for name in caller.form.keywords if name in CACHES and name not in example]
    if not taken or sandbox.subject.output or sandbox.is_weightless:
        return

    def takes_back(values: Tensors) -> list[str]:
        returned = caller.returned(module, dict(values))
        parts, _ = parts_of(returned) or ({}, None)
        if by_name := [key for key in parts if key in CACHES and len(parts) > 1]:
            return by_name
        if len(parts) < 2 or sandbox.subject.call or isinstance(returned, torch.Tensor):
            return []
        (_, first), *_, (key, last) = parts.items()

        def with_cache(*args: Any, **kwargs: Any) -> Any:
            return module(*args, **kwargs | {taken[0]: last})

        pairs = zip(
            *(tensors_in(each, "").values() for each in (first, caller.returned(with_cache, values))),
            strict=False,
        )
        return [key] * any(not torch.equal(*pair) for pair in pairs)

    sandbox.load(Setting())
    with suppress(ModelRaised, Inapplicable):
        caller.state = tuple(f"{RETURN}.{key}." for key in sandbox.run(takes_back, sandbox.prepare(example)))


def _made_up(sandbox: Sandbox, inputs: Inputs, roles: Mapping[str, str]) -> Signature:
    """The example that `tokens` or `features` stands for: the shortest that the model takes."""
    known = [each.name for each in unpassed(sandbox)]
    if strangers := [name for name in roles if name not in known and not sandbox.subject.masked]:
        raise unknown("input in roles:", strangers[0], known)
    required = [each for each in mask_arguments(sandbox, roles) if each[0].required]
    lengths = range(inputs.shortest, top_length(inputs) + 1, inputs.multiple_of or 1)
    refusals = []
    for length in lengths[:1] if inputs.min_len else lengths:
        signature = inputs._signature(length, sandbox.dtype, _own_range(sandbox))
        # Token 0 is in every table, so a refusal of it is one of the length, unless 0 is its padding.
        for probe in [signature.example] * (inputs.kind == "tokens") + [signature.draw({}, seed=0)[0]]:
            outputs = _with_a_mask_that_works(sandbox, [mask for mask, _ in required], probe)
            if not isinstance(outputs, ModelRaised):
                _require_vocabulary(sandbox, inputs, signature)
                _set_state_apart(sandbox, probe)
                return replace(
                    signature, doubts=tuple(d for m, d in required if d and m is sandbox.caller.mask)
                )
        refusals.append(outputs)
    raise refusals[0]  # type: ignore[misc]


def _with_a_mask_that_works(
    sandbox: Sandbox, masks: list[MaskArgument], values: Tensors
) -> Tensors | ModelRaised:
    """Under the wrong sense every position is masked, which most models answer with NaN."""
    tried = []
    choices: list[MaskArgument | None] = [*masks] or [None]
    for mask in choices:
        sandbox.caller.mask = mask
        tried.append((mask, attempt(sandbox, values)))
        if not isinstance(outputs := tried[-1][1], ModelRaised) and all_finite(outputs):
            return outputs
    sandbox.caller.mask, outputs = min(tried, key=lambda each: isinstance(each[1], ModelRaised))
    return outputs


def _own_range(sandbox: Sandbox) -> Range | None:
    """There is one input, so any name means it."""
    ranges = list(sandbox.subject.ranges.values())
    if len(ranges) > 1:
        raise CompnetsError("tokens and features make one input, so ranges may have only one entry")
    return ranges[0] if ranges else None


def _require_vocabulary(sandbox: Sandbox, inputs: Inputs, signature: Signature) -> None:
    def refusal(token: int) -> ModelRaised | None:
        outputs = attempt(sandbox, {INPUT: signature.example[INPUT] + token})
        is_lookup = isinstance(outputs, ModelRaised) and isinstance(
            outputs.__cause__, IndexError | RuntimeError
        )
        return outputs if isinstance(outputs, ModelRaised) and is_lookup else None

    if inputs.kind == "tokens" and (error := refusal(inputs.size - 1)) and not refusal(0):
        size = table_size(lambda token: token < inputs.size and not refusal(token), known=0)
        raise CompnetsError(
            f"the model takes token ids below {size}, and the vocabulary was given as {inputs.size}: "
            f"use --tokens {size} or tokens({size}). With id {inputs.size - 1}, {error}"
        )


def _shapes(values: Tensors) -> dict[str, torch.Size]:
    return {name: value.shape for name, value in values.items()}
