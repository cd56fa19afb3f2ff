"""Training on a card: the falsifiers, resuming, mixed precision and speed."""

import os
import signal
import time
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from typing import NamedTuple

import torch
from torch import nn

from compnets.protocols import Ablation, Component, Experiment, falsify, train
from compnets.protocols.training.precision import in_bfloat16
from falsifiers.__main__ import main as run_falsifiers
from tests.studies import listing

WIDTH, VOCAB = 32, 8
KILLED_AT = 7
FAINT = 1e-7  # the size of the gradients that reach CCT's GRU. float16 rounds most of them to zero


class Size(NamedTuple):
    cells: int
    steps: int


SMALL, FULL = Size(2, 3), Size(32, 100)


class Mixer(nn.Module):
    """It has each kind of kernel that a card may run in another order, or with draws of its own."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB)
        self.attention = nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, dropout=0.1, batch_first=True)
        self.recurrent = nn.GRU(WIDTH, WIDTH, num_layers=2, dropout=0.1, batch_first=True)

    def forward(self, tokens):
        return self.head(self.recurrent(self.attention(self.embed(tokens)))[0])


def learn(steps, length, cell):
    """The arm `killed` ends its own worker once, in the middle of training."""
    model, log = Mixer().to(cell.device), cell.folder / "steps"
    log.write_text("")  # a list would come back with the checkpoint

    def batch(step):
        if cell.arm == "killed" and step == KILLED_AT and not (cell.folder / "killed").exists():
            (cell.folder / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        log.write_text(f"{log.read_text()} {step}")
        return torch.randint(VOCAB, (8, length))

    def loss(model, tokens):
        return nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.roll(1, 1).flatten())

    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    history = train(cell, model, batch, loss, steps=steps, optimizer=optimizer, mixed_precision=True)
    weights = torch.cat([p.detach().flatten() for p in model.parameters()]).cpu().double()
    first_step = int(log.read_text().split()[0])
    return {"first_step": first_step, "loss": history.losses[-1][1], "weights": float(weights.square().sum())}


def resume(device):
    # Attention's backward sums in another order only across several blocks of keys.
    arm = partial(learn, 12, 512 if device == "cuda" else 8)
    study = Experiment("resume", {"whole": arm, "killed": arm}, listing, seeds=1)
    run = partial(falsify, study, "out", gpu=device == "cuda", jobs=1, checkpoint_seconds=0)
    first, second = run(), run()
    assert [cell["status"] for cell in first.cells] == ["finished", "crashed"], str(first)
    second.raise_for_failure()
    whole, killed = second.rows
    assert killed["first_step"] == KILLED_AT, f"it went on from step {killed['first_step']}"
    assert (whole["loss"], whole["weights"]) == (killed["loss"], killed["weights"]), str(second.rows)
    return {"loss": whole["loss"]}


def benchmark(size, device):
    """Small cells, as the falsifiers have them. Times include starting the workers."""
    study = Experiment("speed", {"arm": partial(learn, size.steps, 16)}, listing, seeds=size.cells)
    ways = {"filled": (device == "cuda", None), "one worker": (device == "cuda", 1)}
    if device == "cuda":
        ways["cpu"] = False, None
    seconds, rows = {}, {}
    for name, (gpu, jobs) in ways.items():
        started = time.perf_counter()
        findings = falsify(study, name, gpu=gpu, jobs=jobs)
        findings.raise_for_failure()
        seconds[name], rows[name] = round(time.perf_counter() - started, 2), findings.rows
    assert rows["filled"] == rows["one worker"], "the rows depend on the number of workers"
    return size._asdict() | {"seconds": seconds}


def falsifier(name, device):
    flags = ["--scale", "smoke", "--skip-properties", "--jobs", "1", "--out", "out"]
    with redirect_stdout(StringIO()) as printed:
        status = run_falsifiers([name, *flags, *["--gpu"] * (device == "cuda")])
    assert status == 0, f"{printed.getvalue()}\nstatus {status}"


def recurrent_gradients(device):
    torch.manual_seed(0)
    model, x = nn.GRU(WIDTH, WIDTH).to(device), torch.randn(16, 4, WIDTH).to(device)
    (exact,) = torch.autograd.grad(FAINT * model(x)[0].mean(), model.weight_hh_l0)
    with in_bfloat16(torch.device(device)):
        output = model(x)[0]
    (mixed,) = torch.autograd.grad(FAINT * output.float().mean(), model.weight_hh_l0)
    error = float((mixed - exact).double().norm() / exact.double().norm())
    assert error < 0.01, f"in mixed precision the gradient is off by {error:.0%}"
    return {"error": error}


def signs(count):
    x = torch.randn(count, 4)
    return x, (x[:, 0] > 0).long()


def probabilities(count):
    x, labels = signs(count)
    return x, nn.functional.one_hot(labels, 2).float()


def classifier():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2), nn.Sigmoid())


LOSSES = {
    "class weights": {"train": signs, "loss": nn.CrossEntropyLoss(torch.tensor([1.0, 2.0]))},
    "BCELoss": {
        "train": probabilities,
        "loss": nn.BCELoss(),
        "metric": nn.BCELoss(),
        "higher_is_better": False,
    },
}


def study_with(name):
    parts = {"first": Component("0", "identity")}
    return Ablation(model=classifier, components=parts, margin=0.1, steps=5, seeds=1, **LOSSES[name])


def ablation_with(name, device):
    findings = falsify(study_with(name), "out", gpu=device == "cuda", jobs=1)
    assert all(cell["status"] == "finished" for cell in findings.cells), findings.message
