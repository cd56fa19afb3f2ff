"""The torus decoders."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import compnets
from compnets.models import TorusTransformer, TorusTransport

pytestmark = pytest.mark.loops

TRANSPORT, TRANSFORMER = compnets.load("torus-transport"), compnets.load("torus-transformer")


@pytest.mark.functoriality
@compnets.parametrize_with_laws(TRANSPORT, [compnets.Functorial(exact=True)])
def test_transport_is_a_strict_monoidal_functor(case):
    (result,) = case.run().results
    assert result.parts == {"unit": "passed", "composition": "passed"}


@pytest.mark.functoriality
def test_attention_is_not_functorial(tmp_path, monkeypatch):
    """The gate's broken twin: a law that passed everything would fail here."""
    monkeypatch.setenv("COMPNETS_HOME", str(tmp_path))
    (result,) = compnets.check(TRANSFORMER, ["functorial"]).results
    assert result.outcome == "falsified"
    assert (result.counterexample.part, result.counterexample.length) == ("composition", 2)


@compnets.parametrize_with_laws([TRANSPORT, TRANSFORMER])
def test_declared_laws(case):
    case.run()


def decode(make, seed, scale, word):
    torch.manual_seed(seed)
    model = make().eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += scale * torch.randn_like(weight)
        return model(torch.tensor([word]))[0].double().numpy()


def words(longest):
    drawn = st.tuples(st.integers(1, longest), st.integers(0, 2**32))
    return drawn.map(lambda pair: np.random.default_rng(pair[1]).integers(4, size=pair[0]).tolist())


@pytest.mark.parametrize(("make", "longest"), [(TorusTransport, 300), (lambda: TorusTransformer(16, 1), 12)])
@given(seed=st.integers(0, 2**32), scale=st.sampled_from([0, 0.1, 1, 100]), data=st.data())
def test_a_word_decodes_to_a_based_loop_of_its_class(make, longest, seed, scale, data):
    word = data.draw(words(longest))
    points = decode(make, seed, scale, word)
    x, y, z = np.concatenate([points, points[:1]]).T
    assert points.shape == (32 * len(word), 3)
    assert points[0] == pytest.approx([2.8, 0, 0], abs=1e-6)
    assert np.hypot(np.hypot(x, y) - 2, z) == pytest.approx(0.8, abs=1e-5)
    angles = np.unwrap([np.arctan2(y, x), np.arctan2(z, np.hypot(x, y) - 2)])
    assert np.abs(np.diff(angles)).max() < math.pi / 2
    turns = [word.count(0) - word.count(2), word.count(1) - word.count(3)]
    assert angles[:, -1] / (2 * math.pi) == pytest.approx(turns, abs=1e-4)


@given(seed=st.integers(0, 2**32), word=words(40))
def test_the_inverse_word_runs_the_loop_backwards(seed, word):
    forwards = decode(TorusTransport, seed, 1, word)
    backwards = decode(TorusTransport, seed, 1, [(letter + 2) % 4 for letter in reversed(word)])
    assert np.array_equal(backwards, np.roll(forwards[::-1], 1, axis=0))
