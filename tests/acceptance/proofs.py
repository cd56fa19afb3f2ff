"""Layers for which a card has other kernels than the CPU. Both must give the same evidence."""

import torch
from torch import nn
from torch.nn import functional as F

import compnets

WIDTH = 8


class Attention(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.fused, self.query = fused, nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k = self.query(x)[:, None], x[:, None]
        if self.fused:
            return F.scaled_dot_product_attention(q, k, k, is_causal=True, dropout_p=0.1 * self.training)[
                :, 0
            ]
        later = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
        return (F.dropout((q @ k.mT).masked_fill(later, -torch.inf).softmax(-1), 0.1, self.training) @ k)[
            :, 0
        ]


class Wrapped(nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x):
        return self.call(self.layer, x)


def recurrent(kind, **options):
    return Wrapped(kind(WIDTH, WIDTH, 2, batch_first=True, **options), lambda layer, x: layer(x)[0])


def stepped(cell, x):
    state, outputs = None, []
    for step in x.unbind(1):
        state = cell(step, state)
        outputs.append(state[0] if isinstance(state, tuple) else state)
    return torch.stack(outputs, 1)


def normed():
    return Wrapped(nn.BatchNorm1d(WIDTH), lambda norm, x: norm(x.mT).mT)


# A model, a law, and the evidence that the CPU gives.
MODELS = {
    "attention with dropout": (lambda: Attention(fused=False), "causal", "proved"),
    "fused attention": (lambda: Attention(fused=True), "causal", "proved"),
    "batch norm in eval mode": (normed, compnets.Causal(modes="eval"), "proved"),
    "batch norm in train mode": (normed, "causal", "counterexample"),
    "GRU": (lambda: recurrent(nn.GRU), "causal", "proved"),
    "LSTM": (lambda: recurrent(nn.LSTM), "batch-independent", "proved"),
    "LSTM both ways": (lambda: recurrent(nn.LSTM, bidirectional=True), "causal", "counterexample"),
    "GRU cell": (lambda: Wrapped(nn.GRUCell(WIDTH, WIDTH), stepped), "causal", "bounded"),
    "LSTM cell": (lambda: Wrapped(nn.LSTMCell(WIDTH, WIDTH), stepped), "causal", "bounded"),
}


def same_evidence(name, device):
    import z3  # noqa: F401 (without it, the check is skipped)

    make, law, expected = MODELS[name]
    subject = compnets.Subject(make, compnets.features(WIDTH, max_len=24))
    found = {
        where: compnets.check(subject, [law], effort=0.2, device=where).results[0]
        for where in {"cpu", device}
    }
    assert all(each.evidence == expected for each in found.values()), "\n".join(map(str, found.values()))
    return {where: each.evidence for where, each in found.items()}
