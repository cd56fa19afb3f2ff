"""The prover on a large architecture, from its configuration alone. It needs transformers."""

import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}


def _command(*arguments):
    """Prints what it says, and what the whole process cost."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "compnets", *arguments]
    child = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT)})
    _, status, usage = os.wait4(child.pid, 0)
    seconds = time.perf_counter() - start
    print(
        f"status {os.waitstatus_to_exitcode(status)}: {usage.ru_utime + usage.ru_stime:.0f} CPU seconds, "
        f"{seconds:.1f} s on the clock, at most {usage.ru_maxrss / 2**20:.1f} GB",
        flush=True,
    )


def llama_70b():
    """In float32, so that both ways of using half precision are proved too."""
    import transformers

    transformers.LlamaConfig(**LLAMA_70B).save_pretrained("llama-70b")
    for law in ("causal", "batch-independent", "padding-invariant"):
        _command("check", "hf:llama-70b", "--no-weights", "--law", law)


BENCHMARKS = (llama_70b,)
