"""Reading a subject's signature: running its example, and settling the axes and the domain of each leaf."""

from dataclasses import dataclass, replace

import torch

from compnets._support.errors import CompnetsError
from compnets._support.tensors import all_finite
from compnets.engine.probe.masks import masked_call, needs_mask
from compnets.engine.sandbox.index_guard import IndexGuard
from compnets.engine.sandbox.sandbox import Inapplicable, ModelRaised, Sandbox, Setting
from compnets.engine.sandbox.weights import Weights
from compnets.subjects.axes import Axes, declared_axes, is_output
from compnets.subjects.domains import Lengths
from compnets.subjects.examples import is_collection
from compnets.subjects.inference import infer_axes
from compnets.subjects.inputs import INPUT, Inputs
from compnets.subjects.leaves import Tensors
from compnets.subjects.roles import Hints, offsets_of, require_consistent, signature_of, table_size
from compnets.subjects.signature import Signature

DEFAULT_LENGTH = 520  # two whole chunks of 256 and the start of a third
AWAKE = Weights(0.3, keep_signs=True)  # no branch is at zero, and no weight has left its domain


@dataclass(frozen=True)
class Reading:
    signature: Signature
    inferred: bool = False
    doubt: str | None = None  # why the inferred axes may be wrong
    unordered: bool = False  # the axis that was called time is treated as a set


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
    if inputs := sandbox.subject.inputs:
        return Reading(_shorthand(sandbox, inputs))
    examples = sandbox.caller.examples
    example = examples[0]
    declared = _declared_inputs(sandbox, example)
    require_consistent(example, declared)
    outputs = attempt(sandbox, example)
    if isinstance(outputs, ModelRaised):
        raise CompnetsError(f"the model rejects its example: {outputs}")

    def run_awake(values: Tensors) -> Tensors | None:
        moved = attempt(sandbox, values, Setting(AWAKE))
        if isinstance(moved, ModelRaised) or not all_finite(moved):
            moved = attempt(sandbox, values)
        return None if isinstance(moved, ModelRaised) else moved

    def accepts(values: Tensors) -> bool:
        found = attempt(sandbox, values)
        return not isinstance(found, ModelRaised) and _shapes(found) == _shapes(outputs)

    inference = infer_axes(example, declared, run_awake, sandbox.module)
    for each in examples:
        require_consistent(each, inference.axes)
    signature = signature_of(example, inference.axes, accepts, hints)
    if is_collection(sandbox.subject.example) or offsets_of(signature):
        signature = replace(signature, given=tuple(examples))
    if any(isinstance(part, torch.nn.RNNBase) for part in sandbox.module.modules()):  # packing wants that
        sandbox.caller.stay_on_cpu = [leaf.name for leaf, _ in signature.of_kind(Lengths)]
    return Reading(signature, len(declared) < len(example), inference.doubt, inference.unordered)


def top_length(inputs: Inputs) -> int:
    return inputs.max_len or max(DEFAULT_LENGTH, 3 * inputs.shortest)


def _declared_inputs(sandbox: Sandbox, example: Tensors) -> dict[str, Axes]:
    positional = dict(enumerate(sandbox.caller.form.positional))
    patterns = {}
    for key, pattern in (sandbox.subject.axes or {}).items():
        head, dot, rest = str(key).partition(".")
        name = positional.get(int(head), head) if head.isdecimal() else head
        if not is_output(name):
            patterns[name + dot + rest] = pattern
    if len(example) == len(patterns) == 1 and sandbox.caller.form.bare:  # no other argument can be meant
        patterns = dict(zip(example, patterns.values(), strict=True))
    return declared_axes(patterns, example, "input")


def _shorthand(sandbox: Sandbox, inputs: Inputs) -> Signature:
    """That of the shortest input that the model takes."""
    if needs_mask(sandbox):
        sandbox.caller.masked, sandbox.caller.needs_mask = masked_call(sandbox), True
    lengths = range(inputs.shortest, top_length(inputs) + 1, inputs.multiple_of or 1)
    refusals = []
    for length in lengths[:1] if inputs.min_len else lengths:
        signature = inputs._signature(length, sandbox.dtype)
        # Token 0 is in every table, so a refusal of it is one of the length.
        probe = signature.example if inputs.kind == "tokens" else signature.draw({}, seed=0)[0]
        outputs = attempt(sandbox, probe)
        if isinstance(outputs, ModelRaised) and inputs.kind == "tokens":  # unless 0 is its padding
            outputs = attempt(sandbox, signature.draw({}, seed=0)[0])
        if not isinstance(outputs, ModelRaised):
            _require_vocabulary(sandbox, inputs, signature)
            return signature
        refusals.append(outputs)
    raise refusals[0]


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
