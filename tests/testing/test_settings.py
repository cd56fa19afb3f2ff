"""`[tool.compnets]`, under the command and under pytest."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from compnets import CompnetsError
from compnets.testing import gate  # noqa: F401 (pytester would unload what its own runs import)
from compnets.testing.settings import Settings, read_project

MODELS = """
import torch, compnets

def Sound():
    return torch.nn.Linear(3, 3)

def Leaky():
    return torch.nn.Softmax(1)

declared = compnets.Subject(Sound, compnets.features(3, max_len=4), laws=["deterministic", "live"])
"""
SHARED = "features = 3\nmax-len = 4\neffort = 0.05\n"
BOTH = 'targets = ["models.py:Sound", "models.py:Leaky"]\nlaws = ["causal"]\n'


@pytest.fixture
def pytester(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p no:unraisableexception")  # it collects garbage for a second
    return pytester


def project(table, rest=""):
    Path("models.py").write_text(MODELS)
    Path("pyproject.toml").write_text(f"{rest}\n[tool.compnets]\n{SHARED}{table}")
    return Path("pyproject.toml")


def outcomes(file="out.json"):
    return [(r["subject"], r["law"], r["outcome"]) for r in json.loads(Path(file).read_bytes())["results"]]


@pytest.mark.parametrize(
    ("table", "status", "counts"),
    [
        (BOTH, 1, {"passed": 1, "failed": 1}),
        (
            BOTH + 'expected-failures = { "models.py:Leaky" = { causal = "mixes" } }',
            0,
            {"passed": 1, "xfailed": 1},
        ),
        (BOTH + 'expected_failures = { causal = "mixes" }', 1, {"failed": 1, "xfailed": 1}),
        ('targets = ["models.py:declared"]', 0, {"passed": 2}),
        ('targets = ["models.py:Sound"]\nlaws = ["deterministic"]\nrequire-proof = true', 3, {"failed": 1}),
        ('targets = ["models.py:Gone"]\nlaws = ["causal"]', 2, {"failed": 1}),
        (
            'targets = ["models.py:Sound", { target = "models.py:Sound", seed = 1 }]\nlaws = ["local=0"]',
            0,
            {"passed": 2},
        ),
    ],
    ids=["fault", "expected", "unexpected-pass", "declared", "no-proof", "missing", "twice"],
)
def test_the_command_and_pytest_run_one_gate(pytester, cli, table, status, counts):
    project(table)
    assert cli("check", "--json", "out.json").status == status
    pytester.runpytest_inprocess("--junitxml", "out.xml").assert_outcomes(**counts)
    properties = [json.loads(each.get("value")) for each in ElementTree.parse("out.xml").iter("property")]
    assert [(r["subject"], r["law"], r["outcome"]) for r in properties] == outcomes()


@pytest.mark.parametrize(
    ("testpaths", "arguments", "count"),
    [
        ("tests", [], 3),
        (".", [], 3),
        ("tests", ["tests"], 1),
        ("tests", ["pyproject.toml", "-k", "Leaky"], 1),
    ],
)
def test_pytest_finds_the_gate_unless_other_tests_are_named(pytester, testpaths, arguments, count):
    project(BOTH, f'[tool.pytest.ini_options]\ntestpaths = ["{testpaths}"]')
    pytester.makepyfile(**{"tests/test_own": "def test_own(): pass"})
    Path("tests/pyproject.toml").write_text("[tool.compnets]\nthe_data_of_a_test = true")
    found = pytester.inline_run("--collect-only", *arguments)
    assert (found.ret, len(found.getcall("pytest_collection_finish").session.items)) == (0, count)


def test_workers_collect_the_same_gate(pytester):
    project(BOTH, '[tool.pytest.ini_options]\ntestpaths = ["tests"]')
    pytester.makepyfile(**{"tests/test_own": "def test_own(): pass"})
    run = pytester.runpytest_subprocess("-n", "1", "--compnets-require", "causal")
    run.assert_outcomes(passed=2, failed=1)
    run.stdout.fnmatch_lines(["*FALSIFIED  causal  models.py:Leaky", "PASSED  causal  models.py:Sound"])


def test_an_unknown_key_stops_both_and_suggests_the_nearest(pytester, cli):
    project(BOTH.replace("laws", "lawz"))
    run, tests = cli("check"), pytester.runpytest_inprocess()
    assert (run.status, tests.ret) == (2, pytest.ExitCode.INTERRUPTED)
    assert all("unknown key 'lawz'. Did you mean 'laws'?" in text for text in (run.text, tests.stdout.str()))


def test_from_a_subfolder_targets_are_the_projects_and_outputs_are_the_callers(cli, monkeypatch):
    project(BOTH)
    Path("deep").mkdir()
    monkeypatch.chdir("deep")
    assert cli("check", "--json", "out.json", "--law", "deterministic").status == 0
    assert [law for _, law, _ in outcomes()] == ["deterministic"] * 2 and Path.cwd().name == "deep"


def test_a_named_target_leaves_the_table_unread(cli):
    project("nonsense = 1")
    assert cli("check", "models.py:declared", "--law", "deterministic", "--effort", "0.05").status == 0


def test_no_target_anywhere_is_an_error(cli):
    Path("pyproject.toml").write_text("[project]\nname = 'mine'")
    run = cli("check")
    assert run.status == 2 and "[tool.compnets]" in run.err


def test_no_output_replaces_the_table(cli):
    before = project(BOTH).read_bytes()
    assert cli("check", "--junit", "pyproject.toml").status == 2
    assert Path("pyproject.toml").read_bytes() == before


def test_a_targets_own_settings_win():
    entry = '{ target = "b", tokens = 5, laws = ["live"], expected-failures = { live = "frozen" } }'
    first, second = read_project(project(f'targets = ["a", {entry}]\nexpected-failures.causal = "encoder"'))
    assert first == Settings("a", expected_failures={"causal": "encoder"}, features=3, max_len=4, effort=0.05)
    assert (second.tokens, second.features, second.expected_failures) == (5, None, {"live": "frozen"})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_the_file_as_windows_saves_it(encoding):
    file = project(BOTH + 'expected-failures.causal = "déjà vu"')
    clean = read_project(file)
    file.write_text(file.read_text(), encoding, newline="\r\n")
    assert read_project(file) == clean


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("", "lists no target"),
        ("targets = []", "lists no target"),
        ('targets = "a"', "targets must be a list"),
        ("targets = [1]", "target must be text"),
        ("targets = [{ seed = 1 }]", "needs its name"),
        ('targets = [{ target = "a", sed = 1 }]', "Did you mean 'seed'"),
        (BOTH + "seed = true", "seed must be a whole number"),
        (BOTH + "tokens = 5", "not both"),
        (BOTH + "max_len = 5", "given twice"),
        (BOTH + 'expected-failures = ["causal"]', "a table of reasons"),
        (BOTH + 'expected-failures = { causal = "" }', "needs a reason"),
        (BOTH + 'expected-failures."models.py:Leak".causal = "x"', "Did you mean 'models.py:Leaky'"),
        ("targets = [", "is not TOML"),
    ],
)
def test_a_bad_table_names_its_fault(table, cause):
    with pytest.raises(CompnetsError, match=cause):
        read_project(project(table))
