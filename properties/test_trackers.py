"""The state trackers: what holds at any weights, and what the projected tracker learns."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import compnets
from compnets.algebra import Group
from compnets.models import TRACKERS, ProjectedTracker
from compnets.protocols import HeldOutPair, falsify
from compnets.strategies import groups, words

pytestmark = pytest.mark.tracker

# A prototype readout acts on each position alone, so one model with it stands for all.
# The readout tracker runs the projected one's train mode.
NAMES = [
    name for name in TRACKERS if not name.endswith(("-prototype", "-readout")) or name == "bag-prototype"
]
GROUP_LAWS = [law("S3xS3") for law in (compnets.Homomorphism, compnets.Relations, compnets.Commutators)]
SHORT = compnets.tokens(4, max_len=12)  # the step forms are slow on long words

few = settings(max_examples=25)


@compnets.parametrize_with_laws([replace(compnets.load(name), inputs=SHORT) for name in NAMES], effort=0.1)
def test_declared_laws(case):
    case.run()


@few
@given(seed=st.integers(0, 2**32), length=st.integers(1, 70), training=st.booleans())
def test_the_parallel_scan_is_the_step_form(seed, length, training):
    torch.manual_seed(seed)
    model, tokens = ProjectedTracker(3, 10).double().train(training), torch.randint(3, (4, length))
    torch.testing.assert_close(model(tokens), model.stream(tokens)[0])


@few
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


@few
@given(st.data(), groups(max_order=24), st.integers(0, 2**32))
def test_the_readout_tracker_skips_to_the_state_that_it_streams_to(data, group, seed):
    torch.manual_seed(seed)
    model = TRACKERS["projected-readout"](len(group.letters), len(group)).double().eval()
    first, second = (torch.tensor([data.draw(words(group, max_len=100))]) for _ in range(2))
    logits, state = model.stream(torch.cat([first, second], dim=1))
    torch.testing.assert_close(model.final_state(second, model.final_state(first)), state)
    torch.testing.assert_close(model.train()(first), logits[:, : first.shape[1]])


def roughly_right(group, seed):
    """The regular representation, whose prototypes are the axes, with noise on every weight."""
    torch.manual_seed(seed)
    model = TRACKERS["projected-readout"](len(group.letters), len(group), width=len(group)).eval()
    model.start, axes = group.identity, torch.eye(len(group))
    moves = torch.from_numpy(
        group.multiply([list(range(len(group)))], [[letter] for letter in group.letters])
    )
    model.prototypes.data = torch.nn.functional.normalize(axes + 0.03 * torch.randn_like(axes), dim=-1)
    left, _, right = torch.linalg.svd(axes[moves] + 0.03 * torch.randn_like(model.rotations))
    model.rotations.data = left @ right
    return model.requires_grad_(False)


def tracks_a_long_word(fitted, group, seed):
    model = roughly_right(group, seed)
    if fitted:
        model.finish_training()
    tokens = torch.randint(len(group.letters), (8, 3000))
    labels = model.stream(tokens[:, -1:], model.final_state(tokens[:, :-1]))[0][:, 0].argmax(-1)
    assert labels.tolist() == group.prefix_products(tokens)[:, -1].tolist()


@settings(max_examples=10)
@given(groups(max_order=12), st.integers(0, 2**32))
def test_the_polar_fit_makes_a_roughly_right_tracker_exact(group, seed):
    tracks_a_long_word(True, group, seed)


def test_without_it_the_errors_add_up(refuted):
    refuted(tracks_a_long_word, st.just(False), st.just(Group("A4")), st.integers(0, 2**32))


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
