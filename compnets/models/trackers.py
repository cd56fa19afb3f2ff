"""The projected trackers: a learned rotation for each token, and a learned prototype for each label."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

# On the unit sphere, 8 h.p is -|h - p|^2 / T up to a constant, with T = 0.25: the paper's soft projection.
SHARPNESS = 8.0
_RATE, _BETAS = 0.05, (0.9, 0.99)
_ROWS_AT_ONCE = 1024  # of the search for nearest prototypes, so that a large group's fits in memory
_POLAR_FITS = 300  # each cuts the distance from a representation by a constant factor
_LARGEST_TABLE = 4096  # products of a few tokens; at width 32 they take 16 MB


class ProjectedTracker(nn.Module):
    """Maps [B, T] tokens to [B, T, classes] logits. Of the group it knows only `start`, the identity.

    In train mode the state is continuous: h <- h U[token]. In eval mode each step ends in a projection:
    to the nearest prototype at `temperature` 0, which makes the model a finite automaton, and otherwise
    to a softmax mixture of prototypes. `forward` is a parallel scan, and `stream` goes step by step.

    >>> ProjectedTracker(4, 36).eval()(torch.randint(4, (2, 9))).shape
    torch.Size([2, 9, 36])
    """

    default_budget = "small"

    def __init__(self, vocab: int, classes: int, *, width: int = 32, temperature: float = 0.0) -> None:
        super().__init__()
        self.temperature = temperature
        self.start = 0
        self.rotations = nn.Parameter(_nearest_orthogonal(torch.randn(vocab, width, width)))
        self.prototypes = nn.Parameter(functional.normalize(torch.randn(classes, width), dim=-1))

    def forward(self, tokens: Tensor) -> Tensor:
        if not self._projects:
            products = _scan(self.rotations[tokens], torch.matmul)  # [B, T, width, width]
            return self._logits(self.prototypes[self.start] @ products)
        if self.temperature:  # a soft projection is not associative, so it has no parallel form
            return self.stream(tokens)[0]
        maps = _scan(self._nearest().T[tokens], lambda first, then: then.gather(-1, first))  # [B, T, classes]
        before = functional.pad(maps[:, :-1, self.start], (1, 0), value=self.start)  # [B, T] labels
        return self._logits((self.prototypes @ self.rotations)[tokens, before])

    def stream(self, tokens: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The logits for more tokens, and the [B, width] state after them."""
        state = self._first_state(tokens) if state is None else state
        rotated = []
        for column in tokens.unbind(1):
            state = _rotated(state, self.rotations, column)
            rotated.append(state)
            if self._projects and self.temperature:
                state = self._logits(state).softmax(-1) @ self.prototypes
            elif self._projects:
                state = self.prototypes[self._logits(state).argmax(-1)]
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
        optimizer = torch.optim.Adam(self.parameters(), _RATE, betas=_BETAS)
        optimizer.register_step_pre_hook(lambda *_: self._keep_tangent_gradients())
        optimizer.register_step_post_hook(lambda *_: self._retract())
        return optimizer

    @property
    def _projects(self) -> bool:
        """Whether each step ends in a projection."""
        return not self.training

    def _first_state(self, tokens: Tensor) -> Tensor:
        return self.prototypes[self.start].expand(len(tokens), -1)

    def _logits(self, states: Tensor) -> Tensor:
        temperature = 1.0 if self.training else self.temperature or 1.0
        return SHARPNESS / temperature * states @ self.prototypes.T

    def _loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Cross-entropy, and a pull of each state onto its label's prototype."""
        alignment = logits.gather(1, labels[:, None]) / SHARPNESS
        return functional.cross_entropy(logits, labels) + (1 - alignment).mean()

    @torch.no_grad()
    def _nearest(self) -> Tensor:
        rotated = (self.prototypes @ self.rotations).flatten(0, 1)  # [vocab * classes, width]
        nearest = torch.cat([(part @ self.prototypes.T).argmax(-1) for part in rotated.split(_ROWS_AT_ONCE)])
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


class ReadoutTracker(ProjectedTracker):
    """The state stays continuous, and only the readout projects it to a label.

    Nothing corrects the state on the way, so the rotations must represent the group almost exactly.
    `finish_training` makes them do so. The model is no finite automaton, and so cannot be certified.

    >>> model = ReadoutTracker(4, 36).eval()
    >>> tokens = torch.randint(4, (2, 50))
    >>> torch.allclose(model.final_state(tokens), model.stream(tokens)[1], atol=1e-4)
    True
    """

    def forward(self, tokens: Tensor) -> Tensor:
        if self.training:
            return super().forward(tokens)
        return self.stream(tokens)[0]  # the scan multiplies whole matrices, which is `width` times the work

    def transitions(self) -> None:
        return None

    @torch.no_grad()
    def finish_training(self) -> None:
        """Fit the rotations and the prototypes, in turn, to the model's own table of next labels.

        It reads no label. If that table is a group's action, the fit ends at a representation of the group.
        """
        following = self._nearest().T  # [vocab, classes]
        prototypes = self.prototypes.double()  # [classes, width]
        for _ in range(_POLAR_FITS):
            arrivals = prototypes[following]  # [vocab, classes, width]
            rotations = _nearest_orthogonal(prototypes.T @ arrivals)  # Procrustes' solution
            prototypes = functional.normalize(prototypes + (arrivals @ rotations.mT).sum(0), dim=-1)
        self.rotations.copy_(rotations)
        self.prototypes.copy_(prototypes)

    def final_state(self, tokens: Tensor, state: Tensor | None = None) -> Tensor:
        """The state that `stream` ends in, without the logits on the way, and several tokens to a step."""
        return product(self._first_state(tokens) if state is None else state, self.rotations, tokens)

    @property
    def _projects(self) -> bool:
        return False


def product(state: Tensor, matrices: Tensor, tokens: Tensor) -> Tensor:
    """Each [B, width] state times the matrices of its [B, T] tokens, several tokens to a step."""
    vocab, width = matrices.shape[:2]
    # A table costs a product for each of its entries, so it gets no more of them than there are tokens.
    span = max(int(math.log(min(_LARGEST_TABLE, max(tokens.shape[1], 1)), max(vocab, 2))), 1)
    table = single = matrices.double()
    for _ in range(span - 1):
        table = (table[:, None] @ single).flatten(0, 1)  # [vocab^k, width, width]
    rows = table.to(state.dtype).flatten(0, 1)  # [vocab^span * width, width]
    whole = tokens.shape[1] // span * span
    places = vocab ** torch.arange(span, device=tokens.device).flip(0)
    codes = (tokens[:, :whole].reshape(len(tokens), whole // span, span) * places).sum(-1)  # [B, steps]
    within = torch.arange(width, device=tokens.device)
    for first_rows in (width * codes)[..., None].unbind(1):
        # The state times a matrix is a weighted sum of its rows, which this reads without copying them.
        state = functional.embedding_bag(first_rows + within, rows, mode="sum", per_sample_weights=state)
    for column in tokens[:, whole:].unbind(1):
        state = _rotated(state, matrices, column)
    return state


def _rotated(state: Tensor, matrices: Tensor, rows: Tensor) -> Tensor:
    """Each [B, width] state times the matrix that `rows` [B] names for it."""
    return torch.bmm(state[:, None], matrices.index_select(0, rows))[:, 0]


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
