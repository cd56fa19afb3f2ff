"""What the protocols that train on labels share: a user's model, loss, metric and training recipe."""

import math
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from compnets._support.errors import USER_FAULTS, CompnetsError, describe, require_count, require_number
from compnets._support.randomness import derive, seeded
from compnets.protocols.runner.batches import (
    Batch,
    Batches,
    checksum,
    joined,
    rows,
    size,
    split,
    tensors,
    to_device,
)
from compnets.protocols.runner.experiment import CPU, REHEARSAL_DEVICE, Cell
from compnets.protocols.runner.folder import STARTED
from compnets.protocols.runner.observer import Observer
from compnets.protocols.runner.sources import source_digests
from compnets.protocols.training.loop import History, cosine, train
from compnets.protocols.training.precision import has_bfloat16, widened
from compnets.subjects.modules import takes

NO_LABEL = -100


def logits_in(returned: Any) -> Any:
    """The logits in what a model returned: itself, its `logits`, or the first of a tuple that is no loss."""
    if isinstance(returned, Mapping) and "logits" in returned:
        return returned["logits"]
    if hasattr(returned, "logits"):
        return returned.logits
    if isinstance(returned, tuple | list):
        return next((each for each in returned if isinstance(each, Tensor) and each.ndim), returned)
    return returned


def cross_entropy(output: Any, labels: Tensor) -> Tensor:
    """Classes are on the last axis. A label of -100 is skipped."""
    _require_labels(logits := logits_in(output), labels)
    return nn.functional.cross_entropy(logits.float().reshape(-1, logits.shape[-1]), labels.reshape(-1))


def accuracy(output: Any, labels: Tensor) -> float:
    _require_labels(logits := logits_in(output), labels)
    return float((logits.argmax(-1) == labels)[labels != NO_LABEL].double().mean())


def _require_labels(logits: Tensor, labels: Tensor) -> None:
    if not isinstance(labels, Tensor):
        raise CompnetsError("the targets are not one tensor of labels. Give your own loss= and metric=")
    if not isinstance(logits, Tensor) or logits.shape[:-1] != labels.shape or labels.is_floating_point():
        got = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise CompnetsError(
            "the default loss and metric need [..., classes] logits and [...] integer "
            f"labels, but the output is {got} "
            f"and the targets are {list(labels.shape)} of {labels.dtype}. "
            "Give output= to pick the logits, or your own loss= and metric="
        )


@dataclass(frozen=True, kw_only=True)
class Supervised:
    model: Callable[[], nn.Module]
    call: Callable[[Any, Any], Any] | None = None  # from the model and a batch's inputs to what it returns
    output: Callable[[Any], Any] | None = None  # from that to what the loss and the metric take
    fit: Callable[[Cell, Any, Batches], Any] | None = None  # a training loop in the place of ours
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
        for name in ("call", "output", "fit"):
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise CompnetsError(f"{name} must be a function, not {type(getattr(self, name)).__name__}")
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

    def _forward(self, model: nn.Module, x: Any) -> Any:
        returned = self.call(model, x) if self.call else model(x)
        if self.output:
            return self.output(returned)
        return logits_in(returned) if (self.loss, self.metric) == (cross_entropy, accuracy) else returned

    def _loss(self, output: Any, y: Any) -> Any:
        device = _device_of(output)
        return _on(self.loss, device)(output, to_device(y, device))

    def _train(
        self,
        cell: Cell,
        model: nn.Module,
        batches: Batches,
        steps: int,
        stop: Callable[[int], bool] | None = None,
        flag: Callable[[Any, Any], bool | None] | None = None,
    ) -> dict[str, Any]:
        """Train in our loop or the user's, and return the history as part of a cell's result."""
        cell = replace(cell, _batches=batches)
        if self.fit:
            return _watched(self.fit, cell, model.to(cell.device), batches, flag)
        parameters = model.to(cell.device).parameters()
        optimizer = self.optimizer(parameters) if self.optimizer else torch.optim.AdamW(parameters, self.lr)
        mixed = self.mixed_precision and has_bfloat16(cell.device)

        def loss(model: nn.Module, batch: Batch) -> Any:
            output = self._forward(model, batch[0])
            if not mixed:
                return self._loss(output, batch[1])
            with torch.autocast(cell.device.type, enabled=False):  # a loss is cheap, and needs the digits
                return self._loss(widened(output), batch[1])

        history = train(
            cell,
            model,
            batches,
            loss,
            steps=steps,
            optimizer=optimizer,
            schedule=cosine(steps),
            clip=self.clip,
            mixed_precision=mixed,
            stop=stop,
        )
        return asdict(history)

    @torch.no_grad()
    def _predict(self, model: nn.Module, x: Any, device: torch.device) -> Any:
        """The eval-mode outputs for a whole set, so that a metric need not be a mean."""
        model.eval()
        with seeded(0):
            outputs = [self._forward(model, to_device(part, device)) for part in split(x, self.batch_size)]
        return joined(outputs)

    def _score(self, output: Any, y: Any) -> float:
        # argmax turns NaN logits into a label, and so into a respectable score.
        if any(tensor.isnan().any() for tensor in tensors(output)):
            return math.nan
        if (device := _device_of(output)) != CPU:
            # A metric with class weights on the card needs its tensors there. One from scikit-learn cannot.
            with suppress(TypeError, ValueError, RuntimeError):
                return float(_on(self.metric, device)(output, to_device(y, device)))
        return float(_on(self.metric, CPU)(to_device(output, CPU), to_device(y, CPU)))

    def _constant_score(self, output: Any, y: Any) -> float:
        """The score of the best guess that ignores the input: the label frequencies, or the mean target."""
        output = logits_in(output) if self.metric is accuracy else output
        if isinstance(output, Tensor) and isinstance(y, Tensor):
            guess = None
            if output.shape == y.shape and y.is_floating_point():
                guess = y.mean(0, keepdim=True)
            elif output.shape[:-1] == y.shape and not y.is_floating_point():
                counts = torch.bincount(y[y >= 0].long(), minlength=output.shape[-1]) + 0.5
                guess = (counts / counts.sum()).log()
            if guess is not None:
                return self._score(guess.to(output.device).expand_as(output).contiguous(), y)
        return self._score(rows(output, torch.zeros(size(y), dtype=torch.long)), y)

    def _rehearsed(self, batch: Batch) -> tuple[Self, nn.Module]:
        """Try each of the user's functions once, so that a mistake is one message and not a crash a cell.

        It returns the study with its way of calling the model settled, and the model that was tried.
        """
        device = REHEARSAL_DEVICE.get()
        with blaming("building the model"):
            model = self._build(self.first_seed).to(device).train()
        x, study = to_device(batch[0], device), self
        if self.call is None and isinstance(x, Mapping | tuple | list) and _binds(model, x):
            try:  # a model may take the whole as its one argument
                model(x)
            except USER_FAULTS:
                study = replace(self, call=_spread)
        with blaming("the model"):
            output = study._forward(model, x)
        with blaming("the loss"):
            if study._loss(output, batch[1]).numel() != 1:
                raise CompnetsError("the loss must be a single number")
        with blaming("the metric"):
            study._score(study._predict(model, batch[0], device), batch[1])
        return study, model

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
        } | {name: fingerprint(own) for name in ("output", "fit") if (own := getattr(self, name))}


def _title(function: object) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def fingerprint(value: object) -> str:
    """The type, and a checksum of the settings that its `repr` lists."""
    return f"{type(value).__name__} {zlib.crc32(re.sub('0x[0-9a-f]+', '', repr(value)).encode()):08x}"


def _watched(fit: Any, cell: Cell, model: nn.Module, batches: Batches, flag: Any) -> dict[str, Any]:
    """Run a user's loop. Its history, if it returns one, gives the curves; the counts are our own."""
    restarted = False
    if cell.folder:
        restarted = (cell.folder / STARTED).exists()
        (cell.folder / STARTED).touch()
    observer = Observer(model, flag)
    with observer.watching():
        returned = fit(replace(cell, _observer=observer), model, batches)
    observed = observer.report(restarted=restarted)
    model.to(cell.device)  # Lightning leaves it on the CPU
    history = returned if isinstance(returned, History) else History(checksum=observed["checksum"])
    return asdict(history) | {"steps": observed["steps"], "observed": observed}


def _spread(model: Callable[..., Any], x: Any) -> Any:
    """A dictionary as keyword arguments, and a tuple as positional ones."""
    return model(**x) if isinstance(x, Mapping) else model(*x)


def _binds(model: nn.Module, x: Any) -> bool:
    return bool(_spread(partial(takes, model.forward), x))


def _device_of(output: Any) -> torch.device:
    return next((tensor.device for tensor in tensors(output)), CPU)


def _on(function: Any, device: torch.device) -> Any:
    """A loss that is a module may hold tensors, such as class weights."""
    return function.to(device) if isinstance(function, nn.Module) else function


@contextmanager
def blaming(what: str) -> Iterator[None]:
    try:
        yield
    except CompnetsError:
        raise
    except USER_FAULTS as error:
        raise CompnetsError(f"{what} raised {describe(error)}") from error
