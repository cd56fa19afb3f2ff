"""Text, perplexity, the seven phases, the leakage protocol and the lm-eval adapter."""

import json
import math
import pickle
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

from compnets import CompnetsError
from compnets._support.randomness import seeded
from compnets.models import CCT, SmallGPT
from compnets.protocols import Cell, Leakage, PhasedTraining
from compnets.protocols.papers.language.lm_eval import LmEvalAdapter
from compnets.protocols.papers.language.phases import PHASES
from compnets.protocols.papers.language.scoring import teacher_forced
from compnets.targets.language_models import factory
from compnets.tasks import Corpus
from compnets.tasks import text as _text
from tests.protocol_tools import run_here

TEXT = "The naïve cat sat on the mat.\n\n = Cats = \n Dogs, too,  sat there.\n" * 40
RECIPE = PhasedTraining(steps=28, context=8, lr=0.02, backbone_lr=0.02, embedding_lr=0.02, validate_every=2)


@pytest.fixture
def text():
    Path("text.txt").write_text(TEXT, encoding="utf-8")
    return Corpus("text.txt")


@pytest.fixture
def gpt2():
    """A folder with a small GPT-2 and a tokenizer of its kind."""
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    coder = tokenizers.ByteLevelBPETokenizer()
    coder.train_from_iterator([TEXT], 280, show_progress=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=coder._tokenizer).save_pretrained("gpt2")
    config = transformers.GPT2Config(
        vocab_size=280, n_positions=32, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    model.save_pretrained("gpt2")
    return model, coder


def small(causal=True):
    with seeded(0):
        return CCT(SmallGPT(width=16, layers=1, positions=32), causal=causal)


def figure(cli, model, *flags):
    run = cli("perplexity", model, "--json", "out.json", *flags)
    assert run.status == 0, run.text
    return json.loads(Path("out.json").read_text())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_text_as_windows_saves_it_read_in_small_pieces(text, encoding, monkeypatch):
    monkeypatch.setattr(_text, "_PIECE", 7)
    Path("other.txt").write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    assert Corpus("other.txt").digest() == text.digest()


def test_a_large_corpus_goes_to_workers_as_a_file(text, monkeypatch):
    monkeypatch.setattr(_text, "_LARGEST_COPY", 10)
    assert len(sent := pickle.dumps(text)) < 500 and torch.equal(
        pickle.loads(sent).windows(8), text.windows(8)
    )


def test_cct_at_passthrough_has_its_backbones_perplexity(cli, text, gpt2, monkeypatch):
    monkeypatch.setattr(_text, "_PIECE", 50)
    model, coder = gpt2
    x = torch.tensor(coder.encode(TEXT).ids[:320]).view(20, 16)
    loss = nn.functional.cross_entropy(model(x).logits[:, :-1].mT, x[:, 1:])
    flags = ("--text", "text.txt", "--context", 16, "--windows", 20)
    for name in ("hf:gpt2", "cct:gpt2"):
        found = figure(cli, name, *flags)
        assert found["perplexity"] == pytest.approx(math.exp(loss.item()), rel=1e-5)
    assert (found["unit"], found["context"], found["targets"]) == ("token", 16, 300)


def test_a_checkpoint_needs_nothing_but_itself(gpt2):
    model = CCT.pretrained("gpt2", causal=False)
    model.activate(["geometry", "memory"])
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.2)
    model.save("saved")
    Path("gpt2").rename("gone")
    again, x = CCT.load("saved"), torch.randint(280, (2, 40))
    assert torch.equal(again(x), model.eval()(x)) and again.tokenizer == model.tokenizer


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["perplexity", "cct-tiny", "--text", "none.txt"], "no such file: none.txt"),
        (["perplexity", "cct-tiny", "--text", "text.txt", "--windows", 99], "10 windows of 256, not 99"),
        (["perplexity", "cct-tiny", "--context", 300], "up to 256"),
        (["perplexity", "turned.py:Turned", "--text", "text.txt"], "wrong shape"),
        (["perplexity", "text.txt"], "is not a CCT"),
        (["train", "cct-tiny", "--config", "typo.toml", "--out", "out"], "Did you mean 'batch_size'"),
        (["train", "cct-tiny", "--steps", 3, "--out", "out"], "from 7"),
        (["falsify", "leakage", "--out", "out"], "name a model"),
    ],
)
def test_bad_input_names_its_cause(cli, text, arguments, cause):
    Path("turned.py").write_text(
        "import torch\nclass Turned(torch.nn.Module):\n    def forward(self, x): return torch.eye(256)[x].mT"
    )
    Path("typo.toml").write_text("batchsize = 3")
    run = cli(*arguments)
    assert (run.status, cause in run.text) == (2, True), run.text


def fitted(text, folder=None, die_at=None):
    model, calls = small(), []

    def batch(step):
        calls.append(model.active)
        if len(calls) == die_at:
            raise KeyboardInterrupt
        return text.sample(4, 8)

    history = RECIPE.fit(Cell("cct", 0, torch.device("cpu"), folder, 0.0), model, batch, text.windows(8, 8))
    return model, history, calls


def test_the_phases_activate_in_order_and_end_at_the_best_weights(text):
    model, history, calls = fitted(text)
    assert history.steps == 28 and [len(active) for active in dict.fromkeys(calls)] == [0, 1, 2, 6, 7, 8]
    assert list(dict.fromkeys(row["phase"] for _, row in history.measured)) == [
        phase.name for phase in PHASES
    ]
    best = min(row["loss"] for _, row in history.measured if row["phase"] == "precision")
    assert float(teacher_forced(model, text.windows(8, 8)).mean()) == best < history.measured[0][1]["loss"]
    assert PhasedTraining()._phases() == list(PHASES)


@pytest.mark.filterwarnings("error:a checkpoint cannot hold")
@pytest.mark.parametrize("die_at", [4, 20])
def test_a_killed_schedule_resumes_to_the_same_weights(text, tmp_path, die_at):
    with pytest.raises(KeyboardInterrupt):
        fitted(text, tmp_path, die_at)
    with mock.patch.object(Corpus, "sample", autospec=True, side_effect=Corpus.sample) as sample:
        resumed, history, calls = fitted(text, tmp_path)
    whole, expected, all_calls = fitted(text)
    assert sample.call_count == 29 - die_at and (history, calls) == (expected, all_calls)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_the_train_command_leaves_a_checkpoint_that_the_others_take(cli, text):
    Path("short.toml").write_text("context = 8\nbatch_size = 4")
    run = cli(
        "train", "cct-tiny", "--text", "text.txt", "--config", "short.toml", "--steps", 14, "--out", "run"
    )
    assert run.status == 0, run.text
    flags = ("--text", "text.txt", "--context", 8)
    assert figure(cli, "run", *flags)["perplexity"] < figure(cli, "cct-tiny", *flags)["perplexity"] / 2


def test_the_papers_scale_runs_around_a_stand_in_for_gpt2(gpt2, monkeypatch):
    from falsifiers import _cct_paper

    Path("wikitext").mkdir()
    for part in ("train", "valid"):
        Path(f"wikitext/wiki.{part}.raw").write_text(TEXT[:400], encoding="utf-8")
    monkeypatch.setenv("COMPNETS_DATA", ".")
    monkeypatch.setattr(_cct_paper, "GPT2", "gpt2")
    monkeypatch.setattr(_cct_paper, "RECIPE", RECIPE.updated({"steps": 7}))
    gaps = {row["arm"]: abs(row["prefix_gap"]) for row in run_here(_cct_paper.experiment()).rows}
    assert len(gaps) == 4 and [arm for arm, gap in gaps.items() if gap > 1e-6] == ["unmasked"]


def test_the_cached_top_of_gpt2_is_gpt2(gpt2, text):
    from falsifiers import _cct_top

    config = gpt2[0].config
    config.n_layer, config.initializer_range = 4, 0.2
    model = type(gpt2[0])(config).eval()
    model.save_pretrained("gpt2")
    files = (Path("text.txt").resolve(),)
    recipe = _cct_top.Recipe("gpt2", files, files, context=16, most_steps=3, scored_windows=6, positions=2)
    result = recipe._arm(_cct_top.Arm(scorer=True, causal=True), Cell("arm", 0, torch.device("cpu")))
    windows = _cct_top._frozen(recipe, torch.device("cpu")).windows["scored"]
    assert result["start"] == pytest.approx(float(teacher_forced(model, windows).mean()), abs=0.01)
    assert result["teacher_forced"] < result["start"] and result["apart"] < 1e-5


class Bigram(nn.Module):
    def __init__(self, fault=None):
        super().__init__()
        self.fault, self.table = fault, nn.Embedding(256, 256)

    def forward(self, x):
        following = nn.functional.pad(self.table(x)[:, 1:], (0, 0, 0, 1))
        rare = following * (torch.arange(x.shape[1]) == 5)[:, None]
        extra = {
            "leak": following,
            "faint": 1e-4 * following,
            "rare": rare,
            "length": self.table(x) / x.shape[1],
        }
        return self.table(x) + extra.get(self.fault, 0)


@pytest.mark.parametrize(
    ("fault", "steps", "outcome"),
    [
        (None, 40, "passed"),
        (None, 0, "inconclusive"),
        ("length", 40, "inconclusive"),
        ("leak", 0, "falsified"),
        ("rare", 40, "falsified"),
        ("faint", 40, "falsified"),
    ],
)
def test_leakage(text, fault, steps, outcome):
    study = Leakage(
        {"model": lambda: Bigram(fault)}, text, context=12, windows=8, steps=steps, lr=0.3, seeds=1
    )
    assert run_here(study).outcome == outcome


def test_the_leakage_command_on_a_users_model(cli, text):
    Path("mine.py").write_text(
        "import torch\nmodel = torch.nn.Sequential(torch.nn.Embedding(256, 256), torch.nn.Softmax(1))"
    )
    assert (
        cli(
            "falsify", "leakage", "mine.py:model", "--text", "text.txt", "--windows", 4, "--out", "out"
        ).status
        == 1
    )
    assert json.loads(Path("out/result.json").read_text())["outcome"] == "falsified"


def test_a_verdict_does_not_outlive_the_code_that_it_is_about(text):
    def source(code):
        Path("edited.py").write_text(
            f"import torch\ndef make():\n    return torch.nn.Embedding(256, 256)  # {code}"
        )
        study = Leakage({"mine": factory("edited.py:make")}, text, context=8, windows=2)
        return study._experiment().config["source"]

    assert source("before") != source("after")


@pytest.mark.parametrize("causal", [True, False])
def test_continuations_are_scored_from_their_prefixes(causal):
    model, tokens = small(causal).eval(), torch.tensor([list(b"a cat sat")])
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    expected = sum(model(tokens[:, :end])[0, -1].log_softmax(0)[tokens[0, end]].item() for end in range(5, 9))
    ((score, _),) = LmEvalAdapter(model, None, 32).loglikelihood([SimpleNamespace(args=("a cat ", "sat"))])
    assert score == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("context", ["The cat", ""])
def test_a_tokenizers_first_token_is_given_to_the_model(gpt2, context):
    from tokenizers.processors import TemplateProcessing

    model, coder = gpt2
    coder.post_processor = TemplateProcessing(single="! $A", special_tokens=[("!", 7)])
    tokens, first = torch.tensor(coder.encode(context + " sat").ids), len(coder.encode(context).ids)
    expected = (
        model(tokens[None]).logits[0, :-1].log_softmax(1).gather(1, tokens[1:, None])[first - 1 :].sum()
    )
    ((score, _),) = LmEvalAdapter(model, coder.to_str(), 32).loglikelihood(
        [SimpleNamespace(args=(context, " sat"))]
    )
    assert tokens[0] == 7 and score == pytest.approx(expected.item(), abs=1e-4)


def test_generated_text_is_that_of_transformers(gpt2):
    model, coder = gpt2
    torch.manual_seed(0)
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    prompt = torch.tensor([coder.encode("The cat").ids])
    text = coder.decode(model.generate(prompt, max_new_tokens=12)[0, prompt.shape[1] :].tolist())

    def generated(**options):
        request = SimpleNamespace(args=("The cat", {"max_gen_toks": 12, **options}))
        return LmEvalAdapter(model, coder.to_str(), 32).generate_until([request])[0]

    stop = next(letter for letter in text[3:] if letter.isascii())
    assert (generated(), generated(until=[stop])) == (text, text.partition(stop)[0])
    with pytest.raises(CompnetsError, match="greedy"):
        generated(do_sample=True)


def test_lm_eval_scores_a_checkpoint_on_a_local_task(cli, text, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(Path("cache").resolve()))
    fitted(text)[0].save("saved")
    Path("tasks").mkdir()
    rows = [{"question": "The cat", "choices": ["sat", "QZX"], "label": label} for label in (0, 0, 0, 1)]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "cats",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(Path("rows.jsonl").resolve())}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    Path("tasks/cats.yaml").write_text(json.dumps(task))
    run = cli(
        "evaluate", "saved", "--task", "cats", "--include-path", "tasks", "--context", 32, "--json", "s.json"
    )
    assert run.status == 0, run.text
    stored = json.loads((Path(__file__).parents[1] / "fixtures/v1/evaluate.json").read_text())
    now = json.loads(Path("s.json").read_text())
    assert stored.keys() <= now.keys() and stored["rows"][0] in now["rows"]  # three of four are right
    task |= {"output_type": "generate_until", "generation_kwargs": {"until": ["."], "max_gen_toks": 4}}
    Path("tasks/cats.yaml").write_text(json.dumps(task | {"metric_list": [{"metric": "exact_match"}]}))
    run = cli("evaluate", "saved", "--task", "cats", "--include-path", "tasks", "--context", 32)
    assert run.status == 0 and "exact_match" in run.text, run.text


def test_the_real_gpt2(cli, data):
    flags = ("--text", data / "wikitext/wiki.valid.raw", "--context", 256, "--windows", 20)
    assert figure(cli, "cct:openai-community/gpt2", *flags)["perplexity"] == pytest.approx(40.3351, abs=1e-3)
