"""Two checkouts with the same module names, each of which must run its own code."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from compnets import CompnetsError
from compnets._support.imports import checkouts_kept_apart
from compnets._support.references import is_reference, resolve
from compnets.protocols import Experiment, Findings, falsify

# Each layout's model.py defines answer(), which returns the NAME in its own checkout's helper.
LAYOUTS = {
    "at import": ("helper.py", "model.py", "from helper import NAME\ndef answer(): return NAME"),
    "as a module": ("helper.py", "model.py", "import helper\ndef answer(): return helper.NAME"),
    "lazily": ("helper.py", "model.py", "def answer():\n    import helper\n    return helper.NAME"),
    "by importlib": (
        "helper.py",
        "model.py",
        "from importlib import import_module\ndef answer(): return import_module('helper').NAME",
    ),
    "a package": ("pkg/helper.py", "pkg/model.py", "import pkg.helper\ndef answer(): return pkg.helper.NAME"),
    "relatively": (
        "pkg/helper.py",
        "pkg/model.py",
        "def answer():\n    from .helper import NAME\n    return NAME",
    ),
    "a namespace": (
        "parts/helper.py",
        "model.py",
        "def answer():\n    from parts import helper\n    return helper.NAME",
    ),
    "its own path": (
        "src/helper.py",
        "model.py",
        "import os, sys\nsys.path.insert(0, os.path.join(os.path.dirname(__file__), 'src'))\n"
        "import helper\ndef answer():\n    from helper import NAME\n    return NAME",
    ),
}


def checkout(folder, layout):
    helper, model, source = LAYOUTS[layout]
    Path(folder, helper).parent.mkdir(parents=True, exist_ok=True)
    Path(folder, helper).write_text(f"NAME = {folder!r}")
    Path(folder, model).write_text(source)
    if model.startswith("pkg"):
        Path(folder, "pkg/__init__.py").touch()
    return f"{folder}/{model}:answer"


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("folders", [("A", "B"), (".", "old"), ("old", ".")])
def test_each_checkout_runs_its_own_helper_whenever_it_is_called(layout, folders):
    first, second = (resolve(reference) for reference in [checkout(each, layout) for each in folders])
    with checkouts_kept_apart():
        assert (first(), second(), first(), second()) == folders * 2
    assert resolve(checkout(folders[0], layout)) is first


def test_a_checkout_does_not_borrow_a_helper_that_it_lacks():
    resolve(checkout("A", "at import"))
    reference = checkout("B", "at import")
    Path("B/helper.py").unlink()
    with pytest.raises(CompnetsError, match="No module named 'helper'"):
        resolve(reference)


def test_the_callers_own_helper_is_neither_used_nor_lost():
    reference = checkout("B", "lazily")
    Path("helper.py").write_text("NAME = 'mine'")
    Path("script.py").write_text(
        "import helper as mine\nfrom compnets._support.references import resolve\n"
        "from compnets._support.imports import checkouts_kept_apart\n"
        f"answer = resolve({reference!r})\nwith checkouts_kept_apart(): assert answer() == 'B'\n"
        "import helper\nassert helper is mine\nwith checkouts_kept_apart(): assert answer() == 'B'"
    )
    assert subprocess.run([sys.executable, "script.py"]).returncode == 0


def test_a_checkout_beside_an_installed_version(monkeypatch):
    checkout("site-packages", "relatively")
    monkeypatch.syspath_prepend(Path("site-packages").resolve())
    installed, other = resolve("pkg.model:answer"), resolve(checkout("B", "relatively"))
    with checkouts_kept_apart():
        assert (installed(), other(), installed()) == ("site-packages", "B", "site-packages")


def test_workers_keep_the_checkouts_apart():
    answers = {
        f"{side}{index}": resolve(checkout(f"{side}{index}", layout))
        for index, layout in enumerate(LAYOUTS)
        for side in "AB"
    }
    arms = {name: partial(lambda answer, cell: {"name": answer()}, each) for name, each in answers.items()}

    def names(results):
        return Findings("passed", extra={"names": {arm: cells[0]["name"] for arm, cells in results.items()}})

    findings = falsify(Experiment("names", arms, names, seeds=1), "out", jobs=1)
    assert findings.extra.get("names") == {name: name for name in answers}, findings.message
    assert sum(name.startswith("model.py") for name in findings.config["source"]) == len(answers)


def test_the_leaking_checkout_alone_is_falsified(cli):
    for folder, mixed in (("A", "x.cumsum(1)"), ("B", "x.flip(1).cumsum(1)")):
        Path(folder).mkdir()
        Path(folder, "helper.py").write_text(f"def mix(x): return {mixed}")
        Path(folder, "model.py").write_text(
            "import torch, helper\nclass Net(torch.nn.Linear):\n"
            "    def __init__(self): super().__init__(2, 2)\n"
            "    def forward(self, x): return helper.mix(super().forward(x))"
        )
    run = cli(
        "check", "A/model.py:Net", "B/model.py:Net", "--law", "causal", "--features", 2, "--effort", 0.1
    )
    verdicts = [line.split()[0] for line in run.out.splitlines() if "causal" in line and line[0] != " "]
    assert run.status == 1 and verdicts[0] != "FALSIFIED" == verdicts[1]


@pytest.mark.parametrize(
    ("text", "expected"),
    [(r"C:\runs\cct", False), ("c:/runs/cct", False), (r"C:\code\model.py:Net", True), ("m:Net", True)],
)
def test_a_drive_letter_is_no_module(text, expected):
    assert is_reference(text) == expected
