"""A paper's conditions, and the checks of convergence, the oracle and room, each with a planted failure."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from compnets import CompnetsError
from compnets.protocols import Cell, Condition, Curves, Interval, Oracle, Room, judge_claims, train
from compnets.tasks import chamfer, ordered_error
from tests.protocols.test_claims import NOT_TESTABLE, NOTHING, RUNS, SEEN, claim, difference, judged

SIX = ("model", "data", "start", "budget", "metric", "baselines")


def conditions(**same):
    return [
        Condition(what, paper=f"its {what}", ours=f"our {what}", same=same.get(what, True)) for what in SIX
    ]


@pytest.mark.parametrize(("value", "verdict"), [(1, "reproduced"), (0, "not reproduced")])
def test_a_paper_is_judged_where_it_is_followed_or_silent(value, verdict):
    judged(claim(value, source="Table 1", conditions=conditions(model=None)))
    (row,) = json.loads(Path("out/claims.json").read_text())["claims"]
    assert (row["verdict"], row["note"]) == (verdict, "")
    assert row["conditions"][0] == {"what": "model", "paper": "its model", "ours": "our model", "same": None}


@pytest.mark.parametrize("value", [0, 1])
@pytest.mark.parametrize("what", SIX)
def test_one_condition_that_differs_or_is_missing_withholds_the_verdict(value, what):
    for listed in (conditions(**{what: False}), [each for each in conditions() if each.what != what]):
        (row,) = judged(claim(value, conditions=listed)).rows
        assert (row["verdict"], row["measured"]) == (NOT_TESTABLE, value) and what in row["note"]


def test_a_claim_that_names_its_paper_needs_conditions():
    cited = judged(claim(1, source="Table 1"))
    named = judge_claims([claim(1)], RUNS, scale="desk", out="out", paper="A paper")
    assert [verdicts.rows[0]["verdict"] for verdicts in (cited, named)] == [NOT_TESTABLE] * 2


def test_a_question_is_answered_with_its_departure():
    (row,) = judged(claim(0, kind="question", conditions=conditions(data=False, budget=False))).rows
    assert (row["shown"], row["note"]) == ("no", "it departs from the paper in its data and budget")


def test_conditions_may_follow_the_run():
    following = claim(1, conditions=lambda run: conditions(budget=run.config["epochs"] == 500))
    verdicts = [
        judged(following, runs={"run": replace(RUNS["run"], config={"epochs": epochs})}).rows[0]["verdict"]
        for epochs in (500, 8)
    ]
    assert verdicts == ["reproduced", NOT_TESTABLE]


def test_a_claim_that_was_not_run_still_lists_its_conditions():
    (row,) = judged(claim(1, needs=["absent"], conditions=conditions())).rows
    assert (row["verdict"], len(row["conditions"])) == ("not run", 6)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Condition("model", paper="", ours="ours", same=True), "in words"),
        (lambda: Condition("model", paper="its", ours="ours", same="no"), "True, False or None"),
        (lambda: claim(1, conditions=[{"what": "model"}]), "list of Condition"),
        (lambda: claim(1, room=Room(trivial=0, ceiling=1)), "room is a function"),
        (lambda: Curves(tolerance=0.1, higher_is_better=True), "at least one arm"),
        (lambda: Curves(first=[[0.1, 0.2, 0.3, 0.4]], tolerance=0, higher_is_better=True), "step, score"),
        (lambda: Curves(first=[[[0, 1]] * 4], tolerance=0, higher_is_better=True), "must rise"),
        (lambda: curves([0, 1, math.nan, 1], SETTLED), "finite"),
        (lambda: Oracle(right=1, others={}, higher_is_better=True), "some others"),
        (lambda: Oracle(right=1, others={"arm": math.nan}, higher_is_better=True), "finite"),
        (lambda: Room(trivial=math.nan, ceiling=1), "NaN"),
    ],
)
def test_bad_input_is_named(make, cause):
    with pytest.raises(CompnetsError, match=cause):
        make()


def test_a_check_that_returns_something_else_is_a_fault():
    assert "Oracle is needed" in judged(claim(1, oracle=lambda run: 0.5)).faults[0]


SETTLED, RISING, FLAT = [0, 0.9, 1, 1, 1, 1, 1, 1, 1], [0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8], [0.5] * 9


def curves(first, second, sign=1):
    first, second = ([[[step, sign * score] for step, score in enumerate(arm)]] for arm in (first, second))
    return Curves(first=first, second=second, tolerance=0.02, higher_is_better=sign > 0)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("value", "first", "second", "options", "verdict", "cause"),
    [
        (NOTHING, RISING, SETTLED, {}, NOT_TESTABLE, "still improving"),
        (SEEN, SETTLED, RISING, {}, NOT_TESTABLE, "still improving"),
        (SEEN, RISING, SETTLED, {}, "reproduced", ""),  # more training would only widen its lead
        (NOTHING, SETTLED, RISING, {}, "not reproduced", ""),
        (NOTHING, FLAT, FLAT, {}, NOT_TESTABLE, "no arm improved"),
        (SEEN, SETTLED, FLAT, {}, "reproduced", ""),
        (NOTHING, FLAT, SETTLED, {}, "not reproduced", ""),
        (SEEN, SETTLED, FLAT[:4], {}, NOT_TESTABLE, "fewer steps"),
        (SEEN, RISING, SETTLED, {"direction": "about"}, NOT_TESTABLE, "still improving"),
        (NOTHING, RISING, SETTLED, {"direction": "at most"}, NOT_TESTABLE, "still improving"),
        (NOTHING, SETTLED, RISING, {"direction": "at most"}, "reproduced", ""),
    ],
)
def test_convergence(value, first, second, options, verdict, cause, sign):
    row = difference(value, convergence=lambda run: curves(first, second, sign), **options)
    assert (row["verdict"], row["converged"]) == (verdict, not cause) and cause in row["note"]


@pytest.mark.parametrize(("steps", "cause"), [(20, "still improving"), (300, "")])
def test_a_slow_learner_cannot_lose_until_it_has_converged(steps, cause):
    def curve(rate):
        model, x = torch.nn.Linear(4, 1), torch.randn(256, 4)

        def loss(model, x):
            return (model(x) - x.sum(1, keepdim=True)).square().mean()

        start, optimizer = [0, loss(model, x).item()], torch.optim.SGD(model.parameters(), rate)
        cell, options = Cell("arm", 0, torch.device("cpu")), {"steps": steps, "optimizer": optimizer}
        history = train(cell, model, lambda _: x, loss, measure=lambda _: loss(model, x).item(), **options)
        return [start, *history.measured]

    torch.manual_seed(0)
    learned = Curves(first=[curve(0.3)], second=[curve(0.01)], tolerance=0.01, higher_is_better=False)
    note = difference(SEEN, convergence=lambda run: learned)["note"]
    assert cause in note and bool(note) == bool(cause)


@pytest.mark.parametrize(
    ("distance", "phases", "cause"),
    [
        (ordered_error, [0], ""),
        (ordered_error, range(64), "it scores a dot (1) better than the right answer (2)"),
        (chamfer, range(64), ""),
        (lambda *_: torch.ones(()), [0], "every answer"),
    ],
)
def test_a_metric_under_which_the_right_answer_does_not_win_decides_nothing(distance, phases, cause):
    """The right answer is a circle. Point by point, a target that starts anywhere rewards its centre."""
    turn = torch.arange(64) / 64 * math.tau
    circle = torch.stack([turn.cos(), turn.sin()], dim=1)
    targets = torch.stack([circle.roll(phase, dims=0) for phase in phases])
    answers = {"right": circle, "a dot": torch.zeros(64, 2)}
    scores = {name: float(distance(x.expand_as(targets), targets).mean()) for name, x in answers.items()}
    oracle = Oracle(right=scores.pop("right"), others=scores, higher_is_better=False)
    row = difference(SEEN, oracle=lambda run: oracle)
    assert (row["verdict"], row["oracle_wins"]) == (NOT_TESTABLE if cause else "reproduced", not cause)
    assert cause in row["note"]


def test_an_arm_may_tie_with_the_right_answer():
    oracle = Oracle(right=1, others={"exact": 1, "chance": 0.03}, higher_is_better=True)
    assert judged(claim(1, oracle=lambda run: oracle)).rows[0]["verdict"] == "reproduced"


@pytest.mark.parametrize("value", [NOTHING, SEEN, Interval(9, 8, 10)])
@pytest.mark.parametrize(
    ("trivial", "ceiling", "options", "fits"),
    [
        (0, 0.95, {}, True),  # the figure is 1, and its margin 0.1
        (0.2, 1, {}, False),
        (3, 2.5, {}, False),
        (0.2, 1, {"figure": -1, "direction": "at most"}, False),
        (0.2, 0.3, {"figure": 0, "direction": "about"}, True),
        (0.8, 0.1, {"figure": 5, "no_effect": 1}, True),
        (0.8, 0.0, {"figure": 5, "no_effect": 1}, True),
        (8, 2, {"figure": 5, "no_effect": 1}, False),
        (8, 2, {"figure": 0.1, "no_effect": 1, "direction": "at most"}, False),
    ],
)
def test_room_is_asked_of_a_difference_whatever_was_measured(value, trivial, ceiling, options, fits):
    row = difference(value, room=lambda run: Room(trivial=trivial, ceiling=ceiling), **options)
    assert (row["has_room"], "no room" in row["note"]) == (fits, not fits)
    assert fits or row["verdict"] == NOT_TESTABLE


@pytest.mark.parametrize(("ceiling", "verdict"), [(1, "not reproduced"), (0.8, NOT_TESTABLE)])
def test_room_is_asked_of_a_single_score_too(ceiling, verdict):
    assert (
        judged(claim(0.7, room=lambda run: Room(trivial=0.5, ceiling=ceiling))).rows[0]["verdict"] == verdict
    )


def test_a_difference_lists_the_checks_that_it_did_not_give():
    assert len(difference(SEEN)["not_checked"]) == 3
    (left,) = difference(
        SEEN, room=lambda run: Room(trivial=0, ceiling=1), convergence=lambda run: curves(SETTLED, FLAT)
    )["not_checked"]
    assert "right answer" in left


def test_the_page_shows_stored_conditions_as_text(cli):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/v3/claims", "stored")
    assert cli("report", "stored").status == 0
    page = Path("stored/report.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;8 epochs" in page and "as far as the paper says" in page and "in its budget" in page
