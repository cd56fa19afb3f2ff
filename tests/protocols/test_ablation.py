"""The ablation protocol: its statistics in simulation, and its arms on planted models."""

import itertools
import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from compnets import CompnetsError
from compnets._support.components import bypassed
from compnets.laws.shipping.simulated_device import SIMULATED, SimulatedDevice
from compnets.protocols import Ablation, Component
from compnets.protocols.ablation.design import Design, arm_name
from compnets.protocols.ablation.effects import effects_of
from falsifiers.ablation_controls import Planted, repeats
from tests.protocol_tools import run_here

SHIFT, POLISH = Component("shift", "zero"), Component("polish", "identity")
STUDY = Ablation(
    model=Planted,
    components={"shift": SHIFT},
    train=repeats,
    margin=0.05,
    steps=80,
    lr=0.02,
    seeds=3,
    test_size=256,
)


def simulate(names, seeds, rng, truth=lambda removed: 0.0, factorial=False):
    """Effects from scores that share a large shift for each seed, as paired arms do."""
    shared = rng.normal(size=seeds)
    removals = [removed for n in range(len(names) + 1) for removed in itertools.combinations(names, n)]
    scores = {arm_name(removed, names): truth(removed) for removed in removals}
    scores |= {f"{name} bypassed in eval": truth((name,)) for name in names}
    design = Design(names, 1e-9, 1, factorial, "steps", None, {}, False)
    return effects_of(
        design, {arm: mean + shared + 0.01 * rng.normal(size=seeds) for arm, mean in scores.items()}
    )


@pytest.mark.parametrize("seeds", [3, 5, 10])
@pytest.mark.parametrize(("names", "factorial"), [(("a",), False), (("a", "b", "c"), True)])
def test_false_effects_stay_within_five_percent(names, factorial, seeds):
    rng = np.random.default_rng(seeds)
    runs = [simulate(names, seeds, rng, factorial=factorial) for _ in range(1000)]
    rate = np.mean([any(row["verdict"] in ("above margin", "negative") for row in rows) for rows in runs])
    print(f"{len(names)} components, {seeds} seeds: {rate:.1%}")
    assert 0.01 < rate <= 0.05 + 2 * math.sqrt(0.05 * 0.95 / 1000)


def test_a_factorial_design_splits_a_joint_gain():
    """a gives 0.2 alone, and a with b a further 0.4."""

    def truth(removed):
        return 0.2 * ("a" not in removed) + 0.4 * (not removed)

    rows = {
        (r["component"], r["measure"]): r
        for r in simulate(("a", "b"), 10, np.random.default_rng(0), truth, True)
    }
    a, b = rows["a", "contribution"], rows["b", "contribution"]
    assert [a["effect"], b["effect"], rows["a with b", "interaction"]["effect"]] == pytest.approx(
        [0.4, 0.2, 0.4], abs=0.02
    )
    assert a["share"] + b["share"] == pytest.approx(1) and a["share_low"] < 2 / 3 < a["share_high"]


def test_dependence_is_not_credited_as_contribution():
    findings = run_here(replace(STUDY, components={"shift": SHIFT, "polish": POLISH}, seeds=8))
    verdicts = {(row["component"], row["measure"]): row["verdict"] for row in findings.rows}
    assert findings.outcome == "falsified" and all(row["ok"] for row in findings.tables["audit"])
    assert verdicts["shift", "contribution"] == "above margin"
    assert verdicts["polish", "contribution"] == "below margin"
    assert verdicts["polish", "learned dependence"] == "above margin"
    arms = {row["arm"]: row for row in findings.tables["arms"]}
    assert arms["constant guess"]["score"] == pytest.approx(2 / 3, abs=0.03)
    assert arms["full"]["parameters"] - arms["without shift"]["parameters"] == 16 * 17


def test_one_seed_is_inconclusive():
    assert run_here(replace(STUDY, seeds=1)).outcome == "inconclusive"


def test_a_metric_where_lower_is_better_on_fixed_tensors():
    torch.manual_seed(0)
    study = replace(STUDY, train=repeats(500), test=repeats(100), metric=STUDY.loss, higher_is_better=False)
    assert run_here(study).outcome == "passed"


def test_matched_compute_gives_the_cheaper_arm_more_steps():
    findings = run_here(replace(STUDY, match="compute"))
    steps = {row["arm"]: row["steps"] for row in findings.tables["arms"]}
    # Multiplications for each position: 16x16 twice, 16x32 and 32x2, of which the baseline saves one 16x16.
    assert (findings.outcome, steps["full"], steps["baseline"]) == ("passed", 80, round(80 * 1088 / 832))


def test_matched_loss_stops_each_arm_at_the_target():
    reachable = run_here(replace(STUDY, components={"polish": POLISH}, match="loss", target_loss=0.3))
    assert all(row["ok"] for row in reachable.tables["audit"])
    assert all(row["steps"] < 80 for row in reachable.tables["arms"] if row["steps"])
    unreachable = run_here(replace(STUDY, match="loss", target_loss=0.3))
    assert (unreachable.outcome, "reach the target loss" in unreachable.message) == ("inconclusive", True)


def private_stream(make):
    """Draws from a stream that no seed resets."""
    counter = itertools.count()

    def draw(*arguments):
        torch.manual_seed(next(counter))
        return make(*arguments)

    return draw


def always_the_same(make):
    return lambda *arguments: (torch.manual_seed(0), make(*arguments))[1]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model": private_stream(Planted)}, "start from the same weights"),
        ({"train": private_stream(repeats)}, "same data"),
        ({"model": always_the_same(Planted), "train": always_the_same(repeats)}, "seeds differ"),
        (dict.fromkeys(("train", "test"), repeats(200)), "100% are in the training set"),
        ({"control": lambda: Planted(4)}, "control has the full model's parameters"),
        (
            {"components": {"shift": Component("shift", lambda module, x: type(module).forward(module, x))}},
            "bypass changes the output",
        ),
    ],
)
def test_the_audit_catches_arms_that_were_not_matched(change, cause):
    findings = run_here(replace(STUDY, steps=10, **change))
    assert (findings.outcome, cause in findings.message) == ("inconclusive", True), findings.message


def test_a_bypass_reaches_inside_torchs_fused_encoder_layer():
    layer, x = nn.TransformerEncoderLayer(8, 2, batch_first=True).eval(), torch.randn(2, 5, 8)
    with torch.no_grad():
        whole = layer(x)
        with bypassed(layer, [Component("self_attn", "zero")]):
            hidden = layer.norm1(x)
            torch.testing.assert_close(
                layer(x), layer.norm2(hidden + layer.linear2(layer.linear1(hidden).relu()))
            )
        assert torch.equal(layer(x), whole)


def test_every_arm_keeps_its_tensors_on_the_cells_device():
    with SimulatedDevice():
        findings = run_here(
            replace(STUDY, steps=3, seeds=1, control=True, match="loss", target_loss=0.0), SIMULATED
        )
    assert len(findings.tables["arms"]) == 5


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"components": {"x": Component("shfit", "zero")}}, "Did you mean 'shift'"),
        ({"components": {"x": Component("head.0", "identity")}}, "with x bypassed, the model raised"),
        ({"model": Planted()}, "class or a factory"),
        ({"metric": lambda output, y: 0.0}, "which way is better"),
        ({"margin": 0}, "margin"),
        ({"train": repeats(10)}, "give test="),
        ({"train": lambda count: (repeats(count)[0], torch.randn(count))}, "your own loss="),
        ({"train": lambda count: 1 / 0}, "the data raised ZeroDivisionError"),
    ],
)
def test_mistakes_are_refused_before_training(change, cause):
    with pytest.raises(CompnetsError, match=cause):
        replace(STUDY, **change)._experiment()


def test_the_command_runs_a_file_and_refuses_to_resume_after_it_changes(cli):
    source = """
import torch
from compnets.protocols import Ablation, Component
from falsifiers.ablation_controls import Planted, repeats
study = Ablation(model=lambda: Planted(), components={"shift": Component("shift", "zero")},
    train=repeats(999), test=repeats(99), margin=0.05, steps=80, lr=0.02)
"""
    for name in ("one", "two"):
        Path(name).mkdir()
        Path(name, "study.py").write_text(source if name == "one" else source + "# edited")
    assert cli("falsify", "ablation", "one/study.py:study", "--seeds", 3, "--out", "out").status == 0
    assert json.loads(Path("out/result.json").read_text())["outcome"] == "passed"
    assert "source was" in cli("falsify", "ablation", "two/study.py:study", "--seeds", 3, "--out", "out").err
    assert (
        "not a compnets.protocols.Extrapolation"
        in cli("falsify", "extrapolation", "one/study.py:study", "--out", "x").err
    )
