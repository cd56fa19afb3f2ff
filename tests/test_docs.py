"""The manual's examples run as they are printed."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.manual import PAGES, ROOT, files, follow

RECIPES = files("docs/recipes.md")


def write_files(page):
    for name, text in files(f"docs/{page}").items():
        Path(name).write_text(text)


def commands(page, containing):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)
    return [shlex.split(line)[1:] for line in next(b for b in blocks if containing in b).splitlines()]


@pytest.mark.parametrize(("page", "count"), [("README.md", 4), ("docs/parallel.md", 2)])
def test_a_page_is_followed_to_its_end(cli, page, count):
    def run(command):
        done = cli(*command[1:])
        return done.status, done.out

    assert follow(page, run) == count


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe(name):
    write_files("recipes.md")
    assert "raise_for_failure()" in RECIPES[name] and runpy.run_path(name)


def test_the_law_examples(pytester):
    write_files("laws.md")
    write_files("subjects.md")
    pytester.runpytest_inprocess().assert_outcomes(passed=5)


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
    write_files("falsifiers.md")  # other pages build on its study
    write_files(page)
    for command in commands(page, containing):
        run = cli(*command)
        assert run.status == 0, run.text


def test_the_ablation_example_is_short():
    assert len(files("docs/falsifiers.md")["study.py"].splitlines()) < 30


def test_the_experiment_script():
    write_files("falsifiers.md")
    assert subprocess.run([sys.executable, "experiment.py"]).returncode == 0


@pytest.mark.parametrize(
    ("page", "script"),
    [
        ("models.md", "host.py"),
        ("spaces.md", "loops.py"),
        ("channels.md", "split.py"),
        ("falsifiers.md", "claims.py"),
    ],
)
def test_the_library_examples(page, script):
    write_files(page)
    assert "assert" in Path(script).read_text() and runpy.run_path(script)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w/.-]+\.md)(?:#([\w-]+))?\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / file).read_text(), re.M)
        assert not anchor or anchor in [
            heading.lower().replace(" ", "-").replace("'", "") for heading in headings
        ]
