"""Evaluates nodes with NumPy: for folding constants, and as a check on compiled code."""

from collections.abc import Mapping, Sequence

import numpy as np

from strop.graph.model import Graph, Node, Value
from strop.graph.ops import OPERATORS
from strop.kernel.evaluate import Array, evaluate
from strop.kernel.stage import Tensor, axes_of, stage


def evaluate_node(node: Node, arrays: Sequence[Array]) -> Array:
    """The node's output. It may be a view of an input."""
    operator = OPERATORS[node.op]
    if operator.fold:
        with np.errstate(all="ignore"):
            result = np.asarray(operator.fold(*map(np.asarray, arrays), **node.attrs))
            return result.astype(node.output.dtype, copy=False)
    operands = [Tensor("x", value.shape, value.dtype) for value in node.inputs]
    output = operator.define(*operands, **node.attrs)
    if output.stage is None:
        axes = axes_of(output.shape)
        output = stage("map", axes, output[axes])
    return evaluate(output, dict(zip(operands, map(np.asarray, arrays), strict=True)))


def evaluate_graph(graph: Graph, inputs: Mapping[str, Array]) -> dict[str, Array]:
    arrays = {value: inputs[name] for name, value in graph.inputs.items()}

    def read(value: Value) -> Array:
        return arrays[value] if value.data is None else value.data

    for node in graph.nodes:
        arrays[node.output] = evaluate_node(node, [read(value) for value in node.inputs])
    return {name: read(value) for name, value in graph.outputs.items()}
