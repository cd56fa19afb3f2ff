"""`compnets check` and `compnets replay`, as a user types them."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

MODELS = """
import sys
import torch
from torch import nn
import compnets

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 4)
        self.gate = nn.Parameter(torch.zeros(()))
    def forward(self, x):
        return self.finish(self.embed(x))
    def finish(self, h):
        return h + self.gate * h.cumsum(1)

class Leaky(Net):
    def finish(self, h):
        return h + self.gate * h.flip(1).cumsum(1).flip(1)  # the fault

class Raises(Net):
    def finish(self, h): raise ValueError("boom")
class Exits(Net):
    def finish(self, h): sys.exit(0)
class Pooled(Net):
    def finish(self, h): return h.mean(1)
class Scalar(Net):
    def finish(self, h): return h.sum()
class TimeFirst(Net):
    def finish(self, h): return h.transpose(0, 1)
class ChannelsFirst(Net):
    def finish(self, h): return h.transpose(1, 2)
class Tuple(Net):
    def finish(self, h): return h, None
class Nothing(Net):
    def finish(self, h): return None
class Nan(Net):
    def finish(self, h): return h * torch.nan
class NeedsWidth(Net):
    def __init__(self, width): super().__init__()

adapted = compnets.Subject(Tuple, compnets.tokens(9), output=lambda pair: pair[0], laws=["functorial"])
number = 3

@compnets.law("f(x) = 0")
def vanishes(model, example):
    y = model(example.x)
    return y, torch.zeros_like(y)
"""
FAST = ("--tokens", 9, "--effort", 0.1)


@pytest.fixture(autouse=True)
def _models(_own_folder):
    Path("models.py").write_text(MODELS)


def test_results_are_written_as_the_design_says(cli):
    run = cli("check", "models.py:Net", "./models.py:Leaky", "--law", "causal", *FAST, "--json", "out/r.json")
    written = json.loads(Path("out/r.json").read_text())
    assert (run.status, written["format"]) == (1, 2)
    sound, leaky = written["results"]
    assert (sound["subject"], sound["law"], sound["outcome"], sound["counterexample"]) == (
        "models.py:Net",
        "causal",
        "passed",
        None,
    )
    assert (leaky["subject"], leaky["outcome"], leaky["counterexample"]["length"]) == (
        "./models.py:Leaky",
        "falsified",
        2,
    )


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("missing.py:Net", "no such file: missing.py"),
        ("models.py", "models.py:name"),
        ("models.py:Nett", "Did you mean 'Net'?"),
        ("no_such_package.module:Net", "No module named"),
        ("os:abort", "standard library"),
        ("torus-transprt", "Did you mean 'torus-transport'?"),
        ("models.py:number", "is int"),
        ("models.py:NeedsWidth", "width"),
        ("models.py:Raises", "ValueError: boom (models.py, line 22)"),
        ("models.py:Exits", "SystemExit"),
        ("models.py:Pooled", "wrong shape"),
        ("models.py:Scalar", "wrong shape"),
        ("models.py:Nothing", "output=lambda"),
    ],
)
def test_a_bad_subject_is_an_error_that_spares_the_next(cli, target, cause):
    run = cli(
        "check", target, "torus-transport", "--law", "functorial", *FAST, "--max-len", 9, "--json", "r.json"
    )
    assert (run.status, cause in run.text) == (2, True), run.text
    assert [r["outcome"] for r in json.loads(Path("r.json").read_text())["results"]] == ["error", "passed"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--law", "casual", "--tokens", 9], "Did you mean 'causal'?"),
        (["--law", "models.py:number", "--tokens", 9], "is not a law"),
        ([], "--tokens VOCAB or --features DIM"),
        (["--tokens", 0], "vocabulary size"),
        (["--tokens", 9, "--max-len", 10**9], "--max-len"),
        (["--tokens", 9, "--json", "."], "it is a folder"),
        (["--tokens", 90], "IndexError"),
    ],
)
def test_bad_flags(cli, arguments, cause):
    run = cli("check", "models.py:Net", *arguments)
    assert (run.status, cause in run.text) == (2, True), run.text


@pytest.mark.parametrize("name", ["TimeFirst", "ChannelsFirst", "Tuple"])
def test_the_axes_of_an_output_are_found_wherever_they_stand(cli, name):
    Path("leaks.py").write_text(
        MODELS.replace("self.finish(self.embed(x))", "self.finish(self.embed(x).flip(1))")
    )
    flags = ("--law", "causal", *FAST, "--max-len", 9)
    assert [cli("check", f"{file}.py:{name}", *flags).status for file in ("models", "leaks")] == [0, 1]


def test_the_other_statuses(cli):
    assert cli("check", "models.py:Nan", "--law", "causal", *FAST).status == 3
    assert cli("check", "models.py:Pooled", "--law", "batch-independent", *FAST).status == 0
    assert "PASSED functorial models.py:adapted" in cli("check", "models.py:adapted", "--effort", 0.1).text
    assert cli("check", "models.py:Net", "--law", "models.py:vanishes", *FAST).status == 1


def test_files_that_share_a_name_or_live_in_a_package(cli):
    for folder, body in (("a", "from .parts import Leaky as Model"), ("b", "from parts import Net as Model")):
        Path(folder).mkdir()
        Path(folder, "parts.py").write_text(MODELS)
        Path(folder, "model.py").write_text(f"\ufeff{body}\r\n", encoding="utf-8")
    Path("a/__init__.py").touch()
    run = cli("check", "b/model.py:Model", "a/model.py:Model", "a.model:Model", "--law", "causal", *FAST)
    assert "1 passed, 2 falsified" in run.text


def test_the_printed_command_replays_from_anywhere_until_the_fault_is_fixed(cli, tmp_path):
    out = cli("check", "models.py:Leaky", "--law", "causal", *FAST).out
    command = shlex.split(out.split("replay    ")[1])
    assert command[:2] == ["compnets", "replay"] and "perturbed weights" in out

    def replay():
        return subprocess.run(
            [sys.executable, "-B", "-m", *command[:2], tmp_path / command[2]],
            cwd="/",
            env=os.environ | {"COMPNETS_HOME": str(tmp_path / ".compnets")},
            capture_output=True,
            text=True,
        )

    again = replay()
    assert again.returncode == 1 and again.stdout.split("  worst")[1].splitlines()[0] in out
    Path("models.py").write_text(MODELS.replace("h.flip(1).cumsum(1).flip(1)", "h.cumsum(1)"))
    assert replay().returncode == 0
    assert cli("replay", command[2], "--target", "models.py:Nan").status == 3


def test_replay_refuses_what_is_not_a_counterexample(cli):
    cli("check", "models.py:Leaky", "--law", "causal", *FAST, "--json", "r.json")
    (saved,) = Path(".compnets/counterexamples").iterdir()
    Path("cut.safetensors").write_bytes(saved.read_bytes()[:-9])
    Path("newer.safetensors").write_bytes(saved.read_bytes().replace(b'format\\": 3', b'format\\": 9'))
    for file, cause in (
        ("r.json", "not a counterexample"),
        ("cut.safetensors", "damaged"),
        ("newer.safetensors", "format 9"),
        ("none", "no such file"),
    ):
        run = cli("replay", file)
        assert (run.status, cause in run.err) == (2, True)


def test_help_and_the_plugin_import_no_torch():
    code = (
        "import sys, compnets.cli.main, compnets.testing.plugin, compnets.cli.words; "
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
