"""Transforms that capture a model's graph on one input: export, trace and ONNX."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from compnets._support.errors import CompnetsError
from compnets.engine.law import (
    Inapplicable,
    Profile,
    Tensors,
)
from compnets.engine.sandbox.dispatch import Interceptor, results_of

# Capture takes a size of 1 for a constant, and two equal sizes for one. These are for axes that are so small.
DISTINCT_SIZES = (3, 5, 7, 11, 13)
MOST_LENGTHS = 3  # that are exported one by one, at each set of weights
_SIZES_OF_ONE = "inputs that give a dynamic axis the size 1, which the exported program refuses"
_UNROLLED = (
    "one program for all lengths: this release of torch unrolls recurrent layers, so a few lengths were "
    "exported one by one"
)

Graph = Callable[..., Sequence[Tensor]]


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
        self.model, self._profile, self.training = model, profile, model.training
        values = profile.sandbox.prepare(usual_input(profile))
        self.example, self.inputs, self.outputs = tuple(values.values()), list(values), list(profile.outputs)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        caller = self._profile.sandbox.caller
        outputs = caller.outputs(caller.returned(self.model, dict(zip(self.inputs, tensors, strict=True))))
        return tuple(outputs[name] for name in self.outputs)

    def on_leaves(self, graph: Graph) -> OnLeaves:
        return OnLeaves(graph, self.inputs, self.outputs)

    def captured(self, runner: Callable[[torch.export.ExportedProgram], Graph]) -> Graph:
        """With every resizable axis dynamic, if this release of torch can do that."""
        profile = self._profile
        resizable = {axis for axis, sizes in profile.sizes.items() if len(sizes) > 1}
        is_recurrent = any(isinstance(part, nn.LSTM | nn.GRU) for part in self.modules())
        loops = _recurrent_loops() if is_recurrent else []
        if loops or not is_recurrent:
            with ExitStack() as patched:  # ONNX exports the program once more
                for loop in loops:
                    patched.enter_context(loop)
                return runner(self._program(self.example, resizable))
        profile.leave_out(_UNROLLED)
        graphs: dict[object, Graph] = {}

        def graph(*tensors: Tensor) -> Sequence[Tensor]:
            sizes = profile.signature.sizes(dict(zip(self.inputs, tensors, strict=True)))
            dynamic = {axis for axis in resizable if axis == profile.batch_axis and sizes[axis] > 1}
            fixed = tuple(None if axis in dynamic else size for axis, size in sizes.items())
            if fixed not in graphs:
                if len(graphs) == MOST_LENGTHS:
                    raise Inapplicable(_UNROLLED)
                with _disable_current_modes():  # the judge may be watching this call
                    graphs[fixed] = runner(self._program([each.detach() for each in tensors], dynamic))
            return graphs[fixed](*tensors)

        return graph

    def _program(self, example: Sequence[Tensor], dynamic: set[str]) -> torch.export.ExportedProgram:
        layouts = [self._profile.signature.axes[name].names for name in self.inputs]
        shapes = tuple(
            {dim: torch.export.Dim.DYNAMIC for dim, axis in enumerate(names) if axis in dynamic}
            for names in layouts
        )
        return torch.export.export(self, tuple(example), dynamic_shapes=(shapes,), strict=False)


def _recurrent_loops() -> list[AbstractContextManager[Any]]:
    """By default export unrolls an LSTM or a GRU, which fixes the length. Older releases must."""
    try:
        patches = import_module("torch.export._patches")
    except ImportError:
        return []
    return [patches.register_lstm_while_loop_decomposition(), patches.register_gru_while_loop_decomposition()]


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
    module = flat.captured(lambda program: program.module())

    def graph(*tensors: Tensor) -> Any:
        try:
            return module(*tensors)
        except (AssertionError, RuntimeError) as error:
            if _sizes_of_one(flat, tensors) > _sizes_of_one(flat, flat.example):
                profile.leave_out(_SIZES_OF_ONE)
                raise Inapplicable(_SIZES_OF_ONE) from error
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
    flat = _Flat(model, profile)
    return flat.on_leaves(flat.captured(_in_onnxruntime))


def _in_onnxruntime(exported: torch.export.ExportedProgram) -> Graph:
    import onnxruntime

    program = torch.onnx.export(exported, (), dynamo=True, verbose=False)
    assert program
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # it writes past Python's streams; its errors are raised as well
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
    names = [each.name for each in program.model.graph.inputs]

    def graph(*tensors: Tensor) -> list[Tensor]:
        feed = {name: tensor.numpy(force=True) for name, tensor in zip(names, tensors, strict=True)}
        return [torch.as_tensor(output) for output in session.run(None, feed)]

    return graph
