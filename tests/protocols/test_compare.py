"""`compare`: its intervals against SciPy's, and tables of runs as people and trackers save them."""

import csv
import io
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from compnets import CompnetsError
from compnets.protocols import compare
from tests.test_formats import keys

OLD, NEW = [0.701, 0.742, 0.725, 0.688], [0.812, 0.845, 0.821, 0.803]
RUNS = [(arm, seed, x) for arm, scores in (("old", OLD), ("new", NEW)) for seed, x in enumerate(scores)]
LONG = "arm,seed,score\n" + "".join(f"{arm},{seed},{x}\n" for arm, seed, x in RUNS)
PAIRED = (np.mean(NEW) - np.mean(OLD), *stats.ttest_rel(NEW, OLD).confidence_interval())


def records(runs):
    return [dict(zip(("arm", "seed", "score"), run, strict=True)) for run in runs]


def figures(row):
    return pytest.approx((row["effect"], row["low"], row["high"]))


def table(header, row, runs=RUNS):
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_ALL).writerows([header.split(","), *(row(*run) for run in runs)])
    return text.getvalue()


def run(cli, text, *flags, encoding="utf-8"):
    Path("runs.csv").write_bytes(text.encode(encoding))
    done = cli("compare", "runs.csv", "--margin", 0.05, "--json", "out.json", *flags)
    done.json = json.loads(Path("out.json").read_text()) if done.status != 2 else None
    return done


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("paired", [True, False])
def test_intervals_agree_with_scipy_whatever_the_order_of_the_rows(paired, seed):
    rng = np.random.default_rng(seed)
    scores = {arm: rng.normal(0, i + 1, 5 if paired else 3 + 2 * i) for i, arm in enumerate("abc")}
    runs = [(arm, s + 100 * ord(arm) * (not paired), x) for arm in scores for s, x in enumerate(scores[arm])]
    findings = compare(records(runs[i] for i in rng.permutation(len(runs))), baseline="a", margin=0.1)
    assert len(findings.rows) == 2 and ("Welch" in findings.message) == (not paired)
    for row in findings.rows:
        sides = scores[row["arm"]], scores["a"]
        test = stats.ttest_rel(*sides) if paired else stats.ttest_ind(*sides, equal_var=False)
        assert (sides[0].mean() - sides[1].mean(), *test.confidence_interval(1 - 0.05 / 2)) == figures(row)


LAYOUTS = {
    "long": LONG,
    "german": "Ergebnisse\n\n" + LONG.replace(",", ";").replace(".", ",").replace("\n", "\r\n"),
    "tabs": LONG.replace(",", "\t"),
    "percent": table("Arm,Seed,Accuracy", lambda a, s, x: (a, s, f"{100 * x:.1f}%")),
    "pandas": table(",model,seed,acc", lambda a, s, x: (s + 4 * (a == "new"), a, float(s), x)),
    "a column an arm": "seed,old,new\n"
    + "".join(f"{s},{OLD[s]},{NEW[s]}\n" for s in range(4))
    + "mean,.7,.8",
    "a column a seed": "model,seed 0,seed 1,seed 2,seed 3,Mean\n"
    + f"old,{str(OLD)[1:-1]},.7\nnew,{str(NEW)[1:-1]},.8",
    "seeds in names": table("run,acc", lambda a, s, x: (f"{a}-seed{s}", x)),
    "json lines": "\n".join(map(json.dumps, records(RUNS))),
    "json array": json.dumps(records(RUNS), indent=1),
    "nested": "\n".join(
        json.dumps({"config": {"arm": a, "seed": s}, "summary": {"acc": x}}) for a, s, x in RUNS
    ),
    "markdown": "| arm | seed | score |\n|---|---|--:|\n"
    + "".join(f"| {a} | {s} | {x} |\n" for a, s, x in RUNS),
    "wandb": table(
        "Name,State,Notes,User,Tags,Created,Runtime,Sweep,lr,seed,variant,_step,val/acc",
        lambda a, s, x: (
            f"calm-sun-{x}",
            "finished",
            "-",
            "",
            "",
            "2025-01-02T10:00:00.000Z",
            60 + s,
            "",
            0.1,
            s,
            a,
            9,
            x,
        ),
    ),
    "wandb api": table(
        ",summary,config,name",
        lambda a, s, x: (
            s,
            {"acc": x, "_runtime": s, "_wandb": {"runtime": s}},
            {"seed": s, "kind": a},
            f"r{x}",
        ),
    ),
    "mlflow": table(
        "run_id,experiment_id,status,artifact_uri,start_time,metrics.acc,params.seed,params.net,tags.mlflow.runName",
        lambda a, s, x: (f"f{x}", 1, "FINISHED", "file:///x", "2025-01-02 10:00:00", x, s, a, f"r{x}"),
    ),
    "mlflow page": table(
        "Start Time,Duration,Run ID,Name,Source Type,Source Name,User,Status,net,seed,acc",
        lambda a, s, x: (
            "2025-01-02 10:00:00",
            "1.2min",
            f"f{x}",
            f"r{x}",
            "LOCAL",
            "t.py",
            "me",
            "FINISHED",
            a,
            s,
            x,
        ),
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_interval(cli, layout):
    done = run(cli, LAYOUTS[layout], "--baseline", "old")
    assert done.status == 0, done.text
    (row,) = done.json["rows"]
    assert (done.json["format"], done.json["outcome"], row["arm"]) == (1, "passed", "new")
    assert figures(row) == PAIRED


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_every_encoding_keeps_the_names(cli, encoding):
    done = run(cli, LONG.replace("new", "naïve"), "--baseline", "old", encoding=encoding)
    assert done.json["rows"][0]["arm"] == "naïve"


def test_flags_name_the_columns(cli):
    text = table("who,draw,a,b,split", lambda a, s, x: (a, s, 0, -x, "test")) + "old,0,1,1,train"
    assert "--where split=test" in run(cli, text, "--baseline", "old", "--arm", "who", "--seed", "draw").err
    flags = ("--arm", "who", "--seed", "draw", "--metric", "b", "--where", "split=test", "--lower-is-better")
    assert figures(run(cli, text, "--baseline", "old", *flags).json["rows"][0]) == PAIRED


def test_the_verdicts_and_their_statuses(cli):
    assert run(cli, LONG, "--baseline", "new").status == 1
    close = run(cli, LONG, "--baseline", "old", "--margin", 0.1)
    assert close.status == 3 and f"About {close.json['seeds_needed']} seeds" in close.text
    assert compare(records(RUNS[::4]), baseline="old", margin=0.05).outcome == "inconclusive"  # one seed
    unseeded = [(arm, seed, len(arm) / 10) for arm in ("a", "better") for seed in range(3)]
    assert compare(records(unseeded), baseline="a", margin=0.05).outcome == "inconclusive"


@pytest.mark.parametrize(
    ("text", "problem", "status"),
    [
        (LONG + "new,0,0.812\n", ("new", 0, "repeated"), 0),
        (LONG + "old,4,0.7\n", ("new", 4, "missing"), 0),
        (LONG + "old,4,0.7\nnew,4,NaN\n", ("new", 4, "failed"), 3),
        (LONG + "old,4,0.7\nnew,4,\n", ("new", 4, "failed"), 3),
        (LONG.replace("score", "score,state") + "new,0,0.1,crashed\n", ("new", 0, "failed"), 0),
    ],
)
def test_no_run_is_dropped_silently(cli, text, problem, status):
    done = run(cli, text, "--baseline", "old")
    assert [(r["arm"], r["seed"], r["problem"]) for r in done.json["tables"]["problems"]] == [problem]
    assert done.status == status and "{} with seed {}: {}".format(*problem) in done.text
    assert figures(done.json["rows"][0]) == PAIRED


@pytest.mark.parametrize("name", ["#1", "<new>", "=new", "max", "NA"])
def test_no_name_hides_an_arm(cli, name):
    (row,) = run(cli, LONG.replace("new", name), "--baseline", "old").json["rows"]
    assert row["arm"] == name and figures(row) == PAIRED


@pytest.mark.parametrize(
    "text",
    [
        LONG + "Total,,6.137\n",
        LONG + "old,mean,0.714\n",
        LONG + "Source: our own runs\n",
        LONG.replace("new,3", "new,3.00E+00").replace("new,2", "new,2E+00"),
    ],
    ids=["a total", "a mean", "a footnote", "an exponent"],
)
def test_no_new_arm_or_seed_comes_of(cli, text):
    (row,) = run(cli, text, "--baseline", "old").json["rows"]
    assert row["arm"] == "new" and figures(row) == PAIRED


def test_a_stored_comparison_keeps_its_keys_and_figures(cli):
    folder = Path(__file__).parents[1] / "fixtures/v2"
    cli("compare", folder / "runs.csv", "--baseline", "baseline", "--margin", 0.02, "--json", "now.json")
    stored, now = (json.loads(path.read_text()) for path in (folder / "compare.json", Path("now.json")))
    assert keys(stored) <= keys(now) and now["rows"] == [pytest.approx(row) for row in stored["rows"]]


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        (LONG + "new,0,0.9\n", (), "new with seed 0 is repeated: lines 6, 10"),
        (LONG + "new,4,0,9\n", (), "line 10: there are more cells than headings"),
        (LONG + "new,4,good\n", (), "line 10: the score 'good'"),
        (LONG + ",4,0.9\n", (), "line 10: this run has no arm"),
        ("arm;seed;score\nold;0;1.200\nold;1;900\nnew;0;800\nnew;1;700\n", (), "--decimal"),
        (LONG, ("--baseline", "olde"), "Did you mean 'old'"),
        (LONG, ("--metric", "scor"), "Did you mean 'score'"),
        (LONG, ("--margin", "nan"), "margin"),
        (LONG, ("--margin", "inf"), "margin"),
        (LONG, ("--json", "runs.csv"), "would overwrite"),
        ("arm,seed,score\n", (), "there are no runs"),
        ("", (), "needs a header"),
        ('{"arm": "old"}\n{"arm": \n', (), "line 2: this is not JSON"),
    ],
)
def test_bad_input_names_its_cause(cli, text, flags, cause):
    done = run(cli, text, "--baseline", "old", *flags)
    assert (done.status, cause in done.text, Path("runs.csv").read_text()) == (2, True, text), done.text


def test_a_folder_of_results_cannot_replace_the_table(cli):
    Path("tables").mkdir()
    Path("tables/seeds.csv").write_text(LONG)
    done = cli("compare", "tables/seeds.csv", "--baseline", "old", "--margin", 0.05, "--out", ".")
    assert (done.status, Path("tables/seeds.csv").read_text()) == (2, LONG)


def test_repeats_count_once_in_the_way_that_is_asked():
    runs = records([*RUNS, ("new", 0, 0.912)])
    effects = [
        compare(runs, baseline="old", margin=0.05, repeats=r).rows[0] for r in ("first", "mean", "last")
    ]
    assert [row["effect"] - PAIRED[0] for row in effects] == pytest.approx([0, 0.05 / 4, 0.1 / 4])
    with pytest.raises(CompnetsError, match="a run is a dictionary"):
        compare(RUNS, baseline="old", margin=0.05)


def test_component_columns_give_the_factorial_effects(cli):
    rng = np.random.default_rng(0)
    cells = {
        (a, b): 0.2 * a + 0.4 * a * b + rng.normal(0, 0.01, 5) for a, b in itertools.product((0, 1), repeat=2)
    }
    runs = [(a, bool(b), seed, x) for (a, b), scores in cells.items() for seed, x in enumerate(scores)]
    done = run(
        cli,
        table("gate,memory,seed,score", lambda *cells: cells, runs),
        *["--component", "gate", "--component", "memory"],
    )
    rows = {row["component"]: row for row in done.json["tables"]["components"]}
    by_seed = {
        "gate": (cells[1, 1] - cells[0, 1] + cells[1, 0] - cells[0, 0]) / 2,
        "gate with memory": cells[1, 1] - cells[0, 1] - cells[1, 0] + cells[0, 0],
    }
    for name, values in by_seed.items():
        limits = stats.ttest_1samp(values, 0).confidence_interval(1 - 0.05 / len(rows))
        assert (values.mean(), *limits) == figures(rows[name])
    assert done.status == 0


def test_the_page_has_the_plot_and_keeps_names_as_text(cli):
    assert run(cli, LONG.replace("new", "<b>new"), "--baseline", "old", "--out", "out").status == 0
    page = Path("out/report.html").read_text()
    assert "<b>new" not in page and "&lt;b&gt;new" in page and "svg" in page
