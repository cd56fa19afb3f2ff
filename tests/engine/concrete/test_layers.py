"""torch's own layers, with the fused kernels behind their fast paths."""

import math

import pytest
import torch
import torch.utils.checkpoint
from torch import nn

from compnets.engine.proof.trusted.concrete import trace
from tests.engine.concrete.oracle import audit, seeded
from tests.engine.concrete.sequences import TIME, B, D, T, future


def _encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(D, 2, 16, batch_first=True), 2)


def _padding():
    return torch.arange(T) >= torch.tensor([[T], [T - 2]])


LAYERS = {
    "encoder": (_encoder, lambda m, x: m(x, future())),
    "encoder with both masks": (_encoder, lambda m, x: m(x, future(), _padding())),
    "attention": (
        lambda: nn.MultiheadAttention(D, 2, batch_first=True),
        lambda m, x: m(x, x, x, attn_mask=future())[0],
    ),
    "LSTM": (lambda: nn.LSTM(D, D, 2, batch_first=True, dropout=0.1), lambda m, x: m(x)[0]),
    "GRU": (lambda: nn.GRU(D, D, batch_first=True), lambda m, x: m(x)[0]),
    "convolution": (lambda: nn.Conv1d(D, D, 3, padding=4, dilation=2), lambda m, x: m(x.mT)[..., :T].mT),
    "transposed": (lambda: nn.ConvTranspose1d(D, D, 3), lambda m, x: m(x.mT)[..., :T].mT),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(D, D)), lambda m, x: m(x)),
    "spectral norm": (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(D, D)), lambda m, x: m(x)),
    "RMS norm": (lambda: nn.RMSNorm(D), lambda m, x: m(x)),
    "checkpoint": (
        lambda: nn.Linear(D, D),
        lambda m, x: torch.utils.checkpoint.checkpoint(m, x, use_reentrant=False),
    ),
}
MIXING_LAYERS = {
    "encoder": (_encoder, lambda m, x: m(x)),
    "encoder with padding": (_encoder, lambda m, x: m(x, src_key_padding_mask=_padding())),
    "LSTM": (lambda: nn.LSTM(D, D, bidirectional=True, batch_first=True), lambda m, x: m(x)[0]),
    "instance norm": (lambda: nn.InstanceNorm1d(D, affine=True), lambda m, x: m(x.mT).mT),
    "group norm": (lambda: nn.GroupNorm(2, D), lambda m, x: m(x.mT).mT),
}
MODES = {"train": torch.enable_grad, "eval": torch.no_grad, "inference": torch.inference_mode}


def layer_reads(layer, mode, labels, *, device="cpu"):
    build, call = layer
    with torch.device(device):
        model = build().train(mode == "train")
    x = torch.randn(B, T, D)
    with MODES[mode]():
        found = trace(lambda: call(model, x), model, labelled=[(x, labels)])
    assert found.stop is None
    return found.outputs


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", LAYERS)
def test_causal_layers_are_proved(name, mode):
    assert layer_reads(LAYERS[name], mode, TIME).within(-math.inf, TIME).all()


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("name", MIXING_LAYERS)
def test_layers_that_mix_time_keep_rows_apart(name, mode):
    rows = torch.arange(B)[:, None, None]
    assert not layer_reads(MIXING_LAYERS[name], mode, TIME).within(-math.inf, TIME).all()
    assert layer_reads(MIXING_LAYERS[name], mode, rows).within(rows, rows).all()


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_an_encoder_ignores_padding(mode):
    reads = layer_reads(MIXING_LAYERS["encoder with padding"], mode, _padding()[..., None].long())
    assert (reads.within(0, 0) | _padding()[..., None]).all()


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_batch_norm_keeps_rows_apart_in_eval_mode_alone(mode):
    rows = torch.arange(B)[:, None, None]
    reads = layer_reads((lambda: nn.BatchNorm1d(D), lambda m, x: m(x.mT).mT), mode, rows)
    assert reads.within(rows, rows).all() == (mode == "eval")


@pytest.mark.parametrize("name", ["encoder", "convolution", "GRU"])
def test_weights_may_be_on_the_meta_device(name):
    assert layer_reads(LAYERS[name], "train", TIME, device="meta").within(-math.inf, TIME).all()


@pytest.mark.parametrize("layer", [*LAYERS.values(), *MIXING_LAYERS.values()])
def test_fused_layers_against_brute_force(layer):
    """OpInfo has no samples for the kernels behind torch's fast paths."""
    build, call = layer
    model, x = build().eval(), torch.randn(B, T, D)
    for row, position in [(0, 0), (1, 3), (1, T - 1)]:
        hot = torch.zeros(B, T, D, dtype=torch.bool)
        hot[row, position, 1] = True
        with torch.no_grad():
            assert audit(lambda given: call(model, given), [x], [hot], seeded(row, position))[1]


def test_message_passing_keeps_graphs_apart():
    graph = torch.tensor([0, 0, 0, 1, 1, 1])[:, None]
    x = torch.randn(6, D)

    def reads(edges):
        def forward():
            source, target = edges
            scores = (x[source] * x.index_select(0, target)).sum(-1)
            top = torch.zeros(6).scatter_reduce(0, target, scores, "amax", include_self=False)
            messages = (scores - top[target]).exp()[:, None] * x[source]
            return (
                torch.zeros(6, D)
                .scatter_add_(0, target[:, None].expand(-1, D), messages)
                .index_add(0, target, messages)
            )

        return trace(forward, labelled=[(x, graph)], known=[edges]).outputs.within(graph, graph).all()

    assert reads(torch.tensor([[0, 1, 3, 5], [1, 2, 4, 4]]))
    assert not reads(torch.tensor([[0, 1, 3, 2], [1, 2, 4, 4]]))


def test_a_dry_batch_norm_of_an_exported_graph_has_the_real_shapes():
    x, mean, variance = torch.randn(3, 2, 4), torch.zeros(2), torch.ones(2)

    def norm():
        return torch.ops.aten._native_batch_norm_legit_no_training(x, None, None, mean, variance, 0.1, 1e-5)

    found = trace(norm, labelled=[(x, torch.arange(4))], known=[mean, variance], dry=True)
    assert [each.shape for each in found.outputs] == [each.shape for each in norm()]
