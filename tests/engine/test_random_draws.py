"""Random draws neither hide a fault nor make one."""

import pytest
import scipy.stats  # noqa: F401 (once, and not in each forked check)
import torch
from torch import nn
from torch.nn import functional as F

import compnets
from compnets.engine.sandbox.dispatch import operator_name
from compnets.engine.sandbox.frozen_draws import FREEZERS, is_fused, is_random
from compnets.engine.sandbox.rewriter import Rewriter

WIDTH = 4


class Net(nn.Module):
    def __init__(self, *steps):
        super().__init__()
        self.first, self.steps = nn.Linear(WIDTH, WIDTH), steps
        self.parts = nn.ModuleList(step for step in steps if isinstance(step, nn.Module))

    def forward(self, x):
        h = self.first(x)
        for step in self.steps:
            h = step(h)
        return h


def result(law, *steps):
    subject = compnets.Subject(Net(*steps), compnets.features(WIDTH, min_len=4, max_len=12))
    law = f"{law},modes=eval" if isinstance(law, str) else law  # these draw in either mode
    return compnets.check(subject, [law], effort=0.02).results[0]


def sparse_attention(sample, size=1.0):
    """Informer's: the queries that stand out against a few sampled keys are chosen among all of time."""

    def attend(h):
        scores = h @ h[:, sample(h.shape[1])].mT
        chosen = (scores.amax(-1) - scores.mean(-1)).topk(2).indices
        return h + size * h * h.new_zeros(h.shape[:2]).scatter(1, chosen, 1.0)[..., None]

    return attend


def three_keys(length):
    return torch.randint(length, (3,))


def mean_for_what_is_dropped(h):
    kept = torch.empty_like(h).bernoulli_(0.7)
    return kept * h + (1 - kept) * h.mean(1, keepdim=True)


def hashed_by_random_planes(h):
    planes = torch.randn(WIDTH, 2).to(h)
    buckets = (h @ planes).argmax(-1)
    return h * (buckets[:, :, None] == buckets[:, None]).to(h.dtype).mean(-1, keepdim=True)


class Experts(nn.Module):
    """Tokens are sorted by expert, so which draw a token gets depends on all the others."""

    def __init__(self, noise, *, apart=False):
        super().__init__()
        self.gate, self.noise, self.apart = nn.Linear(WIDTH, 3), noise, apart

    def forward(self, h):
        rows = h.flatten(0, 1)
        choice = (self.gate(rows) + 0.3 * torch.randn(len(rows), 3).to(h)).argmax(-1)
        order = choice.argsort(stable=True)
        groups = rows[order].split(choice.bincount(minlength=3).tolist() if self.apart else len(rows))
        done = torch.cat([self.noise(group.tanh()) for group in groups])
        return h + (done * (1 + choice[order, None]))[order.argsort()].view_as(h)


def dropout(h):
    return F.dropout(h, 0.3)


LEAKS = {
    "randint": [sparse_attention(three_keys)],
    "faintly": [sparse_attention(three_keys, 1e-4)],
    "scaled rand": [sparse_attention(lambda length: (length * torch.rand(3)).long())],
    "multinomial": [sparse_attention(lambda length: torch.ones(length).multinomial(3, replacement=True))],
    "amid dropout and experts": [dropout, sparse_attention(three_keys), Experts(dropout, apart=True)],
    "dropped": [mean_for_what_is_dropped],
    "hashed": [hashed_by_random_planes],
    "shuffled": [lambda h: h[:, torch.randperm(h.shape[1])]],
}


@pytest.mark.parametrize("name", LEAKS)
def test_a_leak_that_needs_unequal_draws_is_falsified(name):
    found = result("causal", *LEAKS[name])
    assert found.outcome == "falsified", str(found)


def test_behind_experts_it_is_no_pass():
    found = result("causal", Experts(dropout, apart=True), sparse_attention(three_keys))
    assert found.outcome in ("falsified", "inconclusive"), str(found)


def sampled_from_the_past(h):
    steps = torch.arange(h.shape[1])
    return h + h[:, (torch.rand(len(steps)) * (steps + 1)).long()]


NOISES = {
    "dropout": [dropout],
    "stochastic depth": [lambda h: h + h.tanh() * (torch.rand(len(h), 1, 1) > 0.3)],
    "a variational code": [lambda h: torch.distributions.Normal(h, h.sigmoid()).rsample()],
    "dropout among sorted tokens": [dropout, Experts(dropout), Experts(dropout)],
    "noise on sorted tokens": [Experts(lambda h: h * torch.rand(len(h), 1))],
    "dropout in each expert": [Experts(dropout, apart=True), dropout],
    "poisson": [lambda h: h + torch.poisson(3 * h.sigmoid())],
    "gamma": [lambda h: torch.distributions.Gamma(h.sigmoid() + 0.5, 1.0).rsample()],
    "dirichlet": [lambda h: torch.distributions.Dirichlet(h.sigmoid() + 0.5).rsample()],
    "binomial": [lambda h: h + torch.distributions.Binomial(5, h.sigmoid()).sample()],
    "fills": [lambda h: h + torch.empty_like(h).log_normal_() * torch.empty_like(h).geometric_(0.5)],
    "rrelu": [lambda h: F.rrelu(h, training=True)],
}


@pytest.mark.parametrize("law", ["causal", "prefix-stable"])
@pytest.mark.parametrize("name", NOISES)
def test_noise_is_no_fault(name, law):
    found = result(law, *NOISES[name])
    assert found.outcome == "passed", str(found)
    assert bool(found.searched["frozen"]) == any("frozen" in each for each in found.not_checked)


def test_keys_that_are_sampled_from_the_past_are_no_fault():
    assert result("causal", sampled_from_the_past).outcome == "passed"


@pytest.mark.parametrize("name", ["poisson", "gamma", "fills"])
def test_a_fault_beside_such_noise_is_still_found(name):
    assert (
        result("prefix-stable", lambda h: h + h.mean(1, keepdim=True), *NOISES[name]).outcome == "falsified"
    )


def test_every_operator_that_torch_calls_random_can_be_frozen():
    missing = set()
    for name in torch._C._dispatch_get_all_op_names():
        library, _, rest = name.partition("::")
        if library != "aten" or torch._C._dispatch_has_kernel_for_dispatch_key(
            name, "CompositeImplicitAutograd"
        ):
            continue
        packet, _, overload = rest.partition(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        if is_random(operator) and not is_fused(operator):
            missing |= {operator_name(operator)} - FREEZERS.keys()
    assert not missing


@pytest.mark.parametrize("quantile", [0.2, 0.9])
@pytest.mark.parametrize(
    "draw",
    [
        lambda n: torch.empty(n).cauchy_(1, 2),
        lambda n: torch.empty(n).log_normal_(0.5, 0.3),
        lambda n: torch.empty(n).geometric_(0.3),
        lambda n: torch.empty(n).exponential_(2),
        lambda n: torch.empty(n).random_(3, 10),
        lambda n: torch.empty(n).random_(7),
        lambda n: torch.empty(n).uniform_(-1, 3),
        lambda n: torch.normal(torch.ones(n), 2.0),
        lambda n: torch.poisson(torch.full((n,), 4.0)),
        lambda n: torch.binomial(torch.full((n,), 9.0), torch.full((n,), 0.3)),
        lambda n: torch._standard_gamma(torch.full((n,), 2.5)),
    ],
)
def test_a_frozen_draw_is_that_quantile_of_the_real_ones(draw, quantile):
    torch.manual_seed(0)
    real = draw(100_000).quantile(quantile)
    with Rewriter(None, quantile):
        frozen = draw(3)
    torch.testing.assert_close(frozen, real.expand(3), rtol=0.03, atol=0.03)


def test_a_random_operator_of_another_library_accuses_nobody():
    with torch.library._scoped_library("compnets_test", "FRAGMENT") as library:
        library.define("shake(Tensor x) -> Tensor", tags=torch.Tag.nondeterministic_seeded)
        library.impl("shake", lambda x: x + torch.rand_like(x), "CPU")
        law = compnets.PermutationEquivariant("time", modes="eval")
        found = result(law, lambda h: torch.ops.compnets_test.shake(h))
    assert found.outcome == "inconclusive", str(found)
