"""The held-out pair protocol and the tracking laws, on trackers whose faults we know."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import compnets
from compnets import CompnetsError
from compnets.algebra import Group
from compnets.laws.shipping.simulated_device import SIMULATED, SimulatedDevice
from compnets.models import TRACKERS, ProjectedTracker
from compnets.protocols import HeldOutPair
from compnets.tasks.split import Split
from falsifiers._planted import BigramMemoriser, PositionCounter
from tests.protocol_tools import run_here

EDGES = torch.from_numpy(Group("S3xS3")._edges).long()


class Oracle(nn.Module):
    edges = EDGES

    def __init__(self, vocab=4, classes=36):
        super().__init__()

    def forward(self, x):
        return self.run(x, None)[0]

    def run(self, x, state):
        labels = [x.new_zeros(len(x)) if state is None else state]
        for column in x.T:
            labels.append(self.edges[labels[-1], column])
        return nn.functional.one_hot(torch.stack(labels[1:], dim=1), 36).float(), labels[-1]


class Streams(Oracle):
    stream = Oracle.run


class Declares(Oracle):
    def transitions(self):
        return EDGES


class Lies(Declares):
    edges = EDGES.flip(1)


class LiesLater(Declares):
    def forward(self, x):
        return super().forward(x).roll(int(x.shape[1] > 300), dims=-1)


class Forgets(Oracle):
    def stream(self, x, state):
        return self.run(x, None)


class Nan(Oracle):
    def forward(self, x):
        return super().forward(x) * torch.nan


def study(model, **options):
    return HeldOutPair({"model": model}, **{"horizons": [64], "seeds": 1, "budget": "paper"} | options)


def test_the_command_meets_the_design(cli):
    run = cli(
        "falsify",
        "held-out-pair",
        "--group",
        "S3xS3",
        "--forbid",
        "0,2",
        "--forbid",
        "2,0",
        "--model",
        "projected",
        "--horizons",
        "1048576,1048575",
        "--seeds",
        5,
        "--out",
        "out",
    )
    result = json.loads(Path("out/result.json").read_text())
    assert (run.status, result["format"], result["outcome"], result["certified"]) == (
        0,
        1,
        "passed",
        {"projected": 5},
    )
    rows = [
        (r["model"], r["horizon"], r["correct"], r["total"], r["supervision"], round(r["low"], 5))
        for r in result["rows"]
    ]
    assert rows == [("projected", horizon, 250, 250, "prefix", 0.98535) for horizon in (1048575, 1048576)]
    counts = [row["accuracy"] for row in result["tables"]["baselines"] if row["model"] == "letter counts"]
    assert np.mean(counts) == pytest.approx(1 / 9, abs=0.04)


@pytest.mark.parametrize(("model", "certified"), [(Oracle, 0), (Streams, 0), (Declares, 1)])
def test_a_right_model_passes_and_only_an_automaton_is_certified(model, certified):
    findings = run_here(study(model, horizons=[700], diagnostics=[32]))
    assert (findings.outcome, findings.extra["certified"]) == ("passed", {"model": certified})
    assert [(row["horizon"], row["correct"]) for row in findings.rows] == [(700, 50), (701, 50)]
    assert {row["measure"]: row["value"] for row in findings.tables["diagnostics"]}["accuracy"] == 1


def test_a_bigram_memoriser_is_exposed_by_the_held_out_pair():
    findings = run_here(study(BigramMemoriser))
    assert (findings.outcome, findings.counterexamples[0]["word"]) == ("falsified", [0, 2])
    assert findings.tables["models"][0]["validation"] == 1


def test_a_position_counter_is_exposed_by_the_odd_horizon():
    findings = run_here(study(PositionCounter))
    assert (findings.outcome, [row["correct"] for row in findings.rows]) == ("falsified", [50, 0])
    assert findings.counterexamples[0]["length"] == 9


def test_horizons_respect_a_models_own_limit():
    class Limited(Oracle):
        def forward(self, x):
            assert x.shape[1] <= 64
            return super().forward(x)

    assert [row["horizon"] for row in run_here(study(Limited)).rows] == [63, 64]
    with pytest.raises(CompnetsError, match="cannot take the horizon 100"):
        run_here(study(Limited, horizons=[100]))


def test_a_leaking_split_is_exposed(monkeypatch):
    monkeypatch.setattr(
        Split, "training_words", lambda self, count, length, rng: rng.integers(4, size=(count, length))
    )
    findings = run_here(study(BigramMemoriser))
    assert [row["correct"] for row in findings.rows] == [50, 50]  # it would have passed
    assert (findings.outcome, "The split leaks" in findings.message) == ("error", True)


@pytest.mark.parametrize("model", [TRACKERS["gru"], Nan])
def test_a_model_that_did_not_learn_is_inconclusive(model):
    assert run_here(study(model)).outcome == "inconclusive"


@pytest.mark.parametrize(
    ("model", "cause"),
    [(Lies, "transitions"), (LiesLater, "of 400 tokens"), (Forgets, "stream and its forward")],
)
def test_a_shortcut_that_is_not_the_model_is_refused(model, cause):
    with pytest.raises(CompnetsError, match=cause):
        run_here(study(model, horizons=[400]))


@pytest.mark.parametrize("supervision", ["local", "final"])
def test_the_other_regimes_are_learned_and_named(supervision):
    findings = run_here(study(ProjectedTracker, budget=None, supervision=supervision))
    assert findings and {row["supervision"] for row in findings.rows} == {supervision}


def test_a_table_whose_identity_is_not_first():
    group = Group.from_table([[(a + b + 1) % 4 for b in range(4)] for a in range(4)], "group")
    assert group.identity == 3
    assert run_here(study(ProjectedTracker, group=group, budget=None)).extra["certified"] == {"model": 1}


def test_training_from_a_file_drops_the_held_out_rows(cli):
    cli("words", "--group", "S3", "--length", 8, "--count", 400, "--out", "words.csv")
    from_file = study(ProjectedTracker, group=Group("S3", "group"), budget=None, train_file="words.csv")
    findings = run_here(from_file)
    audit = {row["check"]: row["count"] for row in findings.tables["audit"]}
    assert findings and audit["rows of the file dropped for a held-out pattern"] > 50
    with pytest.raises(CompnetsError, match="a label is wrong"):
        run_here(replace(from_file, group=Group("Z6", "group")))


def test_the_temperature_sweep_degrades_all_four_diagnostics():
    findings = run_here(study(ProjectedTracker, budget=None, diagnostics=[64]))
    value = {(row["measure"], row["temperature"]): row["value"] for row in findings.tables["diagnostics"]}
    for measure, cold in (
        ("accuracy", 1),
        ("homomorphism error", 0),
        ("state drift", 0),
        ("commutator gap", 1),
    ):
        assert [value[measure, 0.25], value[measure, 3.0]] == pytest.approx([cold, 1 - cold], abs=0.15)


class Listens(ProjectedTracker):
    heard = []

    def training_loss(self, tokens, labels):
        self.heard.append((tokens.tolist(), labels.tolist()))
        return super().training_loss(tokens, labels)

    def local_action_loss(self, states, tokens, labels):
        assert len(states) == 144 and torch.equal(EDGES[states, tokens], labels)
        self.heard.append("edges")
        return super().local_action_loss(states, tokens, labels)


def test_the_papers_training_has_whole_epochs_of_words_with_both_further_losses():
    Listens.heard.clear()
    run_here(study(Listens, budget="paper", supervision="combined", horizons=[9]))
    words, relators, edges = (Listens.heard[index::3] for index in range(3))
    epochs = [
        sorted(word for batch, _ in words[start : start + 5] for word in batch) for start in range(0, 25, 5)
    ]
    assert epochs == [epochs[0]] * 5 and len(epochs[0]) == 200 and words[0] != words[5]
    swap, turn = [-100, 0, -100], [-100, -100, 0]
    assert relators == [([[token] * 3 for token in range(4)], [swap, turn, swap, turn])] * 25
    assert edges == ["edges"] * 25


def test_presentation_supervision_may_not_show_a_held_out_pattern():
    with pytest.raises(CompnetsError, match=r"trains on the word \[1, 1, 1\]"):
        HeldOutPair({"model": ProjectedTracker}, forbid=[(1, 1)], supervision="combined")._experiment()


@pytest.mark.parametrize("name", ["bag", "gru"])
def test_a_baseline_skips_to_the_state_that_it_streams_to(name):
    torch.manual_seed(0)
    model, x = TRACKERS[name](4, 36).double().eval(), torch.randint(4, (3, 90))
    skipped = model.final_state(x[:, 40:], model.final_state(x[:, :40]))
    torch.testing.assert_close(skipped, model.stream(x)[1])


def test_specificity_rates_match_their_closed_forms():
    rates = {row["change"]: row["rate"] for row in run_here(study(Declares, seeds=8)).tables["specificity"]}
    expected = {
        "commutator inserted": 1,
        "generator pair swapped": 1 / 3,
        "word reversed": 5 / 9,
        "same multiset shuffled": 8 / 9,
        "held-out pattern reversed": 0,
    }
    assert {change: rates[change] for change in expected} == pytest.approx(expected, abs=0.025)


@pytest.mark.parametrize(
    ("name", "supervision"),
    [("projected", "prefix"), ("projected", "local"), ("projected", "combined"), ("bag", "final")],
)
def test_tensors_stay_on_the_cells_device(name, supervision):
    with SimulatedDevice():
        assert run_here(
            study(TRACKERS[name], horizons=[9], steps=2, diagnostics=[8], supervision=supervision), SIMULATED
        ).rows


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--group", "S9"], "more than 5,040 elements"),
        (["--group", "S7xS7"], "100,000"),
        (["--group", "Monster"], "unknown group"),
        (["--model", "gruu"], "Did you mean 'gru'?"),
        (["--model", "missing.py:Net"], "no such file"),
        (["--model", "torch.nn:Linear"], "raised"),
        (["--model", "torch.nn:Identity"], "wrong shape"),
        (["--horizons", "2"], "the shortest that does has 3 tokens"),
        (["--horizons", "1e6"], "not whole numbers"),
        (["--horizons", "99999999999"], "a horizon must be"),
        (["--model", "transformer", "--horizons", "1048576"], "needs a method stream"),
        (["--model", "gru", "--supervision", "local"], "local supervision"),
        (["--seeds", "0"], "seeds must be"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(cli, flags, cause):
    run = cli("falsify", "held-out-pair", *flags, "--out", "out")
    assert (run.status, cause in run.err, Path("out").exists()) == (2, True, False), run.err


class Relabelled(Oracle):
    def forward(self, x):
        return super().forward(x).roll(5, dims=-1)


class Sorts(Oracle):
    def forward(self, x):
        return super().forward(x.sort(1).values)


class Abelian(Oracle):
    """Tracks a quotient of the group, so it respects every relation and separates no commutator."""

    def forward(self, x):
        return nn.functional.one_hot((x % 2 == 0).cumsum(1) % 2, 36).float()


class Constant(Oracle):
    def forward(self, x):
        return super().forward(x) * 0


@pytest.mark.parametrize(
    ("model", "outcomes"),
    [
        (Oracle, "passed passed passed"),
        (Relabelled, "falsified passed passed"),
        (Abelian, "falsified passed falsified"),
        (Sorts, "falsified falsified falsified"),
        (Constant, "falsified inconclusive falsified"),
        (Nan, "inconclusive inconclusive inconclusive"),
        (Lies, "error error error"),
    ],
)
def test_the_three_tracking_laws_tell_faults_apart(model, outcomes):
    subject = compnets.Subject(model, compnets.tokens(4, 70))
    results = compnets.check(
        subject, [law("S3xS3") for law in (compnets.Homomorphism, compnets.Relations, compnets.Commutators)]
    ).results
    assert " ".join(result.outcome for result in results) == outcomes
    assert not any(result.searched.get("certified") for result in results)
    assert all(
        compnets.replay(r.counterexample.file, subject).outcome == "falsified"
        for r in results
        if r.counterexample
    )


def test_check_takes_a_group(cli):
    run = cli("check", "tests.protocols.test_held_out_pair:Declares", "--group", "S3xS3", "--max-len", 40)
    assert (run.status, "certified at every length" in run.text) == (0, True)
