"""State tracking at a million tokens."""

import subprocess
import sys
import time
import tracemalloc

import numpy as np

from compnets.algebra import Group
from compnets.algebra.scan import AutomatonScan, GroupScan
from compnets.tasks.split import make_split
from tests.benchmarks.clock import timed

GROUP, WORDS, HORIZON = Group("S3xS3"), 250, 2**20


def chunks(words, horizon):
    return make_split(GROUP, []).test_words(words, horizon, np.random.default_rng(0))


def ground_truth():
    pieces = list(chunks(WORDS, HORIZON))

    def scanned():
        scan, state = GroupScan(GROUP), np.zeros(WORDS, int)
        for piece in pieces:
            state = scan.advance(state, piece)
        return state.tolist()

    def looped():
        table, states, seconds = GROUP._edges.tolist(), [0] * WORDS, 0.0
        for piece in pieces:
            rows = piece.tolist()  # not timed
            start = time.perf_counter()
            for index, row in enumerate(rows):
                state = states[index]
                for token in row:
                    state = table[state][token]
                states[index] = state
            seconds += time.perf_counter() - start
        return states, seconds

    (fast, fast_seconds), (plain, plain_seconds) = timed(scanned), looped()
    assert fast == plain
    print(
        f"ground truth, 250 x 2^20: {fast_seconds:.3f} s, Python loop {plain_seconds:.2f} s, "
        f"{plain_seconds / fast_seconds:.0f} times faster"
    )


def evaluate(words, horizon):
    scans, states = [GroupScan(GROUP), AutomatonScan(GROUP._edges.copy())], [np.zeros(words, int)] * 2
    for piece in chunks(words, horizon):
        states = [scan.advance(state, piece) for scan, state in zip(scans, states, strict=True)]
    assert np.array_equal(*states)


def whole_evaluation():
    print(
        "generation, truth and hard evaluation, 250 x 2^20: "
        f"{timed(lambda: evaluate(WORDS, HORIZON))[1]:.2f} s"
    )
    for factor in (1, 10):
        tracemalloc.start()
        evaluate(50, factor * HORIZON)
        print(
            f"  peak memory for 50 words of {factor} x 2^20: "
            f"{tracemalloc.get_traced_memory()[1] / 2**20:.1f} MB"
        )
        tracemalloc.stop()


def tree_memory(pid):
    """The resident memory of a process and its children, in MB."""
    listing = subprocess.run(
        ["ps", "-o", "rss=", "--pid", str(pid), "--ppid", str(pid)], capture_output=True, text=True
    )
    return sum(map(int, listing.stdout.split())) / 1024


def falsifier():
    command = [
        sys.executable,
        "-m",
        "compnets",
        "falsify",
        "held-out-pair",
        "--horizons",
        "1048575,1048576",
        "--jobs",
        "2",
        "--out",
        "out",
    ]
    start, peak = time.perf_counter(), 0.0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as run:
        while run.poll() is None:
            peak = max(peak, tree_memory(run.pid))
            time.sleep(0.2)
    assert run.returncode == 0
    print(
        f"held-out-pair, 5 seeds at 2^20 and 2^20 - 1: {time.perf_counter() - start:.1f} s, "
        f"{peak:.0f} MB in all processes"
    )


BENCHMARKS = (ground_truth, whole_evaluation, falsifier)
