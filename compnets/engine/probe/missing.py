"""The inputs that a model tests for NaN. In those it is a missing value, even if the example has none."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from compnets.engine.sandbox.dispatch import Interceptor, operator_name
from compnets.engine.sandbox.sandbox import Inapplicable, ModelRaised, Sandbox, Setting
from compnets.subjects.domains import Real
from compnets.subjects.leaves import Tensors
from compnets.subjects.signature import Signature

_TESTS = frozenset({"isnan", "nan_to_num", "nansum", "nanmedian"})
_WITH_ITSELF = frozenset({"eq", "ne"})  # as in `x != x`, and inside `isfinite`
_COPIES = frozenset({"clone", "_to_copy"})


def with_missing_values(sandbox: Sandbox, signature: Signature) -> Signature:
    leaves = {leaf.name: (leaf, real) for leaf, real in signature.of_kind(Real) if not real.missing}
    leaves = {name: pair for name, pair in leaves.items() if pair[0].example.is_floating_point()}
    if not leaves or sandbox.is_weightless or signature.given:
        return signature
    usual, tests = signature.draw({}, seed=0)[0], _Tests()
    if not _runs(sandbox, usual, tests):
        return signature
    for name in sorted(tests.tested & leaves.keys()):
        leaf, real = leaves[name]
        with_a_gap = usual[name].where(usual[name] < usual[name].max(), torch.nan)
        if _runs(sandbox, usual | {name: with_a_gap}, _Tests()):  # or it tests for NaN to refuse it
            sentence = f"NaN in {name} is a missing value, since the model tests for it"
            signature = replace(
                signature.with_leaf(replace(leaf, domain=replace(real, missing=True))),
                conventions=(*signature.conventions, sentence),
            )
    return signature


def _runs(sandbox: Sandbox, values: Tensors, tests: "_Tests") -> bool:
    def call(given: Tensors) -> None:
        tests.inputs = {x.untyped_storage(): name for name, x in given.items()}
        with tests:
            sandbox.call(given)

    sandbox.load(Setting())
    try:
        sandbox.run(call, sandbox.prepare(values))
    except (ModelRaised, Inapplicable):
        return False
    return True


class _Tests(Interceptor):
    def __init__(self) -> None:
        super().__init__()
        self.inputs: dict[torch.UntypedStorage, str] = {}  # by their memory, which their views share
        self.tested: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), operator_name(func)
        is_test = name in _TESTS or (name in _WITH_ITSELF and args[0] is args[1])
        if (is_test or name in _COPIES) and _is_plain(args[0]):
            if (source := self.inputs.get(args[0].untyped_storage())) and is_test:
                self.tested.add(source)
            elif source and _is_plain(result):
                self.inputs[result.untyped_storage()] = source
        return result


def _is_plain(value: object) -> bool:
    return type(value) is Tensor and value.layout == torch.strided and not value.is_nested
