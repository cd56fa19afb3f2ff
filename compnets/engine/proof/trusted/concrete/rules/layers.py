"""Kernels for whole layers: the norms and the LSTM."""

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
    return [union(shadow, *settings), call.others(), call.others()]


def _recurrent(call: Call) -> list[Shadow] | None:
    """One layer and direction of an LSTM. It is given [time, batch, width], whatever `batch_first` says."""
    tensor, hidden, cell = call["input"], call["hx_"], call["cx_"]
    if call["batch_sizes"] or hidden.ndim != 2:
        return None
    steps = union(call.of(tensor).along([2]), call.of(hidden).along([1]), call.of(cell).along([1]))
    steps = union(steps, call.others(tensor, hidden, cell)).each(lambda f: f if f.ndim == 3 else f[None])
    final = steps.mixed(lambda field: field.amax(0))
    return [running(steps, 0, reverse=call["reverse"]), final, final, call.others()][: len(call.outputs)]


RULES: dict[str, Rule] = {
    **dict.fromkeys(["native_layer_norm", "_fused_rms_norm"], _layer_norm),
    "mkldnn_rnn_layer": _recurrent,
    "native_batch_norm": _batch_norm,
    "native_group_norm": _group_norm,
}
