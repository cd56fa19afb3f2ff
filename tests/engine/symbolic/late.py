"""Parts of faults that start past the sizes which a search tries."""

import torch
from torch.nn import functional as F

WIDTH, LATE = 4, 600
attention = F.scaled_dot_product_attention


def positions(x):
    return torch.arange(x.shape[1])


def ahead(x):
    return F.pad(x, (0, 0, -1, 1))


def late(x):
    return torch.where((positions(x) >= LATE)[:, None], x, 0.0)
