import os
import sys
import tempfile

import torch

from tests.benchmarks import calls, engine, limits, models, parallel, proofs, speed, tracking

BENCHMARKS = {
    each.__name__: each
    for module in (tracking, models, engine, limits, proofs, parallel, calls, speed)
    for each in module.BENCHMARKS
}

if strangers := set(sys.argv[1:]) - set(BENCHMARKS):
    sys.exit(f"unknown benchmark {min(strangers)!r}. Known: {', '.join(BENCHMARKS)}")
torch.set_num_threads(1)
torch.manual_seed(0)
with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    for name in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[name]()
        sys.stdout.flush()
