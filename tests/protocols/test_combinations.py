"""Held-out pairs on a user's own sequences."""

import re
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from compnets import CompnetsError
from compnets.laws.shipping.simulated_device import SIMULATED, SimulatedDevice
from compnets.protocols import HeldOutCombinations, split_by_pairs
from compnets.protocols.combinations import protocol
from tests.protocol_tools import run_here
from tests.protocols import scan

WORDS = torch.cartesian_prod(*[torch.arange(4)] * 4)
DATA = WORDS, WORDS[:, 0]


class Table(nn.Embedding):
    """It has a row for each first two tokens, so it learns nothing of a pair that it never saw there."""

    def __init__(self):
        super().__init__(16, 4, _weight=torch.zeros(16, 4))

    def forward(self, x):
        return super().forward(4 * x[:, 0] + x[:, 1])


class First(nn.Embedding):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        return super().forward(x[:, 0])


STUDY = HeldOutCombinations(model=First, data=DATA, pairs=[(1, 2)], margin=0.1, steps=30, lr=0.5, seeds=4)


def test_a_model_that_composes_passes_and_one_that_memorises_does_not():
    findings = run_here(STUDY)
    assert findings.outcome == "passed" and all(row["ok"] for row in findings.tables["audit"])
    assert run_here(replace(STUDY, model=Table)).outcome == "falsified"


def test_two_models_that_learned_nothing_are_no_pass():
    findings = run_here(replace(STUDY, model=Table, lr=0.0, steps=1))
    assert (findings.outcome, findings.rows[0]["verdict"]) == ("inconclusive", "not learned")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (lambda batch: batch.data, None),
        (lambda batch: DATA, "no held-out pair is trained on"),
        (lambda batch: (WORDS[:4], WORDS[:4, 0]), "the control trains on every pair"),
    ],
    ids=["its own", "all", "neither"],
)
def test_the_audit_sees_which_rows_a_loop_trains_on(source, cause):
    def fit(cell, model, batch):
        (x, y), optimizer = source(batch), torch.optim.Adam(model.parameters(), 0.5)
        for _ in range(15):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()

    findings = run_here(replace(STUDY, fit=fit))
    assert [row["check"] for row in findings.tables["audit"] if not row["ok"]] == [cause] * bool(cause)
    assert findings.outcome == ("inconclusive" if cause else "passed")


def test_the_audit_catches_a_split_that_overlaps(monkeypatch):
    def leaky(*args, **kwargs):
        split = split_by_pairs(*args, **kwargs)
        return replace(split, control=split.scored[:1] + split.control[1:])

    monkeypatch.setattr(protocol, "split_by_pairs", leaky)
    findings = run_here(replace(STUDY, seeds=2))
    assert findings.outcome == "inconclusive" and "no scored sequence" in findings.message


@settings(max_examples=50, deadline=None)
@given(st.lists(st.text("abc", max_size=5), max_size=30), st.booleans(), st.integers(0, 9))
def test_the_split_agrees_with_a_regular_expression(texts, adjacent, seed):
    texts = [*texts, "ba", "ab", "abc", "abc"]
    split = split_by_pairs(map(list, texts), [("a", "b")], adjacent=adjacent, seed=seed)
    assert split.test == [n for n, text in enumerate(texts) if re.search("ab" if adjacent else "a.*b", text)]
    assert sorted(split.train + split.test) == list(range(len(texts)))
    assert len(set(split.control)) == len(split.train) and set(split.scored) < set(split.test)
    assert not {texts[n] for n in split.scored} & {texts[n] for n in split.control + split.train}


def test_scan_splits_to_the_published_size():
    """Loula, Baroni and Lake (2018) train on 15,225 of the 20,910 commands without "around right"."""
    table = scan.commands()
    assert table["jump opposite left after walk twice"] == ["WALK", "WALK", "LEFT", "LEFT", "JUMP"]
    assert (len(table), len(split_by_pairs(table, ["around right"]).train)) == (20_910, 15_225)


def scan_study(table, **options):
    pair = scan.WORDS.index("around"), scan.WORDS.index("right")
    return HeldOutCombinations(
        data=scan.as_tensors(table), pairs=[pair], margin=0.1, higher_is_better=True, **options
    )


def test_a_t5_on_scan_needs_no_wrapper():
    transformers = pytest.importorskip("transformers")
    config = transformers.T5Config(vocab_size=14, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=1)
    study = scan_study(
        dict(list(scan.commands().items())[:102]),
        model=lambda: transformers.T5ForConditionalGeneration(config),
        steps=2,
        seeds=2,
    )
    findings = run_here(study)
    assert findings.outcome == "inconclusive" and all(row["ok"] for row in findings.tables["audit"])
    assert findings.rows[0]["scored_rows"] == 8


def test_an_lstm_on_scan():
    study = scan_study(
        scan.commands(), model=scan.Seq2Seq, metric=scan.exact_match, steps=2500, lr=0.02, seeds=3
    )
    print(findings := run_here(study))
    assert findings.outcome == "falsified" and all(row["ok"] for row in findings.tables["audit"])


def test_tensors_stay_on_the_cells_device():
    with SimulatedDevice():
        assert len(run_here(replace(STUDY, steps=2, seeds=1), SIMULATED).tables["arms"]) == 3


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"pairs": (1, 2)}, "a list of pairs"),
        ({"pairs": ["a b"]}, "token ids"),
        ({"pairs": [(1, 9)]}, "is in 0 different sequences"),
        (
            {"data": (torch.tensor([[1, 2, 0], [0, 1, 2], [0, 0, 2]]), WORDS[:3, 0])},
            "token 1 is never trained",
        ),
        ({"data": ((WORDS, WORDS), DATA[1])}, "tokens="),
        ({"margin": float("nan")}, "margin"),
    ],
)
def test_mistakes_are_refused_before_training(change, cause):
    with pytest.raises(CompnetsError, match=cause):
        replace(STUDY, **change)._experiment()
