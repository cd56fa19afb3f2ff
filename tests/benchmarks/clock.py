"""Timing."""

import os
import time


def cpu_seconds():
    """Of this process and of the workers that it has waited for."""
    return sum(os.times()[:4])


def timed(work, clock=time.perf_counter):
    start = clock()
    return work(), clock() - start


def fastest(*works, rounds=3):
    """Each one's best time, with the rounds interleaved so that a busy moment touches all alike."""
    times = [[timed(work)[1] for work in works] for _ in range(rounds)]
    return [min(column) for column in zip(*times, strict=True)]
