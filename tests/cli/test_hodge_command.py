"""`compnets hodge`, and flow files as people save them."""

import csv
import json
from pathlib import Path

import pytest

CLEAN = "source,target,flow\nA,B,1200.5\nB,C,300\nC,A,-20\nB,A,7\nC,D,5\n"


def energy(cli, text, *flags, encoding="utf-8"):
    Path("flows.csv").write_bytes(text.encode(encoding))
    run = cli("hodge", "flows.csv", "--json", "out.json", *flags)
    return json.loads(Path("out.json").read_text())["energy"] if run.status == 0 else run.text


@pytest.mark.parametrize(
    ("name", "nodes", "edges", "gradient", "separate"),
    [("SiouxFalls", 24, 38, 0.7235199616, 0.0000024477), ("Anaheim", 416, 634, 0.0339054202, 0.0203446068)],
)
def test_the_road_networks(cli, data, name, nodes, edges, gradient, separate):
    for flags, share in ((["--separate"], separate), ([], gradient)):
        assert cli("hodge", data / f"flows/{name}_flow.tntp", "--json", "out.json", *flags).status == 0
        found = json.loads(Path("out.json").read_text())
        assert found["energy"] == pytest.approx({"gradient": share, "cycle": 1 - share}, abs=1e-9)
    assert (found["nodes"], found["edges"]) == (nodes, edges)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN.replace(",", ";").replace("1200.5", "1.200,5").replace("\n", "\r\n"), "utf-8-sig"),
        (
            "Traffic counts, 2024\n\n" + CLEAN.replace("source,target,flow", "From,To,Volume (veh/h)"),
            "utf-16",
        ),
        (CLEAN.replace("A", '"Zürich, HB"').replace("1200.5", '"1,200.5"') + "Total,,1492.5\n", "cp1252"),
        (CLEAN.replace("A", "\u00e9").replace("\u00e9", "e\u0301", 1), "utf-8"),
        ("".join('"' + line.replace(",", '"\t"') + '"\n' for line in CLEAN.splitlines()), "utf-8"),
    ],
)
def test_a_file_as_people_save_it(cli, text, encoding):
    assert energy(cli, text, encoding=encoding) == pytest.approx(energy(cli, CLEAN), abs=1e-14)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN + "D,E,n/a\n", "line 7: the flow 'n/a'"),
        (CLEAN + "D,E\n", "line 7: the flow is missing"),
        ("source;target;flow\nA;B;1,200\n", "--decimal"),
        ("source,target,flow\nA,B,3\nB,A,3\n", "--separate"),
        ("", "needs a header"),
        (CLEAN + "D,E,1,200\n", "line 7: there are more cells than headings"),
        ("source,target,flow,note\nA,B,3,\nB,C,1,200,\n", "line 3: there are more cells than headings"),
        ("source;target;flow\nA;B;1.200\nB;C;300\n", "line 2: the point in '1.200'"),
        ("source\ttarget\tflow\nA\tB\t1.200\nB\tC\t300\n", "--decimal"),
        (CLEAN + "# D,E,4\n", "line 7: this could be a comment or a row"),
        ("D,E,4\n" + CLEAN, "line 1: this looks like a row of data"),
        ('source,target,flow,note\nA,B,3,"open\nB,C,4,x\n', "line 2: a quote is not closed"),
    ],
)
def test_a_bad_file_names_its_cause(cli, text, cause):
    assert cause in energy(cli, text)


@pytest.mark.parametrize("name", ["#1", "#", "<BOS>", "<END OF TEXT>", "~x", ":", "A;", "```"])
@pytest.mark.parametrize("delimiter", ",\t")
def test_no_name_makes_a_row_a_comment(cli, name, delimiter):
    text = CLEAN.replace("A", name).replace(",", delimiter)
    assert energy(cli, text) == energy(cli, CLEAN)


@pytest.mark.parametrize(
    "text",
    [
        "# counts, by road, 2024\n" + CLEAN.replace("B,C", "# the ring road, both ways\n#\nB,C"),
        "# 4 nodes\n" + CLEAN.replace(",", "  "),
        CLEAN.replace("300", "300,checked"),
        "<NUMBER OF NODES> 4\n<END OF METADATA>\n\n~ a comment\n~ \tTail \tHead \t: \tVolume \t;\n"
        + "".join("\t{} \t{} \t: \t{} \t;\n".format(*line.split(",")) for line in CLEAN.splitlines()[1:]),
    ],
)
def test_comments_notes_and_tntp_marks_are_not_data(cli, text):
    assert energy(cli, text) == energy(cli, CLEAN)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("id,source,target\n1,A,B\n2,B,C\n3,C,A\n", "--flow id"),
        ("source,target,year\nA,B,2019\nB,C,2020\n", "no column of flows"),
        ("source,target,2020\nA,B,3\nB,C,1\n", "--flow 2020"),
        ("from,to,flow,volume\nA,B,3,4\n", "--flow volume"),
        ("0,1,2\nA,B,3\nB,C,1\nC,A,2\n", "source,target,flow"),
        ("1,2,2019\n2,3,2020\n", "needs a header"),
        (CLEAN + "Total,All,1492.5\n", "line 7: this could be an edge or a total"),
        (CLEAN + "C,Subtotal,-15\n", "line 7: this could be an edge or a total"),
        (CLEAN + "Insgesamt,Alle,1492.5\n", "line 7: this could be an edge or a total"),
        (CLEAN.replace("flow\n", "flow\nAll,All,1492.5\n"), "line 2: this could be an edge or a total"),
    ],
)
def test_nothing_is_guessed_to_be_a_flow_or_an_edge(cli, text, cause):
    assert cause in energy(cli, text)


def test_flags_name_any_columns(cli):
    text = CLEAN.replace("source,target,flow", "0,1,2")
    assert energy(cli, text, "--source", 0, "--target", 1, "--flow", 2) == energy(cli, CLEAN)
    assert "both the source and the flow" in energy(cli, CLEAN, "--flow", "source")


def test_the_decimal_flag_settles_a_point(cli):
    text = CLEAN.replace(",", ";").replace("1200.5", "1.200")
    assert energy(cli, text, "--decimal", ",") == energy(cli, CLEAN.replace("1200.5", "1200"))
    assert energy(cli, text, "--decimal", ".") == energy(cli, CLEAN.replace("1200.5", "1.200"))


def test_the_details_add_up_and_names_stay_text(cli):
    energy(cli, CLEAN.replace("D", "=1+1"), "--out", "parts", "--triangles")
    rows = list(csv.DictReader(Path("parts/edges.csv").read_text("utf-8-sig").splitlines()))
    for row in rows:
        assert sum(float(row[part]) for part in ("gradient", "curl", "harmonic")) == pytest.approx(
            float(row["flow"])
        )
    assert rows[-1]["target"] == "'=1+1" and Path("parts/hodge.png").stat().st_size > 1000
