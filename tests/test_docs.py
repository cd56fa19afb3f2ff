"""The manual's examples run as they are printed."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FILES = {
    name: code
    for page in PAGES
    for code, name in re.findall(r"```\w+\n(# (\w+\.\w+)\n.*?)```", page.read_text(), re.S)
}


@pytest.fixture(autouse=True)
def _examples(_own_folder):
    for name, code in FILES.items():
        Path(name).write_text(code)


def commands(page, containing):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)
    return [shlex.split(line)[1:] for line in next(b for b in blocks if containing in b).splitlines()]


def test_the_law_examples(pytester):
    pytester.makepyfile(**{name[:-3]: code for name, code in FILES.items() if name.startswith("test_")})
    pytester.runpytest_subprocess().assert_outcomes(passed=4)


@pytest.mark.parametrize(
    ("page", "containing"),
    [
        ("falsifiers.md", "falsify ablation"),
        ("falsifiers.md", "falsify extrapolation"),
        ("own-training.md", "own_loop.py"),
        ("own-training.md", "compnets compare"),
        ("own-training.md", "held-out-combinations"),
        ("state-tracking.md", "compnets words"),
        ("spaces.md", "compnets deform"),
        ("spaces.md", "scene.toml"),
        ("channels.md", "cformer-v1"),
        ("channels.md", "compnets hodge"),
        ("language-models.md", "compnets perplexity"),
        ("proofs.md", "compnets certify"),
        ("ci.md", "compnets report"),
    ],
)
def test_the_commands(cli, page, containing):
    for command in commands(page, containing):
        run = cli(*command)
        assert run.status == 0, run.text


def test_the_ablation_example_is_short():
    assert len(FILES["study.py"].splitlines()) < 30


def test_the_experiment_script():
    assert subprocess.run([sys.executable, "experiment.py"]).returncode == 0


@pytest.mark.parametrize("script", ["loops.py", "split.py", "claims.py"])
def test_the_library_examples(script):
    assert "assert" in FILES[script] and runpy.run_path(script)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w/.-]+\.md)(?:#([\w-]+))?\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / file).read_text(), re.M)
        assert not anchor or anchor in [
            heading.lower().replace(" ", "-").replace("'", "") for heading in headings
        ]
