"""What a compiled decoder guarantees at every weight, and what attention cannot."""

import math
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import compnets
from compnets.models import DECODERS, LoopDecoder, TransportAttention
from compnets.protocols import fit_curves
from compnets.strategies import loop_words

pytestmark = pytest.mark.loops

SCENE = [
    ("a", [3, 0], 1),
    ("b", [6, 0], 1.5),
    ("c", [3, 2.1], 1),
]  # b hides behind a, and c nearly touches it
SPECS = {name: name for name in ("circle", "torus", "torus-3", "wedge", "wedge-5", "klein", "rp2", "genus-2")}
SPECS["dihedral"] = "<a, b | a^2 = b^3 = (ab)^2 = 1>"
SPECS["obstacles"] = {
    "space": "obstacles",
    "base": [0, 0],
    "obstacle": [{"name": name, "centre": centre, "radius": radius} for name, centre, radius in SCENE],
}
WITH_RELATIONS = {
    "torus": "abAB",
    "torus-3": "acAC",
    "klein": "baBa",
    "rp2": "aa",
    "genus-2": "abABcdCD",
    "dihedral": "abab",
}

seeds, scales = st.integers(0, 2**32), st.sampled_from([0, 0.1, 1, 100, 1e30])
few = settings(max_examples=12)


@cache
def compiled(space):
    return LoopDecoder(SPECS[space]).requires_grad_(False)


def at_weights(space, seed, scale):
    decoder = compiled(space)
    torch.manual_seed(seed)
    for weight in decoder.parameters():
        weight.copy_(scale * torch.randn_like(weight))
    return decoder


def random_word(decoder, seed, length):
    letters = [form for name in decoder.generators for form in (name, name.upper())]
    return "".join(np.random.default_rng(seed).choice(letters, length))


def inverse(word):
    return word[::-1].swapcase()


def assert_guarantees(decoder, word):
    curve, cut = decoder.decode(word), len(word) // 3
    assert torch.equal(curve, torch.cat([decoder.decode(word[:cut]), decoder.decode(word[cut:])]))
    assert decoder.decode("").shape == (0, decoder.dim)
    assert torch.equal(decoder.decode(inverse(word)), curve.flip(0).roll(1, dims=0))
    assert (curve[:: decoder.points_per_letter] == curve[0]).all()
    # The reader abstains off the space and on a step of pi/2, so this is also continuity.
    found = decoder.read(curve, tolerance=1e-4)
    assert found is not None and decoder.equal(found, word)


@pytest.mark.functoriality
@compnets.parametrize_with_laws(compnets.load("torus-transport"), [compnets.Functorial(exact=True)])
def test_transport_is_a_strict_monoidal_functor(case):
    (result,) = case.run().results
    assert result.parts == {"unit": "passed", "composition": "passed"}


@pytest.mark.functoriality
@compnets.parametrize_with_laws(
    [
        compnets.Subject(partial(LoopDecoder, SPECS[name]), compnets.tokens(vocab), name=name)
        for name, vocab in (("wedge", 4), ("klein", 4), ("rp2", 2), ("genus-2", 8), ("obstacles", 6))
    ],
    [compnets.Functorial(exact=True)],
    effort=0.2,
)
def test_so_is_every_compiled_decoder(case):
    case.run()


@pytest.mark.functoriality
@pytest.mark.parametrize("space", SPECS)
@few
@given(seed=seeds, scale=scales, length=st.sampled_from([1, 2, 7, 60, 1000]))
def test_the_guarantees_hold_at_any_weights(space, seed, scale, length):
    decoder = at_weights(space, seed, scale)
    assert_guarantees(decoder, random_word(decoder, seed, length))


@pytest.mark.parametrize("name", ["sorting", "frame-flipping", "transformer-based"])
def test_a_decoder_that_reads_its_neighbours_loses_them(refuted, name):
    torch.manual_seed(0)
    refuted(
        assert_guarantees, st.just(DECODERS[name]("klein").requires_grad_(False)), loop_words("ab", min_len=3)
    )


@pytest.mark.functoriality
@pytest.mark.parametrize("space", SPECS)
def test_the_guarantees_survive_training(space):
    teacher, student = at_weights(space, 0, 0.05), LoopDecoder(SPECS[space])
    curves = [(name, teacher.decode(name)) for name in teacher.generators]
    before = sum(float((student.decode(name).detach() - c).square().sum(1).mean()) for name, c in curves)
    assert fit_curves(student, curves, steps=40) < before / len(curves) / 2
    assert_guarantees(student.requires_grad_(False), random_word(student, 0, 1000))


@pytest.mark.functoriality
@pytest.mark.parametrize("space", WITH_RELATIONS)
@few
@given(seed=seeds, scale=st.sampled_from([0, 0.02, 0.1]))
def test_a_homotopy_joins_equal_words_within_their_class(space, seed, scale):
    decoder = at_weights(space, seed, scale)
    u, v, w = (random_word(decoder, seed + index, 2) for index in range(3))
    first, second = u + v + WITH_RELATIONS[space] + inverse(v) + w, u + w
    frames = decoder.deform(first, second, steps=3)
    assert torch.equal(frames[0], decoder.decode(first)) and torch.equal(frames[-1], decoder.decode(second))
    for frame in frames:
        assert torch.equal(frame[0], frames[0][0])
        assert decoder.equal(decoder.read(frame), second)


@pytest.mark.functoriality
@pytest.mark.parametrize("space", WITH_RELATIONS)
@pytest.mark.parametrize("scale", [0, 1, 100])
def test_a_disc_meets_its_boundary_at_any_weights(space, scale):
    """The frames next to the two ends come as close to those ends as one likes."""
    decoder, relator = at_weights(space, 0, scale), WITH_RELATIONS[space]
    first, second = relator[: len(relator) // 2], inverse(relator[len(relator) // 2 :])
    frames = decoder.deform(first, second, steps=1000)
    for end, beside in ((frames[0], frames[1]), (frames[-1], frames[-2])):
        assert torch.cdist(end, beside).min(1).values.max() < 0.15


def affine(word):
    """The Klein bottle's group as motions of the plane, with no rewriting."""
    matrices = {
        "a": np.array([[1, 0, 1], [0, 1, 0], [0, 0, 1]]),
        "b": np.array([[-1, 0, 0], [0, 1, 1], [0, 0, 1]]),
    }
    matrices |= {name.upper(): np.linalg.inv(matrix).round() for name, matrix in matrices.items()}
    return np.linalg.multi_dot([np.eye(3), np.eye(3), *map(matrices.get, word)]).tolist()


@given(loop_words("ab", max_len=6), loop_words("ab", max_len=6))
def test_klein_words_are_equal_as_motions_are(first, second):
    decoder = compiled("klein")
    assert decoder.equal(first, second) == (affine(first) == affine(second))
    assert affine(decoder.read(at_weights("klein", 0, 1).decode(first))) == affine(first)


@few
@given(seed=seeds, scale=scales)
def test_paths_wind_as_asked_and_touch_no_obstacle(seed, scale):
    decoder = at_weights("obstacles", seed, scale)
    word = random_word(decoder, seed, 9)
    points = decoder.decode(word).numpy() @ [1, 1j]
    dense = np.linspace(points, np.roll(points, -1), 50).T.ravel()
    for name, centre, radius in SCENE:
        seen = np.append(dense, dense[0]) - complex(*centre)
        assert np.abs(seen).min() > radius
        turns = np.angle(seen[1:] / seen[:-1]).sum() / math.tau
        assert turns == pytest.approx(word.count(name) - word.count(name.upper()), abs=1e-6)


@pytest.mark.functoriality
@pytest.mark.parametrize(
    "name", ["transformer", "transformer-wc", "transport-attention", "sequential", "sorting"]
)
def test_mixing_is_falsified_at_generic_weights(name, tmp_path, monkeypatch):
    """Theorems 4.1 and F.2, and the gate's broken twins: a law that passed everything would fail here."""
    monkeypatch.setenv("COMPNETS_HOME", str(tmp_path))
    (result,) = compnets.check(compnets.load(f"torus-{name}"), ["functorial"]).results
    assert result.outcome == "falsified"
    assert (result.counterexample.part, result.counterexample.length) == ("composition", 2)


@pytest.mark.functoriality
@compnets.parametrize_with_laws(compnets.load("klein-segment-masked"), ["functorial"], effort=0.2)
def test_attention_within_segments_composes(case):
    case.run()


@compnets.parametrize_with_laws(
    [
        replace(compnets.load(name), inputs=compnets.tokens(4, max_len=8))
        for name in ("klein-homotopy", "klein-cover", "wedge-sequential")
    ],
    effort=0.1,
)
def test_declared_laws(case):
    case.run()


@pytest.mark.parametrize("name", ["cover", "transformer-wc", "transformer-based", "transport-attention"])
@few
@given(seed=seeds, word=loop_words("ab", min_len=1, max_len=12))
def test_the_winding_constraint_holds_without_composition(name, seed, word):
    torch.manual_seed(seed)
    decoder = DECODERS[name]("klein").requires_grad_(False)
    for weight in decoder.parameters():
        weight += torch.randn_like(weight)
    assert decoder.equal(decoder.read(decoder.decode(word)), word)


def test_flipping_the_frame_leaves_the_class():
    decoder = DECODERS["frame-flipping"]("klein")
    assert decoder.equal(decoder.read(decoder.decode("ba")), "ba") is False


def attention_by_definition(layer, hidden, transport):
    """Definition G.1, pair by pair: `transport(p, q)` is the matrix that carries key q to position p."""
    query, key, value = layer.query(hidden), layer.key(hidden), layer.value(hidden)
    count = range(len(hidden))
    scores = torch.tensor([[query[p] @ transport(p, q) @ key[q] for q in count] for p in count])
    return layer.out((scores / math.sqrt(hidden.shape[1])).softmax(-1) @ value)


def rotations(angles):
    return torch.block_diag(*(torch.matrix_exp(a * torch.tensor([[0, -1], [1, 0]]).double()) for a in angles))


@few
@given(seed=seeds)
def test_transport_attention_does_not_depend_on_the_decomposition(seed):
    torch.manual_seed(seed)
    layer = TransportAttention(8, 1, 3).double().requires_grad_(False)
    layer.angles.normal_()
    hidden, positions = torch.randn(5, 8).double(), torch.randint(-3, 4, (5, 3))

    def transport(p, q):
        powers = [
            rotations(a).matrix_power(int(n))
            for a, n in zip(layer.angles, positions[q] - positions[p], strict=True)
        ]
        return torch.linalg.multi_dot([powers[index] for index in torch.randperm(3)])

    expected = attention_by_definition(layer, hidden, transport)
    torch.testing.assert_close(layer(hidden[None], positions[None])[0], expected)
    torch.testing.assert_close(layer(hidden[None], positions[None] + torch.tensor([7, -2, 40]))[0], expected)


def test_transport_attention_on_the_integers_is_rope():
    layer, hidden = TransportAttention(8, 1, 1).double().requires_grad_(False), torch.randn(6, 8).double()
    rates = 10_000 ** (-torch.arange(0, 8, 2).double() / 8)
    expected = attention_by_definition(
        layer, hidden, lambda p, q: rotations(p * rates).T @ rotations(q * rates)
    )
    torch.testing.assert_close(
        layer(hidden[None], torch.arange(6).view(1, 6, 1))[0], expected, atol=1e-6, rtol=0
    )
