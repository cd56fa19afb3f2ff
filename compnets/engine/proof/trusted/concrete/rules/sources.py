"""Operators that make values from nothing: fresh memory and random draws."""

from compnets.engine.proof.trusted.concrete.call import Call, Rule
from compnets.engine.proof.trusted.concrete.rules import layers
from compnets.engine.proof.trusted.concrete.shadow import UNINITIALISED, UNKNOWN, Shadow, union

# These use only the shape and type of the tensor that they are given.
SHAPE_ONLY = frozenset({"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"})
EMPTY = frozenset(
    {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
)


def _fresh(call: Call) -> Shadow:
    return UNINITIALISED


def _unit_draw(call: Call) -> Shadow:
    """Its bounds settle `rand() < 0`, which is how layer drop is turned off."""
    return UNKNOWN if call.output.is_complex() else UNKNOWN.between(0, 1)


def _draw(call: Call) -> Shadow:
    """Parameters are read element by element. `x.bernoulli_(p)` and `randn_like(x)` do not read x."""
    ignores_first = call.operator._schema.name.endswith(("_", "_like"))
    return union(*(call.of(tensor) for tensor in call.operands[ignores_first:]))


def _dropout(call: Call) -> list[Shadow]:
    """CUDA's kernel, which the CPU writes as a product. A zero stays zero, dropped or scaled."""
    given = call.of(call.first)
    return [given.labels().fixed(given.zero, 0.0), UNKNOWN]


# How far these move the generator depends on shapes alone. With any other, such as `poisson`, every later
# draw would depend on its operands, so it ends the proof.
DRAWS: dict[str, Rule] = {
    **dict.fromkeys(["rand", "rand_like"], _unit_draw),
    **dict.fromkeys(["randn", "randn_like", "randint", "randint_like", "randperm", "random"], _draw),
    **dict.fromkeys(["bernoulli", "normal", "uniform", "exponential"], _draw),
    "native_dropout": _dropout,
    **{name: layers.RULES[name] for name in ("_cudnn_rnn", "miopen_rnn")},
}

RULES: dict[str, Rule] = {**dict.fromkeys(EMPTY, _fresh), **DRAWS}
