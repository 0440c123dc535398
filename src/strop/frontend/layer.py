"""One ONNX node as a converter sees it. What the converter does not read, refuses the node."""

from collections.abc import Sequence
from typing import Any, TypeVar, cast

import onnx
from numpy.typing import NDArray

from strop.frontend.reader import Source
from strop.graph.model import Node, Value
from strop.graph.passes.emitter import TOO_SLOW_TO_FOLD, VIEWS, Emitter

RUN_TIME_TYPES = ("float32", "int64", "int32", "bool")
TYPES_NOTE = "Tensors at run time must be float32, int64, int32 or bool."

# The primitives that take more than float32.
_ANY_TYPE = VIEWS | {"concat", "pad", "gather", "cast", "where", "equal"}
_ANY_NUMBER = {"add", "sub", "mul", "neg", "abs", "relu", "maximum", "minimum", "reduce"}
_ANY_NUMBER |= {"less", "less_equal"}

_T = TypeVar("_T")


class UnsupportedError(Exception):
    """The node may be valid, but Strop cannot run it. An invalid node raises ValueError."""


def check_run_time(value: Value) -> None:
    if value.dtype not in RUN_TIME_TYPES:
        raise UnsupportedError(f"{value.dtype} is not supported at run time")
    if 0 in value.shape:
        raise UnsupportedError(f"the empty tensor {list(value.shape)} is not supported at run time")


def _check_operands(op: str, values: Sequence[Value]) -> None:
    for value in values:
        check_run_time(value)
    types = {value.dtype for value in values}
    if op == "where" and values[0].dtype != "bool":
        raise ValueError("its condition is not bool")
    if op.startswith("logical") and types != {"bool"}:
        raise ValueError("its inputs are not bool")
    if op == "div" and types <= {"int64", "int32"}:
        raise UnsupportedError("integer division is not supported at run time")
    if op not in _ANY_TYPE and not op.startswith("logical"):
        allowed = {"float32", "int64", "int32"} if op in _ANY_NUMBER else {"float32"}
        if types - allowed:
            raise UnsupportedError(f"{min(types - allowed)} inputs are not supported at run time")


def layer_name(node: onnx.NodeProto) -> str:
    """The node's own name, or failing that, its first output's."""
    return str(node.name or next(filter(None, node.output), node.op_type))


class Layer(Emitter):
    def __init__(
        self,
        proto: onnx.NodeProto,
        schema: onnx.defs.OpSchema,
        inputs: Sequence[Value | None],
        source: Source,
    ) -> None:
        super().__init__([], (layer_name(proto),))
        self.op_type = proto.op_type
        self.version = schema.since_version  # the opset that last changed this operator
        self.output_count = len(proto.output)
        self._source = source
        self._inputs = inputs
        self._formals = [formal.name for formal in schema.inputs]
        self._attributes = {attribute.name: attribute for attribute in proto.attribute}
        self._unread_inputs = {i for i, value in enumerate(inputs) if value is not None}
        self._unread_attributes = set(self._attributes)

    def emit(self, op: str, *inputs: Value | float, **attrs: Any) -> Value:
        values = [x for x in inputs if isinstance(x, Value)]
        if op in TOO_SLOW_TO_FOLD or any(value.data is None for value in values):
            _check_operands(op, values)
        if "float" not in values[-1].dtype and any(isinstance(x, float) for x in inputs):
            raise UnsupportedError(f"{values[-1].dtype} inputs are not supported")
        return super().emit(op, *inputs, **attrs)

    def append(self, node: Node) -> None:
        check_run_time(node.output)
        super().append(node)

    def check_all_read(self) -> None:
        unread = [f"attribute {name!r}" for name in sorted(self._unread_attributes)]
        unread += [self._input_name(position) for position in sorted(self._unread_inputs)]
        if unread:
            raise UnsupportedError(f"its {' and '.join(unread)} cannot be handled")

    def _input_name(self, position: int) -> str:
        return f"input {self._formals[min(position, len(self._formals) - 1)]!r}"

    def optional(self, position: int) -> Value | None:
        self._unread_inputs.discard(position)
        return self._inputs[position] if position < len(self._inputs) else None

    def input(self, position: int = 0) -> Value:
        value = self.optional(position)
        if value is None:
            raise ValueError(f"its {self._input_name(position)} is missing")
        return value

    def inputs(self) -> list[Value]:
        return [self.input(position) for position in range(len(self._inputs))]

    def array(self, position: int) -> NDArray[Any]:
        """An input that must be known at import."""
        data = self.input(position).data
        if data is None:
            raise UnsupportedError(f"its {self._input_name(position)} must be a constant")
        return data

    def integers(self, position: int) -> tuple[int, ...]:
        data = self.array(position)
        if data.dtype.kind not in "iu" or data.ndim > 1:
            raise ValueError(f"its {self._input_name(position)} must be a list of integers")
        return tuple(data.ravel().tolist())

    def number(self, position: int) -> Any:
        data = self.array(position)
        if data.size != 1 or data.dtype.kind == "O":
            raise ValueError(f"its {self._input_name(position)} must be one number")
        return data.item()

    def has(self, name: str) -> bool:
        return name in self._attributes

    def attribute(self, name: str, default: _T) -> _T:
        """An attribute's value, as a number, a string, an array or a tuple."""
        return cast(_T, self.required(name)) if self.has(name) else default

    def required(self, name: str) -> Any:
        if not self.has(name):
            raise ValueError(f"its attribute {name!r} is missing")
        self._unread_attributes.discard(name)
        value = onnx.helper.get_attribute_value(self._attributes[name])
        if isinstance(value, onnx.TensorProto):
            return self._source.array(value)
        if isinstance(value, onnx.SparseTensorProto):
            return self._source.sparse_array(value)
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        return tuple(value) if isinstance(value, list) else value

    def choice(self, name: str, *options: _T) -> _T:
        """An attribute that must be one of `options`. The first is its default."""
        value = self.attribute(name, options[0])
        if value not in options:
            raise UnsupportedError(f"{name}={value!r} is not supported")
        return value

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self.choice(name, int(default), int(not default)))

    def ignore(self, *names: str) -> None:
        """Accept attributes that cannot change the result."""
        self._unread_attributes.difference_update(names)

    def listed(self, name: str, position: int, *, input_since: int) -> tuple[int, ...] | None:
        """Optional integers that were an attribute, and became an input in a later version."""
        if self.version < input_since:
            return self.attribute(name, None)
        return self.integers(position) if self.optional(position) else None

    def axis(self, rank: int, default: int) -> int:
        return normal_axes([self.attribute("axis", default)], rank)[0]


def normal_axes(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    """The axes counted from the front, in the given order."""
    for axis in axes:
        if not -rank <= axis < rank:
            raise ValueError(f"axis {axis} is out of range for rank {rank}")
    normal = tuple(axis % rank for axis in axes)
    if len(set(normal)) != len(normal):
        raise ValueError(f"the axes {list(axes)} repeat")
    return normal
