"""The torus in R^3, with the plane of two angles as its universal cover."""

import math

import torch
from torch import Tensor

MAJOR_RADIUS = 2.0
MINOR_RADIUS = 0.8

# Turns that the letters a, b, A, B make round the hole and round the tube. Capitals are inverses.
TURNS = ((1, 0), (0, 1), (-1, 0), (0, -1))


def embed(angles: Tensor) -> Tensor:
    """[..., 2] angles to [..., 3] points. The base point is at angles (0, 0)."""
    hole, tube = angles.unbind(-1)
    ring = MAJOR_RADIUS + MINOR_RADIUS * tube.cos()
    return torch.stack([ring * hole.cos(), ring * hole.sin(), MINOR_RADIUS * tube.sin()], dim=-1)


def walk(turns: Tensor, wiggle: Tensor) -> Tensor:
    """The [..., N, 2] angles of a loop from the base point that makes [..., 2] `turns`.

    `wiggle` [..., N, 2] shapes the N steps. It sums to zero, so the loop closes, and it is bounded, so
    that no step reaches pi/2 and the turns can be read back from the points whatever the weights.
    """
    bounded = 0.5 * wiggle.tanh()
    steps = 2 * math.pi * turns.unsqueeze(-2) / wiggle.shape[-2] + bounded - bounded.mean(-2, keepdim=True)
    return torch.nn.functional.pad(steps.cumsum(-2), (0, 0, 1, 0))[..., :-1, :]
