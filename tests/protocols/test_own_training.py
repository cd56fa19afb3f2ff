"""Protocols round a user's own loop, trainer and kind of model. The audit says only what it saw."""

import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import compnets
from compnets import CompnetsError
from compnets.protocols import Ablation, Cell, Component, Extrapolation, train
from tests.protocol_tools import run_here

STEPS = 40
WEIGHTS, DATA, BUDGET = "same weights", "same data", "same number of steps"


class Net(nn.Module):
    """It returns logits and a loss, as nanoGPT does. `conv` alone sees the token before."""

    def __init__(self):
        super().__init__()
        self.embed, self.conv = nn.Embedding(3, 16), nn.Conv1d(16, 16, 2, padding=1)
        self.head = nn.Sequential(nn.ReLU(), nn.Linear(16, 2))

    def forward(self, idx, targets=None):
        hidden = self.embed(idx)
        logits = self.head(hidden + self.conv(hidden.mT)[..., :-1].mT)
        return logits, None if targets is None else nn.functional.cross_entropy(logits.mT, targets)


def repeats(count, length=8):
    tokens = torch.randint(3, (count, length + 1))
    return tokens[:, 1:], (tokens[:, 1:] == tokens[:, :-1]).long()


def loop(cell, model, batch, steps=STEPS):
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for step in range(steps):
        optimizer.zero_grad()
        model(*batch(step))[1].backward()
        optimizer.step()


STUDY = Ablation(
    model=Net,
    components={"conv": Component("conv", "zero")},
    train=repeats,
    margin=0.02,
    fit=loop,
    batch_size=16,
    test_size=128,
    seeds=3,
)


def answers(findings):
    audit = findings.tables["audit"]
    return [next(row["answer"] for row in audit if what in row["check"]) for what in (WEIGHTS, DATA, BUDGET)]


def shorter_for_the_baseline(cell):
    return STEPS if cell.arm == "full" else STEPS // 10


def then_one_step_of_ours(cell, model, batch):
    loop(cell, model, batch, shorter_for_the_baseline(cell))
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    return train(cell, model, batch, lambda model, data: model(*data)[1], steps=1, optimizer=optimizer)


def by_hand(cell, model, batch):
    for step in range(STEPS):
        model.zero_grad()
        model(*batch(step))[1].backward()
        for parameter in model.parameters():
            parameter.data -= 0 if parameter.grad is None else parameter.grad


def on_a_copy(cell, model, batch):
    twin = copy.deepcopy(model)
    loop(cell, twin, batch, shorter_for_the_baseline(cell))
    model.load_state_dict(twin.state_dict())


def from_other_weights(cell, model, batch):
    if cell.arm == "baseline":
        nn.init.zeros_(model.embed.weight)
    loop(cell, model, batch)


def on_other_data(cell, model, batch):
    loop(cell, model, batch if cell.arm == "full" else lambda step: repeats(16))


def past_the_hook(cell, model, batch):
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for step in range(STEPS):
        optimizer.zero_grad()
        model.forward(*batch(step))[1].backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("fit", "outcome", "expected"),
    [
        (loop, "passed", ["yes", "yes", "yes"]),
        (then_one_step_of_ours, "inconclusive", ["yes", "no", "no"]),
        (on_other_data, "inconclusive", ["yes", "no", "yes"]),
        (on_a_copy, "inconclusive", ["not checked", "not checked", "no"]),
        (by_hand, "passed", ["yes", "not checked", "not checked"]),
        (past_the_hook, "passed", ["yes", "not checked", "yes"]),
        (from_other_weights, "passed", ["not checked", "not checked", "not checked"]),
    ],
)
def test_the_audit_says_only_what_it_saw(fit, outcome, expected):
    findings = run_here(replace(STUDY, fit=fit))
    assert (findings.outcome, answers(findings)) == (outcome, expected), findings.message
    assert ("not checked" in findings.message) == ("not checked" in expected)


@pytest.mark.parametrize("keeps_checkpoints", [False, True])
def test_a_killed_loop_starts_again_or_goes_on_from_its_own_file(tmp_path, keeps_checkpoints):
    def fit(cell, model, batch):
        file = cell.folder / "mine.pt"
        if not file.exists():
            loop(cell, model, batch, 3)
            torch.save(model.state_dict(), file)
            raise KeyboardInterrupt
        if keeps_checkpoints:
            model.load_state_dict(torch.load(file, weights_only=True))
        loop(cell, model, batch, 2 if keeps_checkpoints else 5)

    arm, cell = (
        replace(STUDY, fit=fit)._experiment().arms["full"],
        Cell("full", 0, torch.device("cpu"), tmp_path),
    )
    with pytest.raises(KeyboardInterrupt):
        arm(cell)
    observed = arm(cell)["observed"]
    assert (observed["partial"], observed["saw_every_step"]) == (keeps_checkpoints, not keeps_checkpoints)


def reseeding(reseed, data):
    def fit(cell, model, batch):
        reseed(cell)
        loop(cell, model, data(batch))

    return fit


def by_numpy(step):
    tokens = torch.from_numpy(np.random.randint(3, size=(16, 9)))
    return tokens[:, 1:], (tokens[:, 1:] == tokens[:, :-1]).long()


@pytest.mark.parametrize(
    ("fit", "outcome"),
    [
        (
            reseeding(lambda cell: torch.manual_seed(42), lambda batch: lambda step: repeats(16)),
            "inconclusive",
        ),
        (reseeding(lambda cell: np.random.seed(42), lambda batch: by_numpy), "inconclusive"),
        (reseeding(lambda cell: torch.manual_seed(cell.seed), lambda batch: lambda _: repeats(16)), "passed"),
        (
            reseeding(lambda cell: torch.manual_seed(42), lambda batch: batch),
            "passed",
        ),  # nothing draws from it
    ],
)
def test_seeds_that_train_on_the_same_random_numbers_are_not_replicates(fit, outcome):
    far = Extrapolation(model=Net, data=repeats, train_lengths=[8], test_lengths=[32], threshold=0.8, seeds=3)
    for study in (STUDY, far):
        findings = run_here(replace(study, fit=fit))
        assert (findings.outcome, "cell.seed" in findings.message) == (outcome, outcome != "passed")


def test_extrapolation_takes_a_loop_too():
    study = Extrapolation(
        model=Net, data=repeats, train_lengths=[8], test_lengths=[32], threshold=0.8, fit=loop, seeds=3
    )
    assert run_here(study).outcome == "passed"


def bert():
    from transformers import BertConfig, BertForTokenClassification

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    return BertForTokenClassification(BertConfig(vocab_size=3, max_position_embeddings=8, **sizes))


def majority(count):
    """Each position's label says whether most tokens are 1, which only attention can find out."""
    tokens = torch.randint(1, 3, (count, 4))
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    return inputs, ((tokens == 1).sum(1, keepdim=True) > 2).long().expand(-1, 4)


BERT = replace(
    STUDY,
    model=bert,
    components={"attention": Component("*.attention.self", "zero")},
    train=majority,
    fit=None,
)


def test_a_hugging_face_model_needs_no_wrapper():
    pytest.importorskip("transformers")
    findings = run_here(replace(BERT, steps=60, lr=0.01))
    assert (findings.outcome, answers(findings)) == ("passed", ["yes"] * 3), findings.message


def test_output_picks_what_the_loss_and_the_metric_take():
    def error(logits, labels):
        return (logits.argmax(-1) != labels).double().mean()

    study = replace(STUDY, metric=error, higher_is_better=False, fit=None, steps=STEPS, lr=0.05)
    assert run_here(replace(study, output=lambda returned: returned[0])).outcome == "passed"
    with pytest.raises(CompnetsError, match="the metric raised"):
        study._experiment()


def test_module_paths_are_the_same_for_laws_and_protocols():
    def adapter():
        return nn.ModuleDict({"lora_B": nn.ModuleDict({"default": nn.Linear(4, 4, bias=False)})})

    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([adapter(), adapter()])

        def forward(self, x):
            return x + sum(layer["lora_B"]["default"](x) for layer in self.layers)

    subject = compnets.Subject(Adapted, compnets.features(4, max_len=4))
    assert (
        compnets.check(subject, [compnets.Passthrough(["*.lora_B.default"])], effort=0.1).outcome
        == "falsified"
    )
    (typo,) = compnets.check(subject, [compnets.Passthrough(["*.lora_b.defualt"])]).results
    assert "Did you mean 'layers.*.lora_B.default'" in typo.message and len(typo.message) < 200
    data = {"train": lambda count: (torch.randn(count, 4), torch.randint(4, (count,)))}
    study = Ablation(
        model=Adapted, components={"lora": Component("*.lora_B.default", "zero")}, margin=1, **data
    )
    assert study._experiment().config["parameters"] == {"full": 32, "baseline": 0}


def epochs(cell, cheat):
    return 1 if cheat and cell.arm == "baseline" else 2


@pytest.mark.parametrize("cheat", [False, True])
def test_a_lightning_trainer(cheat):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self, net):
            super().__init__()
            self.net = net

        def training_step(self, batch, index):
            return self.net(*batch)[1]

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.03)

    def fit(cell, model, batch):
        trainer = lightning.Trainer(
            max_epochs=epochs(cell, cheat), accelerator="cpu", logger=False, enable_checkpointing=False
        )
        trainer.fit(Module(model), DataLoader(TensorDataset(*batch.data), 16, shuffle=True))

    torch.manual_seed(0)
    findings = run_here(replace(STUDY, fit=fit, train=repeats(320), test=repeats(128)))
    expected = ("inconclusive", ["yes", "no", "no"]) if cheat else ("passed", ["yes"] * 3)
    assert (findings.outcome, answers(findings)) == expected, findings.message


@pytest.mark.parametrize("cheat", [False, True])
def test_a_transformers_trainer(cheat):
    pytest.importorskip("accelerate")
    from transformers import Trainer, TrainingArguments

    def fit(cell, model, batch):
        inputs, labels = majority(480)
        rows = [{"input_ids": x, "labels": y} for x, y in zip(inputs["input_ids"], labels, strict=True)]
        options = {"learning_rate": 0.01, "per_device_train_batch_size": 16, "use_cpu": True}
        arguments = TrainingArguments(
            cell.folder, num_train_epochs=epochs(cell, cheat), seed=cell.seed, **options
        )
        return Trainer(model, arguments, train_dataset=rows).train()

    findings = run_here(replace(BERT, fit=fit))
    expected = ("inconclusive", ["yes", "no", "no"]) if cheat else ("passed", ["yes"] * 3)
    assert (findings.outcome, answers(findings)) == expected, findings.message
    assert findings.tables["arms"][0]["steps"] == 2 * math.ceil(480 / 16)


def test_a_transformers_trainer_with_its_default_seed():
    pytest.importorskip("accelerate")
    from transformers import Trainer, TrainingArguments

    def fit(cell, model, batch):
        inputs, labels = batch.data
        rows = [{"input_ids": x, "labels": y} for x, y in zip(inputs["input_ids"], labels, strict=True)]
        Trainer(model, TrainingArguments(cell.folder, max_steps=3, use_cpu=True), train_dataset=rows).train()

    findings = run_here(replace(BERT, fit=fit, train=majority(4), test=majority(32), seeds=2))
    (row,) = [row for row in findings.tables["audit"] if "cell.seed" in row["check"]]
    assert (findings.outcome, row["answer"]) == ("inconclusive", "no")
