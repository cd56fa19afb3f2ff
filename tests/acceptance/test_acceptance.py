"""The acceptance command on the CPU, so that it still runs when a card is at hand."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from tests.acceptance.__main__ import main
from tests.acceptance.catalogue import PARTS, checks_for
from tests.acceptance.session import Check, Session
from tests.test_formats import keys

ROOT = Path(__file__).parents[2]
# A card's machine may have torch and the usual scientific packages, and nothing else.
EXTRAS = ("pytest", "nox", "transformers", "submitit", "z3", "bs4")


def test_one_check_of_each_part_passes_on_the_cpu(tmp_path):
    for name in EXTRAS:
        Path(f"{name}.py").write_text("raise ModuleNotFoundError(name=__name__)")
    command = [sys.executable, "-m", "tests.acceptance", "--device", "cpu", "--jobs", "1"]
    paths = os.pathsep.join(map(str, (tmp_path, ROOT)))
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True)
    found = json.loads(Path("acceptance.json").read_text())
    assert (done.returncode, found["outcome"]) == (0, "passed"), found
    assert [check["part"] for check in found["checks"]] == list(PARTS)
    assert [check["part"] for check in found["checks"] if check["outcome"] == "skipped"] == ["proofs"]
    assert keys(json.loads((ROOT / "tests/fixtures/v2/acceptance.json").read_text())) <= keys(found)


def fails(device):
    raise AssertionError("two differ")


def raises(device):
    raise ValueError("no kernel")


def dies(device):
    os.write(2, b"a device-side assert")
    os._exit(3)


def hangs(device):
    time.sleep(600)


def passes(device):
    return {"device": device}


def test_it_goes_on_past_failures_and_ends_in_time():
    checks = [Check("part", run.__name__, run) for run in (fails, raises, dies, passes)]
    assert not Session(checks, "cpu", Path("out.json"), 600).run(jobs=1)
    rows = json.loads(Path("out.json").read_text())["checks"]
    assert [row["outcome"] for row in rows] == ["failed", "error", "error", "passed"]
    assert "no kernel" in rows[1]["message"] and "status 3\na device-side assert" in rows[2]["message"]
    assert not Session([Check("part", "hangs", hangs)] * 3, "cpu", Path("out.json"), 1).run(jobs=1)
    rows = json.loads(Path("out.json").read_text())["checks"]
    assert "was stopped" in rows[0]["message"] and rows[2]["outcome"] == "not run"


def test_a_card_gets_every_check():
    from compnets.targets.built_ins import BUILT_INS
    from falsifiers import FALSIFIERS
    from tests.acceptance.laws import PAIRS

    assert {check.name for check in checks_for(PARTS, sample=False)} >= {*BUILT_INS, *FALSIFIERS, *PAIRS}


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_it_never_falls_back_to_the_cpu(capsys):
    assert (main([]), "--device cpu" in capsys.readouterr().err) == (2, True)
