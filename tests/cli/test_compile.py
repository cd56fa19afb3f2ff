"""Specs, words, curve files, and the commands that compile, decode and deform."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sympy.combinatorics import Permutation

from compnets import CompnetsError
from compnets.algebra.presentations import Presentation
from compnets.algebra.words import inverse, reduced
from compnets.models import DECODERS, LoopDecoder
from compnets.protocols import fit_curves
from compnets.tasks import chamfer, curve_loss

A5 = Presentation.parse("<a, b | a^2, b^3, (ab)^5>")


def scene(*obstacles, base=(0, 0)):
    tables = [f'[[obstacle]]\nname = "{n}"\ncentre = {list(c)}\nradius = {r}\n' for n, c, r in obstacles]
    Path("scene.toml").write_text(f'space = "obstacles"\nbase = {list(base)}\n' + "".join(tables))
    return "scene.toml"


def points(file):
    return np.loadtxt(file, delimiter=",", skiprows=1)


@pytest.mark.parametrize(
    ("spec", "title"),
    [
        ("<a, b | b a b^-1 = a^-1>", "Klein bottle"),
        ("⟨x, y ; x·y·x⁻¹ = y^{-1}⟩", "Klein bottle"),
        ("<a b c | [a,b], ac=ca, b*c*b**-1*C>", "3-torus"),
        ("<a, b>", "wedge of 2 circles"),
        ("<a | a = A>", "projective plane"),
        ("<a1, b1, a2, b2 | [a1,b1][a2,b2] = 1>", "surface of genus 2"),
        ("<a, b | a^2 = b^3>", "presentation complex"),
        ("Genus 1", "2-torus"),
        ({"generators": ["left", "up"], "relations": ["left up = up left"]}, "2-torus"),
    ],
)
def test_a_space_is_known_however_it_is_written(spec, title):
    decoder = LoopDecoder(spec)
    assert decoder._space.title == title
    word = " ".join([*decoder.generators, decoder.generators[0] + "^-3"])
    assert decoder.equal(decoder.read(decoder.decode(word)), word)


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("<a, b | a c>", "character 11: unknown letter 'c'"),
        ("<a, b | ab = ba", "expected '>' but found the end"),
        ("<a, b  ab = ba>", "expected '|'"),
        ("<a, b | ab = >", "expected a word"),
        ("<a, b | a^b>", "a power is a whole number"),
        ("<a, b | (ab^2>", "expected ')'"),
        ("<a, a | >", "'a' is given twice"),
        ("<a, A | >", "differ only in case"),
        ("< | >", "expected the name of a generator"),
        ("a, b | ab", "expected '<'"),
        ("<a | a^99999999999999999999999>", "limit of 100,000"),
        ("<a | " + "(" * 99 + "a" + ")" * 99 + ">", "nest deeper"),
        ("tours", "Did you mean 'torus'?"),
        ("torus-99", "from 1 to 16"),
        ("absent.toml", "cannot read absent.toml"),
        ([("a", (3, 0), 1), ("b", (4, 0), 1)], "'a' and 'b' overlap"),
        ([("a", (3, 0), 1), ("b", (5, 0), 1)], "'a' and 'b' touch"),
        ([("tree", (0.5, 0), 1)], "is inside the obstacle 'tree'"),
        ([("a", (3, 0), -1)], "the radius of obstacle 'a'"),
        ([("a", (3, 0), "nan")], "the radius of obstacle 'a'"),
        ([("a", (3, 0, 1), 1)], "the centre of obstacle 'a'"),
        ([("a", (3, 0), "one")], "not valid TOML"),
    ],
)
def test_a_bad_spec_is_refused_with_its_cause(cli, spec, cause):
    run = cli("compile", spec if isinstance(spec, str) else scene(*spec), "--out", "out")
    assert (run.status, cause in run.text) == (2, True), run.text
    assert not Path("out").exists()


@settings(max_examples=300)
@given(st.text("<>|,=^-()[]{} abAB1209⁻¹*;'e", max_size=24), st.booleans())
def test_any_text_parses_or_is_refused(text, framed):
    try:
        presentation = Presentation.parse(f"<a, b | {text}>" if framed else text)
    except CompnetsError as error:
        assert str(error)
    else:
        assert Presentation.parse(str(presentation)) == presentation


def test_names_of_several_letters():
    decoder = LoopDecoder({"generators": ["tree", "old mill", "t"]})
    assert decoder.tokens("tree Tree TREE old mill^-1 t").tolist() == [0, 3, 3, 4, 2]
    with pytest.raises(CompnetsError, match="put spaces"):
        LoopDecoder("<a, b, ab>").tokens("aba")


@settings(max_examples=100)
@given(*[st.lists(st.sampled_from([1, 2, -1, -2]), max_size=12).map(tuple)] * 2)
def test_derivations_agree_with_permutations_and_use_only_the_relators(first, second):
    images = {1: Permutation(4)(0, 1)(2, 3), 2: Permutation(0, 2, 4)}
    images |= {-letter: ~image for letter, image in images.items()}
    products = [math.prod(map(images.get, word), start=Permutation(4)) for word in (first, second)]
    derivation = A5.compare(first, second)
    assert derivation is not None and bool(derivation) == (products[0] == products[1])
    for move in derivation.moves() if derivation else ():
        end = move.position + len(move.old)
        assert first[move.position : end] == move.old
        first, loop = first[: move.position] + move.new + first[end:], move.old + inverse(move.new)
        if move.relator is None:
            assert not reduced(loop)
        else:
            cycle = A5.relators[move.relator][move.corner :] + A5.relators[move.relator][: move.corner]
            assert loop == (cycle if move.sense > 0 else inverse(cycle))
    assert not derivation or first == second


def test_a_surface_tells_a_commutator_from_the_identity():
    decoder = LoopDecoder("genus-2")
    assert (decoder.equal("abAB", "1"), decoder.equal("abAB", "dcDC")) == (False, True)


def test_the_readers_abstain():
    for space in ("torus", "wedge", "klein", "rp2", "genus-2"):
        decoder = LoopDecoder(space)
        curve = decoder.decode("aaa")
        assert decoder.read(curve + 0.1) is None and decoder.read(curve[::16]) is None


def test_compile_decode_deform_and_check(cli):
    assert cli("compile", "<a, b | b a b^-1 = a^-1>", "--out", "k").status == 0
    for word in ("a", "B", "aB"):
        assert cli("decode", "k", word, "--out", f"{word.encode().hex()}.csv").status == 0
    assert Path("61.csv").read_text().startswith("x,y,z,w\n")
    assert np.array_equal(points("6142.csv"), np.concatenate([points("61.csv"), points("42.csv")]))
    assert cli("deform", "k", "ba", "Ab", "--out", "h.csv", "--plot", "h.svg").status == 0
    assert set(points("h.csv")[:, 0]) == set(range(17)) and "<svg" in Path("h.svg").read_text()
    assert "not equal" in cli("deform", "k", "ba", "ab", "--out", "h.csv").err
    assert "character 3: unknown letter 'x'" in cli("decode", "k", "abx", "--out", "h.csv").err
    assert "holds no decoder" in cli("decode", "nowhere", "a", "--out", "h.csv").err
    assert cli("check", "k", "--law", "functorial", "--effort", "0.1").status == 0


def test_the_planner_is_near_the_tight_string_at_map_coordinates(cli):
    base = (500_000.25, 4_000_000.5)
    cli("compile", scene(("pond", (base[0] + 10, base[1]), 2), base=base), "--out", "p")
    cli("decode", "p", "pond", "--close", "--out", "loop.csv")
    loop = points("loop.csv")
    steps = np.diff(loop @ [1, 1j])
    assert tuple(loop[0]) == tuple(loop[-1]) == base
    berth = 2.3
    tight = 2 * math.sqrt(100 - berth**2) + berth * (math.tau - 2 * math.acos(berth / 10))
    assert np.abs(steps).sum() == pytest.approx(tight, rel=0.002)
    assert np.degrees(np.abs(np.angle(steps[1:] / steps[:-1]))).max() < 12


def test_the_shortest_path_keeps_its_class_and_skips_the_base():
    decoder = LoopDecoder(scene(("a", (5, -2), 1), ("b", (5, 2), 1)))
    tight, strict = decoder.shortest("ab"), decoder.decode("ab")
    assert decoder.read(tight) == "ab"
    assert tight.diff(dim=0).norm(dim=1).sum() < 0.8 * strict.diff(dim=0).norm(dim=1).sum()


def circle_file(turns, style=str):
    times = np.arange(50) / 50 * math.tau * turns
    lines = [f"a;{style(2 - 2 * math.cos(t))};{style(-2 * math.sin(t))}" for t in times]
    Path("curves.csv").write_text("\n".join(["My curves", "Word;X;Y", *lines]), "utf-16", newline="\r\n")


def test_training_on_a_file_then_saving_and_loading(cli):
    spec = scene(("a", (2, 0), 1))
    circle_file(1, lambda x: f"{x:.4f}".replace(".", ","))
    assert cli("compile", spec, "--curves", "curves.csv", "--steps", 80, "--out", "p").status == 0
    radii = (LoopDecoder.load("p").decode("a") - torch.tensor([2, 0])).norm(dim=1)
    assert (radii - 2).abs().mean() < 0.1
    assert "--force" in cli("compile", spec, "--out", "p").err
    circle_file(-1)
    assert "in the class 'A'" in cli("compile", spec, "--curves", "curves.csv", "--out", "q").err


def on_a_torus(word, ring, tube, noise=0.0):
    hole, around = (math.tau * torch.arange(64) / 64 * word.count(letter) for letter in "ab")
    across = ring + tube * around.cos()
    points = torch.stack([across * hole.cos(), across * hole.sin(), tube * around.sin()], dim=1)
    return points + noise * tube * torch.randn(64, 3, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("radii", [(10, 3), (0.7, 0.3), (2.3, 1.1), (0.002, 0.001), (5000, 20)])
@pytest.mark.parametrize(("word", "other"), ["ab", "ba"])
def test_a_torus_of_other_radii_must_be_declared_and_then_keeps_its_classes(radii, word, other):
    curve, decoder = on_a_torus(word, *radii), LoopDecoder("torus", cells=False, radii=radii)
    for label in (word, other):
        with pytest.raises(CompnetsError, match=r"off the 2-torus of radii 2 and 0\.8"):
            fit_curves(LoopDecoder("torus"), [(label, curve)])
    with pytest.raises(CompnetsError, match=f"in the class '{word}'"):
        fit_curves(decoder, [(other, curve)])
    assert decoder.read(curve) == word
    torch.testing.assert_close(decoder.decode(word) / radii[0], curve[::2] / radii[0])


def test_a_noisy_curve_is_taken_and_its_class_is_still_checked():
    curve = on_a_torus("b", 2, 0.8, noise=0.12)
    assert fit_curves(LoopDecoder("torus", cells=False), [("b", curve)], steps=2) < 0.1
    with pytest.raises(CompnetsError, match="in the class 'b'"):
        fit_curves(LoopDecoder("torus"), [("a", curve)])


@pytest.mark.parametrize("space", ["torus", "klein"])
def test_radii_come_from_a_flag_or_a_spec_and_are_saved(cli, space):
    Path("spec.toml").write_text(f'space = "{space}"\nradii = [10, 3]\n')
    assert cli("compile", space, "--radii", 10, 3, "--out", "flag").status == 0
    assert cli("compile", "spec.toml", "--out", "file").status == 0
    for decoder in map(LoopDecoder.load, ("flag", "file")):
        assert decoder.decode("a")[0, 0] == 13 and decoder.equal(decoder.read(decoder.decode("abA")), "abA")
        assert decoder.equal(
            decoder.read(decoder.deform("baB", decoder.read(decoder.decode("baB")))[5]), "baB"
        )


@pytest.mark.parametrize(
    ("space", "radii", "cause"),
    [
        ("torus", (1, 2), "smaller"),
        ("torus", ("nan", 1), "two numbers"),
        ("torus-3", (2, 1), "only the 2-torus"),
    ],
)
def test_bad_radii_are_refused(cli, space, radii, cause):
    run = cli("compile", space, "--radii", *radii, "--out", "out")
    assert (run.status, cause in run.err) == (2, True)


def plain_loss(model, words, curves):
    total = 0
    for word, curve in zip(words, curves, strict=True):
        gaps = (model(torch.tensor([word]))[0][:, None] - curve).square().sum(-1)
        total += (gaps.min(0).values.mean() + gaps.min(1).values.mean()) / 2
    return total / len(words)


@pytest.mark.parametrize("name", ["transport", "transformer"])
def test_the_batched_loss_is_the_plain_one(name):
    model, words = DECODERS[name]("torus").double(), [(0,), (1, 0), (0,), (0, 1), (1, 0)]
    curves = [torch.randn(count, 3).double() for count in (32, 64, 40, 64, 64)]
    losses = curve_loss(model, words, curves, chamfer), plain_loss(model, words, curves)
    torch.testing.assert_close(*[(loss, torch.autograd.grad(loss, model.parameters())) for loss in losses])
