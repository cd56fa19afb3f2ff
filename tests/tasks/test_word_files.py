"""Word-problem files and Cayley tables, as people save them."""

import json
from pathlib import Path

import numpy as np
import pytest

from compnets import CompnetsError
from compnets.algebra import Group

CLEAN = "seed,input,target\n7,1 2 3,1 4 0\n7,3 3 5,3 4 2\n"


def audit(cli, content, *flags, group="S3"):
    Path("words.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    run = cli("audit", "words.csv", "--group", group, *flags, "--json", "audit.json")
    return run, json.loads(Path("audit.json").read_text()) if run.status != 2 else None


def test_every_label_of_the_published_files_is_reproduced(cli, data):
    files = sorted((data / "word-problem").glob("*.csv"))
    assert len(files) == 4
    for file in files:
        run, result = audit(cli, file.read_bytes(), group=file.name.partition("=")[0])
        assert (run.status, result["wrong_labels"], result["rows"]) == (
            0,
            0,
            len(file.read_text().splitlines()) - 1,
        )


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        ("Données, d\N{RIGHT SINGLE QUOTATION MARK}hier;;\n;;\n" + CLEAN.replace(",", ";") + ";;\n").encode(
            "cp1252"
        ),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "# made by hand\n" + CLEAN.replace("\n", ",,\n\n"),
        CLEAN.replace("7,1", "#N/A,1"),
        f"```csv\n{CLEAN}```\n",
        CLEAN.replace(" ", "\N{NO-BREAK SPACE}"),
        CLEAN.replace("seed,input,target", " Seed , INPUT , Target "),
        ',target,input\n0,"[1, 4, 0]","[1, 2, 3]"\n1,"[3, 4, 2]","[3, 3, 5]"\n',
        "input;target\n1,2,3;1,4,0\n3,3,5;3,4,2",
        CLEAN.replace("\n7,3", "\nseed,input,target\n7,3"),
    ],
)
def test_variants_read_as_the_clean_file(cli, content):
    run, result = audit(cli, content)
    assert (run.status, result["rows"], result["labels"], result["wrong_labels"]) == (0, 2, 6, 0), run.text


def test_wrong_rows_are_named(cli):
    run, result = audit(cli, "title\n" + CLEAN.replace("3 4 2", "3 5 2") + "7,1 1,0\n7,1 1,1.0\n")
    assert (run.status, result["wrong_labels"], result["opposite_order"]) == (1, 2, False)
    assert result["wrong_rows"][0] == {"row": 2, "line": 4, "position": 1, "label": 5, "expected": 4}
    assert "row 4 (line 6)" in run.out


@pytest.mark.parametrize("name", ["#2", "#", "#a b", "#####"])
def test_a_row_whose_id_starts_with_a_hash_is_audited(cli, name):
    run, result = audit(cli, f"id,input,target\n1,1 2,1 4\n{name},1 1,1 5\n")
    assert (run.status, result["rows"], result["wrong_labels"]) == (1, 2, 1)


def test_the_opposite_order_is_recognised(cli):
    run, result = audit(cli, "input,target\n1 2,1 3\n")
    assert (run.status, result["opposite_order"], "opposite order" in run.out) == (1, True, True)


def test_overlap_between_two_files(cli):
    Path("train.csv").write_text("input,target\n1 2 3,0\n5 5 3 3,4\n2 1,3\n")
    run, result = audit(cli, CLEAN + "7,5 5,0\n7,2 1 0,3\n", "--against", "train.csv")
    assert (run.status, result["wrong_labels"]) == (1, 0)
    assert result["overlap"] == {"verbatim": 1, "prefix": 2, "extension": 2, "reduced": 2, "template": 2}


def test_written_splits_are_right_and_disjoint(cli):
    common = ("--group", "A4_x_Z5", "--alphabet", "generators")
    for name, flags in (("train.csv", []), ("test.csv", ["--test"])):
        cli("words", *common, "--forbid", "0,2", *flags, "--length", 12, "--count", 90, "--out", name)
    assert cli("audit", "train.csv", *common, "--forbid", "0,2", "--against", "test.csv").status == 0
    leaking = cli("audit", "test.csv", *common, "--forbid", "0,2")
    assert (leaking.status, "90 rows contain the held-out pattern 0,2" in leaking.out) == (1, True)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("seed,input,target\n", "no rows"),
        ("7,1 2,1 4\n", "no header"),
        (CLEAN + "7,1 2\n", "line 4: the target is missing"),
        (CLEAN + "7,1 x,1 4\n", "line 4: 'x' in the input"),
        (CLEAN + "7,1 -2,1 4\n", "line 4: '-2' in the input"),
        (CLEAN + "7,1 6,1 4\n", "line 4: the input holds 6"),
        (CLEAN + "7,1 2 3,1 4\n", "3 tokens have 2 labels"),
        (CLEAN + "7,1,2,1,4\n", "more cells than headings"),
        (b"PK\x03\x04", "save it as CSV"),
    ],
)
def test_a_bad_file_names_its_fault(cli, content, cause):
    run, _ = audit(cli, content)
    assert (run.status, cause in run.err) == (2, True), run.err


@pytest.mark.parametrize(
    "table",
    [
        "0,1,2\n1,2,0\n2,0,1\n",
        "0 1 2\n1 2 0\n2 0 1",
        "Z3;;\r\n0;1;2\r\n1;2;0\r\n2;0;1\r\n",
        ",0,1,2\n0,0,1,2\n1,1,2,0\n2,2,0,1\n",
        "*,e,a,b\nb,b,e,a\ne,e,a,b\na,a,b,e\n",
        "  e a b\ne e a b\na a b e\nb b e a\n",
        "e,a,b\na,b,e\nb,e,a\n",
        "1,2,3\n2,3,1\n3,1,2\n",
    ],
)
def test_cayley_tables(table):
    Path("table.csv").write_text(table)
    elements = np.arange(3)
    assert Group("table.csv").multiply(elements[:, None], elements).tolist() == [
        [0, 1, 2],
        [1, 2, 0],
        [2, 0, 1],
    ]


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("0,1\n1,1\n", "each element once"),
        ("0,1,2\n1,2,0\n", "not a square"),
        ("0,1\n1,7\n", "line 2: '7'"),
        ("", "no Cayley table"),
    ],
)
def test_bad_cayley_tables(table, cause):
    Path("table.csv").write_text(table)
    with pytest.raises(CompnetsError, match=cause):
        Group("table.csv")


def test_cycle_notation_gives_the_named_group():
    assert np.array_equal(Group("<(0 1), (0,1,2)> x <(1 2); (1 2 3)>")._edges, Group("S3xS3")._edges)
