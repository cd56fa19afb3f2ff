"""Every faulty model is caught by its smallest counterexample, and every twin passes."""

from dataclasses import replace

import pytest

import compnets
from tests.zoo import PAIRS

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(1, 20))]


def twins(pairs):
    """A pass costs far more than a counterexample, so further seeds and the full effort take hours."""
    every = [
        pytest.param(name, seed, 1, marks=pytest.mark.exhaustive) for name in pairs for seed in range(20)
    ]
    return [*((name, 0, 0.3) for name in pairs), *every]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", PAIRS)
def test_the_fault_is_caught(name, seed):
    pair = PAIRS[name]
    (result,) = compnets.check(pair.subject(faulty=True), [pair.law], seed=seed).results
    assert result.outcome == "falsified", result
    found = result.counterexample
    assert pair.length in (None, found.length) and pair.batch in (None, found.batch), result
    law = pair.law if "law=law" in found.replay else None
    assert compnets.replay(found.file, pair.subject(faulty=True), law=law).outcome == "falsified"


@pytest.mark.parametrize(("name", "seed", "effort"), twins(PAIRS))
def test_the_twin_passes(name, seed, effort):
    pair = PAIRS[name]
    compnets.check(pair.subject(faulty=False), [pair.law], seed=seed, effort=effort).raise_for_failure()


def test_a_fault_under_either_sense_of_a_mask_is_replayed_without_its_role():
    subject = replace(PAIRS["PoolsOverPadding"].subject(faulty=True), roles={})
    (result,) = compnets.check(subject, "padding-invariant").results
    assert compnets.replay(result.counterexample.file, subject).outcome == "falsified"
