"""`script:` targets: unchanged training scripts, each in a worker."""

import json
import shlex
import shutil
import textwrap
from pathlib import Path

import pytest
import torch._dynamo  # noqa: F401 (once, and not in each worker)

SCRIPTS = Path(__file__).parents[1] / "fixtures" / "scripts"


def outcomes(cli, command, *flags):
    if not Path(name := command.split()[0]).exists():
        shutil.copy(SCRIPTS / name, name)
    run = cli("check", f"script:{command}", "--effort", 0.02, "--max-len", 12, "--json", "r.json", *flags)
    results = json.loads(Path("r.json").read_text())["results"]
    return run, {each["law"]: each["evidence"] or each["outcome"] for each in results}


def test_a_sound_loop_is_proved_and_never_steps_or_saves(cli):
    run, found = outcomes(cli, "loop.py --compile")
    assert run.status == 0 and "loss tensor" not in run.text, run.text
    assert found.keys() == {"causal", "target-hidden", "batch-independent", "live", "deterministic"}
    assert found["causal"] == "proved" and "which ran eagerly" in run.text
    assert not Path("stepped").exists() and not Path("checkpoint.pt").exists()


def test_a_loop_without_its_mask(cli):
    _, found = outcomes(cli, "loop.py --fault unmasked")
    assert found["causal"] == found["target-hidden"] == "counterexample"


def test_a_counterexample_replays_only_with_its_target(cli):
    run, _ = outcomes(
        cli, "loop.py --fault unshifted", "--law", "target-hidden", "--write-test", "test_it.py"
    )
    _, *command = shlex.split(next(line for line in run.out.splitlines() if "compnets replay" in line))[1:]
    assert run.status == cli(*command).status == 1
    assert cli(*command[:-1], "script:loop.py").status == 0
    Path("loop.py").write_text("open('ran', 'w')")
    assert "name it with --target" in cli(*command[:2]).text and not Path("ran").exists()
    assert "compnets.load('script:loop.py --fault unshifted'" in Path("test_it.py").read_text()


def test_the_trainer_of_transformers(cli):
    pytest.importorskip("accelerate")
    assert pytest.importorskip("transformers").Trainer
    run, found = outcomes(cli, "trainer.py")
    assert run.status == 0 and found["causal"] == found["padding-invariant"] == "proved", run.text
    assert "target-hidden" in found
    assert outcomes(cli, "trainer.py --fault unshifted", "--law", "target-hidden")[0].status == 1
    run, found = outcomes(cli, "trainer.py --masked")
    assert run.status == 0 and found.keys().isdisjoint({"causal", "target-hidden"}), run.text


@pytest.mark.parametrize(("flag", "evidence"), [("", "proved"), ("--in-parts", "searched")])
def test_lightning(cli, flag, evidence):
    pytest.importorskip("lightning")
    run, found = outcomes(cli, f"lit.py {flag}")
    assert run.status == 0 and found["target-hidden"] == evidence, run.text
    assert outcomes(cli, f"lit.py {flag} --fault backwards")[1]["target-hidden"] == "counterexample"


def script(text):
    Path("train.py").write_text("import sys, torch\nfrom torch import nn\n" + textwrap.dedent(text))


def test_several_models_are_listed_and_picked(cli):
    script("""
        maker = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3, track_running_stats=False))
        critic = nn.Linear(3, 1)
        critic(maker(torch.randn(4, 3)).detach()).mean().backward()
    """)
    run, _ = outcomes(cli, "train.py")
    assert "several models: critic (Linear), maker (Sequential)" in run.text and "--model maker" in run.text
    run, _ = outcomes(cli, "train.py", "--model", "critic")
    assert run.status == 0 and "which --model picks: maker" in run.text
    flags = ["--model", "maker", "--law", "batch-independent"]
    assert "--axes 'input=batch _'" in outcomes(cli, "train.py", *flags)[0].text
    run, _ = outcomes(cli, "train.py", *flags, "--axes", "input=batch _")
    (file,) = Path(".compnets/counterexamples").iterdir()
    assert run.status == cli("replay", file, "--target", "script:train.py").status == 1
    assert "Did you mean 'critic'" in outcomes(cli, "train.py", "--model", "critc")[0].text


def test_the_call_is_the_one_that_is_trained_on(cli):
    Path("neighbour.py").write_text("WIDTH = 3")
    script("""
        import atexit, os, signal
        from neighbour import WIDTH
        signal.signal(signal.SIGTERM, lambda *_: open("saved", "w"))
        atexit.register(lambda: open("saved", "w"))
        os.chdir("..")
        model = nn.Linear(WIDTH, 2)
        trained = model(torch.randn(4, 5, WIDTH))
        model(torch.randn(WIDTH))
        torch.autograd.grad(trained.sum(), model.parameters())
    """)
    run, found = outcomes(cli, "train.py", "--law", "causal")
    assert found == {"causal": "proved"} and not Path("saved").exists(), run.text


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (
            "print('loading'); open('data.bin')",
            ["failed with FileNotFoundError", "train.py, line 3", "loading"],
        ),
        ("print('done')", ["ended without calling a model", "done"]),
        ("nn.Linear(2, 2)(torch.ones(2))", ["ended without a backward pass through Linear"]),
        ("import argparse; argparse.ArgumentParser().parse_args(['-x'])", ["exited with 2", "arguments: -x"]),
        ("import os; os.system('echo from a child'); sys.exit('no data')", ["'no data'", "from a child"]),
        ("torch.multiprocessing.spawn(print, nprocs=2)", ["other processes"]),
        ("import time; print('waiting'); time.sleep(99)", ["no backward pass within 1 s", "waiting"]),
        ("def", ["SyntaxError"]),
    ],
)
def test_a_script_that_does_not_train(cli, text, said):
    script(text)
    run, found = outcomes(cli, "train.py", *["--timeout", 1] * ("sleep" in text))
    assert set(found.values()) == {"error"} and all(each in run.text for each in said), run.text


@pytest.mark.parametrize(("target", "said"), [("script:none.py", "no such file"), ("script:", "is named as")])
def test_a_script_that_is_not_there(cli, target, said):
    assert said in cli("check", target).text
