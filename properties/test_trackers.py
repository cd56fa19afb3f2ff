"""The state trackers: what holds at any weights, and what the projected tracker learns."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import compnets
from compnets.models import TRACKERS, ProjectedTracker
from compnets.protocols import HeldOutPair, falsify

pytestmark = pytest.mark.tracker

# A prototype readout acts on each position alone, so one model with it stands for all.
NAMES = [name for name in TRACKERS if not name.endswith("-prototype") or name == "bag-prototype"]
GROUP_LAWS = [law("S3xS3") for law in (compnets.Homomorphism, compnets.Relations, compnets.Commutators)]


@compnets.parametrize_with_laws([compnets.load(name) for name in NAMES], effort=0.25)
def test_declared_laws(case):
    case.run()


@given(seed=st.integers(0, 2**32), length=st.integers(1, 70), training=st.booleans())
def test_the_parallel_scan_is_the_step_form(seed, length, training):
    torch.manual_seed(seed)
    model, tokens = ProjectedTracker(3, 10).double().train(training), torch.randint(3, (4, length))
    torch.testing.assert_close(model(tokens), model.stream(tokens)[0])


@given(seed=st.integers(0, 2**32))
def test_a_step_keeps_the_rotations_orthogonal_and_the_prototypes_unit(seed):
    torch.manual_seed(seed)
    model = ProjectedTracker(4, 36)
    before, optimizer = model.rotations.detach().clone(), model.make_optimizer()
    model.training_loss(torch.randint(4, (8, 5)), torch.randint(36, (8, 5))).backward()
    optimizer.step()
    assert not torch.equal(model.rotations, before)
    torch.testing.assert_close(
        model.rotations @ model.rotations.mT, torch.eye(32).expand(4, 32, 32), atol=1e-5, rtol=0
    )
    torch.testing.assert_close(model.prototypes.norm(dim=1), torch.ones(36))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tracker")
    falsify(HeldOutPair({"projected": ProjectedTracker}, horizons=[9], seeds=1), folder).raise_for_failure()
    model = ProjectedTracker(4, 36)
    model.load_state_dict(load_file(folder / "cells/projected/seed-0/weights.safetensors"))
    return model


@pytest.mark.parametrize("law", GROUP_LAWS, ids=lambda law: law.name)
def test_a_trained_tracker_is_certified(trained, law):
    report = compnets.check(compnets.Subject(trained, compnets.tokens(4)), [law])
    report.raise_for_failure()
    assert report.results[0].searched["certified"]


@pytest.mark.parametrize("law", GROUP_LAWS, ids=lambda law: law.name)
def test_an_untrained_tracker_is_falsified(law, tmp_path, monkeypatch):
    monkeypatch.setenv("COMPNETS_HOME", str(tmp_path))
    (result,) = compnets.check(compnets.load("projected"), [law]).results
    assert (result.outcome, result.searched["method"]) == ("falsified", "certificate")
