"""Planning and running the arms of an ablation."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any, Literal

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from compnets._support.components import Component, bypassed, find
from compnets._support.errors import CompnetsError, require_number
from compnets._support.randomness import derive, seeded
from compnets._support.tensors import typical
from compnets.protocols.ablation.design import CONTROL, FULL, Design, arm_name
from compnets.protocols.ablation.effects import require_margin, summarise
from compnets.protocols.ablation.stand_ins import with_stand_ins
from compnets.protocols.runner.batches import (
    Batch,
    Batches,
    as_batch,
    checksum,
    is_divisible,
    rows,
    share_among,
    size,
    split,
    tensors,
    to_device,
)
from compnets.protocols.runner.experiment import REHEARSAL_DEVICE, Cell, Experiment
from compnets.protocols.training.supervised import Supervised, blaming

Data = Batch | Callable[[int], Batch]

_MOST_FACTORS = 6
_LOSS_CHECKS = 100  # how often a matched-loss arm is measured, over its longest possible run


@dataclass(frozen=True, kw_only=True)
class Ablation(Supervised):
    """Tests the claim that each component improves the metric by at least `margin`.

    `train` and `test` are `(inputs, targets)` tensors, or functions from a count to fresh ones.
    docs/falsifiers.md explains the arms, the designs and the budgets.

    >>> def signs(count):
    ...     x = torch.randn(count, 2)
    ...     return x, (x.prod(1) > 0).long()
    >>> study = Ablation(
    ...     model=lambda: nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 2)),
    ...     components={"relu": Component("1", "identity")},
    ...     train=signs,
    ...     margin=0.05,
    ... )
    >>> study.seeds, study.steps  # `falsify(study, folder)` trains each arm on each seed
    (5, 500)
    """

    components: Mapping[str, Component]
    train: Data
    margin: float
    test: Data | None = None
    factorial: bool = False
    alone: bool = False
    control: bool | Callable[[], nn.Module] = False
    match: Literal["steps", "compute", "loss"] = "steps"
    target_loss: float | None = None
    trivial_score: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        named = isinstance(self.components, Mapping) and self.components
        if not named or not all(
            isinstance(n, str) and isinstance(c, Component) for n, c in self.components.items()
        ):
            raise CompnetsError(
                'components must map names to parts, as in {"mix": Component("blocks.*.mix", "zero")}'
            )
        require_margin(self.margin)
        if self.factorial and len(self.components) > _MOST_FACTORS:
            raise CompnetsError(f"a factorial design takes at most {_MOST_FACTORS} components")
        if self.test is None and not callable(self.train):
            raise CompnetsError("give test= too: a score on the training set would credit memorising")
        if self.match not in ("steps", "compute", "loss"):
            raise CompnetsError(f'match must be "steps", "compute" or "loss", not {self.match!r}')
        if (self.match == "loss") != (self.target_loss is not None):
            raise CompnetsError('match="loss" and target_loss= go together')
        require_number("target_loss", self.target_loss or 0)
        require_number("trivial_score", self.trivial_score or 0)
        if self.fit and self.match != "steps":
            raise CompnetsError('with fit=, which sets its own length, only match="steps" can be kept')

    def _experiment(self) -> Experiment:
        names = tuple(self.components)
        sizes = (
            range(len(names) + 1) if self.factorial else sorted({0, 1, len(names) - self.alone, len(names)})
        )
        removals = {arm_name(removed, names): removed for n in sizes for removed in combinations(names, n)}
        batches = self._batches(self.first_seed)
        with blaming("the data"), batches.seeded_by_caller():
            batch, test = batches(0), self._test_set(self.first_seed)
        study, model = self._rehearsed(batch)
        placed = to_device(batch, REHEARSAL_DEVICE.get())
        study._rehearse_bypasses(model, placed)
        if self.control:
            removals[CONTROL] = ()
        costs = {arm: study._cost(arm, removed, placed) for arm, removed in removals.items()}
        steps = {arm: self._steps(costs[FULL]["flops"], cost["flops"]) for arm, cost in costs.items()}
        design = Design(
            names,
            self.margin,
            self._sign,
            self.factorial,
            self.match,
            self.target_loss,
            costs,
            alone=self.alone,
            own_loop=self.fit is not None,
            own_control=callable(self.control),
            test_overlap=self._overlap(test),
        )
        config = self._config([batch, test, None if callable(self.train) else self.train]) | {
            "components": {
                n: [c.path, c.bypass if isinstance(c.bypass, str) else "function"]
                for n, c in self.components.items()
            },
            "margin": self.margin,
            "match": self.match,
            "target_loss": self.target_loss,
            "parameters": {arm: cost["parameters"] for arm, cost in costs.items()},
        }
        arms = {arm: partial(study._run_arm, removed, steps[arm]) for arm, removed in removals.items()}
        return Experiment(
            "ablation",
            arms,
            partial(summarise, design),
            seeds=self.seeds,
            first_seed=self.first_seed,
            config=config,
        )

    def _run_arm(self, removed: tuple[str, ...], steps: int, cell: Cell) -> dict[str, Any]:
        batches, (x, y) = self._batches(cell.seed), self._test_set(cell.seed)
        model, initial = self._arm_model(cell.arm, cell.seed, split(x, self.batch_size)[0], cell.device)
        with seeded(derive(cell.seed, "probe")):
            probe = self._training_sample(min(self.test_size, 512))

        def training_loss() -> float:
            return float(self._loss(self._predict(model, probe[0], cell.device), probe[1]))

        def reached_target(done: int) -> bool:
            due = done % math.ceil(steps / _LOSS_CHECKS) == 0
            return due and self.target_loss is not None and training_loss() <= self.target_loss

        with self._without(model, removed):
            history = self._train(cell, model, batches, steps, reached_target)
            output = self._predict(model, x, cell.device)
            result = {
                "score": self._score(output, y),
                "constant": self._constant_score(output, y)
                if self.trivial_score is None
                else self.trivial_score,
                "training_loss": training_loss(),
            }
        cell.save_weights(model)
        bypasses = {}
        for name in self.components if cell.arm == FULL else ():
            with self._without(model, (name,)):
                changed = self._predict(model, x, cell.device)
            bypasses[name] = {"score": self._score(changed, y), "changed": _differs(output, changed)}
        return (
            result
            | history
            | {"initial_weights": initial, "test_data": checksum((x, y)), "bypasses": bypasses}
        )

    def _arm_model(self, arm: str, seed: int, x: Any, device: torch.device) -> tuple[nn.Module, int]:
        """The model of an arm, and a checksum of the initial weights that all arms should share."""
        model = self._build(seed, self.control if arm == CONTROL and callable(self.control) else None)
        initial = checksum(list(model.state_dict().values()))
        if arm == CONTROL and not callable(self.control):
            run = partial(self._forward, model.to(device), to_device(x, device))
            # A user's loop or call may need the model's own class. A Sequential would run whatever it holds.
            wrap = isinstance(model, nn.Sequential) or not (self.fit or self.call)
            with seeded(derive(seed, "control")):
                model = with_stand_ins(model, self.components.values(), run, wrap=wrap)
        return model.to(device), initial

    def _without(self, model: nn.Module, removed: tuple[str, ...]) -> AbstractContextManager[None]:
        return bypassed(model, [self.components[name] for name in removed])

    def _batches(self, seed: int) -> Batches:
        if callable(self.train):
            return Batches(lambda step: self._training_sample(self.batch_size), self.batch_size, seed)
        if not is_divisible(as_batch(self.train, "train")):
            raise CompnetsError("train's tensors differ in length, so it has no batches; give a function")
        return Batches(self.train, self.batch_size, seed)

    def _training_sample(self, count: int) -> Batch:
        if callable(self.train):
            return as_batch(self.train(count), "train")
        data = as_batch(self.train, "train")
        return as_batch(rows(data, torch.randperm(size(data))[:count]), "train")

    def _test_set(self, seed: int) -> Batch:
        source = self.train if self.test is None else self.test
        with seeded(derive(seed, "test")):
            return as_batch(source(self.test_size) if callable(source) else source, "test")

    def _overlap(self, test: Batch) -> float | None:
        """The share of test inputs that are among the fixed training inputs."""
        if callable(self.train):
            return None
        return share_among(test[0], as_batch(self.train, "train")[0])

    def _rehearse_bypasses(self, model: nn.Module, batch: Batch) -> None:
        called: list[nn.Module] = []
        for name, component in self.components.items():
            called.clear()
            with ExitStack() as hooks:
                for part in find(model, component):
                    hooks.enter_context(part.register_forward_pre_hook(lambda part, _: called.append(part)))
                self._forward(model.train(), batch[0])
            if not called:
                raise CompnetsError(
                    f"the forward never calls {component.path}, so bypassing {name} would change nothing. "
                    f"For the items of a ModuleList, write {component.path}.*"
                )
            with blaming(f"with {name} bypassed, the model"), self._without(model, (name,)):
                self._loss(self._forward(model, batch[0]), batch[1])

    def _cost(self, arm: str, removed: tuple[str, ...], batch: Batch) -> dict[str, int]:
        """The parameters that training reaches, and the floating-point operations of one step."""
        with blaming(f"the {arm} arm"), warnings.catch_warnings(action="ignore"):
            model, _ = self._arm_model(arm, self.first_seed, batch[0], REHEARSAL_DEVICE.get())
            # The counter sees matrix products only, so fused attention and recurrent kernels are turned off.
            with (
                self._without(model, removed),
                sdpa_kernel(SDPBackend.MATH),
                _without_fused_recurrence(),
                FlopCounterMode(display=False) as counter,
            ):
                loss = self._loss(self._forward(model.train(), batch[0]), batch[1])
                if loss.requires_grad:
                    loss.backward()
        return {
            "parameters": sum(p.numel() for p in model.parameters() if p.grad is not None),
            "flops": counter.get_total_flops(),
        }

    def _steps(self, full_flops: int, flops: int) -> int:
        if self.match != "compute":
            return self.steps
        if not flops or not full_flops:
            raise CompnetsError("compute cannot be matched: an arm does no matrix products to count")
        return max(1, round(self.steps * full_flops / flops))


@contextmanager
def _without_fused_recurrence() -> Iterator[None]:
    # Not with `flags()`, which reads the TF32 switches, and raises if a user has set the newer ones.
    backends: list[Any] = [torch.backends.mkldnn, torch.backends.cudnn]
    before = [backend.enabled for backend in backends]
    try:
        for backend in backends:
            backend.enabled = False
        yield
    finally:
        for backend, enabled in zip(backends, before, strict=True):
            backend.enabled = enabled


def _differs(before: Any, after: Any) -> bool:
    """By more than rounding, since a bypass also moves a model off its fused kernels."""
    pairs = zip(tensors(before), tensors(after), strict=False)
    return any(
        a.shape != b.shape or not torch.allclose(a, b, rtol=1e-5, atol=1e-5 * typical(a)) for a, b in pairs
    )
