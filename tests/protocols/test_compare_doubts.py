"""Tables from which a guess would give a wrong verdict. Each is judged rightly, or refused with the cure."""

import re
import shlex

import numpy as np
import pytest
from scipy import stats

from compnets import CompnetsError
from compnets.protocols import compare
from tests.protocols.test_compare import LONG, NEW, OLD, PAIRED, RUNS, figures, records, run, table


def judged(cli, text, *flags):
    return run(cli, text, "--baseline", "old", *flags)


def cures(done):
    """The lines that a refusal offers to paste."""
    assert done.status == 2, done.text
    return [shlex.split(line) for line in re.findall(r"^  (--.*)$", done.err, re.MULTILINE)]


def problems(done):
    return [(row["arm"], row["seed"], row["problem"]) for row in done.json["tables"]["problems"]]


def log(header="arm,seed,epoch,score", lost=(), last="nan"):
    """Three epochs a run, of which the last has the run's score. `lost` runs end with `last` instead."""
    lines = [header]
    for arm, seed, score in RUNS:
        lines += [f"{arm},{seed},{epoch},{score - 0.01 * (2 - epoch):.3f}" for epoch in (0, 1)]
        if (arm, seed) not in lost:
            lines.append(f"{arm},{seed},2,{score}")
        elif last is not None:
            lines.append(f"{arm},{seed},2,{last}")
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize("name", ["val_loss", "fid", "value", "f1", "brier_score", "acc_drop", "acc (error)"])
def test_an_unknown_metric_needs_its_direction(cli, name):
    text = LONG.replace("score", name)
    assert cures(judged(cli, text)) == [["--higher-is-better"], ["--lower-is-better"]]
    assert judged(cli, text, "--higher-is-better").status == 0
    assert judged(cli, text, "--lower-is-better").status == 1
    assert judged(cli, text, "--lower-is-better", "--higher-is-better").status == 2


@pytest.mark.parametrize(
    "name", ["Score", "acc", "val/acc", "Test Accuracy (%)", "metrics.top1", "eval_acc5"]
)
def test_accuracy_keeps_its_direction(cli, name):
    assert figures(judged(cli, LONG.replace("score", name)).json["rows"][0]) == PAIRED


def test_the_direction_in_python():
    runs = [{"arm": arm, "seed": seed, "f1": x} for arm, seed, x in RUNS]
    assert compare(runs, baseline="old", margin=0.05, higher_is_better=True)
    assert compare(runs, baseline="old", margin=0.05, lower_is_better=False)
    assert compare(runs, baseline="old", margin=0.05, higher_is_better=False).outcome == "falsified"
    with pytest.raises(CompnetsError, match="contradict"):
        compare(runs, baseline="old", margin=0.05, higher_is_better=True, lower_is_better=True)


@pytest.mark.parametrize("asked", ["test.acc", "acc", "train.acc (best)"])
def test_no_other_column_is_scored_than_the_one_asked_for(cli, asked):
    assert "unknown column" in judged(cli, LONG.replace("score", "train.acc"), "--metric", asked).text


@pytest.mark.parametrize("header", ["acc,elapsed", "train_acc,test_f1", "val_acc,test_acc"])
def test_two_measured_columns_need_a_choice(cli, header):
    text = table(f"arm,seed,{header}", lambda a, s, x: (a, s, f"tensor({x}, device='cuda:0')", 9 - x))
    first, _ = cures(judged(cli, text))
    assert figures(judged(cli, text, *first).json["rows"][0]) == PAIRED


def test_lower_is_better_does_not_turn_the_score_round_when_there_is_a_loss(cli):
    text = table("arm,seed,score,loss", lambda a, s, x: (a, s, x, 1 - x))
    assert ["--metric", "loss"] in cures(judged(cli, text, "--lower-is-better"))


@pytest.mark.parametrize("key", ["seed", "run"])
def test_epochs_are_not_seeds(cli, key):
    text = log(f"arm,{key},epoch,score")
    offered = cures(judged(cli, text))
    assert offered[:2] == [["--where", "epoch=2"], ["--repeats", "last"]]
    for flags in offered[:2]:
        (row,) = judged(cli, text, *flags).json["rows"]
        assert (row["seeds"], row["effect"]) == (4, pytest.approx(PAIRED[0]))
        assert row["method"] == {"seed": "paired", "run": "Welch"}[key]


@pytest.mark.parametrize(
    "text",
    [
        table("arm,epoch,score", lambda *cells: cells),
        table("arm,checkpoint,score", lambda *cells: cells),
        "epoch,old,new\n" + "".join(f"{s},{OLD[s]},{NEW[s]}\n" for s in range(4)),
        "checkpoint,old,new\n" + "".join(f"{s},{OLD[s]},{NEW[s]}\n" for s in range(4)),
        "old,new\n" + "".join(f"{OLD[s]},{NEW[s]}\n" for s in range(4)),
        table("arm,name,trainer.seed,score", lambda a, s, x: (a, f"r{x}", 0, x)),
        ",old,new\n" + "".join(f"{s},{OLD[s]},{NEW[s]}\n" for s in range(4)),
        f"arm,128,256,512,1024\nold,{str(OLD)[1:-1]}\nnew,{str(NEW)[1:-1]}",
    ],
)
def test_without_seeds_nothing_else_is_taken_for_them(cli, text):
    done = judged(cli, text)
    assert done.status == 2 and "seed" in done.text


def test_a_table_of_nothing_but_scores_is_unpaired(cli):
    welch = (PAIRED[0], *stats.ttest_ind(NEW, OLD, equal_var=False).confidence_interval())
    done = judged(cli, table("arm,score", lambda a, s, x: (a, x)))
    assert figures(done.json["rows"][0]) == welch and "independent run" in done.text


def test_checkpoints_with_names_of_their_own_are_not_runs(cli):
    assert judged(cli, table("arm,name,state,epoch,score", lambda a, s, x: (a, x, "done", s, x))).status == 3


def test_a_column_that_names_the_metric_decides_the_direction(cli):
    text = table("arm,seed,score,metric", lambda *cells: (*cells, "loss"))
    assert ["--lower-is-better"] in cures(judged(cli, text))
    assert judged(cli, text.replace("loss", "acc").replace("score", "value")).status == 0


def test_notes_are_no_arm(cli):
    text = "seed,old,new,Notes\n" + "".join(f"{s},{OLD[s]},{NEW[s]},see log {s}\n" for s in range(4))
    assert [figures(row) for row in judged(cli, text).json["rows"]] == [PAIRED]


@pytest.mark.parametrize("flags", [("--repeats", "last"), ("--repeats", "mean"), ("--where", "epoch=2")])
@pytest.mark.parametrize("last", ["nan", "", None])
def test_a_run_that_diverged_or_stopped_is_not_scored_at_an_earlier_epoch(cli, flags, last):
    done = judged(cli, log(lost=[("new", 1)], last=last), *flags)
    assert (done.status, [each[:2] for each in problems(done) if each[2] != "repeated"]) == (3, [("new", 1)])


def test_a_log_without_steps_that_ends_in_a_crash_is_no_rerun(cli):
    text = log().replace("epoch", "note").replace("score", "score,state") + "new,1,3,0.1,crashed\n"
    assert judged(cli, text, "--repeats", "last").status == 3


def test_a_column_beside_the_seeds_is_named_as_left_out(cli):
    done = judged(cli, "arm,seed 0,seed 1,seed 2 (rerun)\nold,.1,.11,.5\nnew,.8,.82,.1")
    assert "Not taken for a seed: seed 2 (rerun)" in done.text


def test_the_last_epoch_is_the_latest_whatever_the_order_of_the_rows(cli):
    header, *lines = log().splitlines()
    done = judged(cli, "\n".join([header, *reversed(lines)]), "--repeats", "last")
    assert [row["score"] for row in done.json["tables"]["seeds"] if row["arm"] == "old"] == OLD[::-1]


def test_a_log_with_a_row_for_each_logged_value(cli):
    """As Lightning's CSV logger writes it."""
    lines = [f"{a},{s},{e},{x - 1 + e},\n{a},{s},{e},,0.3" for a, s, x in RUNS for e in (0, 1)]
    text = "\n".join(["arm,seed,epoch,val_acc,train_loss", *lines])
    for flags in (("--repeats", "last"), ("--where", "epoch=1")):
        done = judged(cli, text, *flags)
        assert (done.status, figures(done.json["rows"][0])) == (0, PAIRED), done.text


def test_a_run_that_stopped_short_is_named_as_unfinished(cli):
    def exported(a, s, x):
        return s, {"_step": 3 if (a, s) == ("new", 2) else 100, "acc": x}, {"arm": a, "seed": s}, f"r{x}"

    text = table(",summary,config,name", exported)
    done = judged(cli, text)
    assert (done.status, problems(done)) == (3, [("new", 2, "unfinished")]) and "--ignore _step" in done.text
    assert figures(judged(cli, text, "--ignore", "_step").json["rows"][0]) == PAIRED
    stopped_early = table("arm,seed,state,epoch,score", lambda a, s, x: (a, s, "finished", s, x))
    assert judged(cli, stopped_early).status == 0


@pytest.mark.parametrize(
    "text",
    [
        "seed,old,new\n" + "".join(f"{s},{OLD[s]},{NEW[s]}\n" for s in range(4)) + "4,0.7,\n",
        f"arm,seed 0,seed 1,seed 2,seed 3,seed 4\nold,{str(OLD)[1:-1]},0.7\nnew,{str(NEW)[1:-1]},",
    ],
)
def test_a_blank_is_a_failed_run_in_every_layout(cli, text):
    done = judged(cli, text)
    assert (done.status, problems(done)) == (3, [("new", 4, "failed")])


def test_a_baseline_of_lucky_survivors_falsifies_nothing(cli):
    assert run(cli, LONG + "new,4,nan\nold,4,0.7\n", "--baseline", "new").status == 3
    assert run(cli, LONG + "new,4,0.8\nold,4,nan\n", "--baseline", "new").status == 1


def test_runs_that_cannot_be_paired_cannot_hide_a_loss(cli):
    done = judged(cli, LONG + "new,4,0.1\nnew,5,0.1\n")
    assert done.status == 3 and "could not be paired" in done.text


@pytest.mark.parametrize("name", ["SE", "max", "n", "time", "gain"])
def test_no_column_of_a_wide_table_is_left_out_for_its_name(cli, name):
    text = f"seed,old,new,{name}\n" + "".join(f"{s},{OLD[s]},{NEW[s]},0.{s + 11}\n" for s in range(4))
    done = judged(cli, text)
    assert (done.status, [row["arm"] for row in done.json["rows"]]) == (1, ["new", name])


def test_a_column_that_may_be_a_summary_is_asked_about(cli):
    text = "seed,old,new,diff\n" + "".join(f"{s},{OLD[s]},{NEW[s]},0.{s + 11}\n" for s in range(4))
    assert [judged(cli, text, *flags).status for flags in cures(judged(cli, text))] == [0, 1]


@pytest.mark.parametrize(
    ("old", "new", "step"),
    [
        ([0.71, 0.74], [0.78, 0.81], 0.01),
        (np.float32([0.71, 0.74]).tolist(), np.float32([0.78, 0.81]).tolist(), 0.01),
        ([91 / 127, 94 / 127], [100 / 127, 103 / 127], 1 / 127),
    ],
)
def test_an_interval_allows_for_the_rounding_of_the_scores(old, new, step):
    runs = [(arm, seed, x) for arm, xs in (("old", old), ("new", new)) for seed, x in enumerate(xs)]
    findings = compare(records(runs), baseline="old", margin=0.05)
    half = stats.t.ppf(0.975, 1) * np.sqrt(2 * step**2 / 12) / np.sqrt(2)
    assert findings.outcome == "inconclusive"
    assert findings.rows[0]["high"] - findings.rows[0]["effect"] == pytest.approx(half)


def test_fractions_beside_percentages_are_refused(cli):
    text = table("arm,seed,score", lambda a, s, x: (a, s, round(80 * x, 1) if a == "new" else x))
    (flags,) = cures(done := judged(cli, text))
    assert "percent" in done.text and judged(cli, text, *flags).status == 0


def test_a_margin_in_points_is_refused_where_percentages_are_read_as_fractions(cli):
    text = table("arm,seed,score", lambda a, s, x: (a, s, f"{100 * x:.1f}%"))
    assert cures(judged(cli, text, "--margin", 2)) == [["--margin", "0.02"]]


def test_a_size_in_a_name_is_no_seed(cli):
    done = run(cli, LONG.replace("old", "vit-s16").replace("new", "vit-s32"), "--baseline", "vit-s16")
    assert (done.json["rows"][0]["arm"], figures(done.json["rows"][0])) == ("vit-s32", PAIRED)


def test_where_compares_what_is_written(cli):
    other = "".join(f"{arm},{seed + 4},0.5,1.10\n" for arm, seed, _ in RUNS)
    text = table("arm,seed,score,version", lambda *cells: (*cells, "1.1")) + other
    assert figures(judged(cli, text, "--where", "version=1.1").json["rows"][0]) == PAIRED
    assert judged(cli, "arm,seed,score,version\n" + other, "--where", "version=1.1").status == 2
    assert "twice" in judged(cli, text, "--where", "version=1.1", "--where", "version=1.10").text


@pytest.mark.parametrize(("cell", "asked"), [("TRUE", "true"), ("0.001", "1e-3"), ("4.0", "4")])
def test_where_finds_what_a_spreadsheet_rewrote(cli, cell, asked):
    text = table("arm,seed,score,lr", lambda *cells: (*cells, cell)) + "old,0,1,7\n"
    assert figures(judged(cli, text, "--where", f"lr={asked}").json["rows"][0]) == PAIRED


def data_sets(gains, shift=0):
    """Scores by data set and arm, and their table. `shift` gives each data set seeds of its own."""
    rng = np.random.default_rng(0)
    scores, lines = {}, ["model,dataset,seed,score"]
    for place, (name, gain) in enumerate(gains.items()):
        for arm, mean in (("old", place + 2), ("new", place + 2 + gain)):
            scores[name, arm] = mean + rng.normal(0, 0.01, 5)
            lines += [f"{arm},{name},{s + shift * place},{x}" for s, x in enumerate(scores[name, arm])]
    return scores, "\n".join(lines)


@pytest.mark.parametrize("shift", [0, 5])
def test_data_sets_are_judged_each_and_pooled(cli, shift):
    scores, text = data_sets({"a": 0.2, "b": 0.4}, shift)
    assert ["--block", "dataset"] in cures(judged(cli, text, "--repeats", "last"))
    done = judged(cli, text, "--block", "dataset")
    rows = {row["block"]: row for row in done.json["rows"]}
    a, b = (scores[name, "new"] - scores[name, "old"] for name in "ab")
    tests = {"a": stats.ttest_1samp(a, 0), "b": stats.ttest_1samp(b, 0)}
    tests["pooled"] = stats.ttest_1samp((a + b) / 2, 0)  # one seed's runs on two data sets count once
    limits = {name: np.array(test.confidence_interval(1 - 0.05 / 3)) for name, test in tests.items()}
    if shift:
        limits["pooled"] = (limits["a"] + limits["b"]) / 2
    for name in limits:
        assert (rows[name]["low"], rows[name]["high"]) == pytest.approx(limits[name])
    assert done.status == 0


def test_a_pooled_gain_does_not_cover_a_data_set_that_is_lost_or_absent(cli):
    _, text = data_sets({"a": 0.9, "b": -0.2})
    done = judged(cli, text, "--block", "dataset", "--out", "out")
    assert done.status == 1
    assert [row["verdict"] for row in done.json["rows"]] == ["above margin", "negative", "above margin"]
    absent = "\n".join(line for line in text.splitlines() if not line.startswith("new,b"))
    assert judged(cli, absent, "--block", "dataset").status == 3


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (LONG + "Total,12,6.137\n", "line 10: 'Total' could be an arm or a summary"),
        (LONG + "old,Mittelwert,0.714\n", "line 10: 'Mittelwert' is no seed"),
        (LONG + "old,,0.714\n", "line 10: this run has no seed"),
        (LONG.replace("old", "Old.", 1), "'Old.' and 'old' could be one arm"),
        (LONG.replace("new", "\N{FULLWIDTH LATIN SMALL LETTER N}ew", 1), "could be one arm"),
        (table("arm,seed,score,score", lambda a, s, x: (a, s, x, -x)), "two columns"),
    ],
)
def test_a_row_that_could_be_a_slip_is_asked_about(cli, text, cause):
    done = judged(cli, text)
    assert (done.status, cause in done.text) == (2, True), done.text
