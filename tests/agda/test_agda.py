"""The ties between the Python code and the Agda proofs."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

import compnets
from compnets.agda.agda import OPTIONS, listed, objection
from compnets.agda.certificates import write_certificate
from compnets.agda.declarations import read_declaration
from compnets.algebra import Group
from compnets.models import LoopDecoder

AGDA = Path(__file__).parents[2] / "agda"
SPACES = {"Torus": "torus", "WedgeOfCircles": "wedge", "KleinBottle": "klein"}
LETTERS = {"a": "go α", "b": "go β", "A": "back α", "B": "back β"}
HEAD = "data X : Type where\n  pt : X\n  a b : pt ≡ pt\n"

needs_agda = pytest.mark.skipif(not shutil.which("agda"), reason="Agda is not installed")


@needs_agda
def test_agda_accepts_every_proof(tmp_path):
    folder = shutil.copytree(AGDA, tmp_path / "agda", ignore=shutil.ignore_patterns("*.agdai", "_build"))
    command = ["agda", "--no-libraries", "-i", ".", "-W", "error", "Everything.agda"]
    done = subprocess.run(command, cwd=folder, env=os.environ | {"LC_ALL": "C.UTF-8"}, capture_output=True)
    assert done.returncode == 0, done.stdout.decode()


def declared(text):
    Path("X.agda").write_text(text, encoding="utf-8")
    return read_declaration(Path("X.agda"))


def test_every_module_is_safe_cubical_and_checked():
    imported = {
        name for file in AGDA.glob("*.agda") for name in re.findall(r"import (\S+)", file.read_text("utf-8"))
    }
    for file in AGDA.glob("*.agda"):
        text = file.read_text("utf-8")
        assert text.startswith(OPTIONS) and text.count("{-#") == 1 and "postulate" not in text
        assert file.stem in {*imported, "Everything"}
    assert all(name.startswith("Agda.") or (AGDA / f"{name}.agda").exists() for name in imported)


@pytest.mark.parametrize("module", SPACES)
def test_the_declarations_compile_to_their_spaces_and_pass_the_gate(cli, module):
    assert cli("compile", AGDA / f"{module}.agda", "--out", "decoder").status == 0
    assert type(LoopDecoder.load("decoder")._space) is type(LoopDecoder(SPACES[module])._space)
    assert compnets.check(compnets.load("decoder"), "functorial", effort=0.1)


@pytest.mark.parametrize(
    ("cell", "left", "right"),
    [
        ("a ∙ b ≡ b ∙ a", "ab", "ba"),
        ("PathP (λ i → a i ≡ a i) b b", "ba", "ab"),
        ("PathP (\\j -> Path X (a (~ j)) (a j))\n      b b -- twisted", "ba", "Ab"),
        ("PathP (λ i → pt ≡ a i) refl (sym a)", "aa", ""),
        ("Square b b (sym a) a", "ba", "Ab"),
        ("Path (pt ≡ pt) (b ∙∙ a ∙∙ b ⁻¹) (λ k → a (~ k))", "baB", "A"),
        ("sym (a ∙ b) {- a {- nested -} comment -} ≡ a ∙ a", "BA", "aa"),
    ],
)
def test_each_way_to_write_a_2_cell(cell, left, right):
    found = declared(f"{HEAD}  cell : {cell}\nf : X → X\nf x = x\n")
    assert found == type(found).of("ab", [(found.word(left), found.word(right))])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("other : X", "second point"),
        ("more : X → X", "no arguments"),
        ("cell : (n : Nat) → a ≡ b", "no arguments"),
        ("squash : isSet X", "must be the point"),
        ("cell : a ∙ c ≡ b", "'c' is not a path"),
        ("cell : cong f a ≡ b", "not a path"),
        ("cell : PathP (λ i → a (i ∧ i) ≡ pt) b b", "a side"),
        ("cell : a ≡ b ≡ a", "must be the point"),
        ("cell : (a ≡ b", "ends too soon"),
        ("A : pt ≡ pt", "differ only in case"),
        ("a : pt ≡ pt", "twice"),
        ("cell : " + "(" * 200 + "a", "limit of 50"),
        ("{- open", "never ends"),
    ],
)
def test_other_syntax_is_refused_with_its_line(line, cause):
    with pytest.raises(compnets.CompnetsError, match=f"line 4: .*{cause}"):
        declared(f"{HEAD}  {line}\n")


@needs_agda
@pytest.mark.parametrize("spec", ["klein", "genus-2", "<tree_1, data | tree_1^3>"])
def test_a_written_declaration_checks_and_reads_back(cli, spec):
    assert cli("compile", spec, "--agda", "Space.agda").status == 0
    assert objection(Path("Space.agda")) is None
    assert read_declaration(Path("Space.agda")).relators == LoopDecoder(spec)._space.presentation.relators
    assert cli("compile", spec, "--agda", "Space.agda").status == 2


@needs_agda
def test_a_trained_tracker_is_accepted_and_one_wrong_edge_is_rejected(cli):
    assert cli("falsify", "held-out-pair", "--seeds", 1, "--horizons", 63, "--out", "run").status in (0, 3)
    assert cli("certify", "run", "--out", "proof", "--check").status == 0
    file = Path("run/cells/projected/seed-0/cell.json")
    cell = json.loads(file.read_text())
    cell["result"]["transitions"][29][2] = (cell["result"]["transitions"][29][2] + 1) % 36
    file.write_text(json.dumps(cell))
    rejected = cli("certify", "run", "--out", "proof", "--check")
    assert (rejected.status, "Agda rejects" in rejected.out) == (1, True)


@needs_agda
def test_the_group_side_holds_for_groups_given_by_tables():
    group = Group("Q8xD3")
    assert objection(write_certificate(Path("right"), group, group._edges)) is None
    reversed_order = group.multiply([group.letters], [[g] for g in range(len(group))])
    assert "false != true" in objection(write_certificate(Path("wrong"), group, reversed_order))


def drawn_words():
    words = []

    @hypothesis.settings(max_examples=40)
    @hypothesis.given(st.integers(0, 24).flatmap(lambda n: st.text("abAB", min_size=n, max_size=n)))
    def draw(word):
        words.append(word)

    draw()
    return words


def integer(n):
    return f"pos {n}" if n >= 0 else f"negsuc {-n - 1}"


def agreement(module, words, spoil=False):
    """A module that checks only if Agda computes Python's normal forms, and its curves."""
    torch.manual_seed(0)
    decoder, numbers = LoopDecoder(SPACES[module]), {}
    torch.nn.init.normal_(decoder.shapes, std=0.3)

    def points(word):
        return listed(numbers.setdefault(tuple(p), len(numbers)) for p in decoder.decode(word).tolist())

    lines = [
        f"{OPTIONS}\nmodule Agreement where",
        *(
            f"open import {name}"
            for name in ("Prelude", "Integers", "Words", "TransportCoherence", f"{module} using (normal)")
        ),
        f"loop : Two → List Nat\nloop α = {points('a')}\nloop β = {points('b')}",
    ]
    for word in words:
        tokens = listed(LETTERS[x] for x in word)
        read = decoder.read(decoder.decode(word + "a" * spoil))  # from the points, by the independent reader
        if module == "WedgeOfCircles":
            normal = listed(LETTERS[x] for x in read)
        else:
            assert re.fullmatch("(a*|A*)(b*|B*)", read)
            normal = f"({' , '.join(integer(read.count(x) - read.count(x.upper())) for x in 'ab')})"
        lines.append(f"_ : normal {tokens} ≡ {normal}\n_ = refl")
        if len(word) <= 6:
            lines.append(f"_ : decode (withInverses loop) {tokens} ≡ {points(word)}\n_ = refl")
    Path("Agreement.agda").write_text("\n".join(lines), encoding="utf-8")
    return Path("Agreement.agda")


@needs_agda
@pytest.mark.parametrize("module", SPACES)
def test_agda_normalises_and_decodes_as_python_does(module):
    shutil.copytree(AGDA, ".", dirs_exist_ok=True)
    assert objection(agreement(module, ["baBA", *drawn_words()])) is None
    assert "!=" in objection(agreement(module, ["ba"], spoil=True))
