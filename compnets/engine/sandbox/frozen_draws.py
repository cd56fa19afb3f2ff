"""Each random operator of torch, with its draw frozen to one value: a quantile of its distribution.

Torch's own tag says which operators are random, so one that has no entry here is still known to be.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor

from compnets.engine.sandbox.dispatch import operator_name

DROPOUTS = frozenset({"bernoulli", "native_dropout", "_fused_dropout", "fused dropout"})
RATES = ("dropout_p", "dropout")  # the argument by which attention and recurrent kernels take a rate
_NOT_DRAWS = frozenset({"_nested_tensor_softmax_with_shape"})  # tagged, though it draws nothing

Freezer = Callable[[Any, float, dict[str, Any]], Any]  # from the real draw, a quantile and the arguments


@cache
def is_random(operator: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in operator.tags and operator_name(operator) not in _NOT_DRAWS


@cache
def is_fused(operator: Any) -> bool:
    """Whether it makes dropout masks inside its kernel. The backward of such a layer often has no tag."""
    return any(argument.name in RATES for argument in operator._schema.arguments)


def without_dropout(name: str, drawn: Any, args: dict[str, Any]) -> Any:
    """Dropout as the identity, for comparing with a model from which a transform has removed it."""
    if name != "bernoulli":
        return args["input" if "input" in args else "self"].clone(), torch.ones_like(drawn[1])
    is_mask = drawn is args["self"] and isinstance(args.get("p"), float)
    return _fill(drawn, args["p"]) if is_mask else None


def _fill(drawn: Tensor, value: Tensor | float) -> Tensor:
    return drawn.copy_(value) if isinstance(value, Tensor) else drawn.fill_(value)


def _uniform(drawn: Tensor, q: float, args: dict[str, Any]) -> Tensor:
    low, high = args.get("from", 0.0), args.get("to", 1.0)
    return _fill(drawn, low + q * (high - low))


def _normal(drawn: Tensor, q: float, args: dict[str, Any]) -> Tensor:
    return _fill(drawn, args.get("mean", 0.0) + NormalDist().inv_cdf(q) * args.get("std", 1.0))


def _log_normal(drawn: Tensor, q: float, args: dict[str, Any]) -> Tensor:
    return _normal(drawn, q, {"mean": 1.0, "std": 2.0} | args).exp_()  # torch's defaults


def _cauchy(drawn: Tensor, q: float, args: dict[str, Any]) -> Tensor:
    return _fill(drawn, args.get("median", 0.0) + args.get("sigma", 1.0) * math.tan(math.pi * (q - 0.5)))


def _exponential(drawn: Tensor, q: float, args: dict[str, Any]) -> Tensor:
    return _fill(drawn, -math.log1p(-q) / args.get("lambd", 1.0))


def _geometric(drawn: Tensor, q: float, args: dict[str, Any]) -> Tensor:
    return _fill(drawn, math.ceil(math.log1p(-q) / math.log1p(-args["p"])))


def _integer(drawn: Tensor, q: float, args: dict[str, Any]) -> Tensor:
    low, high = args.get("low", args.get("from", 0)), args.get("high", args.get("to"))
    if high is None:  # `random_()` draws from all the whole numbers that its type holds
        if drawn.is_floating_point():
            high = 2 / torch.finfo(drawn.dtype).eps
        else:
            high = 2 if drawn.dtype == torch.bool else torch.iinfo(drawn.dtype).max
    return _fill(drawn, low + int(q * (high - low)))


def _permutation(drawn: Tensor, q: float, args: dict[str, Any]) -> Tensor:
    """The first or the last in order. The first alone would hide whatever the shuffle mixes."""
    return _fill(drawn, drawn.sort(descending=q > 0.5).values)


def _bernoulli(drawn: Tensor, q: float, args: dict[str, Any]) -> Tensor:
    if drawn is args["self"] or "p" in args:  # a mask with a given rate
        return _fill(drawn, args.get("p", 0.5) > 0)
    return _fill(drawn, args["self"] > q)  # a sample from the model's own probabilities


def _dropout(drawn: Any, q: float, args: dict[str, Any]) -> Any:
    if args.get("train") is False or args["p"] >= 1:
        return drawn
    return args["input"] / (1 - args["p"]), torch.ones_like(drawn[1])


def _fused_dropout(drawn: Any, q: float, args: dict[str, Any]) -> Any:
    return args["self"] / args["p"], torch.ones_like(drawn[1])  # here `p` is the share that is kept


def _categorical(drawn: Tensor, q: float, args: dict[str, Any]) -> Tensor:
    if args["num_samples"] > 1 and not args.get("replacement"):
        return _fill(drawn, args["self"].topk(args["num_samples"]).indices)
    cumulative = args["self"].cumsum(-1)
    return _fill(drawn, (cumulative < q * cumulative[..., -1:]).sum(-1, keepdim=True))


def _leaky(drawn: Any, q: float, args: dict[str, Any]) -> Any:
    if not args.get("training"):
        return drawn
    low, high = args.get("lower", 1 / 8), args.get("upper", 1 / 3)  # torch's defaults
    result, noise = drawn if isinstance(drawn, tuple) else (drawn, args["noise"])
    given = result / noise  # the input may have been overwritten
    _fill(noise, torch.where(given > 0, 1.0, low + q * (high - low)))  # backward reads the slopes here
    _fill(result, given * noise)
    return drawn


def _by_scipy(family: str, names: tuple[str, ...], drawn: Tensor, q: float, args: dict[str, Any]) -> Tensor:
    """Torch has no quantile function for these."""
    from scipy import stats

    parameters = [args[name].detach().cpu().double().numpy() for name in names]
    return _fill(drawn, torch.as_tensor(getattr(stats, family).ppf(q, *parameters)))


def _gamma(drawn: Tensor, q: float, args: dict[str, Any]) -> Tensor:
    return _by_scipy("gamma", ("self",), drawn, q, args).clamp_(min=torch.finfo(drawn.dtype).tiny)


def _dirichlet(drawn: Tensor, q: float, args: dict[str, Any]) -> Tensor:
    shares = _gamma(drawn, q, args)
    return shares.div_(shares.sum(-1, keepdim=True))


# These take as many numbers from the generator for one entry as for another, whatever their arguments hold.
# So two calls that draw at one shape get the same luck at each entry.
STEADY: dict[str, Freezer] = {
    **dict.fromkeys(("rand", "rand_like", "uniform"), _uniform),
    **dict.fromkeys(("randn", "randn_like", "normal", "normal_functional"), _normal),
    **dict.fromkeys(("randint", "randint_like", "random"), _integer),
    "randperm": _permutation,
    "log_normal": _log_normal,
    "cauchy": _cauchy,
    "exponential": _exponential,
    "geometric": _geometric,
    "bernoulli": _bernoulli,
    "native_dropout": _dropout,
    "_fused_dropout": _fused_dropout,
    "multinomial": _categorical,
}
FREEZERS: dict[str, Freezer] = {
    **STEADY,
    **dict.fromkeys(("rrelu_with_noise", "rrelu_with_noise_functional"), _leaky),
    "poisson": partial(_by_scipy, "poisson", ("self",)),
    "binomial": partial(_by_scipy, "binom", ("count", "prob")),
    "_standard_gamma": _gamma,
    "_sample_dirichlet": _dirichlet,
}
