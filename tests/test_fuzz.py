"""Our own parsers answer any text with a value or a message, never with another exception."""

from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from compnets import CompnetsError
from compnets.agda.declarations import read_declaration
from compnets.algebra import Group
from compnets.algebra.presentations import Presentation
from compnets.protocols import PhasedTraining
from compnets.spaces.specs import make_space
from compnets.tasks import Corpus, read_cifar10, read_listops
from compnets.tasks.curve_files import read_curves
from compnets.tasks.flow_files import read_flows
from compnets.tasks.word_files import read_words

PIECES = [
    *"\n\t ,;:|=<>()[]{}^-.\"'#~\0λ→≡∙é",
    "⁻¹",
    "1e999",
    "9" * 30,
    "nan",
    "0",
    "{-",
    "data ",
    "sym ",
    "refl",
]
DECLARATION = (
    "data K : Type where\n  p : K\n  a b : p ≡ p\n  s : "
    "PathP (λ i → a (~ i) ≡ a i) b b\n  t : a ∙ sym b ≡ refl\n"
)
TEXTS = {
    "presentation": (Presentation.parse, "<a, b | b a b^-1 = a^{-1}, [a, (b a)^2]>"),
    "word": (Presentation.parse("<a, b, tree>").word, "a (b tree^-2)^3 [a, B] a⁻¹"),
    "group": (Group, "Z2x<(0 1), (0 1 2)>"),
}
FILES = {
    "K.agda": (read_declaration, DECLARATION),
    "flows.csv": (read_flows, "Counts\nfrom;to;volume\nA;B;1,5\nB;C;2\n"),
    "table.csv": (lambda path: Group(str(path)), ",e,a\ne,e,a\na,a,e\n"),
    "words.csv": (lambda path: read_words(path, Group("S3", "group")), "seed,input,target\n0,1 2 3,1 4 2\n"),
    "curves.csv": (lambda path: read_curves(path, 2, None), "word,curve,x,y\na,0,1.5,2\na,0,3,4\n"),
    "listops.tsv": (read_listops, "7\t( ( [MAX 2 ) 7 ] )\n1\t[MIN 1 [SM 2 3 ] ]\n"),
    "spec.toml": (make_space, 'generators = ["a", "b"]\nrelations = ["ab = ba"]\n'),
    "recipe.toml": (PhasedTraining().updated, 'steps = 70\nwithout = ["memory"]\n[losses]\nsheaf = 0.1\n'),
    "text.txt": (Corpus, "Plain words.\n"),
}
FUZZ = settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
EDITS = st.lists(
    st.tuples(st.integers(0, 200), st.integers(0, 6), st.sampled_from(["", *PIECES])), max_size=4
)


def edited(text, edits):
    for place, removed, piece in edits:
        place %= len(text) + 1
        text = text[:place] + piece + text[place + removed :]
    return text


@pytest.mark.parametrize("name", TEXTS)
@FUZZ
@given(edits=EDITS)
def test_text(name, edits):
    parse, sample = TEXTS[name]
    with suppress(*[CompnetsError] * bool(edits)):
        assert parse(edited(sample, edits)) is not None


@pytest.mark.parametrize("name", FILES)
@FUZZ
@given(edits=EDITS)
def test_files(name, edits):
    read, sample = FILES[name]
    Path(name).write_text(edited(sample, edits), encoding="utf-8")
    with suppress(*[CompnetsError] * bool(edits)):
        assert read(Path(name)) is not None


@FUZZ
@given(content=st.binary(max_size=60), head=st.sampled_from([b"", b"PK\x03\x04", b"\xff\xfe"]))
def test_bytes_are_no_table_and_no_archive(content, head):
    Path("file").write_bytes(head + content)
    for read in (read_declaration, read_cifar10):
        with pytest.raises(CompnetsError):
            read(Path("file"))
