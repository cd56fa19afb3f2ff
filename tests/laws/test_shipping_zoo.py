"""Each fault of training and shipping is caught, located and replayed, and each twin passes."""

import pytest

import compnets
from tests.laws.test_zoo import SEEDS, twins
from tests.shipping_zoo import PAIRS


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", PAIRS)
def test_the_fault_is_caught(name, seed):
    pair = PAIRS[name]
    law = pair.law_for(faulty=True)
    (result,) = compnets.check(pair.subject(faulty=True), [law], seed=seed).results
    assert result.outcome == "falsified", result
    found = result.counterexample
    assert pair.where in (None, found.submodule), result
    assert pair.says in result.message, result
    own = law if "law=law" in found.replay else None
    assert compnets.replay(found.file, pair.subject(faulty=True), law=own).outcome == "falsified"


@pytest.mark.parametrize(("name", "seed", "effort"), twins(PAIRS))
def test_the_twin_passes(name, seed, effort):
    pair = PAIRS[name]
    compnets.check(
        pair.subject(faulty=False), [pair.law_for(faulty=False)], seed=seed, effort=effort
    ).raise_for_failure()
