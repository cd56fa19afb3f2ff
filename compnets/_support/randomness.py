"""Seeding the global random streams without leaving a trace in them."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_everything(seed: int) -> None:
    # torch.manual_seed would queue a call for every back end that has not started yet.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def derive(*parts: object) -> int:
    """A seed for one purpose, independent of the seeds for all others."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def stream_positions() -> tuple[object, ...]:
    """A value that tells how far the streams have moved since they were seeded. It moves them."""
    cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    cpu = torch.randint(2**62, (), device="cpu").item()
    return cpu, np.random.random(), random.random(), [state.tolist() for state in cuda]


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Run with seeded streams, then put the caller's streams back."""
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    try:
        seed_everything(seed)
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        torch.cuda.set_rng_state_all(cuda)
