"""What `check` says when it cannot give a verdict, and what it keeps out of the way of one."""

import json
import signal
from pathlib import Path

import pytest

HEADER = "import os, signal, time, torch, compnets\nfrom torch import nn\n"
EXAMPLE = 'example={"input": torch.randn(2, 5, 4)}'


def write(code):
    Path("m.py").write_text(HEADER + code)


def model(statement):
    write(f"class Net(nn.Linear):\n    def forward(self, x):\n        {statement}\n")
    with Path("m.py").open("a") as file:
        file.write("        return super().forward(x)\nnet = Net(4, 4)\n")
    return "m.py:net", "--features", 4, "--effort", 0.05


@pytest.mark.parametrize(
    ("arguments", "law", "cause"),
    [
        ('example={"input": torch.randn(2, 5, 3)}', "causal", "rejects its example"),
        (EXAMPLE + ', axes={"input": "batch time"}', "causal", "do not fit input, which has shape [2, 5, 4]"),
        (EXAMPLE + ', axes={"inpt": "batch time _"}', "causal", "Did you mean 'input'"),
        (EXAMPLE + ', axes={"input": "batch time _", "return.logits": "_"}', "causal", "return.logits"),
        (EXAMPLE + ', axes={"input": "batch time _"}', "causal,axis=tim", "Did you mean 'time'"),
        (EXAMPLE, "rotation-equivariant", "does not apply"),
        (EXAMPLE, "padding-invariant", "does not apply"),
    ],
)
def test_a_subject_that_does_not_fit_gets_its_cause(cli, arguments, law, cause):
    write(f"subject = compnets.Subject(nn.Linear(4, 4), {arguments})")
    run = cli("check", "m.py:subject", "--law", law)
    assert (run.status, cause in run.text) == (2, True), run.text


@pytest.mark.parametrize("hang", ["time.sleep(3600)", "spin()"])
def test_a_hang_is_an_error_that_spares_the_next_check(cli, hang):
    flags = model(f"x.shape[1] == 7 and {hang}")
    with Path("m.py").open("a") as file:
        file.write("def spin():\n    while True:\n        pass\nsound = nn.Linear(4, 4)\n")
    laws = ("--law", "causal", "--timeout", 1, "--json", "r.json")
    assert cli("check", flags[0], "m.py:sound", *flags[1:], *laws).status == 2
    hung, sound = json.loads(Path("r.json").read_text())["results"]
    assert (hung["outcome"], sound["outcome"]) == ("error", "passed")
    assert "causal" in hung["message"] and ", 7, 4]" in hung["message"]


def test_an_interruption_names_the_law_and_the_input(cli):
    # Not a real signal, which a test run in the background would ignore.
    run = cli("check", *model("if len(x.tolist()[0]) == 7: raise KeyboardInterrupt"), "--law", "causal")
    assert run.status == 128 + signal.SIGINT
    assert "causal" in run.err and ", 7, 4]" in run.err


def test_a_models_printing_does_not_bury_the_verdict(cli):
    run = cli("check", *model("print('chatter', x.shape)"), "--law", "causal")
    assert run.status == 0 and "chatter" not in run.text and len(run.out.splitlines()) < 15


def test_a_vocabulary_past_the_table_is_not_blamed_on_the_length(cli):
    write("net = nn.Embedding(20, 4)")
    run = cli("check", "m.py:net", "--tokens", 21, "--law", "causal")
    assert (run.status, "--tokens 20" in run.text, "--max-len" in run.text) == (2, True, False), run.text


def test_a_test_that_was_not_written_is_said_to_be_so(cli):
    run = cli("check", *model("pass"), "--law", "deterministic", "--write-test", "test_it.py")
    assert (run.status, "test_it.py was not written" in run.err) == (0, True)
    assert "beside outputs of about" in run.text
