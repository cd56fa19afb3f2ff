"""Kernels for whole layers: the norms and the recurrences, as the CPU and CUDA each have them."""

from compnets.engine.proof.trusted.concrete.call import Call, Rule
from compnets.engine.proof.trusted.concrete.rules.reductions import running
from compnets.engine.proof.trusted.concrete.shadow import Field, Shadow, union


def _layer_norm(call: Call) -> list[Shadow]:
    tensor = call["input"]
    statistics = call.of(tensor).along(range(tensor.ndim - len(call["normalized_shape"]), tensor.ndim))
    return [union(statistics, call.others(tensor)), *[statistics] * (len(call.outputs) - 1)]


def _group_norm(call: Call) -> list[Shadow] | None:
    tensor = call["input"]
    if call["N"] != len(tensor):
        return None
    rows = call.of(tensor).along(range(1, tensor.ndim))
    return [union(rows, call.others(tensor)), call.others(), call.others()]


def _batch_norm(call: Call) -> list[Shadow]:
    """Channels stay apart, which matters to an instance norm: it is a batch norm with rows for channels."""
    tensor = call["input"]
    shadow = call.of(tensor)
    if call["training"]:
        shadow = shadow.along(dim for dim in range(tensor.ndim) if dim != 1)

    def by_channel(field: Field) -> Field:
        return field.reshape([-1] + [1] * (tensor.ndim - 2))

    settings = [call.of(other).each(by_channel) for other in call.operands[1:]]
    return [union(shadow, *settings), *[call.others()] * (len(call.outputs) - 1)]


def _recurrent(call: Call) -> list[Shadow] | None:
    """One layer and direction of an LSTM. It is given [time, batch, width], whatever `batch_first` says."""
    tensor, hidden, cell = call["input"], call["hx_"], call["cx_"]
    if call["batch_sizes"] or hidden.ndim != 2:
        return None
    steps = union(call.of(tensor).along([2]), call.of(hidden).along([1]), call.of(cell).along([1]))
    steps = union(steps, call.others(tensor, hidden, cell)).each(lambda f: f if f.ndim == 3 else f[None])
    final = steps.mixed(lambda field: field.amax(0))
    return [running(steps, 0, reverse=call["reverse"]), final, final, call.others()][: len(call.outputs)]


def _recurrent_stack(call: Call) -> list[Shadow] | None:
    """cuDNN's kernel for all the layers and both directions of an RNN, a GRU or an LSTM."""
    tensor, states = call["input"], [each for each in (call["hx"], call["cx"]) if each is not None]
    if call["batch_sizes"] or tensor.ndim != 3:
        return None

    def turned(shadow: Shadow) -> Shadow:
        return shadow.each(lambda field: field.transpose(0, 1)) if call["batch_first"] else shadow

    starts = [call.of(each).along([0, 2]) for each in states]  # [layers, batch, width]
    steps = union(turned(call.of(tensor).along([2])), *starts, call.others(tensor, *states))
    final = steps.along([0])
    outputs = final if call["bidirectional"] else running(steps, 0)
    return [turned(outputs), final, final, call.others(), call.others()]


def _cell(call: Call) -> Shadow:
    """CUDA's fused gates of a GRU or an LSTM. Every result has a row for each row of the operands."""
    rows = [each for each in call.operands if each.ndim == 2]
    return union(*(call.of(each).along([1]) for each in rows), call.others(*rows))


RULES: dict[str, Rule] = {
    **dict.fromkeys(["native_layer_norm", "_fused_rms_norm"], _layer_norm),
    "mkldnn_rnn_layer": _recurrent,
    **dict.fromkeys(["_cudnn_rnn", "miopen_rnn"], _recurrent_stack),
    **dict.fromkeys(["_thnn_fused_lstm_cell", "_thnn_fused_gru_cell"], _cell),
    **dict.fromkeys(["native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"], _batch_norm),
    "native_group_norm": _group_norm,
}
