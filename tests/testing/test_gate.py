"""The CI gate, run as CI runs it, and the pytest plugin under it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

SORTS_ITS_WORD = """
from compnets.models import LoopDecoder
forward = LoopDecoder.forward
LoopDecoder.forward = lambda self, words: forward(self, words.sort(dim=1).values)
"""
SKIPS_EVERYTHING = """
import pytest
def pytest_runtest_setup():
    pytest.skip("no reason")
"""


def sabotaged(plugin, *command):
    Path("sabotage.py").write_text(plugin)
    environment = os.environ | {
        "PYTHONPATH": str(Path.cwd()),
        "PYTEST_ADDOPTS": "-p sabotage -p no:cacheprovider",
        "COMPNETS_HOME": str(Path.cwd()),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    }
    return subprocess.run(
        [sys.executable, "-m", *command], cwd=ROOT, env=environment, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("plugin", "flags", "status", "evidence"),
    [
        ("", ["-k", "strict"], 0, "PASSED  functorial  torus-transport"),
        (SORTS_ITS_WORD, ["-x"], 1, "FALSIFIED  functorial  torus-transport"),
        (SKIPS_EVERYTHING, [], 1, "no check of 'functorial' passed"),
        ("", ["-k", "generic and sorting"], 1, "no check of 'functorial' passed"),
    ],
    ids=["sound", "sorted", "all-skipped", "deselected"],
)
def test_the_functoriality_gate(plugin, flags, status, evidence):
    run = sabotaged(plugin, "nox", "--no-venv", "-s", "functoriality", "--", *flags)
    assert (run.returncode, evidence in run.stdout) == (status, True), run.stdout + run.stderr


def test_falsifiers_wait_for_their_properties(tmp_path):
    broken = "import pytest\ndef pytest_configure():\n    pytest.exit('a property failed', 1)"
    run = sabotaged(broken, "falsifiers", "ablation-controls", "--scale", "smoke", "--out", tmp_path / "out")
    assert (run.returncode, "no experiment ran" in run.stderr) == (1, True)
    assert not (tmp_path / "out").exists()


def test_the_plugin_reports_across_xdist_workers(pytester):
    pytester.makepyfile("""
        import compnets, torch
        subjects = [
            compnets.Subject(lambda: torch.nn.Linear(3, 3), compnets.features(3, 8), name="sound"),
            compnets.Subject(lambda: torch.nn.Softmax(1), compnets.features(3, 8), name="leaky"),
        ]

        @compnets.parametrize_with_laws(subjects, [compnets.Causal(), "batch-independent"], effort=0.1)
        def test_laws(case):
            case.run()
    """)
    run = pytester.runpytest_subprocess("-n", "2", "--compnets-require", "causal")
    run.assert_outcomes(passed=3, failed=1)
    run.stdout.fnmatch_lines(["*FALSIFIED  causal  leaky", "PASSED  causal  sound", "  searched *"])
    run.stdout.no_fnmatch_line("*no check of*")
