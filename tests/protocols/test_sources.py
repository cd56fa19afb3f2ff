"""A folder never answers for code that has changed since its cells ran."""

import json
import os
import sys
from pathlib import Path

import pytest

from compnets import CompnetsError
from compnets.protocols import Experiment, falsify
from compnets.protocols.runner import run
from tests import studies

HELPER = "RATE = 1\ndef rate():\n    return RATE\n"
WAYS = {
    "a module": "import helper\ndef arm(cell): return {'y': helper.rate()}",
    "a constant": "from helper import RATE\ndef arm(cell): return {'y': RATE}",
    "in the function": "def arm(cell):\n    import helper\n    return {'y': helper.rate()}",
    "through another": "import middle\ndef arm(cell): return {'y': middle.VALUE}",
    "in a package": "from parts import deep\ndef arm(cell): return {'y': deep.VALUE}",
    "by its name": "import importlib\ndef arm(cell): return {'y': importlib.import_module('helper').rate()}",
}


@pytest.fixture(autouse=True)
def _project(monkeypatch):
    """Cells run in this process, which forgets the project's modules between runs."""
    Path("helper.py").write_text(HELPER)
    Path("middle.py").write_text("from helper import RATE as VALUE")
    Path("parts").mkdir()
    Path("parts/deep.py").write_text("from .deeper import VALUE")
    Path("parts/deeper.py").write_text("from helper import RATE as VALUE")
    Path("plots.py").write_text("")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(run, "run_locally", lambda job, todo, jobs: (job(key) for key in todo))
    yield
    forget()


def forget():
    for name in ("helper", "middle", "parts", "parts.deep", "parts.deeper", "mine"):
        sys.modules.pop(name, None)


def outcome(code, in_a_file=True):
    forget()
    if in_a_file:
        Path("mine.py").write_text(code)
        names = vars(__import__("mine"))
    else:
        exec(code, names := {"__name__": "notebook"})
    return falsify(Experiment("study", {"arm": names["arm"]}, studies.listing, seeds=1), "out").rows[0]["y"]


@pytest.mark.parametrize("way", WAYS)
def test_an_edited_helper_is_noticed_however_it_was_imported(way):
    assert outcome(WAYS[way]) == 1
    Path("plots.py").write_text("# no arm imports this")
    assert outcome(WAYS[way]) == 1
    Path("helper.py").write_text(HELPER.replace("1", "22"))
    with pytest.raises(CompnetsError, match=r"helper\.py has changed"):
        outcome(WAYS[way])
    Path("helper.py").write_text(HELPER.replace("\n", "\r\n"))
    assert outcome(WAYS[way]) == 1


@pytest.mark.parametrize(
    "edit", [("+ 0", "+ 2"), ("SCALE = 1", "SCALE = 2"), ("import helper", "import helper ")]
)
def test_a_notebooks_code_is_noticed_too(edit):
    code = "import helper\nSCALE = 1\ndef arm(cell): return {'y': SCALE * helper.rate() + 0}"
    assert outcome(code, in_a_file=False) == outcome("\n" + code, in_a_file=False) == 1
    if "import" in edit[0]:
        Path("helper.py").write_text(HELPER.replace("1", "22"))
    with pytest.raises(CompnetsError, match="has changed"):
        outcome(code.replace(*edit), in_a_file=False)


def test_a_module_that_a_library_wrote_and_deleted_is_no_edit():
    assert outcome(WAYS["by its name"]) == 1
    Path("helper.py").unlink()
    assert outcome(WAYS["by its name"]) == 1


def test_a_file_that_was_edited_but_not_reloaded_does_not_pass_for_the_code_that_ran():
    Path("mine.py").write_text("def arm(cell): return {'y': 1}")
    study = Experiment("study", {"arm": __import__("mine").arm}, studies.listing, seeds=1)
    Path("mine.py").write_text(edited := "def arm(cell): return {'y': 22}")
    assert falsify(study, "out").rows[0]["y"] == 1
    with pytest.raises(CompnetsError, match="the function arm has changed"):
        outcome(edited)


def test_a_folder_of_the_first_release_goes_by_the_files_dates():
    def as_then():
        manifest = json.loads(Path("out/experiment.json").read_text())
        Path("out/experiment.json").write_text(json.dumps({"format": 1, "config": manifest["config"]}))

    outcome(WAYS["a module"])
    as_then()
    assert outcome(WAYS["a module"]) == 1
    as_then()
    later = Path("out/experiment.json").stat().st_mtime + 9
    os.utime("helper.py", (later, later))
    with pytest.raises(CompnetsError, match=r"helper\.py has changed"):
        outcome(WAYS["a module"])
