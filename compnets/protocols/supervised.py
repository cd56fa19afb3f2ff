"""What the ablation and extrapolation protocols share: a user's model, loss, metric and training recipe."""

import math
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from compnets._support.errors import USER_FAULTS, CompnetsError, describe, require_count, require_number
from compnets._support.randomness import derive, seeded
from compnets.protocols.experiment import Cell
from compnets.protocols.sources import source_digests
from compnets.protocols.training import History, checksum, cosine, to_device, train

Batch = tuple[Any, Tensor]


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Classes are on the last axis. A label of -100 is skipped."""
    _require_labels(logits, labels)
    return nn.functional.cross_entropy(logits.float().reshape(-1, logits.shape[-1]), labels.reshape(-1))


def accuracy(logits: Tensor, labels: Tensor) -> float:
    _require_labels(logits, labels)
    return float((logits.argmax(-1) == labels)[labels != -100].double().mean())


def _require_labels(logits: Tensor, labels: Tensor) -> None:
    if not isinstance(logits, Tensor) or logits.shape[:-1] != labels.shape or labels.is_floating_point():
        got = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise CompnetsError(
            "the default loss and metric need [..., classes] logits and [...] integer "
            f"labels, but the output is {got} "
            f"and the targets are {list(labels.shape)} of {labels.dtype}. Give your own loss= and metric="
        )


@dataclass(frozen=True, kw_only=True)
class Supervised:
    model: Callable[[], nn.Module]
    loss: Callable[[Any, Any], Tensor] = cross_entropy
    metric: Callable[[Any, Any], Any] = accuracy
    higher_is_better: bool | None = None  # must be given with a metric of one's own
    steps: int = 500
    batch_size: int = 64
    lr: float = 3e-3
    optimizer: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer] | None = None
    clip: float | None = 1.0
    mixed_precision: bool = True
    test_size: int = 1024
    seeds: int = 5
    first_seed: int = 0

    def __post_init__(self) -> None:
        if isinstance(self.model, nn.Module) or not callable(self.model):
            raise CompnetsError("model must be a class or a factory: each seed needs its own initial weights")
        if self.higher_is_better is None and self.metric is not accuracy:
            raise CompnetsError(
                "with your own metric, say which way is better: higher_is_better=True or False"
            )
        require_count("steps", self.steps, 1, 10**9)
        require_count("batch_size", self.batch_size, 1, 10**7)
        require_count("test_size", self.test_size, 1, 10**7)
        require_number("lr", self.lr, 0)
        require_number("clip", self.clip or 0, 0, finite=False)

    @property
    def _sign(self) -> int:
        return -1 if self.higher_is_better is False else 1

    def _build(self, seed: int, factory: Callable[[], nn.Module] | None = None) -> nn.Module:
        with seeded(derive(seed, "weights")):
            model = (factory or self.model)()
        if not isinstance(model, nn.Module):
            raise CompnetsError(f"the factory returned {type(model).__name__}, not a torch.nn.Module")
        return model

    def _train(
        self,
        cell: Cell,
        model: nn.Module,
        batch: Callable[[int], Batch],
        steps: int,
        stop: Callable[[int], bool] | None = None,
    ) -> History:
        parameters = model.to(cell.device).parameters()
        optimizer = self.optimizer(parameters) if self.optimizer else torch.optim.AdamW(parameters, self.lr)

        def loss(model: nn.Module, batch: Batch) -> Tensor:
            return self.loss(model(batch[0]), batch[1])

        return train(
            cell,
            model,
            batch,
            loss,
            steps=steps,
            optimizer=optimizer,
            schedule=cosine(steps),
            clip=self.clip,
            mixed_precision=self.mixed_precision,
            stop=stop,
        )

    @torch.no_grad()
    def _predict(self, model: nn.Module, x: Any, device: torch.device) -> Any:
        """The eval-mode outputs for a whole set, on the CPU, so that a metric need not be a mean."""
        model.eval()
        with seeded(0):
            outputs = [
                model(to_device(rows(x, part), device))
                for part in torch.arange(size(x)).split(self.batch_size)
            ]
        return tree_map(
            lambda *parts: (
                torch.cat([part.cpu() for part in parts]) if isinstance(parts[0], Tensor) else parts[0]
            ),
            *outputs,
        )

    def _score(self, output: Any, y: Any) -> float:
        # argmax turns NaN logits into a label, and so into a respectable score.
        if any(isinstance(leaf, Tensor) and leaf.isnan().any() for leaf in tree_leaves(output)):
            return math.nan
        return float(self.metric(output, y))

    def _constant_score(self, output: Any, y: Any) -> float:
        """The score of the best guess that ignores the input: the label frequencies, or the mean target."""
        if isinstance(output, Tensor) and isinstance(y, Tensor):
            if output.shape == y.shape and y.is_floating_point():
                return self._score(y.mean(0, keepdim=True).expand_as(y).contiguous(), y)
            if output.shape[:-1] == y.shape and not y.is_floating_point():
                counts = torch.bincount(y[y >= 0].long(), minlength=output.shape[-1]) + 0.5
                return self._score((counts / counts.sum()).log().expand_as(output).contiguous(), y)
        return self._score(rows(output, torch.zeros(size(y), dtype=torch.long)), y)

    def _rehearse(self, model: nn.Module, batch: Batch) -> None:
        """Try each of the user's functions once, so that a mistake is one message and not a crash a cell."""
        with blaming("the model"):
            output = model.train()(batch[0])
        with blaming("the loss"):
            if self.loss(output, batch[1]).numel() != 1:
                raise CompnetsError("the loss must be a single number")
        with blaming("the metric"):
            self._score(self._predict(model, batch[0], torch.device("cpu")), batch[1])

    def _config(self, data: Any) -> dict[str, Any]:
        model = self._build(self.first_seed)
        plain = ("steps", "batch_size", "lr", "clip", "mixed_precision", "test_size")
        return {
            **{name: getattr(self, name) for name in plain},
            "higher_is_better": self._sign > 0,
            "loss": _title(self.loss),
            "metric": _title(self.metric),
            "optimizer": self.optimizer and fingerprint(self.optimizer(model.parameters())),
            "model": fingerprint(model),
            "initial_weights": checksum(list(model.state_dict().values())),
            "data": checksum(data),
            "source": source_digests({type(part) for part in model.modules()}),
        }


def _title(function: object) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def fingerprint(value: object) -> str:
    """The type, and a checksum of the settings that its `repr` lists."""
    return f"{type(value).__name__} {zlib.crc32(re.sub('0x[0-9a-f]+', '', repr(value)).encode()):08x}"


def size(data: Any) -> int:
    return len(next(leaf for leaf in tree_leaves(data) if isinstance(leaf, Tensor)))


def rows(data: Any, index: Tensor) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor[index], data)


def share_among(examples: Any, others: Any) -> float:
    def digests(data: Any) -> Iterator[int]:
        leaves = [
            t.detach().cpu().reshape(len(t), -1).contiguous().view(torch.uint8).numpy()
            for t in tree_leaves(data)
        ]
        return (hash(tuple(row.tobytes() for row in parts)) for parts in zip(*leaves, strict=True))

    known = set(digests(others))
    return sum(digest in known for digest in digests(examples)) / size(examples)


def as_batch(data: Any, what: str) -> Batch:
    leaves = tree_leaves(data) if isinstance(data, tuple | list) and len(data) == 2 else []
    if not leaves or not all(isinstance(leaf, Tensor) and leaf.ndim for leaf in leaves):
        raise CompnetsError(f"{what} must give a pair (inputs, targets) of tensors")
    if len(sizes := sorted({len(leaf) for leaf in leaves})) > 1 or not sizes[0]:
        raise CompnetsError(f"{what} must give as many targets as inputs, and at least one, not {sizes}")
    return data[0], data[1]


@contextmanager
def blaming(what: str) -> Iterator[None]:
    try:
        yield
    except CompnetsError:
        raise
    except USER_FAULTS as error:
        raise CompnetsError(f"{what} raised {describe(error)}") from error
