"""Each random operator of torch, with its draw frozen to one value: a quantile of its distribution."""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor

DROPOUTS = frozenset({"bernoulli", "native_dropout", "fused dropout"})
FUSED_RATES = ("dropout_p", "dropout")  # the argument by which attention and recurrent kernels take a rate


def without_dropout(name: str, drawn: Any, args: dict[str, Any]) -> Any:
    """Dropout as the identity, for comparing with a model from which a transform has removed it."""
    if name == "native_dropout":
        return args["input"].clone(), torch.ones_like(drawn[1])
    is_mask = drawn is args["self"] and isinstance(args.get("p"), float)
    return _fill(drawn, args["p"]) if is_mask else None


def _fill(drawn: Tensor, value: Tensor | float) -> Tensor:
    return drawn.copy_(value) if isinstance(value, Tensor) else drawn.fill_(value)


def _uniform(drawn: Tensor, q: float, args: dict[str, Any]) -> Tensor:
    low, high = args.get("from", 0.0), args.get("to", 1.0)
    return _fill(drawn, low + q * (high - low))


def _normal(drawn: Tensor, q: float, args: dict[str, Any]) -> Tensor:
    return _fill(drawn, args.get("mean", 0.0) + NormalDist().inv_cdf(q) * args.get("std", 1.0))


def _integer(drawn: Tensor, q: float, args: dict[str, Any]) -> Tensor:
    low = args.get("low", 0)
    return _fill(drawn, low + int(q * (args["high"] - low)))


def _bernoulli(drawn: Tensor, q: float, args: dict[str, Any]) -> Tensor:
    if drawn is args["self"] or "p" in args:  # a mask with a given rate
        return _fill(drawn, args.get("p", 0.5) > 0)
    return _fill(drawn, args["self"] > q)  # a sample from the model's own probabilities


def _dropout(drawn: Any, q: float, args: dict[str, Any]) -> Any:
    if args.get("train") is False or args["p"] >= 1:
        return drawn
    return args["input"] / (1 - args["p"]), torch.ones_like(drawn[1])


def _categorical(drawn: Tensor, q: float, args: dict[str, Any]) -> Tensor:
    if args["num_samples"] > 1 and not args.get("replacement"):
        return _fill(drawn, args["self"].topk(args["num_samples"]).indices)
    cumulative = args["self"].cumsum(-1)
    return _fill(drawn, (cumulative < q * cumulative[..., -1:]).sum(-1, keepdim=True))


def _leaky(drawn: Tensor, q: float, args: dict[str, Any]) -> Tensor:
    if not args.get("training"):
        return drawn
    low, high = args.get("lower", 1 / 8), args.get("upper", 1 / 3)  # torch's defaults
    return _fill(drawn, torch.nn.functional.leaky_relu(drawn / args["noise"], low + q * (high - low)))


FREEZERS: dict[str, Callable[[Any, float, dict[str, Any]], Any]] = {
    **dict.fromkeys(("rand", "rand_like", "uniform"), _uniform),
    **dict.fromkeys(("randn", "randn_like", "normal"), _normal),
    **dict.fromkeys(("randint", "randint_like"), _integer),
    "bernoulli": _bernoulli,
    "native_dropout": _dropout,
    "multinomial": _categorical,
    "rrelu_with_noise": _leaky,
    "exponential": lambda drawn, q, args: _fill(drawn, -math.log1p(-q) / args.get("lambd", 1.0)),
}
