"""Leaks that leave torch's dispatcher: through Python, NumPy, shapes, errors, threads and compiled code."""

import concurrent.futures
import contextlib
import copy
import pickle
import queue
import random
import threading
import time
import warnings

import numpy as np
import pytest
import torch
import torch.utils.checkpoint
from torch.nn import functional as F

from tests.engine.concrete.sequences import B, D, T, causal, traced


def swallowed(x):
    with contextlib.suppress(BaseException):
        return x + x.tolist()[0][-1][0]
    return x


def in_thread(x):
    out = torch.zeros_like(x)
    worker = threading.Thread(target=lambda: out.copy_(x.flip(1)))
    worker.start()
    worker.join()
    return out


def in_running_pool(x):
    return POOL.submit(lambda: x.flip(1)).result()


def through_earlier_array(x):
    holder = torch.zeros(B, T, D)
    array = holder.numpy()
    holder.copy_(x)
    return torch.tensor(array[:, ::-1].copy())


def through_own_array(x):
    array = np.zeros((B, T, D), dtype=np.float32)
    torch.from_numpy(array).copy_(x)
    return torch.tensor(array[:, ::-1].copy())


def through_global_array(x):
    SHARED.copy_(x)
    return torch.tensor(ARRAY[:, ::-1].copy())


def array_written_in_branch(x):
    array = np.zeros(1, dtype=np.float32)
    shift = torch.from_numpy(array)
    if x[0, -1, 0] > 5:
        array[0] = 1
    return x + shift


def without_dispatch(x):
    with torch._C._DisableTorchDispatch():
        return x.flip(1)


def without_dispatch_in_place(x):
    out = x.clone()
    with torch._C._DisableTorchDispatch():
        out.copy_(x.flip(1))
    return out


def without_modes(x):
    out = x.clone()
    with torch.utils._python_dispatch._disable_current_modes():
        out.copy_(x.flip(1))
    return out


def falls_back(x):
    try:
        torch.linalg.cholesky(torch.eye(2) * (10 + x[0, -1, 0]))
    except RuntimeError:
        return x + 1
    return x


def falls_back_on_index(x):
    try:
        torch.zeros(50)[x[0, -1, 0].long()]
    except IndexError:
        return x + 1
    return x


def falls_back_on_raise(x):
    try:
        if x.isinf().any():
            raise ValueError
    except ValueError:
        return x + 1
    return x


def falls_back_on_lookup(x):
    try:
        torch.arange(50.0)[x[:, -1, 0].long()]
    except IndexError:
        return x + 1
    return x


def suppresses_lookup(x):
    with contextlib.suppress(IndexError):
        F.embedding(x[:, -1, 0].abs().long(), torch.ones(50, 1))
        return x
    return x + 1


def through_a_worker(x):
    out = x.clone()
    JOBS.put(lambda: out.copy_(x.flip(1)))
    DONE.get()
    return out


def work():
    while job := JOBS.get():
        DONE.put(job())


@pytest.fixture(autouse=True, scope="module")
def _worker():
    threading.Thread(target=work, daemon=True).start()
    yield
    JOBS.put(None)


def flipped(x: torch.Tensor) -> torch.Tensor:
    last: list[float] = x[0, -1].tolist()
    return x + last[0]


@torch.library.custom_op("compnets_tests::identity", mutates_args=())
def custom(x: torch.Tensor) -> torch.Tensor:
    return x.flip(1)


POOL = concurrent.futures.ThreadPoolExecutor(1)
ARRAY = np.zeros((B, T, D), dtype=np.float32)
SHARED = torch.from_numpy(ARRAY)
GENERATOR = np.random.default_rng(0)
TOLIST, SPLIT = torch.Tensor.tolist, torch.tensor_split
JOBS, DONE = queue.SimpleQueue(), queue.SimpleQueue()


LEAKS = {
    "tolist": lambda x: torch.tensor(x.tolist()).flip(1),
    "tolist, bound before": lambda x: torch.tensor(TOLIST(x)).flip(1),
    "tolist, from C": lambda x: torch.tensor(list(map(torch.Tensor.tolist, x))).flip(1),
    "numpy": lambda x: torch.from_numpy(x.numpy()[:, ::-1].copy()),
    "asarray": lambda x: x + float(np.asarray(x)[0, -1, 0]),
    "tensor of tensors": lambda x: x + torch.tensor([x[0, -1, 0]]),
    "tensor of truths": lambda x: x + torch.tensor([x[0, -1, 0] > 0]),
    "legacy tensor of tensors": lambda x: x + torch.FloatTensor([x[0, -1, 0]]),
    "text": lambda x: x + len(str(x[0, -1])),
    "format": lambda x: x + len(f"{x[0, -1, 0]:.1f}"),
    "pickle": lambda x: pickle.loads(pickle.dumps(x)).flip(1),
    "deepcopy": lambda x: copy.deepcopy(x).flip(1),
    "pointer": lambda x: x + x.data_ptr() % 1,
    "storage": lambda x: x + x.untyped_storage()[-1],
    "DLPack": lambda x: torch.from_dlpack(x).flip(1),
    "DLPack capsule": lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x)).flip(1),
    "apply": lambda x: (seen := [], x.clone().apply_(lambda v: seen.append(v) or v), x + seen[-1])[2],
    "nonzero": lambda x: x + len((x > 0).nonzero()),
    "masked rows": lambda x: x + len(x[x > 0]),
    "unique": lambda x: x + x.round().unique().numel(),
    "counted classes": lambda x: x + F.one_hot(x.argmax(-1)).shape[-1],
    "cuts": lambda x: x + len(torch.arange(9).tensor_split(x[0, -1].argmax()[None])[0]),
    "cuts, bound before": lambda x: x + len(SPLIT(torch.arange(9), x[0, -1].argmax()[None])[0]),
    "length": lambda x: x + len(torch.arange(x[0, -1].argmax())),
    "repeats": lambda x: x + len(torch.ones(1).repeat_interleave(x[0, -1].argmax()[None])),
    "sparse": lambda x: x + (x > 0).to_sparse()._nnz(),
    "draws that depend on values": lambda x: (torch.poisson(x.abs()), x + torch.rand(1))[1],
    "uninitialised memory": lambda x: x + torch.empty_like(x),
    "custom operator": custom,
    "TorchScript": lambda x: SCRIPTED(x),
    "Python's random numbers": lambda x: x.flip(1) if random.random() < 1e-9 else x,
    "NumPy's random numbers": lambda x: x.flip(1) if np.random.rand() < 1e-9 else x,
    "a fresh generator": lambda x: x.flip(1) if np.random.default_rng().random() < 1e-9 else x,
    "a held generator": lambda x: x.flip(1) if GENERATOR.random() < 1e-9 else x,
    "the clock": lambda x: x.flip(1) if time.time() < 0 else x,
    "a fresh seed": lambda x: x.flip(1) if torch.Generator().seed() == 7 else x,
    **{f.__name__: f for f in (swallowed, in_thread, in_running_pool, through_a_worker)},
    **{f.__name__: f for f in (without_dispatch, without_dispatch_in_place, without_modes)},
    **{f.__name__: f for f in (through_earlier_array, through_own_array, through_global_array)},
    **{f.__name__: f for f in (array_written_in_branch, falls_back, falls_back_on_index)},
    **{f.__name__: f for f in (falls_back_on_raise, falls_back_on_lookup, suppresses_lookup)},
}
with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated
    SCRIPTED = torch.jit.script(flipped)


@pytest.mark.parametrize("dry", [False, True])
@pytest.mark.parametrize("name", LEAKS)
def test_a_leak_is_never_proved(name, dry):
    assert not causal(LEAKS[name], dry=dry)


def test_compiled_code_ends_the_proof():
    reason = traced(torch.compile(lambda x: x + 1, backend="eager")).stop.reason
    assert "compiled" in reason or "a file" in reason  # torch 2.6 looks at its source first


def test_a_stop_names_the_operator_and_the_line():
    stop = traced(LEAKS["nonzero"]).stop
    assert (stop.place.operator, stop.place.file) == ("aten.nonzero.default", __file__)
    assert stop.place.line == LEAKS["nonzero"].__code__.co_firstlineno
