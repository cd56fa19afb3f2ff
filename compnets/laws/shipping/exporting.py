"""Transforms that capture a model's graph on one input: export, trace and ONNX."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from compnets._support.errors import CompnetsError
from compnets.engine.law import (
    Inapplicable,
    Profile,
    Tensors,
)
from compnets.engine.sandbox.dispatch import Interceptor, results_of

# Capture takes a size of 1 for a constant, and two equal sizes for one. These are for axes that are so small.
DISTINCT_SIZES = (3, 5, 7, 11, 13)
_LEFT_OUT = "the exported program refuses inputs that give a dynamic axis the size 1, so those were left out"


@dataclass(frozen=True)
class OnLeaves:
    """A captured graph. It takes the inputs' tensors in a row, and the subject's adapters are part of it."""

    graph: Callable[..., Sequence[Tensor]]
    inputs: list[str]
    outputs: list[str]

    def __call__(self, values: Tensors) -> Tensors:
        return dict(zip(self.outputs, self.graph(*(values[name] for name in self.inputs)), strict=True))


class _Flat(nn.Module):
    def __init__(self, model: nn.Module, profile: Profile) -> None:
        super().__init__()
        self.model, self._caller, self.training = model, profile.sandbox.caller, model.training
        values = profile.sandbox.prepare(usual_input(profile))
        self.example, self.inputs, self.outputs = tuple(values.values()), list(values), list(profile.outputs)
        resizable = {axis for axis, sizes in profile.sizes.items() if len(sizes) > 1}
        self.dynamic = [
            [dim for dim, axis in enumerate(profile.signature.axes[name].names) if axis in resizable]
            for name in values
        ]

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        returned = self._caller.returned(self.model, dict(zip(self.inputs, tensors, strict=True)))
        outputs = self._caller.outputs(returned)
        return tuple(outputs[name] for name in self.outputs)

    def program(self) -> torch.export.ExportedProgram:
        shapes = tuple(dict.fromkeys(dims, torch.export.Dim.DYNAMIC) for dims in self.dynamic)
        with ExitStack() as loops:
            # By default export unrolls these layers, which fixes the length.
            if any(isinstance(part, nn.LSTM | nn.GRU) for part in self.modules()):
                patches = import_module("torch.export._patches")
                loops.enter_context(patches.register_lstm_while_loop_decomposition())
                loops.enter_context(patches.register_gru_while_loop_decomposition())
            return torch.export.export(self, self.example, dynamic_shapes=(shapes,), strict=False)

    def on_leaves(self, graph: Callable[..., Sequence[Tensor]]) -> OnLeaves:
        return OnLeaves(graph, self.inputs, self.outputs)


def usual_input(profile: Profile) -> Tensors:
    """Of the example's sizes, but with no axis of size 1 that could be longer."""
    if profile.signature.given:
        return profile.signature.example
    sizes = dict(profile.signature.example_sizes)
    spare = (size for size in DISTINCT_SIZES if size not in sizes.values())
    for axis, size in sizes.items():
        wanted = next(spare, DISTINCT_SIZES[-1]) if size == 1 else size
        is_counted = axis in profile.signature.edge_axes or axis == profile.batch_axis
        sizes[axis] = (
            wanted if is_counted and len(profile.sizes[axis]) > 1 else profile.resizer.nearest(axis, wanted)
        )
    return profile.resizer.sample(sizes)


def exported(model: nn.Module, profile: Profile) -> OnLeaves:
    flat = _Flat(model, profile)
    module = flat.program().module()

    def graph(*tensors: Tensor) -> Any:
        try:
            return module(*tensors)
        except (AssertionError, RuntimeError) as error:
            if _sizes_of_one(flat, tensors) > _sizes_of_one(flat, flat.example):
                if _LEFT_OUT not in profile.notes:
                    profile.notes.append(_LEFT_OUT)
                raise Inapplicable(_LEFT_OUT) from error
            raise

    return flat.on_leaves(graph)


class _Ones(Interceptor):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.count += sum(tensor.shape.count(1) for tensor in results_of(result))
        return result


def _sizes_of_one(model: nn.Module, tensors: Sequence[Tensor]) -> int:
    """How many dimensions of the tensors in a forward have size 1."""
    ones = _Ones()
    with ones:
        model(*(tensor.clone() for tensor in tensors))
    return ones.count


def traced(model: nn.Module, profile: Profile) -> OnLeaves:
    flat = _Flat(model, profile)
    graph = torch.jit.trace(flat, flat.example, check_trace=False)
    return flat.on_leaves(graph)


def in_onnx(model: nn.Module, profile: Profile) -> OnLeaves:
    if not all(map(find_spec, ("onnxruntime", "onnxscript"))):
        raise CompnetsError("it needs onnxruntime and onnxscript, which the extra compnets[onnx] installs")
    import onnxruntime

    flat = _Flat(model, profile)
    program = torch.onnx.export(flat.program(), (), dynamo=True, verbose=False)
    assert program
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # it writes past Python's streams; its errors are raised as well
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
    names = [each.name for each in program.model.graph.inputs]

    def graph(*tensors: Tensor) -> list[Tensor]:
        feed = {name: tensor.numpy(force=True) for name, tensor in zip(names, tensors, strict=True)}
        return [torch.as_tensor(output) for output in session.run(None, feed)]

    return flat.on_leaves(graph)
