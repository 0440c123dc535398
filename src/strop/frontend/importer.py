"""Converts an ONNX graph node by node, and carries on past failures to report them all."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from numpy.typing import NDArray

import strop.frontend.converters  # noqa: F401  (registers them)
from strop.errors import ModelError
from strop.frontend import registry
from strop.frontend.inputs import bind_inputs
from strop.frontend.layer import RUN_TIME_TYPES, Layer, UnsupportedError, check_run_time
from strop.frontend.order import reads, running_order
from strop.frontend.problems import Problems
from strop.frontend.reader import Source, dtype_name
from strop.graph.model import Graph, Node, Value, constant
from strop.graph.passes.emitter import check_fits

# None is the output of a node that failed: its readers are skipped, not blamed.
_Scope = ChainMap[str, Value | None]
# NumPy rejects malformed constants with any of these, not only with ValueError.
_INVALID = (ValueError, TypeError, IndexError, ArithmeticError, MemoryError)
_ONNX_ERRORS = (RuntimeError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError)


def import_model(
    source: Source, shapes: Mapping[str, Sequence[int]], samples: Mapping[str, NDArray[Any]]
) -> Graph:
    opset = _opset(source)
    source = _inlined(source)
    proto = source.proto.graph
    inputs = bind_inputs(proto, shapes, samples)
    importer = _Importer(source, opset)
    with np.errstate(all="ignore"):  # constants may overflow, as they would at run time
        results = importer.convert_graph(proto, ChainMap(dict(inputs)))
    importer.problems.raise_if_any(source.label)
    outputs = {}
    for info, value in zip(proto.output, results, strict=True):
        assert value is not None
        if not isinstance(info.name, str):
            raise ModelError(f"the output name {info.name!r} is not valid UTF-8")
        try:
            if 0 not in value.shape or value.dtype not in RUN_TIME_TYPES:
                check_run_time(value)
        except UnsupportedError as error:
            raise ModelError(f"cannot compute output {info.name!r}: {error}") from error
        outputs[info.name] = value
    return Graph(inputs, outputs, importer.nodes)


def check_sizes(graph: Graph) -> None:
    """Refuse tensors beyond memory. Run it after the passes, which remove attention's scores."""
    named = [(f"input {name!r}", value) for name, value in graph.inputs.items()]
    named += [(f"layer {node.layers[-1]!r}", node.output) for node in graph.nodes]
    for name, value in named:
        try:
            check_fits(value.shape, value.dtype)
        except MemoryError as error:
            raise ModelError(
                f"{name} is too large: {error}", remedy="use smaller shapes"
            ) from error


def _opset(source: Source) -> int:
    imports = source.proto.opset_import
    if not imports:
        raise ModelError(
            f"{source.label} is truncated or incomplete: it names no opset",
            remedy="download or export the model again",
        )
    newest = min(registry.NEWEST_OPSET, onnx.defs.onnx_opset_version())
    opset = next((x.version for x in imports if x.domain in registry.STANDARD_DOMAINS), newest)
    if not registry.OLDEST_OPSET <= opset <= newest:
        upgrade = ", or upgrade the onnx package" if newest < opset <= registry.NEWEST_OPSET else ""
        raise ModelError(
            f"{source.label} uses opset {opset}",
            f"Opsets {registry.OLDEST_OPSET} to {newest} are supported.",
            remedy=f"export it for one of those, or use onnx.version_converter{upgrade}",
        )
    return int(opset)


def _inlined(source: Source) -> Source:
    if not source.proto.functions:
        return source
    try:
        return replace(source, proto=onnx.inliner.inline_local_functions(source.proto))
    except (*_ONNX_ERRORS, ValueError) as error:
        raise ModelError(f"cannot expand the functions of {source.label}: {error}") from error


class _Importer:
    def __init__(self, source: Source, opset: int) -> None:
        self._source = source
        self._opset = opset
        self.nodes: list[Node] = []
        self.problems = Problems()

    def convert_graph(self, graph: onnx.GraphProto, outer: _Scope) -> list[Value | None]:
        weights: dict[str, onnx.TensorProto | onnx.SparseTensorProto]
        weights = {tensor.name: tensor for tensor in graph.initializer}
        weights |= {tensor.values.name: tensor for tensor in graph.sparse_initializer}
        scope = outer.new_child(dict.fromkeys(weights))
        order = running_order(graph, scope)
        used = {name for node in order for name in reads(node)}
        used.update(output.name for output in graph.output)
        scope.update({name: self._weight(name, weights[name]) for name in weights if name in used})
        for node in order:
            try:
                results = self._convert(node, scope, used)
            except (UnsupportedError, *_INVALID) as error:
                self.problems.add(node, error)
                results = self._stand_ins(node, scope)
            scope.update(dict.fromkeys(node.output))
            scope.update(zip(node.output, results, strict=False))
        return [scope[output.name] for output in graph.output]

    def _weight(self, name: str, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Value:
        try:
            if isinstance(tensor, onnx.SparseTensorProto):
                return constant(self._source.sparse_array(tensor))
            return constant(self._source.array(tensor))
        except _INVALID as error:
            raise ModelError(
                f"cannot read the weight {name!r} of {self._source.label}: {error}",
                remedy="give the path of a complete model, with any data files beside it",
            ) from error

    def _convert(
        self, node: onnx.NodeProto, scope: _Scope, used: set[str]
    ) -> Sequence[Value | None]:
        schema = registry.find_schema(node, self._opset)
        if node.op_type not in registry.CONVERTERS and node.op_type != "If":
            raise UnsupportedError("the operator is not supported")
        registry.check_signature(node, schema)
        if any(scope[name] is None for name in node.input if name):
            return []
        inputs = [scope[name] if name else None for name in node.input]
        layer = Layer(node, schema, inputs, self._source)
        if node.op_type == "If":
            branch = layer.required("then_branch" if layer.number(0) else "else_branch")
            results: Sequence[Value | None] = self.convert_graph(branch, scope)
        else:
            result = registry.CONVERTERS[node.op_type](layer)
            results = [result] if isinstance(result, Value) else result
            layer.check_all_read()
        for position, name in enumerate(node.output):
            if position >= len(results) and name in used:
                formal = schema.outputs[min(position, len(schema.outputs) - 1)].name
                raise UnsupportedError(f"its output {formal!r} is not supported")
        self.nodes += layer.nodes
        return results

    def _stand_ins(self, node: onnx.NodeProto, scope: _Scope) -> list[Value | None]:
        """Values shaped like a failed node's outputs, so that the nodes after it get checked."""
        inputs = {name: value for name in node.input if name and (value := scope[name])}
        if inputs.keys() != set(filter(None, node.input)):
            return []
        if all(value.data is not None for value in inputs.values()):
            return []  # its readers would be blamed for an input that is not constant
        try:
            types = onnx.shape_inference.infer_node_outputs(
                registry.find_schema(node, self._opset),
                node,
                {name: _type_proto(value) for name, value in inputs.items()},
                {
                    name: onnx.numpy_helper.from_array(value.data)
                    for name, value in inputs.items()
                    if value.data is not None and value.data.size <= 64  # shapes and axes
                },
            )
            return [_stand_in(types[name]) if name in types else None for name in node.output]
        except (UnsupportedError, *_ONNX_ERRORS, *_INVALID):
            return []


def _type_proto(value: Value) -> onnx.TypeProto:
    code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(value.dtype))
    return onnx.helper.make_tensor_type_proto(code, value.shape)


def _stand_in(kind: onnx.TypeProto) -> Value | None:
    tensor = kind.tensor_type
    value = Value(tuple(dim.dim_value for dim in tensor.shape.dim), dtype_name(tensor.elem_type))
    known = tensor.HasField("shape") and all(size > 0 for size in value.shape)
    return value if known and value.dtype in RUN_TIME_TYPES else None
