"""No command writes over a file that it reads, and files come back as they were saved."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from compnets import CompnetsError
from compnets._support.tensor_files import read_tensors, write_tensors
from compnets._support.text_files import read_text

FILES = {
    "edges.csv": "source,target,flow\nA,B,3\nB,C,1\nC,A,2\n",
    "words.csv": "input,target\n1 1,1 0\n",
    "table.csv": "0,1\n1,0\n",
    "text.txt": "Some plain words. " * 9,
    "K.agda": "data K : Type where\n  p : K\n  a : p = p\n".replace("=", "\N{IDENTICAL TO}"),
    "helper.py": "from torch.nn import Identity",
    "model.py": "from helper import Identity",
}


@pytest.mark.parametrize(
    "command",
    [
        "hodge edges.csv --out .",
        "hodge edges.csv --json link.csv",
        "hodge hard.csv --json ./edges.csv",
        "audit words.csv --group Z2 --json words.csv",
        "audit words.csv --group table.csv --json table.csv",
        "words --group table.csv --length 2 --count 2 --out table.csv",
        "perplexity cct-tiny --text text.txt --context 8 --json text.txt",
        "compile K.agda --agda K.agda --force",
        "check model.py:Identity --features 2 --law deterministic --effort 0.1 --json model.py",
        "check model.py:Identity --features 2 --law deterministic --effort 0.1 --json helper.py",
        "check model.py:Identity --features 2 --law deterministic --weights text.txt --json text.txt",
    ],
)
def test_no_command_writes_over_its_input(cli, command):
    for name, text in FILES.items():
        Path(name).write_text(text, encoding="utf-8")
    Path("link.csv").symlink_to("edges.csv")
    os.link("edges.csv", "hard.csv")
    run = cli(*command.split())
    assert (run.status, "would overwrite a file" in run.err) == (2, True), run.text
    assert {name: Path(name).read_text(encoding="utf-8") for name in FILES} == FILES
    assert not Path("potentials.csv").exists()


def test_a_decoder_and_a_result_are_inputs_too(cli):
    from compnets.protocols import Findings

    assert cli("compile", "circle", "--out", "d").status == cli("compile", "circle", "--out", "d").status == 0
    assert "would overwrite" in cli("decode", "d", "a", "--out", "d/decoder.safetensors").err
    Findings("passed")._write(Path("run"))
    assert "would overwrite" in cli("report", "run", "--out", "run/result.json").err


@pytest.mark.parametrize("value", ["nan", "-1"])
def test_a_time_that_is_no_time_is_refused(cli, value):
    run = cli("falsify", "held-out-pair", "--checkpoint-seconds", value, "--out", "out")
    assert (run.status, "checkpoint_seconds must be" in run.err, Path("out").exists()) == (2, True, False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", ["a,\N{EURO SIGN}\nb,\N{EURO SIGN}\n", "Zürich, Köln\n"])
def test_text_in_any_usual_encoding(text, encoding, caplog):
    Path("file").write_bytes(text.encode(encoding))
    assert read_text(Path("file"), 99) == text and not caplog.text


def test_an_empty_file_is_empty_text(caplog):
    Path("file").touch()
    assert read_text(Path("file"), 99) == "" and not caplog.text


@pytest.mark.parametrize("content", [b"PK\x03\x04", "a,b\n".encode("utf-16-le")])
def test_what_is_not_text_is_refused(content):
    Path("file").write_bytes(content)
    with pytest.raises(CompnetsError, match="save it as CSV or plain text"):
        read_text(Path("file"), 99)


def test_the_decoding_library_is_needed_only_to_read_a_file():
    code = "import sys; sys.modules['bs4'] = None; import compnets.laws, compnets.protocols, compnets.tasks"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)


def test_tensors_of_every_kind_come_back():
    square = torch.randn(3, 3, dtype=torch.complex128)
    tensors = {
        "complex128": square,
        "tied": square,
        "conjugate": square.conj(),
        "complex64": square.to(torch.complex64),
        "transposed": square.real.T,
        "scalar": square[0, 0],
        "empty": square[:0],
        "bfloat16": torch.randn(2).bfloat16(),
    }
    write_tensors(Path("file"), tensors, "sample", 1, {"note": 3})
    header, again = read_tensors(Path("file"), "sample", 1)
    torch.testing.assert_close(again, tensors, rtol=0, atol=0)
    Path("plain").touch()
    assert (header["note"], Path("file").stat().st_mode) == (3, Path("plain").stat().st_mode)
    with pytest.raises(CompnetsError, match="holds a sample, not a decoder"):
        read_tensors(Path("file"), "decoder", 1)
