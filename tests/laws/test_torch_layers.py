"""torch's own layers raise no false alarm."""

import pytest
import torch
from torch import nn

import compnets

X, IMAGE, IDS = torch.randn(2, 5, 8), torch.randn(2, 4, 6, 7), torch.randint(9, (2, 5))
SEQUENCE, PLANE = {"0": "batch time _"}, {"0": "batch _ height width"}
PADDING = torch.arange(5) >= torch.tensor([[5], [3]])


def encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return nn.TransformerEncoder(layer, 1)


LAYERS = {
    "attention": (
        lambda: nn.MultiheadAttention(8, 2, dropout=0.1, batch_first=True),
        {"query": X, "key": torch.randn(2, 4, 8), "value": torch.randn(2, 4, 8)},
        {"query": "batch time _", "key": "batch source _", "value": "batch source _"},
    ),
    "encoder": (
        encoder,
        {"src": X, "src_key_padding_mask": PADDING},
        {"src": "batch time _", "src_key_padding_mask": "batch time"},
    ),
    "lstm": (lambda: nn.LSTM(8, 4, 2, dropout=0.1, batch_first=True), X, SEQUENCE),
    "gru": (lambda: nn.GRU(8, 4, batch_first=True, bidirectional=True), X, SEQUENCE),
    "conv1d": (lambda: nn.Conv1d(5, 3, 3, stride=2), X, {"0": "batch _ time"}),
    "conv2d": (lambda: nn.Conv2d(4, 4, 3, padding=1, groups=2), IMAGE, PLANE),
    "transposed": (lambda: nn.ConvTranspose2d(4, 2, 3, stride=2), IMAGE, PLANE),
    "layer norm": (lambda: nn.LayerNorm(8), X, SEQUENCE),
    "rms norm": (lambda: nn.RMSNorm(8), X, SEQUENCE),
    "batch norm": (lambda: nn.BatchNorm2d(4), IMAGE, PLANE),
    "group norm": (lambda: nn.GroupNorm(2, 4), IMAGE, PLANE),
    "instance norm": (lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True), IMAGE, PLANE),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 3)), X, SEQUENCE),
    "embedding": (lambda: nn.Embedding(9, 4, padding_idx=0), IDS, {"0": "batch time"}),
    "sparse bag": (lambda: nn.EmbeddingBag(9, 4, sparse=True), IDS, {"0": "batch time"}),
    "max pooling": (lambda: nn.Sequential(nn.ReLU(inplace=True), nn.MaxPool2d(2)), IMAGE, PLANE),
    "average pooling": (lambda: nn.AvgPool2d(2), IMAGE, PLANE),
    "adaptive pooling": (lambda: nn.AdaptiveAvgPool2d(1), IMAGE, PLANE),
}


@pytest.mark.parametrize("law", ["gradients", "round-trip", "equivalent=export"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_passes(name, law):
    factory, example, axes = LAYERS[name]
    subject = compnets.Subject(factory, example=example, axes=axes, name=name)
    compnets.check(subject, [law]).raise_for_failure()
