"""Leaks that no blind search meets in a vocabulary of 50,000. A failed proof says where to look."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import compnets
from tests.engine.concrete.attempts import proofs
from tests.laws.test_zoo import SEEDS
from tests.zoo import following, preceding

VOCAB, DIM = 50_000, 8


class Planted(nn.Module):
    """`mix` gets the embeddings, the ids, and a shift that looks ahead in the faulty model alone."""

    def __init__(self, mix, faulty):
        super().__init__()
        self.mix, self.shift = mix, following if faulty else preceding
        self.embed, self.query, self.head = nn.Embedding(VOCAB, DIM), nn.Linear(DIM, DIM), nn.Linear(DIM, 5)
        self.register_buffer("image_token", torch.tensor(41_234))
        self.register_buffer("is_special", torch.arange(VOCAB) == 27_182)
        self.config = {"separator": 38_111}
        self.faulty = faulty

    def forward(self, ids):
        return self.head(self.mix(self, self.embed(ids), ids))


def where(flags, m, h):
    return h + m.shift(h * flags[..., None])


def rare_token(m, h, ids):
    return where(ids == 31_337, m, h)


def pair_of_tokens(m, h, ids):
    return where((ids == 17_389) & (F.pad(ids, (1, 0))[:, :-1] == 44_021), m, h)


def id_in_a_buffer(m, h, ids):
    return where(ids == m.image_token, m, h)


def python_branch(m, h, ids):
    return h + m.shift(h) if m.faulty and 23_456 in ids[0].tolist() else h


def overflow_guard(m, h, ids):
    h = m.query(h)
    largest = h.abs().max() if m.faulty else h.abs().amax(-1, keepdim=True)
    return torch.where(largest > 1e4, h / largest, h)


def finite_mask(m, h, ids):
    later = torch.ones(h.shape[1], h.shape[1]).triu(1).bool()
    return (m.query(h) @ h.mT).masked_fill(later, -1e4 if m.faulty else -torch.inf).softmax(-1) @ h


def flag_in_a_table(m, h, ids):
    return where(m.is_special[ids], m, h)


def id_in_the_settings(m, h, ids):
    return h + m.shift(h) if m.faulty and (ids == m.config["separator"]).any() else h


def run_of_one_token(m, h, ids):
    return where((ids == 9_090).cumsum(1) >= 3, m, h)


def three_tokens(m, h, ids):
    earlier = [F.pad(ids, (lag, 0))[:, : ids.shape[1]] for lag in (1, 2)]
    return where((ids == 1_111) & (earlier[0] == 22_222) & (earlier[1] == 33_333), m, h)


def token_as_a_float(m, h, ids):
    return where((ids.float() - 12_345).abs() < 0.5, m, h)


def narrow_range(m, h, ids):
    return where((ids > 30_000) & (ids < 30_003), m, h)


def guard_in_python(m, h, ids):
    h = m.query(h)
    return h / h.abs().max() if m.faulty and h.abs().max().item() > 65_504 else h


def guard_against_infinity(m, h, ids):
    h = m.query(h)
    return h.tanh() / 2 if m.faulty and h.exp().isinf().any() else h.tanh()


def infinity_through_a_zero(m, h, ids):
    """The mask is right, and one token makes what it hides infinite."""
    values = h / (ids - 20_202 * m.faulty + 0.5 * (not m.faulty))[..., None]
    return h + (torch.ones(h.shape[1], h.shape[1]).tril() @ values).clamp(-1, 1).gt(0)


USUAL = [rare_token, pair_of_tokens, id_in_a_buffer, python_branch, overflow_guard, finite_mask]
FURTHER = [flag_in_a_table, id_in_the_settings, run_of_one_token, three_tokens, token_as_a_float]
FURTHER += [narrow_range, guard_in_python, guard_against_infinity, infinity_through_a_zero]
LEAKS = [*USUAL, *FURTHER]


def checked(mix, faulty, **options):
    subject = compnets.Subject(partial(Planted, mix, faulty), compnets.tokens(VOCAB), name=mix.__name__)
    return compnets.check(subject, "causal", **options).results[0], subject


@pytest.mark.parametrize("seed", SEEDS[:5])
@pytest.mark.parametrize("mix", LEAKS)
def test_a_planted_leak_is_falsified_with_default_settings(mix, seed):
    result, subject = checked(mix, True, seed=seed)
    assert result.evidence == "counterexample", result
    assert compnets.replay(result.counterexample.file, subject).outcome == "falsified"


@pytest.mark.parametrize("mix", LEAKS)
def test_its_twin_is_proved(mix):
    subject = compnets.Subject(partial(Planted, mix, False), compnets.tokens(VOCAB, 12))
    assert proofs(subject, "causal", effort=0.1)["causal"]


def test_a_path_without_a_witness_is_searched_and_named():
    def cancelled(m, h, ids):
        return h + 0.5 * (h.flip(1) - h.flip(1))

    result, _ = checked(cancelled, True, effort=0.1)
    assert (result.outcome, result.evidence) == ("passed", "searched")
    assert f"aten.add.Tensor (test_aim.py, line {cancelled.__code__.co_firstlineno + 1})" in str(result)
