"""The trivial baselines, the planted effects and the searches on which the verdicts stand."""

import math
from collections import Counter

import pytest
import torch

from compnets.protocols import Cell, Findings, judge_claims, train
from compnets.tasks import Corpus
from falsifiers import cct_ablation
from falsifiers._classifiers import HINTED, with_hints
from falsifiers._ladders import Ladders
from falsifiers._language import ngram_loss
from falsifiers._muon import Muon
from falsifiers._rungs import Rung, circulation, data_of, outermost_operation, shortcuts


def test_the_ngram_baseline_is_witten_bells():
    text, held_out = Corpus(limit=4000).split(60)
    tokens, windows = text.windows(2).flatten().tolist(), held_out.windows(12)
    counts = Counter(tuple(tokens[i : i + n]) for n in range(1, 5) for i in range(len(tokens) - n + 1))

    def chance(context, token):
        shorter = chance(context[1:], token) if context else 1 / 256
        following = [counts[(*context, each)] for each in range(256)]
        kinds = sum(map(bool, following))
        return (following[token] + kinds * shorter) / (sum(following) + kinds) if kinds else shorter

    losses = [-math.log(chance(w[max(t - 3, 0) : t], w[t])) for w in windows.tolist() for t in range(1, 12)]
    assert ngram_loss(text, windows, 4) == pytest.approx(sum(losses) / len(losses))


def test_the_listops_shortcuts_ignore_inner_operations():
    minimum_of_5_and_a_maximum = torch.tensor([[12, 1 + 5, 11, 1 + 2, 1 + 9, 15, 15, 0]])
    assert [int(outermost_operation(minimum_of_5_and_a_maximum, nested=n)) for n in (False, True)] == [5, 2]


def test_circulation_changes_sign_in_a_mirror():
    def winding(tokens):
        phases = torch.polar(torch.ones(tokens.shape), math.tau * tokens / 9)
        return ((phases.roll(-1, dims=1) / phases).angle().sum(1) / math.tau).round()

    tokens, labels = circulation(300, 6)
    assert torch.equal(winding(tokens), 2.0 * labels - 1) and torch.equal(
        winding(tokens.flip(1)), 1.0 - 2 * labels
    )


def test_no_input_is_in_two_splits_and_the_marks_of_a_path_give_nothing_away():
    rung = Rung("pathfinder", 49, 5, 600, 1, 300)
    inputs = torch.cat(
        [data_of(rung).training[0].unique(dim=0), data_of(rung).validation[0], data_of(rung).test[0]]
    )
    assert len(inputs.unique(dim=0)) == len(inputs)
    assert max(shortcuts(rung, "test").values()) < 0.6


def test_hints_tell_the_truth_as_often_as_asked():
    plain = data_of(Rung("circulation", 6, None, 2000, 1, 10))
    inputs, labels = with_hints(plain, 0.3).training
    told = inputs[:, 0] < plain.vocab + 2
    assert torch.equal(inputs[told, 0] - plain.vocab, labels[told])
    assert told.float().mean() == pytest.approx(0.3, abs=0.04)


def test_validation_data_choose_the_hardest_learned_rung_and_each_arms_rate():
    leads = {("listops", 9): 0.2, ("listops", 12): 0.11, ("listops", 18): 0.01, ("pathfinder", 36): 0.0}
    rungs = [Rung(task, length, None, 64, 1, 8) for task, length in leads]
    ladder = [
        {
            "task": rung.task,
            "rung": str(rung),
            "model": "transformer",
            "accuracy": 0.5,
            "shortcut": 0.5 - lead,
        }
        for rung, lead in zip(rungs, leads.values(), strict=True)
    ]
    rates = [
        {"task": "listops", "model": model, "rate": rate, "accuracy": float(rate == best)}
        for model, best in (("v3", 1), ("transformer", 2))
        for rate in (1, 2)
    ]
    found = {"ladder": Findings("passed", rows=ladder), "test-rates": Findings("passed", rows=rates)}
    arms = dict.fromkeys(("listops", "pathfinder"), ("v3", "transformer", HINTED))
    search, test = (
        Ladders(rungs, "tiny", 5, (1, 2)).compare("test", "ladder", arms, {"listops": 0.1}).values()
    )
    assert {(trial.split, trial.rung.length) for trial in search.plan(found).arms.values()} == {
        ("validation", 12)
    }
    trials = [(t.rung.length, t.model, t.rate, t.hints) for t in test.plan(found).arms.values()]
    assert trials == [(12, "v3", 1, 0.2), (12, "transformer", 2, 0.2), (12, HINTED, 2, 0.2)]


@pytest.mark.parametrize(
    ("leaks", "verdict"),
    [((0.2, 0.9, 2.0), "not reproduced"), ((0.0, 0.9, 2.0), "not testable at this scale")],
    ids=["every seed's leak wakes", "one stays asleep"],
)
def test_ccts_control_is_the_leak_at_the_claimed_size(leaks, verdict):
    seeds = [
        {"arm": arm, "seed": seed, "score": 3 + seed / 10 - leak * (arm == cct_ablation.UNMASKED)}
        for arm in cct_ablation.ARMS
        for seed, leak in enumerate(leaks)
    ]
    curves = [row | {"phase": "precision", "loss": row["score"] + 1} for row in seeds]
    tables = {"seeds": seeds, "curves": curves, "baselines": [{"score": 5}]}
    claim = next(each for each in cct_ablation.CLAIMS if each.name == "geometry-causal")
    run = Findings("passed", tables=tables, config={"unit": "token"})
    (row,) = judge_claims([claim], {"arms": run}, scale="desk", out="out").rows
    awake = sum(leak > 0 for leak in leaks) / len(leaks)
    assert row["planted"]["effect"] == pytest.approx(awake * cct_ablation.GEOMETRY_GAIN)
    assert row["verdict"] == verdict


def test_muon_learns_and_resumes_as_if_it_had_not_stopped(tmp_path):
    def fit(steps, folder):
        torch.manual_seed(0)
        model = torch.nn.Linear(6, 3)
        optimizer = Muon([model.weight], 0.05, [{"params": [model.bias], "lr": 0.05}])
        history = train(
            Cell("arm", 0, torch.device("cpu"), folder, 0.0),
            model,
            lambda step: torch.randn(32, 6),
            lambda model, x: (model(x) - x[:, :3] - 1).square().mean(),
            steps=steps,
            optimizer=optimizer,
        )
        return model.weight, history.losses[-1][1]

    fit(15, tmp_path)
    (resumed, _), (whole, loss) = fit(40, tmp_path), fit(40, None)
    assert torch.equal(resumed, whole) and loss < 0.1
