"""Operators that are computed at import: constants, shapes, and arithmetic on those."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from strop.frontend.layer import Layer, UnsupportedError
from strop.frontend.registry import converts
from strop.graph.model import Value, constant
from strop.graph.passes.emitter import check_fits

_LITERAL_TYPES = {
    "value": None,
    "sparse_value": None,
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Ceil": np.ceil,
    "Cos": np.cos,
    "Floor": np.floor,
    "Log": np.log,
    "Round": np.round,
    "Sign": np.sign,
    "Sin": np.sin,
}


@converts("Constant")
def literal(layer: Layer) -> Value:
    for name, dtype in _LITERAL_TYPES.items():
        if layer.has(name):
            return constant(np.asarray(layer.required(name), dtype))
    raise UnsupportedError("only numeric constants are supported")


@converts("Shape")
def shape(layer: Layer) -> Value:
    sizes = layer.input().shape[layer.attribute("start", 0) : layer.attribute("end", None)]
    return constant(np.array(sizes, np.int64))


@converts("Size")
def size(layer: Layer) -> Value:
    return constant(np.array(math.prod(layer.input().shape), np.int64))


@converts("ConstantOfShape")
def constant_of_shape(layer: Layer) -> Value:
    fill, sizes = layer.attribute("value", np.zeros((), np.float32)), layer.integers(0)
    check_fits(sizes, fill.dtype.name)
    return constant(np.broadcast_to(fill.reshape(()), sizes))


@converts("Range")
def number_range(layer: Layer) -> Value:
    start, limit, step = map(layer.number, range(3))
    dtype = layer.input().dtype
    layer.choice("stash_type", 1)
    if step == 0:
        raise ValueError("its step is zero")
    exact = isinstance(step, int)
    count = max(-((start - limit) // step) if exact else math.ceil((limit - start) / step), 0)
    check_fits([count], "float64")
    return constant((np.arange(count) * step + start).astype(dtype))


@converts(*_FUNCTIONS)
def function(layer: Layer) -> Value:
    x = layer.array(0)
    return constant(_FUNCTIONS[layer.op_type](x).astype(x.dtype))


@converts("Mod")
def remainder(layer: Layer) -> Value:
    a, b = layer.array(0), layer.array(1)
    check_fits(np.broadcast_shapes(a.shape, b.shape), a.dtype.name)
    return constant(np.fmod(a, b) if layer.flag("fmod") else np.mod(a, b))


@converts("ScatterND")
def scatter(layer: Layer) -> Value:
    """Assignments into a constant mask are exported like this."""
    layer.choice("reduction", "none")
    result, indices = layer.array(0).copy(), layer.array(1)
    if indices.shape[-1] == 0:
        raise UnsupportedError("indices that address the whole tensor are not supported")
    result[tuple(np.moveaxis(indices, -1, 0))] = layer.array(2)
    return constant(result)
