"""The projected tracker: a learned rotation for each token, and a learned prototype for each label."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

_SHARPNESS = 8.0
_RATE = 0.05


class ProjectedTracker(nn.Module):
    """Maps [B, T] tokens to [B, T, classes] logits. Of the group it knows only `start`, the identity.

    In train mode the state is continuous: h <- h U[token]. In eval mode each step ends in a projection:
    to the nearest prototype at `temperature` 0, which makes the model a finite automaton, and otherwise
    to a softmax mixture of prototypes. `forward` is a parallel scan, and `stream` goes step by step.
    """

    default_budget = "small"

    def __init__(self, vocab: int, classes: int, *, width: int = 32, temperature: float = 0.0) -> None:
        super().__init__()
        self.temperature = temperature
        self.start = 0
        self.rotations = nn.Parameter(_nearest_orthogonal(torch.randn(vocab, width, width)))
        self.prototypes = nn.Parameter(functional.normalize(torch.randn(classes, width), dim=-1))

    def forward(self, tokens: Tensor) -> Tensor:
        if self.training:
            return self._logits(self.prototypes[self.start] @ _scan(self.rotations[tokens], torch.matmul))
        if self.temperature:  # a soft projection is not associative, so it has no parallel form
            return self.stream(tokens)[0]
        maps = _scan(self._nearest().T[tokens], lambda first, then: then.gather(-1, first))  # [B, T, classes]
        before = functional.pad(maps[:, :-1, self.start], (1, 0), value=self.start)
        return self._logits((self.prototypes @ self.rotations)[tokens, before])

    def stream(self, tokens: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The logits for more tokens, and the [B, width] state after them."""
        state = self.prototypes[self.start].expand(len(tokens), -1) if state is None else state
        rotated = []
        for column in tokens.unbind(1):
            state = torch.bmm(state[:, None], self.rotations.index_select(0, column))[:, 0]
            rotated.append(state)
            if self.training:
                continue
            logits = self._logits(state)
            state = (
                logits.softmax(-1) @ self.prototypes
                if self.temperature
                else self.prototypes[logits.argmax(-1)]
            )
        return self._logits(torch.stack(rotated, dim=1)), state

    def transitions(self) -> Tensor | None:
        """The [classes, vocab] next labels of eval mode, or None if its projection is soft."""
        return None if self.temperature else self._nearest()

    def training_loss(self, tokens: Tensor, labels: Tensor) -> Tensor:
        """For a label after each token, where -100 is no label."""
        return self._loss(self.stream(tokens)[0][labels >= 0], labels[labels >= 0])

    def local_action_loss(self, states: Tensor, tokens: Tensor, labels: Tensor) -> Tensor:
        """For single edges of the Cayley graph."""
        return self._loss(self.stream(tokens[:, None], self.prototypes[states])[0][:, 0], labels)

    def make_optimizer(self) -> torch.optim.Optimizer:
        """Adam that keeps the rotations orthogonal and the prototypes on the unit sphere."""
        optimizer = torch.optim.Adam(self.parameters(), _RATE, betas=(0.9, 0.99))
        optimizer.register_step_pre_hook(lambda *_: self._keep_tangent_gradients())
        optimizer.register_step_post_hook(lambda *_: self._retract())
        return optimizer

    def _logits(self, states: Tensor) -> Tensor:
        temperature = 1.0 if self.training else self.temperature or 1.0
        return _SHARPNESS / temperature * states @ self.prototypes.T

    def _loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Cross-entropy, and a pull of each state onto its label's prototype."""
        alignment = logits.gather(1, labels[:, None]) / _SHARPNESS
        return functional.cross_entropy(logits, labels) + (1 - alignment).mean()

    @torch.no_grad()
    def _nearest(self) -> Tensor:
        rotated = (self.prototypes @ self.rotations).flatten(0, 1)  # [vocab * classes, width]
        nearest = torch.cat([(part @ self.prototypes.T).argmax(-1) for part in rotated.split(1024)])
        return nearest.view(len(self.rotations), -1).T

    @torch.no_grad()
    def _keep_tangent_gradients(self) -> None:
        u, p = self.rotations, self.prototypes
        assert u.grad is not None and p.grad is not None
        u.grad = (u.grad - u @ u.grad.mT @ u) / 2
        p.grad = p.grad - p * (p * p.grad).sum(-1, keepdim=True)

    @torch.no_grad()
    def _retract(self) -> None:
        self.rotations.copy_(_nearest_orthogonal(self.rotations))
        self.prototypes.copy_(functional.normalize(self.prototypes, dim=-1))


def _scan(items: Tensor, then: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Every prefix product along axis 1, in a logarithmic number of passes."""
    span = 1
    while span < items.shape[1]:
        items = torch.cat([items[:, :span], then(items[:, :-span], items[:, span:])], dim=1)
        span *= 2
    return items


def _nearest_orthogonal(matrices: Tensor) -> Tensor:
    left, _, right = torch.linalg.svd(matrices)
    return torch.matmul(left, right)
