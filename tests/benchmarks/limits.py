"""Each command at a usual size and at ten times it."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np


def measured(*arguments):
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, arguments
    return f"{time.perf_counter() - start:.1f} s, {usage.ru_maxrss / 1024:.0f} MB"


def compnets(*arguments):
    return measured("-m", "compnets", *arguments)


def word_file(rows):
    compnets("words", "--group", "S5", "--length", 20, "--count", rows, "--out", "words.csv")
    return compnets("audit", "words.csv", "--group", "S5")


def flow_file(links):
    side = int((links / 2) ** 0.5)
    lines = (f"n{n},n{n + step},{n % 97}.5" for n in range(side * side) for step in (1, side))
    Path("flows.csv").write_text("source,target,flow\n" + "\n".join(lines))
    return compnets("hodge", "flows.csv")


def word(letters):
    compnets("compile", "klein", "--out", "klein")
    return compnets("decode", "klein", f"(abAB)^{letters // 4}", "--out", "curve.csv")


def group(order):
    name = {720: "S6", 7200: "S6xZ10"}[order]
    return compnets(
        "words",
        "--group",
        name,
        "--alphabet",
        "generators",
        "--length",
        100,
        "--count",
        1000,
        "--out",
        "words.csv",
    )


def text(megabytes):
    Path("text.txt").write_bytes(
        np.random.default_rng(0).choice([*b"etaoin shr\n"], 2**20).astype(np.uint8).tobytes() * megabytes
    )
    return measured("-c", "from compnets.tasks import Corpus; Corpus('text.txt')")


def declaration(cells):
    lines = "".join(f"  c{n} : a ∙ b ∙ a ≡ {'b ∙ ' * (n % 7)}b\n" for n in range(cells))
    Path("X.agda").write_text(f"data X : Type where\n  p : X\n  a b : p ≡ p\n{lines}", encoding="utf-8")
    return compnets("compile", "X.agda", "--out", "space", "--force")


def sizes():
    for title, work, usual in (
        ("rows of a word file", word_file, 10_000),
        ("links of a flow file", flow_file, 50_000),
        ("letters to decode", word, 1000),
        ("elements of a group", group, 720),
        ("MB of text, as bytes", text, 10),
        ("2-cells of a declaration", declaration, 10),
    ):
        print(f"{usual:,} {title}: {work(usual)}; ten times as many: {work(10 * usual)}")


CHECKPOINTS = """
import pathlib, resource, torch, transformers
from compnets.models import CCT
from compnets.protocols import Cell, PhasedTraining, train
from compnets.protocols.papers.language.phases import _Keeper
keeper = _Keeper(CCT(transformers.GPT2LMHeadModel(transformers.GPT2Config())))
keeper.offer(0.0)
tokens, here = torch.randint(50_257, (1, 16)), pathlib.Path()
for title, folder in (("training", None), ("with a checkpoint", here), ("resuming from it", here)):
    optimizer = torch.optim.AdamW(keeper.parameters(), 1e-6, fused=True)
    cell = Cell("cct", 0, torch.device("cpu"), folder, 0.0)
    train(cell, keeper, lambda step: tokens, PhasedTraining()._loss, steps=1, optimizer=optimizer)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"CCT around GPT-2, {title}: {peak:.2f} GB at the peak so far", flush=True)
"""


def checkpoint_memory():
    """With every component and the phase's best weights, on 16 tokens, so that activations hide nothing."""
    subprocess.run([sys.executable, "-c", CHECKPOINTS], check=True)


BENCHMARKS = (sizes, checkpoint_memory)
