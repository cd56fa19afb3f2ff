"""A whole law on a parallel model, beside the same law on a copy in one process."""

import copy
import os
from functools import partial

import compnets
from tests.benchmarks.clock import timed


def processor_time():
    """Of this process and of all that it has waited for, the ranks among them."""
    return sum(os.times()[:4])


def parallel():
    from tests.parallel_zoo import SOUND, llama

    subject = llama()
    subject.model()  # importing transformers is no part of a check
    _, alone = timed(partial(compnets.check, subject, [compnets.Equivalent(copy.deepcopy)]))
    print(f"equivalent on a two-layer Llama, against a copy in one process: {alone:.1f} s")
    for name, plan in SOUND.items():
        used = processor_time()
        report, seconds = timed(partial(compnets.check, subject, [compnets.Equivalent(plan)]))
        report.raise_for_failure()
        print(
            f"{name}, on {plan.ranks} ranks: {seconds:.1f} s, {seconds / alone:.1f} times as long; "
            f"{processor_time() - used:.1f} CPU-s in all"
        )


BENCHMARKS = (parallel,)
