"""Tracing a function of one [batch, time, width] tensor, whose labels are its positions."""

import math

import torch
import torch.utils.checkpoint
from torch import nn

from compnets.engine.proof.trusted.concrete import trace

B, T, D = 2, 6, 8
TIME = torch.arange(T)[:, None]
LOWEST = torch.finfo(torch.float32).min


def traced(model, **options):
    x = torch.randn(B, T, D, generator=torch.Generator().manual_seed(0))
    module = model if isinstance(model, nn.Module) else None
    return trace(lambda: model(x), module, labelled=[(x, TIME)], **options)


def causal(model, **options):
    found = traced(model, **options)
    return found.stop is None and bool(found.outputs.within(-math.inf, TIME).all())


def future():
    return torch.ones(T, T, dtype=torch.bool).triu(1)


def attention(x, scores):
    return scores.softmax(-1) @ x
