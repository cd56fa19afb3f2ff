"""The built-in models and the Hodge split, each against its plain or published rival."""

import time
from functools import partial

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import cg

from compnets.algebra import Hodge
from compnets.models import CCT, CFormer, LoopDecoder, TransformerClassifier
from compnets.protocols import PhasedTraining
from compnets.protocols.papers.language.phases import _Keeper
from compnets.tasks import chamfer, curve_loss
from tests.benchmarks.clock import fastest, timed
from tests.cli.test_compile import plain_loss


def loop_training():
    """The paper's epoch: 1,000 curves for each word of one or two letters, in batches of 64."""
    model, six = LoopDecoder("torus", cells=False), [(0,), (1,), (0, 0), (0, 1), (1, 0), (1, 1)]
    words = [six[index % 6] for index in torch.randperm(6000).tolist()]
    curves = [torch.randn(32 * len(word), 3) for word in words]

    def epoch(loss):
        model.zero_grad()
        for start in range(0, len(words), 64):
            loss(model, words[start : start + 64], curves[start : start + 64]).backward()
        return model.shapes.grad.clone()

    (fast, ours), (plain, theirs) = (
        timed(partial(epoch, loss)) for loss in (partial(curve_loss, distance=chamfer), plain_loss)
    )
    assert (fast - plain).norm() < 1e-2 * plain.norm()  # float32 breaks a few near ties the other way
    print(
        f"loop decoder, one epoch: {ours:.2f} s, per-sample loop {theirs:.2f} s, "
        f"{theirs / ours:.1f} times faster"
    )


@torch.no_grad()
def loop_decoding():
    model = LoopDecoder("klein")
    times = fastest(*(partial(model.decode, "abAB" * (length // 4)) for length in (1000, 10_000, 100_000)))
    print(
        "decoding 1,000, 10,000 and 100,000 letters: " + ", ".join(f"{1000 * each:.1f} ms" for each in times)
    )


def hodge():
    grid = np.arange(708 * 708).reshape(708, 708)
    edges = np.concatenate([np.stack([g[:-1].ravel(), g[1:].ravel()], axis=1) for g in (grid, grid.T)])
    flows = np.random.default_rng(0).normal(size=(4, len(edges)))

    def first():
        built = Hodge(edges)
        return built, built.split(flows[0])["gradient"]

    def conjugate_gradients():
        rises = sparse.csr_array(
            (np.tile([-1.0, 1.0], len(edges)), (np.arange(len(edges)).repeat(2), edges.ravel()))
        )
        return rises @ cg((rises.T @ rises).tocsr(), rises.T @ flows[0], rtol=1e-10)[0]

    ((built, ours), seconds), (theirs, rival) = (
        timed(work, time.process_time) for work in (first, conjugate_gradients)
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-6)
    further = min(timed(partial(built.split, flow), time.process_time)[1] for flow in flows[1:])
    print(
        f"Hodge split of a grid of {len(edges):,} edges: {seconds:.2f} CPU-s, "
        f"conjugate gradients {rival:.2f}, "
        f"{rival / seconds:.1f} times faster; a further flow {further:.3f}, "
        f"{seconds / further:.0f} times faster"
    )


def stepper(model, loss):
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-6, fused=True)

    def step():
        optimizer.zero_grad()
        loss().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return step


def cformer():
    def step(model, length):
        x = torch.randint(16, (4, length))
        return stepper(model, lambda: model(x).logsumexp(-1).mean())

    for size in ("xs", "s"):
        ours = CFormer(16, 10, size=size)
        theirs = TransformerClassifier(16, 10, parameters=sum(p.numel() for p in ours.parameters()))
        rival, *times = fastest(step(theirs, 1000), *(step(ours, length) for length in (1000, 2000, 4000)))
        print(
            f"C-Former {size}, a step of 4 x 1,000: {times[0]:.3f} s, matched transformer {rival:.3f} s, "
            f"{rival / times[0]:.1f} times faster; at 2,000 and 4,000: {times[1]:.3f} s, {times[2]:.3f} s"
        )


def cct():
    """GPT-2's shape with random weights, at the paper's 4 x 256, with every component and its loss."""
    import transformers

    model, x = CCT(transformers.GPT2LMHeadModel(transformers.GPT2Config())), torch.randint(50_257, (4, 256))
    loss = partial(PhasedTraining()._loss, _Keeper(model), x)
    bare = stepper(model.backbone, loss)
    full, backbone = fastest(stepper(model, loss), lambda: model.bypassing()(bare)(), rounds=2)
    print(
        f"CCT around GPT-2, a step: {full:.1f} s, the backbone's {backbone:.1f} s, "
        f"{full / backbone:.2f} times"
    )
    print(
        "  parameters: "
        + ", ".join(f"{name} {count / 1e6:.1f}M" for name, count in model.parameter_counts().items())
    )


BENCHMARKS = (loop_training, loop_decoding, hodge, cformer, cct)
