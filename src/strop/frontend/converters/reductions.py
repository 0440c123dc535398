"""Reductions, running sums and softmax."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from strop.frontend.converters.movement import flattened
from strop.frontend.layer import Layer, UnsupportedError, normal_axes
from strop.frontend.registry import converts
from strop.graph.model import Value, constant

_KINDS = {"ReduceSum": "sum", "ReduceMean": "mean", "ReduceMax": "max", "ReduceMin": "min"}
_FOLDS: dict[str, Callable[..., Any]] = {
    "sum": np.sum,
    "mean": np.mean,
    "max": np.max,
    "min": np.min,
}


def reduced(layer: Layer, x: Value, kind: str, axes: Sequence[int], keepdims: bool = True) -> Value:
    axes = tuple(sorted(axes))
    if not axes:
        return x
    if x.data is not None and (x.data.size or kind == "sum"):
        return constant(_FOLDS[kind](x.data, axes, keepdims=keepdims).astype(x.dtype))
    if 0 in x.shape:
        raise UnsupportedError("an empty tensor cannot be reduced")
    if x.dtype == "bool":
        numbers = layer.emit("cast", x, dtype="int32")
        return layer.emit("cast", reduced(layer, numbers, kind, axes, keepdims), dtype="bool")
    if kind == "mean" and x.dtype != "float32":
        raise UnsupportedError("integer division is not supported at run time")
    return layer.emit("reduce", x, kind=kind, axes=axes, keepdims=keepdims)


def _axes(layer: Layer) -> tuple[int, ...]:
    rank = len(layer.input().shape)
    listed = layer.listed("axes", 1, input_since=13 if layer.op_type == "ReduceSum" else 18)
    default = range(0 if layer.flag("noop_with_empty_axes") else rank)
    return normal_axes(listed or default, rank)


@converts(*_KINDS)
def reduce(layer: Layer) -> Value:
    kind = _KINDS[layer.op_type]
    return reduced(layer, layer.input(), kind, _axes(layer), layer.flag("keepdims", True))


@converts("ReduceL1", "ReduceL2", "ReduceSumSquare")
def reduce_magnitudes(layer: Layer) -> Value:
    x = layer.input()
    terms = layer.emit("abs", x) if layer.op_type == "ReduceL1" else layer.emit("mul", x, x)
    total = reduced(layer, terms, "sum", _axes(layer), layer.flag("keepdims", True))
    return layer.emit("sqrt", total) if layer.op_type == "ReduceL2" else total


@converts("ReduceProd")
def reduce_product(layer: Layer) -> Value:
    x = layer.array(0)
    return constant(x.prod(_axes(layer), x.dtype, keepdims=layer.flag("keepdims", True)))


@converts("GlobalAveragePool", "GlobalMaxPool")
def global_pool(layer: Layer) -> Value:
    x, kind = layer.input(), "max" if layer.op_type == "GlobalMaxPool" else "mean"
    return reduced(layer, x, kind, range(2, len(x.shape)))


@converts("Softmax")
def softmax(layer: Layer) -> Value:
    x = layer.input()
    axis = layer.axis(len(x.shape), -1 if layer.version >= 13 else 1)
    if layer.version >= 13 or math.prod(x.shape[axis + 1 :]) == 1:
        return layer.emit("softmax", x, axis=axis)
    # Until version 13, all the axes from `axis` on form one row.
    return layer.reshape(layer.emit("softmax", flattened(layer, x, axis), axis=1), x.shape)


@converts("CumSum")
def running_sum(layer: Layer) -> Value:
    """Sums over spans that double, so n elements take log n vectorised steps."""
    x, backwards = layer.input(), layer.flag("reverse")
    (axis,) = normal_axes(layer.integers(1), len(x.shape))
    size = x.shape[axis]

    def shifted(x: Value, distance: int) -> Value:
        if distance == size:
            return constant(np.broadcast_to(np.zeros((), x.dtype), x.shape))
        kept = range(distance, size) if backwards else range(size - distance)
        pads = [(0, 0)] * len(x.shape)
        pads[axis] = (0, distance) if backwards else (distance, 0)
        return layer.emit("pad", layer.take(x, axis, kept), pads=tuple(pads), value=0)

    if layer.flag("exclusive"):
        x = shifted(x, 1)
    for step in range((size - 1).bit_length()):
        x = layer.emit("add", x, shifted(x, 2**step))
    return x
