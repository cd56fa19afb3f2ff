"""Each rule against the real kernel, on torch's own OpInfo samples."""

import itertools
import warnings

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from compnets.engine.proof.trusted.concrete.rules import RULES
from tests.engine.concrete.oracle import WRONG_RULES, Unsound, audit, marks, masked, moved, results, seeded

LARGEST_SAMPLE = 5000
# Their results are uninitialised memory, or they read memory outside their operands' elements.
UNDEFINED = ("empty", "new_empty", "as_strided", "resize", "jiterator", "max_unpool")


def op_infos():
    # The import forbids setting torch's back-end flags. Leaving this context allows it again.
    with warnings.catch_warnings(action="ignore"), torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
    return [info for info in op_db if not any(name in info.name for name in UNDEFINED)]


def audit_sample(operator, sample, rng):
    leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    inputs = [leaves[index] for index in places]
    if not inputs or any(t.layout != torch.strided or t.numel() > LARGEST_SAMPLE for t in inputs):
        return 0
    with_masks = rng.random() < 0.5
    masks = [masked(t, rng) if with_masks and rng.random() < 0.7 else (lambda same: same) for t in inputs]

    def function(*tensors):
        filled = list(leaves)
        for index, tensor, mask in zip(places, tensors, masks, strict=True):
            filled[index] = mask(tensor)
        first, args, kwargs = tree_unflatten(filled, structure)
        return operator(first, *args, **kwargs)

    try:
        first, second = results(function, inputs), results(function, inputs)
        if any(moved(one, other).any() for one, other in zip(first, second, strict=True)):
            return 0
    except Exception:
        return 0  # a mask's constant is outside its domain, or its result is sparse
    known = [i for i, t in enumerate(inputs) if rng.random() < (0.1 if t.is_floating_point() else 0.5)]
    target = rng.randrange(len(inputs))
    hot = [marks(t, rng) & (index == target or rng.random() < 0.2) for index, t in enumerate(inputs)]
    return audit(function, inputs, hot, rng, known=known, dry=rng.random() < 0.1)[1]


def audit_operator(info, samples, rounds, dtypes=(torch.float32, torch.int64, torch.bool)):
    claims = 0
    variants = [info.op, *([info.inplace_variant] if info.inplace_variant else [])]
    for dtype in (dtype for dtype in dtypes if dtype in info.supported_dtypes("cpu")):
        torch.manual_seed(0)
        drawn = list(itertools.islice(info.sample_inputs("cpu", dtype), 200))
        rng = seeded(info.name, dtype)
        count = samples if dtype == torch.float32 else max(1, samples // 4)
        for sample in rng.sample(drawn, min(count, len(drawn))) * rounds:
            try:
                claims += audit_sample(rng.choice([info.op, *variants]), sample, rng)
            except Unsound as error:
                raise Unsound(f"{info.full_name}, {dtype}: {error}, on {sample.summary()}") from None
    return claims


def names_a_rule(info):
    """OpInfo's names are the public ones. Composite layers are listed for the kernels that they reach."""
    name = info.name.split(".")[-1]
    layers = ("conv", "pool", "norm", "pad", "attention", "interpolate", "dropout", "fold", "shuffle", "fft")
    others = ("softmax", "__getitem__", "einsum", "matmul", "cross", "cdist", "solve_triangular", "prelu")
    return name in RULES or name in others or any(layer in name for layer in layers)


def test_every_rule_holds_on_a_few_samples():
    claims = {
        info.full_name: audit_operator(info, 3, 1, [torch.float32])
        for info in op_infos()
        if names_a_rule(info)
    }
    assert sum(count > 0 for count in claims.values()) > 100  # or the prover claimed next to nothing


@pytest.mark.exhaustive
@pytest.mark.parametrize("part", range(8))
def test_every_operator_of_torch_is_handled_soundly(part):
    assert sum(audit_operator(info, 24, 2) for info in op_infos()[part::8])


@pytest.mark.parametrize("name", WRONG_RULES)
def test_a_wrong_rule_is_caught(name, monkeypatch):
    monkeypatch.setitem(RULES, name, WRONG_RULES[name])
    with pytest.raises(Unsound):
        for info in op_infos():
            if info.name == name:
                audit_operator(info, 24, 4)
