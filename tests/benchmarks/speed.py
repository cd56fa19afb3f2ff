"""What a default check costs, each figure beside its baseline in the same run.

Times are CPU seconds of all processes. Loading the weights is left out, and nothing is kept from another run.
"""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch

import compnets
from compnets.models import SmallGPT
from tests.benchmarks.clock import cpu_seconds, timed

ROOT = Path(__file__).parents[2]
MODELS, TOKENS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"), 512


def _in_a_new_process(function, name):
    """What it returns, and the most memory that it held, in GB."""
    code = f"import json; from {__name__} import *; print(json.dumps({function.__name__}({name!r})))"
    child = subprocess.Popen(
        [sys.executable, "-c", code], stdout=subprocess.PIPE, env=os.environ | {"PYTHONPATH": str(ROOT)}
    )
    printed = child.stdout.read()
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0
    return json.loads(printed.splitlines()[-1]), usage.ru_maxrss / 2**20


def _loaded(name):
    torch.set_num_threads(1)
    subject = compnets.load(f"hf:{name}")
    for weight in subject.model.parameters():  # they are mapped from the file, and read on first use
        weight.sum()
    return subject


def plain_passes(name):
    model, ids = _loaded(name).model, torch.randint(1000, (1, TOKENS))
    with torch.no_grad():
        seconds = min(timed(partial(model, ids), cpu_seconds)[1] for _ in range(3))
    model(ids, labels=ids).loss.backward()
    return seconds, sum(weight.nbytes for weight in model.parameters()) / 2**30


def all_laws(name):
    report, seconds = timed(partial(compnets.check, _loaded(name)), cpu_seconds)
    return seconds, {each.law: each.evidence or each.outcome for each in report.results}


def default_laws():
    for name in MODELS:
        (forward, weights), trained = _in_a_new_process(plain_passes, name)
        (seconds, evidence), peak = _in_a_new_process(all_laws, name)
        print(
            f"{name}: {seconds:.0f} s, or {seconds / forward:.0f} forward passes at {TOKENS} tokens; "
            f"{evidence}"
        )
        print(
            f"  at most {peak:.2f} GB, beside {trained + weights:.2f} GB for a backward pass and another copy"
        )


def beside_causal_certificate():
    """It needs `pip install causal-certificate`. That is given embeddings, since it takes no tokens."""
    from causal_certificate import certify

    for length in (128, 256):
        model = SmallGPT(256, width=256, layers=4, positions=length).eval()

        def from_embeddings(x, model=model):
            hook = model.wte.register_forward_hook(lambda *_: x)
            try:
                return model(torch.zeros(x.shape[:2], dtype=torch.long))
            finally:
                hook.remove()

        subject = compnets.Subject(model, compnets.tokens(256, length))
        for _ in range(2):  # the first imports the solver
            report, ours = timed(partial(compnets.check, subject, "causal"), cpu_seconds)
        found, theirs = timed(partial(certify, from_embeddings, torch.randn(2, length, 256)), cpu_seconds)
        assert found.is_strictly_causal and report.results[0].evidence == "proved"
        print(
            f"{length} tokens: {ours:.2f} s, causal-certificate {theirs:.1f} s, {theirs / ours:.1f} times "
            f"as long"
        )


def _late(plant):
    """GPT-2 with a fault in the last but one of its twelve layers."""
    subject = compnets.load(f"hf:{MODELS[0]}")
    subject.model.transformer.h[-2].mlp.register_forward_hook(lambda _, given, y: plant(y))
    return subject


PLANTED = {
    "causal": lambda y: y + 0.01 * y.roll(-1, 1),
    "batch-independent": lambda y: y + 0.01 * y.mean(0),
    "deterministic": lambda y: torch.nn.functional.dropout(y, 0.01),
    "padding-invariant": lambda y: y * (1 + 0.01 * (y.shape[1] > 600)),
    "streaming": lambda y: y * (1 + 0.01 * (y.shape[1] == 1)),
}


def planted_faults():
    for law, plant in PLANTED.items():
        report, seconds = timed(partial(compnets.check, _late(plant), law), cpu_seconds)
        found = report.results[0].counterexample
        print(f"{law}: {report.outcome} in {seconds:.0f} s, at {found and found.submodule}", flush=True)


BENCHMARKS = (default_laws, beside_causal_certificate, planted_faults)
