"""What is computed on one case. The single model and each rank go through the same code for it.

The law's own loss is a fixed linear function of the outputs. A rank takes its part of that sum, times the
number of ranks among which the input was dealt out. So the mean of the ranks' gradients is the single
model's, whatever the sizes of the shards.
"""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from compnets._support.errors import CompnetsError
from compnets._support.randomness import seed_everything
from compnets.engine.counterexample.recorder import Point, Recorder
from compnets.engine.judge.gradient import differentiating
from compnets.engine.law import Mode, Tensors
from compnets.engine.sandbox.calling import Caller
from compnets.engine.sandbox.rewriter import Rewriter
from compnets.engine.sandbox.snapshot import Snapshot
from compnets.engine.sandbox.weights import Weights
from compnets.laws.shipping.parallel.holdings import Holdings, gathered, holdings, local, row_of
from compnets.laws.shipping.parallel.plan import Parallel, Share
from compnets.laws.shipping.parallel.windows import window_of

QUANTILE = 0.7  # at which draws are frozen; at the median, normal noise would be zero

Task = Literal["holdings", "forward", "inner", "step"]


@dataclass(frozen=True)
class Order:
    task: Task
    weights: Weights
    mode: Mode
    seed: int = 0
    values: Tensors = field(default_factory=dict)  # the rank's part of the input
    freezes: bool = False  # no seed gives a shard the masks that the whole gets, so there is no dropout
    shares: Mapping[str, Mapping[int, Share]] = field(default_factory=dict)  # of each output, by dimension
    directions: Tensors = field(default_factory=dict)  # the law's own loss is the outputs times these
    rate: float = 0.0  # of the law's own step: the factor by which the single model's gradient was clipped


@dataclass
class Stepped:
    """The rows hold all that a rank has of the parameters, end to end."""

    gradients: Tensor
    is_seen: Tensor  # false where an optimiser of the user's own may yet have reduced the gradient
    weights: Tensor
    outputs: Tensors  # of a forward after the step
    first: Tensors = field(default_factory=dict)  # and of the forward in it, if the step is the law's own


@dataclass
class Runner:
    """A model, single or parallel, and the ways in which the law runs it."""

    model: Any
    named: Tensors
    caller: Caller

    @property
    def parameters(self) -> list[Tensor]:
        return list(self.named.values())

    def forward(self, values: Tensors) -> Tensors:
        """On the model's device, with the gradients that they have."""
        returned = self.caller.returned(self.model, {name: x.clone() for name, x in values.items()})
        outputs = self.caller.outputs(returned)
        return {name: y.full_tensor() if isinstance(y, DTensor) else y for name, y in outputs.items()}

    def outputs(self, values: Tensors) -> Tensors:
        return {name: gathered(y) for name, y in self.forward(values).items()}

    def own_step(
        self, values: Tensors, directions: Callable[[Tensors], Tensors], rate: Callable[[Tensor], float]
    ) -> Stepped:
        with differentiating():
            outputs = self.forward(values)
            weighed, loss = directions(outputs), torch.zeros(())
            # An output that is left out counts zero times, since DDP waits for every parameter's gradient.
            for name, y in outputs.items():
                direction = weighed.get(name, torch.zeros(())).to(y.device)
                if y.requires_grad:
                    loss = loss + (y.where(direction != 0, 0) * direction.to(y.dtype)).sum()
            if loss.requires_grad:
                loss.backward()
        gradients = row_of(self._gradient(each) for each in self.parameters)
        if self.parameters:
            torch.optim.SGD(self.parameters, lr=rate(gradients), foreach=False).step()
        stepped = self._stepped(values, gradients, torch.ones_like(gradients, dtype=torch.bool))
        return replace(stepped, first={name: gathered(y) for name, y in outputs.items()})

    def users_step(self, values: Tensors, step: Callable[[Any, Any], object]) -> Stepped:
        """The gradients are those that one of torch's optimisers is given, or else those that are left."""
        given: dict[int, Tensor] = {}
        optimisers = []

        def before(optimiser: torch.optim.Optimizer, *_: object) -> None:
            optimisers.append(optimiser)
            if type(optimiser).step.__module__.startswith("torch.optim."):
                held = (each for group in optimiser.param_groups for each in group["params"])
                given.update({id(each): self._gradient(each).detach().clone() for each in held})

        with differentiating(), register_optimizer_step_pre_hook(before):
            step(self.model, self.caller.form.example({name: x.clone() for name, x in values.items()}))
        rows = [gathered(given.get(id(each), self._gradient(each))).flatten() for each in self.parameters]
        flags = [id(each) in given or not optimisers for each in self.parameters]
        is_seen = row_of(torch.full_like(row, flag) for row, flag in zip(rows, flags, strict=True))
        return self._stepped(values, row_of(rows), is_seen.bool())

    def _stepped(self, values: Tensors, gradients: Tensor, is_seen: Tensor) -> Stepped:
        weights = row_of(self.parameters)
        with torch.no_grad():
            return Stepped(gradients, is_seen, weights, self.outputs(values))

    def _gradient(self, parameter: Tensor) -> Tensor:
        """Laid out as the parameter is. One that is still a sum over ranks is reduced, as in an update."""
        gradient = parameter.grad
        if gradient is None:
            return torch.zeros_like(local(parameter))
        if isinstance(gradient, DTensor) and isinstance(parameter, DTensor):
            return local(gradient.redistribute(placements=parameter.placements))
        return gradient


def without_dropout() -> Rewriter:
    return Rewriter(None, QUANTILE, no_dropout=True)


@dataclass
class Job:
    """All that a rank needs to know. It is on the CPU."""

    parallel: Parallel
    model: nn.Module
    caller: Caller
    movable: Tensors  # the initial weights, with the sizes of their perturbations
    units: Mapping[str, float]
    trainable: Sequence[str]
    batch_axis: str | None

    def __call__(self, device: torch.device) -> Callable[[Order], Any]:
        return _Rank(self, device)


class _Rank:
    def __init__(self, job: Job, device: torch.device) -> None:
        self._job, self._device, parallel = job, device, job.parallel
        sizes = tuple(parallel.mesh.values())
        self._mesh = init_device_mesh(device.type, sizes, mesh_dim_names=tuple(parallel.mesh))
        self._places = list(zip(parallel._coordinates(torch.distributed.get_rank()), sizes, strict=True))
        self._steps_state = Snapshot(parallel.step, ())  # such as an optimiser that it keeps in a global

    def __call__(self, order: Order) -> Holdings | Tensors | Stepped | dict[Point, list[Tensor]]:
        job = self._job
        weights = dict(order.weights.values(job.movable, job.units))
        if order.task == "holdings":
            trainable = {name: weights[name] for name in job.trainable}
            return holdings(trainable, lambda own: self._planned(order, weights | own)[1].named)
        given, runner = self._planned(order, weights)
        stays = job.caller.stay_on_cpu
        values = {name: x if name in stays else x.to(self._device) for name, x in order.values.items()}
        with (
            without_dropout() if order.freezes else nullcontext(),
            torch.set_grad_enabled(order.mode == "train"),
        ):
            if order.task == "forward":
                return runner.outputs(values)
            if order.task == "inner":
                recorder = Recorder(dict(given.named_modules()))
                recorder.run(runner.forward, values)
                return {point: [*map(gathered, seen)] for point, seen in recorder.tapes[0].seen.items()}
            if job.parallel.step:
                self._steps_state.restore()
                return runner.users_step(values, job.parallel.step)
            with self._summed_dims(given) as summed:
                return runner.own_step(
                    values, lambda outputs: self._directions(order, outputs, summed), lambda _: order.rate
                )

    def _planned(self, order: Order, weights: Tensors) -> tuple[nn.Module, Runner]:
        """A new model for each case, so that no case depends on those before it."""
        given = copy.deepcopy(self._job.model)
        tensors = dict(given.named_parameters()) | dict(given.named_buffers())
        with torch.no_grad():
            for name, value in weights.items():
                tensors[name].copy_(value)
        given.to(self._device).train(order.mode == "train")
        seed_everything(order.seed)
        with torch.enable_grad():
            model = self._job.parallel.plan(given, self._mesh)
        if not callable(model):
            raise CompnetsError(f"the plan must return the parallel model, not {type(model).__name__}")
        holder = model if isinstance(model, nn.Module) else given
        if order.mode == "eval":
            holder.eval()
        return given, Runner(model, dict(holder.named_parameters()), self._job.caller)

    def _directions(self, order: Order, outputs: Tensors, summed: set[int]) -> Tensors:
        found = {}
        for name, whole in order.directions.items():
            window = window_of(outputs[name].shape, whole.shape, order.shares[name], self._places)
            if window is None:
                raise CompnetsError(f"{name} has the shape {list(outputs[name].shape)}, which fits no shard")
            scale = math.prod(self._places[dim][1] for dim in window.mesh_dims if dim not in summed)
            found[name] = scale * whole[window.slices]
        return found

    @contextmanager
    def _summed_dims(self, given: nn.Module) -> Iterator[set[int]]:
        """Those of the mesh along which a sequence was dealt out to layers that compute with DTensors.

        That is torch's sequence parallelism, under which the shards make up one tensor, and their gradients
        are summed. FSDP's DTensors are no longer such by the time that a layer runs.
        """
        parallel, summed = self._job.parallel, set[int]()
        sequences = [d for d, axis in enumerate(parallel.split) if axis not in (None, self._job.batch_axis)]
        groups = {
            dim: self._mesh[name].mesh.tolist() for dim, name in enumerate(parallel.mesh) if dim in sequences
        }

        def look(part: nn.Module, _: object) -> None:
            for each in part.parameters(recurse=False):
                if isinstance(each, DTensor):
                    summed.update(
                        dim for dim, ranks in groups.items() if each.device_mesh.mesh.tolist() == ranks
                    )

        with ExitStack() as hooks:
            for part in given.modules() if sequences else ():
                hooks.enter_context(part.register_forward_pre_hook(look))
            yield summed


def portable(caller: Caller) -> Caller:
    """Without what a rank has no use for, and what may not be picklable: the subject's globals and laws."""
    light, subject = copy.copy(caller), copy.copy(caller._subject)
    vars(subject).update(model=None, example=None, laws=(), _namespace={}, _rebuild=None)
    vars(light).update(_subject=subject, function=None, examples=[])  # the function holds the whole model
    return light
