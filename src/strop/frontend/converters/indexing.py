"""Operators that look elements up by indices, which may be known only at run time."""

import functools
import math

import numpy as np

from strop.frontend.layer import Layer
from strop.frontend.registry import converts
from strop.graph.model import Value, constant
from strop.graph.passes.emitter import check_fits


@converts("Gather")
def gather(layer: Layer) -> Value:
    x = layer.input()
    return _look_up(layer, x, layer.input(1), layer.axis(len(x.shape), 0))


def _look_up(layer: Layer, x: Value, indices: Value, axis: int) -> Value:
    size = x.shape[axis]
    if indices.data is not None and indices.data.size:
        for index in (indices.data.min(), indices.data.max()):
            if not -size <= index < size:
                raise ValueError(f"index {index} is out of range for an axis of size {size}")
    return layer.emit("gather", x, indices, axis=axis)


@converts("GatherElements")
def gather_elements(layer: Layer) -> Value:
    x, indices = layer.inputs()
    rank = len(x.shape)
    axis = layer.axis(rank, 0)
    if len(indices.shape) != rank:
        raise ValueError(f"the indices {list(indices.shape)} do not fit {list(x.shape)}")
    along = [indices if a == axis else _counting(indices.shape, a) for a in range(rank)]
    return _look_up_points(layer, x, along)


@converts("GatherND")
def gather_nd(layer: Layer) -> Value:
    x, indices = layer.inputs()
    batch, last = layer.attribute("batch_dims", 0), len(indices.shape) - 1
    fits = 0 <= batch <= last and 1 <= indices.shape[-1] <= len(x.shape) - batch
    if not fits or indices.shape[:batch] != x.shape[:batch]:
        raise ValueError(f"the indices {list(indices.shape)} do not fit {list(x.shape)}")
    points = indices.shape[:-1]
    along = [_counting(points, axis) for axis in range(batch)]
    for column in range(indices.shape[-1]):
        along.append(layer.reshape(layer.take(indices, last, range(column, column + 1)), points))
    return _look_up_points(layer, x, along)


def _counting(shape: tuple[int, ...], axis: int) -> Value:
    """Each element's own position along `axis`, broadcastable to `shape`."""
    check_fits([shape[axis]], "int64")
    return constant(np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - axis - 1)))


def _look_up_points(layer: Layer, x: Value, along: list[Value]) -> Value:
    """x[along[0], along[1], ...], as one look-up in the flattened leading axes."""
    sizes = x.shape[: len(along)]
    # Offsets come from a table for each axis, so each index is wrapped and checked on its own.
    offsets = []
    for axis, indices in enumerate(along):
        check_fits([sizes[axis]], "int64")
        table = constant(np.arange(sizes[axis]) * math.prod(sizes[axis + 1 :]))
        offsets.append(_look_up(layer, table, indices, 0))
    rows = layer.reshape(x, (math.prod(sizes), *x.shape[len(along) :]))
    flat = functools.reduce(functools.partial(layer.emit, "add"), offsets)
    return layer.emit("gather", rows, flat, axis=0)
