"""With one example call, each fault is caught, shrunk, located and replayed, and each twin passes."""

import pytest
import torch

import compnets
from tests.example_zoo import PAIRS
from tests.laws.test_zoo import SEEDS, twins


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", PAIRS)
def test_the_fault_is_caught(name, seed):
    pair = PAIRS[name]
    (result,) = compnets.check(pair.subject(faulty=True), [pair.law], seed=seed).results
    assert result.outcome == "falsified", result
    found = result.counterexample
    assert {axis: found.sizes[axis] for axis in pair.sizes} == pair.sizes, result
    assert pair.where in (None, found.submodule), result
    law = pair.law if "law=law" in found.replay else None
    assert compnets.replay(found.file, pair.subject(faulty=True), law=law).outcome == "falsified"


@pytest.mark.parametrize(("name", "seed", "effort"), twins(PAIRS))
def test_the_twin_passes(name, seed, effort):
    pair = PAIRS[name]
    compnets.check(pair.subject(faulty=False), [pair.law], seed=seed, effort=effort).raise_for_failure()


@pytest.mark.parametrize(("faulty", "outcome"), [(False, "passed"), (True, "falsified")])
def test_the_rounding_of_a_far_position_is_no_fault(faulty, outcome):
    """A whole number times a frequency rounds alike under any jitter, and so looks like a steady gap."""
    pair = PAIRS["RotaryOnQueriesAlone"]
    example = {
        "x": 5 * torch.randn(2, 9, 2, generator=torch.Generator().manual_seed(0)),
        "position_ids": torch.arange(5000, 5009).repeat(2, 1),
    }
    report = compnets.check(pair.subject(faulty, example=[example]), [pair.law], effort=0.2)
    assert report.outcome == outcome, report
