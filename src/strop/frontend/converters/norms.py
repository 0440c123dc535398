"""Normalisations. Scales and shifts are separate nodes, for the passes to fold or fuse."""

import numpy as np

from strop.frontend.converters.arithmetic import raised
from strop.frontend.layer import Layer, UnsupportedError
from strop.frontend.registry import converts
from strop.graph.model import Value

_EPSILON = float(np.float32(1e-5))


def _per_channel(layer: Layer, position: int) -> Value:
    x, value = layer.input(), layer.input(position)
    if len(x.shape) < 2 or value.shape != x.shape[1:2]:
        raise ValueError(
            f"{list(value.shape)} is not one value for each channel of {list(x.shape)}"
        )
    return layer.reshape(value, value.shape + (1,) * (len(x.shape) - 2))


@converts("BatchNormalization")
def batch_norm(layer: Layer) -> Value:
    layer.choice("spatial", 1)
    layer.ignore("momentum")
    # Until version 14, having the running statistics as outputs is what asks for training.
    if layer.flag("training_mode") or layer.output_count > 1:
        raise UnsupportedError("training mode is not supported")
    x = layer.input()
    scale, bias, mean, variance = (
        layer.emit("cast", _per_channel(layer, position), dtype=x.dtype) for position in range(1, 5)
    )
    deviation = layer.emit(
        "sqrt", layer.emit("add", variance, layer.attribute("epsilon", _EPSILON))
    )
    gain = layer.emit("div", scale, deviation)
    shift = layer.emit("sub", bias, layer.emit("mul", mean, gain))
    return layer.emit("add", layer.emit("mul", x, gain), shift)


def _normalised(layer: Layer, op: str, x: Value, axis: int) -> Value:
    layer.choice("stash_type", 1)
    return layer.emit(op, x, axis=axis, epsilon=layer.attribute("epsilon", _EPSILON))


@converts("LayerNormalization", "RMSNormalization")
def trailing_norm(layer: Layer) -> Value:
    x, op = layer.input(), "rms_norm" if layer.op_type == "RMSNormalization" else "layer_norm"
    result = _normalised(layer, op, x, layer.axis(len(x.shape), -1))
    result = layer.emit("mul", result, layer.expand(layer.input(1), x.shape))
    bias = layer.optional(2)
    return layer.emit("add", result, layer.expand(bias, x.shape)) if bias else result


@converts("InstanceNormalization", "GroupNormalization")
def group_norm(layer: Layer) -> Value:
    if layer.op_type == "GroupNormalization" and layer.version < 21:
        raise UnsupportedError("version 18 of the operator, which ONNX withdrew, is not supported")
    x, scale, bias = layer.input(), _per_channel(layer, 1), _per_channel(layer, 2)
    batch, channels, *sizes = x.shape
    groups = layer.required("num_groups") if layer.op_type == "GroupNormalization" else channels
    if groups < 1 or channels % groups:
        raise ValueError(f"{channels} channels do not form {groups} groups")
    grouped = layer.reshape(x, (batch, groups, channels // groups, *sizes))
    result = layer.reshape(_normalised(layer, "layer_norm", grouped, 2), x.shape)
    return layer.emit("add", layer.emit("mul", result, scale), bias)


@converts("LRN")
def local_response_norm(layer: Layer) -> Value:
    x, size = layer.input(), layer.required("size")
    if size < 1 or len(x.shape) < 2:
        raise ValueError(f"a window of {size} channels does not fit {list(x.shape)}")
    channels = x.shape[1]
    before, after = min((size - 1) // 2, channels), min(size // 2, channels)
    pads = ((0, 0), (before, after), *[(0, 0)] * (len(x.shape) - 2))
    squares = layer.emit("pad", layer.emit("mul", x, x), pads=pads, value=0.0)
    total = layer.take(squares, 1, range(channels))
    for start in range(1, before + after + 1):
        total = layer.emit("add", total, layer.take(squares, 1, range(start, start + channels)))
    base = layer.emit("mul", total, layer.attribute("alpha", 1e-4) / size)
    base = layer.emit("add", base, layer.attribute("bias", 1.0))
    return layer.emit("div", x, raised(layer, base, layer.attribute("beta", 0.75)))
