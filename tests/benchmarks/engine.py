"""The law engine and the command line."""

import subprocess
import sys
import time
from functools import partial
from unittest.mock import patch

import numpy as np

import compnets
from compnets.engine.sandbox.calling import Caller
from compnets.engine.sandbox.options import Options
from compnets.engine.search.search import Search
from compnets.engine.search.shapes import Shapes
from compnets.engine.session import Session
from compnets.laws.choice import as_law
from compnets.models import SmallGPT
from tests.benchmarks.clock import cpu_seconds, fastest, timed
from tests.zoo import PAIRS


def laws():
    seconds = {True: {}, False: {}}
    for pair in PAIRS.values():
        for faulty in seconds:
            subject = pair.subject(faulty)
            seconds[faulty][subject.name] = timed(partial(compnets.check, subject, [pair.law]), cpu_seconds)[
                1
            ]
    every = seconds[True] | seconds[False]
    whole, faults, twins = (np.median(list(each.values())) for each in (every, *seconds.values()))
    slowest = ", ".join(f"{name} {every[name]:.1f} s" for name in sorted(every, key=every.get)[:-7:-1])
    print(
        f"one law on each of {len(every)} small models: median {whole:.2f} s; {faults:.2f} s for the faulty "
        f"ones and {twins:.2f} s for their twins; slowest {slowest}"
    )


def overhead():
    """In a whole search, and in this process, so that the model's own time can be told."""
    call, inside = Caller.returned, []

    def clocked(caller, module, x):
        output, seconds = timed(lambda: call(caller, module, x), time.process_time)
        inside.append(seconds)
        return output

    for width in (64, 16):
        subject = compnets.Subject(SmallGPT(50, width=width, positions=520), compnets.tokens(50))
        with Session(subject, Options()) as session, patch.object(Caller, "returned", clocked):
            for name in ("causal", "batch-independent"):
                law = as_law(name)
                profile = session.profile(law._hints())
                clause = law._clauses(profile)[0]
                search = Search(profile, name, clause, Shapes(profile, clause.scope))
                inside.clear()
                _, whole = timed(search.violation, time.process_time)
                print(
                    f"{name} on a 2-layer GPT of width {width}: {whole:.2f} s, "
                    f"{1 - sum(inside) / whole:.0%} outside the model"
                )


def help_text():
    commands = (["-m", "compnets", "--help"], ["-c", "pass"])
    ours, bare = fastest(
        *(lambda c=c: subprocess.run([sys.executable, *c], capture_output=True, check=True) for c in commands)
    )
    print(f"compnets --help: {ours:.2f} s; Python alone {bare:.2f} s")


BENCHMARKS = (laws, overhead, help_text)
