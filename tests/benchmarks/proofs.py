"""The prover on real architectures. Both need transformers, and the first needs GPT-2's weights."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import torch

import compnets
from compnets.engine.proof.trusted.concrete import trace
from tests.benchmarks.clock import timed

ROOT, FIRST_RELEASE = Path(__file__).parents[2], "eddfae4"
GPT2, GPT2_LENGTH = "hf:openai-community/gpt2", 1024
LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}


def _command(*arguments, code=ROOT):
    """Prints what it says, and what the whole process cost. Returns the seconds on the clock."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "compnets", *arguments]
    child = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(code)})
    _, status, usage = os.wait4(child.pid, 0)
    seconds = time.perf_counter() - start
    print(
        f"status {os.waitstatus_to_exitcode(status)}: {usage.ru_utime + usage.ru_stime:.0f} CPU seconds, "
        f"{seconds:.1f} s on the clock, at most {usage.ru_maxrss / 2**20:.1f} GB",
        flush=True,
    )
    return seconds


def gpt2_check():
    """Beside the first release, which only searched. It needs the git history."""
    archive = Path("release.tar").resolve()
    subprocess.run(["git", "archive", "--output", archive, FIRST_RELEASE, "compnets"], cwd=ROOT, check=True)
    shutil.unpack_archive(archive, "release")
    arguments = ("check", GPT2, "--law", "causal")
    searched, proved = (_command(*arguments, code=code) for code in (Path("release").resolve(), ROOT))
    print(f"{searched / proved:.1f} times faster than the first release")


@torch.no_grad()
def gpt2_proof():
    model, positions = compnets.load(GPT2).model, torch.arange(GPT2_LENGTH)
    ids = torch.randint(model.config.vocab_size, (1, GPT2_LENGTH))

    def forward():
        return model(input_ids=ids).logits

    def proof(dry):
        found = trace(forward, model, labelled=[(ids, positions)], dry=dry)
        assert found.outputs.within(0, positions[:, None]).all()

    works = {"a forward": forward, "a proof": lambda: proof(True), "one with kernels": lambda: proof(False)}
    for name, work in works.items():
        seconds = min(timed(work, time.process_time)[1] for _ in range(2))
        print(f"GPT-2 at {GPT2_LENGTH:,} tokens, {name}: {seconds:.2f} CPU seconds")


def llama_70b():
    import transformers

    transformers.LlamaConfig(**LLAMA_70B).save_pretrained("llama-70b")
    _command("check", "hf:llama-70b", "--no-weights", "--law", "causal")


BENCHMARKS = (gpt2_check, gpt2_proof, llama_70b)
