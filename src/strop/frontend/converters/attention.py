"""The transformer operators of opset 23 and later."""

import math

import numpy as np

from strop.frontend.converters.movement import repeated
from strop.frontend.layer import Layer, UnsupportedError
from strop.frontend.registry import converts
from strop.graph.model import Value, constant
from strop.graph.passes.emitter import check_fits

_SWAP_HEADS = (
    0,
    2,
    1,
    3,
)  # between [batch, length, heads, depth] and [batch, heads, length, depth]


def _by_head(layer: Layer, x: Value, attribute: str) -> Value:
    if len(x.shape) == 4 and layer.attribute(attribute, 0) in (0, x.shape[1]):
        return x
    heads = layer.attribute(attribute, 0)
    if len(x.shape) != 3 or heads < 1 or x.shape[2] % heads:
        raise ValueError(f"{list(x.shape)} does not fit {attribute}={heads}")
    return layer.transpose(
        layer.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), _SWAP_HEADS
    )


def _like_input(layer: Layer, x: Value) -> Value:
    if len(layer.input().shape) == 4:
        return x
    batch, heads, length, depth = x.shape
    return layer.reshape(layer.transpose(x, _SWAP_HEADS), (batch, length, heads * depth))


@converts("Attention")
def attention(layer: Layer) -> Value:
    layer.choice("softcap", 0.0)
    layer.choice("softmax_precision", 1)
    layer.choice("left_window_size", -1)
    layer.choice("right_window_size", -1)
    layer.ignore("qk_matmul_output_mode")  # concerns only an output that is refused
    if any(map(layer.optional, (4, 5, 6))):
        raise UnsupportedError("a key and value cache is not supported")
    q = _by_head(layer, layer.input(), "q_num_heads")
    k, v = (_by_head(layer, layer.input(position), "kv_num_heads") for position in (1, 2))
    if q.shape[1] % k.shape[1]:
        raise ValueError(f"{q.shape[1]} query heads cannot share {k.shape[1]} key heads")
    k, v = (repeated(layer, x, 1, q.shape[1] // k.shape[1], each_element=True) for x in (k, v))
    mask = _mask(layer, q.shape[2], k.shape[2])
    result = layer.emit(
        "attention",
        *filter(None, (q, k, v, mask)),
        scale=layer.attribute("scale", 1 / math.sqrt(q.shape[3])),
        zero_masked_rows=False,
    )
    if mask and layer.optional(3):
        # Only rows with every key masked become zero. Others must keep a NaN from their inputs.
        peak = layer.emit("reduce", mask, kind="max", axes=(len(mask.shape) - 1,), keepdims=True)
        result = layer.emit("where", layer.emit("equal", peak, -math.inf), 0, result)
    return _like_input(layer, result)


def _mask(layer: Layer, queries: int, keys: int) -> Value | None:
    mask, hidden = layer.optional(3), constant(np.array(-np.inf, np.float32))
    if mask and mask.shape[-1:] != (keys,):
        raise UnsupportedError("a mask that does not span the keys is not supported")
    if mask and mask.dtype == "bool":
        mask = layer.emit("where", mask, 0, hidden)
    if not layer.flag("is_causal"):
        return mask
    check_fits((queries, keys), "float32")
    causal = layer.emit("where", constant(np.tri(queries, keys, dtype=bool)), 0, hidden)
    return layer.emit("add", mask, causal) if mask else causal


@converts("RotaryEmbedding")
def rotary_embedding(layer: Layer) -> Value:
    x, positions = _by_head(layer, layer.input(), "num_heads"), layer.optional(3)
    depth = x.shape[3]
    turned = layer.attribute("rotary_embedding_dim", 0) or depth
    if turned % 2 or not 0 < turned <= depth:
        raise ValueError(f"cannot rotate {turned} of {depth} elements in pairs")

    def angles(table: Value) -> Value:
        table = layer.emit("gather", table, positions, axis=0) if positions else table
        if len(table.shape) != 3 or table.shape[1:] != (x.shape[2], turned // 2):
            raise ValueError(f"the angles {list(table.shape)} do not fit {list(x.shape)}")
        return layer.reshape(table, (table.shape[0], 1, *table.shape[1:]))

    cos, sin = angles(layer.input(1)), angles(layer.input(2))
    interleaved, half = layer.flag("interleaved"), turned // 2
    pairs = [
        range(i, turned, 2) if interleaved else range(i * half, (i + 1) * half) for i in (0, 1)
    ]
    a, b = (layer.take(x, 3, positions) for positions in pairs)
    parts = [
        layer.emit("sub", layer.emit("mul", a, cos), layer.emit("mul", b, sin)),
        layer.emit("add", layer.emit("mul", a, sin), layer.emit("mul", b, cos)),
    ]
    if interleaved:
        woven = layer.emit("concat", *(layer.reshape(p, (*p.shape, 1)) for p in parts), axis=4)
        parts = [layer.reshape(woven, (*x.shape[:3], turned))]
    if turned < depth:
        parts.append(layer.take(x, 3, range(turned, depth)))
    return _like_input(layer, layer.emit("concat", *parts, axis=3))
