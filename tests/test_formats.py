"""What a release stored must open in every later one. Add fixtures here; never change or remake one."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import compnets
from compnets.models import CCT, LoopDecoder, ProjectedTracker
from compnets.protocols import Cell, Findings, HeldOutPair, falsify
from compnets.report.checks import read_report
from tests import studies

V1 = Path(__file__).parent / "fixtures" / "v1"
V2, V3 = V1.with_name("v2"), V1.with_name("v3")


def keys(value):
    """Every path of keys in a JSON value."""
    if isinstance(value, dict):
        return {(key, *rest) for key, item in value.items() for rest in keys(item)}
    return set().union(*map(keys, value)) | {()} if isinstance(value, list) else {()}


@pytest.mark.parametrize("index", range(3), ids=["causal", "live", "homomorphism"])
def test_a_counterexample_replays_to_the_stored_result(index):
    stored = json.loads((V1 / "results.json").read_text())["results"][index]
    (now,) = compnets.replay(V1 / f"{stored['law']}.safetensors", trusted=True).to_dict()["results"]
    assert now["outcome"] == "falsified" and keys(stored["counterexample"]) <= keys(now["counterexample"])
    for key in ("length", "batch", "inputs", "mode", "weights", "position", "dead", "word"):
        assert now["counterexample"][key] == stored["counterexample"][key]
    if stored["counterexample"]["left"] is not None:
        assert now["counterexample"]["left"] == pytest.approx(stored["counterexample"]["left"], rel=1e-5)


def test_a_counterexample_with_leaves_by_name_replays_to_the_stored_result():
    (stored,) = json.loads((V2 / "results.json").read_text())["results"]
    (now,) = compnets.replay(V2 / "permutation-equivariant.safetensors", trusted=True).to_dict()["results"]
    assert now["outcome"] == "falsified" and keys(stored["counterexample"]) <= keys(now["counterexample"])
    for key in ("sizes", "inputs", "element", "position", "submodule_class"):
        assert now["counterexample"][key] == stored["counterexample"][key]


@pytest.mark.parametrize(
    ("folder", "subject", "law"),
    [
        (V2, "pooled", "padding-invariant"),
        (V2, "pooled", "local"),
        (V2, "packed", "segment-independent"),
        (V3, "pooled", "padding-invariant"),
    ],
)
def test_a_counterexample_of_a_pattern_replays_to_the_stored_result(folder, subject, law):
    results = json.loads((folder / f"{subject}.json").read_text())["results"]
    stored = next(each["counterexample"] for each in results if each["law"] == law)
    (now,) = compnets.replay(folder / f"{law}.safetensors", trusted=True).results
    assert now.outcome == "falsified" and now.counterexample.position == stored["position"]
    assert now.counterexample.error == pytest.approx(stored["error"], rel=1e-4)
    assert now.counterexample.submodule_class == stored["submodule_class"] is not None


@pytest.mark.parametrize(("folder", "evidence"), [(V2, "bounded"), (V3, "proved")])
def test_a_stored_proof_says_no_more_than_it_covered(folder, evidence):
    """Format 1 says `proved` of a proof at listed shapes."""
    stored = json.loads((folder / "pooled.json").read_text())["results"][1]
    opened = read_report(folder / "pooled.json").results[1]
    assert (stored["evidence"], opened.evidence) == ("proved", evidence)
    assert (opened.proof.shapes, opened.proof.assumes) == (
        stored["proof"]["shapes"],
        stored["proof"]["assumes"],
    )


def test_results_and_claims_open_whole(cli):
    shutil.copytree(V1 / "tracker", "tracker")
    stored = json.loads(Path("tracker/run/result.json").read_text())
    opened = json.loads(json.dumps(Findings.read("tracker/run").to_dict()))
    opened["plots"] = [
        {k: now[k] for k in old} for old, now in zip(stored["plots"], opened["plots"], strict=True)
    ]
    assert {key: opened[key] for key in stored} == stored
    assert cli("report", "tracker").status == 0
    assert "Every seed is certified" in Path("tracker/report.html").read_text()


def test_stored_weights_are_still_certified():
    model = ProjectedTracker(4, 36)
    model.load_state_dict(load_file(V1 / "tracker/run/cells/projected/seed-0/weights.safetensors"))
    assert compnets.check(compnets.Subject(model, compnets.tokens(4, 40)), [compnets.Homomorphism("S3xS3")])


def test_stored_cells_are_summarised_again_without_training():
    shutil.copytree(V1 / "tracker/run", "run")
    cell = Path("run/cells/projected/seed-0/cell.json").read_bytes()
    findings = falsify(HeldOutPair({"projected": ProjectedTracker}, horizons=[63], seeds=1), "run")
    assert [(row["correct"], row["total"]) for row in findings.rows] == [(50, 50)]
    assert Path("run/cells/projected/seed-0/cell.json").read_bytes() == cell


def test_a_checkpoint_resumes(tmp_path, monkeypatch):
    """It was written after 7 steps of the arm `narrow` with seed 0."""
    monkeypatch.setenv("STUDY_LOG", str(tmp_path / "steps"))
    shutil.copy(V1 / "checkpoint-train.safetensors", tmp_path)
    resumed = studies.learn(4, Cell("narrow", 0, torch.device("cpu"), tmp_path, 60.0))
    assert len((tmp_path / "steps").read_text().splitlines()) == 13
    # The loss alone: Adam turns rounding into steps of the bias before the norm, which eval mode shows.
    expected = json.loads((V1 / "uninterrupted.json").read_text())["loss"]
    assert resumed["loss"] == pytest.approx(expected, rel=1e-4)


def test_an_audit_keeps_its_keys(cli):
    cli("audit", V1 / "words.csv", "--group", "S3", "--against", V1 / "words.csv", "--json", "audit.json")
    stored, now = (json.loads(path.read_text()) for path in (V1 / "audit.json", Path("audit.json")))
    assert {key: now[key] for key in stored} == stored


def test_a_decoder_gives_its_stored_curve():
    curve = LoopDecoder.load(V1 / "decoder.safetensors").deform("baB", "A", steps=2)[1]
    expected = json.loads((V1 / "outputs.json").read_text())["decoder"]
    torch.testing.assert_close(curve[::8], torch.tensor(expected), rtol=1e-4, atol=1e-4)


def test_a_cct_gives_its_stored_logits():
    logits = CCT.load(V1 / "cct.safetensors")(torch.arange(11)[None] % 4)
    expected = json.loads((V1 / "outputs.json").read_text())["cct"]
    torch.testing.assert_close(logits[0], torch.tensor(expected), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "command",
    [("hodge", V1 / "flows.csv"), ("perplexity", "cct-tiny", "--text", V1 / "flows.csv", "--context", 8)],
)
def test_a_summary_keeps_its_keys(cli, command):
    assert cli(*command, "--json", "now.json").status == 0
    stored, now = (json.loads(path.read_text()) for path in (V1 / f"{command[0]}.json", Path("now.json")))
    assert keys(stored) <= keys(now) and now["format"] >= stored["format"]
