"""Elementwise arithmetic, comparisons, logic and casts."""

import functools

import numpy as np

from strop.frontend.layer import Layer, UnsupportedError
from strop.frontend.reader import dtype_name
from strop.frontend.registry import converts
from strop.graph.model import Value, constant
from strop.graph.passes.emitter import check_fits

_PRIMITIVES = {
    "Add": "add",
    "Sub": "sub",
    "Mul": "mul",
    "Div": "div",
    "Neg": "neg",
    "Abs": "abs",
    "Sqrt": "sqrt",
    "Exp": "exp",
    "Erf": "erf",
    "Tanh": "tanh",
    "Sigmoid": "sigmoid",
    "Relu": "relu",
    "Equal": "equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "IsNaN": "is_nan",
    "And": "logical_and",
    "Or": "logical_or",
    "Not": "logical_not",
    "Where": "where",
}
_LARGEST_EXPONENT = 16


@converts(*_PRIMITIVES)
def primitive(layer: Layer) -> Value:
    return layer.emit(_PRIMITIVES[layer.op_type], *layer.inputs())


@converts("Greater", "GreaterOrEqual")
def greater(layer: Layer) -> Value:
    return layer.emit("less" if layer.op_type == "Greater" else "less_equal", *layer.inputs()[::-1])


@converts("Xor")
def xor(layer: Layer) -> Value:
    a, b = layer.inputs()
    return layer.emit("where", a, layer.emit("logical_not", b), b)


@converts("Sum", "Mean", "Max", "Min")
def variadic(layer: Layer) -> Value:
    op = {"Max": "maximum", "Min": "minimum"}.get(layer.op_type, "add")
    inputs = layer.inputs()
    result = functools.reduce(functools.partial(layer.emit, op), inputs)
    return layer.emit("div", result, len(inputs)) if layer.op_type == "Mean" else result


@converts("Reciprocal")
def reciprocal(layer: Layer) -> Value:
    return layer.emit("div", 1, layer.input())


@converts("Pow")
def power(layer: Layer) -> Value:
    x, exponents = layer.input(), layer.array(1)
    shape = np.broadcast_shapes(x.shape, exponents.shape)
    if x.data is not None:
        check_fits(shape, "float64")
        return constant(np.power(x.data, exponents).astype(x.dtype))
    if exponents.size != 1:
        raise UnsupportedError("more than one exponent is not supported")
    return layer.expand(raised(layer, x, float(exponents.item())), shape)


def raised(layer: Layer, x: Value, exponent: float) -> Value:
    """A power of `x`, from products and square roots."""
    if not (abs(exponent) <= _LARGEST_EXPONENT and (4 * exponent).is_integer()):
        raise UnsupportedError(
            f"the exponent {exponent:g} is not supported, "
            f"only multiples of 0.25 from -{_LARGEST_EXPONENT} to {_LARGEST_EXPONENT}"
        )
    whole, quarters = divmod(int(4 * abs(exponent)), 4)
    factors = [x] * whole
    if quarters:
        root = layer.emit("sqrt", x)
        factors += [root] * (quarters // 2) + [layer.emit("sqrt", root)] * (quarters % 2)
    one = constant(np.ones((), x.dtype))
    result = functools.reduce(functools.partial(layer.emit, "mul"), factors or [one])
    return layer.emit("div", 1, result) if exponent < 0 else result


@converts("Cast", "CastLike")
def cast(layer: Layer) -> Value:
    x = layer.input()
    dtype = dtype_name(layer.required("to")) if layer.op_type == "Cast" else layer.input(1).dtype
    layer.ignore("saturate", "round_mode")  # these only concern the types that are refused here
    if dtype == x.dtype:
        return x
    if "object" in (dtype, x.dtype):
        raise UnsupportedError("strings are not supported")
    if np.dtype(dtype).isbuiltin != 1 and dtype != "bfloat16":
        raise UnsupportedError(f"a cast to {dtype} is not supported")
    return layer.emit("cast", x, dtype=dtype)


@converts("Identity")
def identity(layer: Layer) -> Value:
    return layer.input()


@converts("Dropout")
def dropout(layer: Layer) -> Value:
    layer.ignore("ratio", "seed")
    layer.optional(1)  # the ratio, which only training uses
    if layer.optional(2) and layer.number(2):
        raise UnsupportedError("training mode is not supported")
    return layer.input()
