"""What to do about an inconclusive result: how many seeds, adding them, and allowing for the looks."""

import json
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from compnets import CompnetsError
from compnets.protocols import Experiment, Findings, compare, falsify
from compnets.protocols.runner import run
from compnets.protocols.verdicts.statistics import mean_interval, seeds_to_settle
from tests import studies

EXTENDED = Path(__file__).parents[1] / "fixtures/v2/extended"


@pytest.fixture(autouse=True)
def ran(monkeypatch):
    """Cells run in this process, and are noted."""
    keys = []

    def here(job, todo, jobs):
        keys.extend(todo)
        yield from map(job, todo)

    monkeypatch.setattr(run, "run_locally", here)
    return keys


def compared(results):
    runs = [{"arm": arm, "seed": seed, **cell} for arm in results for seed, cell in results[arm].items()]
    return compare(runs, baseline="old", margin=0.1)


def noisy(gain, seeds=3):
    def new(cell):
        return {"score": gain + (-1) ** cell.seed}

    return Experiment("noisy", {"old": lambda cell: {"score": 0.0}, "new": new}, compared, seeds=seeds)


def test_more_seeds_keep_the_finished_cells_and_are_owned_up_to(ran):
    first = falsify(noisy(1.0), "out")
    needed = first.extra["seeds_needed"]
    assert first.outcome == "inconclusive" and f"About {needed} seeds" in first.message
    second = falsify(noisy(1.0, needed), "out")
    assert len(ran) == len(set(ran)) == 2 * needed
    assert second.outcome == "passed" and f"extended from 3 to {needed} seeds" in second.message
    assert falsify(noisy(1.0, needed), "out").extra["extended_from"] == [3]  # running again does not hide it
    with pytest.raises(CompnetsError, match="another configuration"):
        falsify(replace(noisy(1.0, needed + 1), config={"rate": 2}), "out")
    with pytest.raises(CompnetsError, match="max_seeds"):  # it must be declared before the first look
        falsify(noisy(1.0, needed), "out", max_seeds=100)


def test_each_later_look_is_stricter():
    for seeds, alpha in [(4, 0.05), (6, 0.005), (6, 0.005), (8, 0.005 / 3), (10, 0.005 / 6)]:
        (row,) = falsify(noisy(0.1, seeds), "out").rows
        expected = stats.ttest_1samp(0.1 + (-1.0) ** np.arange(seeds), 0).confidence_interval(1 - alpha)
        assert (row["low"], row["high"]) == pytest.approx(tuple(expected))


def test_the_flags(cli):
    Path("mine.py").write_text(
        "import torch\nfrom compnets.protocols import Extrapolation\n"
        "study = Extrapolation(model=lambda: torch.nn.Embedding(2, 2), train_lengths=[2], threshold=0.9, "
        "steps=1, data=lambda count, length: 2 * [torch.randint(2, (count, length))])"
    )
    command = "falsify", "extrapolation", "mine.py:study", "--seeds"
    assert cli(*command, 2, "--out", "a").status == 3
    assert "extended from 2 to 3 seeds" in cli(*command, 3, "--out", "a").text
    assert "of at most 4 seeds" in cli(*command, 2, "--max-seeds", 4, "--out", "b").text
    assert "max_seeds must be" in cli(*command, 2, "--max-seeds", 1, "--out", "c").err


def test_an_extended_folder_that_was_stored_opens_whole(ran):
    shutil.copytree(EXTENDED, "out")
    stored = json.loads(Path("out/result.json").read_text())
    study = Experiment("extended", {"arm": vars}, studies.listing, seeds=2)
    assert falsify(study, "out").extra["extended_from"] == [1] and not ran
    del stored["message"]
    assert stored.items() <= json.loads(Path("out/result.json").read_text()).items()


@pytest.mark.parametrize(
    ("gain", "outcome", "looks"),
    [(50.0, "passed", [3]), (1.0, "passed", [3, 6, 12]), (0.1, "inconclusive", [3, 6, 12, 20])],
)
def test_seeds_are_added_until_there_is_a_verdict(ran, gain, outcome, looks):
    findings = falsify(noisy(gain), "out", max_seeds=20)
    assert (findings.outcome, findings.extra["looks"], len(ran)) == (outcome, looks, 2 * looks[-1])
    gains = gain + (-1.0) ** np.arange(looks[-1])
    expected = stats.ttest_1samp(gains, 0).confidence_interval(1 - 0.05 / 4)
    assert (findings.rows[0]["low"], findings.rows[0]["high"]) == pytest.approx(tuple(expected))


def false_effects(trials, seeds, most=40):
    """Shares of null studies that end with a verdict, by the way in which their seeds are added."""

    def summarise(results):
        gain = mean_interval([cell["gain"] for cell in results["arm"].values()])
        return Findings("passed" if gain.low > 0 else "falsified" if gain.high < 0 else "inconclusive")

    def has_verdict(records, max_seeds=None, count=seeds, look=1):
        study = Experiment("null", {"arm": vars}, summarise, seeds=count)
        found = run.until_settled(study, max_seeds, lambda asked: records[: asked.seeds], look)
        return found.outcome != "inconclusive"

    blank = {"arm": "arm", "status": "finished", "error": None, "seconds": 0, "environment": {}}
    doubling, one_by_one, counts = run.look_counts(seeds, most), range(seeds, most + 1), Counter()
    for gains in np.random.default_rng(0).normal(size=(trials, most)):
        records = [blank | {"seed": seed, "result": {"gain": gain}} for seed, gain in enumerate(gains)]
        counts["max_seeds"] += has_verdict(records, most)
        counts["no allowance"] += any(has_verdict(records, count=count) for count in doubling)
        for way, looks in (("doubling", doubling), ("one by one", one_by_one)):
            counts[way] += any(has_verdict(records, None, n, look) for look, n in enumerate(looks, 1))
    return {way: count / trials for way, count in counts.items()}


@pytest.mark.parametrize("seeds", [3, 5])
def test_false_effects_stay_rare_however_many_looks(seeds, trials=500):
    """The true gain is at the margin, so every verdict is false. No allowance is the broken twin."""
    rates = false_effects(trials, seeds)
    bounds = {"max_seeds": 0.05, "doubling": 0.06, "one by one": 0.06, "no allowance": 0.06}
    too_many = {way for way in rates if rates[way] * trials > stats.binom.ppf(0.99, trials, bounds[way])}
    assert too_many == {"no allowance"}


@pytest.mark.parametrize("effect", [0.3, 0.6, 1.0])
def test_the_advised_seeds_give_a_verdict_four_times_in_five(effect):
    pilot = effect + np.array([-1.0, 0.0, 1.0])  # its spread is 1
    count = seeds_to_settle(mean_interval(pilot), 0.0, len(pilot))
    power = stats.nct.sf(stats.t.ppf(0.975, count - 1), count - 1, effect * count**0.5)
    assert 0.79 <= power <= 0.86


def test_an_estimate_on_the_margin_promises_nothing():
    findings = compared(
        {"old": {n: {"score": 0} for n in range(3)}, "new": {n: {"score": n - 0.9} for n in range(3)}}
    )
    assert "even 1,000 seeds may not settle it" in findings.message
