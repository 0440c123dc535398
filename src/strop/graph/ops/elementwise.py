"""Operators that work element by element, with NumPy's broadcasting."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from strop.graph.ops.registry import operator
from strop.kernel.evaluate import FUNCTIONS
from strop.kernel.expr import PREDICATES, Expr, maximum, op
from strop.kernel.index import IndexLike
from strop.kernel.stage import Tensor, axes_of, formula

NAMES = (
    *("add", "sub", "mul", "div", "maximum", "minimum", "neg", "abs", "sqrt"),
    *("exp", "erf", "tanh", "sigmoid", "gelu", "gelu_tanh", "silu"),
    *("logical_and", "logical_or", "logical_not", "where", *sorted(PREDICATES)),
)


def broadcast(tensor: Tensor, at: Sequence[IndexLike]) -> Expr:
    """The element of `tensor` that broadcasting puts at `at`."""
    trailing = zip(at[len(at) - len(tensor.shape) :], tensor.shape, strict=True)
    return tensor[tuple(index if extent > 1 else 0 for index, extent in trailing)]


def _elementwise(name: str, *inputs: Tensor) -> Tensor:
    def element(*at: IndexLike) -> Expr:
        return op(name, *(broadcast(tensor, at) for tensor in inputs))

    shape = np.broadcast_shapes(*(tensor.shape for tensor in inputs))
    return formula(shape, element(*axes_of(shape)).dtype, element)


for _name in NAMES:
    operator(_name, "map", fold=FUNCTIONS[_name])(partial(_elementwise, _name))


@operator("relu", "map", fold=lambda x: np.maximum(x, 0))
def relu(x: Tensor) -> Tensor:
    return formula(x.shape, x.dtype, lambda *at: maximum(x[at], 0))


@operator("cast", "map", fold=lambda x, dtype: x.astype(dtype))
def cast(x: Tensor, *, dtype: str) -> Tensor:
    return formula(x.shape, dtype, lambda *at: op("cast", x[at], dtype=dtype))


@operator("identity", "map", fold=np.asarray)
def identity(x: Tensor) -> Tensor:
    return formula(x.shape, x.dtype, lambda *at: x[at])
