"""Finds the converter for a node, by the version of its operator that the model asks for."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import onnx

from strop.frontend.layer import Layer, UnsupportedError
from strop.graph.model import Value

OLDEST_OPSET = 7
NEWEST_OPSET = 29  # raise it once the operators that the next opset changes have been read
STANDARD_DOMAINS = ("", "ai.onnx")

Converter = Callable[[Layer], Value | Sequence[Value]]
CONVERTERS: dict[str, Converter] = {}


def converts(*op_types: str) -> Callable[[Converter], Converter]:
    """Register a converter for every version of these operators up to `NEWEST_OPSET`."""

    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(op_types, converter))
        return converter

    return register


def find_schema(node: onnx.NodeProto, opset: int) -> onnx.defs.OpSchema:
    if node.domain not in STANDARD_DOMAINS:
        raise UnsupportedError(f"operators of the domain {node.domain!r} are not supported")
    schema = _schema(str(node.op_type), opset)
    if schema is None:
        raise UnsupportedError(f"opset {opset} has no such operator")
    return schema


@functools.cache
def _schema(op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError:
        return None


def check_signature(node: onnx.NodeProto, schema: onnx.defs.OpSchema) -> None:
    """Check what needs no shapes, so that converters can trust their attributes' types."""
    if not schema.min_input <= len(node.input) <= schema.max_input:
        raise ValueError(f"it cannot have {len(node.input)} inputs")
    if not schema.min_output <= len(node.output) <= schema.max_output:
        raise ValueError(f"it cannot have {len(node.output)} outputs")
    if len({attribute.name for attribute in node.attribute}) < len(node.attribute):
        raise ValueError("it gives an attribute twice")
    known = schema.attributes if node.attribute else {}
    for attribute in node.attribute:
        if attribute.name not in known:
            raise UnsupportedError(
                f"version {schema.since_version} of it has no attribute {attribute.name!r}"
            )
        kind: Any = known[attribute.name].type  # an enum, which onnx does not declare as one
        if attribute.type != int(kind):
            raise ValueError(f"its attribute {attribute.name!r} must be of type {kind.name}")
